"""Which buffers share a place, and what is updated where it lies."""

import re

import pytest
from text import assert_text, graph

from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.printing import show


def scheduled(text):
    return show(*schedule(graph(text), [True], gpu=False))


def test_a_chain_of_passes_takes_two_slots():
    steps = "x"
    for _ in range(6):
        steps = f"Recurrence({steps}, x, axis=0, reverse=False, start=0)"
    found = scheduled(f"def kernel(x: float32[n]): return {steps}")
    assert re.findall(r"slot (\d)", found) == list("01010")


def test_a_scatter_into_a_tensor_adds_to_its_copy():
    found = scheduled("""
        def kernel(x: float32[n], u: float32[m], i: int64[m]):
            return ScatterInto(x, u, i)
    """)
    expected = """
        once:
            for i0 in n1:  # along the lanes
                out0[clamp(tmp1[i0], n0)] += tmp0[i0]
    """
    assert_text(found[found.index("once:") :], expected)


@pytest.mark.parametrize(
    "after, is_in_place",
    [
        ("ScatterInto(h, u, i)", True),
        ("ScatterInto(Sin(h), u, i)", False),
        ("ScatterReplace(ScatterInto(h, u, i), Gather(h, i, axis=0, batch_dims=0), i)", True),
        ("Where(Less(u, Sin(u)), ScatterReplace(h, u, i), h)", True),
        ("Where(Less(u, Sin(u)), ScatterReplace(h, u, i), x)", False),
    ],
)
def test_a_step_that_only_updates_its_state_does_not_copy_it(after, is_in_place):
    found = scheduled(f"""
        def kernel(x: float32[n], u: float32, places: int64[t]):
            step = Step(places, number=0, reverse=False)
            h = State(step, x, slot=0)
            i = At(places, step)
            return Final(Scan(step, h, {after}, states=1), slot=0)
    """)
    assert (" in n0" not in found.partition("repeat")[2]) == is_in_place


@pytest.mark.parametrize("weights, is_for_engine", [("4, 4", False), ("k, k", True)])
def test_a_product_in_a_loop_is_for_the_engine_unless_it_is_small(weights, is_for_engine):
    found = scheduled(f"""
        def kernel(xs: float32[t], h0: float32[n, {weights[0]}], w: float32[{weights}]):
            step = Step(xs, number=0, reverse=False)
            h = State(step, h0, slot=0)
            after = Tanh(MatrixProduct(h, w, transpose_a=False, transpose_b=False))
            return Final(Scan(step, h, after, states=1), slot=0)
    """)
    assert ("@ in2" in found.partition("repeat")[2]) == is_for_engine


def test_the_rows_that_a_loop_emits_share_no_slot_with_what_its_steps_use():
    found = scheduled("""
        def kernel(xs: float32[t], h0: float32[n, k], w: float32[k, k]):
            step = Step(xs, number=0, reverse=False)
            h = State(step, h0, slot=0)
            after = Tanh(MatrixProduct(Sin(h), w, transpose_a=False, transpose_b=False))
            spread = Subtract(after, ReduceMax(after, axes=(1,)))
            rows = Sin(ReduceSum(spread, axes=(1,)))
            return Exp(Stacked(Scan(step, h, after, rows, states=1), slot=1))
    """)
    (slot,) = re.findall(r"tmp\d+: float32\[n0, n1, 1\]  # slot (\d+)", found)
    assert found.count(f"# slot {slot}") == 1, found


def in_a_loop(after):
    return scheduled(f"""
        def kernel(xs: float32[t], h0: float32[n, k], w: float32[k, k]):
            step = Step(xs, number=0, reverse=False)
            h = State(step, h0, slot=0)
            layer = Tanh(MatrixProduct(h, w, transpose_a=False, transpose_b=False))
            return Final(Scan(step, h, {after}, states=1), slot=0)
    """)


def test_a_strip_of_rows_goes_through_all_steps_unless_a_step_mixes_the_rows():
    assert re.search(r"^parallel for n. rows.*\n(    .*\n)*    repeat", in_a_loop("layer"), re.M)
    assert "\nrepeat" in in_a_loop("Subtract(layer, ReduceSum(layer, axes=(0,)))")


@pytest.mark.parametrize(
    "after, rows",
    [("Add(Sin(h), h)", 1), ("Add(h[::-1], h)", 2), ("Add(h, ReduceSum(h, axes=(0,)))", 1)],
)
def test_a_state_has_one_row_if_no_step_reads_an_element_after_writing_it(after, rows):
    found = scheduled(f"""
        def kernel(xs: float32[t], h0: float32[n]):
            step = Step(xs, number=0, reverse=False)
            h = State(step, h0, slot=0)
            return Final(Scan(step, h, {after}, states=1), slot=0)
    """)
    assert re.findall(r"float32\[(\d), n\d\].*padded", found) == [str(rows)]


@pytest.mark.parametrize("rows, has_table", [(9999, False), (99, True)])
def test_a_few_rows_that_are_added_to_zeros_get_no_table(rows, has_table):
    found = scheduled(f"""
        def kernel(x: float32[{rows}, 20], u: float32[30, 20], i: int64[30]):
            return Add(x, ScatterInto(BroadcastLike(float32(0), x), u, i))
    """)
    assert bool(re.search(r"tmp\d: float32\[n0, ", found)) == has_table
