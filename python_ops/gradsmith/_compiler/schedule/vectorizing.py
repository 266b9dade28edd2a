"""Chooses the loop of a nest that runs along the lanes of a vector, by the cost of each choice.

parallel for i0 in n0:                       parallel for i0 in n0:  # along the lanes
    for i1 in n1:                 ->             for i1 in n1:
        v0 += in0[i1 * n0 + i0]                      v0 += in0[i1 * n0 + i0]
"""

import math

from gradsmith._compiler.graph.scalars import ACCESSES
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import Loop, walk
from gradsmith._compiler.schedule.program import Lanes, Nest
from gradsmith._compiler.schedule.statements import Lowered
from gradsmith._compiler.schedule.strides import NEXT


def _cost(lanes: Lanes) -> float:
    work = sum(times * costs.cpu_cost(expr, stride) for expr, stride, times in lanes.steps())
    nest = lanes.nest
    shared = [n for loop in nest.loops[: len(nest.loops) - len(nest.inner)] for n in loop.extents]
    is_few = math.prod(n if isinstance(n, int) else math.inf for n in shared) <= costs.MOST_LANES
    # Lanes that take all items at once leave no work for a second thread.
    return work * (2 if lanes.variable and is_few and any(x.is_long for x in nest.inner) else 1)


def vectorize(lowered: Lowered, nest: Nest) -> None:
    # An inner sum is the deepest loop, and mostly reads along a row, so the lanes run along it.
    loops = (item for item, _ in walk(nest.prologue + nest.body) if isinstance(item, Loop))
    members = (m for loop in loops if loop.variable not in nest.loops for m in loop.members)
    if nest.tile_rows or any(map(Loop.is_sum, members)):
        nest.lanes = Lanes(nest, nest.tile_rows)
        return
    # The parts of a step must agree on the order of its items.
    grid = nest.grid[-1:] if nest.is_part else nest.grid
    candidates = [*filter(None, [nest.sweep]), *reversed(grid), None]
    nest.lanes = min((Lanes(nest, variable) for variable in candidates), key=_cost)


def size_segments(lowered: Lowered, nest: Nest) -> None:
    """Works out what the runtime needs to cut a vectorized nest into tasks."""
    steps = [(x, stride) for part in nest.parts for x, stride, _ in part.lanes.steps()]
    if nest.tile_rows:  # What belongs to one row or column is next to nothing for each pair.
        steps = [step for step in steps if step[0].free.issuperset(nest.loops[-2:])]
        nest.min_segment = costs.ROWS_IN_BLOCK
    nest.cost = max(1, sum(costs.cpu_cost(*step) for step in steps))
    # Each segment works through the prologue again, and folds the lanes of its sums.
    folds = sum(len(x.entries) for x in nest.statements if x.action == "fold")
    overhead = len(nest.prologue) + costs.COSTLY * folds
    is_one_loop = nest.sweep and nest.sweep.is_long and not (nest.grid or nest.inner)
    if overhead > costs.FELT_OVERHEAD and is_one_loop and not lowered.gpu:
        nest.min_segment = max(costs.WORK_FOR_OVERHEAD * overhead * costs.LANES // nest.cost, 1)
    # The lanes read along a row, and the sweep then takes them down the rows.
    offsets = (x.args[0] for x, stride in steps if x.op in ACCESSES and stride == NEXT)
    if (
        not lowered.gpu
        and nest.lanes.outermost()
        and any(nest.sweep in offset.free for offset in offsets)
    ):
        nest.max_segment = costs.ROWS_IN_CACHE
