"""Traces a function with the `tf.function`s that it calls written out in its own graph.

Their Python code is run again for that, so tapes, custom gradients and the order of effects all
see plain ops. A function that was loaded from a file has no such code, and stays a call.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.saved_model.function_deserialization import RestoredFunction

from gradsmith._tf.patches import MODES, Patches, mode

# The attributes of functions that stand for each other, as those of some of TFP's draws do.
_INTERFACE, _DEVICE = "api_implements", "api_preferred_device"
_implementations: MutableMapping[tuple[str, str], Function] = weakref.WeakValueDictionary()


def is_inlining() -> bool:
    return "inlining" in MODES.get()


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    status = tf.__internal__.autograph.control_status_ctx()
    enabled = type(status)(type(status.status).ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled, user_requested=True)


def has_source(function: Any) -> bool:
    """Whether it is a `tf.function` of Python code, and not a loaded one."""
    return isinstance(function, Function) and not isinstance(function, RestoredFunction)


def source_of(function: Function) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Its Python function, and the options of `tf.function` that give it its manners."""
    return function.python_function, {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


def leaves_of(result: Any) -> list[Any]:
    return tf.nest.flatten(result, expand_composites=True)


def _inline(function: Function, args: Any, kwargs: Any) -> Any:
    """Arguments and results become tensors as they would in a call."""

    def as_argument(value: Any) -> Any:
        return tf.constant(value) if isinstance(value, np.ndarray | np.generic) else value

    def as_result(value: Any) -> Any:
        is_number = isinstance(value, int | float | str | np.ndarray | np.generic | tf.Variable)
        return tf.convert_to_tensor(value) if is_number else value

    def as_specified(spec: Any, value: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec):
            return value
        return tf.ensure_shape(tf.convert_to_tensor(value, spec.dtype), spec.shape)

    if signature := function.input_signature:
        bound = function.function_type.bind_with_defaults(args, kwargs, function._default_values)
        given = bound.args[: len(signature)]
        specified = tf.__internal__.nest.map_structure_up_to(
            signature, as_specified, signature, given
        )
        args, kwargs = (*specified, *bound.args[len(signature) :]), bound.kwargs
    args, kwargs = tf.nest.map_structure(as_argument, (args, kwargs))
    code = function.python_function
    result = (with_autograph(code) if function._autograph else code)(*args, **kwargs)
    return tf.nest.map_structure(as_result, result)


def _noting_implementations(init: Callable[..., None]) -> Callable[..., None]:
    def init_and_note(self: Function, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if {_INTERFACE, _DEVICE} <= (attributes := self._attributes).keys():
            _implementations[attributes[_INTERFACE], attributes[_DEVICE]] = self

    return init_and_note


def _selected(function: Function) -> Function | None:
    """What Grappler would call in its place, which may draw other numbers. None if in doubt."""
    if not (interface := function._attributes.get(_INTERFACE)):
        return function
    if tf.config.get_visible_devices("GPU"):
        return None
    return _implementations.get((interface, "CPU"))


def _inlining(call: Callable[..., Any]) -> Callable[..., Any]:
    def call_or_inline(self: Function, /, *args: Any, **kwargs: Any) -> Any:
        # Whoever asked for XLA may need it, as for an op that only XLA has.
        is_plain = has_source(self) and not self._jit_compile
        is_traced = is_inlining() and not tf.executing_eagerly()
        if is_plain and is_traced and (selected := _selected(self)):
            return _inline(selected, args, kwargs)
        return call(self, *args, **kwargs)

    return call_or_inline


_calls_inlined = Patches(
    (Function, "__init__", _noting_implementations), (Function, "__call__", _inlining)
)


@contextlib.contextmanager
def inlined() -> Iterator[None]:
    with mode("inlining"), _calls_inlined():
        yield
