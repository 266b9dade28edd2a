from text import assert_text, graph

from gradsmith._compiler.graph.batching import batched
from gradsmith._compiler.graph.printing import show


def test_axes_shift_and_shared_work_is_done_once():
    source = graph("""
        def kernel(x: float32[n], w: float32[n]):
            return ReduceSum(Multiply(x, Exp(w)), axes=(0,)), Exp(w)
    """)
    result, outputs = batched(source, [True, False])
    assert outputs == [True, False]
    expected = """
        def kernel(x0: float32[n0, n1], x1: float32[n1]):
            v0: float32[n1] = Exp(x1)
            v1: float32[n0, n1] = Multiply(x0, v0)
            v2: float32[n0, 1] = ReduceSum(v1, axes=(1,))
            return v2, v0
    """
    assert_text(show(result), expected)


def test_a_shared_table_is_broadcast_and_not_copied():
    source = graph("def kernel(t: float32[n], i: int32): return Gather(t, i, axis=0, batch_dims=0)")
    expected = """
        def kernel(x0: float32[n0], x1: int32[n1]):
            v0: int64[n1] = Iota(x1, axis=0)
            v1: int64[n1, 1] = v0[:, None]
            v2: float32[n1, n0] = BroadcastLike(x0, v1)
            v3: float32[n1] = Gather(v2, x1, axis=1, batch_dims=1)
            return v3
    """
    assert_text(show(batched(source, [False, True])[0]), expected)
