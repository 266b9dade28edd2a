"""Puts kernels into the graph that is being traced, in the place of its regions.

Only edges change: whatever read a region's tensor now reads the kernel's. So every op that is left
keeps its gradient, its device and its place in the order of effects. The ops of a region are left
with no reader, and TensorFlow drops them before it runs the function.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import costs, sparsity
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.frontends.tensorflow.folding import is_small_integer
from gradsmith._compiler.frontends.tensorflow.forwarding import forward_values
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tensorflow.lengths import Prover
from gradsmith._compiler.frontends.tensorflow.partition import MAX_OPS, Left, Partition, Survey
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.kernels import GraphKernel
from gradsmith._compiler.schedule.space import MAX_LENGTHS
from gradsmith._tf import complex_tensors, graphs, kernel_op
from gradsmith._tf.control_flow import usual_case_of
from gradsmith._tf.fallback import Net


@dataclasses.dataclass(eq=False)
class Region:
    ops: list[tf.Operation]
    # The ops of earlier regions that its gradients compute again.
    recomputed: list[tf.Operation]
    importer: Importer
    # By their `ref()`.
    outputs: dict[object, tf.Tensor] = dataclasses.field(default_factory=dict)
    # Once it has taken the place of the ops.
    kernel: tf.Operation | None = None

    @property
    def computed(self) -> list[tf.Operation]:
        return self.recomputed + self.ops


def _worth_keeping(region: Region) -> set[tf.Operation]:
    """The recomputed ops that are costly, and whose results are small and are read."""
    costly = list(filter(costs.is_worth_keeping, region.recomputed))
    if not costly:
        return set()
    graph, value = region.importer.tracer.graph, region.importer.value
    read = graph.readers(value(y).node for op in region.ops for y in op.outputs)
    results = ((op, value(y).node) for op in costly for y in op.outputs)
    return {op for op, node in results if node in read and not graph.is_broadcast(node.shape)}


def _has_too_many_lengths(region: Region) -> bool:
    axes = {x.root for node in region.importer.tracer.graph.nodes for x in node.shape}
    return sum(not axis.fixed for axis in axes) > MAX_LENGTHS


class Plan:
    """What becomes of each op that the outputs of a graph, or its effects, depend on."""

    def __init__(self, graph: tf.Graph, outputs: Sequence[tf.Tensor]) -> None:
        self.ops, self._outputs = graph.get_operations(), list(outputs)
        self.regions: list[Region] = []
        self.left: dict[tf.Operation, Left] = {}
        self._region_of: dict[tf.Operation, Region] = {}
        # The ops that TensorFlow will run.
        self._kept: list[tf.Operation] = []
        self.is_too_large = len(self.ops) > MAX_OPS
        if not self.is_too_large:
            forward_values(graph, outputs)
            survey = self._survey = Survey(graph)
            self.ops = survey.ops
            sparse = sparsity.on_sparse_paths(self.ops, survey.sources, outputs)
            survey.leave(sparse, Left("has a sparse gradient"))
            comparisons = list(filter(Prover().may_compare_shapes, survey.needs))
            survey.leave(
                comparisons, Left("may meet shapes that differ, and then gives one boolean")
            )
            if graphs.is_under_xla(graph):
                shapes = [op for op in survey.needs if all(map(is_small_integer, op.inputs))]
                survey.leave(shapes, Left("may give a shape, which XLA must work out itself"))
            self._make_regions(Partition(survey, survey.live(outputs)))
            self._find_outputs()

    def with_inner(self) -> list["Plan"]:
        """This, and the plans for the bodies and branches that it leaves, at any depth."""
        inner = (plan for why in self.left.values() for plan in why.inside)
        return [self, *(one for plan in inner for one in plan.with_inner())]

    @property
    def compiles_anything(self) -> bool:
        plans = self.with_inner()
        left = (op for plan in plans for op in plan.left)
        return any(x.regions for x in plans) or any(
            costs.is_ours(op) or usual_case_of(op) for op in left
        )

    def _make_regions(self, partition: Partition) -> None:
        self.left, constants = partition.left, self._without_gradient()
        stored = partition.stored(self._outputs)
        for ops in partition.regions:
            try:
                region = self._imported(partition, ops, constants, stored)
                # As with the many variables of a large model. Their lengths are then compiled in.
                fixes_lengths = _has_too_many_lengths(region)
                if (kept := _worth_keeping(region)) or fixes_lengths:
                    stored |= kept
                    region = self._imported(partition, ops, constants, stored, fixes_lengths)
                if _has_too_many_lengths(region):
                    raise Unsupported(f"is in a region with over {MAX_LENGTHS} independent lengths")
            except Unsupported as lack:
                self.left.update(dict.fromkeys(ops, Left(str(lack), is_lack=True)))
            else:
                self.regions.append(region)
                self._region_of.update(dict.fromkeys(ops, region))

    def _imported(
        self,
        partition: Partition,
        ops: list[tf.Operation],
        constants: frozenset[tf.Operation],
        stored: set[tf.Operation],
        fixes_lengths: bool = False,
    ) -> Region:
        importer = Importer(self._survey.folds, constants, fixes_lengths=fixes_lengths)
        region = Region(ops, partition.recomputed(ops, stored), importer)
        for tensor in partition.inputs(region.computed):
            importer.input(tensor)
        for op in region.computed:
            try:
                importer.run(op)
            except Unsupported as lack:
                raise Unsupported(f"is beside a {op.type} that {lack}") from None
        return region

    def _without_gradient(self) -> frozenset[tf.Operation]:
        """The ops that no gradient need reach, since they lead to no real input or variable."""
        active: set[tf.Operation] = set()
        for op in self.ops:
            carries = any(map(graphs.is_differentiable, op.outputs))
            is_fed = (
                op in self._survey.sources
                or graphs.has_effects(op)
                or any(x.op in active for x in op.inputs)
            )
            if carries and is_fed and op.type != "StopGradient":
                active.add(op)
        return frozenset(self.ops) - active

    def _find_outputs(self) -> None:
        """From the results back, with each region as one op."""
        tensors, steps = list(self._outputs), list(filter(graphs.has_effects, self.ops))
        seen: set[tf.Operation | Region] = set()
        while tensors or steps:
            for tensor in (x for x in tensors if self._survey.static(x) is None):
                steps.append(tensor.op)
                if region := self._region_of.get(tensor.op):
                    region.outputs[tensor.ref()] = tensor
            tensors = []
            while steps:
                if (step := self._region_of.get(op := steps.pop(), op)) not in seen:
                    seen.add(step)
                    tensors += step.importer.inputs if isinstance(step, Region) else op.inputs
                    steps += self._waits_for(step.computed if isinstance(step, Region) else [op])
        self.regions = [region for region in self.regions if region.outputs]
        self._kept = [op for op in self.ops if op in seen]
        self.left = {op: why for op, why in self.left.items() if op in seen}

    def _waits_for(self, ops: Sequence[tf.Operation]) -> list[tf.Operation]:
        """An op of a region has no effect, so waiting for it means waiting for what it does."""
        found: dict[tf.Operation, None] = {}
        pending = list(ops)
        while pending:
            for op in self._survey.waits_for(pending.pop()):
                if op not in found and op in self._region_of:
                    pending.append(op)
                found[op] = None
        return [op for op in found if op not in self._region_of]

    def apply(self, net: Net) -> list[tf.Tensor]:
        """Changes the graph, and returns the new outputs. No edge changes until all is built."""
        replacements: dict[object, tf.Tensor] = {}

        def replacement(tensor: tf.Tensor) -> tf.Tensor:
            # A folded shape must not keep alive the tensor that it was read from.
            value = self._survey.static(tensor)
            if value is not None and (tensor.op.type != "Const" or tensor.op.control_inputs):
                return tf.constant(value, tensor.dtype)
            return replacements.get(tensor.ref(), tensor)

        if not self.regions:
            return list(self._outputs)
        for region in self.regions:
            inputs = list(map(replacement, region.importer.inputs))
            with (
                tf.device(region.ops[0].device),
                tf.control_dependencies(self._waits_for(region.computed)),
            ):
                kernel = net.cover(GraphKernel.of(graph_of(region)))
                parts = kernel_op.run(kernel, complex_tensors.split(inputs), net.label)
                results = complex_tensors.joined(parts, region.outputs.values())
            region.kernel = parts[0].op
            for (key, tensor), result in zip(region.outputs.items(), results, strict=True):
                result.set_shape(tensor.shape)
                replacements[key] = result
        for op in self._kept:
            graphs.rewire(op, list(map(replacement, op.inputs)), self._waits_for([op]))
        return list(map(replacement, self._outputs))


def graph_of(region: Region) -> Graph:
    graph = region.importer.graph(region.outputs.values())
    graph.is_region = True
    return graph
