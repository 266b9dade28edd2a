"""Shapes and checks for the ops that are put together in Python, and have no native shape rule."""

import contextlib
import itertools
from typing import Any

import tensorflow as tf

from gradsmith._convert import TensorLike, as_indices, static_int


def dimension(x: tf.Tensor, axis: int) -> TensorLike:
    """The length of an axis: an int if it is known, and otherwise an int64 tensor."""
    known = x.shape[axis]
    return tf.shape(x, tf.int64)[axis] if known is None else known


def dimensions(x: tf.Tensor) -> list[TensorLike]:
    return [dimension(x, axis) for axis in range(x.shape.rank)]


def reshape_to(x: tf.Tensor, dims: list[TensorLike], name: str | None = None) -> tf.Tensor:
    return tf.reshape(x, tf.convert_to_tensor(dims, tf.int64), name)


def count_of(op: str, what: str, value: TensorLike) -> TensorLike:
    """A scalar integer: an int if it is known, and otherwise an int64 tensor."""
    if tf.is_tensor(value) and tf.get_static_value(value) is None:
        return tf.cast(as_indices(op, what, value), tf.int64)
    return static_int(op, what, value)


def resolve_axis(op: str, axis: int, x: tf.Tensor, new: bool = False) -> int:
    """`axis` as a position from 0, among the axes of `x` or as a `new` one between them."""
    axis = static_int(op, "axis", axis)
    if x.shape.rank is None:
        raise ValueError(f"{op}: the rank of the input must be known when the function is traced")
    rank = x.shape.rank + new
    if not -rank <= axis < rank:
        raise ValueError(f"{op}: axis {axis} is out of range for shape {x.shape}")
    return axis % rank


def require(
    conditions: list[Any], message: str, *details: Any
) -> contextlib.AbstractContextManager:
    """Checks now what is known now, and the rest before the ops made inside this context run.

    In the message, a tensor that is not a scalar stands for its shape.
    """
    pending = [condition for condition in conditions if tf.is_tensor(condition)]
    shaped = [tf.is_tensor(detail) and detail.shape.rank != 0 for detail in details]
    if not all(condition for condition in conditions if not tf.is_tensor(condition)):
        raise ValueError(
            message.format(*(d.shape if s else d for d, s in zip(details, shaped, strict=True)))
        )
    if not pending:
        return contextlib.nullcontext()
    shown = [tf.shape(d) if s else d for d, s in zip(details, shaped, strict=True)]
    # In pieces, because XLA cannot format strings.
    pieces = itertools.chain(*itertools.zip_longest(message.split("{}"), shown, fillvalue=""))
    check = tf.raw_ops.Assert(condition=tf.reduce_all(pending), data=list(pieces), summarize=32)
    return tf.control_dependencies([check])
