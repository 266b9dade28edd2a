"""Finds what a loop along the lanes need not test, away from the edges of its axis.

    for i1 in n1:                                    for i1 in the interior:
        v0 = where(is_index(i1 - 1, n1),      ->         v0 = in0[i1 - 1]
                   in0[i1 - 1], 0)

Slices, pads and rolls come to such tests. The loop gets a second body without them, which takes
all vectors but the first and the last few.
"""

from collections.abc import Callable
from typing import NamedTuple

from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule.blocks import Loop

# A longer body is not worth compiling twice.
_MAX_LENGTH = 400


class Bound(NamedTuple):
    """In the interior, the loop's variable plus these terms is an index below `size`, or is not."""

    terms: list[Expr]
    size: Expr
    holds: bool


def _other_terms(index: Expr, variable: Expr) -> list[Expr] | None:
    """Of a sum that has the variable once."""
    terms, pending = [], [index]
    while pending:
        if (x := pending.pop()).op == "plus" and variable in x.free:
            pending += x.args
        else:
            terms.append(x)
    others = [x for x in terms if variable not in x.free]
    return others if len(others) + 1 == len(terms) and variable in terms else None


def bounds(loop: Loop, varies: Callable[[Expr], bool]) -> dict[Expr, Bound]:
    """By each test and each loose load of a flat loop. A test for a short part is taken to fail.

    `varies` tells the integers that are held lane by lane, of which no one bound can be made.
    """
    steps = [x for x in loop.body if isinstance(x, Expr)]
    if len(steps) < len(loop.body) or len(steps) > _MAX_LENGTH:
        return {}
    found = {}
    for x in (x for x in steps if x.op in ("is_index", "load") and len(x.args) == 2):
        index, size = x.args
        terms = _other_terms(index, loop.variable)
        if terms is not None and not any(map(varies, [*terms, size])):
            is_margin = x.op == "is_index" and size.op == "constant" and size.data <= SHORT
            found[x] = Bound(terms, size, holds=not is_margin)
    return found
