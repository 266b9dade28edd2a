"""Runs a trace on the caller's thread, one op after another (see ops_cc/tf/op_sequence.cc).

TensorFlow optimizes a function before its first call. At each call it hands it to another thread,
and looks at every variable that it has captured. That takes longer than a small step does.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute

from gradsmith._tf import graphs
from gradsmith._tf.library import PREFIX, raw_op

_RUN = PREFIX + "RunSequence"


def _with_changes_last(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """So that an error leaves the variables as they were, as far as the graph allows."""
    first = set(graphs.in_order(filter(_may_fail, ops), graphs.predecessors))
    return sorted(ops, key=lambda op: op not in first)


def _may_fail(op: tf.Operation) -> bool:
    return not (graphs.changes_a_variable(op) or op.type in ("NoOp", "Identity"))


class OpSequence:
    """Raises if TensorFlow's kernels cannot take the ops just as they are."""

    def __init__(self, trace: Any) -> None:
        graph, captured = trace.graph, trace.captured_inputs
        arguments = graph.inputs[: len(graph.inputs) - len(captured)]
        captures = graph.inputs[len(arguments) :]
        held = {x.ref(): value for x, value in zip(captures, captured, strict=True)}
        constants: dict[Any, tf.Tensor] = {}
        live, ops = set(graphs.live_operations(graph)) - {x.op for x in graph.inputs}, []
        for op in (op for op in graphs.operations(graph) if op in live):
            if graphs.has_effects(op) or any(x.ref() not in constants for x in op.inputs):
                ops.append(op)
            elif op.type == "Const":
                value = tf.make_ndarray(op.get_attr("value"))
                constants[op.outputs[0].ref()] = tf.constant(value, op.get_attr("dtype"))
            elif op.outputs:
                results = graphs.run_eagerly(op, [constants[x.ref()] for x in op.inputs])
                constants.update(zip((y.ref() for y in op.outputs), results, strict=True))
        ops = _with_changes_last(ops)

        reads = [x.ref() for x in (*(x for op in ops for x in op.inputs), *graph.outputs)]
        held |= {key: constants[key] for key in reads if key in constants}
        values = [*(x.ref() for x in arguments), *held, *(y.ref() for x in ops for y in x.outputs)]
        numbers = {key: number for number, key in enumerate(values)}
        nodes = list(map(functools.partial(_node_of, read=set(reads)), ops))
        self._handle = raw_op("MakeSequence")(
            trace.name, len(arguments), list(held.values()), nodes, [numbers[x] for x in reads]
        )
        types = ([x.dtype.as_datatype_enum for x in side] for side in (arguments, graph.outputs))
        self._attributes = "Tin", next(types), "Tout", next(types)
        self._captures = captured
        self._result_count = len(graph.outputs)

    def holds(self, captures: list[tf.Tensor]) -> bool:
        return all(map(operator.is_, captures, self._captures))

    def __call__(self, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        inputs = [self._handle, *arguments]
        return execute.execute(
            _RUN, self._result_count, inputs, self._attributes, context.context()
        )


def _node_of(op: tf.Operation, read: set[Any]) -> bytes:
    node = op.node_def
    if op.type == PREFIX + "Kernel":
        node.attr["unread"].list.i[:] = [y.value_index for y in op.outputs if y.ref() not in read]
    return node.SerializeToString()
