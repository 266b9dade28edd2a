"""Lowers a graph to statements. This is where it is settled what gets a buffer.

Only the results of reductions and scatters do. Even one of those is computed where it is needed,
in a loop of its own, if it would be as large as a broadcast product.
"""

import collections
import functools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

from gradsmith.compiler._elements import RULES, Steps, apply_formula, kind_of, rule
from gradsmith.compiler._expressions import Builder, Expr, reachable
from gradsmith.compiler._graph import Graph, Node
from gradsmith.compiler._primitives import FOLDS
from gradsmith.compiler._space import Index, Space
from gradsmith.compiler._statements import Buffer, Entry, Lowered, Statement, costly_variables

Filling: TypeAlias = Generator[tuple[Node, Index], Expr, Any]

# So many scatters may share one buffer.
_MAX_SHARING = 256
_IDENTITIES = {
    "real": {"Add": 0.0, "Maximum": -math.inf, "Minimum": math.inf},
    "int": {"Add": 0, "Maximum": -(2**63), "Minimum": 2**63 - 1},
}


def identity_of(builder: Builder, formula: str, kind: str) -> Expr:
    return builder.constant(_IDENTITIES[kind][formula])  # type: ignore[index]


def fold_term(
    b: Builder, formula: str, variable: Expr, term: tuple[Expr, Expr], *context: Expr, origin: Any
) -> Expr:
    """A loop that folds a value where a condition holds. `origin` is the number of its node."""
    (condition, value), zero = term, b.constant(0.0)
    inside = b.all_of(*(c for c in b.conjuncts(condition) if variable in c.free))
    outside = b.all_of(*(c for c in b.conjuncts(condition) if variable not in c.free))
    body = b.where(inside, value, zero)
    loop = b.make("fold", value.kind, variable, body, outside, *context, data=(formula, origin))
    return b.where(outside, loop, zero)


class Lowering:
    """`stored` has the numbers of reductions that get a buffer whatever their size."""

    def __init__(self, graph: Graph, stored: set[int]) -> None:
        self.graph, self.stored = graph, stored
        self.builder = Builder()
        self.space = Space(graph, self.builder)
        self.compute_type = graph.compute_type
        self.statements: list[Statement] = []
        # A node with several buffers is their sum.
        self.buffers = {node: [self._buffer_as(node)] for node in graph.inputs}
        self._elements: dict[tuple[Node, Index], Expr] = {}
        self._checked: set[tuple[Node, Expr, str]] = set()

    def run(self, wanted: Sequence[bool]) -> Lowered:
        inputs = [self.buffers[node][0] for node in self.graph.inputs]
        outputs = [
            *map(self._buffer_as, self.graph.outputs),
            *map(self.temporary, self.graph.saved),
        ]
        for node, buffer, is_wanted in zip(
            self.graph.outputs + self.graph.saved, outputs, wanted, strict=True
        ):
            if is_wanted:
                self._drive(self._fill_output(node, buffer, inputs))
            else:
                buffer.extents = (0,)
        bounds = self.space.bounds
        return Lowered(self.builder, self.compute_type, bounds, inputs, outputs, self.statements)

    def _drive(self, steps: Filling) -> None:
        stack: list[tuple[Any, Filling]] = [(None, steps)]
        answer: Any = None
        while stack:
            try:
                node, index = stack[-1][1].send(answer)
            except StopIteration as done:
                answer = self._elements[stack.pop()[0]] = done.value
                continue
            # Broadcasting: an operand takes the last entries of the index, where it is not 1 long.
            entries = zip(index[len(index) - len(node.shape) :], node.shape, strict=True)
            zero = self.builder.constant(0)
            index = tuple(zero if self.space.extent(axis) == 1 else i for i, axis in entries)
            answer = self._elements.get((node, index))
            if answer is None:
                stack.append(((node, index), RULES[node.op](self, node, index)))

    def length(self, node: Node, axis: int) -> Expr:
        return self.builder.length(self.space.extent(node.shape[axis]))

    def _buffer_as(self, node: Node) -> Buffer:
        dtype = "float32" if node.dtype.endswith("float16") else node.dtype
        return Buffer(dtype, self.space.extents(node.shape))

    def temporary(self, node: Node) -> Buffer:
        dtype = self.compute_type if node.is_floating else "int64"
        return Buffer(dtype, self.space.extents(node.shape))

    def entry(self, buffer: Buffer, index: Index, value: Expr, condition: Any = None) -> Entry:
        b = self.builder
        return Entry(b.ravel(index, buffer.extents), b.dense(value), condition or b.true)

    def read(self, node: Node, index: Index) -> Expr:
        b, kind = self.builder, kind_of(node.dtype)
        loads = [
            b.make("load", kind, b.ravel(index, x.extents), data=x) for x in self.buffers[node]
        ]
        return loads[0] if len(loads) == 1 else b.sum_of((b.true, load) for load in loads)

    def check(
        self, node: Node, size: Expr, as_index: Callable[[Expr], Expr] = lambda x: x
    ) -> Filling:
        """Has every element of `node` checked, whether or not a loop comes to use it."""
        if (key := (node, size, as_index.__name__)) in self._checked:
            return
        self._checked.add(key)
        b, (loops, indices) = self.builder, self.space.cover(self.space.extents(node.shape))
        entries = []
        for index in indices:
            place = as_index((yield node, index))
            if b.is_index(place, size) is not b.true:
                entries.append(Entry(place, size, b.true))
        if entries:
            self.statements.append(Statement("check", None, loops, entries))

    def flat(self, node: Node) -> Filling:
        """One loop over all of `node` and the element under it, if that needs no division."""
        if cover := self.space.cover_flat(self.space.extents(node.shape)):
            loop, index = cover
            value = yield node, index
            if not any(expr.op in ("quotient", "remainder") for expr in reachable([value])):
                return loop, index, value
        return None

    def _fill_output(self, node: Node, buffer: Buffer, inputs: list[Buffer]) -> Filling:
        b = self.builder
        while node.op in ("Reshape", "ReshapeLike"):  # Which leave each element in its place.
            node = node.operands[0]
        flat, shaped = (yield from self.flat(node)), self.temporary(node)
        loops, indices = ((flat[0],), [flat[1]]) if flat else self.space.cover(shaped.extents)
        entries = []
        for index in indices:
            value = yield node, index
            if buffer.dtype == "int32":
                value = b.make("integer", "int", value, data="Narrow")
            entries.append(self.entry(shaped, index, value))

        sources = {
            e.value.data if e.value.op == "load" and e.value.args[0] is e.offset else None
            for e in entries
        }
        source = sources.pop() if len(sources) == 1 else None
        if (
            source
            and not source.alias
            and source not in inputs
            and source.dtype == buffer.dtype
            and b.length(*source.extents) is b.length(*buffer.extents)
        ):
            source.alias = buffer
        elif entries:
            self.statements.append(Statement("store", buffer, loops, entries))

    def is_inlined(self, node: Node) -> bool:
        return node.number not in self.stored and self.graph.is_product(node.shape)

    def inner_variable(self, x: Node, axis: int, index: Index) -> Expr:
        taken = (variable for entry in index for variable in entry.free)
        return self.builder.variable((self.space.extent(x.shape[axis]),), "inner", taken)

    def store(self, node: Node, element: Callable[[Index], Steps]) -> Filling:
        buffer = self.temporary(node)
        loops, indices = self.space.cover(buffer.extents)
        entries = []
        for index in indices:
            entries.append(self.entry(buffer, index, (yield from element(index))))
        self.statements.append(Statement("store", buffer, loops, entries))
        self.buffers[node] = [buffer]


class _Sum:
    """Sorts the terms of a stored sum by the kind of statement that suits each."""

    def __init__(self, lowering: Lowering, node: Node) -> None:
        self._lowering, self._node = lowering, node
        self._shape = lowering.temporary(node)
        self._groups: dict[tuple[Any, ...], list[Entry]] = collections.defaultdict(list)

    def add(self, loops: Index, index: Index, term: tuple[Expr, Expr]) -> None:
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
            self._groups["scatter", loops, owned].append(entry)
        else:
            self._groups["fold", (*(v for v in loops if v in owned), *summed), owned].append(entry)

    def finish(self) -> None:
        lowering, b = self._lowering, self._lowering.builder
        lowering.buffers[self._node] = []
        for (action, loops, owned), entries in self._groups.items():
            buffer = lowering.temporary(self._node)
            whole_loops, indices = lowering.space.cover(buffer.extents)
            offsets = [b.ravel(index, buffer.extents) for index in indices]
            # Only a scatter starts from zeros, so the others must reach every element.
            if owned != set(whole_loops) or not {e.offset for e in entries} <= set(offsets):
                action = "scatter"
            if action != "scatter":
                unused = set(offsets) - {entry.offset for entry in entries}
                entries += [Entry(o, b.constant(0.0), b.true) for o in offsets if o in unused]
            lowering.statements.append(Statement(action, buffer, loops, entries, owned=owned))
            lowering.buffers[self._node].append(buffer)


@rule("Input")
def _input(lowering: Lowering, node: Node, index: Index) -> Steps:
    yield from ()
    return lowering.read(node, index)


@rule("SumLike")
def _sum_like(lowering: Lowering, node: Node, index: Index) -> Steps:
    x, extents = node.operands[0], lowering.space.extents(node.shape)
    extra = len(x.shape) - len(extents)
    axes = tuple(axis for axis, extent in enumerate((1,) * extra + extents) if extent == 1)
    total = lowering.graph.add("ReduceSum", x, axes=axes)
    return (yield total, (lowering.builder.constant(0),) * extra + index)


@rule(*FOLDS)
def _fold(lowering: Lowering, node: Node, index: Index) -> Steps:
    if node in lowering.buffers:
        return lowering.read(node, index)
    b, graph, (x,) = lowering.builder, lowering.graph, node.operands
    formula, extents = FOLDS[node.op], lowering.space.extents(x.shape)
    axes = sorted({axis for axis in node.attributes["axes"] if extents[axis] != 1})
    unrolled = lowering.space.unrolled(extents)
    if not axes:
        return (yield x, index)

    if len(axes) > 1:
        whole = x.is_floating and len(axes) == sum(extent != 1 for extent in extents)
        if whole and (flat := (yield from lowering.flat(x))):
            _store_fold(lowering, node, (flat[0],), [(index, flat[2])])
            return lowering.read(node, index)

        # One axis at a time: the short ones first, and then those that leave least behind.
        def rank(axis: int) -> tuple[bool, bool, int]:
            left = x.shape[:axis] + x.shape[axis + 1 :]
            return axis not in unrolled, graph.is_product(left), -axis

        first = graph.add(node.op, x, axes=(min(axes, key=rank),))
        return (yield graph.add(node.op, first, axes=tuple(axes)), index)

    (axis,) = axes

    def along(index: Index, entry: Expr) -> tuple[Node, Index]:
        return x, (*index[:axis], entry, *index[axis + 1 :])

    def in_place(index: Index, origin: int | None = None) -> Steps:
        variable = lowering.inner_variable(x, axis, index)
        value = yield along(index, variable)
        parts = []
        for condition, term in b.terms(value if formula == "Add" else b.dense(value)):
            if solved := b.solve(condition, variable, [term]):
                parts.append((solved[0], solved[1][0]))
            else:
                loop = fold_term(b, formula, variable, (condition, term), origin=origin)
                parts.append((b.true, loop))
        return b.sum_of(parts)

    if axis in unrolled:
        values = []
        for step in range(extents[axis]):
            values.append((yield along(index, b.constant(step))))
        if x.is_floating:
            combine = functools.partial(b.formula, formula)
        else:
            combine = functools.partial(b.make, "integer", "int", data=formula)
        return functools.reduce(combine, values or [identity_of(b, formula, kind_of(x.dtype))])
    if lowering.is_inlined(node):
        return (yield from in_place(index, node.number))
    if not x.is_floating:
        yield from lowering.store(node, in_place)
        return lowering.read(node, index)

    loops, indices = lowering.space.cover(lowering.space.extents(node.shape))
    variable, terms = lowering.space.variable(extents[axis], loops), []
    for kept in indices:
        terms.append((kept, (yield along(kept, variable))))
    _store_fold(lowering, node, (*loops, variable), terms)
    return lowering.read(node, index)


def _store_fold(lowering: Lowering, node: Node, loops: Index, values: list[Any]) -> None:
    if node.op == "ReduceSum":
        total = _Sum(lowering, node)
        for index, value in values:
            for term in lowering.builder.terms(value):
                total.add(loops, index, term)
        return total.finish()
    buffer = lowering.temporary(node)
    entries = [lowering.entry(buffer, index, value) for index, value in values]
    lowering.statements.append(Statement("fold", buffer, loops, entries, FOLDS[node.op]))
    lowering.buffers[node] = [buffer]


@rule("Best")
def _best(lowering: Lowering, node: Node, index: Index) -> Steps:
    b, (x,) = lowering.builder, node.operands
    k, largest = node.attributes["k"], bool(node.attributes["largest"])
    if node.attributes["needs"]:  # Its part was played when the shapes were checked.
        return (yield lowering.graph.add("Best", x, k=k, largest=largest, needs=0), index)

    def in_place(index: Index, origin: int | None = None) -> Steps:
        variable = lowering.inner_variable(x, -1, index[:-1])
        value = yield x, (*index[:-1], variable)
        selection = b.make("select", "other", variable, value, b.true, data=((k, largest), origin))
        places = [b.make("place", "int", selection, data=rank) for rank in range(k)]
        for rank in range(1, k):
            places[0] = b.where(b.equal(index[-1], b.constant(rank)), places[rank], places[0])
        return places[0]

    extents = lowering.space.extents(x.shape)
    if extents[-1] == 0:
        return b.constant(0)
    if len(extents) - 1 in lowering.space.unrolled(extents):
        return (yield from in_place(index))
    if node.number not in lowering.stored and lowering.graph.is_product(node.shape[:-1]):
        return (yield from in_place(index, node.number))
    if node not in lowering.buffers:
        yield from lowering.store(node, in_place)
    return lowering.read(node, index)


def _is_stored_scatter(lowering: Lowering, node: Node) -> bool:
    """Not so a few updates into each row of a product, as in the gradient of a minimum."""
    picked = lowering.space.extents(node.operands[1].shape[node.attributes["batch_dims"] :])
    return len(lowering.space.unrolled(picked)) < len(picked) or not lowering.is_inlined(node)


def _scatter(lowering: Lowering, node: Node, total: _Sum) -> Filling:
    b, space, (updates, indices, _) = lowering.builder, lowering.space, node.operands
    axis, batch_dims = node.attributes["axis"], node.attributes["batch_dims"]
    after, size = axis + len(indices.shape) - batch_dims, lowering.length(node, axis)
    if not node.attributes["drop"]:
        yield from lowering.check(indices, size)
    loops, sources = space.cover(space.extents(updates.shape))
    for source in sources if size is not b.constant(0) else ():
        place = yield indices, source[:batch_dims] + source[axis:after]
        valid = b.is_index(place, size) if node.attributes["drop"] else b.true
        target = (*source[:axis], b.confine(place, size), *source[after:])
        for term in b.terms(b.sum_of([(valid, (yield updates, source))])):
            total.add(loops, target, term)


def _scatters_in(lowering: Lowering, node: Node) -> list[Node]:
    """The stored scatters of which a node is the sum, if it is nothing else."""
    found: list[Node] = []
    pending = [node]
    while pending and len(found) + len(pending) <= _MAX_SHARING:
        part = pending.pop()
        if lowering.space.extents(part.shape) != lowering.space.extents(node.shape):
            break
        if part.op == "Add":
            pending += part.operands
        elif part.op == "ScatterAdd" and _is_stored_scatter(lowering, part):
            found.append(part)
        else:
            break
    else:
        return [] if pending else found[::-1]
    return []


@rule("ScatterAdd", "Add")
def _scatter_add(lowering: Lowering, node: Node, index: Index) -> Steps:
    if node not in lowering.buffers and (scatters := _scatters_in(lowering, node)):
        total = _Sum(lowering, node)
        for scatter in scatters:
            yield from _scatter(lowering, scatter, total)
        total.finish()
    if node in lowering.buffers:
        return lowering.read(node, index)
    if node.op == "Add":
        return (yield from apply_formula(lowering, node, index))

    b, (updates, indices, _) = lowering.builder, node.operands
    axis, batch_dims = node.attributes["axis"], node.attributes["batch_dims"]
    if not node.attributes["drop"]:
        yield from lowering.check(indices, lowering.length(node, axis))
    terms = []
    for pick in lowering.space.cover(lowering.space.extents(indices.shape[batch_dims:]))[1]:
        place = yield indices, index[:batch_dims] + pick
        value = yield updates, index[:axis] + pick + index[axis + 1 :]
        terms.append((b.equal(index[axis], place), value))
    return b.sum_of(terms)
