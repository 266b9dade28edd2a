"""Turns what users pass into tensors and attributes."""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

# A tensor, a variable, a NumPy array, a nested list or a number.
TensorLike: TypeAlias = Any
Axes: TypeAlias = int | Iterable[int] | None

FLOAT_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
_FLOAT_TYPES = frozenset(FLOAT_TYPES)
OWN_TYPE = (tf.Tensor, tf.Variable, keras.Variable, tf.IndexedSlices)
NOT_DENSE = (tf.SparseTensor, tf.RaggedTensor)


class NotFloating(TypeError):
    pass


def floats(op: str, *values: TensorLike) -> list[tf.Tensor]:
    """`values` as tensors of one floating-point type."""
    # The usual call comes first, because a small eager op spends much of its time here.
    if isinstance(values[0], tf.Tensor) and (dtype := values[0].dtype) in _FLOAT_TYPES:
        tensors = [values[0]]
        for value in values[1:]:
            if type(value) is float:
                tensors.append(_constant(op, value, dtype))
            elif isinstance(value, tf.Tensor) and value.dtype is dtype:
                tensors.append(value)
        if len(tensors) == len(values):
            return tensors
    tensors = same_type(op, values, default=tf.float32)
    if tensors[0].dtype not in _FLOAT_TYPES:
        raise NotFloating(
            f"{op} takes float16, bfloat16, float32 or float64 tensors, not {tensors[0].dtype.name}"
        )
    return tensors


def same_type(op: str, values: Iterable[TensorLike], default: tf.DType = None) -> list[tf.Tensor]:
    """`values` as tensors of one type.

    The tensors among them decide it, or else the floating-point arrays, or else `default`.
    """
    values = [value if isinstance(value, tf.Tensor) else typed(op, value) for value in values]
    types = list({value.dtype: None for value in values if isinstance(value, tf.Tensor)})
    if len(types) > 1:
        raise TypeError(
            f"{op} got tensors of the types {types[0].name} and {types[1].name}; "
            "bring them to one with tf.cast"
        )
    dtype = types[0] if types else widest_array_type(values) or default
    dtype = dtype or tf.convert_to_tensor(values[0]).dtype
    return [
        value if isinstance(value, tf.Tensor) else _constant(op, value, dtype) for value in values
    ]


def typed(op: str, value: TensorLike) -> TensorLike:
    """A tensor if `value` has a type that must be kept, and otherwise `value`."""
    if isinstance(value, float):
        return value
    if isinstance(value, NOT_DENSE):
        raise TypeError(f"{op} takes dense tensors, not a {type(value).__name__}")
    if isinstance(value, OWN_TYPE) or tf.is_tensor(value):
        return tf.convert_to_tensor(value)
    if isinstance(value, list | tuple) and any(
        isinstance(item, OWN_TYPE) for item in tf.nest.flatten(value)
    ):
        return tf.stack(same_type(op, value))
    return value


def widest_array_type(values: list[TensorLike]) -> tf.DType:
    arrays = [value for value in values if isinstance(value, np.ndarray | np.generic)]
    present = {array.dtype.name for array in arrays}
    return next((dtype for dtype in reversed(FLOAT_TYPES) if dtype.name in present), None)


def _constant(op: str, value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    if not dtype.is_floating:
        return tf.convert_to_tensor(value, dtype)
    # TensorFlow caches Python scalars, which is quick, but takes -0.0 for 0.0.
    if type(value) is float and value != 0:
        return tf.constant(value, dtype)
    return tf.convert_to_tensor(as_array(op, value).astype(dtype.as_numpy_dtype, copy=False))


def as_array(what: str, value: TensorLike) -> np.ndarray:
    """An array of booleans, integers or real numbers."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{what} takes rows of equal lengths, not {value!r:.60}") from None
    if array.dtype == object and all(type(x) in (int, float) for x in array.flat):
        raise ValueError(f"{what} takes integers of up to 64 bits, not {value!r:.60}")
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"{what} takes real numbers, not {value!r:.60}")
    return array


def as_dtype(what: str, value: Any) -> tf.DType:
    try:
        return tf.as_dtype(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{what} must be a type such as 'float32', not {value!r:.60}") from None


def as_indices(op: str, what: str, value: TensorLike) -> tf.Tensor:
    """`value` as a tensor of int32 or int64."""
    if not tf.is_tensor(value) and not isinstance(value, np.ndarray | keras.Variable):
        value = tf.convert_to_tensor(value, dtype_hint=tf.int64)
    tensor = tf.convert_to_tensor(value)
    if not tensor.dtype.is_integer:
        raise TypeError(f"{op}: {what} must be integers, not {tensor.dtype.name}")
    return tensor if tensor.dtype in (tf.int32, tf.int64) else tf.cast(tensor, tf.int64)


def as_mask(op: str, what: str, value: TensorLike) -> tf.Tensor:
    tensor = (
        value if isinstance(value, tf.Tensor) else tf.convert_to_tensor(value, dtype_hint=tf.bool)
    )
    if tensor.dtype != tf.bool:
        raise TypeError(f"{op}: {what} must be boolean, not {tensor.dtype.name}")
    return tensor


def static_int(op: str, what: str, value: Any) -> int:
    """`value`, which may be a constant tensor, as an int."""
    if type(value) is int:
        return value
    try:
        return operator.index(_static(op, what, value))
    except TypeError:
        raise TypeError(f"{op}: {what} must be an integer, not {value!r:.60}") from None


def static_axes(op: str, axis: Axes) -> list[int]:
    if type(axis) is int:
        return [axis]
    axes = _static(op, "axis", axis)
    listed = isinstance(axes, list | tuple | range) or np.ndim(axes) > 0
    return [static_int(op, "axis", one) for one in (axes if listed else [axes])]


def _static(op: str, what: str, value: Any) -> Any:
    if not tf.is_tensor(value):
        return value
    known = tf.get_static_value(value)
    if known is None:
        raise ValueError(f"{op}: {what} must be known when the function is traced")
    return known
