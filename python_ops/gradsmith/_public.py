"""What every public op has in common: it takes `KerasTensor`s, and Keras can save it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

Function = TypeVar("Function", bound=Callable[..., Any])

# The names in `.keras` files begin with this.
KERAS_PACKAGE = "Gradsmith"

PUBLIC_OPS: dict[str, Callable[..., Any]] = {}

_EagerTensor = tf.__internal__.EagerTensor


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


def _is_symbolic(values: Any) -> bool:
    for value in values:
        if isinstance(value, keras.KerasTensor):
            return True
        if isinstance(value, list | tuple) and any(isinstance(v, keras.KerasTensor) for v in value):
            return True
    return False


def public(function: Function, kernel: Callable[..., tf.Tensor] | None = None) -> Function:
    """`kernel` is the raw op, where that takes the same one or two tensors as `function`."""
    arity = function.__code__.co_argcount if kernel else None

    @functools.wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        # Even reading a tensor's type is a large part of a small eager call, so the raw op is
        # left to check it. If it refuses, the long way finds the words.
        if len(args) == arity and type(args[0]) is type(args[-1]) is _EagerTensor and not kwargs:
            try:
                return kernel(*args)  # type: ignore[misc]
            except (TypeError, ValueError, tf.errors.OpError):
                pass
        if _is_symbolic(args) or (kwargs and _is_symbolic(kwargs.values())):
            return Op(function.__name__, kwargs.pop("name", None))(*args, **kwargs)
        return function(*args, **kwargs)

    op.__module__ = "gradsmith"
    # There is no control flow on tensors below, so AutoGraph need not spend time rewriting it.
    op.autograph_info__ = None  # type: ignore[attr-defined]
    keras.saving.register_keras_serializable(KERAS_PACKAGE)(op)
    PUBLIC_OPS[function.__name__] = op
    return cast(Function, op)


def public_with(kernel: Callable[..., tf.Tensor]) -> Callable[[Function], Function]:
    return lambda function: public(function, kernel)


def publish(
    function: Function, op: str, doc: str, kernel: Callable[..., tf.Tensor] | None = None
) -> Function:
    """`public`, for a function that a factory made."""
    function.__name__ = function.__qualname__ = op
    function.__doc__ = doc
    return public(function, kernel)
