"""Windows that slide along an axis, of which convolutions and poolings are made.

    v0: float32[n0, 8, 3, 16] = Windows(x0, positions, axis=1, size=3)
    v1: float32[n0, 8, 32] = Contraction(v0, x1, 'abcd,cde->abe')

The windows are never stored: the schedule reads them where they lie.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.graph.axes import Axis, lengths_of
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
from gradsmith._compiler.graph.primitives.common import (
    axis_of,
    checked_integer,
    common_type,
    replaced,
    stock_length,
)
from gradsmith._compiler.graph.primitives.contraction import Contraction
from gradsmith._compiler.graph.primitives.movement import ALL, Concat, Index
from gradsmith._compiler.graph.primitives.sources import Iota, Range

MAX_SPAN = 1 << 20
# Of the length of an image to that of its convolution.
_MOST_SHRINKAGE = 1.15
# To store a tap and add it up takes as long as so many terms of a contraction.
_TERMS_FOR_A_SUM = 4


@dataclass(frozen=True)
class Sliding(Primitive, abstract=True):
    """Tap k of window i lies at `i * stride + k * dilation - before`, and is 0 beyond the ends.

    Without `before`, the windows overhang both ends equally, or the far one by one more. The second
    operand lends its length to the new axis. The lengths that are slid along are compiled in.
    """

    axis: int
    size: int
    stride: int
    dilation: int
    before: int | None
    since = 7
    is_linear = True
    reads = slice(1)

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def margins(self, length: Any, count: Any, maximum: Any = max) -> tuple[Any, Any]:
        """By how much so many windows overhang each end of an axis. The far one may be negative."""
        total = (count - 1) * self.stride + self.span - length
        before = maximum(total, 0) // 2 if self.before is None else self.before
        return before, total - before

    def _new_axis(self, x: Node, like: Node) -> Axis:
        for name in ("size", "stride", "dilation"):
            checked_integer(getattr(self, name), f"the {name} of a window", 1, MAX_SPAN)
        checked_integer(self.before or 0, "the padding", 0, MAX_SPAN)
        axis_of(x, self.axis).fix()
        axis_of(like, 0).fix()
        return like.shape[0]

    def batch(self, batch: Batch, node: Node) -> Node:
        x, like = node.operands
        steps = Iota(int(batch.is_batched(like)))(batch.value(like))
        return dataclasses.replace(self, axis=self.axis + 1)(batch.batched(x), steps)

    def _stock_places(self, tf: Any, length: Any, count: Any) -> Any:
        """Where each tap of each window lies. One past the end stands for the padding."""
        length, count = tf.cast(length, tf.int64), tf.cast(count, tf.int64)
        places = tf.range(count)[:, None] * self.stride - self.margins(length, count, tf.maximum)[0]
        places += tf.range(self.size, dtype=tf.int64) * self.dilation
        return tf.where((places >= 0) & (places < length), places, length)


@dataclass(frozen=True)
class Windows(Sliding):
    """An axis becomes two: the windows, and the taps of each."""

    def infer(self, x: Node, positions: Node) -> TensorType:
        new = self._new_axis(x, positions), Axis(self.size, fixed=True)
        return common_type([x], FLOATS), replaced(x.shape, self.axis, new)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return overlap_add(self, upstream, Iota(self.axis)(node.operands[0]))

    def source_position(self, scope: Scope, node: Node, position: Position) -> Position:
        """Where an element lies in the operand, with no regard to its ends."""
        b, (window, tap) = scope.builder, position[self.axis : self.axis + 2]
        before, _ = self.margins(
            *(scope.extent(x.shape[self.axis]) for x in (node.operands[0], node))
        )
        start = b.shifted(b.times(window, b.constant(self.stride)), -before)
        place = b.plus(start, b.times(tap, b.constant(self.dilation)))
        return replaced(position, self.axis, (place,), count=2)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, x, source = scope.builder, node.operands[0], self.source_position(scope, node, position)
        margins = self.margins(*(scope.extent(one.shape[self.axis]) for one in (x, node)))
        if max(margins) <= 0:
            return (yield x, source)
        place, length = source[self.axis], scope.length(x, self.axis)
        if (inside := b.is_index(place, length)) is b.false:
            return b.constant(0.0)
        value = yield x, replaced(source, self.axis, (b.clamp(place, length),))
        return b.where(inside, b.dense(value), b.constant(0.0))

    def in_stock_ops(self, tf: Any, x: Any, positions: Any) -> Any:
        places = self._stock_places(
            tf, stock_length(tf, x, self.axis), stock_length(tf, positions, 0)
        )
        # `tf.pad` takes too few axes.
        zeros = tf.zeros(tf.tensor_scatter_nd_update(tf.shape(x), [[self.axis]], [1]), x.dtype)
        return tf.gather(tf.concat([x, zeros], self.axis), places, axis=self.axis)


@dataclass(frozen=True)
class WindowsAdjoint(Sliding):
    """Each element is the sum of the taps that lie on it."""

    is_inexact = True

    def infer(self, windows: Node, like: Node) -> TensorType:
        new = self._new_axis(windows, like)
        if not axis_of(windows, self.axis + 1).join(Axis(self.size, fixed=True)):
            raise ValueError(f"shape {lengths_of(windows.shape)} has no windows of {self.size}")
        shape = replaced(windows.shape, self.axis, (new,), count=2)
        windows.graph.note_stored(shape)
        return common_type([windows], FLOATS), shape

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return Windows(**self.attributes)(upstream, Iota(self.axis)(node.operands[0]))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, windows, terms = scope.builder, node.operands[0], []
        length, count = (scope.extent(x.shape[self.axis]) for x in (node, windows))
        before, after = self.margins(length, count)
        place, stride = b.shifted(position[self.axis], before), b.constant(self.stride)
        # Windows start at multiples of the stride, so only every so many taps can lie here.
        last, phase = b.divided(place, stride)
        if self.dilation == 1:
            taps = [(j, b.shifted(phase, j * self.stride)) for j in range(self.overlap)]
            tests = [
                b.true
                if (j + 1) * self.stride <= self.size
                else b.is_index(k, b.constant(self.size))
                for j, k in taps
            ]
        else:
            steps = [divmod(k * self.dilation, self.stride) for k in range(self.size)]
            taps = [(j, b.constant(k)) for k, (j, _) in enumerate(steps)]
            tests = [b.equal(phase, b.constant(rest)) for _, rest in steps]
        for (back, tap), is_tap in zip(taps, tests, strict=True):
            window = b.shifted(last, -back)
            is_sure = back == 0 and after >= max(self.span - self.stride, 0)
            is_window = b.true if is_sure else b.is_index(window, b.length(count))
            if (inside := b.all_of(is_tap, is_window)) is b.false:
                continue
            window = window if is_sure else b.clamp(window, b.length(count))
            tap = tap if is_tap is b.true else b.clamp(tap, b.constant(self.size))
            value = yield windows, replaced(position, self.axis, (window, tap))
            terms.append(b.where(inside, b.dense(value), b.constant(0.0)))
        return functools.reduce(functools.partial(b.formula, "Add"), terms or [b.constant(0.0)])

    @property
    def overlap(self) -> int:
        """How many windows may lie on one element."""
        return -(-self.size // self.stride) if self.dilation == 1 else self.size

    def in_stock_ops(self, tf: Any, windows: Any, like: Any) -> Any:
        length, axes = stock_length(tf, like, 0), list(range(windows.shape.rank - 1))
        places = self._stock_places(tf, length, stock_length(tf, windows, self.axis))
        order = [
            self.axis,
            self.axis + 1,
            *axes[: self.axis],
            *(i + 1 for i in axes[self.axis + 1 :]),
        ]
        sums = tf.math.unsorted_segment_sum(tf.transpose(windows, order), places, length + 1)
        return tf.transpose(sums[:-1], [*axes[1 : self.axis + 1], 0, *axes[self.axis + 1 :]])


def overlap_add(geometry: Sliding, windows: Node, like: Node) -> Node:
    """The adjoint of Windows. That of a convolution's is a convolution, which stores none."""
    adjoint = WindowsAdjoint(**geometry.attributes)
    if isinstance(inner := windows.primitive, WindowsAdjoint) and inner.axis > adjoint.axis + 1:
        # Those along two axes commute, and this one may go into a contraction.
        summed = overlap_add(adjoint, windows.operands[0], like)
        return dataclasses.replace(inner, axis=inner.axis - 1)(summed, windows.operands[1])
    return _transposed_convolution(adjoint, windows, like) or adjoint(windows, like)


def _has_wide_margins(windows: Node, axis: int, like: Node) -> bool:
    """Whether so many taps would meet padding that it is less work to add the windows up."""
    product, data = windows.primitive, windows.operands[0]
    assert isinstance(product, Contraction)
    summed = (x for x, i in zip(data.shape, product.left, strict=True) if i not in product.result)
    terms = math.prod(x.length or 1 for x in summed)
    count, length = windows.shape[axis].length, like.shape[0].length
    if count is None or length is None:
        return False
    return length > count * max(_MOST_SHRINKAGE, 1 + _TERMS_FOR_A_SUM / terms)


def _transposed_convolution(adjoint: WindowsAdjoint, windows: Node, like: Node) -> Node | None:
    """It slides windows along the left factor, and reverses the filter.

    With a stride, each place between two windows has a filter of its own, and the results are
    interleaved.
    """
    product, stride, before = windows.primitive, adjoint.stride, adjoint.before
    if not isinstance(product, Contraction) or adjoint.overlap == 1 or before is None:
        return None
    window, tap = product.result[adjoint.axis : adjoint.axis + 2]
    is_regular = before < adjoint.span if stride == 1 else adjoint.dilation == 1
    if window in product.right or tap in product.left or not is_regular:
        return None
    if stride == 1 and _has_wide_margins(windows, adjoint.axis, like):
        return None
    (data, weights), graph = windows.operands, windows.graph
    axis, tap_axis = product.left.index(window), product.right.index(tap)
    right, result, new = product.right, product.result, product.unused_label
    if stride == 1:
        sliding = Windows(axis, adjoint.size, 1, adjoint.dilation, adjoint.span - 1 - before)
        right = replaced(right, tap_axis, (new,))
        positions, result = like, replaced(result, adjoint.axis + 1, ())
    else:
        count = adjoint.overlap
        sliding = Windows(axis, count, 1, 1, count - 1)
        weights = Windows(tap_axis, stride, stride, 1, 0)(weights, graph.add(Range(count)))
        right = replaced(right, tap_axis, (new, tap))
        positions = Concat(0)(Iota(axis)(data), graph.add(Range(count - 1)))
    backward = replaced((ALL,) * weights.rank, tap_axis, ((None, None, -1),))
    convolution = Contraction(replaced(product.left, axis, (window, new)), right, result)
    found = convolution(sliding(data, positions), Index(backward)(weights))
    return (
        found
        if stride == 1
        else WindowsAdjoint(adjoint.axis, stride, stride, 1, before)(found, like)
    )
