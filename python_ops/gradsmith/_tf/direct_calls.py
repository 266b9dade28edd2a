"""A `tf.function` that hands a call straight to the runtime if it has seen one like it.

TensorFlow binds the arguments four times a call and builds a type for each, which takes longer
than a small step does. Here that is done once for each signature. TensorFlow still picks the trace.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import (
    function_context,
    function_type_utils,
    polymorphic_function,
)
from tensorflow.python.framework import ops
from tensorflow.python.profiler import trace
from tensorflow.python.saved_model import save_context

from gradsmith._tf import graphs, swaps
from gradsmith._tf.execution import Traces
from gradsmith._tf.internals import EagerTensor
from gradsmith._tf.patches import MODES, mode

# With an `input_signature`, one trace may meet any number of shapes.
_MAX_SIGNATURES = 1024
_LITERALS = frozenset([bool, int, float, str, type(None)])
# The type of such a tensor includes that of its contents.
_HANDLES = frozenset([tf.resource.as_datatype_enum, tf.variant.as_datatype_enum])


def _is_numeric_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _LITERALS


class _Arguments:
    """The tensors of a call, and a signature that is equal only if TensorFlow's types are."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Any] = []
        self.has_only_tensors = True
        self._aliases: Any = None
        self.signature = (*map(self._describe, args), self._describe(kwargs) if kwargs else None)

    def _describe(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is EagerTensor and (dtype := value._datatype_enum()) not in _HANDLES:
            self.tensors.append(value)
            return dtype, value._shape_tuple()
        if kind in _LITERALS:
            self.has_only_tensors = False
            return kind, value
        if kind is dict:
            return kind, *value, *map(self._describe, value.values())
        if kind is list or kind is tuple:
            return kind, *map(self._describe, value)
        if _is_numeric_array(value):
            return kind, self._describe(tf.constant(value))
        self.has_only_tensors = False
        self._aliases = self._aliases or trace_type.InternalTracingContext()
        described = trace_type.from_value(value, self._aliases)
        self.tensors += described.to_tensors(value)
        return described


def _with_distinct_tensors(value: Any) -> Any:
    """The same arguments, in which a tensor that stands twice can be told apart."""
    kind = type(value)
    if kind is dict:
        return {name: _with_distinct_tensors(item) for name, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(_with_distinct_tensors, value))
    return tf.identity(value) if kind is EagerTensor or _is_numeric_array(value) else value


def _eager_context() -> Hashable:
    """All besides its arguments by which an eager call picks a trace."""
    strategies = ops.get_default_graph()._distribution_strategy_stack
    is_special = strategies or MODES.get() or save_context.in_save_context()
    return function_context.make_function_context() if is_special else None


class _DirectCall(NamedTuple):
    concrete: Any
    # Where its arguments stand among the tensors of a call.
    places: list[int]


class DirectFunction(polymorphic_function.Function):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._function_cache = Traces()
        self._direct_calls: dict[Hashable, _DirectCall | None] = {}
        self._calls_to_report = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_direct_calls": {}}

    @contextlib.contextmanager
    def _tracing(self, is_for_eager_call: bool) -> Iterator[None]:
        """Any other trace may come to be saved, so it must be none with swaps."""
        is_apart = self._function_cache.have_swaps and not is_for_eager_call
        with (
            swaps.allowed(is_for_eager_call),
            mode("no swaps") if is_apart else contextlib.nullcontext(),
        ):
            yield

    def _report_call(self) -> None:
        """TensorFlow warns if most of the latest calls that it knows of have traced."""
        detector = polymorphic_function._frequent_tracing_detector_manager
        detector.called_without_tracing(self._key_for_call_stats)
        self._calls_to_report -= 1

    def _usual_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls_to_report = polymorphic_function.FREQUENT_TRACING_WARNING_MAX_CALL_HISTORY
        with self._tracing(context.executing_eagerly()):
            return super().__call__(*args, **kwargs)

    def _get_concrete_function_garbage_collected(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._tracing(is_for_eager_call=False):
            return super()._get_concrete_function_garbage_collected(*args, **kwargs)

    def trace_of_eager_call(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._tracing(is_for_eager_call=True):
            return super()._get_concrete_function_garbage_collected(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_watched = record.could_possibly_record() or trace.enabled()
        if is_watched or self._run_functions_eagerly or not context.executing_eagerly():
            return self._usual_call(args, kwargs)
        try:
            given = _Arguments(args, kwargs)
            key = given.signature, _eager_context()
            call = self._direct_calls.get(key)
        except TypeError:  # TensorFlow says what is wrong with the arguments.
            return self._usual_call(args, kwargs)
        if call:
            if self._calls_to_report > 0:
                self._report_call()
            concrete, places = call
            return concrete.runner([given.tensors[i] for i in places], concrete._captured_inputs)
        # A signature casts any other value to a tensor, and the key would keep that alive.
        if self.input_signature and not given.has_only_tensors:
            return self._usual_call(args, kwargs)

        traces = self.experimental_get_tracing_count()
        result = self._usual_call(args, kwargs)
        if key not in self._direct_calls and self.experimental_get_tracing_count() == traces:
            if len(self._direct_calls) >= _MAX_SIGNATURES:
                self._direct_calls.clear()
            self._direct_calls[key] = self._direct_call(*_with_distinct_tensors((args, kwargs)))
        return result

    def _direct_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _DirectCall | None:
        """None if TensorFlow has more to do than to pass tensors on, such as to cast one."""
        # What is captured by reference is part of the signature, and no argument shows it.
        if self._function_captures.capture_types:
            return None
        try:
            bound = function_type_utils.canonicalize_function_inputs(
                args, kwargs, self._function_type, self._default_values, self._is_pure
            )
        except TypeError:
            return None
        # Nor does any argument show a default that has changed, or that is one of the others.
        named = self._function_type.bind_partial(*args).arguments.keys() | kwargs.keys()
        if not all(name in named or _is_constant(x) for name, x in self._default_values.items()):
            return None
        concrete = self.trace_of_eager_call(*args, **kwargs)
        signature, given = concrete.function_type, _Arguments(args, kwargs).tensors
        taken = signature.unpack_inputs(signature.bind(*bound.args, **bound.kwargs))
        places = {id(x): i for i, x in enumerate(given)}
        if (
            len(places) < len(given)
            or any(id(x) not in places for x in taken)
            or any(type(x) is not EagerTensor for x in concrete._captured_inputs)
            or any(map(graphs.is_handle, signature.flat_outputs))
        ):
            return None
        return _DirectCall(concrete, [places[id(x)] for x in taken])
