"""`gradsmith.kernel`."""

import collections
import dataclasses
import functools
import inspect
import textwrap
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from gradsmith._compiler.frontends.formula import in_tensorflow
from gradsmith._compiler.frontends.formula.arguments import Arguments, results_in
from gradsmith._compiler.frontends.formula.captured_numbers import CapturedNumbers
from gradsmith._compiler.frontends.own_gradient import with_own_gradient, wrong_count
from gradsmith._compiler.frontends.saving import (
    Frozen,
    KernelCall,
    SavedFunction,
    Spec,
    refusing_variables,
    spec_of,
    unsavable,
)
from gradsmith._compiler.frontends.tracing.traced import tensors_defer
from gradsmith._compiler.frontends.tracing.tracer import OtherFloatType
from gradsmith._compiler.graph import printing as graph_printing
from gradsmith._compiler.graph import saving
from gradsmith._compiler.graph.axes import lengths_of
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.kernels import GraphKernel, Kernel
from gradsmith._compiler.schedule import printing as nest_printing
from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._frames import naming_errors
from gradsmith._public import ACTIVE_TRACER, KERAS_PACKAGE, Symbol
from gradsmith._tf.internals import is_recorded, skip_autograph
from gradsmith._tf.kernel_op import run

_MAX_KEPT_TRACES = 256


@dataclasses.dataclass
class Trace:
    kernel: GraphKernel
    # What the function returned, with None for each output.
    structure: Any
    shapes: list[tuple[int | None, ...]]


def _trace_ops(
    call: Callable[[list[Any]], Any], specs: Any, weak: Any, float_type: str, guessed: bool
) -> tuple[Graph, Any, list[tf.Tensor]]:
    """The graph, what the function returned, and the tensors that it captured."""
    tracer = in_tensorflow.FormulaTracer(float_type, guessed)
    traced = [
        tracer.input(spec[0], spec[1], is_weak) for spec, is_weak in zip(specs, weak, strict=True)
    ]
    with tracer.active(), tensors_defer():
        result = call(traced)
    tracer.graph.outputs = list(map(tracer.output, results_in(result)))
    return tracer.graph, result, tracer.captures


@keras.saving.register_keras_serializable(KERAS_PACKAGE, "KernelFunction")
@skip_autograph
class FormulaKernel:
    """A function of tensors that runs as one native op, with gradients of every order.

    Attributes:
        python: The undecorated function, which runs on ordinary tensors.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"gs.kernel takes a function, not {function!r:.60}")
        functools.update_wrapper(self, function, updated=())
        self.python = function
        self._label = getattr(function, "__name__", "kernel")
        self._signature = inspect.signature(function)
        self._gradient: Callable[..., Any] | None = None
        self._traces: dict[Any, Trace] = {}
        self._latest: Trace | None = None
        # As they were in the first trace that was kept.
        self._numbers: CapturedNumbers | None = None
        self._recent_inputs: collections.deque[tuple[Spec, ...]] = collections.deque(
            maxlen=_MAX_KEPT_TRACES
        )

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = None if "name" in self._signature.parameters else kwargs.pop("name", None)
        values = tf.nest.flatten([args, kwargs])
        if any(isinstance(value, Symbol) for value in values):
            if self._gradient:
                raise TypeError(f"{self._label} has its own gradient, so no kernel can call it")
            return self.python(*args, **kwargs)

        if symbolic := [value for value in values if isinstance(value, keras.KerasTensor)]:
            return KernelCall(self._freeze(symbolic, *args, **kwargs).get_config(), name)(*symbolic)

        arguments, inputs, captures, trace = self._prepare(args, kwargs, runs_now=True)
        if self._gradient:
            stopped = [tf.stop_gradient(tensor) for tensor in inputs]
            outputs = run(trace.kernel, [*stopped, *captures], self._label, name)
            outputs = self._with_own_gradient(arguments, inputs, outputs, trace.structure)
        else:
            outputs = run(trace.kernel, [*inputs, *captures], self._label, name)
        return tf.nest.pack_sequence_as(trace.structure, outputs)

    def gradient(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator that replaces the derived gradient of the arguments.

        `function(upstream, outputs, *inputs)` returns a gradient or None for each input. It is
        ordinary TensorFlow code, and may call kernels.
        """
        self._gradient = function
        return function

    def source(self, target: str = "cpu", gradient: bool = False) -> str:
        """The latest call, or its derived gradient, at one stage of the compiler.

        Args:
            target: "graph" for its operations on tensors, "loops" for the fused loops, and "cpu" or
                "cuda" for the generated code.
            gradient: Whether to show the gradient of all real arguments.
        """
        if target not in ("graph", "loops", "cpu", "cuda"):
            raise ValueError(
                f"source: the target must be 'graph', 'loops', 'cpu' or 'cuda', not {target!r}"
            )
        if self._latest is None:
            raise ValueError(f"source: {self._label} has not been called yet")
        kernel: Kernel = self._latest.kernel
        shapes = self._latest.shapes
        if gradient:
            graph = kernel.graph(shapes)
            inputs, outputs = (
                tuple(i for i, node in enumerate(nodes) if node.is_floating)
                for nodes in (graph.inputs, graph.outputs)
            )
            results = graph.outputs + graph.saved
            given = [*graph.inputs, *(results[i] for i in (*kernel.kept_outputs, *outputs))]
            kernel, shapes = kernel.gradient(inputs, outputs), [lengths_of(x.shape) for x in given]
        wanted = [True] * len(kernel.output_types)
        if target == "graph":
            return graph_printing.show(kernel.graph(shapes))
        if target == "loops":
            return nest_printing.show(*schedule(kernel.graph(shapes), wanted, gpu=False))
        executable = kernel.executable(shapes, wanted, target == "cuda")
        plan = textwrap.indent(executable.plan, "// plan: ")
        return f"// Generated by Gradsmith.\n{plan}{executable.source}"

    def get_config(self) -> dict[str, Any]:
        """How Keras saves it as a loss, a metric or an activation."""
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = self._signature.parameters.values()
        arity = sum(p.kind in positional and p.default is p.empty for p in parameters) or 1
        met = [specs[:arity] for specs in self._recent_inputs]
        saved = SavedFunction.of(self._label, lambda x: self._freeze(x, *x), arity, met)
        return saved.get_config()

    @staticmethod
    def from_config(config: dict[str, Any]) -> SavedFunction:
        return SavedFunction.from_config(config)

    def _freeze(self, given: list[keras.KerasTensor], /, *args: Any, **kwargs: Any) -> Frozen:
        """The call with these arguments, as a function of those that are `given`."""
        if self._gradient:
            raise unsavable(self._label, "its own gradient")
        with refusing_variables(self._label):
            _, inputs, captures, trace = self._prepare(args, kwargs)
        text = trace.kernel.text
        return Frozen.of(text, self._label, given, [*inputs, *captures], trace.structure)

    def _prepare(
        self, args: Any, kwargs: Any, runs_now: bool = False
    ) -> tuple[Arguments, list[Any], list[tf.Tensor], Trace]:
        with naming_errors(self._label):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = Arguments(bound.arguments)
            try:
                return arguments, *self._trace(bound, arguments, *arguments.float_type(), runs_now)
            except OtherFloatType as found:
                return arguments, *self._trace(bound, arguments, found.args[0], False, runs_now)

    def _trace(
        self,
        bound: inspect.BoundArguments,
        arguments: Arguments,
        float_type: str,
        guessed: bool,
        runs_now: bool,
    ) -> tuple[list[Any], list[tf.Tensor], Trace]:
        inputs = arguments.inputs(float_type)
        specs = tuple(map(spec_of, inputs))
        saves_pairs = runs_now and is_recorded(inputs)
        key = (arguments.key, arguments.weak, specs, saves_pairs) if arguments.are_plain else None
        if trace := self._traces.get(key):
            self._latest = trace
            return inputs, [], trace

        function = self._numbers.function() if self._numbers else self.python

        def call(values: list[Any]) -> Any:
            bound.arguments.update(arguments.filled(values))
            return function(*bound.args, **bound.kwargs)

        try:
            graph, result, captures = _trace_ops(call, specs, arguments.weak, float_type, guessed)
        except Exception as error:
            if not in_tensorflow.is_needed(error):
                raise
            graph = None
        if graph is None:
            graph, result, captures = in_tensorflow.trace(call, specs, float_type)
        graph.saved = [] if self._gradient else saving.worth_saving(graph, with_pairs=saves_pairs)
        structure = tf.nest.map_structure(lambda _: None, result)
        shapes = [lengths_of(node.shape) for node in graph.inputs]
        trace = self._latest = Trace(GraphKernel.of(graph), structure, shapes)
        if specs not in self._recent_inputs and not isinstance(
            next(iter(inputs), None), keras.KerasTensor
        ):
            self._recent_inputs.append(specs)
        # What a function captures may be another tensor next time, so it is traced on every call.
        if key and not captures:
            if len(self._traces) >= _MAX_KEPT_TRACES:
                self._traces.clear()
            self._traces[key] = trace
            self._numbers = self._numbers or CapturedNumbers(self.python)
        return inputs, captures, trace

    def _with_own_gradient(
        self, arguments: Arguments, inputs: list[tf.Tensor], values: list[tf.Tensor], structure: Any
    ) -> list[tf.Tensor]:
        def gradients_of(*flat: list[tf.Tensor]) -> list[Any]:
            upstream, results = (tf.nest.pack_sequence_as(structure, x) for x in flat)
            given = arguments.filled(inputs)
            found = self._gradient(upstream, results, *given.values())  # type: ignore[misc]
            found = list(found) if isinstance(found, list | tuple) else [found]
            unanswered = list(given)[len(found) :]
            if len(found) > len(given) or any(arguments.pick(name, None) for name in unanswered):
                raise wrong_count(self._label, len(given), len(found))
            gradients = {}
            for name, gradient in zip(given, found, strict=False):
                gradients.update(arguments.pick(name, gradient))
            return [gradients[i] for i in range(len(inputs))]

        return with_own_gradient(values, inputs, gradients_of)


def as_kernel(op: str, function: Callable[..., Any]) -> FormulaKernel:
    """For a public op that has no native code of its own."""
    function.__name__ = op
    return FormulaKernel(function)


@functools.cache
def form_as_kernel(op: str) -> FormulaKernel:
    return as_kernel(op, lambda *arguments: ACTIVE_TRACER.get().call(op, *arguments))


def kernel(function: Callable[..., Any]) -> FormulaKernel:
    """Compiles a formula in `gs`, `tf` or `keras.ops` functions into one op, with its gradients."""
    return FormulaKernel(function)
