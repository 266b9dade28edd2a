"""Where the steps of a loop are run, and what its gradient keeps."""

import pytest
from text import assert_text, graph

from gradsmith._compiler import formats
from gradsmith._compiler.graph.autodiff import gradient
from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.printing import show


def loop(step):
    return graph(f"""
        def kernel(xs: float32[t], h: float32[n]):
            step = Step(xs, number=0, reverse=False)
            state = State(step, h, slot=0)
            return Final(Scan(step, state, {step}, states=1), slot=0)
    """)


def outline(source, gpu=False):
    """Its repeats, and the nests around them and directly in them."""
    lines = show(*schedule(source, [True] * len(source.outputs), gpu)).splitlines()
    heads = (line.split("  #")[0] for line in lines if "repeat" in line or "parallel" in line)
    return "\n".join(heads)


@pytest.mark.parametrize("gpu", [False, True])
def test_a_thread_takes_independent_items_through_all_steps(gpu):
    text = outline(loop("Sin(Add(state, At(xs, step)))"), gpu)
    assert "parallel for i0 in n1:\n    repeat n3 in n0:" in text


@pytest.mark.parametrize("step", ["Sin(state[::-1])", "Add(state, ReduceMax(state, axes=(0,)))"])
def test_items_that_read_each_other_are_shared_out_in_each_step(step):
    assert "\nrepeat n3 in n0:\n    parallel for" in outline(loop(step))


def test_a_gradient_takes_each_chunk_but_the_last_again():
    expected = """
        parallel for segment:
        parallel for i0 in n1:
            repeat n6 in n0 by n3:
                repeat n7 in n6 to min(n6 + n3, n0):
        parallel for i0 in n1:
            repeat n6 in n0 by n3, backward:
                repeat n7 in n6 to min(n6 + n3, n0), unless that is the last chunk:
                repeat n7 in n6 to min(n6 + n3, n0), backward:
        parallel for segment:
    """
    assert_text(outline(gradient(loop("Sin(state)"), [1], [0])), expected)


def test_an_old_version_has_no_loops():
    text = formats.write_graph(loop("state"))
    with pytest.raises(ValueError, match="its version has no Step"):
        formats.read(text.replace(b'"version":11', b'"version":1'))


def test_a_measured_length_may_not_leave_the_kernel():
    source = graph("def kernel(count: int32): return Trips(count, is_bound=False)")
    with pytest.raises(ValueError, match="damaged"):
        formats.read(formats.write_graph(source))


@pytest.mark.parametrize("gate, is_taped", [("StockSigmoid", True), ("Gelu", False)])
def test_a_tape_holds_an_activation_if_its_gradient_reads_nothing_before_that(gate, is_taped):
    cell = graph(f"""
        def kernel(xs: float32[t], h0: float32[n, 32], w: float32[32, 64]):
            step = Step(xs, number=0, reverse=False)
            h = State(step, h0, slot=0)
            sums = MatrixProduct(h, w, transpose_a=False, transpose_b=False)
            after = StockTanh(Multiply({gate}(sums[:, :32]), StockTanh(sums[:, 32:])))
            return Final(Scan(step, h, after, states=1), slot=0)
    """)
    text = show(*schedule(gradient(cell, [1], [0]), [True], False))
    backward = text.rpartition("backward:")[2]
    assert backward.count(" @ ") == 1 and backward.count("Tanh(") == backward.count("Tanh(Multiply")
    assert (f"{gate}(" not in backward) == is_taped
