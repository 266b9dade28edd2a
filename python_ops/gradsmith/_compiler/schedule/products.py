"""Lowers matrix products, whose factors and results all get a buffer.

    v0 = MatrixProduct(Tanh(x0), x1)                 for i0 in n0 * n1:
    return Add(v0, x2)                     ->            tmp0[i0] = Tanh(in0[i0])
                                                     out0 = tmp0 @ in1 + in2

The engine adds a bias as it goes. It also adds up the products in the gradient of weights that
were used several times.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradsmith._compiler.graph.ir import Element, Node, Position
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, Index, SumLike
from gradsmith._compiler.graph.primitives.pointwise import (
    Elementwise,
    EnsureShape,
    StopGradient,
    StraightThrough,
)
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.saving import MAX_REPEATED_TERMS
from gradsmith._compiler.graph.scalars import Extent
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.space import sides_of_cube
from gradsmith._compiler.schedule.statements import Buffer, Product
from gradsmith._compiler.schedule.storage import Body, Steps, Storage, requested

_ADD, _SUM_OF_ROWS = Elementwise("Add"), MatrixProduct(transpose_a=True, transpose_b=False)
COPIES = (BroadcastLike, EnsureShape, StopGradient, StraightThrough, SumLike)
_MAX_TERMS = 64


class _Sum(NamedTuple):
    terms: tuple[Node, ...]
    bias: Node | None = None


def _size(extents: Sequence[Extent]) -> float:
    return math.prod(n if isinstance(n, int) else math.inf for n in extents)


class Products:
    def __init__(
        self, scope: Storage, readers: dict[Node, list[Node]], roots: Sequence[Node]
    ) -> None:
        self._scope, self._readers, self._roots = scope, readers, set(roots)
        # The factors that have been copied, since they lie elsewhere in another layout or type.
        self._copies: dict[tuple[Body, Node], Buffer] = {}
        # What the engine computes.
        self.sums: dict[Node, _Sum] = {}
        for node in (node for node in scope.graph.nodes if node in readers):
            if isinstance(node.primitive, MatrixProduct) and self._needs_engine(node):
                self.sums[node] = _Sum((node,))
            elif node.primitive == _ADD and (total := self._joined(node)):
                self.sums[node] = total
        factors = (x for total in self.sums.values() for term in total.terms for x in term.operands)
        self.factors = {self.copied(x)[-1] for x in factors}
        applied = (
            x for total in self.sums.values() for x in total.terms if x.primitive != _SUM_OF_ROWS
        )
        self.weights = {self.copied(x.operands[1])[-1] for x in applied}

    def _needs_engine(self, product: Node) -> bool:
        """In a loop, a product with small weights or few rows is faster as a sum."""
        result, left, right = (self._scope.extents(x.shape) for x in (product, *product.operands))
        weights, other = (result, right) if product.primitive == _SUM_OF_ROWS else (right, result)
        are_few = (
            _size(left[:1]) < costs.LANES and min(map(_size, (left, other))) <= costs.SMALL_CELL
        )
        is_large = _size(weights) > costs.SMALL_CELL and not are_few
        return not product.steps or is_large or bool(sides_of_cube(product))

    def copied(self, node: Node) -> list[Node]:
        """The chain of views that ends in `node`, from the last to the first."""
        chain, extents = [node], self._scope.extents
        while isinstance(node.primitive, COPIES):
            (node,) = node.operands[node.primitive.reads]
            if extents(node.shape) != extents(chain[0].shape):
                break
            chain.append(node)
        return chain

    def _absorbed(self, part: Node, whole: Node) -> _Sum | None:
        chain, extents = self.copied(part), self._scope.extents
        is_private = all(len(self._readers[x]) == 1 and x not in self._roots for x in chain)
        is_alike = extents(part.shape) == extents(whole.shape) and chain[-1].steps == whole.steps
        return self.sums.get(chain[-1]) if is_private and is_alike else None

    def _joined(self, node: Node) -> _Sum | None:
        extents, (first, second) = (
            self._scope.extents,
            (self._absorbed(x, node) for x in node.operands),
        )
        if first and second:
            terms = first.terms + second.terms
            kinds = {(term.primitive, extents(term.operands[0].shape)) for term in terms}
            fits = len(kinds) == 1 and terms[0].primitive == _SUM_OF_ROWS
            return _Sum(terms) if fits and len(terms) <= _MAX_TERMS else None
        total, bias = (first, node.operands[1]) if first else (second, node.operands[0])
        if not total or total.bias or total.terms[0].primitive.attributes["transpose_a"]:
            return None
        columns = extents(node.shape)[1]
        return (
            _Sum(total.terms, bias) if extents(bias.shape) in [(columns,), (1, columns)] else None
        )

    def element(self, node: Node, index: Position) -> Element:
        scope = self._scope
        if node not in scope.buffers:
            yield from self._multiply(self.sums[node], result := scope.temporary(node))
            scope.buffers[node] = [result]
        return scope.read(node, index)

    def sums_rows(self, node: Node) -> bool:
        """Whether it is a product that `add_to` takes, and that has no other reader."""
        total = self._absorbed(node, node)
        return bool(total and total.terms[0].primitive == _SUM_OF_ROWS)

    def add_to(self, total: Buffer, node: Node) -> Steps:
        yield from self._multiply(self.sums[self.copied(node)[-1]], total, accumulates=True)

    def costly_sums(self, nodes: Sequence[Node]) -> list[Node]:
        """Those of these nodes, in order, that are a deep product with its addends, or a slice."""
        extents, found = self._scope.extents, list[Node]()
        for node in nodes:
            if isinstance(product := node.primitive, MatrixProduct):
                depth = extents(node.operands[0].shape)[not product.transpose_a]
                found += [node] * (node in self.sums and _size([depth]) > MAX_REPEATED_TERMS)
            elif node.primitive == _ADD or isinstance(node.primitive, COPIES):
                parts = (x for x in node.operands[node.primitive.reads] if x in found)
                found += [node] * any(extents(x.shape) == extents(node.shape) for x in parts)
            elif isinstance(node.primitive, Index) and node.operands[0] in found:
                found.append(node)
        return found

    def _multiply(self, total: _Sum, result: Buffer, accumulates: bool = False) -> Steps:
        operands = []
        for x in [*(x for term in total.terms for x in term.operands), *filter(None, [total.bias])]:
            operands.append((yield from self.buffer_of(x)))
        kind: Any = total.terms[0].primitive
        depth = operands[0].extents[not kind.transpose_a]
        self._scope.statements.append(
            Product(result, operands, depth, kind.transpose_a, kind.transpose_b, accumulates)
        )

    def buffer_of(self, node: Node) -> Steps:
        """A buffer that holds all its elements, in the compute type."""
        scope, source = self._scope, self.copied(node)[-1]
        buffer = scope.temporary(node)
        for index in scope.space.cover(buffer.extents)[1][:1]:
            yield source, index  # Which has it stored, if it is to be.
        with scope.inside(home := scope.home(source)):
            held: list[Buffer] = scope.buffers.get(source, [])
            if len(held) == 1 and held[0].dtype == buffer.dtype:
                return held[0]
            if (home, source) not in self._copies:
                yield from scope.fill(buffer, source, functools.partial(requested, source))
        return self._copies.setdefault((home, source), buffer)
