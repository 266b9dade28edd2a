"""Reads and changes the ops of a graph that is being traced."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import graphlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.eager import context, execute, tape
from tensorflow.python.eager.polymorphic_function.polymorphic_function import (
    UnliftedInitializerVariable,
)
from tensorflow.python.framework import func_graph, op_def_registry, ops
from tensorflow.python.ops import control_flow_util

from gradsmith._tf.patches import setting

_CUSTOM_GRADIENT = "_gradient_op_type"
# The beginnings of the names of the ops that change variables.
_WRITES = (
    "Assign",
    "ResourceApply",
    "ResourceScatter",
    "ResourceSparseApply",
    "ResourceStridedSliceAssign",
    "RngReadAndSkip",
    "GradsmithSwapVariable",
)
_IS_IN_GRADIENT = contextvars.ContextVar("is_in_gradient", default=False)


def has_effects(op: tf.Operation) -> bool:
    return op._is_stateful


def changes_a_variable(op: tf.Operation) -> bool:
    return has_effects(op) and op.type.startswith(_WRITES)


def order_of_effects(ops: Iterable[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
    """The ops that each will be made to wait for when the trace ends, since they share a state."""
    before: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
    # For each resource, or None for the world outside: its latest change, and the reads since.
    changes: dict[Any, list[tf.Operation]] = collections.defaultdict(list)
    reads: dict[Any, list[tf.Operation]] = collections.defaultdict(list)
    for op in filter(has_effects, ops):
        for state in {x.ref() for x in op.inputs if x.dtype == tf.resource} or [None]:
            before[op] += changes[state]
            if op.type in ("ReadVariableOp", "ResourceGather", "ResourceGatherNd"):
                reads[state].append(op)
            elif not op.type.startswith("Random"):
                before[op] += reads.pop(state, [])
                changes[state] = [op]
    return before


def calls_functions(op: tf.Operation) -> bool:
    return any(attribute.type in ("func", "list(func)") for attribute in op.op_def.attr)


def draws_by_seeds(graph: tf.Graph) -> bool:
    """Whether it has a stateful random op, at any depth."""
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return any("seed2" in node.attr for node in itertools.chain(definition.node, inner))


def is_under_xla(graph: tf.Graph) -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(graph)


def has_custom_gradient(op: tf.Operation) -> bool:
    if not hasattr(op, "_gradsmith_has_custom_gradient"):  # An op is asked many times.
        try:
            op._gradsmith_has_custom_gradient = bool(op.get_attr(_CUSTOM_GRADIENT))
        except ValueError:
            op._gradsmith_has_custom_gradient = False
    return op._gradsmith_has_custom_gradient


def is_handle(x: tf.Tensor) -> bool:
    return x.dtype in (tf.resource, tf.variant)


def is_differentiable(x: tf.Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex or is_handle(x)


@functools.cache
def _plain_attributes(op_type: str) -> list[Any]:
    """The definitions of those that tell no types or numbers of tensors."""
    definition = op_def_registry.get(op_type) or OpDef()
    tensors = [*definition.input_arg, *definition.output_arg]
    implied = {name for x in tensors for name in (x.type_attr, x.type_list_attr, x.number_attr)}
    return [x for x in definition.attr if x.name not in implied]


def attributes_off_default(op: tf.Operation) -> dict[str, Any]:
    """Attributes without a default count too, unless they tell types or numbers of tensors."""
    others = _plain_attributes(op.type)
    given = op.node_def.attr if others else {}
    return {
        x.name: op.get_attr(x.name)
        for x in others
        if x.name in given
        and not (x.HasField("default_value") and given[x.name] == x.default_value)
    }


def operations(graph: tf.Graph) -> list[tf.Operation]:
    """In the order of their making, but each after its inputs. A tape adds some to a While."""
    ordered: dict[tf.Operation, None] = {}
    pending = graph.get_operations()[::-1]
    while pending:
        op = pending[-1]
        if missing := [x for x in predecessors(op) if x not in ordered]:
            if op.type in ("Merge", "RefMerge"):
                raise ValueError("the graph has a loop of TensorFlow 1, which runs in a circle")
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def sources(graph: tf.Graph) -> set[tf.Operation]:
    """Its inputs. A small captured tensor is one too, though it has the form of a constant."""
    placeholders = (op for op in graph.get_operations() if op.type == "Placeholder")
    captured = (x.op for x in graph.internal_captures if is_differentiable(x))
    return {*placeholders, *captured}


def in_order(
    roots: Iterable[tf.Operation], sources_of: Callable[[tf.Operation], Iterable[tf.Operation]]
) -> list[tf.Operation]:
    """The roots and all that they come from, each after its sources."""
    before: dict[tf.Operation, list[tf.Operation]] = {}
    pending = list(roots)
    while pending:
        if (op := pending.pop()) not in before:
            before[op] = list(sources_of(op))
            pending += before[op]
    return list(graphlib.TopologicalSorter(before).static_order())


def predecessors(op: tf.Operation) -> list[tf.Operation]:
    return [*(x.op for x in op.inputs), *op.control_inputs]


def live_operations(graph: tf.Graph) -> list[tf.Operation]:
    """The ops that a function's results and effects need, each after those that it waits for."""
    return in_order([*(y.op for y in graph.outputs), *graph.control_outputs], predecessors)


def before_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity" and not has_custom_gradient(tensor.op):
        tensor = tensor.op.inputs[0]
    return tensor


@functools.cache
def _counting_attributes(op_type: str) -> list[str]:
    """For each argument, the attribute that tells how many tensors it takes, or "" for one."""
    return [x.number_attr or x.type_list_attr for x in op_def_registry.get(op_type).input_arg]


def input_positions(op: tf.Operation) -> list[Any]:
    """The position of each input, with a list for each argument that takes several."""
    inputs, grouped = list(range(len(op.inputs))), list[Any]()
    for name in _counting_attributes(op.type):
        if name:
            count = op.get_attr(name)
            count = count if isinstance(count, int) else len(count)
            grouped.append([inputs.pop(0) for _ in range(count)])
        else:
            grouped.append(inputs.pop(0))
    return grouped


def run_eagerly(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """No tape sees it."""
    attributes = []
    for attribute in op.op_def.attr:
        value = op.get_attr(attribute.name)
        attributes += [
            attribute.name,
            execute.make_shape(tf.TensorShape(value), "") if attribute.type == "shape" else value,
        ]
    name, count = op.type.encode(), len(op.outputs)
    return execute.execute(name, count, inputs, tuple(attributes), context.context())


def evaluate(op: tf.Operation, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs it now, on these values."""
    with context.eager_mode(), tf.device("CPU"):
        tensors = [tf.constant(value, x.dtype) for value, x in zip(inputs, op.inputs, strict=True)]
        return [np.asarray(result.numpy()) for result in run_eagerly(op, tensors)]


def rewire(op: tf.Operation, inputs: Sequence[tf.Tensor], waits: Sequence[tf.Operation]) -> None:
    for i, (old, new) in enumerate(zip(list(op.inputs), inputs, strict=True)):
        if new is not old:
            op._update_input(i, new)
    if set(waits) != set(op.control_inputs):
        op._remove_all_control_inputs()
        op._add_control_inputs(waits)


@dataclasses.dataclass
class Backward:
    """The gradient function of one op, traced into a graph of its own."""

    ops: list[tf.Operation]
    # By the number of an output, for those that it uses.
    upstreams: dict[int, tf.Tensor]
    # By the number of an input, for those that get one.
    gradients: dict[int, tf.Tensor]
    # By the `ref()` of a tensor here, the one of the op's graph that it stands for.
    captured: dict[Any, tf.Tensor]


def is_tracing_a_gradient() -> bool:
    return _IS_IN_GRADIENT.get()


def trace_gradient(op: tf.Operation) -> Backward | None:
    """None if the function fails, which is for TensorFlow to report if it comes to run it.

    It is None inside another such trace too, since a rule may call itself, as an adjoint's does.
    """
    if is_tracing_a_gradient():
        return None
    if not hasattr(op, "_gradsmith_backward"):
        with setting(_IS_IN_GRADIENT, True):
            op._gradsmith_backward = _trace_gradient(op)
    return op._gradsmith_backward


def _trace_gradient(op: tf.Operation) -> Backward | None:
    with op.graph.as_default():
        graph = func_graph.FuncGraph("custom_gradient")
    try:
        with graph.as_default():
            upstreams = [tf.compat.v1.placeholder(y.dtype, y.shape) for y in op.outputs]
            found = ops.get_gradient_function(op)(op, *upstreams)
            gradients = {
                i: tf.identity(tf.convert_to_tensor(x))
                for i, x in enumerate(found)
                if x is not None
            }
    except Exception:
        return None
    captured = {
        inner.ref(): outer
        for outer, inner in graph.captures
        if getattr(outer, "_op", None) and outer.graph is op.graph
    }
    given = {x.op for x in upstreams} | {ref.deref().op for ref in captured}
    return Backward(
        [step for step in graph.get_operations() if step not in given],
        {i: x for i, x in enumerate(upstreams) if x.consumers()},
        gradients,
        captured,
    )


@contextlib.contextmanager
def scratch() -> Iterator[tf.Graph]:
    """A graph that is only read, and never run. It captures tensors as a function's does."""
    with func_graph.FuncGraph("scratch").as_default() as graph:
        yield graph


@contextlib.contextmanager
def noting_variables() -> Iterator[list[tf.Variable]]:
    """Gives the list of those that are made meanwhile in the current graph itself."""
    graph, created = tf.compat.v1.get_default_graph(), []

    def create(usual: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        is_here, variable = tf.compat.v1.get_default_graph() is graph, usual(**options)
        if is_here and isinstance(variable, UnliftedInitializerVariable):
            created.append(variable)
        return variable

    with tf.variable_creator_scope(create):
        yield created


def outer_value(tensor: tf.Tensor, known: np.ndarray | None) -> tf.Tensor:
    """Outside a scratch graph, the value of a constant, a capture or a variable's read in it."""
    graph, op = tensor.graph, tensor.op
    outer = {inner.ref(): outer for outer, inner in graph.captures}
    if tensor.ref() in outer:
        return outer[tensor.ref()]
    if op.type != "ReadVariableOp":
        return tf.constant(tf.get_static_value(tensor) if known is None else known, tensor.dtype)
    value = read_variable(outer[op.inputs[0].ref()], tensor.dtype, graph)
    value.set_shape(tensor.shape)
    return value


def trainable_handles(graph: tf.Graph) -> list[tf.Tensor]:
    """In a graph that is still being traced, those of the variables that it has met so far."""
    return [graph.capture(x.handle) for x in graph._watched_variables if x.trainable]


def is_argument(handle: tf.Tensor, graph: tf.Graph) -> bool:
    """A function is traced with the variables of its first call, but later takes any others."""
    if not hasattr(graph, "outer_graph"):
        return False
    return handle in graph._resource_tensor_inputs or is_argument(handle, graph.outer_graph)


def read_variable(handle: tf.Tensor, dtype: tf.DType, reader: Any = None) -> tf.Tensor:
    """A tape watches the variable if the graph `reader` has read it."""
    for variable in reader._watched_variables if reader else ():
        if variable.handle is handle:
            tape.variable_accessed(variable)
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
