"""Lowers ScatterInto, so that it costs what it touches.

A few points that are replaced, or that edit the state of a loop, are tested for by each reader.

A few rows that are added to zeros, as an embedding's gradient is, get no whole table. They lie side
by side, after one row of zeros, and a list tells each row of the table where its own is:

    for i0 in n0: tmp0[i0] = 0
    for i1 in n1: tmp0[in1[i1]] = i1 + 1                     The table's element at i0, i2 is
    for i1 in n1, i2 in n2: tmp1[tmp0[in1[i1]], i2] += ...   tmp1[tmp0[i0], i2].
"""

import functools
import math
from collections.abc import Callable

from gradsmith._compiler.graph.axes import SHORT, is_short, lengths_of
from gradsmith._compiler.graph.edits import Edit
from gradsmith._compiler.graph.ir import Element, Node, Position
from gradsmith._compiler.graph.primitives.common import kind_of
from gradsmith._compiler.graph.primitives.indexing import ScatterInto, ScatterReplace
from gradsmith._compiler.graph.primitives.movement import BroadcastLike
from gradsmith._compiler.graph.primitives.pointwise import EnsureShape
from gradsmith._compiler.graph.primitives.sources import Constant
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.statements import Buffer, Statement
from gradsmith._compiler.schedule.storage import Steps, Storage, requested


def has_few_points(scatter: Node) -> bool:
    points = scatter.operands[2].shape
    return all(map(is_short, points)) and math.prod(x.length or 0 for x in points) <= SHORT


def is_forwarded(node: Node) -> bool:
    return isinstance(node.primitive, ScatterReplace) and has_few_points(node)


def update(
    scope: Storage, edit: Edit, buffer: Buffer, place: Callable[[Position], Position]
) -> Steps:
    """The statements that make an edit in a buffer."""
    b, node, (_, updates, *coordinates) = scope.builder, edit.scatter, edit.scatter.operands
    sizes = [scope.length(node, axis) for axis in range(len(coordinates))]
    # The operands are stored first, since they may be computed from what is about to change.
    staged = {x: scope.temporary(x) for x in (updates, *coordinates, edit.condition) if x}
    for x, copy in staged.items():
        yield from scope.fill(copy, x, functools.partial(requested, x))
    for x, size in zip(coordinates, sizes, strict=True):
        yield from scope.check(x, size)
    extents, rank = scope.extents(updates.shape), coordinates[0].rank
    if b.constant(0) in sizes or 0 in extents:
        return []
    kind, replaces = kind_of(node.dtype), isinstance(node.primitive, ScatterReplace)
    if replaces and not has_few_points(node):  # The last for a place must come last.
        points: Position = ()
        for extent in extents[:rank]:
            points += (b.variable((extent,), "serial", points),)
        loops, rows = scope.space.cover(extents[rank:])
        loops, sources = (*loops, *points), [(*points, *row) for row in rows]
    else:
        loops, sources = scope.space.cover(extents, whole=range(rank * replaces))

    entries = []
    for source in sources:
        point = (scope.load(staged[x], "int", source[:rank]) for x in coordinates)
        target = place((*map(b.clamp, point, sizes), *source[rank:]))
        value = scope.load(staged[updates], kind, source)
        if edit.condition:
            neutral = scope.load(buffer, kind, target) if replaces else b.constant(-0.0)
            value = b.where(scope.load(staged[edit.condition], "bool", ()), value, neutral)
        entries.append(scope.entry(buffer, target, value))
    if replaces:
        return [Statement("replace", buffer, loops, list({x.at: x for x in entries}.values()))]
    # Threads that shared a short row would each miss the cache for a piece of every one.
    row = math.prod(n or math.inf for n in lengths_of(updates.shape[rank:]))
    is_shared = scope.gpu or row >= costs.LEAST_SHARED_ROW
    owned = frozenset(x for x in loops if is_shared and x in sources[0][rank:])
    return [Statement("update", buffer, loops, entries, owned=owned)]


def _forwarded(scope: Storage, node: Node, index: Position) -> Element:
    """An element of a scatter of a few points, with no buffer."""
    b, (x, updates, *coordinates) = scope.builder, node.operands
    for axis, one in enumerate(coordinates):
        yield from scope.check(one, scope.length(node, axis))
    value, points = b.dense((yield x, index)), scope.extents(coordinates[0].shape)
    for point in scope.space.cover(points, whole=range(len(points)))[1]:
        is_there = b.true
        for one, entry in zip(coordinates, index, strict=False):
            is_there = b.all_of(is_there, b.equal(entry, (yield one, point)))
        new = b.dense((yield updates, (*point, *index[len(coordinates) :])))
        if not isinstance(node.primitive, ScatterReplace):
            new = b.formula("Add", value, new)
        value = b.dense(b.where(is_there, new, value))
    return value


def _is_sparse(scope: Storage, node: Node) -> bool:
    """Whether it adds a few whole rows to zeros, at the lengths of the call at hand."""
    base, _, rows, *others = node.operands
    while isinstance(base.primitive, BroadcastLike | EnsureShape):
        base = base.operands[0]
    if node.primitive != ScatterInto() or base.primitive != Constant.of(0.0, base.dtype):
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

    scope.statements.extend((yield from update(scope, Edit(node), packed, place)))
    return read


def scattered_into(scope: Storage, node: Node, index: Position) -> Element:
    if node in scope.buffers:
        return scope.read(node, index)
    if is_forwarded(node) or (node in scope.versions and has_few_points(node)):
        return (yield from _forwarded(scope, node, index))
    if _is_sparse(scope, node):
        read = scope.body.given[node] = yield from _store_rows(scope, node)
        return read(index)
    yield from scope.store_flat(node, functools.partial(requested, node.operands[0]))
    scope.statements.extend((yield from update(scope, Edit(node), scope.buffers[node][0], tuple)))
    return scope.read(node, index)
