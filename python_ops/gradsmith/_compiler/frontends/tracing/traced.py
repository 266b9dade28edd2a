"""What stands for a tensor, and for the length of its axis, inside a kernel."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler.graph.axes import Axis, is_short, lengths_of
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives import sources
from gradsmith._compiler.schedule.space import MAX_LISTED
from gradsmith._public import Symbol
from gradsmith._tf.patches import Patches

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "floordiv", "mod")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OPERATORS = (*_ARITHMETIC, *_COMPARISONS, "matmul", "and", "or", "xor")

# What to use in place of the methods that NumPy's and PyTorch's tensors have.
_METHODS = {
    **{name: f"reduce_{name}" for name in ("sum", "mean", "max", "min")},
    **{name: name for name in ("reshape", "transpose", "argmax", "argmin", "dot", "exp", "sqrt")},
    **{"T": "transpose", "astype": "cast", "clip": "clip_by_value", "clamp": "clip_by_value"},
}

_Operator = Callable[[Any, Any], Any]


def _operator(op: str) -> _Operator:
    return lambda self, other: self.tracer.call(op, self, other)


def _both_ways(op: str) -> tuple[_Operator, _Operator]:
    return _operator(op), lambda self, other: self.tracer.call(op, other, self)


class TracedShape(tuple):
    """Enough of `tf.TensorShape`."""

    @property
    def rank(self) -> int:
        return len(self)

    def as_list(self) -> list[Any]:
        return list(self)


class Traced(Symbol):
    """A tensor inside a kernel. A `weak` one came as a list or array, and may take another type."""

    __array_priority__ = 1000
    __hash__ = object.__hash__

    def __init__(self, tracer: Any, node: Node, weak: bool = False) -> None:
        self.tracer, self.node, self.weak = tracer, node, weak

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self.node.dtype)

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def shape(self) -> TracedShape:
        return TracedShape(
            axis.known if axis.known and is_short(axis) else Length.of(self, position)
            for position, axis in enumerate(self.node.shape)
        )

    def __repr__(self) -> str:
        return f"<traced {self.node.dtype} tensor of shape {lengths_of(self.node.shape)}>"

    def __getattr__(self, name: str) -> NoReturn:
        cure = f"gs.{_METHODS[name]}" if name in _METHODS else "gs ops"
        raise AttributeError(f"a tensor inside a kernel has no `.{name}`; use {cure}", name=name)

    def __getitem__(self, key: Any) -> "Traced":
        return self.tracer.call("indexing", self, key)

    def __len__(self) -> int:
        # Inside a list, TensorFlow takes this for one more list, and tries to read its numbers.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("tensorflow."):
            self.__tf_tensor__()
        if not self.ndim:
            raise TypeError("a scalar has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator["Traced"]:
        if len(self) > MAX_LISTED:
            raise ValueError(
                f"cannot unpack or loop over an axis of length {len(self)}; "
                f"the limit is {MAX_LISTED}"
            )
        return (self[i] for i in range(len(self)))

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("//")
    __mod__, __rmod__ = _both_ways("%")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("&")
    __or__, __ror__ = _both_ways("|")
    __xor__, __rxor__ = _both_ways("^")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    def __divmod__(self, other: Any) -> tuple["Traced", "Traced"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Traced", "Traced"]:
        return other // self, other % self

    def __neg__(self) -> "Traced":
        return self.tracer.call("negative", self)

    def __pos__(self) -> "Traced":
        return self

    def __abs__(self) -> "Traced":
        return self.tracer.call("abs", self)

    def __invert__(self) -> "Traced":
        return self.tracer.call("~", self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "`if`, `while`, `and`, `or`, `not`, `min` and `max` cannot depend on a tensor's value "
            "inside a kernel; use gs.where, &, |, ~, gs.minimum and gs.maximum"
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("assignment to an element is not supported; use gs.stack or gs.where")

    def _refuse_value(self, *args: Any) -> NoReturn:
        raise TypeError(
            "a tensor has no value yet inside a kernel, so `float`, `int`, `range`, `.numpy()` and "
            "the math module cannot take it; use gs ops"
        )

    __float__ = __int__ = __index__ = __round__ = __trunc__ = numpy = _refuse_value

    def _refuse_shift(self, other: Any) -> NoReturn:
        raise TypeError("<< and >> are not supported inside a kernel; use * and //")

    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse_shift

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("NumPy's functions are not supported inside a kernel; use gs or tf ops")

    def __tf_tensor__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a value from inside a kernel has escaped to TensorFlow")


class Length(Symbol):
    """A number that comes from `.shape`.

    In arithmetic it stays a run-time value, so that a new batch size compiles nothing. Where Python
    needs the number itself, it is taken from the call at hand.
    """

    __array_priority__ = 1000

    def __init__(
        self,
        tracer: Any,
        known: float | None,
        as_type: Callable[[str], Traced],
        is_integer: bool,
    ) -> None:
        self.tracer, self.as_type, self.is_integer = tracer, as_type, is_integer
        self.known = known
        # A tensor and the position of its axis, if this is just the length of that.
        self.source: tuple[Traced, int] | None = None

    @staticmethod
    def of(x: Traced, axis: int) -> "Length":
        def as_type(dtype: str) -> Traced:
            return x.tracer.cast(x.tracer.add(sources.Length(axis), x), dtype)

        length = Length(x.tracer, x.node.shape[axis].known, as_type, is_integer=True)
        length.source = x, axis
        return length

    @property
    def axis(self) -> Axis | None:
        return self.source[0].node.shape[self.source[1]] if self.source else None

    def value(self) -> Any:
        """For Python. That of a slice such as `x[:2]` is what a long enough axis gives."""
        if (value := self.axis.length if self.axis else self.known) is None:
            raise ValueError("this length must be known when the kernel is traced")
        return value

    def __repr__(self) -> str:
        return str(self.known)

    def __index__(self) -> int:
        return operator.index(self.value())

    def __int__(self) -> int:
        return int(self.value())

    def __float__(self) -> float:
        return float(self.value())

    def __bool__(self) -> bool:
        return bool(self.value())

    def __hash__(self) -> int:
        return hash(self.known)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.array(self.value(), *args, **kwargs)

    def __neg__(self) -> Any:
        return _on_lengths(operator.mul, -1, self)


def _on_lengths(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    length = a if isinstance(a, Length) else b
    tracer, other = length.tracer, b if length is a else a
    if tf.is_tensor(other) or isinstance(other, np.ndarray):
        return function(*tracer.lift_all([a, b]))
    if not isinstance(other, Length | int | float | np.number):
        return NotImplemented
    if function.__name__ in _COMPARISONS:
        axes = [length.axis, other.axis if isinstance(other, Length) else None]
        if axes[0] and axes[1] and axes[0].is_surely(axes[1]):
            return function(0, 0)
        return function(*(x.value() if isinstance(x, Length) else x for x in (a, b)))

    known = [x.known if isinstance(x, Length) else x for x in (a, b)]
    integers = [
        x.is_integer if isinstance(x, Length) else isinstance(x, int | np.integer) for x in (a, b)
    ]
    is_integer = all(integers) and function not in (operator.truediv, operator.pow)
    result = None if None in known else function(*known)

    def as_type(dtype: str) -> Traced:
        if not is_integer and not dtype.startswith(("float", "bfloat")):
            return tracer.constant(Length(tracer, result, as_type, is_integer).value(), dtype)
        inner = "int64" if is_integer else dtype
        return tracer.cast(function(tracer.lift(a, inner), tracer.lift(b, inner)), dtype)

    return Length(tracer, result, as_type, is_integer)


def _length_operator(name: str, reflected: bool = False) -> Callable[[Length, Any], Any]:
    function = getattr(operator, name)
    if reflected:
        return lambda self, other: _on_lengths(function, other, self)
    return lambda self, other: _on_lengths(function, self, other)


for _name in _COMPARISONS:
    setattr(Length, f"__{_name}__", _length_operator(_name))
for _name in _ARITHMETIC:
    setattr(Length, f"__{_name}__", _length_operator(_name))
    setattr(Length, f"__r{_name}__", _length_operator(_name, reflected=True))


def _deferring(method: _Operator) -> _Operator:
    return lambda self, other: NotImplemented if isinstance(other, Symbol) else method(self, other)


# While any kernel is traced, `tensor * traced` and the like are left to the traced value. Those
# operators would raise an error, where Python expects `NotImplemented`.
tensors_defer = Patches(
    *(
        (owner, f"__{name}__", _deferring)
        for owner in (tf.Tensor, tf.Variable, keras.Variable)
        for name in _OPERATORS
    )
)
