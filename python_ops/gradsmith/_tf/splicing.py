"""A `tf.function` that, under XLA, copies its ops into the caller's graph in place of a call.

The gradient of a call gets constants, such as a permutation, as results of the forward call. XLA
then takes all inputs of that for constants, the weights too, and compiles again at every step.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import execute
from tensorflow.python.eager.polymorphic_function import function_type_utils
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.ops import resource_variable_ops

from gradsmith._tf import graphs, inlining
from gradsmith._tf.direct_calls import DirectFunction
from gradsmith._tf.patches import mode


def spliced_function(code: Callable[..., Any], **options: Any) -> Function:
    """As `tf.function`."""
    function = _Spliced(code, code.__name__, **options)
    return tf.__internal__.decorator.make_decorator(code, function, "tf.function")


class _Spliced(DirectFunction):
    def _usual_call(self, args: Any, kwargs: Any) -> Any:
        if tf.executing_eagerly() or inlining.is_inlining() or not _is_under_xla():
            return super()._usual_call(args, kwargs)
        with mode("xla"):  # Some ops are compiled only outside XLA, so this is a trace of its own.
            return self._spliced(args, kwargs)

    def _spliced(self, args: Any, kwargs: Any) -> Any:
        concrete = self.get_concrete_function(*args, **kwargs)
        ops = graphs.live_operations(concrete.graph)
        # The gradients of these refer to the graph that they were traced in.
        if any(graphs.calls_functions(op) or graphs.has_custom_gradient(op) for op in ops):
            with inlining.inlined():
                return super()._usual_call(args, kwargs)

        signature = concrete.function_type
        bound = function_type_utils.canonicalize_function_inputs(args, kwargs, signature)
        inputs = [*signature.unpack_inputs(bound), *concrete.captured_inputs]
        for variable in concrete.graph.variables:
            resource_variable_ops.variable_accessed(variable)
        return signature.pack_output(_copy(concrete.graph, ops, inputs))


def _is_under_xla() -> bool:
    return tf.inside_function() and graphs.is_under_xla(tf.compat.v1.get_default_graph())


def _copy(graph: tf.Graph, ops: list[tf.Operation], inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    target = tf.compat.v1.get_default_graph()
    values = {x.ref(): target.capture(given) for x, given in zip(graph.inputs, inputs, strict=True)}
    given = {x.op for x in graph.inputs}
    copies: dict[tf.Operation, tf.Operation] = {}
    for op in (op for op in ops if op not in given):
        operands = [values[x.ref()] for x in op.inputs]
        names = [attribute.name for attribute in op.op_def.attr]
        with tf.control_dependencies([copies[x] for x in op.control_inputs if x in copies]):
            copy = copies[op] = target._create_op_internal(
                op.type,
                operands,
                [y.dtype for y in op.outputs],
                name=op.name,
                attrs={name: op.node_def.attr[name] for name in names},
            )
        for y, result in zip(op.outputs, copy.outputs, strict=True):
            result.set_shape(y.shape)
            values[y.ref()] = result
        attributes = tuple(part for name in names for part in (name, op.get_attr(name)))
        execute.record_gradient(op.type, copy.inputs, attributes, copy.outputs)
    return [values[y.ref()] for y in graph.outputs]
