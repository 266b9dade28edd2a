"""Primitives that move elements to places that their shapes decide, and the adjoints of those."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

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

# As between square brackets: None makes a new axis, an int picks, and (start, stop, step) slices.
Key: TypeAlias = tuple[int | tuple[int | None, int | None, int | None] | None, ...]
ALL = (None, None, None)


@dataclass(frozen=True)
class BroadcastLike(Broadcasting):
    """The first operand, broadcast against the shape of the second."""

    def infer(self, x: Node, like: Node) -> TensorType:
        return x.dtype, broadcast(x.shape, like.shape)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return SumLike()(upstream, node.operands[0])

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield node.operands[0], position)


def zeros_like(x: Node) -> Node:
    return BroadcastLike()(scalar_like(x, 0), x)


@dataclass(frozen=True)
class SumLike(Primitive):
    """The adjoint of BroadcastLike: the first operand, summed to the shape of the second."""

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


def _indexed_shape(shape: Shape, key: Key) -> Shape:
    if sum(entry is not None for entry in key) != len(shape):
        raise ValueError(f"the index does not fit shape {lengths_of(shape)}")
    axes, result = iter(shape), []
    for entry in key:
        if entry is None or entry == ALL:
            result.append(Axis(1, fixed=True) if entry is None else next(axes))
            continue
        length = next(axes).fix()
        if isinstance(entry, tuple) and len(entry) == 3:
            for bound in entry:
                checked_integer(bound or 0, "a bound of a slice", -MAX_LENGTH)
            steps = range(length or 0)[slice(*entry)]
            result.append(Axis(None if length is None else len(steps), fixed=True))
            continue
        index = checked_integer(entry, "an index", -MAX_LENGTH)
        if length is not None and not -length <= index < length:
            raise ValueError(f"index {index} is out of range for an axis of length {length}")
    return tuple(result)


def _selections(scope: Scope, key: Key, shape: Shape) -> Iterator[tuple[Any, int | range | None]]:
    """What a key makes of each axis of `shape`, as a pair.

    The first is the axis of the result that it becomes, or None if it is dropped. The second is
    what it keeps: one element, a range of them, or None for all.
    """
    axes, result_axes = iter(shape), itertools.count()
    for entry in key:
        if isinstance(entry, int):
            yield None, entry % scope.fixed_length(next(axes))
            continue
        axis = next(result_axes)
        if entry is not None:
            source = next(axes)
            yield axis, None if entry == ALL else range(scope.fixed_length(source))[slice(*entry)]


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
        return x.dtype, _indexed_shape(x.shape, self.key)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return IndexAdjoint(self.key)(upstream, *node.operands)

    def batch(self, batch: Batch, node: Node) -> Node:
        return Index((ALL, *self.key))(*map(batch.batched, node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (x,), source = scope.builder, node.operands, []
        for axis, kept in _selections(scope, self.key, x.shape):
            if isinstance(kept, range):
                source.append(b.shifted(b.times(position[axis], b.constant(kept.step)), kept.start))
            else:
                source.append(position[axis] if kept is None else b.constant(kept))
        return (yield x, tuple(source))

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return x[tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in self.key)]

    def show(self, operands: Sequence[str]) -> str:
        return operands[0] + _show_key(self.key)


@dataclass(frozen=True)
class IndexAdjoint(Primitive):
    """Zeros in the shape of the second operand, with the first operand at the key."""

    key: Key

    def infer(self, x: Node, like: Node) -> TensorType:
        equal_shape(_indexed_shape(like.shape, self.key), x.shape, x, like, "do not fit the index")
        return common_type([x], FLOATS), like.shape

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return Index(self.key)(upstream)

    def batch(self, batch: Batch, node: Node) -> Node:
        return IndexAdjoint((ALL, *self.key))(*map(batch.batched, node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (x, like) = scope.builder, node.operands
        source, conditions = [b.constant(0)] * x.rank, []
        selections = _selections(scope, self.key, like.shape)
        for entry, (axis, kept) in zip(position, list(selections), strict=True):
            if kept is None:
                source[axis] = entry
            elif isinstance(kept, int):
                conditions.append(b.equal(entry, b.constant(kept)))
            else:
                direction = b.constant(1 if kept.step > 0 else -1)
                distance = b.times(b.shifted(entry, -kept.start), direction)
                span = b.constant(abs(kept[-1] - kept[0]) + 1 if kept else 0)
                source[axis], rest = b.divided(
                    b.confine(distance, span), b.constant(abs(kept.step))
                )
                conditions += [b.is_index(distance, span), b.equal(rest, b.constant(0))]
        inside = b.all_of(*conditions)
        if inside is b.false:
            return b.nothing
        return b.where(inside, (yield x, tuple(source)), b.nothing)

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

    def regrouped(self, x: Node, new: Shape) -> Shape:
        start = checked_integer(self.start, "the start", 0, x.rank)
        count = checked_integer(self.count, "the count", 0, x.rank - start)
        before: Any = tuple(axis.fix() for axis in x.shape[start : start + count])
        after: Any = tuple(axis.fix() for axis in new)
        if None not in before + after and math.prod(before) != math.prod(after):
            raise ValueError(f"cannot reshape axes of lengths {before} to {after}")
        return replaced(x.shape, start, new, count)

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
    lengths: tuple[int, ...]

    def infer(self, x: Node) -> TensorType:
        new = tuple(Axis(checked_integer(length, "a length")) for length in self.lengths)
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

    def infer(self, x: Node, like: Node) -> TensorType:
        start = checked_integer(self.start, "the start")
        end = like.rank - x.rank + start + checked_integer(self.count, "the count")
        return x.dtype, equal_shape(self.regrouped(x, like.shape[start:end]), like.shape, x, like)

    def batch(self, batch: Batch, node: Node) -> Node:
        return ReshapeLike(self.start + 1, self.count)(*map(batch.batched, node.operands))


def _starts(scope: Scope, parts: Sequence[Node], axis: int) -> list[int]:
    return [0, *itertools.accumulate(scope.fixed_length(part.shape[axis]) for part in parts)]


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
        starts = range(len(parts) + 1) if is_new_axis else _starts(scope, parts, self.axis)
        result = None
        for part, (start, stop) in zip(parts, itertools.pairwise(starts), strict=True):
            distance, size = b.shifted(position[self.axis], -start), b.constant(stop - start)
            inside = b.is_index(distance, size)
            if inside is not b.false:
                within = () if is_new_axis else (b.confine(distance, size),)
                value = yield part, replaced(position, self.axis, within)
                result = b.where(inside, value, result) if result else value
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
        dtype, lengths = common_type(parts), [axis_of(part, self.axis).fix() for part in parts]
        others = replaced(parts[0].shape, self.axis, ())
        demand = f"may differ along axis {self.axis} only"
        for part in parts:
            others = equal_shape(
                others, replaced(part.shape, self.axis, ()), parts[0], part, demand
            )
        total = None
        if None not in lengths:
            total = checked_integer(sum(filter(None, lengths)), "the length")
        return dtype, replaced(others, self.axis, (Axis(total, fixed=True),), count=0)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return ConcatAdjoint(self.axis, operand)(upstream, *node.operands)

    def in_stock_ops(self, tf: Any, *parts: Any) -> Any:
        return tf.concat(parts, self.axis)


@dataclass(frozen=True)
class ConcatAdjoint(Primitive):
    """The stretch of the first operand where one of the others would lie in their Concat."""

    axis: int
    which: int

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
        entry = scope.builder.shifted(position[self.axis], start)
        return (yield x, replaced(position, self.axis, (entry,)))
