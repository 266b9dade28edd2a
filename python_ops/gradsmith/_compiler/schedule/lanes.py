"""Chooses the loop of a nest that runs along the lanes of a vector.

    parallel for i0 in n0:                       parallel for i0 in n0:  # along the lanes
        for i1 in n1:                 ->             for i1 in n1:
            v0 += in0[i1 * n0 + i0]                      v0 += in0[i1 * n0 + i0]

Each choice gets an estimate of its cost, most of which comes from the strides of its accesses:
lanes that read neighbouring elements take one load, and others take one each.
"""

import dataclasses
import math
from collections.abc import Iterator

from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.scalars import ACCESSES, Builder, Expr
from gradsmith._compiler.schedule.blocks import Block, Loop, walk
from gradsmith._compiler.schedule.costs import COSTLY, ROUTINE, is_costly
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.strides import NEXT, SAME, Stride, is_record_stride, stride_of

# Costs are in operations on one vector, with these guesses at what is known only later.
_LANES, _STEPS = 8, 256


@dataclasses.dataclass
class Lanes:
    """Along one variable of the grid or the sweep or, if it is None, along each innermost loop."""

    nest: Nest
    variable: Expr | None

    def runs_along(self, loop: Loop) -> bool:
        if self.variable:
            return loop.variable is self.variable
        plain = all(m.op == "for" or (m.op, m.kind) == ("fold", "real") for m in loop.members)
        is_innermost = not any(isinstance(item, Loop) for item in loop.body)
        return plain and is_innermost and not loop.variable.is_serial

    def outermost(self) -> dict[Expr, Stride]:
        return {self.variable: NEXT} if self.variable and self.variable in self.nest.grid else {}

    def enter(self, loop: Loop, strides: dict[Expr, Stride]) -> dict[Expr, Stride]:
        """The strides inside a loop. Its results vary freely, which is noted in those outside."""
        strides.update(dict.fromkeys(loop.members))
        inside = NEXT if self.runs_along(loop) else SAME
        return {**strides, loop.variable: None if loop.members[0].op == "search" else inside}

    def steps(self) -> Iterator[tuple[Expr, Stride, float]]:
        """Each expression, the stride of its offset or value, and how often an item computes it."""

        def visit(block: Block, strides: dict[Expr, Stride], times: float) -> Iterator:
            for item in block:
                if isinstance(item, Loop):
                    lengths = (e if isinstance(e, int) else _STEPS for e in item.variable.extents)
                    trips = min(_STEPS, math.prod(lengths))
                    trips = -(-trips // _LANES) if self.runs_along(item) else trips
                    yield from ((member, None, times) for member in item.members)
                    yield from visit(item.body, self.enter(item, strides), times * trips)
                    continue
                strides[item] = stride_of(item, strides)
                subject = Builder.split_constant(item.args[0])[0] if item.op in ACCESSES else item
                yield item, strides.get(subject, SAME), times

        strides: dict[Expr, Stride] = {}
        list(visit(self.nest.prologue, strides, 0))
        outermost = self.outermost()
        return visit(self.nest.body, strides | outermost, 1 / _LANES if outermost else 1)

    def cost(self) -> float:
        return sum(times * cost_of(expr, stride) for expr, stride, times in self.steps())

    def walks_columns(self) -> bool:
        """Whether the lanes read along a row, and the sweep then takes them down the rows."""
        return bool(self.outermost()) and any(
            expr.op in ACCESSES and stride == NEXT and self.nest.sweep in expr.args[0].free
            for expr, stride, _ in self.steps()
        )


def cost_of(expr: Expr, stride: Stride = SAME) -> int:
    if expr.op in ACCESSES:
        far = stride is not None and (stride[1] or abs(stride[0]) > SHORT)
        if expr.op != "accumulate" and is_record_stride(stride):
            return 3
        return (1 if stride in (SAME, NEXT) else 30 if far else 10) + 8 * (expr.op == "accumulate")
    if expr.op in ("constant", "variable", "length", "plus", "times") and stride:
        return 0
    if is_costly(expr):
        return COSTLY
    if expr.op in ("matrix", "routine", "member"):
        return ROUTINE * (expr.op == "routine")
    lane_by_lane = stride is None and expr.kind != "bool" and expr.op not in ("formula", "where")
    return 8 if lane_by_lane else 1


def choose(nest: Nest) -> Lanes:
    if nest.tile_rows:
        return Lanes(nest, nest.tile_rows)
    # An inner sum is the deepest loop, and mostly reads along a row, so the lanes run along it.
    loops = (item for item, _ in walk(nest.prologue + nest.body) if isinstance(item, Loop))
    members = (m for loop in loops if loop.variable not in nest.loops for m in loop.members)
    if any(map(Loop.is_sum, members)):
        return Lanes(nest, None)
    # The parts of a step must agree on the order of its items.
    grid = nest.grid[-1:] if nest.is_part else nest.grid
    candidates = [*filter(None, [nest.sweep]), *reversed(grid), None]
    return min((Lanes(nest, variable) for variable in candidates), key=Lanes.cost)
