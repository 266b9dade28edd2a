"""Peels the edges off a vectorized loop, so that its interior need not test its indices.

    for i1 in n1:                                    for i1 in the interior:
        v0 = where(is_index(i1 - 1, n1),      ->         v0 = in0[i1 - 1]
                   in0[i1 - 1], 0)

Slices, pads and rolls come to such tests. The loop gets a second body without them, which takes
all vectors but the first and the last few.
"""

from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import Bound, Loop
from gradsmith._compiler.schedule.program import Nest, Strides
from gradsmith._compiler.schedule.statements import Lowered
from gradsmith._compiler.schedule.strides import SAME


def _other_terms(index: Expr, variable: Expr) -> list[Expr] | None:
    """The rest of a sum that has the variable once."""
    terms, pending = [], [index]
    while pending:
        if (x := pending.pop()).op == "plus" and variable in x.free:
            pending += x.args
        else:
            terms.append(x)
    others = [x for x in terms if variable not in x.free]
    return others if len(others) + 1 == len(terms) and variable in terms else None


def _bounds(loop: Loop, strides: Strides) -> dict[Expr, Bound]:
    """A test for a short part is taken to fail."""
    steps = [x for x in loop.body if isinstance(x, Expr)]
    if len(steps) < len(loop.body) or len(steps) > costs.MAX_COPIED:
        return {}
    found = {}
    for x in (x for x in steps if x.op in ("is_index", "load") and len(x.args) == 2):
        index, size = x.args
        terms = _other_terms(index, loop.variable)
        # An integer that differs from lane to lane gives no one bound.
        if terms is not None and all(strides.get(y, SAME) for y in [*terms, size]):
            is_margin = x.op == "is_index" and size.op == "constant" and size.data <= SHORT
            found[x] = Bound(terms, size, holds=not is_margin)
    return found


def peel(lowered: Lowered, nest: Nest) -> None:
    for _, strides, loops in () if nest.tile_rows else nest.lanes.blocks():
        if loops and nest.lanes.runs_along(loops[-1]):
            loops[-1].interior = _bounds(loops[-1], strides)
