"""Primitives that move elements to places that their shapes decide, and the adjoints of those."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradsmith._compiler.graph import slices
from gradsmith._compiler.graph.axes import MAX_LENGTH, Axis, Shape, broadcast, lengths_of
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
    Broadcasting,
    axis_of,
    checked_integer,
    common_type,
    equal_shape,
    kind_of,
    number,
    replaced,
    stock_length,
)
from gradsmith._compiler.graph.primitives.sources import scalar_like
from gradsmith._compiler.graph.scalars import Expr

# As between square brackets: None makes a new axis, an int picks, and (start, stop, step) slices.
Key: TypeAlias = tuple[int | slices.Slice | None, ...]
ALL = (None, None, None)


@dataclass(frozen=True)
class BroadcastLike(Broadcasting):
    """The first operand, broadcast against the shape of the second."""

    reads = slice(1)

    def infer(self, x: Node, like: Node) -> TensorType:
        return x.dtype, broadcast(x.shape, like.shape)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return SumLike()(upstream, node.operands[0])

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield node.operands[0], position)

    def in_stock_ops(self, tf: Any, x: Any, like: Any) -> Any:
        return tf.broadcast_to(x, tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(like)))


def zeros_like(x: Node) -> Node:
    return BroadcastLike()(scalar_like(x, 0), x)


@dataclass(frozen=True)
class SumLike(Primitive):
    """The adjoint of BroadcastLike: the first operand, summed to the shape of the second."""

    is_inexact = True
    reads = slice(1)

    def infer(self, x: Node, like: Node) -> TensorType:
        pairs = zip(reversed(like.shape), reversed(x.shape), strict=False)
        if like.rank > x.rank or not all(a.stretches_to(b) or a.join(b) for a, b in pairs):
            raise ValueError(f"cannot sum shape {lengths_of(x.shape)} to {lengths_of(like.shape)}")
        return common_type([x], FLOATS), like.shape

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return BroadcastLike()(upstream, node.operands[0])

    def batch(self, batch: Batch, node: Node) -> Node:
        x, like = node.operands
        padded = batch.padded(batch.batched(like), x.rank + 1)
        total = self(batch.batched(x), padded)
        key: Any = (ALL, *[0] * (x.rank - like.rank), *[ALL] * like.rank)
        return Index(key)(total) if x.rank > like.rank else total

    def in_stock_ops(self, tf: Any, x: Any, like: Any) -> Any:
        _, axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(like))
        return tf.reshape(tf.reduce_sum(x, axes), tf.shape(like))


def _indexed_shape(x: Node, key: Key) -> Shape:
    if sum(entry is not None for entry in key) != x.rank:
        raise ValueError(f"the index does not fit shape {lengths_of(x.shape)}")
    axes, result = iter(range(x.rank)), []
    for entry in key:
        if entry is None or entry == ALL:
            result.append(Axis(1, fixed=True) if entry is None else x.shape[next(axes)])
        elif isinstance(entry, tuple) and len(entry) == 3:
            for bound in entry:
                checked_integer(bound or 0, "a bound of a slice", -MAX_LENGTH + 1, MAX_LENGTH - 1)
            result.append(slices.sliced(x, next(axes), entry))
        else:
            index = checked_integer(entry, "an index", -MAX_LENGTH, MAX_LENGTH - 1)
            axis = slices.settled(x, next(axes), least := max(index + 1, -index))
            x.graph.demands.append((axis, least))
            if (length := axis.length) is not None and not -length <= index < length:
                raise ValueError(f"index {index} is out of range for an axis of length {length}")
    return tuple(result)


def _selections(scope: Scope, key: Key, x: Node) -> Iterator[tuple[Any, Expr | None, int]]:
    """What a key makes of each axis of `x`.

    That is the axis of the result that it becomes, or None if it is dropped; the first element
    that it keeps, or None if it keeps all; and the step to the next.
    """
    b, axes, result_axes = scope.builder, iter(x.shape), itertools.count()
    for entry in key:
        result_axis = None if isinstance(entry, int) else next(result_axes)
        if entry is None:
            continue
        extent = scope.extent(next(axes))
        if entry == ALL:
            yield result_axis, None, 1
            continue
        if isinstance(entry, int):
            first, step = slices.Place.of(entry), 1
        elif isinstance(extent, int):
            kept = range(extent)[slice(*entry)]
            first, step = slices.Place(kept.start, from_end=False), kept.step
        else:
            first, step = slices.ends_of(entry)[0], slices.step_of(entry)
        end = b.length(extent) if first.from_end else b.constant(0)
        yield result_axis, b.shifted(end, first.offset), step


def _show_key(key: Key) -> str:
    def shown(entry: Any) -> str:
        if not isinstance(entry, tuple):
            return str(entry)
        return ":".join("" if bound is None else str(bound) for bound in entry).removesuffix(":")

    return f"[{', '.join(map(shown, key)) or '()'}]"


@dataclass(frozen=True)
class Index(Primitive):
    """`x[key]`."""

    key: Key

    is_linear = True

    def infer(self, x: Node) -> TensorType:
        return x.dtype, _indexed_shape(x, self.key)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return IndexAdjoint(self.key)(upstream, *node.operands)

    def batch(self, batch: Batch, node: Node) -> Node:
        return Index((ALL, *self.key))(*map(batch.batched, node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (x,), source = scope.builder, node.operands, []
        for axis, first, step in _selections(scope, self.key, x):
            steps = b.constant(0) if axis is None else b.times(position[axis], b.constant(step))
            source.append(b.plus(steps, first) if first else steps)
        return (yield x, tuple(source))

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return x[tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in self.key)]

    def show(self, operands: Sequence[str]) -> str:
        return operands[0] + _show_key(self.key)


@dataclass(frozen=True)
class IndexAdjoint(Primitive):
    """Zeros in the shape of the second operand, with the first operand at the key."""

    key: Key

    reads = slice(1)

    def infer(self, x: Node, like: Node) -> TensorType:
        equal_shape(_indexed_shape(like, self.key), x.shape, x, like, "do not fit the index")
        return common_type([x], FLOATS), like.shape

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return Index(self.key)(upstream)

    def batch(self, batch: Batch, node: Node) -> Node:
        return IndexAdjoint((ALL, *self.key))(*map(batch.batched, node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (x, like) = scope.builder, node.operands
        source, conditions = [b.constant(0)] * x.rank, []
        selections = list(_selections(scope, self.key, like))
        for entry, (axis, first, step) in zip(position, selections, strict=True):
            if first is None:
                source[axis] = entry
            elif axis is None:
                conditions.append(b.equal(entry, first))
            elif scope.extent(x.shape[axis]) == 0:
                return b.nothing
            else:
                distance = b.minus(entry, first) if step > 0 else b.minus(first, entry)
                stride = b.constant(abs(step))
                span = b.shifted(b.times(b.shifted(scope.length(x, axis), -1), stride), 1)
                source[axis], rest = b.divided(b.clamp(distance, span), stride)
                conditions += [b.is_index(distance, span), b.equal(rest, b.constant(0))]
        inside = b.all_of(*conditions)
        if inside is b.false:
            return b.nothing
        return b.where(inside, (yield x, tuple(source)), b.nothing)

    def in_stock_ops(self, tf: Any, x: Any, like: Any) -> Any:
        size = tf.size(like)
        places = Index(self.key).in_stock_ops(tf, tf.reshape(tf.range(size), tf.shape(like)))
        return tf.reshape(tf.math.unsorted_segment_sum(x, places, size), tf.shape(like))

    def show(self, operands: Sequence[str]) -> str:
        return f"{self.name}({', '.join(operands)}){_show_key(self.key)}"


@dataclass(frozen=True)
class Transpose(Primitive):
    order: tuple[int, ...]

    is_linear = True

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))

    def infer(self, x: Node) -> TensorType:
        shape = tuple(axis_of(x, axis) for axis in self.order)
        if sorted(self.order) != list(range(x.rank)):
            raise ValueError(
                f"{list(self.order)} is no order of the axes of shape {lengths_of(x.shape)}"
            )
        return x.dtype, shape

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return Transpose(self.inverse)(upstream)

    def batch(self, batch: Batch, node: Node) -> Node:
        order = (0, *(axis + 1 for axis in self.order))
        return Transpose(order)(*map(batch.batched, node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield node.operands[0], tuple(position[axis] for axis in self.inverse))

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.transpose(x, self.order)


@dataclass(frozen=True)
class Regroup(Primitive, abstract=True):
    """Replaces `count` axes from `start` on by others that have as many elements."""

    start: int
    count: int

    def replaced_axes(self, x: Node) -> Shape:
        start = checked_integer(self.start, "the start", 0, x.rank)
        return x.shape[start : start + checked_integer(self.count, "the count", 0, x.rank - start)]

    def open_axes(self, x: Node) -> Shape:
        """The same, of any length but 0, since positions are divided by it."""
        positions = range(self.start, self.start + len(self.replaced_axes(x)))
        return tuple(slices.settled(x, axis, least=1) for axis in positions)

    def regrouped(self, x: Node, new: Shape) -> Shape:
        before: Any = lengths_of(self.replaced_axes(x))
        after: Any = lengths_of(new)
        if None not in before + after and math.prod(before) != math.prod(after):
            raise ValueError(f"cannot reshape axes of lengths {before} to {after}")
        return replaced(x.shape, self.start, new, self.count)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        x = node.operands[0]
        return ReshapeLike(self.start, self.count + node.rank - x.rank)(upstream, x)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, x = scope.builder, node.operands[0]
        new = slice(self.start, self.start + self.count + node.rank - x.rank)
        offset = b.ravel(position[new], scope.extents(node.shape[new]))
        old = b.unravel(offset, scope.extents(x.shape[self.start : self.start + self.count]))
        return (yield x, position[: self.start] + old + position[new.stop :])


@dataclass(frozen=True)
class Reshape(Regroup):
    """One of the lengths may be -1, and the old axes then keep their run-time lengths."""

    lengths: tuple[int, ...]

    def infer(self, x: Node) -> TensorType:
        lengths = [checked_integer(length, "a length", least=-1) for length in self.lengths]
        new = tuple(Axis(length, fixed=True) for length in lengths if length != -1)
        if len(new) == len(lengths):
            for axis in self.replaced_axes(x):
                axis.fix()
        elif len(new) + 1 < len(lengths) or 0 in lengths:
            raise ValueError(f"the length -1 is ambiguous in {self.lengths}")
        else:
            rest = x.graph.derive("product", self.open_axes(x), new)
            new = replaced(new, lengths.index(-1), (rest,), count=0)
        return x.dtype, self.regrouped(x, new)

    def batch(self, batch: Batch, node: Node) -> Node:
        return Reshape(self.start + 1, self.count, self.lengths)(*map(batch.batched, node.operands))

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        old = tuple(stock_length(tf, x, axis) for axis in range(x.shape.rank))
        new = replaced(old, self.start, self.lengths, self.count)
        return tf.reshape(x, tf.convert_to_tensor(list(new), tf.int64))


@dataclass(frozen=True)
class ReshapeLike(Regroup):
    """The new axes are those that give the shape of the second operand."""

    reads = slice(1)

    def infer(self, x: Node, like: Node) -> TensorType:
        start = checked_integer(self.start, "the start")
        end = like.rank - x.rank + start + checked_integer(self.count, "the count")
        new = tuple(slices.settled(like, axis, least=1) for axis in range(like.rank)[start:end])
        shape = equal_shape(self.regrouped(x, new), like.shape, x, like)
        # The run-time lengths must leave the number of elements as it is.
        ratio = x.graph.derive("product", self.open_axes(x), new)
        if not ratio.fixed:
            ratio.join(Axis(1, fixed=True))
        return x.dtype, shape

    def batch(self, batch: Batch, node: Node) -> Node:
        return ReshapeLike(self.start + 1, self.count)(*map(batch.batched, node.operands))

    def in_stock_ops(self, tf: Any, x: Any, like: Any) -> Any:
        return tf.reshape(x, tf.shape(like))


def _starts(scope: Scope, parts: Sequence[Node], axis: int) -> list[Expr]:
    lengths = (scope.length(part, axis) for part in parts)
    return list(
        itertools.accumulate(lengths, scope.builder.plus, initial=scope.builder.constant(0))
    )


@dataclass(frozen=True)
class Join(Primitive, abstract=True):
    """Its operands, one after another along an axis."""

    axis: int

    is_linear = True

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return range(len(node.operands))

    def batch(self, batch: Batch, node: Node) -> Node:
        return type(self)(self.axis + 1)(*map(batch.batched, node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, parts, is_new_axis = scope.builder, node.operands, node.rank > node.operands[0].rank
        if is_new_axis:
            spans = [(b.constant(start), b.constant(1)) for start in range(len(parts))]
        else:
            sizes = (scope.length(part, self.axis) for part in parts)
            spans = list(zip(_starts(scope, parts, self.axis), sizes, strict=False))
        result = first = None
        for part, (start, size) in zip(parts, spans, strict=True):
            distance = b.minus(position[self.axis], start)
            inside = b.is_index(distance, size)
            if inside is not b.false:
                within = () if is_new_axis else (b.clamp(distance, size),)
                value = yield part, replaced(position, self.axis, within)
                # The parts do not overlap, so one that is like the first needs no test.
                first = first or value
                result = (
                    b.where(inside, value, result)
                    if result and value is not first
                    else result or value
                )
        return result or number(b, kind_of(node.dtype), 0)


@dataclass(frozen=True)
class Stack(Join):
    def infer(self, *parts: Node) -> TensorType:
        dtype, shape = common_type(parts), parts[0].shape
        for part in parts:
            shape = equal_shape(shape, part.shape, parts[0], part)
        axis = checked_integer(self.axis, "the axis", 0, len(shape))
        return dtype, replaced(shape, axis, (Axis(len(parts), fixed=True),), count=0)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        key = tuple(operand if axis == self.axis else ALL for axis in range(node.rank))
        return Index(key)(upstream)

    def in_stock_ops(self, tf: Any, *parts: Any) -> Any:
        return tf.stack(parts, self.axis)


@dataclass(frozen=True)
class Concat(Join):
    def infer(self, *parts: Node) -> TensorType:
        dtype = common_type(parts)
        for part in parts:
            axis_of(part, self.axis)
        joined = tuple(slices.settled(part, self.axis, least=1) for part in parts)
        others = replaced(parts[0].shape, self.axis, ())
        demand = f"may differ along axis {self.axis} only"
        for part in parts:
            others = equal_shape(
                others, replaced(part.shape, self.axis, ()), parts[0], part, demand
            )
        total = parts[0].graph.derive("sum", joined)
        return dtype, replaced(others, self.axis, (total,), count=0)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return ConcatAdjoint(self.axis, operand)(upstream, *node.operands)

    def in_stock_ops(self, tf: Any, *parts: Any) -> Any:
        return tf.concat(parts, self.axis)


@dataclass(frozen=True)
class ConcatAdjoint(Primitive):
    """The stretch of the first operand where one of the others would lie in their Concat."""

    axis: int
    which: int

    reads = slice(1)

    def infer(self, x: Node, *parts: Node) -> TensorType:
        equal_shape(Concat(self.axis).infer(*parts)[1], x.shape, x, parts[0], "do not fit")
        return x.dtype, parts[checked_integer(self.which, "the part", 0, len(parts) - 1)].shape

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        parts = [BroadcastLike()(scalar_like(upstream, 0), part) for part in node.operands[1:]]
        parts[self.which] = upstream
        return Concat(self.axis)(*parts)

    def batch(self, batch: Batch, node: Node) -> Node:
        return ConcatAdjoint(self.axis + 1, self.which)(*map(batch.batched, node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        x, *parts = node.operands
        start = _starts(scope, parts, self.axis)[self.which]
        entry = scope.builder.plus(position[self.axis], start)
        return (yield x, replaced(position, self.axis, (entry,)))

    def in_stock_ops(self, tf: Any, x: Any, *parts: Any) -> Any:
        lengths = [stock_length(tf, part, self.axis) for part in parts]
        return tf.split(x, tf.convert_to_tensor(lengths, tf.int64), self.axis)[self.which]
