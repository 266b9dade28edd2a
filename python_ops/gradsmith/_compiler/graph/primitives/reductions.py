"""Primitives that run along an axis. `schedule.reductions` decides where their results are kept."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from gradsmith._compiler.graph.axes import Axis, ones
from gradsmith._compiler.graph.ir import (
    FLOATS,
    INTEGERS,
    Batch,
    Element,
    Node,
    Position,
    Primitive,
    Scope,
    TensorType,
)
from gradsmith._compiler.graph.primitives.common import (
    ByRoutine,
    axis_of,
    checked_flag,
    checked_integer,
    common_type,
    equal_shape,
    replaced,
)
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterAdd
from gradsmith._compiler.graph.primitives.movement import ALL, BroadcastLike, Index
from gradsmith._compiler.graph.primitives.pointwise import (
    And,
    Cast,
    Elementwise,
    Not,
    Or,
    SparseWhere,
    Where,
)
from gradsmith._compiler.graph.primitives.sources import Iota, scalar_like

MAX_K = 64

_equal = Elementwise("Equal")


def _shared_among_ties(
    upstream: Node, extremum: Node, x: Node, axes: tuple[int, ...], only: Node | None = None
) -> Node:
    """The gradient of a maximum or minimum. A NaN equals nothing, so its row gets 0 / 0."""

    def gated(value: Node) -> Node:
        return value if only is None else SparseWhere()(only, value)

    is_tied = _equal(x, extremum)
    count = ReduceSum(axes)(gated(Cast(x.dtype)(is_tied)))
    # Both shares are worked out once for each row, and not once for each element.
    share, none = (
        Elementwise("Both")(upstream, Elementwise("Divide")(scalar_like(x, ties), count))
        for ties in (1, 0)
    )
    return gated(Where()(is_tied, share, none))


@dataclass(frozen=True)
class Reduce(Primitive, abstract=True):
    """The reduced axes stay, with length 1."""

    axes: tuple[int, ...]

    # The elementwise op that combines two values.
    combiner: ClassVar[str]

    def infer(self, x: Node) -> TensorType:
        shape = x.shape
        for axis in self.axes:
            axis_of(x, axis)
            shape = replaced(shape, axis, ones(1))
        return common_type([x], INTEGERS + FLOATS), shape

    def decides_on(self, node: Node) -> Iterable[Node]:
        return () if self.is_inexact else node.operands

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return _shared_among_ties(upstream, node, node.operands[0], self.axes)

    def batch(self, batch: Batch, node: Node) -> Node:
        axes = tuple(axis + 1 for axis in self.axes)
        return type(self)(axes)(*map(batch.batched, node.operands))


@dataclass(frozen=True)
class ReduceSum(Reduce):
    combiner, is_linear, is_inexact = "Add", True, True

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return BroadcastLike()(upstream, *node.operands)

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.reduce_sum(x, self.axes, keepdims=True)


@dataclass(frozen=True)
class ReduceMax(Reduce):
    combiner = "Maximum"

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.reduce_max(x, self.axes, keepdims=True)


@dataclass(frozen=True)
class ReduceMin(Reduce):
    combiner = "Minimum"

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.reduce_min(x, self.axes, keepdims=True)


@dataclass(frozen=True)
class ReduceProd(Reduce):
    """A product of real numbers, none of which is 0."""

    combiner, is_inexact = "Multiply", True

    def infer(self, x: Node) -> TensorType:
        common_type([x], FLOATS)
        return super().infer(x)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return Elementwise("Up")(upstream, Elementwise("Divide")(node, *node.operands))

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.reduce_prod(x, self.axes, keepdims=True)


@dataclass(frozen=True)
class Recurrence(Primitive):
    """Along an axis, `y[0] = start` and `y[i + 1] = factors[i] * y[i] + terms[i]`.

    Running sums and products are cases of it. So is its gradient, which therefore never divides.
    """

    axis: int
    reverse: bool
    start: int
    is_inexact = True

    def infer(self, factors: Node, terms: Node) -> TensorType:
        axis_of(terms, self.axis)
        checked_flag(self.reverse, "reverse")
        checked_integer(self.start, "the start", 0, 1)
        shape = equal_shape(factors.shape, terms.shape, factors, terms)
        return common_type([factors, terms], FLOATS), shape

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [0, 1]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        by_terms = Recurrence(self.axis, not self.reverse, 0)(node.operands[0], upstream)
        return by_terms if operand else Elementwise("Up")(by_terms, node)

    def batch(self, batch: Batch, node: Node) -> Node:
        shifted = Recurrence(self.axis + 1, self.reverse, self.start)
        return shifted(*map(batch.batched, node.operands))

    def in_stock_ops(self, tf: Any, factors: Any, terms: Any) -> Any:
        def step(carried: Any, given: Any) -> Any:
            _, y = carried
            return y, given[0] * y + given[1]

        steps = tuple(tf.experimental.numpy.moveaxis(x, self.axis, 0) for x in (factors, terms))
        start = tf.fill(tf.shape(steps[0])[1:], tf.cast(self.start, terms.dtype))
        reached, _ = tf.scan(step, steps, (start, start), reverse=self.reverse)
        return tf.experimental.numpy.moveaxis(reached, 0, self.axis)


def _with_nan_first(tf: Any, x: Any) -> Any:
    if not x.dtype.is_floating:
        return x
    return tf.where(x == x, tf.minimum(x, x.dtype.max), tf.constant(math.inf, x.dtype))


@dataclass(frozen=True)
class ArgSort(ByRoutine):
    """Where all values lie along the last axis, in the order of ArgTopK's largest."""

    since, routine = 8, "sort"

    def infer(self, x: Node) -> TensorType:
        axis_of(x, x.rank - 1).expect_data()
        common_type([x], INTEGERS + FLOATS)
        x.graph.note_stored(x.shape)
        return "int64", x.shape

    def decides_on(self, node: Node) -> Iterable[Node]:
        return node.operands

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        order = tf.math.top_k(_with_nan_first(tf, x), tf.shape(x)[-1], index_type=tf.int64).indices
        return tf.ensure_shape(order, x.shape)


@dataclass(frozen=True)
class ArgTopK(Primitive):
    """Where the k largest or smallest values lie along the last axis. A NaN comes first.

    Ties go to the lower index. On an axis shorter than k, the indices past its end are 0.
    """

    k: int
    largest: bool
    # A shorter axis is an error. Only so many of the indices are the user's to see.
    min_length: int

    def infer(self, x: Node) -> TensorType:
        checked_flag(self.largest, "largest")
        axis, least = axis_of(x, x.rank - 1), checked_integer(self.min_length, "k", 0, MAX_K)
        if axis.length is not None and axis.length < least:
            raise ValueError(f"an axis of length {axis.length} does not hold {least} values")
        # On the CPU an index rides in a lane as wide as a float32.
        if axis.length is not None and axis.length >= 2**32:
            raise ValueError(f"cannot choose among {axis.length} values; the limit is 2**32 - 1")
        axis.require(least, 2**32 - 1)
        x.graph.demands.append((axis, least))
        axis.expect_data()
        common_type([x], INTEGERS + FLOATS)
        return "int64", (*x.shape[:-1], Axis(checked_integer(self.k, "k", 1, MAX_K), fixed=True))

    def decides_on(self, node: Node) -> Iterable[Node]:
        return node.operands

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        reverse = tf.negative if x.dtype.is_floating else tf.bitwise.invert
        x = _with_nan_first(tf, x if self.largest else reverse(x))
        count = tf.minimum(self.k, tf.shape(x)[-1])
        margins = [(0, 0)] * (x.shape.rank - 1) + [(0, self.k - count)]
        return tf.ensure_shape(
            tf.pad(tf.math.top_k(x, count).indices, margins), [*x.shape[:-1], self.k]
        )


@dataclass(frozen=True)
class Extremum(Primitive):
    """The largest or smallest value along the last axis, given where the best two lie."""

    largest: bool

    def infer(self, x: Node, best: Node) -> TensorType:
        checked_flag(self.largest, "largest")
        common_type([best], ("int64",))
        axis_of(x, x.rank - 1).expect_data()
        rows = equal_shape((*x.shape[:-1], Axis(2, fixed=True)), best.shape, x, best)[:-1]
        return common_type([x], FLOATS), rows + ones(1)

    def decides_on(self, node: Node) -> Iterable[Node]:
        return node.operands

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        """Goes straight to the best element, except in the rows where that has an equal."""
        x, best = node.operands
        last = x.rank - 1
        first = Index((*[ALL] * last, (None, 1, None)))(best)
        second = Index((*[ALL] * last, (1, None, None)))(best)
        runner_up = Gather(last, last)(x, second, scalar_like(x, 0))
        is_ahead = Elementwise("Greater" if self.largest else "Less")(node, runner_up)
        is_untied = Or()(is_ahead, And()(_equal(first, second), _equal(node, node)))
        along = Iota(last)(x)
        untied = Where()(is_untied, upstream, scalar_like(upstream, 0))
        direct = ScatterAdd(last, last, drop=True)(untied, first, along)
        tied = _shared_among_ties(upstream, node, x, (last,), only=Not()(is_untied))
        return Elementwise("Add")(direct, tied)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (x, best) = scope.builder, node.operands
        size = scope.length(x, -1)
        if size is b.constant(0):
            return b.constant(float("-inf" if self.largest else "inf"))
        return (yield x, (*position[:-1], b.clamp((yield best, position), size)))

    def in_stock_ops(self, tf: Any, x: Any, best: Any) -> Any:
        return (tf.reduce_max if self.largest else tf.reduce_min)(x, -1, keepdims=True)
