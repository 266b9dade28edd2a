"""Lowers the primitives that may need a buffer: reductions, recurrences, scatters and matrices.

A result gets a buffer unless it would be as large as a broadcast product. Then it is computed where
it is needed, in a loop of its own. A reduction over a short axis is unrolled.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from gradsmith._compiler.graph.axes import is_short
from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.decisions import is_summed_once
from gradsmith._compiler.graph.ir import Element, Node, Position
from gradsmith._compiler.graph.primitives.common import kind_of, operands_at, replaced
from gradsmith._compiler.graph.primitives.control import PartialSumLike
from gradsmith._compiler.graph.primitives.indexing import ScatterAdd, ScatterInto
from gradsmith._compiler.graph.primitives.matrices import MatrixFunction, is_on_large_matrices
from gradsmith._compiler.graph.primitives.movement import Index, SumLike
from gradsmith._compiler.graph.primitives.pointwise import Elementwise
from gradsmith._compiler.graph.primitives.reductions import (
    ArgTopK,
    Extremum,
    Recurrence,
    Reduce,
    ReduceMax,
    ReduceMin,
    ReduceSum,
)
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule.statements import Entry, Statement, costly_variables
from gradsmith._compiler.schedule.storage import Steps, Storage
from gradsmith._compiler.schedule.updates import scattered_into

_ADD = Elementwise("Add")

# So many scatters may share one buffer.
_MAX_SHARING = 256
_IDENTITIES = {
    "real": {"Add": 0.0, "Maximum": -math.inf, "Minimum": math.inf, "Multiply": 1.0},
    "int": {"Add": 0, "Maximum": -(2**63), "Minimum": 2**63 - 1},
}


def identity_of(builder: Builder, formula: str, kind: str) -> Expr:
    return builder.constant(_IDENTITIES[kind][formula])  # type: ignore[index]


class _Sum:
    """Sorts the terms of a stored sum by the kind of statement that suits each."""

    def __init__(self, scope: Storage, node: Node) -> None:
        self._lowering, self._node = scope, node
        self._shape = scope.temporary(node)
        self._groups: dict[tuple[Any, ...], list[Entry]] = collections.defaultdict(list)

    def add(self, loops: Position, index: Position, term: tuple[Expr, Expr]) -> None:
        b, (condition, value) = self._lowering.builder, term
        # A term that counts at one place along a loop needs no such loop.
        for loop in reversed(loops):
            if solved := b.solve(condition, loop, [value, *index]):
                condition, (value, *entries) = solved
                loops, index = tuple(v for v in loops if v is not loop), tuple(entries)
        entry = self._lowering.entry(self._shape, index, value, condition)
        owned = frozenset(loop for loop in loops if loop in index)
        scatters = any(e.op != "constant" and e not in owned for e in index)
        summed = [loop for loop in loops if loop not in owned]
        costly = costly_variables([entry])
        if not scatters and not summed:
            self._groups["store", loops, owned].append(entry)
        elif scatters or len(summed) > 1 or (summed[0] in costly and not owned <= costly):
            # A term whose condition can skip a loop needs its loops in an order of its own.
            skips = bool(entry.condition.free - owned and costly - entry.condition.free)
            self._groups["scatter", loops, owned, skips].append(entry)
        else:
            self._groups["fold", (*(v for v in loops if v in owned), *summed), owned].append(entry)

    def finish(self) -> None:
        scope, b = self._lowering, self._lowering.builder
        scope.buffers[self._node] = []
        for (action, loops, owned, *_), entries in self._groups.items():
            buffer = scope.temporary(self._node)
            whole_loops, indices = scope.space.cover(buffer.extents)
            whole = [b.index(index, buffer.extents) for index in indices]
            # Only a scatter starts from zeros, so the others must reach every element.
            if owned != set(whole_loops) or not {e.at for e in entries} <= set(whole):
                action = "scatter"
            if action != "scatter":
                used = {entry.at for entry in entries}
                entries += [Entry(x, b.constant(0.0), b.true) for x in whole if x not in used]
            scope.statements.append(Statement(action, buffer, loops, entries, owned=owned))
            scope.buffers[self._node].append(buffer)


def _sum_like(scope: Storage, node: Node, index: Position) -> Element:
    x, extents = node.operands[0], scope.extents(node.shape)
    extra = x.rank - len(extents)
    axes = tuple(axis for axis, extent in enumerate((1,) * extra + extents) if extent == 1)
    total = ReduceSum(axes)(x)
    return (yield total, (scope.builder.constant(0),) * extra + index)


def _fold(reduction: Reduce, scope: Storage, node: Node, index: Position) -> Element:
    if node in scope.buffers:
        return scope.read(node, index)
    b, graph, (x,) = scope.builder, scope.graph, node.operands
    formula, extents = reduction.combiner, scope.extents(x.shape)
    axes = sorted({axis for axis in reduction.axes if extents[axis] != 1})
    unrolled = scope.space.unrolled(extents) | scope.space.taps(x.shape)
    if not axes:
        return (yield x, index)
    is_ordered = formula == "Add" and node in scope.pinned and not is_summed_once(node)
    # Whether threads may each fold a segment, which the runtime then merges.
    can_split = x.is_floating and formula != "Multiply" and not is_ordered

    if len(axes) > 1:
        is_total = can_split and len(axes) == sum(extent != 1 for extent in extents)
        if is_total and (flat := (yield from scope.flat(x))):
            _store_fold(scope, node, formula, (flat[0],), [(index, flat[2])])
            return scope.read(node, index)

        # One axis at a time: the short ones first, and then those that leave least behind.
        def rank(axis: int) -> tuple[bool, bool, int]:
            left = x.shape[:axis] + x.shape[axis + 1 :]
            return axis not in unrolled, graph.is_broadcast(left), -axis

        first = type(reduction)((min(axes, key=rank),))(x)
        return (yield type(reduction)(tuple(axes))(first), index)

    (axis,) = axes

    def along(index: Position, entry: Expr) -> tuple[Node, Position]:
        return x, (*index[:axis], entry, *index[axis + 1 :])

    def in_place(index: Position, origin: int | None = None) -> Element:
        variable = scope.inner_variable(x, axis, index)
        value = yield along(index, variable)
        parts = []
        for condition, term in b.terms(value if formula == "Add" else b.dense(value)):
            if solved := b.solve(condition, variable, [term]):
                parts.append((solved[0], solved[1][0]))
            else:
                loop = b.fold(
                    formula, variable, (condition, term), node=origin, is_ordered=is_ordered
                )
                parts.append((b.true, loop))
        return b.sum_of(parts)

    if isinstance(length := extents[axis], int) and axis in unrolled:
        values = []
        for step in range(length):
            values.append((yield along(index, b.constant(step))))
        if x.is_floating:
            combine = functools.partial(b.formula, formula)
        else:
            combine = functools.partial(b.make, "integer", "int", data=formula)
        return functools.reduce(combine, values or [identity_of(b, formula, kind_of(x.dtype))])
    if scope.is_inlined(node):
        return (yield from in_place(index, node.number))
    if not can_split:
        yield from scope.store(node, in_place)
        return scope.read(node, index)

    loops, indices = scope.space.cover(scope.extents(node.shape))
    variable, terms = scope.space.variable(extents[axis], loops), []
    for kept in indices:
        terms.append((kept, (yield along(kept, variable))))
    _store_fold(scope, node, formula, (*loops, variable), terms)
    return scope.read(node, index)


def _store_fold(
    scope: Storage, node: Node, formula: str, loops: Position, values: list[Any]
) -> None:
    if formula == "Add":
        total = _Sum(scope, node)
        for index, value in values:
            for term in scope.builder.terms(value):
                total.add(loops, index, term)
        return total.finish()
    buffer = scope.temporary(node)
    entries = [scope.entry(buffer, index, value) for index, value in values]
    scope.statements.append(Statement("fold", buffer, loops, entries, formula))
    scope.buffers[node] = [buffer]


def _recurrence(recurrence: Recurrence, scope: Storage, node: Node, index: Position) -> Element:
    """A "carry" comes from the step before, and hands `factor * carry + term` to the next."""
    if node not in scope.buffers:
        b, axis, buffer = scope.builder, recurrence.axis, scope.temporary(node)
        step = b.variable((buffer.extents[axis],), "serial")
        start = b.constant(float(recurrence.start))
        last = b.shifted(scope.length(node, axis), -1)
        place = b.minus(last, step) if recurrence.reverse else step
        loops, rows = scope.space.cover(replaced(buffer.extents, axis, ()))
        entries = []
        for at in (replaced(row, axis, (place,), count=0) for row in rows):
            factor, term = yield from operands_at(node, at)
            reached = b.make("carry", "real", factor, term, start, step)
            entries.append(scope.entry(buffer, at, reached))
        scope.statements.append(Statement("store", buffer, (*loops, step), entries))
        scope.buffers[node] = [buffer]
    return scope.read(node, index)


def simpler_searches(readers: dict[Node, list[Node]], roots: Sequence[Node]) -> dict[Node, Node]:
    """What stands for the search of an extremum, as far as no gradient reads that.

    Only a tie needs the runner-up, and the extremum by itself needs no search at all.
    """

    def takes_the_best(reader: Node) -> bool:
        if isinstance(reader.primitive, Index):
            return reader.primitive.key[-1] in (0, (None, 1, None))
        return isinstance(reader.primitive, Extremum)

    def are_all(test: Callable[[Node], bool], searches: list[Node]) -> bool:
        return not any(x in roots or not all(map(test, readers[x])) for x in searches)

    # Equal searches are one, so all must do without it.
    alike = collections.defaultdict(list)
    for x in (x for x in readers if isinstance(x.primitive, ArgTopK) and x.primitive.k == 2):
        alike[x.operands[0], x.primitive.attributes["largest"]].append(x)
    simpler: dict[Node, Node] = {}
    for (x, largest), searches in alike.items():
        if are_all(lambda reader: isinstance(reader.primitive, Extremum), searches):
            fold = (ReduceMax if largest else ReduceMin)((x.rank - 1,))(x)
            simpler.update((y, fold) for search in searches for y in readers[search])
        elif are_all(takes_the_best, searches):
            simpler.update(dict.fromkeys(searches, ArgTopK(1, largest, min_length=0)(x)))
    return simpler


def _top_k(top_k: ArgTopK, scope: Storage, node: Node, index: Position) -> Element:
    b, (x,) = scope.builder, node.operands
    k, largest = top_k.k, bool(top_k.largest)
    if top_k.min_length:  # That has been checked, and without it equal searches are one node.
        return (yield ArgTopK(k, largest, min_length=0)(x), index)

    def in_place(index: Position, origin: int | None = None) -> Element:
        variable = scope.inner_variable(x, -1, index[:-1])
        value = yield x, (*index[:-1], variable)
        # A row that is all zeros needs no search.
        guard, terms = b.true, b.terms(value)
        if len(terms) == 1 and variable not in terms[0][0].free:
            guard, value = terms[0]
        found = b.loop("select", "other", variable, value, guard, top_k=(k, largest), node=origin)
        places = [b.make("place", "int", found, data=rank) for rank in range(k)]
        for rank in range(k) if guard is not b.true else ():
            first = b.clamp(b.constant(rank), scope.length(x, -1))
            places[rank] = b.where(guard, places[rank], first)
        for rank in range(1, k):
            places[0] = b.where(b.equal(index[-1], b.constant(rank)), places[rank], places[0])
        return places[0]

    extents = scope.extents(x.shape)
    if extents[-1] == 0:
        return b.constant(0)
    if len(extents) - 1 in scope.space.unrolled(extents):
        return (yield from in_place(index))
    if node.number not in scope.stored and scope.graph.is_broadcast(node.shape[:-1]):
        return (yield from in_place(index, node.number))
    if node not in scope.buffers:
        yield from scope.store(node, in_place)
    return scope.read(node, index)


def _is_stored_scatter(scope: Storage, node: Node) -> bool:
    """A few updates into each row need no buffer if the row is short or lies in a broadcast."""
    scatter: Any = node.primitive
    picked = scope.extents(node.operands[1].shape[scatter.batch_dims :])
    is_short = scope.space.is_short(scope.extent(node.shape[scatter.axis]))
    return len(scope.space.unrolled(picked)) < len(picked) or not (
        is_short or scope.is_inlined(node)
    )


def _scatter(scope: Storage, node: Node, total: _Sum) -> Steps:
    b, space, (updates, indices, _) = scope.builder, scope.space, node.operands
    scatter: Any = node.primitive
    axis, batch_dims = scatter.axis, scatter.batch_dims
    after, size = axis + indices.rank - batch_dims, scope.length(node, axis)
    if not scatter.drop:
        yield from scope.check(indices, size)
    extents = space.extents(updates.shape)
    loops, sources = space.cover(extents, by_parts=True, by_factors=range(axis, after))
    for source in sources if size is not b.constant(0) else ():
        place = yield indices, source[:batch_dims] + source[axis:after]
        valid = b.is_index(place, size) if scatter.drop else b.true
        target = (*source[:axis], b.clamp(place, size), *source[after:])
        for term in b.terms(b.sum_of([(valid, (yield updates, source))])):
            total.add(loops, target, term)


def _scatters_in(scope: Storage, node: Node) -> list[Node]:
    """The stored scatters of which a node is the sum, if it is nothing else."""
    found: list[Node] = []
    pending = [node]
    while pending and len(found) + len(pending) <= _MAX_SHARING:
        part = pending.pop()
        if scope.extents(part.shape) != scope.extents(node.shape):
            break
        if part.primitive == _ADD:
            pending += part.operands
        elif isinstance(part.primitive, ScatterAdd) and _is_stored_scatter(scope, part):
            found.append(part)
        else:
            break
    else:
        return [] if pending else found[::-1]
    return []


def _scatter_add(scope: Storage, node: Node, index: Position) -> Element:
    if node not in scope.buffers and (scatters := _scatters_in(scope, node)):
        total = _Sum(scope, node)
        for term in scatters:
            yield from _scatter(scope, term, total)
        total.finish()
    if node in scope.buffers:
        return scope.read(node, index)
    if not isinstance(scatter := node.primitive, ScatterAdd):
        return (yield from node.primitive.element(scope, node, index))

    b, (updates, indices, _) = scope.builder, node.operands
    axis, batch_dims = scatter.axis, scatter.batch_dims
    if not scatter.drop:
        yield from scope.check(indices, scope.length(node, axis))
    terms = []
    for pick in scope.space.cover(scope.extents(indices.shape[batch_dims:]))[1]:
        place = yield indices, index[:batch_dims] + pick
        value = yield updates, index[:axis] + pick + index[axis + 1 :]
        terms.append((b.equal(index[axis], place), value))
    return b.sum_of(terms)


def _of_matrix(function: MatrixFunction, scope: Storage, node: Node, index: Position) -> Element:
    """A routine leaves its result in registers, which no variable can choose among. One that runs
    along a few columns would have it called again and again."""
    if is_on_large_matrices(node):
        value = yield from function.large_element(scope, node, index)
        if function.whole_axes and value.op == "load":  # So that a product reads it where it lies.
            scope.buffers[node] = [value.data]
        return value
    if node not in scope.buffers:
        has_few_columns = function.whole_axes and is_short(node.shape[-1])
        axes = {*function.whole_axes, *[-1] * bool(has_few_columns)}
        if all(index[axis].op == "constant" for axis in axes):
            return (yield from function.element(scope, node, index))
        yield from scope.store(node, functools.partial(function.element, scope, node))
    return scope.read(node, index)


def element(scope: Storage, node: Node, index: Position) -> Element:
    """One element of any node but an input."""
    primitive = node.primitive
    if isinstance(primitive, SumLike | PartialSumLike):
        return _sum_like(scope, node, index)
    if isinstance(primitive, Reduce):
        return _fold(primitive, scope, node, index)
    if isinstance(primitive, Recurrence):
        return _recurrence(primitive, scope, node, index)
    if isinstance(primitive, ArgTopK):
        return _top_k(primitive, scope, node, index)
    if isinstance(primitive, MatrixFunction):
        return _of_matrix(primitive, scope, node, index)
    if isinstance(primitive, ScatterInto):
        return scattered_into(scope, node, index)
    if isinstance(primitive, ScatterAdd) or primitive == _ADD:
        return _scatter_add(scope, node, index)
    return primitive.element(scope, node, index)
