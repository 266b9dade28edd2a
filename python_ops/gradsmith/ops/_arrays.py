"""Ops that repeat or pick elements, on the kernels of `gather` and of broadcasting."""

import math
from typing import Any

import tensorflow as tf

from gradsmith._convert import TensorLike, as_indices, same_type, static_int
from gradsmith._public import public
from gradsmith._tf.records import broadcast_like
from gradsmith.ops._dimensions import count_of, dimensions, require, reshape_to
from gradsmith.ops._indexing import gather


def _ranked(op: str, value: TensorLike) -> tf.Tensor:
    (x,) = same_type(op, [value])
    if x.shape.rank is None:
        raise ValueError(f"{op}: the rank of the input must be known when the function is traced")
    return x


def _counts(op: str, what: str, values: TensorLike) -> list[TensorLike]:
    known = tf.get_static_value(values) if tf.is_tensor(values) else values
    return [count_of(op, what, value) for value in (tf.unstack(values) if known is None else known)]


def _stretched(x: tf.Tensor, dims: list[TensorLike]) -> tf.Tensor:
    shape = tf.convert_to_tensor(dims, tf.int64)
    if not x.dtype.is_floating:
        return tf.broadcast_to(x, shape)
    return broadcast_like(x, tf.zeros(shape, x.dtype))


@public
def broadcast_to(input: TensorLike, shape: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """Repeats `input` along new leading axes, and along those of length 1."""
    x, dims = _ranked("broadcast_to", input), _counts("broadcast_to", "a length", shape)
    pairs = zip(reversed(dimensions(x)), reversed(dims), strict=False)
    fits = [(old == 1) | (old == new) for old, new in pairs] + [new >= 0 for new in dims]
    message = "broadcast_to: shape {} does not broadcast to the lengths" + " {}" * len(dims)
    with require([x.shape.rank <= len(dims), *fits], message, x, *dims):
        return tf.identity(_stretched(x, dims), name)


@public
def tile(input: TensorLike, multiples: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """Repeats the whole of `input` so many times along each axis."""
    x, counts = _ranked("tile", input), _counts("tile", "a multiple", multiples)
    conditions = [len(counts) == x.shape.rank, *(count >= 0 for count in counts)]
    with require(conditions, "tile: shape {} needs a multiple of 0 or more for each axis", x):
        pairs = list(zip(counts, dimensions(x), strict=True))
        spaced = reshape_to(x, [n for _, length in pairs for n in (1, length)])
        copies = _stretched(spaced, [n for pair in pairs for n in pair])
        return reshape_to(copies, [count * length for count, length in pairs], name)


def mirror_overlap(mode: Any) -> int | None:
    """How many elements at an edge its mirror image leaves out, or None for a constant."""
    overlaps = {"CONSTANT": None, "REFLECT": 1, "SYMMETRIC": 0}
    if not isinstance(mode, str) or mode.upper() not in overlaps:
        raise ValueError(f"pad: mode must be one of {', '.join(overlaps)}, not {mode!r:.40}")
    return overlaps[mode.upper()]


@public
def pad(
    tensor: TensorLike,
    paddings: TensorLike,
    mode: str = "CONSTANT",
    constant_values: TensorLike = 0,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Adds elements before and after each axis: a constant, or a `REFLECT` or `SYMMETRIC` image."""
    x, overlap = _ranked("pad", tensor), mirror_overlap(mode)
    rows = tf.unstack(paddings) if tf.is_tensor(paddings) else paddings
    widths = [_counts("pad", "a width", row) for row in rows]
    if [len(pair) for pair in widths] != [2] * x.shape.rank:
        raise ValueError(f"pad: shape {x.shape} needs a pair of widths for each axis")
    for axis, ((before, after), length) in enumerate(zip(widths, dimensions(x), strict=True)):
        if type(before) is type(after) is int and before == after == 0:
            continue
        fits = [width >= 0 for width in (before, after)]
        fits += [width <= length - overlap for width in (before, after) if overlap is not None]
        message = "pad: the widths {} and {} do not fit axis {} of shape {}"
        with require(fits, message, before, after, axis, x):
            places = tf.range(-before, length + after, dtype=tf.int64)
        if overlap is not None:
            places = tf.where(places < 0, overlap - 1 - places, places)
            places = tf.where(places < length, places, 2 * length - 1 - overlap - places)
        x = gather(x, places, axis=axis, fill_value=constant_values if overlap is None else None)
    return tf.identity(x, name)


@public
def gather_nd(
    params: TensorLike, indices: TensorLike, batch_dims: int = 0, *, name: str | None = None
) -> tf.Tensor:
    """The slices of `params` whose coordinates lie along the last axis of `indices`."""
    x = _ranked("gather_nd", params)
    indices = tf.cast(as_indices("gather_nd", "indices", indices), tf.int64)
    start = static_int("gather_nd", "batch_dims", batch_dims)
    depth = indices.shape[-1] if indices.shape.rank else None
    if depth is None or not 0 <= start < indices.shape.rank or start + depth > x.shape.rank:
        raise ValueError(
            f"gather_nd: indices of shape {indices.shape} do not fit params of shape {x.shape} "
            f"with batch_dims={start}. The length of their last axis must be known"
        )
    dims = dimensions(x)
    lengths = dims[start : start + depth]
    strides = tf.convert_to_tensor([math.prod(lengths[i + 1 :]) for i in range(depth)], tf.int64)
    inside = tf.reduce_all((indices >= 0) & (indices < tf.cast(tf.stack(lengths), tf.int64)), -1)
    flat = reshape_to(x, [*dims[:start], math.prod(lengths), *dims[start + depth :]])
    with require([tf.reduce_all(inside)], "gather_nd: an index is out of range for shape {}", x):
        places = tf.where(inside, tf.reduce_sum(indices * strides, -1), -1)
    return gather(flat, places, axis=start, batch_dims=start, name=name)
