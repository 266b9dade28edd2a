"""`gradsmith.detect_anomaly` and `gradsmith.on_gradient`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks, ops
from tensorflow.python.util import tf_stack

from gradsmith._convert import TensorLike, floats
from gradsmith._frames import users_line
from gradsmith._tf.kernel_op import OP_TYPES
from gradsmith._tf.patches import MODES, Patches, mode, setting

_MODE = "detect_anomaly"
# These hold other ops, which are checked one by one, and they may pass on an infinite constant.
_CALLS = ("__", "PartitionedCall", "StatefulPartitionedCall")
_CONTAINERS = (*_CALLS, "If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile")
# All their outputs but the first are scratch memory.
_WITH_SCRATCH = ("FusedBatchNormV", "CudnnRNN")

# A gradient is checked as a whole: its steps may make an infinity that a zero then silences.
_inside_gradient = contextvars.ContextVar("inside_gradient", default=False)


def _reals(values: Iterable[Any] | None) -> list[tf.Tensor]:
    dense = (x.values if isinstance(x, tf.IndexedSlices) else x for x in values or ())
    return [x for x in dense if isinstance(x, tf.Tensor) and x.dtype.is_floating]


def _check(
    culprit: str, line: str, given: list[tf.Tensor], made: list[tf.Tensor], infinity: bool = True
) -> list[tf.Operation]:
    """Raises, or in a graph gives the ops that will, if `made` is less finite than `given`."""

    def anywhere(test: Callable[[tf.Tensor], tf.Tensor], tensors: list[tf.Tensor]) -> tf.Tensor:
        return tf.reduce_any([tf.reduce_any(test(x)) for x in tensors])

    def not_finite(x: tf.Tensor) -> tf.Tensor:
        return tf.logical_not(tf.math.is_finite(x))

    if not given or not made:
        return []
    kinds = [("a NaN", tf.math.is_nan), ("an infinity", not_finite)][: 1 + infinity]
    asserts: list[tf.Operation] = []
    with record.stop_recording():
        for kind, test in kinds:
            message = f"detect_anomaly: {culprit} made {kind}{line}"
            if tf.executing_eagerly():
                if anywhere(test, made) and not anywhere(test, given):
                    raise tf.errors.InvalidArgumentError(None, None, message)
                continue
            sound = tf.logical_or(tf.logical_not(anywhere(test, made)), anywhere(test, given))
            with tf.control_dependencies(asserts):
                asserts.append(tf.raw_ops.Assert(condition=sound, data=[message]))
    return asserts


def _after(asserts: list[tf.Operation], values: Sequence[Any]) -> list[Any]:
    """A graph runs a check only if something waits for it."""
    with tf.control_dependencies(asserts or None):
        return [tf.identity(x) if asserts and _reals([x]) else x for x in values]


def _name_of(op_type: str, attribute: Callable[[str], Any]) -> str:
    if op_type not in OP_TYPES:
        return op_type
    label = attribute("label")
    return tf.compat.as_text(getattr(label, "s", label))  # A graph gives a protocol buffer.


def _lines_of(tensor: tf.Tensor) -> dict[str, str]:
    """By the type of each op that made or read it. A gradient function is given nothing else."""
    return vars(tensor).setdefault("_gradsmith_lines", {})


def _current_line() -> str:
    return users_line(tf_stack.extract_stack())  # Which sees through AutoGraph's rewriting.


def _after_op(
    op_type: Any, inputs: Any, attrs: tuple[Any, ...], outputs: Any, *_: Any, **__: Any
) -> list[Any] | None:
    op_type = tf.compat.as_text(op_type)
    made = _reals(outputs[:1] if op_type.startswith(_WITH_SCRATCH) else outputs)
    if not made or _inside_gradient.get():
        return None
    given, line = _reals(tf.nest.flatten(inputs)), _current_line()
    if op_type.startswith(_CONTAINERS):
        # XLA drops the checks inside a function, so at least its results are looked at.
        if tf.executing_eagerly():
            _check(f"the function {op_type}", line, given, made, infinity=False)
        return None
    name = _name_of(op_type, dict(zip(attrs[::2], attrs[1::2], strict=True)).get)
    checked = _after(_check(name, line, given, made), outputs)
    for tensor in _reals([*given, *outputs, *checked]):
        _lines_of(tensor)[op_type] = line
    return None if tf.executing_eagerly() else checked


def _checked_gradient(function: Callable[..., Any], op: Any, *upstreams: Any) -> Any:
    known = _reals([*(op.outputs or ()), *(op.inputs or ())])
    lines = (_lines_of(tensor).get(op.type) for tensor in known)
    line = next(filter(None, lines), None) or _current_line()
    with setting(_inside_gradient, True):
        result = function(op, *upstreams)
        gradients = list(result) if isinstance(result, list | tuple) else [result]
        culprit = f"the gradient of {_name_of(op.type, op.get_attr)}"
        return _after(
            _check(culprit, line, known + _reals(upstreams), _reals(gradients)), gradients
        )


def _checking_gradients(lookup: Callable[..., Any]) -> Callable[..., Any]:
    def checking(registry: Any, op_type: Any) -> Any:
        function = lookup(registry, op_type)
        active = registry is ops.gradient_registry and _MODE in MODES.get()
        if not (active and function) or _inside_gradient.get() or op_type.startswith(_CONTAINERS):
            return function
        return lambda op, *upstreams: _checked_gradient(function, op, *upstreams)

    return checking


_checked_gradients = Patches((type(ops.gradient_registry), "lookup", _checking_gradients))


@contextlib.contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raises at the first op, ours or TensorFlow's, that makes a NaN or an infinity.

    The InvalidArgumentError names the op and your line that called it, also when it is the op's
    gradient that fails. An op that only passes on what it was given is let through. A
    `tf.function` is traced anew here, with the checks.
    """
    with contextlib.ExitStack() as stack:
        if _MODE not in MODES.get():
            stack.enter_context(mode(_MODE))
            stack.enter_context(_checked_gradients())
            op_callbacks.add_op_callback(_after_op)
            stack.callback(op_callbacks.remove_op_callback, _after_op)
        yield


@tf.autograph.experimental.do_not_convert
def on_gradient(
    x: TensorLike, hook: Callable[[tf.Tensor], TensorLike], *, name: str | None = None
) -> tf.Tensor:
    """`x`, whose gradient is shown to `hook`. Unless that returns None, its result takes over."""
    if not callable(hook):
        raise TypeError(f"on_gradient: the hook must be a function, not {hook!r:.60}")

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        upstream = tf.convert_to_tensor(upstream)
        if (result := hook(upstream)) is None:
            return upstream
        _, result = floats("on_gradient", upstream, result)
        if not result.shape.is_compatible_with(upstream.shape):
            raise ValueError(
                f"on_gradient: the hook returned shape {result.shape} for {upstream.shape}"
            )
        return result

    return tf.custom_gradient(lambda x: (tf.identity(x, name), backward))(*floats("on_gradient", x))
