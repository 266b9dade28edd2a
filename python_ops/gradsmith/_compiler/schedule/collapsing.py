"""Collapses neighbouring loops of a grid that every access goes through as one.

    parallel for i0 in n0, i1 in 24:            parallel for i0 in n0 * 24:
        for i2 in 64:                     ->        for i2 in 64:
            a[(i0 * 24 + i1) * 64 + i2]                 a[i0 * 64 + i2]

Beside a few channels, finding the pixel would otherwise take as long as the work on it.
"""

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import Expr, reachable
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.statements import Lowered
from gradsmith._compiler.schedule.strides import stride_along, times_extents


def _indices(nest: Nest) -> set[Expr]:
    """The whole sums of integers, which something other than a sum or a product uses."""
    roots = [x for statement in nest.statements for entry in statement.entries for x in entry]
    users = (x for x in reachable(roots) if x.op not in ("plus", "times"))
    used = [*roots, *(arg for x in users for arg in x.args)]
    return {x for x in used if x.op in ("plus", "times", "variable")}


def _collapse(b: Builder, nest: Nest, outer: Expr, inner: Expr) -> None:
    steps = (x for statement in nest.statements for x in statement.expressions())
    both = b.variable(outer.extents + inner.extents, "outer", [*nest.loops, *steps])
    changes = {outer: b.constant(0), inner: both}
    nest.grid = tuple(changes.get(x, x) for x in nest.grid if x is not outer)
    nest.statements = [x.rewritten(lambda y: b.replace(y, changes)) for x in nest.statements]
    for statement in nest.statements:
        statement.loops = tuple(x for x in statement.loops if x.free)
        statement.owned = frozenset(x for x in statement.owned if x.free)


def collapse(lowered: Lowered, nest: Nest) -> None:
    is_plain = not (lowered.gpu or nest.is_part or nest.repeat or nest.tile_rows)
    if not is_plain or any(x.scatters for x in nest.statements):
        return
    for axis in reversed(range(1, len(nest.grid))):
        outer, inner = nest.grid[axis - 1 : axis + 1]
        strides = (
            (stride_along(outer, x), times_extents(stride_along(inner, x), inner.extents))
            for x in _indices(nest)
            if {outer, inner} & x.free
        )
        if all(found and found == wanted for found, wanted in strides):
            _collapse(lowered.builder, nest, outer, inner)
