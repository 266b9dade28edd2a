"""Ops that make tensors, arrange their elements, or pick and place them."""

import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions import moving_slices
from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    OPEN_BOUND,
    TABLE,
    Folded,
    Ints,
    Lengths,
    Unsupported,
    decompose_all,
    decomposes,
    gs,
    same_shape,
)
from gradsmith._compiler.frontends.tracing.array_forms import along, compiled_in
from gradsmith._compiler.frontends.tracing.forms import position_of
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Length, Traced
from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.primitives.common import replaced
from gradsmith._compiler.graph.primitives.indexing import ScatterInto, ScatterReplace
from gradsmith._compiler.graph.primitives.movement import Stack
from gradsmith._compiler.graph.primitives.pointwise import EnsureShape
from gradsmith._compiler.graph.primitives.sources import Constant
from gradsmith._compiler.schedule.costs import is_better_updated


def _known_length(x: Traced, axis: int) -> int:
    if (length := x.node.shape[axis].known) is None:
        raise Unsupported("needs the length of its axis to be known")
    return length


def _as_ints(lengths: list[Any]) -> list[Any]:
    return [n.known if isinstance(n, Length) and n.known is not None else n for n in lengths]


@decomposes("Reshape")
def _reshape(x: Traced, shape: Lengths) -> Traced:
    wanted, given = _as_ints(tf.nest.flatten(shape)), _as_ints(list(x.shape))
    is_one = [[isinstance(n, int) and n == 1 for n in lengths] for lengths in (given, wanted)]
    # Axes of length 1 come and go without touching the others.
    bare = x[tuple(0 if one else slice(None) for one in is_one[0])]
    bare = gs.reshape(bare, [n for n, one in zip(wanted, is_one[1], strict=True) if not one])
    return bare[tuple(None if one else slice(None) for one in is_one[1])]


@decomposes("ExpandDims")
def _expand_dims(x: Traced, axis: Ints) -> Traced:
    return x[(*[slice(None)] * position_of(tf.nest.flatten(axis)[0], x, new=True), None)]


@decomposes("Squeeze")
def _squeeze(x: Traced, *, squeeze_dims: list[int]) -> Traced:
    axes = [position_of(axis, x) for axis in squeeze_dims]
    if None in (lengths := [axis.known for axis in x.node.shape]) and not axes:
        raise Unsupported("needs its axes, or a shape that is known")
    axes = axes or [axis for axis, length in enumerate(lengths) if length == 1]
    like = frame(x.tracer, [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    x = x.tracer.add(EnsureShape(), x, like)
    return x[tuple(0 if axis in axes else slice(None) for axis in range(x.ndim))]


@decomposes("Transpose")
def _transpose(x: Traced, order: Ints) -> Traced:
    return gs.transpose(x, order)


@decomposes("ConcatV2")
def _concat(parts: list[Traced], axis: Ints) -> Traced:
    return gs.concat(parts, axis)


@decomposes("Unpack")
def _unpack(x: Traced, *, num: int, axis: int) -> list[Traced]:
    axis = position_of(axis, x)
    x = x.tracer.add(EnsureShape(), x, frame(x.tracer, replaced(tuple(x.shape), axis, (num,))))
    return [along(x, axis, i) for i in range(num)]


@decomposes("SplitV")
def _split_by_sizes(x: Traced, sizes: Ints, axis: Ints) -> list[Traced]:
    axis = position_of(axis, x)
    rest = _known_length(x, axis) - sum(size for size in sizes if size != -1)
    x = compiled_in(x, axis)
    edges = [0, *itertools.accumulate(rest if size == -1 else size for size in sizes)]
    return [along(x, axis, (start, stop, None)) for start, stop in itertools.pairwise(edges)]


@decomposes("Split")
def _split(axis: Ints, x: Traced, *, num_split: int) -> list[Traced]:
    size = _known_length(x, position_of(axis, x)) // num_split
    return _split_by_sizes(x, [size] * num_split, axis)


@decomposes("Slice")
def _slice(x: Traced, begin: Ints, size: Lengths) -> Traced:
    """Unlike Python's slices, it refuses to go past the end."""
    size = _as_ints(size)
    key = [
        slice(a, None if n == -1 else a + n) if isinstance(n, int) else slice(a, None)
        for a, n in zip(begin, size, strict=True)
    ]
    for axis, (start, count) in enumerate(zip(begin, size, strict=True)):
        length = x.node.shape[axis]
        if isinstance(count, Length) and (
            start or not count.axis or not count.axis.is_surely(length)
        ):
            raise Unsupported("has a size that is only known at run time")
        if length.known is None and isinstance(count, int) and (start, count) != (0, -1):
            raise Unsupported("needs the length of its axis to be known")
        if isinstance(count, int) and start == 0 and count in (-1, length.known):
            key[axis] = slice(None)
    return x[tuple(key)]


def strided_key(begin: list[int], end: list[int], strides: list[int], *masks: int) -> Any:
    """What stood between the square brackets. The masks are in the order of the op's attributes."""

    def entry(i: int) -> Any:
        from_start, to_end, is_ellipsis, is_new, is_picked = (mask >> i & 1 for mask in masks)
        if is_ellipsis or is_new or is_picked:
            return ... if is_ellipsis else None if is_new else begin[i]
        bounds = None if from_start else begin[i], None if to_end else end[i]
        return slice(*bounds, None if strides[i] == 1 else strides[i])

    return tuple(map(entry, range(len(begin))))


def _bounds(given: Any) -> list[Any]:
    """Ints, and a tensor for each that is computed, as the counter of a loop is."""
    if isinstance(given, np.ndarray) and given.dtype != object:
        return given.tolist()
    if not isinstance(given, Traced) or not isinstance(given.node.primitive, Stack):
        raise Unsupported(OPEN_BOUND)
    return [
        x.primitive.number if isinstance(x.primitive, Constant) else Traced(given.tracer, x)
        for x in given.node.operands
    ]


@decomposes("StridedSlice")
def _strided_slice(
    x: Traced,
    begin: Folded,
    end: Folded,
    strides: Ints,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Traced:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    key = strided_key(_bounds(begin), _bounds(end), strides, *masks)

    def is_computed(entry: Any) -> bool:
        bounds = (entry.start, entry.stop) if isinstance(entry, slice) else (entry,)
        return any(isinstance(bound, Traced) for bound in bounds)

    # One tensor at a time, since side by side they would be coordinates.
    x = x[tuple(slice(None) if is_computed(entry) else entry for entry in key)]
    kept = [entry for entry in key if not isinstance(entry, int)]
    gap = next((i for i, entry in enumerate(kept) if entry is ...), len(kept))
    rank = x.ndim
    for i, entry in enumerate(kept):
        axis = x.ndim - (rank if i < gap else len(kept)) + i
        if isinstance(entry, Traced):
            x = x[(*[slice(None)] * axis, entry)]
        elif is_computed(entry):
            x = moving_slices.taken(x, axis, entry)
    return x


@decomposes("ReverseV2")
def _reverse(x: Traced, axes: Ints) -> Traced:
    for axis in axes:
        x = along(x, position_of(axis, x), (None, None, -1))
    return x


@decomposes("Roll")
def _roll(x: Traced, shifts: Folded, axes: Ints) -> Traced:
    for i, axis in enumerate(position_of(axis, x) for axis in tf.nest.flatten(axes)):
        shift, length = shifts[i] if shifts.ndim else shifts[()], x.node.shape[axis].known
        if length is None or isinstance(shift, Traced | Length):
            places = gs.range(x.shape[axis], dtype="int64") - gs.cast(x.tracer.lift(shift), "int64")
            x = gs.gather(
                x, places % gs.maximum(x.tracer.lift(x.shape[axis], "int64"), 1), axis=axis
            )
        elif length and int(shift) % length:
            # From the nearer end, so that the code holds for other lengths too.
            edge = int(-shift if abs(shift) < length else -shift % length)
            x = gs.concat(
                [along(x, axis, (edge, None, None)), along(x, axis, (None, edge, None))], axis
            )
    return x


@decomposes("Tile")
def _tile(x: Traced, multiples: Lengths) -> Traced:
    lengths = [axis.known for axis in x.node.shape]
    pairs = zip(_as_ints(multiples), multiples, lengths, strict=True)
    return gs.tile(x, [given if length == 1 else known for known, given, length in pairs])


@decomposes("BroadcastTo")
def _broadcast_to(x: Traced, shape: Lengths) -> Traced:
    return gs.broadcast_to(x, shape)


@decomposes("Fill")
def _fill(shape: Lengths, value: Traced) -> Traced:
    return gs.broadcast_to(value, tf.nest.flatten(shape))


@decomposes("Range")
def _range(start: Folded, limit: Folded, delta: Folded, *, Tidx: tf.DType) -> Traced:
    if any(isinstance(bound, Traced) for bound in (start, limit, delta)):
        raise Unsupported("has a length that depends on values")
    return gs.range(*(bound.item() for bound in (start, limit, delta)), Tidx)


@decomposes("Pad", "PadV2")
def _pad(x: Traced, paddings: Ints, value: Any = False) -> Traced:
    return gs.pad(x, paddings, "CONSTANT", value is not False and gs.stop_gradient(value))


@decomposes("MirrorPad")
def _mirror_pad(x: Traced, paddings: Ints, *, mode: str) -> Traced:
    return gs.pad(x, paddings, mode, False)


@decomposes("GatherV2")
def _gather(params: Traced, indices: Traced, axis: Ints, *, batch_dims: int) -> Traced:
    return gs.gather(params, indices, axis=axis, batch_dims=batch_dims)


@decomposes("OneHot")
def _one_hot(indices: Traced, depth: Lengths, on: Traced, off: Traced, *, axis: int) -> Traced:
    axis = position_of(axis, indices, new=True)
    classes = gs.range(depth, dtype=indices.dtype)[(..., *[None] * (indices.ndim - axis))]
    is_on = indices[(*[slice(None)] * axis, None)] == classes
    return gs.stop_gradient(gs.where(is_on, on, off))


@decomposes("UnsortedSegmentSum")
def _segment_sum(data: Traced, ids: Traced, count: Lengths) -> Traced:
    """A negative id is dropped, and one that is too large is an error."""
    ids = same_shape(ids, frame(data.tracer, data.shape[: ids.ndim]))
    is_kept = (ids >= 0)[(..., *[None] * (data.ndim - ids.ndim))]
    if isinstance(count, int) and count == 0:
        raise Unsupported("has no segment")
    shape = [count, *data.shape[ids.ndim :]]
    return _scatter_nd(gs.maximum(ids, 0)[..., None], gs.where(is_kept, data, 0), shape)


def _coordinates(indices: Traced) -> list[Traced]:
    indices = gs.cast(compiled_in(indices, indices.ndim - 1), "int64")
    return [indices[..., i] for i in range(_known_length(indices, -1))]


@decomposes("TensorScatterAdd")
def _scatter_into(x: Traced, indices: Traced, updates: Traced) -> Traced:
    if x.dtype.is_integer and all(axis.known == 1 for axis in indices.node.shape[:-1]):
        return _scatter_replace(
            x, indices, TABLE["AddV2"].function(gs.gather_nd(x, indices), updates)
        )
    return x.tracer.add(ScatterInto(), x, updates, *_coordinates(indices))


@decomposes("TensorScatterSub")
def _scatter_out_of(x: Traced, indices: Traced, updates: Traced) -> Traced:
    return _scatter_into(x, indices, -updates)


@decomposes("TensorScatterUpdate")
def _scatter_replace(x: Traced, indices: Traced, updates: Traced) -> Traced:
    if indices.ndim == 2 and 0 < (indices.node.shape[0].known or 0) <= SHORT:
        indices = compiled_in(indices, 0)
    return x.tracer.add(ScatterReplace(), x, updates, *_coordinates(indices))


@decomposes("ScatterNd")
def _scatter_nd(indices: Traced, updates: Traced, shape: Lengths) -> Traced:
    depth, sizes = _known_length(indices, -1), (_as_ints(shape), _as_ints(list(updates.shape)))
    is_known = all(isinstance(n, int) for lengths in sizes for n in lengths)
    if is_known and is_better_updated(*map(math.prod, (*sizes, sizes[0][depth:]))):
        zeros = gs.broadcast_to(updates.tracer.constant(0, updates.node.dtype), shape)
        return _scatter_into(zeros, indices, updates)
    if depth == 1:
        return gs.scatter_add(updates, indices[..., 0], shape[0], axis=0)
    lengths = _as_ints(shape[:depth])
    size = int(np.prod([int(length) for length in lengths]))
    places = gs.gather_nd(gs.reshape(gs.range(size, dtype="int64"), lengths), indices)
    flat = gs.scatter_add(updates, places, size, axis=0)
    return gs.reshape(flat, [*lengths, *flat.shape[1:]])


@decomposes("SparseTensorDenseMatMul")
def _sparse_product(
    indices: Traced, values: Traced, shape: Ints, b: Traced, *, adjoint_a: bool, adjoint_b: bool
) -> Traced:
    order = slice(None, None, -1 if adjoint_a else 1)
    (rows, terms), (to, picks) = shape[order], _coordinates(indices)[order]
    b = gs.transpose(b) if adjoint_b else b
    b = same_shape(b, frame(b.tracer, [terms, b.shape[1]]))
    products = same_shape(values, picks)[:, None] * gs.gather(b, picks, axis=0)
    return _scatter_nd(to[:, None], products, [rows, b.shape[1]])


decompose_all(
    Pack=lambda parts, *, axis: gs.stack(parts, axis),
    GatherNd=lambda params, indices: gs.gather_nd(params, indices),
)
