"""Reverse mode: the gradient of a graph, as another graph.

    def kernel(x0):              def kernel(x0, x1):  # x1 is the upstream gradient.
        v0 = Sin(x0)      ->         v0 = Sin(x0)
        return v0                    v1 = EnsureShape(x1, v0)
                                     v2 = Cos(x0)
                                     v3 = Up(v1, v2)
                                     return v3

The new graph computes the values again, and lowering drops those that it does not read. It holds
for all lengths, as the first does: which axes were broadcast is found out only when it is compiled.
"""

import collections
import functools
from collections.abc import Sequence

from gradsmith._compiler.graph.axes import is_short
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.custom import CustomGradient, Upstream
from gradsmith._compiler.graph.primitives.indexing import ScatterAdd
from gradsmith._compiler.graph.primitives.movement import zeros_like
from gradsmith._compiler.graph.primitives.pointwise import (
    Elementwise,
    ElementwiseGradient,
    EnsureShape,
    StraightThrough,
)
from gradsmith._compiler.graph.primitives.reductions import ArgTopK, Reduce


def gradient(source: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """The gradients of these inputs, for upstream gradients of these outputs.

    The new graph takes the inputs of `source`, then its saved values, then the upstream gradients.
    """
    graph = Graph()
    graph.is_region = source.is_region

    def input_like(node: Node, dtype: str | None = None) -> Node:
        return graph.input(dtype or node.dtype, [None] * node.rank)

    values = {node: input_like(node) for node in source.inputs}
    copies = {node: input_like(node, source.saved_type(node)) for node in source.saved}
    upstreams = [input_like(source.outputs[i]) for i in outputs]
    for node in source.needed():
        if node not in values:
            again = graph.add(node.primitive, *(values[x] for x in node.operands))
            values[node] = node.primitive.for_differentiation(again)
        if node in copies:
            values[node] = StraightThrough()(values[node], copies[node])

    variables = [values[source.inputs[i]] for i in inputs]
    results = [values[source.outputs[i]] for i in outputs]
    seeds = [(y, EnsureShape()(d, y)) for y, d in zip(results, upstreams, strict=True)]
    found = _backpropagate(graph, seeds, set(variables))
    graph.outputs = [found[x] if x in found else zeros_like(x) for x in variables]
    return graph


def connected_inputs(graph: Graph, outputs: Sequence[int]) -> set[int]:
    """Those that a gradient of these outputs can reach."""
    reached = {graph.outputs[i] for i in outputs}
    for node in reversed(graph.nodes):
        if node in reached and node.is_floating:
            # The gradient formula stands for a derivative, which `gradient` puts in its place.
            is_formula = isinstance(node.primitive, ElementwiseGradient)
            numbers = node.primitive.differentiable_operands(node)
            reached.update(node.operands if is_formula else (node.operands[i] for i in numbers))
    return {i for i, node in enumerate(graph.inputs) if node in reached}


def _backpropagate(
    graph: Graph, seeds: list[tuple[Node, Node]], active: set[Node]
) -> dict[Node, Node]:
    """The gradient of each node that depends on an active one, and that a seed depends on."""

    def active_operands(node: Node) -> list[int]:
        numbers = node.primitive.differentiable_operands(node)
        return [i for i in numbers if node.operands[i] in active]

    nodes = graph.needed(node for node, _ in seeds)
    for node in nodes:
        if node.is_floating and active_operands(node):
            active.add(node)
    terms: dict[Node, list[Node]] = collections.defaultdict(list)
    found: dict[Node, Node] = {}
    for node, seed in seeds:
        terms[node].append(seed)
    for node in (node for node in reversed(nodes) if node in terms):
        # Scatters go first, so that they can share a buffer.
        ordered = sorted(terms[node], key=lambda term: not isinstance(term.primitive, ScatterAdd))
        found[node] = functools.reduce(Elementwise("Add"), ordered)
        for i in active_operands(node):
            terms[node.operands[i]].append(node.primitive.gradient(node, found[node], i))
    return found


def worth_saving(graph: Graph) -> list[Node]:
    """The results of long reductions, where the gradient would need them and they are small."""
    nodes = graph.needed(graph.outputs)
    read = (x for node in nodes if not node.primitive.is_linear for x in node.operands)
    used = set(graph.needed(read))
    # What a custom gradient makes of its upstream has no value yet.
    pending: set[Node] = set()
    for node in nodes:
        inherits = not isinstance(node.primitive, CustomGradient) and pending.intersection(
            node.operands
        )
        if inherits or isinstance(node.primitive, Upstream):
            pending.add(node)
    used -= pending

    def is_long_reduction(node: Node) -> bool:
        if isinstance(node.primitive, Reduce):
            axes, kept = node.primitive.axes, node.shape
        elif isinstance(node.primitive, ArgTopK):
            axes, kept = (-1,), node.shape[:-1]
        else:
            return False
        is_long = not all(is_short(node.operands[0].shape[axis]) for axis in axes)
        return is_long and not graph.is_product(kept)

    return [node for node in nodes if node in used and is_long_reduction(node)]
