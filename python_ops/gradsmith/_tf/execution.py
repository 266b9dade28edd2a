"""How a trace is run when it is called eagerly: by what, and what Ctrl-C may stop."""

import _signal
import contextlib
import enum
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.function.polymorphism.function_cache import FunctionCache
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.profiler import trace as profiler

from gradsmith import _native
from gradsmith._runtime import jit
from gradsmith._tf import graphs, kernel_op
from gradsmith._tf.internals import EagerTensor
from gradsmith._tf.library import DRAWS, PREFIX
from gradsmith._tf.op_sequence import OpSequence
from gradsmith._tf.swaps import SWAP

# The op for a tensor of so many elements takes longer than it does to hand it to another thread.
_LARGE = 1 << 16
# Parts of the names of ops that do so many times the work for each element.
_HEAVY, _HEAVINESS = ("FFT", "Conv", "MatrixInverse", "Solve", "Cholesky", "Eig", "Svd", "Qr"), 16
_CALLED_GRAPHS = ("_cond_graph", "_body_graph", "_true_graph", "_false_graph")
_CONTROL = ("While", "If", "StatelessWhile", "StatelessIf")
_IDLE = ("Placeholder", "Const", "Identity", "ReadVariableOp")
# These take no longer for a large tensor.
_VIEWS = (*_IDLE, "IdentityN", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "Shape")
# The beginnings of the names of ops that have effects, but change no variable and wait for no op.
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape", "Assert", *_CONTROL, *DRAWS)


class Stops(enum.IntEnum):
    """As in ops_cc/cpu/sigint.h."""

    NONE, LONG, ALL = range(3)


def _all_ops(graph: tf.Graph) -> Iterator[tf.Operation]:
    for op in graphs.live_operations(graph):
        yield op
        for inner in filter(None, (getattr(op, name, None) for name in _CALLED_GRAPHS)):
            yield from _all_ops(inner)


def _is_plain(op: tf.Operation) -> bool:
    if op.type in _CONTROL:
        return any(hasattr(op, name) for name in _CALLED_GRAPHS)
    is_local = not graphs.has_effects(op) or op.type.startswith(_READS)
    return (is_local or graphs.changes_a_variable(op)) and not graphs.calls_functions(op)


def _is_large(x: tf.Tensor, most: int = _LARGE) -> bool:
    return x.dtype != tf.variant and (not x.shape.is_fully_defined() or math.prod(x.shape) > most)


def _is_slow(op: tf.Operation) -> bool:
    """Whether another thread could as well take it."""
    is_heavy = any(part in op.type for part in _HEAVY)
    return any(_is_large(y, _LARGE // _HEAVINESS if is_heavy else _LARGE) for y in op.outputs)


def _gains_in_turn(ops: list[tf.Operation]) -> bool:
    """That executor does not tell a kernel which outputs are read, so it stores all."""
    # An If would block one of the pool's threads until another has run its branch.
    if any(op.type.endswith("If") for op in ops):
        return False
    busy = [op for op in ops if op.type not in (*_IDLE, *_CONTROL)]
    large = (y for op in busy for y in op.outputs if _is_large(y))
    return sum(map(_is_slow, busy)) < 2 and all(y.consumers() for y in large)


def _needs_no_optimizer(op: tf.Operation) -> bool:
    """TensorFlow may give a large op, or one on images, another kernel than its own."""
    if op.type in _VIEWS or op.type.startswith(PREFIX) or graphs.has_effects(op):
        # A stateful draw starts again whenever TensorFlow makes its function anew.
        return not op.type.startswith((*_CONTROL, *DRAWS))
    is_on_images = any(x.name == "data_format" for x in op.op_def.attr) and "Bias" not in op.type
    return not (
        op.type in _CONTROL or is_on_images or any(map(_is_large, [*op.inputs, *op.outputs]))
    )


def _suits_a_sequence(trace: ConcreteFunction, ops: list[tf.Operation]) -> bool:
    return (
        len(context.context().devices()) == 1
        and all(type(x) is EagerTensor for x in trace._captured_inputs)
        and not any(op.type == "Const" and graphs.is_handle(op.outputs[0]) for op in ops)
        and all(map(_needs_no_optimizer, ops))
    )


def note_a_loop_that_assigns() -> None:
    tf.compat.v1.get_default_graph()._gradsmith_assigns_after_a_loop = True


def _stops(graph: tf.Graph, ops: list[tf.Operation]) -> Stops:
    """Variables must not be left as a part of a step has made them."""
    if not any(map(graphs.changes_a_variable, ops)):
        return Stops.ALL
    return Stops.LONG if hasattr(graph, "_gradsmith_assigns_after_a_loop") else Stops.NONE


def _plain_ops(trace: ConcreteFunction) -> list[tf.Operation] | None:
    """All that it runs, at any depth, unless some may do anything."""
    has_switches = any(op.type.endswith("Switch") for op in trace.graph.get_operations())
    if has_switches or trace._attrs.get("_XlaMustCompile"):
        return None
    ops = list(_all_ops(trace.graph))
    return ops if all(map(_is_plain, ops)) else None


class Runner:
    """Takes the tensors of a trace's arguments, and gives its result."""

    def __init__(self, trace: ConcreteFunction) -> None:
        self._function, self._type = trace._inference_function, trace.function_type
        self._stops, self._labels = Stops.NONE, list[bytes]()
        # Whether TensorFlow takes its ops in turn on one thread, which halves what each costs.
        self._is_in_turn = False
        self._sequence: OpSequence | None = None
        ops = _plain_ops(trace)
        kernels = [
            op for op in ops or trace.graph.get_operations() if op.type in kernel_op.OP_TYPES
        ]
        # Until its first run, the texts of the kernels that it runs on the CPU.
        self._unrun: set[bytes] | None = set()
        if not tf.config.get_visible_devices("GPU"):
            self._unrun = {op.get_attr("graph") for op in kernels}
        if ops is None:
            return
        self._stops = _stops(trace.graph, ops)
        # By these, Ctrl-C tells its kernels from the work of other threads.
        self._labels = list({op.get_attr("label") for op in kernels})
        if _suits_a_sequence(trace, ops):
            # A fault in its constants is for the function to report.
            with contextlib.suppress(tf.errors.OpError, TypeError, ValueError):
                self._sequence = OpSequence(trace)
        self._is_in_turn = not self._sequence and _gains_in_turn(ops)
        for op in ops if self._is_in_turn else ():
            kernel_op.expect_with_saved(op)

    def __call__(self, arguments: list[tf.Tensor], captures: list[tf.Tensor]) -> Any:
        if (texts := self._unrun) is not None:
            self._unrun = None
            with jit.first_run(texts):
                return self(arguments, captures)
        # The profiler shows the ops of a function only.
        if self._sequence and self._sequence.holds(captures) and not profiler.enabled():
            call = functools.partial(self._sequence, arguments)
        else:
            call = functools.partial(self._as_function, arguments + captures)
        try:
            if self._labels:
                stops = self._stops if _would_be_interrupted() else Stops.NONE
                results = _native.call_until_sigint(stops, self._labels, call)
            else:
                results = call()
        except tf.errors.OpError:
            with atomic_function.InterpolateRuntimeError(self._function):
                raise
        return self._type.pack_output(results)

    def _as_function(self, inputs: list[tf.Tensor]) -> Any:
        runtime = context.context()
        usual = runtime.function_call_options
        try:
            if self._is_in_turn and not usual.executor_type and len(runtime.devices()) == 1:
                runtime.function_call_options = _in_turn(usual.config_proto_serialized)
            return runtime.call_function(self._function.name, inputs, len(self._type.flat_outputs))
        finally:
            runtime.function_call_options = usual


@functools.lru_cache(maxsize=8)
def _in_turn(serialized: bytes) -> context.FunctionCallOptions:
    """That executor takes a While as it is, and the config keeps it from being lowered."""
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    return context.FunctionCallOptions(config.experimental.executor_type, config)


def _would_be_interrupted() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    # `signal.getsignal` tries to make an enum of the handler, which takes as long as several ops.
    return is_main and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler


class _Trace(ConcreteFunction):
    @functools.cached_property
    def runner(self) -> Runner:
        return Runner(self)

    def _call_flat(self, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        is_plain = context.executing_eagerly() and not record.could_possibly_record()
        # TensorFlow tells a handle that is returned what it holds.
        if is_plain and not any(map(graphs.is_handle, self.graph.outputs)):
            return self.runner(tensor_inputs, captured_inputs)
        return super()._call_flat(tensor_inputs, captured_inputs)


class Traces(FunctionCache):
    """It is given each trace of a `tf.function` before that first runs."""

    # Whether any is for eager calls only.
    have_swaps = False

    def add(self, trace: Any, *args: Any, **kwargs: Any) -> None:
        trace.__class__ = _Trace
        self.have_swaps |= any(op.type == SWAP for op in trace.graph.control_outputs)
        super().add(trace, *args, **kwargs)
