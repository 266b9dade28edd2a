"""The product of two matrices that are stored, which the engine computes in place of a loop."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.graph.axes import lengths_of
from gradsmith._compiler.graph.ir import (
    FLOATS,
    Batch,
    Element,
    Node,
    Position,
    Primitive,
    Scope,
    TensorType,
)
from gradsmith._compiler.graph.primitives.common import checked_flag, common_type
from gradsmith._compiler.graph.primitives.movement import (
    ALL,
    Index,
    Reshape,
    ReshapeLike,
    Transpose,
)
from gradsmith._compiler.graph.primitives.pointwise import Elementwise, EnsureShape
from gradsmith._compiler.graph.primitives.reductions import ReduceSum


@dataclass(frozen=True)
class MatrixProduct(Primitive):
    transpose_a: bool
    transpose_b: bool

    since = 3
    is_inexact = True

    def infer(self, a: Node, b: Node) -> TensorType:
        flips = [checked_flag(flip, "a transposition") for flip in self.attributes.values()]
        (rows, terms), (others, columns) = (
            x.shape[::-1] if flip else x.shape for x, flip in zip((a, b), flips, strict=True)
        )
        if not terms.join(others):
            shapes = f"{lengths_of(a.shape)} and {lengths_of(b.shape)}"
            raise ValueError(f"cannot multiply shapes {shapes}")
        a.graph.note_stored(a.shape, b.shape, (rows, columns))
        return common_type([a, b], FLOATS), (rows, columns)

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [0, 1]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        a, b = node.operands
        if operand == 0 and self.transpose_a:
            return MatrixProduct(self.transpose_b, True)(b, upstream)
        if operand == 0:
            return MatrixProduct(False, not self.transpose_b)(upstream, b)
        if self.transpose_b:
            return MatrixProduct(True, self.transpose_a)(upstream, a)
        return MatrixProduct(not self.transpose_a, False)(a, upstream)

    def _as_sum(self, a: Node, b: Node) -> Node:
        """The same in a broadcast product, for matrices with any axes in front."""

        def flipped(x: Node) -> Node:
            return Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))(x)

        def indexed(x: Node, *key: Any) -> Node:
            return Index((*[ALL] * (x.rank - sum(k is not None for k in key)), *key))(x)

        rows = indexed(flipped(a) if self.transpose_a else a, None, ALL)
        columns = indexed(b if self.transpose_b else flipped(b), None, ALL, ALL)
        terms = Elementwise("Multiply")(EnsureShape(last_only=True)(rows, columns), columns)
        return indexed(ReduceSum((terms.rank - 1,))(terms), 0)

    def batch(self, batch: Batch, node: Node) -> Node:
        a, b = map(batch.value, node.operands)
        if self.transpose_a or b.rank > 2:
            return self._as_sum(a, b)
        return ReshapeLike(0, 1)(self(Reshape(0, 2, (-1,))(a), b), self._as_sum(a, b))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        """As a sum, where `schedule.products` does not give it to the engine."""
        return (yield self._as_sum(*node.operands), position)

    def in_stock_ops(self, tf: Any, a: Any, b: Any) -> Any:
        return tf.matmul(a, b, self.transpose_a, self.transpose_b)
