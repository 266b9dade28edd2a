"""Primitives that read or write at computed indices, or that search for one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gradsmith._compiler.graph.axes import Shape, join, lengths_of
from gradsmith._compiler.graph.ir import (
    DTYPES,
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
    axis_of,
    checked_flag,
    checked_integer,
    common_type,
    equal_shape,
    kind_of,
    number,
    replaced,
)
from gradsmith._compiler.graph.primitives.movement import (
    ALL,
    BroadcastLike,
    Index,
    Reshape,
    SumLike,
    zeros_like,
)
from gradsmith._compiler.graph.primitives.pointwise import Cast, Elementwise, Where
from gradsmith._compiler.graph.primitives.sources import Constant, Iota, Length, scalar_like


def _gathered_shape(table: Shape, indices: Node, axis: int, batch_dims: int) -> Shape | None:
    """None if the batch axes differ."""
    common_type([indices], INTEGERS)
    checked_integer(batch_dims, "batch_dims", 0, min(indices.rank, len(table) - 1))
    table[checked_integer(axis, "the axis", batch_dims, len(table) - 1)].expect_data()
    batches = join(table[:batch_dims], indices.shape[:batch_dims])
    if batches is None:
        return None
    return batches + replaced(table, axis, indices.shape[batch_dims:])[batch_dims:]


@dataclass(frozen=True)
class Gather(Primitive):
    """As `gs.gather`. An index out of range gives the third operand, or else is an error."""

    axis: int
    batch_dims: int

    def infer(self, params: Node, indices: Node, fill: Node | None = None) -> TensorType:
        shape = _gathered_shape(params.shape, indices, self.axis, self.batch_dims)
        if shape is None:
            raise ValueError(
                f"params of shape {lengths_of(params.shape)} and indices of shape "
                f"{lengths_of(indices.shape)} differ in their {self.batch_dims} batch axes"
            )
        if fill and fill.shape:
            raise ValueError(f"fill_value must be a scalar, not of shape {lengths_of(fill.shape)}")
        return common_type([params, fill or params]), shape

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return range(0, len(node.operands), 2)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        params, indices, *fill = node.operands
        if operand == 0:
            scatter = ScatterAdd(self.axis, self.batch_dims, drop=bool(fill))
            return scatter(upstream, indices, Iota(self.axis)(params))
        one = scalar_like(upstream, 1)
        is_filled = self(zeros_like(params), indices, one)
        return SumLike()(Elementwise("Up")(is_filled, upstream), *fill)

    def batch(self, batch: Batch, node: Node) -> Node:
        gather, fill = Gather(self.axis + 1, self.batch_dims + 1), node.operands[2:]
        params, indices = map(batch.batched, node.operands[:2])
        if not any(map(batch.is_batched, fill)):
            return gather(params, indices, *map(batch.value, fill))
        # A gather takes one fill for all items, so each item's own is put in afterwards.
        no, yes = (params.graph.add(Constant("bool", value)) for value in (0, 1))
        is_filled = gather(BroadcastLike()(no, params), indices, yes)
        found = gather(params, indices, Cast(node.dtype)(no))
        return Where()(is_filled, batch.padded(batch.value(*fill), found.rank), found)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (params, indices, *fill), axis = scope.builder, node.operands, self.axis
        count, size = indices.rank - self.batch_dims, scope.length(params, axis)
        if not fill:
            yield from scope.check(indices, size)
        otherwise = (yield fill[0], ()) if fill else number(b, kind_of(node.dtype), 0)
        if size is b.constant(0):
            return otherwise
        index = yield indices, position[: self.batch_dims] + position[axis : axis + count]
        value = yield params, replaced(position, axis, (b.clamp(index, size),), count)
        return b.where(b.is_index(index, size), value, otherwise) if fill else value


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """The adjoint of Gather. The new axis is as long as the first axis of the third operand."""

    axis: int
    batch_dims: int
    drop: bool
    is_inexact = True

    reads = slice(2)

    def infer(self, updates: Node, indices: Node, like: Node) -> TensorType:
        checked_flag(self.drop, "drop")
        count = indices.rank - checked_integer(self.batch_dims, "batch_dims", 0, indices.rank)
        axis = checked_integer(self.axis, "the axis")
        table = replaced(updates.shape, axis, (axis_of(like, 0),), count)
        picks = (
            _gathered_shape(table, indices, axis, self.batch_dims) if axis < len(table) else None
        )
        if picks is None or join(picks, updates.shape) is None:
            raise ValueError(
                f"updates of shape {lengths_of(updates.shape)} do not fit indices of shape "
                f"{lengths_of(indices.shape)} at axis {axis}"
            )
        return common_type([updates], FLOATS), table

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        fill = [scalar_like(upstream, 0)] if self.drop else []
        return Gather(self.axis, self.batch_dims)(upstream, node.operands[1], *fill)

    def batch(self, batch: Batch, node: Node) -> Node:
        updates, indices, like = node.operands
        steps = Iota(int(batch.is_batched(like)))(batch.value(like))
        scatter = ScatterAdd(self.axis + 1, self.batch_dims + 1, self.drop)
        return scatter(batch.batched(updates), batch.batched(indices), steps)


@dataclass(frozen=True)
class ScatterInto(Primitive):
    """A tensor with updates added at some coordinates along its first axes, one after another.

    It costs what it touches, where a ScatterAdd sums into a whole table of a wider type.
    """

    since = 5
    is_linear = is_inexact = True
    types: ClassVar[tuple[str, ...]] = FLOATS
    stock_name: ClassVar[str] = "tensor_scatter_nd_add"

    def infer(self, x: Node, updates: Node, *coordinates: Node) -> TensorType:
        common_type(coordinates, ("int64",))
        for axis, one in enumerate(coordinates):
            axis_of(x, axis).expect_data()
            expected = (*one.shape, *x.shape[len(coordinates) :])
            equal_shape(updates.shape, expected, updates, one, "of updates and indices do not fit")
        return common_type([x, updates], self.types), x.shape

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [0, 1]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return gather_at(upstream, node.operands[2:], 0, 0) if operand else upstream

    def batch(self, batch: Batch, node: Node) -> Node:
        x, updates, *coordinates = map(batch.batched, node.operands)
        items = batch.padded(Iota(0)(x), coordinates[0].rank)
        return self(x, updates, BroadcastLike()(items, coordinates[0]), *coordinates)

    def in_stock_ops(self, tf: Any, x: Any, updates: Any, *coordinates: Any) -> Any:
        indices = tf.reshape(tf.stack(coordinates, -1), [-1, len(coordinates)])
        rows = tf.concat([tf.shape(indices)[:1], tf.shape(x)[len(coordinates) :]], 0)
        return getattr(tf, self.stock_name)(x, indices, tf.reshape(updates, rows))


@dataclass(frozen=True)
class ScatterReplace(ScatterInto):
    """Of the updates for one place, the last gives the value, and all get its gradient."""

    since, is_inexact = 10, False
    types, stock_name = DTYPES, "tensor_scatter_nd_update"

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        if operand:
            return super().gradient(node, upstream, operand)
        return self(upstream, zeros_like(node.operands[1]), *node.operands[2:])


def gather_at(x: Node, coordinates: Sequence[Node], axis: int, batch_dims: int) -> Node:
    """Picks along several axes at once, from `axis` on."""
    if len(coordinates) == 1:
        return Gather(axis, batch_dims)(x, *coordinates)
    # Looking each up among the positions of its axis has it checked.
    place, *others = (Gather(0, 0)(Iota(i)(x), one) for i, one in enumerate(coordinates, axis))
    for along, checked in enumerate(others, axis + 1):
        rows = Elementwise("WrappingMultiply")(place, Length(along)(x))
        place = Elementwise("WrappingAdd")(rows, checked)
    flat = Reshape(axis, count=len(coordinates), lengths=(-1,))(x)
    return Gather(axis, batch_dims)(flat, place, scalar_like(x, 0))


@dataclass(frozen=True)
class SearchSorted(Primitive):
    right: bool

    def infer(self, sequence: Node, values: Node) -> TensorType:
        checked_flag(self.right, "right")
        common_type([sequence, values], INTEGERS + FLOATS)
        axis_of(sequence, sequence.rank - 1).expect_data()
        if sequence.rank > 1:
            demand = "may differ in their last axis only"
            equal_shape(sequence.shape[:-1], values.shape[:-1], sequence, values, demand)
        return "int64", values.shape

    def decides_on(self, node: Node) -> Iterable[Node]:
        return node.operands

    def batch(self, batch: Batch, node: Node) -> Node:
        sequence, values = node.operands
        if sequence.rank > 1:
            return self(batch.batched(sequence), batch.batched(values))
        if not batch.is_batched(sequence):
            return self(batch.value(sequence), batch.value(values))
        # Each value gets a row of its own, in its item's sequence.
        others = (ALL,) * (values.rank + 1)
        rows = Index((*others, None))(batch.batched(values))
        sequences = BroadcastLike()(batch.padded(batch.value(sequence), rows.rank), rows)
        return Index((*others, 0))(self(sequences, rows))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (sequence, values) = scope.builder, node.operands
        extent = scope.extent(sequence.shape[-1])
        if extent == 0:
            return b.constant(0)
        probe = b.variable((extent,), "probe", (v for entry in position for v in entry.free))
        element = yield sequence, (*position[: sequence.rank - 1], probe)
        value = yield values, position
        # As in TensorFlow's search, which this order of operands also follows for NaN.
        if self.right:
            is_before = b.make("not", "bool", b.compare("Less", value, element))
        else:
            is_before = b.compare("Less", element, value)
        return b.loop("search", "int", probe, is_before)

    def in_stock_ops(self, tf: Any, sequence: Any, values: Any) -> Any:
        # `tf.searchsorted` cannot count the rows of an empty sequence.
        count = tf.reduce_prod(tf.shape(sequence)[:-1])
        width = tf.shape(values)[-1] if sequence.shape.rank > 1 else tf.size(values)
        rows = tf.reshape(sequence, [count, tf.shape(sequence)[-1]])
        search = tf.raw_ops.UpperBound if self.right else tf.raw_ops.LowerBound
        found = search(sorted_inputs=rows, values=tf.reshape(values, [count, width]))
        return tf.reshape(found, tf.shape(values))
