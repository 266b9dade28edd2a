"""Lowers ScatterInto, so that it costs what it touches.

A few rows that are added to zeros, as an embedding's gradient is, get no whole table. They lie side
by side, after one row of zeros, and a list tells each row of the table where its own is:

    for i0 in n0: tmp0[i0] = 0
    for i1 in n1: tmp0[in1[i1]] = i1 + 1                     The table's element at i0, i2 is
    for i1 in n1, i2 in n2: tmp1[tmp0[in1[i1]], i2] += ...   tmp1[tmp0[i0], i2].
"""

import functools
import math
from collections.abc import Callable

from gradsmith._compiler.graph.axes import lengths_of
from gradsmith._compiler.graph.ir import Element, Node, Position
from gradsmith._compiler.graph.primitives.movement import BroadcastLike
from gradsmith._compiler.graph.primitives.pointwise import EnsureShape
from gradsmith._compiler.graph.primitives.sources import Constant
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.statements import Buffer, Statement
from gradsmith._compiler.schedule.storage import Steps, Storage, requested


def update(
    scope: Storage, node: Node, buffer: Buffer, place: Callable[[Position], Position]
) -> Steps:
    """The statements that add a ScatterInto's updates to a buffer with its first operand."""
    b, (_, updates, *coordinates) = scope.builder, node.operands
    sizes = [scope.length(node, axis) for axis in range(len(coordinates))]
    # The operands are stored first, since they may be computed from what is about to change.
    staged = {x: scope.temporary(x) for x in (updates, *coordinates)}
    for x, copy in staged.items():
        yield from scope.fill(copy, x, functools.partial(requested, x))
    for x, size in zip(coordinates, sizes, strict=True):
        yield from scope.check(x, size)
    (loops, sources), rank = scope.space.cover(scope.extents(updates.shape)), coordinates[0].rank
    entries = []
    for source in sources if b.constant(0) not in sizes else ():
        point = (scope.load(staged[x], "int", source[:rank]) for x in coordinates)
        target = place((*map(b.clamp, point, sizes), *source[rank:]))
        entries.append(scope.entry(buffer, target, scope.load(staged[updates], "real", source)))
    # Threads that shared a short row would each miss the cache for a piece of every one.
    row = math.prod(n or math.inf for n in lengths_of(updates.shape[rank:]))
    is_shared = bool(entries) and (scope.gpu or row >= costs.LEAST_SHARED_ROW)
    owned = frozenset(x for x in loops if is_shared and x in sources[0][rank:])
    return [Statement("update", buffer, loops, entries, owned=owned)] if entries else []


def _is_sparse(scope: Storage, node: Node) -> bool:
    """Whether it adds a few whole rows to zeros, at the lengths of the call at hand."""
    base, _, rows, *others = node.operands
    while isinstance(base.primitive, BroadcastLike | EnsureShape):
        base = base.operands[0]
    if base.primitive != Constant.of(0.0, base.dtype):
        return False
    if scope.gpu or others or rows.rank != 1 or node in scope.graph.outputs:
        return False
    count, (length, *row) = rows.shape[0].length or 0, (n or 0 for n in lengths_of(node.shape))
    return 0 < costs.SPARSE * count < length and math.prod(row) >= costs.LANES


def _store_rows(scope: Storage, node: Node) -> Steps:
    """Gives the function that reads an element."""
    b, rows = scope.builder, node.operands[2]
    (count,), (length, *row) = scope.extents(rows.shape), scope.extents(node.shape)
    places = Buffer("int64", (length,))
    packed = Buffer(scope.compute_type, (scope.space.derived("sum", (count, 1)), *row))
    scope.clear(places)
    scope.clear(packed)
    step = b.variable((count,), "serial")
    index = b.clamp((yield rows, (step,)), b.length(length))
    entry = scope.entry(places, (index,), b.shifted(step, 1))
    scope.statements.append(Statement("store", places, (step,), [entry]))

    def place(position: Position) -> Position:
        own = scope.load(places, "int", position[:1])
        return b.clamp(own, b.length(packed.extents[0])), *position[1:]

    def read(position: Position) -> Expr:
        return scope.load(packed, "real", place(position))

    scope.statements.extend((yield from update(scope, node, packed, place)))
    return read


def scattered_into(scope: Storage, node: Node, index: Position) -> Element:
    if node in scope.buffers:
        return scope.read(node, index)
    if _is_sparse(scope, node):
        read = scope.body.given[node] = yield from _store_rows(scope, node)
        return read(index)
    yield from scope.store_flat(node, functools.partial(requested, node.operands[0]))
    scope.statements.extend((yield from update(scope, node, scope.buffers[node][0], tuple)))
    return scope.read(node, index)
