"""Any sum of products of two stored tensors, which an engine computes in place of a loop."""

import math
import string
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradsmith._compiler.graph.axes import Axis, lengths_of
from gradsmith._compiler.graph.ir import FLOATS, Batch, Node, Primitive, TensorType
from gradsmith._compiler.graph.primitives.common import checked_integer, common_type
from gradsmith._compiler.graph.primitives.movement import Regroup, Transpose

# A number for each axis of a tensor, where einsum has a letter.
Labels: TypeAlias = tuple[int, ...]

_LETTERS = string.ascii_letters
# Stands for a length that is not known.
_LONG = 1024


@dataclass(frozen=True)
class Contraction(Primitive):
    """As einsum, where each label is in two of the three tensors or in all, and once in each."""

    left: Labels
    right: Labels
    result: Labels
    since = 7
    is_inexact = True

    @property
    def equation(self) -> str:
        terms = ("".join(_LETTERS[i] for i in x) for x in (self.left, self.right, self.result))
        return "{},{}->{}".format(*terms)

    @property
    def unused_label(self) -> int:
        return max(self.left + self.right, default=-1) + 1

    def infer(self, a: Node, b: Node) -> TensorType:
        terms = self.left, self.right, self.result
        labels = [checked_integer(i, "a label", 0, len(_LETTERS) - 1) for x in terms for i in x]
        if any(len(set(x)) < len(x) for x in terms) or any(labels.count(i) < 2 for i in labels):
            raise ValueError(f"{self.equation} is no contraction")
        axes: dict[int, Axis] = {}
        for label, axis in [
            *zip(self.left, a.shape, strict=True),
            *zip(self.right, b.shape, strict=True),
        ]:
            if not (joint := axes.get(label, axis).join(axis)):
                shapes = f"{lengths_of(a.shape)} and {lengths_of(b.shape)}"
                raise ValueError(f"cannot multiply shapes {shapes} as {self.equation}")
            axes[label] = joint
        shape = tuple(axes[label] for label in self.result)
        a.graph.note_stored(a.shape, b.shape, shape)
        return common_type([a, b], FLOATS), shape

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [0, 1]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        a, b = node.operands
        if operand == 0:
            return Contraction(self.result, self.right, self.left)(upstream, b)
        return Contraction(self.left, self.result, self.right)(a, upstream)

    def batch(self, batch: Batch, node: Node) -> Node:
        item = (self.unused_label,)
        left, right = (item * batch.is_batched(x) for x in node.operands)
        batched = type(self)(left + self.left, right + self.right, item + self.result)
        return batched(*map(batch.value, node.operands))

    def in_stock_ops(self, tf: Any, a: Any, b: Any) -> Any:
        return tf.einsum(self.equation, a, b)

    def show(self, operands: Any) -> str:
        return f"{self.name}({', '.join(operands)}, {self.equation!r})"


@dataclass(frozen=True)
class TieFreeContraction(Contraction):
    """One whose equal windows may round differently, since no decision reads it."""

    since = 11


def tie_free(node: Node) -> Node:
    """The same value, where it is a contraction or a view of one."""
    if isinstance(node.primitive, Contraction):
        return TieFreeContraction(**node.primitive.attributes)(*node.operands)
    if isinstance(node.primitive, Regroup | Transpose):
        return node.primitive(tie_free(node.operands[0]), *node.operands[1:])
    return node


def is_of_pairs(node: Node) -> bool:
    """Whether it is like the scores of attention: too large to keep, and soon made again."""
    if not isinstance(product := node.primitive, Contraction):
        return False
    result, *factors = (
        math.prod(_LONG if n is None else n for n in lengths_of(x.shape))
        for x in (node, *node.operands)
    )
    is_batched = bool(set(product.left) & set(product.right) & set(product.result))
    return (is_batched or node.rank == 2) and result >= 2 * max(factors)
