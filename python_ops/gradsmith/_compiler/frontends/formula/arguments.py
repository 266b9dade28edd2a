"""Sorts the arguments of a kernel's call into inputs of the op, and values fixed in the trace."""

import dataclasses
import enum
from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.tracing.tracer import as_input, check_input
from gradsmith._convert import NOT_DENSE, OWN_TYPE, as_array, widest_array_type

_TENSORS = (*OWN_TYPE, *NOT_DENSE, keras.KerasTensor)
# Their values tell all that a trace could have learned from them.
_PLAIN = int | str | bytes | None | EllipsisType | enum.Enum | tf.DType | np.dtype | np.generic


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Where an input goes among the arguments."""

    number: int


def _is_input(value: Any) -> bool:
    if isinstance(value, (*_TENSORS, float, np.floating, np.ndarray)):
        return True
    if type(value) not in (list, tuple):
        return False
    # A tuple of ints is a shape or a set of axes.
    leaves = tf.nest.flatten(value)
    numbers = all(isinstance(leaf, int | float | np.number | np.bool_) for leaf in leaves)
    return numbers and (type(value) is list or any(isinstance(leaf, float) for leaf in leaves))


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Goes into dicts, and into lists and tuples that are not one input."""
    if _is_input(value) or not tf.nest.is_nested(value):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return function(value)
    items = [_mapped(function, item) for item in value]
    if hasattr(value, "_make"):
        return value._make(items)
    return items if isinstance(value, list) else tuple(items)


class Arguments:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._values: list[Any] = []
        self._names: list[str] = []
        # False if some argument is an object whose contents may change from call to call.
        self.are_plain = True
        self._template = {name: _mapped(self._taker(name), x) for name, x in arguments.items()}

    def _taker(self, name: str) -> Callable[[Any], Any]:
        def take(value: Any) -> Any:
            if not _is_input(value):
                self.are_plain &= isinstance(value, _PLAIN)
                return value
            self._names.append(what := f"argument {name}")
            self._values.append(as_array(what, value) if type(value) in (list, tuple) else value)
            return _Slot(len(self._values) - 1)

        return take

    @property
    def key(self) -> str:
        """Tells apart all plain arguments that are fixed in a trace."""
        return repr(self._template)

    @property
    def weak(self) -> tuple[bool, ...]:
        """Which inputs are arrays of integers, which may serve as real numbers too."""
        return tuple(isinstance(x, np.ndarray) and x.dtype.kind in "iu" for x in self._values)

    def float_type(self) -> tuple[str, bool]:
        """The type of the first real tensor, and whether it is a guess for want of one."""
        for value in self._values:
            if isinstance(value, _TENSORS) and (dtype := tf.as_dtype(value.dtype)).is_floating:
                return dtype.name, False
        return (widest_array_type(self._values) or tf.float32).name, True

    def inputs(self, float_type: str) -> list[Any]:
        """Tensors, or KerasTensors."""

        def convert(name: str, value: Any) -> Any:
            if isinstance(value, keras.KerasTensor):
                check_input(name, value.dtype, len(value.shape))
                return value
            kind = value.dtype.kind if isinstance(value, np.ndarray) else "f"
            whole = "int32" if kind in "iu" and value.dtype == np.int32 else "int64"
            return as_input(
                name, value, {"b": "bool", "i": whole, "u": whole}.get(kind, float_type)
            )

        return list(map(convert, self._names, self._values))

    def filled(self, inputs: Iterable[Any]) -> dict[str, Any]:
        """The arguments, with these in place of the inputs."""
        inputs = list(inputs)
        return _mapped(lambda x: inputs[x.number] if isinstance(x, _Slot) else x, self._template)

    def pick(self, name: str, values: Any) -> dict[int, Any]:
        """The parts of `values`, which is nested as one argument, by the numbers of its inputs."""
        slots = tf.nest.flatten(self._template[name])
        whole = values is None or not tf.nest.is_nested(self._template[name])
        pairs = zip(slots, [values] * len(slots) if whole else tf.nest.flatten(values), strict=True)
        return {slot.number: part for slot, part in pairs if isinstance(slot, _Slot)}


def results_in(result: Any) -> list[Any]:
    leaves = tf.nest.flatten(result)
    if not leaves or any(leaf is None for leaf in leaves):
        raise TypeError("a kernel must return a tensor, or a tuple of tensors")
    return leaves
