"""Each transform of a nest, by what it changes in the printed loops."""

from text import assert_text, graph

from gradsmith._compiler.codegen.nest_plan import executable
from gradsmith._compiler.graph.autodiff import gradient
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.interleaving import interleave
from gradsmith._compiler.schedule.memoizing import memoize
from gradsmith._compiler.schedule.outlining import outline
from gradsmith._compiler.schedule.peeling import peel
from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.printing import show
from gradsmith._compiler.schedule.vectorizing import size_segments, vectorize


def loops(text, *transforms, gpu=False):
    """After these transforms alone, and without the list of buffers."""
    source = graph(text)
    program = schedule(source, [True] * len(source.outputs), gpu, transforms)
    return show(*program).split("\n\n", 1)[1]


SHIFTED = "def kernel(x: float32[n]): return IndexAdjoint(x[1:], x, key=((None, -1, None),))"
POINTS = "def kernel(x: float32[n, 3]): return ReduceSum(x, axes=(1,))"


def test_a_load_is_speculative_on_a_cpu_and_clamped_on_a_gpu():
    assert "speculative in0[i0 + 1]" in loops(SHIFTED) and "clamp" not in loops(SHIFTED)
    assert "in0[clamp(i0, n1) + 1]" in loops(SHIFTED, gpu=True)


def test_only_a_vectorized_loop_with_a_test_is_peeled():
    assert "# along the lanes, peeled" in loops(SHIFTED, vectorize, peel)
    assert "peeled" not in loops(SHIFTED, vectorize) + loops(POINTS, vectorize, peel)


def test_the_fields_of_a_point_are_loaded_together():
    expected = """
        parallel for segment:
            for i0 in n0[segment]:  # along the lanes
                v0, v1, v2 = 3 fields at in0[i0 * 3]
                out0[i0] = Add(Add(v0, v1), v2)
    """
    assert_text(loops(POINTS, vectorize, interleave), expected)


def test_the_loops_over_ties_are_memoized_unless_each_row_reads_its_own_data():
    def ties(distances):
        source = graph(f"""
            def kernel(x: float32[n], y: float32[m], z: float32[n, m]):
                d = {distances}
                return Extremum(d, ArgTopK(d, k=2, largest=False, min_length=0), largest=False)
        """)
        text = show(*schedule(gradient(source, [0], [0]), [True], False, [vectorize, memoize]))
        return ["memoized" in line for line in text.splitlines() if " if " in line]

    assert ties("Square(Subtract(x[:, None], y))") == [True, True]
    assert ties("Square(Subtract(x[:, None], z))") == [False, False]


def test_a_long_nest_calls_its_costly_formulas():
    def calls(name, count):
        text = f"def kernel(x: float32[n]): return {f'{name}(' * count}x{')' * count}"
        return loops(text, outline).count(f"call {name}")

    most = costs.MAX_INLINED
    assert (calls("Exp", most), calls("Exp", most + 1)) == (0, most + 1)
    assert (calls("Sin", most // 2), calls("Sin", most)) == (0, most)


def test_a_costly_formula_that_runs_once_is_called():
    text = "def kernel(x: float32[n], t: float32[()]): return Sin(Multiply(x, Exp(t)))"
    assert "call Exp" in loops(text, outline) and "call Sin" not in loops(text, outline)
    assert "call" not in loops(text, outline, gpu=True)


def test_many_gated_products_in_a_strip_are_tried_without_their_gates():
    gated = "Up(y, " * costs.MANY_GATED + "y" + ")" * costs.MANY_GATED
    quick, exact = loops(f"""
        def kernel(x: float32[n, k], w: float32[k, m]):
            y = MatrixProduct(x, w, transpose_a=False, transpose_b=False)
            return {gated}
    """).split("if that has stored a NaN:")
    assert (quick.count("Up("), exact.count("Up(")) == (0, costs.MANY_GATED)


def test_a_light_statement_goes_first_so_that_two_heavy_ones_share_a_pass():
    found = loops("""
        def kernel(x: float32[n, m], d: float32[n]):
            return ReduceSum(Exp(x), axes=(1,)), Multiply(Exp(x), Sin(d)[:, None])
    """)
    assert found.count("Exp") == 1 and found.index("Sin") < found.index("Exp")


def test_a_matrix_of_pairs_is_stored_in_the_pass_that_sums_it():
    found = loops("""
        def kernel(x: float32[n], y: float32[m]):
            k = Exp(Multiply(x[:, None], y))
            return k, ReduceSum(k, axes=(0,)), ReduceSum(k, axes=(1,))
    """)
    assert found.count("Exp") == 1


def test_a_segment_is_long_enough_to_repay_its_many_sums():
    many = "def kernel(x: float32[n, 16]): return ReduceSum(Stack(x, Sin(x), axis=1), axes=(0,))"
    assert "segment of at least" in loops(many, vectorize, size_segments)
    assert "at least" not in loops(POINTS, vectorize, size_segments)


def test_a_row_that_a_test_picks_is_not_gathered():
    picked = """def kernel(x: float32[m, n], k: int64[()]):
        return Gather(x, Where(Less(k, Abs(k)), Negative(k), k), axis=0, batch_dims=0)"""
    source = executable(graph(picked), [True], cuda=False).source
    assert "Int v" not in source and "Run<T>" in source
