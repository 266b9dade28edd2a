"""How the op that carries a graph, or a CUDA kernel's loops, is called, derived and compiled."""

import atexit
import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from gradsmith import _cache, _native
from gradsmith._library import PREFIX, raw_op
from gradsmith._portable import is_portable
from gradsmith._toolchains import toolchain_for
from gradsmith.compiler import _autodiff, _format, _plan
from gradsmith.compiler._graph import Graph
from gradsmith.compiler._replay import replay
from gradsmith.compiler.loops import _call as _loops
from gradsmith.compiler.loops import _plan as _loops_plan
from gradsmith.gradients._operation import is_wanted

_run = raw_op("Kernel")


@dataclasses.dataclass(frozen=True)
class Callee:
    """A graph's text, and the types of its outputs and then of its saved values."""

    text: bytes
    types: tuple[tf.DType, ...]
    output_count: int
    input_types: tuple[str, ...]

    @staticmethod
    def of(graph: Graph) -> "Callee":
        types = [node.dtype for node in graph.outputs] + list(map(graph.saved_type, graph.saved))
        return Callee(
            _format.write(graph).encode(),
            tuple(map(tf.as_dtype, types)),
            len(graph.outputs),
            tuple(node.dtype for node in graph.inputs),
        )

    def __call__(
        self, inputs: Sequence[tf.Tensor], label: str, name: str | None = None
    ) -> list[tf.Tensor]:
        if is_portable():
            if _loops.is_call(self.text):
                raise ValueError(
                    f"portable: {label} is CUDA source, which has no form in stock ops"
                )
            return replay(_format.read(self.text, [x.shape.as_list() for x in inputs]), inputs)
        return self.with_saved(inputs, label, name)[: self.output_count]

    def with_saved(
        self, inputs: Sequence[tf.Tensor], label: str, name: str | None = None
    ) -> list[tf.Tensor]:
        return _run(inputs, self.types, self.text, label, name)


@functools.lru_cache(maxsize=256)
def callee_of(text: bytes) -> Callee:
    if not _loops.is_call(text):
        return Callee.of(_format.read(text))
    call = _loops.read(text)
    names = tuple(type.name for type in call.input_types)
    return Callee(
        text, tuple(tf.as_dtype(names[i]) for i in call.outputs), len(call.outputs), names
    )


@functools.lru_cache(maxsize=256)
def _gradient_callee(text: bytes, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Callee:
    if _loops.is_call(text):
        return callee_of(_loops.read(text).gradient(inputs, outputs).write())
    return Callee.of(_autodiff.gradient(_format.read(text), inputs, outputs))


@functools.lru_cache(maxsize=256)
def _tangent_callee(text: bytes, outputs: tuple[int, ...]) -> tuple[Callee, list[int]]:
    call = _loops.read(text)
    tangent, moved = call.tangent([call.sources[i] for i in outputs])
    return callee_of(tangent.write()), moved


def _by_tangent(
    text: bytes,
    label: str,
    tensors: list[tf.Tensor],
    inputs: Sequence[int],
    seeds: dict[int, tf.Tensor],
) -> dict[int, tf.Tensor]:
    """For these inputs of a CUDA kernel's gradient, as `loops/_call.py` derives them."""
    call = _loops.read(text)
    count = len(call.program.parameters)
    callee, moved = _tangent_callee(text, tuple(seeds))
    along = {call.sources[i]: seed for i, seed in seeds.items()}
    tangents = [along[i] if i in along else tf.zeros_like(tensors[i]) for i in moved]
    arguments, upstreams = [*tensors[:count], *tangents, tensors[count]], tensors[count + 1 :]
    gradients: dict[int, tf.Tensor] = {}
    if sources := tuple(i for i in inputs if i < count):
        gradient = _gradient_callee(callee.text, sources, tuple(range(len(upstreams))))
        gradients.update(zip(sources, gradient([*arguments, *upstreams], label), strict=True))
    if len(sources) < len(inputs):
        gradients.update(enumerate(callee(arguments, label), count + 1))
    return gradients


@tf.RegisterGradient(PREFIX + "Kernel")
def _gradient(op: tf.Operation, *upstreams: tf.Tensor | None) -> list[tf.Tensor | None]:
    text, label = op.get_attr("graph"), op.get_attr("label").decode()
    count = callee_of(text).output_count
    # A saved value is only a copy. What depends on it is differentiated through its original.
    outputs = tuple(
        i for i in range(count) if upstreams[i] is not None and op.outputs[i].dtype.is_floating
    )
    inputs = tuple(i for i in range(len(op.inputs)) if is_wanted(op, i))
    gradients: dict[int, tf.Tensor] = {}
    if inputs and outputs:
        saved = map(tf.stop_gradient, op.outputs[count:])
        seeds = [tf.convert_to_tensor(upstreams[i]) for i in outputs]
        label = label if label.startswith("the gradient") else f"the gradient of {label}"
        if _loops.is_call(text) and _loops.read(text).sources:
            by_output = dict(zip(outputs, seeds, strict=True))
            gradients = _by_tangent(text, label, list(op.inputs), inputs, by_output)
        else:
            callee = _gradient_callee(text, inputs, outputs)
            found = callee.with_saved([*op.inputs, *saved, *seeds], label)
            gradients = dict(zip(inputs, found, strict=True))
    return [gradients.get(i) for i in range(len(op.inputs))]


@functools.lru_cache(maxsize=256)
def _output_shapes(
    text: bytes, shapes: tuple[tuple[int | None, ...] | None, ...]
) -> list[list[int]]:
    graph = _format.read(text, shapes)
    outputs = graph.outputs + graph.saved
    return [[-1 if axis.length is None else axis.length for axis in x.shape] for x in outputs]


class _Compiler:
    """What the op calls, from any thread (see core/kernel.h). An unknown length is -1."""

    @staticmethod
    def output_shapes(text: bytes, shapes: list[list[int] | None]) -> list[list[int] | None]:
        if _loops.is_call(text):
            return _loops.read(text).output_shapes(shapes)
        known = (None if s is None else tuple(None if n < 0 else n for n in s) for s in shapes)
        return list(_output_shapes(text, tuple(known)))

    @staticmethod
    def compile(
        text: bytes, shapes: list[list[int]], wanted: list[bool], target: str
    ) -> tuple[str, bytes]:
        if _loops.is_call(text):
            call, toolchain = _loops.read(text), toolchain_for(target, _loops_plan.FLAGS)
            count, generate = len(call.outputs), functools.partial(_loops_plan.generate, call)
        else:
            graph, toolchain = _format.read(text, shapes), toolchain_for(target)
            count = len(graph.outputs + graph.saved)
            generate = functools.partial(_plan.generate, graph)
        if len(wanted) != count:
            raise ValueError(f"the graph does not have {len(wanted)} outputs")
        code = generate(wanted, toolchain.is_cuda)
        return code.plan, bytes(_cache.compiled(code.body, toolchain))


_native.offer_compiler(_Compiler)
atexit.register(_native.offer_compiler, None)
