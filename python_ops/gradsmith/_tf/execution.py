"""How a trace is run when it is called eagerly: by which executor, and what Ctrl-C may stop."""

import dataclasses
import enum
import functools
import math
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.function.polymorphism.function_cache import FunctionCache
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from gradsmith import _native
from gradsmith._tf import graphs, kernel_op
from gradsmith._tf.eager_ops import EagerOps
from gradsmith._tf.library import DRAWS
from gradsmith._tf.swaps import SWAP

# The op for a tensor of so many elements takes longer than it does to hand it to another thread.
_LARGE = 1 << 16
_CALLED_GRAPHS = ("_cond_graph", "_body_graph", "_true_graph", "_false_graph")
_CONTROL = ("While", "If", "StatelessWhile", "StatelessIf")
_IDLE = ("Placeholder", "Const", "Identity", "ReadVariableOp")
# The beginnings of the names of ops that have effects, but never wait for another op.
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape", "Assert", *_CONTROL, *DRAWS)
_WRITES = (
    "Assign",
    "ResourceApply",
    "ResourceScatter",
    "ResourceSparseApply",
    "RngReadAndSkip",
    SWAP,
)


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
    is_local = not graphs.has_effects(op) or op.type.startswith(_READS + _WRITES)
    return is_local and not graphs.calls_functions(op)


def _is_large(x: tf.Tensor) -> bool:
    return x.dtype != tf.variant and (not x.shape.is_fully_defined() or math.prod(x.shape) > _LARGE)


def _gains_in_turn(ops: list[tf.Operation]) -> bool:
    """That executor does not tell a kernel which outputs are read, so it stores all."""
    # An If would block one of the pool's threads until another has run its branch.
    if any(op.type.endswith("If") for op in ops):
        return False
    busy = [op for op in ops if op.type not in (*_IDLE, *_CONTROL)]
    large = [y for op in busy for y in op.outputs if _is_large(y)]
    return len({y.op for y in large}) < 2 and all(y.consumers() for y in large)


def note_a_loop_that_assigns() -> None:
    tf.compat.v1.get_default_graph()._gradsmith_assigns_after_a_loop = True


@dataclasses.dataclass
class Manner:
    # Whether one thread takes the ops in turn, which halves what each costs. Kernels still use all.
    is_in_turn: bool
    stops: Stops
    # Those of its kernels, by which Ctrl-C tells them from the work of other threads.
    labels: list[bytes]

    @staticmethod
    def of(trace: ConcreteFunction) -> "Manner":
        graph = trace.graph
        has_switches = any(op.type.endswith("Switch") for op in graph.get_operations())
        is_xlas = trace._attrs.get("_XlaMustCompile")
        if has_switches or is_xlas or not all(map(_is_plain, ops := list(_all_ops(graph)))):
            return Manner(False, Stops.NONE, [])
        is_in_turn = _gains_in_turn(ops) and not EagerOps.suits(graph)
        for op in ops if is_in_turn else ():
            kernel_op.expect_with_saved(op)
        labels = list({op.get_attr("label") for op in ops if op.type in kernel_op.OP_TYPES})
        if not any(graphs.has_effects(op) and op.type.startswith(_WRITES) for op in ops):
            return Manner(is_in_turn, Stops.ALL, labels)
        # Variables must not be left as a part of a step has made them.
        is_whole = hasattr(graph, "_gradsmith_assigns_after_a_loop")
        return Manner(is_in_turn, Stops.LONG if is_whole else Stops.NONE, labels)

    def run(self, function: Callable[[], Any]) -> Any:
        runtime = context.context()
        usual = runtime.function_call_options
        try:
            if self.is_in_turn and not usual.executor_type and len(runtime.devices()) == 1:
                runtime.function_call_options = _in_turn(usual.config_proto_serialized)
            if self.stops and _would_be_interrupted():
                return _native.call_until_sigint(self.stops, self.labels, function)
            return function()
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
    return is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler


class _Trace(ConcreteFunction):
    manner: Manner

    def _call_flat(self, *args: Any, **kwargs: Any) -> Any:
        call = super()._call_flat
        if record.could_possibly_record() or not context.executing_eagerly():
            return call(*args, **kwargs)
        return self.manner.run(lambda: call(*args, **kwargs))


class Traces(FunctionCache):
    """It is given each trace of a `tf.function` before that first runs."""

    # Whether any is for eager calls only.
    have_swaps = False

    def add(self, trace: Any, *args: Any, **kwargs: Any) -> None:
        trace.__class__, trace.manner = _Trace, Manner.of(trace)
        self.have_swaps |= any(op.type == SWAP for op in trace.graph.control_outputs)
        super().add(trace, *args, **kwargs)
