"""Turns the arguments of a call into the inputs of the op."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler.loops.expressions import Variable
from gradsmith._compiler.loops.operators import C_TYPES, FLOAT, storage_type
from gradsmith._compiler.loops.statements import Array
from gradsmith._convert import FLOAT_TYPES, as_array, typed, widest_array_type

_TENSORS = (tf.Tensor, keras.KerasTensor)


@dataclasses.dataclass
class Arguments:
    # One for each parameter that is not null, in the type that its result is to have.
    tensors: dict[Variable | Array, Any]
    # Whether `float` is to mean double.
    is_wide: bool

    @staticmethod
    def of(
        label: str, parameters: Sequence[Variable | Array], values: Sequence[Any]
    ) -> "Arguments":
        given = {
            parameter: value if isinstance(value, _TENSORS) else typed(label, value)
            for parameter, value in zip(parameters, values, strict=True)
            if value is not None or isinstance(parameter, Variable)
        }
        floats = {
            x: value for x, value in given.items() if isinstance(x, Array) and x.type == FLOAT
        }
        real = _type_of_floats(floats)
        tensors = {x: _tensor(x, value, real) for x, value in given.items()}
        return Arguments(tensors, real == tf.float64)


def _type_of_floats(given: dict[Array, Any]) -> tf.DType:
    types = {tf.as_dtype(x.dtype): array for array, x in given.items() if isinstance(x, _TENSORS)}
    types = {dtype: array for dtype, array in types.items() if dtype in FLOAT_TYPES}
    if len(types) > 1:
        (a, first), (b, second), *_ = types.items()
        raise TypeError(
            f"{first.name} is {a.name}, but {second.name} is {b.name}; bring them to one type with "
            "tf.cast"
        )
    return next(iter(types), None) or widest_array_type(list(given.values())) or tf.float32


def _tensor(parameter: Variable | Array, value: Any, real: tf.DType) -> Any:
    is_scalar = isinstance(parameter, Variable)
    declared = f"{C_TYPES[parameter.type]}{'' if is_scalar else '*'} {parameter.name}"
    wanted = tf.as_dtype(parameter.type)
    if parameter.type == FLOAT:
        wanted = real if not is_scalar or real == tf.float64 else tf.float32
    if not isinstance(value, _TENSORS):
        value = _from_numbers(declared, value, wanted.as_numpy_dtype, is_scalar)
    found = tf.as_dtype(value.dtype)
    if is_scalar:
        if tf.TensorShape(value.shape).num_elements() not in (1, None):
            raise ValueError(f"{declared} takes one number, not the shape {tuple(value.shape)}")
        suits = found.is_integer or found.is_bool or (found.is_floating and wanted.is_floating)
    else:
        # TensorFlow has few ops on unsigned integers, so people hold them in signed ones.
        suits = found == wanted or (
            found.is_integer and wanted.is_integer and found.size == wanted.size
        )
    if not suits:
        raise TypeError(f"{declared} takes {wanted.name}, not {found.name}; use tf.cast")
    return value


def _from_numbers(declared: str, value: Any, type: Any, is_scalar: bool) -> tf.Tensor:
    array, type = as_array(declared, value), np.dtype(type)
    is_whole = type.kind in "biu"
    if is_whole and array.dtype.kind not in "biu" and array.size:
        raise TypeError(f"{declared} takes whole numbers, not {value!r:.60}")
    converted = array.astype(type, copy=False)
    if type.kind in "iu" and array.dtype != type and (converted != array).any():
        raise ValueError(f"{declared} cannot hold {array[converted != array].flat[0]}")
    if is_scalar and is_whole:
        converted = converted.astype(storage_type(type, is_scalar))
    return tf.convert_to_tensor(converted)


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
