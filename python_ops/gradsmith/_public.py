"""What every public op has in common: it takes `KerasTensor`s, and Keras can save it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras

Function = TypeVar("Function", bound=Callable[..., Any])

# The names in `.keras` files begin with this.
KERAS_PACKAGE = "Gradsmith"

PUBLIC_OPS: dict[str, Callable[..., Any]] = {}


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


def public(function: Function) -> Function:
    @functools.wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        if _is_symbolic(args) or (kwargs and _is_symbolic(kwargs.values())):
            return Op(function.__name__, kwargs.pop("name", None))(*args, **kwargs)
        return function(*args, **kwargs)

    op.__module__ = "gradsmith"
    # There is no control flow on tensors below, so AutoGraph need not spend time rewriting it.
    op.autograph_info__ = None  # type: ignore[attr-defined]
    keras.saving.register_keras_serializable(KERAS_PACKAGE)(op)
    PUBLIC_OPS[function.__name__] = op
    return cast(Function, op)


def publish(function: Function, op: str, doc: str) -> Function:
    """`public`, for a function that a factory made."""
    function.__name__ = function.__qualname__ = op
    function.__doc__ = doc
    return public(function)
