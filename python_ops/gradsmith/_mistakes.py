"""Finds the argument that made an op fail.

Checking every argument first would slow each eager call. So ops just go ahead, and only one that
has failed is looked at here, to replace whatever NumPy or TensorFlow had to say with the cause.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._convert import OWN_TYPE, as_array, as_dtype

_Check = Callable[[str, Any], Any]


def _expect(is_right: Callable[[Any], Any], expected: str) -> _Check:
    def check(what: str, value: Any) -> None:
        if not is_right(value):
            raise TypeError(f"{what} must be {expected}, not {value!r:.60}")

    return check


def _numbers(what: str, value: Any, kinds: str = "biuf") -> None:
    """A tensor, or what can become one."""
    leaves = tf.nest.flatten(value) if isinstance(value, list | tuple) else [value]
    tensors = [leaf for leaf in leaves if isinstance(leaf, OWN_TYPE)]
    for dtype in (tf.as_dtype(tensor.dtype) for tensor in tensors):
        if not (dtype.is_integer or ("f" in kinds and (dtype.is_floating or dtype.is_bool))):
            expected = "real numbers" if "f" in kinds else "integers"
            raise TypeError(f"{what} must be {expected}, not {dtype.name}")
    if tensors or any(map(_is_symbolic, leaves)):
        return
    array = as_array(what, value)
    if "f" not in kinds and array.size and array.dtype.kind not in kinds:
        raise TypeError(f"{what} must be integers, not {value!r:.60}")


def _is_symbolic(value: Any) -> bool:
    return tf.is_tensor(value) or isinstance(value, keras.KerasTensor) or hasattr(value, "tracer")


def _integers(what: str, value: Any) -> None:
    _numbers(what, value, "iu")


def _one(check: _Check) -> _Check:
    def check_one(what: str, value: Any) -> None:
        check(what, value)
        if isinstance(value, list | tuple) or getattr(value, "ndim", None):
            raise TypeError(f"{what} must be one number, not {value!r:.60}")

    return check_one


def _each(what: str, values: Any, may_lack: bool = False) -> None:
    if not (isinstance(values, list | tuple) or getattr(values, "ndim", None)):
        raise TypeError(f"{what} must be a list of tensors, not {values!r:.60}")
    for i, value in enumerate(values if isinstance(values, list | tuple) else [values]):
        if value is not None or not may_lack:
            _numbers(f"{what}[{i}]", value)


def _sequence_of_integers(what: str, value: Any) -> None:
    _integers(what, value)
    if np.isscalar(value):
        raise TypeError(f"{what} must be a list of integers, not {value!r}")


def _nested(what: str, value: Any) -> None:
    for leaf in tf.nest.flatten(value):
        _numbers(what, leaf)


def _anything(what: str, value: Any) -> None:
    """The op has its own words for this."""


_is_flag = _expect(lambda x: np.isscalar(x) or x is None, "True or False")

# By the name of a parameter, or of an op and its parameter. Any other takes real numbers.
_CHECKS: dict[Any, _Check] = {
    **dict.fromkeys(["dtype", "output_type", "out_type", "index_type"], as_dtype),
    **dict.fromkeys(["axis", "indices"], _integers),
    **dict.fromkeys(["batch_dims", "k", "n", "size", "copies", "index"], _one(_integers)),
    **dict.fromkeys(["maximum_iterations", "num_lower", "num_upper"], _one(_integers)),
    **{(op, "axis"): _one(_integers) for op in ("argmax", "argmin", "concat", "stack")},
    **{(op, "axis"): _one(_integers) for op in ("cumsum", "cumprod")},
    **dict.fromkeys(["start", "limit", "delta"], _one(_numbers)),
    **dict.fromkeys(["shape", "perm", "multiples", "paddings"], _sequence_of_integers),
    **dict.fromkeys(["weights", "inputs", ("concat", "values"), ("stack", "values")], _each),
    "biases": lambda what, values: _each(what, values, may_lack=True),
    **dict.fromkeys(["activation", "output_activation", "mode"], _anything),
    "padding": lambda what, x: None if isinstance(x, str) else _sequence_of_integers(what, x),
    "data_format": _expect(lambda x: isinstance(x, str | None), "text"),
    **dict.fromkeys(["ksize", "strides", "dilations"], _integers),
    **dict.fromkeys(["fn", "cond", "body"], _expect(callable, "a function")),
    **dict.fromkeys(["elems", "initializer", "loop_vars"], _nested),
    "side": _expect(lambda x: isinstance(x, str) and x in ("left", "right"), "'left' or 'right'"),
    **dict.fromkeys(["name", "equation"], _expect(lambda x: isinstance(x, str), "text")),
}
# These only move data, which may be of any type.
_MOVERS = {"reshape", "transpose", "stop_gradient", "concat", "stack"}
_MOVERS |= {"slice_left", "slice_right", "ltrim", "rtrim"}


def find_mistake(
    op: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Exception | None:
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        return TypeError(f"{op}: {error}; it takes ({', '.join(signature.parameters)})")
    for name, value in given.items():
        parameter = signature.parameters[name]
        check = _is_flag if parameter.annotation is bool else _numbers
        check = _CHECKS.get((op, name)) or _CHECKS.get(name, check)
        is_left_out = value is None and (parameter.default is None or name == "biases")
        if is_left_out or (op in _MOVERS and check in (_numbers, _each) and _is_data(value)):
            continue
        try:
            check(f"{op}: {name}", value)
        except (TypeError, ValueError) as error:
            return error
    return None


def _is_data(value: Any) -> bool:
    leaves = tf.nest.flatten(value)
    return all(isinstance(x, str | bytes | complex | np.ndarray) or tf.is_tensor(x) for x in leaves)
