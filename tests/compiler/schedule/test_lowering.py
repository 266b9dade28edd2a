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
