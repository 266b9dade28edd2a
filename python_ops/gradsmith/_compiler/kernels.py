"""What the op carries: a kernel in either form, behind one interface."""

import abc
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from gradsmith._compiler import formats
from gradsmith._compiler.codegen import launch_plan, nest_plan
from gradsmith._compiler.codegen.executable import Executable
from gradsmith._compiler.graph import autodiff, batching, saving, variants
from gradsmith._compiler.graph.axes import Lengths, known_lengths, lengths_of
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.graph.primitives import custom
from gradsmith._compiler.loops.call import Call

# The shape of each input. None stands for a length, or a whole shape, that is not known.
Shapes: TypeAlias = Sequence[Lengths | None]
Numbers: TypeAlias = tuple[int, ...]

_cached = functools.lru_cache(maxsize=256)
# By their texts, which take long to read: the kernels and the graphs that are still in memory.
_KERNELS: weakref.WeakValueDictionary[bytes, "Kernel"] = weakref.WeakValueDictionary()
_GRAPHS: weakref.WeakValueDictionary[bytes, Graph] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Backward:
    """What a gradient is computed from. To the compiler, a tensor is any object."""

    inputs: Sequence[Any]
    saved: Sequence[Any]
    # By the number of an output.
    upstreams: Mapping[int, Any]
    run: Callable[["Kernel", Sequence[Any]], Sequence[Any]]
    zeros_like: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    text: bytes
    input_types: tuple[str, ...]
    # The types of its results, and then of the values that it saves for its gradient.
    output_types: tuple[str, ...]
    result_count: int
    # Whether it is one of the kernels that `accelerate` has made of a function.
    is_region: bool

    @abc.abstractmethod
    def output_shapes(self, shapes: Shapes) -> Shapes:
        """Raises ValueError if it does not take such inputs."""

    @abc.abstractmethod
    def executable(self, shapes: Shapes, wanted: Sequence[bool], cuda: bool) -> Executable: ...

    @abc.abstractmethod
    def variants(self, shapes: Shapes) -> tuple[Sequence[Shapes], bool]:
        """Shapes whose executables serve all unknown lengths, and whether that list is complete."""

    @abc.abstractmethod
    def gradient(self, inputs: Numbers, outputs: Numbers) -> "Kernel":
        """It takes the inputs of this one, its `kept_outputs`, and the upstream gradients."""

    @property
    def kept_outputs(self) -> Sequence[int]:
        """The numbers of those that its gradient takes."""
        return range(self.result_count, len(self.output_types))

    @property
    def differentiable_outputs(self) -> Sequence[int]:
        """Its results. A saved value is a copy, which is differentiated through its original."""
        return range(self.result_count)

    def backward(self, inputs: Numbers, given: Backward) -> dict[int, Any]:
        """Runs whatever gives the gradients of these inputs."""
        gradient = self.gradient(inputs, tuple(given.upstreams))
        found = given.run(gradient, [*given.inputs, *given.saved, *given.upstreams.values()])
        return dict(zip(inputs, found, strict=True))

    @property
    def has_first_order_only(self) -> bool:
        return False

    @property
    def sizes_input(self) -> int | None:
        """The number of the input that holds the sizes of its launch, which the host reads."""
        return None

    def graph(self, shapes: Shapes | None = None) -> Graph:
        raise NotImplementedError("is CUDA source, which has no form in stock ops")

    def any_graph(self) -> Graph:
        """Its nodes, with the lengths of any call. Others share it, so it must not be changed."""
        return _GRAPHS.get(self.text) or _GRAPHS.setdefault(self.text, self.graph())

    def batched(self, inputs: tuple[bool, ...]) -> tuple["Kernel", list[bool]]:
        """For inputs that have a batch as one more axis or not, and the same of its outputs."""
        raise NotImplementedError("a CUDA kernel takes one item of a batch at a time")


@_cached
def load(text: bytes) -> Kernel:
    """Raises ValueError unless the text is a sound kernel."""
    if kernel := _KERNELS.get(text):
        return kernel
    if isinstance(form := formats.read(text), Graph):
        return GraphKernel.of(_GRAPHS.setdefault(text, form), text)
    return LoopKernel.of(form, text)


class GraphKernel(Kernel):
    @staticmethod
    def of(graph: Graph, text: bytes | None = None) -> "GraphKernel":
        kernel = GraphKernel(
            text or formats.write_graph(graph),
            tuple(node.dtype for node in graph.inputs),
            (*(node.dtype for node in graph.outputs), *graph.saved_types()),
            len(graph.outputs),
            graph.is_region,
        )
        _KERNELS[kernel.text] = kernel
        return kernel

    def graph(self, shapes: Shapes | None = None) -> Graph:
        graph = formats.read(self.text, shapes)
        assert isinstance(graph, Graph)
        return graph

    def output_shapes(self, shapes: Shapes) -> Shapes:
        graph = _GRAPHS[self.text] = self.graph(shapes)
        return [known_lengths(node.shape) for node in graph.outputs + graph.saved]

    def executable(self, shapes: Shapes, wanted: Sequence[bool], cuda: bool) -> Executable:
        return nest_plan.executable(self.graph(shapes), wanted, cuda)

    def variants(self, shapes: Shapes) -> tuple[Sequence[Shapes], bool]:
        ranked = [lengths_of(node.shape) for node in self.graph(shapes).inputs]
        return variants.variants(self.graph, ranked)

    @functools.cached_property
    def has_first_order_only(self) -> bool:
        return custom.has_first_order_only(self.any_graph().nodes)

    @functools.cached_property
    def kept_outputs(self) -> Sequence[int]:
        return [*super().kept_outputs, *saving.reused_outputs(self.graph())]

    @functools.cached_property
    def differentiable_outputs(self) -> Sequence[int]:
        saved = enumerate(self.any_graph().saved, self.result_count)
        return [*super().differentiable_outputs, *(i for i, x in saved if saving.is_cut(x))]

    @_cached
    def _connected(self, inputs: Numbers, outputs: Numbers) -> Numbers:
        return tuple(
            sorted(autodiff.connected_inputs(self.any_graph(), outputs).intersection(inputs))
        )

    def backward(self, inputs: Numbers, given: Backward) -> dict[int, Any]:
        if self.is_region:
            inputs = self._connected(inputs, tuple(given.upstreams))
        return super().backward(inputs, given) if inputs else {}

    @_cached
    def gradient(self, inputs: Numbers, outputs: Numbers) -> Kernel:
        return GraphKernel.of(autodiff.gradient(self.graph(), inputs, outputs))

    @_cached
    def batched(self, inputs: tuple[bool, ...]) -> tuple[Kernel, list[bool]]:
        graph, outputs = batching.batched(self.graph(), inputs)
        return GraphKernel.of(graph), outputs


@dataclasses.dataclass(frozen=True)
class LoopKernel(Kernel):
    call: Call = dataclasses.field(compare=False)

    @staticmethod
    def of(call: Call, text: bytes) -> "LoopKernel":
        types = tuple(type.name for type in call.input_types)
        results = tuple(types[i] for i in call.outputs)
        return LoopKernel(text, types, results, len(results), is_region=False, call=call)

    @property
    def sizes_input(self) -> int:
        return len(self.call.program.parameters)

    def output_shapes(self, shapes: Shapes) -> Shapes:
        return self.call.output_shapes(shapes)

    def executable(self, shapes: Shapes, wanted: Sequence[bool], cuda: bool) -> Executable:
        return launch_plan.executable(self.call, wanted, cuda)

    def variants(self, shapes: Shapes) -> tuple[Sequence[Shapes], bool]:
        return [shapes], True

    @_cached
    def gradient(self, inputs: Numbers, outputs: Numbers) -> Kernel:
        return load(formats.write_loops(self.call.gradient(inputs, outputs)))

    @_cached
    def _tangent(self, outputs: Numbers) -> tuple[Kernel, list[int]]:
        tangent, moved = self.call.tangent([self.call.sources[i] for i in outputs])
        return load(formats.write_loops(tangent)), moved

    def backward(self, inputs: Numbers, given: Backward) -> dict[int, Any]:
        """A gradient is differentiated by way of its program's tangent, as `loops.call` tells."""
        if not self.call.sources:
            return super().backward(inputs, given)
        count, tensors = len(self.call.program.parameters), given.inputs
        tangent, moved = self._tangent(tuple(given.upstreams))
        along = {self.call.sources[i]: direction for i, direction in given.upstreams.items()}
        directions = [along[i] if i in along else given.zeros_like(tensors[i]) for i in moved]
        arguments, upstreams = [*tensors[:count], *directions, tensors[count]], tensors[count + 1 :]
        gradients: dict[int, Any] = {}
        if parameters := tuple(i for i in inputs if i < count):
            inner = dataclasses.replace(
                given, inputs=arguments, upstreams=dict(enumerate(upstreams))
            )
            gradients |= tangent.backward(parameters, inner)
        if len(parameters) < len(inputs):
            gradients.update(enumerate(given.run(tangent, arguments), count + 1))
        return gradients
