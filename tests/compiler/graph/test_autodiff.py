from text import assert_text, graph

from gradsmith._compiler.graph.autodiff import gradient
from gradsmith._compiler.graph.printing import show
from gradsmith._compiler.graph.saving import worth_saving


def derived(source, inputs=(0,)):
    return show(gradient(graph(source), inputs, [0]))


def test_a_derivative_that_shares_work_is_written_out():
    found = derived("def kernel(x: float32[n]): return Sin(x)")
    expected = """
        def kernel(x0: float32[n0], x1: float32[n0]):
            v0: float32[n0] = Sin(x0)
            v1: float32[n0] = EnsureShape(x1, v0)
            v2: float32[n0] = Cos(x0)
            v3: float32[n0] = Up(v1, v2)
            return v3
    """
    assert_text(found, expected)


def test_a_broadcast_operand_is_summed_and_an_unused_one_gets_zeros():
    found = derived(
        "def kernel(x: float32[n], y: float32[n], z: float32): return Pow(x, y)", [1, 2]
    )
    expected = """
        def kernel(x0: float32[n0], x1: float32[n0], x2: float32, x3: float32[n0]):
            v0: float32[n0] = Pow(x0, x1)
            v1: float32[n0] = EnsureShape(x3, v0)
            v2: float32[n0] = ElementwiseGradient(v1, x0, x1, op_type='Pow', operand=1)
            v3: float32[n0] = SumLike(v2, x1)
            v4: float32 = BroadcastLike(float32(0.0), x2)
            return v3, v4
    """
    assert_text(found, expected)


def test_the_second_order_goes_through_the_table():
    first = gradient(graph("def kernel(x: float64): return Log(x)"), [0], [0])
    expected = """
        def kernel(x0: float64, x1: float64, x2: float64):
            v0: float64 = Log(x0)
            v1: float64 = EnsureShape(x1, v0)
            v2: float64 = ElementwiseGradient(v1, x0, op_type='Log', operand=0)
            v3: float64 = Divide(float64(1.0), x0)
            v4: float64 = Up(v1, v3)
            v5: float64 = BroadcastLike(v4, v2)
            v6: float64 = StraightThrough(v5, v2)
            v7: float64 = EnsureShape(x2, v6)
            v8: float64 = SumLike(v7, v4)
            v9: float64 = Both(v8, v1)
            v10: float64 = ElementwiseGradient(v9, float64(1.0), x0, op_type='Divide', operand=1)
            return v10
    """
    assert_text(show(gradient(first, [0], [0])), expected)


def test_nothing_goes_through_a_stopped_gradient():
    found = derived("def kernel(x: float32): return Multiply(x, StopGradient(x))")
    expected = """
        def kernel(x0: float32, x1: float32):
            v0: float32 = StopGradient(x0)
            v1: float32 = Multiply(x0, v0)
            v2: float32 = EnsureShape(x1, v1)
            v3: float32 = Up(v2, v0)
            return v3
    """
    assert_text(found, expected)


def test_only_long_reductions_that_the_gradient_reads_are_saved():
    source = graph("""
        def kernel(x: float32[n, 3]):
            short = ReduceSum(x, axes=(1,))
            long = ReduceSum(short, axes=(0,))
            return Log(long), ReduceSum(Exp(x), axes=(0,))
    """)
    source.saved = worth_saving(source)
    expected = """
        def kernel(x0: float32[n0, 3]):
            v0: float32[n0, 1] = ReduceSum(x0, axes=(1,))
            v1: float32[1, 1] = ReduceSum(v0, axes=(0,))
            v2: float32[1, 1] = Log(v1)
            v3: float32[n0, 3] = Exp(x0)
            v4: float32[1, 3] = ReduceSum(v3, axes=(0,))
            save_for_gradient(v1)
            return v2, v4
    """
    assert_text(show(source), expected)
