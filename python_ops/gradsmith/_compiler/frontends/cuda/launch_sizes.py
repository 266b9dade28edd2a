"""Turns `grid`, `block` and `shared_bytes` into the op's input."""

import operator
from typing import Any

import numpy as np
import tensorflow as tf


def launch_sizes(grid: Any, block: Any, shared_bytes: Any) -> tuple[tf.Tensor, tuple[bool, ...]]:
    """The seven numbers, and which of the first six are sure to be 1."""
    sizes = [*_sides("grid", grid), *_sides("block", block), _size("shared_bytes", shared_bytes)]
    flat = tuple(isinstance(size, int) and size == 1 for size in sizes[:6])
    if all(isinstance(size, int) for size in sizes):
        return tf.constant(np.array(sizes, np.int64)), flat
    return tf.stack([tf.cast(size, tf.int64) for size in sizes]), flat


def _sides(what: str, value: Any) -> list[int | tf.Tensor]:
    if tf.is_tensor(value) and value.shape.rank == 1:
        value = tf.unstack(value)
    is_several = isinstance(value, list | tuple | tf.TensorShape) or (
        isinstance(value, np.ndarray) and value.ndim == 1
    )
    sides = list(value) if is_several else [value]
    if not 1 <= len(sides) <= 3:
        raise ValueError(f"{what} must have one to three sides, not {len(sides)}")
    return [_size(what, side) for side in sides] + [1] * (3 - len(sides))


def _size(what: str, value: Any) -> int | tf.Tensor:
    if tf.is_tensor(value) and value.dtype.is_integer and value.shape.rank in (0, None):
        if (known := tf.get_static_value(value)) is None:
            return tf.reshape(value, [])
        value = known
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} takes whole numbers, not {value!r:.60}") from None
    if not 0 <= size < 2**31:
        raise ValueError(f"{what} takes numbers from 0 to 2**31 - 1, not {size}")
    return size
