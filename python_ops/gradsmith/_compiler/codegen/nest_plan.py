"""From a graph to its executable. ops_cc/core/nests.cc reads the plan."""

from collections.abc import Sequence
from typing import Any

from gradsmith._compiler.codegen.executable import Executable, Plan
from gradsmith._compiler.codegen.nests import emit
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.graph.scalars import Expr, Extent
from gradsmith._compiler.schedule.lanes import Lanes, choose, cost_of
from gradsmith._compiler.schedule.nests import Loop, schedule, walk
from gradsmith._compiler.schedule.statements import Buffer

# A sweep down the rows of a matrix takes this many at a time, which stay in cache.
_ROWS_IN_CACHE = 64
_FOLDS = {"Add": "sum", "Maximum": "max", "Minimum": "min"}


def executable(graph: Graph, wanted: Sequence[bool], cuda: bool) -> Executable:
    lowered, nests = schedule(graph, wanted, atomic=cuda)
    choices, names = list(map(choose, nests)), lowered.buffer_names()

    plan = Plan("nests", checks_indices=any(s.action == "check" for s in lowered.statements))
    for least, most in lowered.bounds:
        plan.add("length", least=least, most=most)
    for buffer in lowered.inputs:
        plan.add("input", type=buffer.dtype, shape=buffer.extents)
    for buffer, is_wanted in zip(lowered.outputs, wanted, strict=True):
        plan.add("output", type=buffer.dtype, shape=buffer.extents, wanted=is_wanted)
    for buffer in lowered.temporaries:
        plan.add("temporary", type=buffer.dtype, shape=buffer.extents)
    numbers = {buffer: number for number, buffer in enumerate(names)}
    for lanes in choices:
        plan.add("nest", **_describe(lanes, numbers))
    return Executable(plan.text, emit(lowered, choices, names, cuda))


def _describe(lanes: Lanes, numbers: dict[Buffer, int]) -> dict[str, Any]:
    """What the runtime needs to share a nest among threads."""
    nest = lanes.nest

    def extents(variables: Sequence[Expr]) -> list[Extent]:
        return [extent for variable in variables for extent in variable.extents]

    loops = [(*around, x.variable) for x, around in walk(nest.body) if isinstance(x, Loop)]
    deepest = max(loops, key=len, default=())
    inner = [v for v in deepest if v is not nest.sweep and v.data.role != "probe"]
    uses = {
        s.buffer.actual: _FOLDS[s.formula] if s.action == "fold" else s.action
        for s in nest.statements
        if s.buffer and s.action != "store"
    }
    return {
        "grid": extents(nest.grid),
        "sweep": extents([nest.sweep] if nest.sweep else []),
        "inner": extents(inner),
        "cost": max(1, sum(cost_of(expr, stride) for expr, stride, _ in lanes.steps())),
        "lanes": "grid"
        if lanes.outermost()
        else "sweep"
        if lanes.variable or not inner
        else "inner",
        "max_segment_length": _ROWS_IN_CACHE if lanes.walks_columns() else 0,
        "buffers": [numbers[buffer] for buffer in nest.buffers],
        "uses": [uses.get(buffer, "plain") for buffer in nest.buffers],
    }
