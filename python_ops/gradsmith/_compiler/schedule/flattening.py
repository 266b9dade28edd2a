"""Turns the index of each access into an offset, once no later transform needs its axes.

    in0[i0, clamp(i1 - 1, n1)]      ->      speculative in0[i0 * n1 + i1 - 1]

A clamp for each lane would take a vector apart. So on a CPU a load is *speculative* instead: it has
the size of its buffer as a second argument, and may read any element where its value is unused.
"""

from collections.abc import Sequence

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.primitives.common import replaced
from gradsmith._compiler.graph.scalars import Expr, Extent, reachable
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.statements import Lowered


def address(b: Builder, index: Expr, extents: Sequence[Extent], speculates: bool) -> list[Expr]:
    """The arguments of a flat load."""
    position = index.args
    axis = max((i for i, entry in enumerate(position) if entry.free), default=None)
    entry = b.unclamped(position[axis]) if speculates and axis is not None else None
    if axis is None or not entry or entry is position[axis]:
        return [b.ravel(position, extents)]
    return [b.ravel(replaced(position, axis, (entry,)), extents), b.length(*extents)]


def with_offsets(b: Builder, roots: Sequence[Expr], speculates: bool) -> list[Expr]:
    new: dict[Expr, Expr] = {}
    for x in reachable(roots):
        args = [new[arg] for arg in x.args]
        if x.op == "load":
            args = address(b, args[0], x.data.extents, speculates)
        new[x] = x if tuple(args) == x.args else b.with_args(x, args)
    return [new[root] for root in roots]


def flatten_accesses(lowered: Lowered, nest: Nest) -> None:
    b = lowered.builder
    nest.statements = [
        statement.rewritten(lambda roots: with_offsets(b, roots, not lowered.gpu))
        for statement in nest.statements
    ]
    for statement in nest.statements:
        if buffer := statement.buffer:
            statement.entries = [
                x._replace(at=b.ravel(x.at.args, buffer.extents)) for x in statement.entries
            ]
