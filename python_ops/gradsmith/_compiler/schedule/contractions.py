"""Lowers contractions, whose factors are read through windows and transpositions where they lie.

    v0 = Windows(Tanh(x0), before=1)        for i0 in 10, i1 in n0:
    return Contraction(v0, x1)        ->        tmp0[i0, i1] = Tanh(in0[i0 - 1, i1]) or 0
                                            contract i0 in 8, i1 in 3, i2 in n0, i3 in n1:
                                                out0[i0, i3] += tmp0[i0 + i1, i2] * in1[i1, i2, i3]

Only what lies under the views is stored, with any padding around it. ops_cc/cpu/contraction.cc
computes the sum. On a GPU it is a nest like any other.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradsmith._compiler.graph.ir import Element, Node, Position
from gradsmith._compiler.graph.primitives.contraction import (
    Contraction,
    Labels,
    TieFreeContraction,
    is_of_pairs,
)
from gradsmith._compiler.graph.primitives.movement import Index, Regroup, Transpose
from gradsmith._compiler.graph.primitives.windows import Windows
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule.products import COPIES, Products
from gradsmith._compiler.schedule.statements import Buffer, Statement
from gradsmith._compiler.schedule.storage import Body, Steps, Storage
from gradsmith._compiler.schedule.strides import stride_along

_VIEWS = (Index, Regroup, Transpose, *COPIES)


class _View(NamedTuple):
    """Where a factor's elements lie."""

    source: Node
    position: Position
    # The zeros before and after each padded axis of the source.
    margins: tuple[tuple[int, tuple[int, int]], ...] = ()


class Contractions:
    def __init__(
        self,
        scope: Storage,
        readers: dict[Node, list[Node]],
        roots: Sequence[Node],
        products: Products,
    ) -> None:
        self._scope, self._products = scope, products
        self._padded: dict[tuple[Body, Node, object], Buffer] = {}
        # What the engine computes: a contraction, or its pairs in the order of their one reader.
        self.nodes: dict[Node, tuple[Node, Labels]] = {}
        for node in sorted(readers, key=lambda x: x.number):
            if isinstance(node.primitive, Contraction):
                self.nodes[node] = node, node.primitive.result
            elif isinstance(node.primitive, Transpose):
                chain = products.copied(*node.operands)
                is_private = all(len(readers[x]) == 1 and x not in roots for x in chain)
                if is_private and chain[-1] in self.nodes and is_of_pairs(self.nodes[chain[-1]][0]):
                    product, labels = self.nodes.pop(chain[-1])
                    self.nodes[node] = product, tuple(labels[i] for i in node.primitive.order)
        pairs = (node for node, (product, _) in self.nodes.items() if is_of_pairs(product))
        scope.pairs.update(scope.extents(node.shape) for node in pairs)
        views = (
            view
            for product, _ in self.nodes.values()
            for view in self._views(product, self._variables(product))
        )
        # What is stored as it stands.
        self.factors = {products.copied(x.source)[-1] for x in views if not x.margins}

    def _variables(self, node: Node) -> dict[int, Expr]:
        """One for each label, or 0 for an axis of length 1."""
        product, found = node.primitive, dict[int, Expr]()
        assert isinstance(product, Contraction)
        axes = (axis for x in node.operands for axis in x.shape)
        for label, axis in dict(zip(product.left + product.right, axes, strict=True)).items():
            extent, zero = self._scope.extent(axis), self._scope.builder.constant(0)
            found[label] = (
                zero if extent == 1 else self._scope.space.variable(extent, found.values())
            )
        return found

    def _views(self, node: Node, entries: dict[int, Expr]) -> list[_View]:
        terms = zip(node.operands, node.primitive.attributes.values(), strict=False)
        return [self._view(x, tuple(entries[i] for i in labels)) for x, labels in terms]

    def _view(self, node: Node, position: Position) -> _View:
        scope = self._scope
        while isinstance(node.primitive, _VIEWS) and node not in self.nodes:
            if node is not (original := self._products.copied(node)[-1]):
                node = original
                continue
            if isinstance(node.primitive, COPIES):  # It broadcasts or sums.
                break
            source, place = next(node.primitive.element(scope, node, position))
            if not all(map(self._is_strided, place)):
                break
            node, position = source, place
        # What windows slide over keeps its own layout, which its author has chosen for them.
        axes, margins = list(range(node.rank)), dict[int, tuple[int, int]]()
        while isinstance(sliding := node.primitive, Windows):
            if not {sliding.axis, sliding.axis + 1} <= set(axes):  # Windows of windows.
                break
            lengths = (scope.extent(x.shape[sliding.axis]) for x in (node.operands[0], node))
            margins = {axis - (axis > sliding.axis): x for axis, x in margins.items()}
            if max(before_and_after := sliding.margins(*lengths)) > 0:
                margins[sliding.axis] = before_and_after[0], max(before_and_after[1], 0)
            axes = [i - (i > sliding.axis) for i in axes if i - sliding.axis not in (0, 1)]
            node, position = node.operands[0], sliding.source_position(scope, node, position)
        return _View(node, position, tuple(sorted(margins.items())))

    def _is_strided(self, entry: Expr) -> bool:
        """Whether it starts at 0, and goes forward evenly with each variable."""
        b = self._scope.builder
        strides = (stride_along(variable, entry) for variable in entry.free)
        is_even = all(stride and stride[0] > 0 for stride in strides)
        return is_even and bool(entry.free or entry is b.constant(0)) and not _has_offset(entry)

    def element(self, node: Node, index: Position) -> Element:
        if node not in self._scope.buffers:
            yield from self._contract(node)
        return self._scope.read(node, index)

    def _contract(self, node: Node) -> Steps:
        scope, b, (product, labels) = self._scope, self._scope.builder, self.nodes[node]
        entries, loads = self._variables(product), []
        for view in self._views(product, entries):
            before = {axis: margin for axis, (margin, _) in view.margins}
            position = tuple(b.shifted(x, before.get(i, 0)) for i, x in enumerate(view.position))
            loads.append(scope.load((yield from self._buffer_of(view)), "real", position))
        result = scope.temporary(node)
        term = b.make("formula", "real", *loads, data="Multiply")
        entry = scope.entry(result, tuple(entries[i] for i in labels), term)
        loops = tuple(x for x in entries.values() if x.free)
        keeps_ties = not isinstance(product.primitive, TieFreeContraction)
        statement = Statement("contract", result, loops, [entry], keeps_ties=keeps_ties)
        scope.statements.append(self._as_fold(statement) if scope.gpu else statement)
        scope.buffers[node] = [result]

    def _as_fold(self, contraction: Statement) -> Statement:
        """With one loop along all that is summed, which a GPU can then share out."""
        b, ((at, term, _),) = self._scope.builder, contraction.entries
        kept = tuple(x for x in at.args if x.free)
        if not (summed := [x for x in contraction.loops if x not in kept]):
            return Statement("store", contraction.buffer, kept, contraction.entries)
        extents = tuple(x.extents[0] for x in summed)
        step = b.variable(extents, "outer", kept)
        (term,) = b.replace([term], dict(zip(summed, b.unravel(step, extents), strict=True)))
        entry = contraction.entries[0]._replace(value=term)
        return Statement("fold", contraction.buffer, (*kept, step), [entry])

    def _buffer_of(self, view: _View) -> Steps:
        scope, source, margins = self._scope, view.source, dict(view.margins)
        if not margins:
            return (yield from self._products.buffer_of(source))
        with scope.inside(home := scope.home(source)):
            if (key := (home, source, view.margins)) not in self._padded:
                buffer = scope.temporary(source)
                buffer.extents = tuple(
                    n + sum(margins.get(axis, ())) if isinstance(n, int) else n
                    for axis, n in enumerate(buffer.extents)
                )
                loops, indices = scope.space.cover(buffer.extents)
                entries = []
                for index in indices:
                    value = yield from self._padded_element(source, margins, index)
                    entries.append(scope.entry(buffer, index, value))
                scope.statements.append(Statement("store", buffer, loops, entries))
                self._padded[key] = buffer
        return self._padded[key]

    def _padded_element(
        self, source: Node, margins: dict[int, tuple[int, int]], index: Position
    ) -> Element:
        b, place, inside = self._scope.builder, list(index), self._scope.builder.true
        for axis, (before, _) in margins.items():
            entry, length = b.shifted(index[axis], -before), self._scope.length(source, axis)
            place[axis], inside = (
                b.clamp(entry, length),
                b.all_of(inside, b.is_index(entry, length)),
            )
        if inside is b.false:
            return b.constant(0.0)
        return b.where(inside, b.dense((yield source, tuple(place))), b.constant(0.0))


def _has_offset(entry: Expr) -> bool:
    """Whether a sum has a term without a variable."""
    return entry.op == "plus" and any(not x.free or _has_offset(x) for x in entry.args)
