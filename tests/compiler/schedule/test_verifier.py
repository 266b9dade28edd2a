"""A pass that breaks the program is named, with what it broke."""

import pytest
from text import graph

from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.verifier import Malformed

SOURCE = """
    def kernel(x: float32[n, m]):
        return Divide(Subtract(x, ReduceMax(x, axes=(1,))), ReduceSum(x, axes=(0,)))
"""


def mixes_kinds(lowered, nest):
    nest.body.append(lowered.builder.make("formula", "real", *nest.grid, data="Exp"))


def reverses(lowered, nest):
    nest.body.reverse()


def leaves_a_loop(lowered, nest):
    nest.prologue += nest.body


def drops_a_store(lowered, nest):
    nest.statements = [x for x in nest.statements if x.formula != "Maximum"]


def shares_a_slot(lowered, nest):
    for buffer in lowered.temporaries:
        buffer.slot = 0


@pytest.mark.parametrize(
    "transform, fault",
    [
        (mixes_kinds, "formula has the kinds i>r"),
        (reverses, "comes before"),
        (leaves_a_loop, "outside the loop of a variable"),
        (drops_a_store, "nothing has written"),
        (shares_a_slot, "overwritten"),
    ],
)
def test_a_broken_transform_is_caught(transform, fault):
    with pytest.raises(Malformed, match=f"after {transform.__name__}: .*{fault}"):
        schedule(graph(SOURCE), [True], gpu=False, transforms=[transform])
