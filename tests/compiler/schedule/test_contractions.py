import re

import pytest
from text import graph

from gradsmith._compiler.graph.autodiff import partial_gradient
from gradsmith._compiler.graph.primitives.contraction import Contraction
from gradsmith._compiler.graph.primitives.sources import Range
from gradsmith._compiler.graph.primitives.windows import Windows
from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.printing import show


def loops_of(source):
    return show(*schedule(source, [True] * len(source.outputs), gpu=False))


def gated_layers(gate):
    """The gate is read in two passes over the batch, with a total between them."""
    layer = "Contraction({}, w, left=(0, 1, 2), right=(2, 3), result=(0, 1, 3))"
    lines = [
        f"y = {layer.format('x')}",
        "y = Subtract(y, ReduceSum(y, axes=(0, 1)))",
        f"gate = {gate}",
        f"z = {layer.format('Multiply(y, gate)')}",
        f"return {layer.format('Multiply(gate, ReduceSum(z, axes=(0, 1)))')}",
    ]
    parameters = "x: float32[n, 40, 32], w: float32[32, 32]"
    return loops_of(graph(f"def kernel({parameters}): {'; '.join(lines)}"))


def test_a_copy_with_one_reader_in_its_strip_is_not_stored():
    text = gated_layers("Sigmoid(y)")
    assert text.count("Sigmoid") == 2
    assert not re.search(r"\] = Sigmoid", text)


def test_a_costly_value_is_kept_for_a_later_strip():
    assert gated_layers("Sigmoid(Sin(Exp(Cos(Tanh(y)))))").count("Sigmoid") == 1


@pytest.mark.parametrize(
    "length, filters, summed", [(12, 32, "i1 in 8,"), (100, 32, "i1 in 100,"), (12, 2, "i1 in 12,")]
)
def test_the_gradient_of_a_small_image_multiplies_no_padding(length, filters, summed):
    source = graph(
        f"def kernel(x: float32[n, {length}, 32], w: float32[5, 32, {filters}]): return x"
    )
    (x, w), places = source.inputs, source.add(Range(length - 4))

    def convolved(x):
        return [
            Contraction((0, 1, 2, 3), (2, 3, 4), (0, 1, 4))(Windows(1, 5, 1, 1, 0)(x, places), w)
        ]

    upstream = source.input("float32", (None, length - 4, filters))
    source.outputs = [partial_gradient(convolved, x, {0: upstream})]
    (contraction,) = (line for line in loops_of(source).splitlines() if "contract" in line)
    assert summed in contraction
