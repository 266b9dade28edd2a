"""Views of layers, losses and models of any class, which run through `accelerate`'s compiler."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import keras
import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.function import Observer, accelerated, has_kernels
from gradsmith._public import KERAS_PACKAGE
from gradsmith._tf import graphs, inlining, layer_state, views
from gradsmith._tf.fallback import Net
from gradsmith._tf.internals import may_need_higher_orders, skip_autograph
from gradsmith._tf.model_steps import CompiledSteps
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
    observer: Observer = None
    # Whether calls run as the original's for now.
    is_paused: bool = False
    # For eager calls, by the object's settings.
    _functions: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def function(self, code: Callable[..., Any] | None = None, **options: Any) -> Any:
        """As `tf.function`."""
        if code is None:
            return functools.partial(self.function, **options)
        return accelerated(code, self.net, self.observer, **options)

    def call(self, owner: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        original = functools.partial(method, *args, **kwargs)
        if (
            self.is_paused
            or is_portable()
            or inlining.is_inlining()
            or layer_state.is_only_inspected()
        ):
            return original()
        # Each order of a kernel would compute the matrix products of all lower orders again.
        if may_need_higher_orders((args, kwargs)) and _has_matrices(owner):
            chain = args and fusible_chain(owner, args[0])
            return run_fused(chain, args[0]) if chain else original()
        function: Any
        if not tf.executing_eagerly():
            # A new trace of the caller is a new trace of this, whatever has changed in between.
            function, args, kwargs, key = self._traced(owner, original), (), {}, None
        elif (key := _eager_key(owner, args, kwargs)) is None:
            return original()
        elif not (function := self._functions.get(key)):
            if len(self._functions) == _MAX_KEPT_FUNCTIONS:
                self._functions.clear()
            function = self._functions[key] = self._traced(owner, method)
        try:
            return function(args, kwargs)
        except _RunsAsItIs as reason:
            errors = reason.args
        result = original()  # Which raises if the mistake is the caller's.
        if key is not None:
            self._functions[key] = lambda args, kwargs: method(*args, **kwargs)
        for error in errors:
            self.net.catch(error)
        return result

    def _traced(self, owner: Any, method: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        """Masks, logits and added losses are passed through it as tensors of their own."""
        converted = inlining.with_autograph(method)

        def with_notes(args: Any, kwargs: Any, notes: Any) -> Any:
            layer_state.restore_notes((args, kwargs), notes)
            try:
                result = converted(*args, **kwargs)
            except Exception as error:
                raise _RunsAsItIs(error) from None
            losses = layer_state.take_losses(owner)
            if not _may_be_a_function(owner, result):
                raise _RunsAsItIs
            return result, layer_state.notes_on(result), losses

        is_eager, function = tf.executing_eagerly(), self.function(with_notes, autograph=False)

        def call(args: Any, kwargs: Any) -> Any:
            before = None if is_eager else layer_state.Snapshot(owner)
            try:
                # With nothing to gain, a function would only hide the ops from its caller.
                if not is_eager and not has_kernels(function, args, kwargs, []):
                    raise _RunsAsItIs
                result, notes, losses = function(args, kwargs, layer_state.notes_on((args, kwargs)))
            except _RunsAsItIs:
                if before:
                    before.restore()
                raise
            layer_state.restore_notes(result, notes)
            layer_state.add_losses(owner, losses)
            return result

        return call


def _may_be_a_function(owner: Any, result: Any) -> bool:
    """Whether the call that has just been traced does the same in a graph of its own."""
    return (
        all(x is None or tf.is_tensor(x) for x in tf.nest.flatten(result))
        # A kept tensor must lie on the way to the result, for a gradient to reach it.
        and not layer_state.keeps_tensors(owner)
        # Each graph numbers its seeds from 0, so two calls would draw the same.
        and not graphs.draws_by_seeds(tf.compat.v1.get_default_graph())
    )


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


class _CompiledModel(_Compiled, CompiledSteps):
    __slots__ = ()

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if _rebuilding.wrote(self, str(filepath)):
            return _rebuilding.rebuilt(self).load_weights(filepath, *args, **kwargs)
        return super().load_weights(filepath, *args, **kwargs)  # type: ignore[misc]


def is_keras_object(x: Any) -> bool:
    return isinstance(x, views.keras_classes("layers.Layer", "losses.Loss"))


def view_of(original: Any, net: Net, observer: Observer = None) -> Any:
    is_model = isinstance(original, views.keras_classes("models.Model"))
    return (_CompiledModel if is_model else _Compiled).of(original, Compiler(net, observer))


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Accelerated:
    """Reads the `.keras` files of releases before 0.12, which name it around the original."""

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError("a view is saved as its original")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        original = keras.saving.deserialize_keras_object(config["original"])
        return view_of(original, Net(original.name))
