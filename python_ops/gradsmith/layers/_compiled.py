"""Views of layers, losses and models of any class, which run through `accelerate`'s compiler."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import keras
import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.function import accelerated, has_kernels
from gradsmith._public import KERAS_PACKAGE
from gradsmith._tf import inlining, layer_state, views
from gradsmith._tf.fallback import Net
from gradsmith._tf.internals import may_need_higher_orders, skip_autograph
from gradsmith._tf.portable import is_portable
from gradsmith.layers import _rebuilding
from gradsmith.layers._fused import fusible_chain, run_fused

_MAX_KEPT_FUNCTIONS = 16


class _RunsAsItIs(Exception):
    """Ends a trace that cannot stand for the call. It holds the error that was met, if any."""


@dataclasses.dataclass(eq=False)
class Compiler:
    """Makes the accelerated functions of one view."""

    net: Net
    verbose: bool = False
    # For eager calls, by the object's settings. None stands for one that runs as it is.
    _functions: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def function(self, code: Callable[..., Any] | None = None, **options: Any) -> Any:
        """As `tf.function`."""
        if code is None:
            return functools.partial(self.function, **options)
        return accelerated(code, self.net, self.verbose, **options)

    def call(self, owner: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        original = functools.partial(method, *args, **kwargs)
        if is_portable() or inlining.is_inlining() or layer_state.is_only_inspected():
            return original()
        # Each order of a kernel would compute the matrix products of all lower orders again.
        if may_need_higher_orders((args, kwargs)) and _has_matrices(owner):
            chain = args and fusible_chain(owner, args[0])
            return run_fused(chain, args[0]) if chain else original()
        # A new trace of the caller is a new trace of this, whatever has changed in between.
        key = _eager_key(owner, args, kwargs) if tf.executing_eagerly() else None
        if key is not None and key not in self._functions:
            if len(self._functions) == _MAX_KEPT_FUNCTIONS:
                self._functions.clear()
            self._functions[key] = self._traced(owner, method)
        try:
            if not tf.executing_eagerly():
                return self._traced(owner, original)((), {})
            if function := self._functions.get(key):
                return function(args, kwargs)
        except _RunsAsItIs as reason:
            result = original()  # Which raises if the mistake is the caller's.
            if key is not None:
                self._functions[key] = None
            for error in reason.args:
                self.net.catch(error)
            return result
        return original()

    def _traced(self, owner: Any, method: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        """Masks, logits and added losses are passed through it as tensors of their own."""
        converted = inlining.with_autograph(method)

        def with_notes(args: Any, kwargs: Any, notes: Any) -> Any:
            layer_state.restore_notes((args, kwargs), notes)
            before = layer_state.Before(owner)
            try:
                result = converted(*args, **kwargs)
            except Exception as error:
                before.undo_kept_tensors()
                raise _RunsAsItIs(error) from None
            losses, leaves = layer_state.take_losses(owner), tf.nest.flatten(result)
            # A kept tensor must lie on the way to the result, and a function gives only tensors.
            if before.undo_kept_tensors() or not all(x is None or tf.is_tensor(x) for x in leaves):
                raise _RunsAsItIs
            return result, layer_state.notes_on(result), losses

        is_eager, function = tf.executing_eagerly(), self.function(with_notes, autograph=False)

        def call(args: Any, kwargs: Any) -> Any:
            # With nothing to gain, a call of a function would only hide the ops from its caller.
            if not is_eager and not has_kernels(function, args, kwargs, []):
                raise _RunsAsItIs
            result, notes, losses = function(args, kwargs, layer_state.notes_on((args, kwargs)))
            layer_state.restore_notes(result, notes)
            layer_state.add_losses(owner, losses)
            return result

        return call


def _has_matrices(owner: Any) -> bool:
    return any(len(weight.shape) == 2 for weight in getattr(owner, "weights", ()))


def _eager_key(owner: Any, args: Any, kwargs: Any) -> Hashable:
    """None if a trace might not hold for a later call, or if that would take long to tell."""

    def is_plain(x: Any) -> bool:
        return tf.is_tensor(x) or hasattr(x, "__array__") or isinstance(x, int | float | str | None)

    if isinstance(owner, views.ModelView) or not all(
        map(is_plain, tf.nest.flatten([args, kwargs]))
    ):
        return None
    return layer_state.settings(owner)


class _Compiled(views.View):
    __slots__ = ()

    @classmethod
    def members(cls, base: type) -> dict[str, Any]:
        name = "call" if issubclass(base, views.keras_classes("layers.Layer")) else "__call__"
        method = getattr(base, name)

        @skip_autograph
        @functools.wraps(method)
        def compiled(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._compiler.call(self, functools.partial(method, self), args, kwargs)

        return {**super().members(base), name: compiled}


def _with_compiled_steps(name: str) -> Callable[..., Any]:
    def make_function(self: Any, *args: Any, **kwargs: Any) -> Any:
        make = functools.partial(getattr(self._of, name), self, *args, **kwargs)
        # Replicas are traced on threads of their own, where each compiles the model's `call`.
        if (
            tf.distribute.has_strategy()
            or self.distribute_strategy is not tf.distribute.get_strategy()
        ):
            return make()
        with views.in_place_of_tf_function(self._compiler.function):
            return make()

    return make_function


class _CompiledModel(_Compiled, views.ModelView):
    __slots__ = ()

    make_train_function = _with_compiled_steps("make_train_function")
    make_test_function = _with_compiled_steps("make_test_function")
    make_predict_function = _with_compiled_steps("make_predict_function")

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if _rebuilding.wrote(self, str(filepath)):
            return _rebuilding.rebuilt(self).load_weights(filepath, *args, **kwargs)
        return super().load_weights(filepath, *args, **kwargs)  # type: ignore[misc]


def is_keras_object(x: Any) -> bool:
    return isinstance(x, views.keras_classes("layers.Layer", "losses.Loss"))


def view_of(original: Any, net: Net, verbose: bool = False) -> Any:
    is_model = isinstance(original, views.keras_classes("models.Model"))
    return (_CompiledModel if is_model else _Compiled).of(original, Compiler(net, verbose))


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Accelerated:
    """Reads the `.keras` files of releases before 0.12, which name it around the original."""

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError("a view is saved as its original")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        original = keras.saving.deserialize_keras_object(config["original"])
        return view_of(original, Net(original.name))
