"""Layers, models and losses of any class, whose computation goes through `accelerate`'s compiler.

The twin of an object is of a subclass of the same name, so it has the original's methods, and its
files of weights have the same layout.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.function import accelerated, has_kernels, label_of
from gradsmith._public import KERAS_PACKAGE
from gradsmith._tf import inlining, twins
from gradsmith._tf.fallback import Net
from gradsmith._tf.internals import may_need_higher_orders, skip_autograph
from gradsmith._tf.portable import is_portable

_MAX_KEPT_FUNCTIONS = 16


@dataclasses.dataclass(eq=False)
class Compiler:
    """Runs a method of one object as an accelerated function."""

    verbose: bool = False
    strict: bool = False
    # For eager calls, by the object's settings. None stands for one that cannot be traced.
    _functions: dict[Any, Any] = dataclasses.field(default_factory=dict)
    _net: Net | None = None

    def __reduce__(self) -> Any:
        return Compiler, (self.verbose, self.strict)

    def call(self, owner: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if is_portable() or inlining.is_inlining() or twins.is_only_inspected():
            return method(*args, **kwargs)
        # Each order of a kernel would compute the matrix products of all lower orders again.
        if may_need_higher_orders((args, kwargs)) and _has_matrices(owner):
            return method(*args, **kwargs)
        if not tf.executing_eagerly():
            # A new trace of the caller is a new trace of this, whatever has changed in between.
            return self._function(owner, functools.partial(method, *args, **kwargs))((), {})
        if getattr(owner, "run_eagerly", False) or not all(
            map(_can_be_traced, tf.nest.flatten([args, kwargs]))
        ):
            return method(*args, **kwargs)

        if (key := twins.settings(owner)) not in self._functions:
            if len(self._functions) == _MAX_KEPT_FUNCTIONS:
                self._functions.clear()
            self._functions[key] = self._function(owner, method)
        if function := self._functions[key]:
            try:
                return function(args, kwargs)
            except _Untraceable as failure:
                if self.strict:
                    raise failure.args[0] from None
                result = method(*args, **kwargs)  # Which raises if the mistake is the caller's.
                self._functions[key] = None
                warnings.warn(
                    f"{label_of(owner)} cannot be traced, and runs as it is: {failure}",
                    stacklevel=2,
                )
                return result
        return method(*args, **kwargs)

    def _function(self, owner: Any, method: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        """Masks, logits and added losses are passed through it as tensors of their own."""
        converted = inlining.with_autograph(method)

        def with_notes(args: Any, kwargs: Any, notes: Any) -> Any:
            twins.restore_notes((args, kwargs), notes)
            try:
                result = converted(*args, **kwargs)
            except Exception as error:
                twins.take_kept_tensors(owner)
                raise _Untraceable(error) if is_eager else error from None
            return result, twins.notes_on(result), twins.take_kept_tensors(owner)

        is_eager, options = tf.executing_eagerly(), {"autograph": False, "reduce_retracing": True}
        self._net = self._net or Net(label_of(owner), self.strict)
        function = accelerated(with_notes, self._net, self.verbose, **options)

        def call(args: Any, kwargs: Any) -> Any:
            # With nothing to gain, a call of a function would only hide the ops from its caller.
            if not is_eager and not has_kernels(function, args, kwargs, []):
                return method()
            result, notes, kept = function(args, kwargs, twins.notes_on((args, kwargs)))
            twins.restore_notes(result, notes)
            twins.put_back(owner, kept)
            return result

        return call


class _Untraceable(Exception):
    """Holds the error of code that may well run eagerly."""


def _has_matrices(owner: Any) -> bool:
    return any(len(weight.shape) == 2 for weight in getattr(owner, "weights", ()))


def _can_be_traced(value: Any) -> bool:
    """Another object would be traced by its identity, and its changes would go unseen."""
    return (
        tf.is_tensor(value)
        or hasattr(value, "__array__")
        or isinstance(value, bool | int | float | str | None)
    )


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Accelerated:
    """A twin is saved under this name, as its original. It loads as a new twin."""

    def get_config(self) -> dict[str, Any]:
        described = keras.saving.serialize_keras_object(twins.view(self, _class_of_original(self)))
        # Those are the twin's to restore, and Keras saves them beside this.
        own = ("build_config", "compile_config")
        return {"original": {key: value for key, value in described.items() if key not in own}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return twin_of(keras.saving.deserialize_keras_object(config["original"]))


def _class_of_original(x: Any) -> type:
    return type(x).__bases__[1] if isinstance(x, Accelerated) else type(x)


def twin_of(original: Any, verbose: bool = False, strict: bool = False) -> Any:
    """A layer or loss shares all its state with the original, and a model its weights."""
    base = _class_of_original(original)
    name = "call" if isinstance(original, keras.Layer) else "__call__"
    compiler, method = Compiler(verbose, strict), getattr(base, name)

    @skip_autograph
    @functools.wraps(method)
    def compiled(self: Any, *args: Any, **kwargs: Any) -> Any:
        return compiler.call(self, functools.partial(method, self), args, kwargs)

    members = {name: compiled, "__module__": __name__}
    kind = type(base)(base.__name__, (Accelerated, base), members)
    twins.save_as(kind, Accelerated)
    return (twins.copy_of_model if isinstance(original, keras.Model) else twins.view)(
        original, kind
    )
