"""A gradient that its author wrote, as part of the graph.

v0 = Exp(x0)
v1 = Upstream(v0, x0)
v2 = Multiply(v1, x0)                 # The gradient of x0, in terms of the one that arrives.
v3 = CustomGradient(v0, v1, x0, v2)   # It has the value of v0.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.graph.ir import (
    FLOATS,
    Element,
    Node,
    Position,
    Primitive,
    Scope,
    TensorType,
)
from gradsmith._compiler.graph.primitives.common import common_type, equal_shape
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, Join
from gradsmith._compiler.graph.primitives.pointwise import ElementwiseGradient, Where
from gradsmith._compiler.graph.primitives.sources import Constant, Source
from gradsmith._compiler.graph.scalars import reachable

# The primitives that are linear in any one of their operands, while the others stand still.
_PRODUCTS = ("Multiply", "Up", "Both", "MatrixProduct", "Contraction", "TieFreeContraction")
_LINEAR_IN_FIRST = (
    *("Divide", "Negative", "Cast", "RoundToType", "Check", "EnsureShape", "StopGradient"),
    *("BroadcastLike", "SumLike", "ReduceSum", "Index", "IndexAdjoint", "Transpose", "Reshape"),
    *("ReshapeLike", "ConcatAdjoint", "Gather", "ScatterAdd", "Windows", "WindowsAdjoint"),
)


@dataclass(frozen=True)
class Upstream(Source):
    """Stands for the gradient of its first operand, which is a function of the real ones after it.

    A custom gradient need not be linear, so two calls must never become one. The integers among
    the operands see to that: a number for the call, and the Step of each loop around it.
    """

    def infer(self, value: Node, *arguments: Node) -> TensorType:
        return common_type([value], FLOATS), value.shape

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        yield from ()
        return scope.builder.constant(0.0)

    def in_stock_ops(self, tf: Any, value: Any, *arguments: Any) -> Any:
        return tf.zeros_like(value)


def new_call(*operands: Node) -> Node:
    """An Upstream that is like no other."""
    graph = operands[0].graph
    return Upstream()(*operands, graph.add(Constant("int64", len(graph.nodes))))


def steps_after(upstream: Node, gradients: Iterable[Node]) -> list[Node]:
    """The nodes on the ways from one, such as an Upstream, to these, in order."""
    found = {upstream: None}
    for node in reachable(gradients, lambda x: x.operands if x.number > upstream.number else ()):
        if any(x in found for x in node.operands):
            found[node] = None
    return list(found)[1:]


@dataclass(frozen=True)
class CustomGradient(Primitive):
    """Takes a value and its Upstream, and then each argument followed by its gradient."""

    reads = slice(1)

    def infer(self, value: Node, upstream: Node, *pairs: Node) -> TensorType:
        if not isinstance(upstream.primitive, Upstream) or len(pairs) % 2:
            raise ValueError(
                "a custom gradient needs an Upstream, and a gradient for each argument"
            )
        for argument, gradient in zip(pairs[::2], pairs[1::2], strict=True):
            common_type([argument, gradient], FLOATS)
            equal_shape(argument.shape, gradient.shape, argument, gradient)
        return value.dtype, equal_shape(value.shape, upstream.shape, value, upstream)

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return range(2, len(node.operands), 2)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        written, copies = node.operands[operand + 1], {node.operands[1]: upstream}
        for step in steps_after(node.operands[1], [written]):
            copies[step] = step.primitive(*(copies.get(x, x) for x in step.operands))
        return copies.get(written, written)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield node.operands[0], position)


def _is_zero(node: Node) -> bool:
    while isinstance(node.primitive, BroadcastLike):
        node = node.operands[0]
    return isinstance(node.primitive, Constant) and node.primitive.number == 0


def _keeps_linear(node: Node, linear: set[Node]) -> bool:
    primitive, operands = node.primitive, node.operands[node.primitive.reads]
    places = [i for i, x in enumerate(operands) if x in linear]
    if isinstance(primitive, Where | Join) or primitive.name in ("Add", "Subtract"):
        return all(x in linear or _is_zero(x) for x in operands if x.is_floating)
    if primitive.name in _PRODUCTS:
        return len(places) == 1
    takes_first = primitive.name in _LINEAR_IN_FIRST or isinstance(primitive, ElementwiseGradient)
    return takes_first and places == [0] and node.is_floating


def needs_whole_upstream(node: Node) -> bool:
    """Whether this is a custom gradient that may not be linear, as one that clips is not.

    Its rule must then meet the sum of all upstream gradients, and not each of them apart.
    """
    if not isinstance(node.primitive, CustomGradient):
        return False
    upstream, gradients = node.operands[1], node.operands[3::2]
    linear = {upstream}
    for step in steps_after(upstream, gradients):
        if not linear.isdisjoint(step.operands[step.primitive.reads]):
            if not _keeps_linear(step, linear):
                return True
            linear.add(step)
    return not all(x in linear or _is_zero(x) for x in gradients)


def has_first_order_only(nodes: Iterable[Node]) -> bool:
    """Whether such a custom gradient lies in a loop, which cannot hand its values out."""
    return any(node.steps and needs_whole_upstream(node) for node in nodes)
