import pytest
from text import assert_text, graph

from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.printing import show


def scheduled(text):
    """Without the list of buffers."""
    source = graph(text)
    return show(*schedule(source, [True] * len(source.outputs), gpu=False)).split("\n\n", 1)[1]


def test_two_sums_share_a_loop_and_what_is_invariant_leaves_it():
    found = scheduled("""
        def kernel(x: float32[n], y: float32[m]):
            a = Square(x)[:, None]
            return ReduceSum(Multiply(a, y), axes=(1,)), ReduceSum(Add(a, y), axes=(1,))
    """)
    expected = """
        parallel for i0 in n0, segment:  # i0 along the lanes
            v0 = Square(in0[i0])
            for i1 in n1[segment]:
                v1 = in1[i1]
                v2 = sum(v2, Multiply(v0, v1))
                v3 = sum(v3, Add(v0, v1))
            out0[segment * n0 + i0] = v2
            out1[segment * n0 + i0] = v3
    """
    assert_text(found, expected)


def test_a_nest_waits_for_the_reduction_that_it_reads():
    found = scheduled("def kernel(x: float32[n]): return Divide(x, ReduceSum(x, axes=(0,)))")
    expected = """
        parallel for segment:
            for i0 in n0[segment]:  # along the lanes
                v0 = sum(v0, in0[i0])
            tmp0[segment] = v0

        v0 = tmp0[0]
        parallel for segment:
            for i0 in n0[segment]:  # along the lanes
                out0[i0] = Divide(in0[i0], v0)
    """
    assert_text(found, expected)


def test_the_lanes_follow_memory():
    found = scheduled("""
        def kernel(x: float32[n, m]):
            return ReduceSum(x, axes=(0,)), ReduceSum(x, axes=(1,))
    """)
    expected = """
        parallel for i0 in n1, segment:  # i0 along the lanes
            for i1 in n0[segment of at most 64]:
                v0 = sum(v0, in0[i1 * n1 + i0])
            out0[segment * n1 + i0] = v0

        parallel for i0 in n0, segment:
            for i1 in n1[segment]:  # along the lanes
                v0 = sum(v0, in0[i0 * n1 + i1])
            out1[segment * n0 + i0] = v0
    """
    assert_text(found, expected)


def test_a_reduction_is_stored_where_it_would_be_repeated():
    found = scheduled("""
        def kernel(a: float32[n, k], b: float32[m, k], c: float32[p]):
            product = ReduceSum(Multiply(a[:, None, :], b[None, :, :]), axes=(2,))
            return ReduceSum(ReduceMax(Multiply(product, c), axes=(1,)), axes=(0,))
    """)
    expected = """
        parallel for segment:
            for i0 in n0[segment of at least 256]:
                for i1 in n2:  # along the lanes, in unrolled tiles of 4 columns, n1 packed
                    for i2 in n1:
                        v0 = in0[i0 * n1 + i2]
                        v1 = in1[i1 * n1 + i2]
                        v2 = sum(v2, Multiply(v0, v1))
                    tmp0[i0 * n2 + i1] = v2

        parallel for i0 in n3, segment:  # i0 along the lanes
            v0 = in2[i0]
            for i1 in n0[segment]:
                for i2 in n2:
                    v1 = tmp0[i1 * n2 + i2]
                    v2 = max(v2, Multiply(v1, v0))
                v3 = sum(v3, v2)
            out0[segment * n3 + i0] = v3
    """
    assert_text(found, expected)


def test_the_steps_of_a_recurrence_stay_in_order():
    found = scheduled("""
        def kernel(x: float32[n, m]):
            return Recurrence(x, Exp(x), axis=0, reverse=False, start=1)
    """)
    expected = """
        parallel for segment:
            for i0 in n1[segment]:  # along the lanes
                for i1 in n0:
                    v0 = in0[i1 * n1 + i0]
                    out0[i1 * n1 + i0] = carry(v0, Exp(v0), 1.0, i1)
    """
    assert_text(found, expected)


def test_sums_along_either_axis_of_a_pair_share_a_pass():
    found = scheduled("""
        def kernel(x: float32[n], y: float32[m]):
            pairs = Exp(Multiply(x[:, None], y))
            return ReduceSum(pairs, axes=(1,)), ReduceSum(pairs, axes=(0,))
    """)
    expected = """
        parallel for segment:
            for i0 in n0[segment of at least 256]:  # along the lanes, in unrolled tiles of 2 columns, 1 packed, ungated first
                v0 = in0[i0]
                for i1 in n1:
                    v1 = in1[i1]
                    v2 = Exp(Multiply(v0, v1))
                    out0[i0] += v2
                    out1[i1] += v2
    """
    assert_text(found, expected)


def test_layers_run_in_strips_whose_temporaries_have_few_rows():
    source = graph("""
        def kernel(x: float32[n, k], w: float32[k, m], b: float32[m], d: float32[n, j]):
            y = Tanh(Add(MatrixProduct(x, w, transpose_a=False, transpose_b=False), b))
            return MatrixProduct(y, d, transpose_a=True, transpose_b=False)
    """)
    found = show(*schedule(source, [True], gpu=False))
    expected = """
        tmp0: float32[n4, n2]  # slot 0
        tmp1: float32[n4, n2]  # slot 1

        parallel for n4 rows from n5 of n0:
            tmp0 = in0 @ in1 + in2
            parallel for segment:
                for i0 in n4 * n2[segment]:  # along the lanes
                    tmp1[i0] = Tanh(tmp0[i0])
            out0 = tmp1.T @ in3
    """
    assert_text(found[found.index("tmp0") :], expected)


def test_a_list_of_neighbours_that_fills_a_vector_is_a_loop():
    def over(neighbours):
        return scheduled(f"""
            def kernel(x: float32[n], near: int32[n, {neighbours}]):
                return ReduceSum(Gather(x, near, axis=0, batch_dims=0), axes=(1,))
        """)

    assert "for i1 in 8" in over(8) and "for i1" not in over(7)


@pytest.mark.parametrize("key, kept", [(":1", 1), ("1:", 2)])
def test_a_search_keeps_its_runner_up_only_if_that_is_read(key, kept):
    found = scheduled(f"""
        def kernel(x: float32[n, m]):
            best = ArgTopK(x, k=2, largest=True, min_length=0)
            return Extremum(x, best, largest=True), best[:, {key}]
    """)
    assert found.count("arg_largest") == found.count(f"arg_largest_{kept}") == 1


def test_a_sum_of_int32_wraps_around_once():
    found = scheduled("""
        def kernel(x: int32[n], y: int32[n]):
            return WrapToInt32(WrappingMultiply(WrapToInt32(WrappingAdd(x, y)), y))
    """)
    assert found.count("WrapToInt32") == 1


def test_many_like_updates_that_share_no_data_get_a_nest_each():
    def updates(count):
        inputs = ", ".join(f"{x}{i}: float32[n]" for i in range(count) for x in "wmg")
        moments = [f"Add(m{i}, EnsureShape(g{i}, g0))" for i in range(count)]
        results = ", ".join(f"{x}, Add(w{i}, {x})" for i, x in enumerate(moments))
        return scheduled(f"def kernel({inputs}): return {results}").count("parallel for")

    assert (updates(2), updates(3), updates(20)) == (1, 3, 20)
