"""Forward mode: the derivatives of a graph's values along directions of one input.

    v0 = Sin(x0)          ->          v0 = Sin(x0)
                                      v1 = Up(x1, Cos(x0))   # x1 is the direction.

A tangent is made of nodes like any other, so it has a tangent in its turn. Each node gets just one
for each direction. So the k-th derivative takes k more values through a layer and not 2^k, as in
Taylor mode.
"""

import functools

from gradsmith._compiler.graph.autodiff import pull_back_to, sources_of
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import Result
from gradsmith._compiler.graph.primitives.custom import Upstream
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, zeros_like
from gradsmith._compiler.graph.primitives.pointwise import Elementwise, StraightThrough
from gradsmith._compiler.graph.scalars import reachable


class Direction:
    """The graph must be in the form that `Primitive.for_differentiation` gives."""

    def __init__(self, x: Node, tangent: Node) -> None:
        self._x = x
        # None stands for zeros.
        self._tangents: dict[Node, Node | None] = {x: tangent}

    def derivative(self, y: Node) -> Node:
        sources = sources_of(y.graph.needed([y]))
        pending = reachable([y], lambda x: () if x in self._tangents else sources[x])
        for node in (x for x in pending if x not in self._tangents and not x.steps):
            self._tangents[node] = self._tangent(node)
        return self._tangents[y] or zeros_like(y)

    def _tangent(self, node: Node) -> Node | None:
        primitive, known = node.primitive, self._tangents
        if not node.is_floating:
            return None
        if isinstance(primitive, Result):  # A loop goes back and forth as a whole.
            upstream = Upstream()(node)
            return _transposed(pull_back_to(self._x, node, upstream), upstream, known[self._x])
        terms = [
            self._term(node, i, tangent)
            for i in primitive.differentiable_operands(node)
            if (tangent := known.get(node.operands[i]))
        ]
        if not (terms := list(filter(None, terms))):
            return None
        total = functools.reduce(Elementwise("Add"), terms)
        is_whole = [x.root for x in total.shape] == [x.root for x in node.shape]
        return total if is_whole else BroadcastLike()(total, node)

    @staticmethod
    def _term(node: Node, operand: int, tangent: Node) -> Node | None:
        if isinstance(node.primitive, StraightThrough):
            return tangent
        if isinstance(node.primitive, Elementwise):
            return node.primitive.derivative(node, tangent, operand)
        upstream = Upstream()(node)
        return _transposed(node.primitive.gradient(node, upstream, operand), upstream, tangent)


def _transposed(gradient: Node | None, upstream: Node, tangent: Node | None) -> Node | None:
    """A gradient is linear in its upstream, and the gradient of that map is the tangent's."""
    return gradient and tangent and pull_back_to(upstream, gradient, tangent)
