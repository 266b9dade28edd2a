from text import assert_text, graph

from gradsmith._compiler.graph.autodiff import gradient
from gradsmith._compiler.schedule.lowering import lower
from gradsmith._compiler.schedule.printing import Printer


def lowered(source, wanted=None):
    source = graph(source) if isinstance(source, str) else source
    result = lower(source, wanted or [True] * len(source.outputs), set())
    printer, lines = Printer(result.buffer_names()), []
    for s in result.statements:
        lines.append(f"{s.action} for {', '.join(map(printer.span, s.loops))}:")
        for index, value, condition in s.entries:
            target = printer.element(s.buffer, index) if s.buffer else printer.text(index)
            guard = "" if condition.op == "constant" else f" if {printer.text(condition)}"
            lines.append(f"    {target}, {printer.text(value)}{guard}")
    return "\n".join(lines)


def test_a_product_is_never_stored():
    found = lowered("""
        def kernel(x: float32[n], y: float32[m]):
            return ReduceSum(Multiply(x[:, None], y), axes=(1,))[:, 0]
    """)
    expected = """
        fold for i0 in n0, i1 in n1:
            out0[i0, 0], Multiply(in0[i0], in1[i1])
    """
    assert_text(found, expected)


def test_a_short_axis_is_unrolled_and_an_elementwise_loop_is_flat():
    found = lowered("def kernel(x: float32[n, 3]): return ReduceMax(x, axes=(1,)), Exp(x)")
    expected = """
        store for i0 in n0:
            out0[i0, 0], Maximum(Maximum(in0[i0, 0], in0[i0, 1]), in0[i0, 2])
        store for i1 in n0 * 3:
            out1[i1 // 3, i1 % 3], Exp(in0[i1 // 3, i1 % 3])
    """
    assert_text(found, expected)


def test_an_unwanted_output_is_not_computed():
    found = lowered("def kernel(x: float32[n]): return Sin(x), Cos(x)", [False, True])
    expected = """
        store for i0 in n0:
            out1[i0], Cos(in0[i0])
    """
    assert_text(found, expected)


def test_an_index_is_checked_and_its_gradient_scatters():
    source = graph(
        "def kernel(t: float32[n], i: int32[m]): return Gather(t, i, axis=0, batch_dims=0)"
    )
    expected = """
        check for i0 in n1:
            in1[i0], n0
        scatter for i0 in n1:
            out0[clamp(in1[i0], n0)], in2[i0]
    """
    assert_text(lowered(gradient(source, [0], [0])), expected)


def test_a_scatter_of_a_flattened_matrix_does_not_divide():
    found = lowered("""
        def kernel(x: float32[n, m], row: float32[m], i: int32[k], like: float32[j]):
            flat = Reshape(Multiply(x, row), start=0, count=2, lengths=(-1,))
            return ScatterAdd(flat, i, like, axis=0, batch_dims=0, drop=True)
    """)
    assert "scatter for i0 in n0, i1 in n1" in found and "//" not in found, found


def test_a_few_chains_before_a_long_axis_are_a_loop_and_not_so_many_copies():
    def copies(chains):
        return lowered(f"""
            def kernel(x: float32[n]):
                numbers = Cast(Range(length={chains}), dtype="float32")
                return Sin(Multiply(numbers[:, None], x))
        """).count("Sin")

    assert (copies(3), copies(16)) == (3, 1)


def test_the_gradients_of_equal_slices_are_stored_side_by_side():
    found = lowered("""
        def kernel(x: float32[n, 3]):
            z = Multiply(x[:, :1], Cast(Range(length=40), dtype="float32"))
            gate = Sigmoid(Multiply(z[:, :20], z[:, 20:]))
            left = IndexAdjoint(gate, z, key=((None, None, None), (None, 20, None)))
            right = IndexAdjoint(Square(gate), z, key=((None, None, None), (20, None, None)))
            return Add(left, right)
    """)
    assert "i1 in 20:" in found and "is_index" not in found, found
