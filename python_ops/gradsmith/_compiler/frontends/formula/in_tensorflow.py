"""Traces a kernel that calls `tf.` or `keras.ops` functions, or takes gradients with a tape.

Those need TensorFlow's tensors. So the function runs on such, in a graph of its own, where each
`gs` op becomes a small kernel. The whole of that graph is then read as one region.
"""

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.formula.arguments import results_in
from gradsmith._compiler.frontends.tensorflow import control_flow
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tensorflow.partition import Survey
from gradsmith._compiler.frontends.tracing.traced import Traced, tensors_defer
from gradsmith._compiler.frontends.tracing.tracer import FORMS, MAX_OPERATIONS, Tracer, as_input
from gradsmith._compiler.graph.axes import known_lengths
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.kernels import GraphKernel
from gradsmith._convert import OWN_TYPE
from gradsmith._frames import users_line
from gradsmith._public import ACTIVE_TRACER, AS_KERNEL
from gradsmith._tf import complex_tensors, graphs, inlining
from gradsmith._tf.kernel_op import run
from gradsmith._tf.patches import Patches, setting

# Outside a kernel these are TensorFlow's own ops, and may take a shape as a tensor.
_ALREADY_STOCK = {"cast", "concat", "range", "reshape", "stack", "stop_gradient", "transpose"}
_KNOWN = ("gradsmith.", "tensorflow.", "keras.")
_CALL_USERS_CODE = ("formula_kernel", "tracing.tracer")
_TENSOR_METHODS = {"get_shape", "set_shape", "ref"}


class FormulaTracer(Tracer):
    """The body of a loop may need TensorFlow's tensors, where the code around it does not."""

    def call_back(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return super().call_back(function, *args)
        except Exception as error:
            if not is_needed(error):
                raise
        given = tf.nest.flatten(args)
        specs = [(x.node.dtype, known_lengths(x.node.shape)) for x in given]
        with setting(ACTIVE_TRACER, None):
            graph, result, captures = trace(
                lambda inputs: function(*tf.nest.pack_sequence_as(args, inputs)),
                specs,
                self.float_type,
            )
        values = self.inline(graph, [*given, *map(self.lift, captures)])
        return tf.nest.pack_sequence_as(result, [values[node] for node in graph.outputs])


def _as_kernel(float_type: str, op: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """NotImplemented for an op that needs none."""
    if op not in FORMS or op in _ALREADY_STOCK:
        return NotImplemented
    tracer, inputs = FormulaTracer(float_type, guessed=False), []

    def traced(value: Any) -> Any:
        if not isinstance(value, OWN_TYPE):
            return value
        inputs.append(tensor := as_input("an argument", value, float_type))
        return tracer.input(tensor.dtype.name, tensor.shape.as_list())

    args, kwargs = tf.nest.map_structure(traced, (args, kwargs))
    if not inputs and not any(map(callable, args)):
        return NotImplemented
    with tracer.active(), tensors_defer():
        result = call(*args, **kwargs)
    tracer.graph.outputs = list(map(tracer.output, tf.nest.flatten(result)))
    outputs = run(GraphKernel.of(tracer.graph), [*inputs, *tracer.captures], op)
    return tf.nest.pack_sequence_as(result, outputs)


def _taking_tensors(getitem: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow's brackets take no tensor but a scalar or a mask."""

    def index(x: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        entries = key if isinstance(key, tuple) else (key,)
        if (as_kernel := AS_KERNEL.get()) and any(
            isinstance(entry, (*OWN_TYPE, list)) for entry in entries
        ):
            return as_kernel("indexing", Traced.__getitem__, (x, key), {})
        return getitem(x, key, *args, **kwargs)

    return index


_tensor_indices = Patches((tf.Tensor, "__getitem__", _taking_tensors))


def is_needed(error: Exception) -> bool:
    """Whether tracing on our own values failed because one was handed to TensorFlow or Keras."""
    stack = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in stack]
    # What one of our ops has called does not count.
    calls = (
        callee
        for caller, callee in itertools.pairwise(modules)
        if not caller.startswith(_KNOWN) or caller.endswith(_CALL_USERS_CODE)
    )
    is_method = isinstance(error, AttributeError) and error.name in _TENSOR_METHODS
    return is_method or any(module.startswith(_KNOWN[1:]) for module in calls)


def trace(
    function: Callable[[list[tf.Tensor]], Any], specs: Sequence[Any], float_type: str
) -> tuple[Graph, Any, list[tf.Tensor]]:
    """The graph, what the function returned, and the tensors that it captured."""
    with contextlib.ExitStack() as stack:
        graph = stack.enter_context(graphs.scratch())
        for context in (inlining.inlined(), control_flow.converted(None), _tensor_indices()):
            stack.enter_context(context)
        stack.callback(AS_KERNEL.reset, AS_KERNEL.set(functools.partial(_as_kernel, float_type)))
        inputs = [tf.compat.v1.placeholder(dtype, shape) for dtype, shape in specs]
        result = function(inputs)
        outputs = [
            tf.identity(as_input("a result", leaf, float_type)) for leaf in results_in(result)
        ]
    if len(graph.get_operations()) > MAX_OPERATIONS:
        raise ValueError(f"a kernel may have at most {MAX_OPERATIONS:,} of TensorFlow's ops")

    survey = Survey(graph, weighs_costs=False)
    importer, live = Importer(survey.folds), survey.live(outputs)
    for tensor in inputs:
        importer.input(tensor)
    for op in live:
        if op in survey.needs:
            importer.run(op)
        elif op in survey.left and op.type not in ("Const", "ReadVariableOp"):
            is_effect = graphs.has_effects(op) and not graphs.calls_functions(op)
            reason = "has an effect" if is_effect else survey.left[op].reason
            line = users_line(op.traceback or ())
            raise TypeError(f"TensorFlow's {op.type} {reason}, so no kernel can hold it{line}")
    kernel_graph = importer.graph(outputs)
    captures = [graphs.outer_value(x, survey.static(x)) for x in importer.inputs[len(inputs) :]]
    return kernel_graph, result, complex_tensors.split(captures)
