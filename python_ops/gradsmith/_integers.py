"""What the ops that take integers inside a kernel do with them outside: TensorFlow's own."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradsmith._convert import TensorLike, as_indices, same_type


def _elementwise(op: str) -> Callable[..., tf.Tensor]:
    def function(*args: TensorLike, name: str | None = None, **kwargs: TensorLike) -> tf.Tensor:
        tensors = same_type(op, [*args, *kwargs.values()])
        named = dict(zip(kwargs, tensors[len(args) :], strict=True))
        return getattr(tf, op)(*tensors[: len(args)], **named, name=name)

    return function


def _clip(
    t: TensorLike, clip_value_min: TensorLike, clip_value_max: TensorLike, name: Any = None
) -> tf.Tensor:
    t, low, high = same_type("clip_by_value", [t, clip_value_min, clip_value_max])
    return tf.maximum(tf.minimum(t, high), low, name)


def _where(condition: TensorLike, x: TensorLike, y: TensorLike, name: Any = None) -> tf.Tensor:
    return tf.where(condition, *same_type("where", [x, y]), name)


def _gather(
    params: TensorLike,
    indices: TensorLike,
    axis: int | None = None,
    batch_dims: int = 0,
    fill_value: TensorLike = None,
    name: Any = None,
) -> tf.Tensor:
    indices = as_indices("gather", "indices", indices)
    if fill_value is not None:
        params, fill_value = same_type("gather", [params, fill_value])
        along = batch_dims % (indices.shape.rank or 1) if batch_dims < 0 else batch_dims
        params, indices = with_filler(params, indices, fill_value, along if axis is None else axis)
    return tf.gather(params, indices, axis=axis, batch_dims=batch_dims, name=name)


def with_filler(
    params: tf.Tensor, indices: tf.Tensor, fill_value: TensorLike, axis: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """`params` with one more slice, and `indices` that point there if they were out of range."""
    shape = tf.shape(params, indices.dtype)
    is_axis = tf.range(tf.rank(params)) == axis % tf.rank(params)
    slice_shape = tf.where(is_axis, tf.ones_like(shape), shape)
    filler = tf.fill(slice_shape, tf.cast(fill_value, params.dtype))
    in_range = (indices >= 0) & (indices < shape[axis])
    return tf.concat([params, filler], axis), tf.where(in_range, indices, shape[axis])


_SAME_IN_TENSORFLOW = """
    add subtract multiply maximum minimum negative abs sign square
    less less_equal greater greater_equal equal not_equal
"""

ON_INTEGERS: dict[str, Callable[..., tf.Tensor]] = {
    **{op: _elementwise(op) for op in _SAME_IN_TENSORFLOW.split()},
    **{op: getattr(tf, op) for op in ("reduce_sum", "reduce_max", "reduce_min")},
    "clip_by_value": _clip,
    "where": _where,
    "gather": _gather,
}
