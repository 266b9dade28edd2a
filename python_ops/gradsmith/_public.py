"""What every public op has in common: it takes `KerasTensor`s and the values inside a kernel, and
Keras can save it."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

from gradsmith._convert import NotFloating
from gradsmith._integers import ON_INTEGERS
from gradsmith._mistakes import find_mistake
from gradsmith._tf.internals import EagerTensor, skip_autograph
from gradsmith._tf.patches import MODES

Function = TypeVar("Function", bound=Callable[..., Any])

# The names in `.keras` files begin with this.
KERAS_PACKAGE = "Gradsmith"

PUBLIC_OPS: dict[str, Callable[..., Any]] = {}

ACTIVE_TRACER: contextvars.ContextVar[Any] = contextvars.ContextVar("tracer", default=None)
# While a kernel is traced on TensorFlow's tensors: what makes a kernel of one op.
AS_KERNEL: contextvars.ContextVar[Any] = contextvars.ContextVar("as_kernel", default=None)

# What NumPy and TensorFlow raise for arguments that they cannot use.
_FAILURES = (TypeError, ValueError, ArithmeticError, AssertionError, tf.errors.OpError)


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Op(keras.Operation):
    """One call of a public op in a Functional model."""

    def __init__(self, op: str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.op = op

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return PUBLIC_OPS[self.op](*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {"op": self.op, "name": self.name}


class Symbol:
    """A value inside a kernel. An op that meets one is handed to its tracer."""

    tracer: Any


_SYMBOLS, _LISTS = (Symbol, keras.KerasTensor), (list, tuple)


def find_symbol(values: Iterable[Any]) -> Any:
    """The first Symbol or KerasTensor among these values and in their lists, or None."""
    for value in values:
        if isinstance(value, _SYMBOLS):
            return value
        if isinstance(value, _LISTS) and (found := find_symbol(value)) is not None:
            return found
    return None


def _wrapped(function: Function, kernel: Callable[..., tf.Tensor] | None) -> Function:
    """`kernel` is the record's, where that takes the same one or two tensors as `function`."""
    signature = inspect.signature(function)
    kernel = kernel and kernel.__wrapped__  # type: ignore[attr-defined]
    arity = function.__code__.co_argcount if kernel else None

    @functools.wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        # Even reading a tensor's type is a large part of a small eager call, so the raw op is
        # left to check it. If it refuses, the long way finds the words.
        plain = len(args) == arity and not kwargs and not MODES.get()
        if plain and type(args[0]) is type(args[-1]) is EagerTensor:
            try:
                return kernel(*args)  # type: ignore[misc]
            except (TypeError, ValueError, tf.errors.OpError):
                pass
        try:
            return the_long_way(args, dict(kwargs))
        except _FAILURES:
            mistake = find_mistake(function.__name__, signature, args, kwargs)
            if mistake is None:
                raise
        raise mistake

    def the_long_way(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        symbol = find_symbol([*args, *kwargs.values()] if kwargs else args)
        if symbol is None:
            if (as_kernel := AS_KERNEL.get()) and not ACTIVE_TRACER.get():
                result = as_kernel(function.__name__, op, args, kwargs)
                if result is not NotImplemented:
                    return result
            try:
                return function(*args, **kwargs)
            except NotFloating:
                if function.__name__ not in ON_INTEGERS:
                    raise
                return ON_INTEGERS[function.__name__](*args, **kwargs)
        name = kwargs.pop("name", None)
        if isinstance(symbol, keras.KerasTensor):
            return Op(function.__name__, name)(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return symbol.tracer.call(function.__name__, *list(bound.arguments.values())[:-1])

    # As an argument of a `tf.function`, it would be replaced by what it wraps.
    del op.__wrapped__
    vars(op).update(__signature__=signature, _defined_in=function.__module__)
    op.__module__ = "gradsmith"
    # There is no control flow on tensors below, so AutoGraph need not spend time rewriting it.
    skip_autograph(op)
    keras.saving.register_keras_serializable(KERAS_PACKAGE)(op)
    PUBLIC_OPS[function.__name__] = op
    return cast(Function, op)


def public(function: Function) -> Function:
    return _wrapped(function, None)


def public_with(kernel: Callable[..., tf.Tensor]) -> Callable[[Function], Function]:
    return lambda function: _wrapped(function, kernel)


def publish(
    function: Function, op: str, doc: str, kernel: Callable[..., tf.Tensor] | None = None
) -> Function:
    """`public`, for a function that a factory made."""
    function.__name__ = function.__qualname__ = op
    function.__doc__ = doc
    return _wrapped(function, kernel)
