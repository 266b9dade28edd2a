"""Errors that depend on values, or on lengths that no shape rule ties together."""

from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.graph.ir import (
    Batch,
    Element,
    Node,
    Position,
    Primitive,
    Scope,
    TensorType,
)
from gradsmith._compiler.graph.primitives.common import common_type, one_of
from gradsmith._compiler.graph.scalars import Expr

# The indices that stand for them in a `Fault` of ops_cc/loops/frame.h.
FAULTS = {
    name: 2**63 - number
    for number, name in enumerate(["zero_divisor", "singular", "not_finite", "misfit"], 1)
}


@dataclass(frozen=True)
class Check(Primitive):
    """The first operand. It is an error unless all of the second, of any shape, is true."""

    fault: str
    since = 4

    def infer(self, x: Node, condition: Node) -> TensorType:
        one_of(self.fault, "the fault", list(FAULTS))
        common_type([condition], ("bool",))
        return x.dtype, x.shape

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return self(upstream, node.operands[1])

    def batch(self, batch: Batch, node: Node) -> Node:
        return self(*map(batch.value, node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (x, condition) = scope.builder, node.operands

        def fault_unless(holds: Expr) -> Expr:
            return b.where(holds, b.constant(0), b.constant(FAULTS[self.fault]))

        yield from scope.check(condition, b.constant(1), fault_unless)
        return (yield x, position)

    def in_stock_ops(self, tf: Any, x: Any, condition: Any) -> Any:
        with tf.control_dependencies([tf.Assert(tf.reduce_all(condition), [self.fault])]):
            return tf.identity(x)
