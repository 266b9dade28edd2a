"""Turns the arguments of a call into the inputs of the op."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.cuda.bits import SCALARS
from gradsmith._compiler.frontends.cuda.lowered import Choices, Parameter
from gradsmith._compiler.loops.operators import C_TYPES, FLOAT, ROUNDINGS, storage_type
from gradsmith._convert import FLOAT_TYPES, as_array, typed, widest_array_type

_TENSORS = (tf.Tensor, keras.KerasTensor)
_C_NAMES = {"float16": "__half", "bfloat16": "__nv_bfloat16"}
_C_NAMES |= {type.name: name for type, name in C_TYPES.items()}


def parts_of(parameter: Parameter, value: Any) -> list[Any]:
    """What a struct, an array or a list is given for each of its parts."""
    names = list(parameter.parts)
    if isinstance(value, Mapping):
        if set(value) != set(names):
            raise TypeError(f"{parameter.name} takes the fields {names}, not {list(value)!r:.200}")
        return [value[name] for name in names]
    if isinstance(value, tf.Tensor | tf.Variable | keras.Variable) and len(value.shape):
        value = tf.unstack(value)
    is_rows = isinstance(value, np.ndarray) and value.ndim
    if not (isinstance(value, list | tuple | tf.TensorShape) or is_rows):
        raise TypeError(f"{parameter.name} takes a tuple or a dict of {names}, not {value!r:.60}")
    # A matrix may be given for a flat array.
    items = list(np.ravel(value) if is_rows and np.size(value) == len(names) else value)
    if len(items) != len(names):
        raise TypeError(f"{parameter.name} takes {len(names)} values, {names}, not {len(items)}")
    return items


def _listed(parameter: Parameter, value: Any) -> Sequence[Any]:
    if value is not None and not isinstance(value, list | tuple):
        raise TypeError(
            f"{parameter.name} points to pointers, so it takes a list, not {value!r:.60}"
        )
    return value or []


def _sizes_of(accessor: Parameter, value: Any) -> list[Any]:
    rank = len(accessor.parts) - 1
    shape = tf.TensorShape(value.shape if hasattr(value, "shape") else np.shape(value))
    if value is None or shape.rank not in (rank, None):
        found = "None" if value is None else f"the shape {tuple(shape)}"
        raise ValueError(f"{accessor.name} takes a tensor of rank {rank}, not {found}")
    sizes = shape.with_rank(rank).as_list()
    if None in sizes and isinstance(value, keras.KerasTensor):
        raise ValueError(
            f"{accessor.name} needs the sizes of its tensor; call the kernel in a layer of your own"
        )
    return [tf.shape(value, tf.int64)[i] if size is None else size for i, size in enumerate(sizes)]


def _flattened(
    parameters: Iterable[Parameter], values: Iterable[Any]
) -> Iterator[tuple[Parameter, Any]]:
    """Numbers and pointers with their values, and lists with their lengths."""
    for parameter, value in zip(parameters, values, strict=False):
        parts = parameter.parts.values()
        if parameter.form == "accessor":
            yield from _flattened(parts, [value, *_sizes_of(parameter, value)])
        elif parameter.form == "list":
            yield parameter, len(items := _listed(parameter, value))
            yield from _flattened(parts, items)
        elif parameter.form == "struct":
            yield from _flattened(parts, parts_of(parameter, value))
        else:
            yield parameter, value


def _dtype_of(value: Any) -> tf.DType | None:
    return tf.as_dtype(value.dtype) if hasattr(value, "dtype") else None


def _other_type(parameter: Parameter, value: Any) -> str | None:
    """What an untyped pointer must hold, if not what the source suggests."""
    found, usual = _dtype_of(value), SCALARS[parameter.holds]
    if found is None or found.name not in parameter.also_takes:
        return None
    if not found.is_floating:
        is_loose = not usual.is_real and (
            found.size == usual.size or not isinstance(value, _TENSORS)
        )
        return None if is_loose else found.name
    if usual.is_real and (usual.size > 2 or found.size > 2 or found.name == usual.name):
        return None
    return "float32" if found == tf.float64 else found.name


@dataclasses.dataclass
class Arguments:
    # For each number and pointer that is not null, by its position: in the type of its result.
    tensors: dict[int, Any]
    # Whether `float` is to mean double.
    is_wide: bool
    # The dtypes of the 16-bit reals that are to mean a wider one, as they were given one.
    widened: tuple[str, ...]

    @staticmethod
    def choices(declared: Sequence[Parameter], values: Sequence[Any]) -> Choices:
        """Where these parameters do not suit the values, so that the source must be read anew."""
        found: list[tuple[str, int | str]] = []
        for parameter, value in _flattened(declared, values):
            if parameter.form == "list" and value != len(parameter.parts):
                found.append((parameter.name, value))
            elif parameter.form == "pointer" and (other := _other_type(parameter, value)):
                found.append((parameter.name, other))
        return tuple(found)

    @staticmethod
    def of(label: str, declared: Sequence[Parameter], values: Sequence[Any]) -> "Arguments":
        given = [
            (parameter, value if isinstance(value, _TENSORS) else typed(label, value))
            for parameter, value in _flattened(declared, values)
            if parameter.form == "number" or (parameter.form == "pointer" and value is not None)
        ]
        arrays = [(x, value) for x, value in given if x.form == "pointer"]
        reals = {
            name: _type_of_reals([pair for pair in arrays if pair[0].holds == name])
            for name, scalar in SCALARS.items()
            if scalar.type == FLOAT
        }
        is_wide = tf.float64 in reals.values()
        for name, dtype in reals.items():
            reals[name] = dtype or (tf.float64 if is_wide else tf.as_dtype(name))
        tensors = {x.position: _tensor(x, value, reals, is_wide) for x, value in given}
        return Arguments(tensors, is_wide, tuple(x for x in ROUNDINGS if is_wide or reals[x] != x))

    def nested(self, parameter: Parameter, value: Any) -> Any:
        """The value as it was given, but with tensors for its arrays and its reals."""
        if parameter.form == "accessor":
            return self.tensors[next(parameter.leaves()).position]
        if not parameter.parts and parameter.form != "struct":
            is_whole = parameter.form == "number" and not SCALARS[parameter.holds].is_real
            return value if is_whole else self.tensors.get(parameter.position)
        parts = map(self.nested, parameter.parts.values(), parts_of(parameter, value))
        return (
            dict(zip(parameter.parts, parts, strict=True))
            if isinstance(value, Mapping)
            else tuple(parts)
        )


def by_position(parameter: Parameter, gradient: Any) -> Iterator[tuple[int, Any]]:
    """From a gradient that is nested as the parameter's argument is."""
    if gradient is None:
        return
    if parameter.form in ("struct", "list"):
        if isinstance(gradient, Mapping):
            gradient = dict.fromkeys(parameter.parts) | dict(gradient)
        for pair in zip(parameter.parts.values(), parts_of(parameter, gradient), strict=True):
            yield from by_position(*pair)
    else:
        yield next(parameter.leaves()).position, gradient


def _type_of_reals(given: list[tuple[Parameter, Any]]) -> tf.DType | None:
    """The dtype of the tensors behind pointers of one type."""
    types = {tf.as_dtype(x.dtype): array for array, x in given if isinstance(x, _TENSORS)}
    types = {dtype: array for dtype, array in types.items() if dtype in FLOAT_TYPES}
    if len(types) > 1:
        (a, first), (b, second), *_ = types.items()
        raise TypeError(
            f"{first.name} is {a.name}, but {second.name} is {b.name}; bring them to one type with "
            "tf.cast"
        )
    return next(iter(types), None) or widest_array_type([x for _, x in given])


def _tensor(parameter: Parameter, value: Any, reals: Mapping[str, Any], is_wide: bool) -> Any:
    is_scalar = parameter.form == "number"
    declared = f"{_C_NAMES[parameter.holds]}{'' if is_scalar else '*'} {parameter.name}"
    wanted = tf.as_dtype(parameter.holds)
    if parameter.holds in reals:
        wanted = (tf.float64 if is_wide else tf.float32) if is_scalar else reals[parameter.holds]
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
