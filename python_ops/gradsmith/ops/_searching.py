"""Ops that make and find indices. Kernels compile them; elsewhere they call TensorFlow's."""

from typing import Any, NamedTuple

import tensorflow as tf

from gradsmith._convert import TensorLike, as_dtype, same_type
from gradsmith._public import ACTIVE_TRACER, public


class TopK(NamedTuple):
    values: Any
    indices: Any


@public
def cast(x: TensorLike, dtype: Any, *, name: str | None = None) -> tf.Tensor:
    """`x` in another type. Real numbers become integers by rounding toward 0."""
    dtype = as_dtype("cast: dtype", dtype)
    return tf.cast(*same_type("cast", [x], dtype if dtype.is_floating else None), dtype, name)


@public
def range(
    start: TensorLike,
    limit: TensorLike = None,
    delta: TensorLike = 1,
    dtype: Any = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """The numbers from `start` up to `limit`, or from 0 up to `start`."""
    # It takes no tensor that would show it to be inside a kernel.
    if tracer := ACTIVE_TRACER.get():
        return tracer.call("range", start, limit, delta, dtype)
    dtype = None if dtype is None else as_dtype("range: dtype", dtype)
    return tf.range(start, limit, delta, dtype, name or "range")


@public
def argmax(
    input: TensorLike,
    axis: int | None = None,
    output_type: Any = "int64",
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Where the largest value lies along `axis` (0 by default). Ties go to the lower index."""
    return tf.argmax(input, axis, as_dtype("argmax: output_type", output_type), name)


@public
def argmin(
    input: TensorLike,
    axis: int | None = None,
    output_type: Any = "int64",
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Where the smallest value lies along `axis` (0 by default). Ties go to the lower index."""
    return tf.argmin(input, axis, as_dtype("argmin: output_type", output_type), name)


@public
def top_k(
    input: TensorLike,
    k: int = 1,
    sorted: bool = True,
    index_type: Any = "int32",
    *,
    name: str | None = None,
) -> TopK:
    """The `k` largest values along the last axis, and their indices. Ties go to the lower index."""
    index_type = as_dtype("top_k: index_type", index_type)
    return TopK(*tf.math.top_k(input, k, bool(sorted), index_type, name))


@public
def searchsorted(
    sorted_sequence: TensorLike,
    values: TensorLike,
    side: str = "left",
    out_type: Any = "int32",
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Where `values` would go along the last axis. A single sequence serves values of any shape."""
    sequence, values = same_type("searchsorted", [sorted_sequence, values])
    out_type = as_dtype("searchsorted: out_type", out_type)
    if 0 in (sequence.shape.rank, values.shape.rank) and sequence.shape.rank != 1:
        raise ValueError(f"searchsorted: shapes {sequence.shape} and {values.shape} need an axis")
    if sequence.shape.rank != 1:
        return tf.searchsorted(sequence, values, side, out_type, name)
    found = tf.searchsorted(sequence, tf.reshape(values, [-1]), side, out_type)
    return tf.reshape(found, tf.shape(values), name)
