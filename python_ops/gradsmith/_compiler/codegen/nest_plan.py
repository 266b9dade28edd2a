"""From a graph to its executable. ops_cc/core/nests.cc reads the plan."""

import math
from collections.abc import Sequence
from typing import Any

from gradsmith._compiler.codegen.executable import Executable, Plan
from gradsmith._compiler.codegen.nests.cpu import OnCpu
from gradsmith._compiler.codegen.nests.gpu import OnGpu
from gradsmith._compiler.codegen.nests.writer import emit
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.graph.scalars import Expr, Extent
from gradsmith._compiler.schedule import lanes as on_cpu
from gradsmith._compiler.schedule import teams as on_gpu
from gradsmith._compiler.schedule.lanes import Lanes, cost_of
from gradsmith._compiler.schedule.nests import Loop, schedule, walk
from gradsmith._compiler.schedule.statements import Buffer

# A sweep down the rows of a matrix takes this many at a time, which stay in cache.
_ROWS_IN_CACHE = 64
_FOLDS = {"Add": "sum", "Maximum": "max", "Minimum": "min"}


def executable(graph: Graph, wanted: Sequence[bool], cuda: bool) -> Executable:
    lowered, nests = schedule(graph, wanted, gpu=cuda)
    choose, writer = (on_gpu.choose, OnGpu) if cuda else (on_cpu.choose, OnCpu)
    choices: list[Any]
    choices, names = list(map(choose, nests)), lowered.buffer_names()

    plan = Plan("nests", checks_indices=any(s.action == "check" for s in lowered.statements))
    for least, most in lowered.bounds:
        plan.add("length", least=least, most=most)
    for rule in lowered.rules:
        plan.add("relation", **{field: getattr(rule, field) for field in rule._fields})
    for buffer in lowered.inputs:
        plan.add("input", type=buffer.dtype, shape=buffer.extents)
    for buffer, is_wanted in zip(lowered.outputs, wanted, strict=True):
        plan.add("output", type=buffer.dtype, shape=buffer.extents, wanted=is_wanted)
    for buffer in lowered.temporaries:
        plan.add("temporary", type=buffer.dtype, shape=buffer.extents)
    numbers = {buffer: number for number, buffer in enumerate(names)}
    for lanes in choices:
        plan.add("nest", **_describe(lanes, numbers))
    writers = [writer(lowered, lanes, names) for lanes in choices]
    return Executable(plan.text, emit(lowered, writers, writer.header))


def _extents(variables: Sequence[Expr]) -> list[Extent]:
    return [extent for variable in variables for extent in variable.extents]


def _describe_teams(teams: on_gpu.Teams) -> dict[str, Any]:
    def guessed_steps(variable: Expr) -> float:
        return math.prod(n if isinstance(n, int) else 2**32 for n in variable.extents)

    longest = max((loop.variable for loop in teams.shared), key=guessed_steps, default=None)
    is_grid = teams.outermost() or not longest
    return {
        "lanes": "grid" if is_grid else "sweep" if teams.variable else "inner",
        "team_steps": longest and longest.extents,
        "tile_items": teams.variable.extents if teams.variable and teams.tiles else None,
    }


def _describe(lanes: Lanes, numbers: dict[Buffer, int]) -> dict[str, Any]:
    """What the runtime needs to share a nest among threads."""
    nest = lanes.nest
    loops = [(*around, x.variable) for x, around in walk(nest.body) if isinstance(x, Loop)]
    deepest = max(loops, key=len, default=())
    inner = [v for v in deepest if v is not nest.sweep and v.data.role != "probe"]
    uses = {
        s.buffer.actual: _FOLDS[s.formula] if s.action == "fold" else s.action
        for s in nest.statements
        if s.buffer and s.action != "store"
    }
    return {
        "grid": _extents(nest.grid),
        "sweep": _extents([nest.sweep] if nest.sweep else []),
        "inner": _extents(inner),
        "cost": max(1, sum(cost_of(expr, stride) for expr, stride, _ in lanes.steps())),
        "lanes": "grid"
        if lanes.outermost()
        else "sweep"
        if lanes.variable or not inner
        else "inner",
        "max_segment_length": _ROWS_IN_CACHE if lanes.walks_columns() else 0,
        "buffers": [numbers[buffer] for buffer in nest.buffers],
        "uses": [uses.get(buffer, "plain") for buffer in nest.buffers],
        **(_describe_teams(lanes) if isinstance(lanes, on_gpu.Teams) else {}),
    }
