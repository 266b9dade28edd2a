"""A graph for a whole batch, from that for one item. Batched values gain a first axis.

With x0 batched and x1 shared by all items:

    def kernel(x0, x1):                         def kernel(x0, x1):
        v0 = Multiply(x0, x1)            ->         v0 = Multiply(x0, x1)
        v1 = ReduceSum(v0, axes=(0,))               v1 = ReduceSum(v0, axes=(1,))
        return v1                                   return v1
"""

from collections.abc import Sequence

from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.control import At, Loop
from gradsmith._compiler.graph.primitives.movement import ALL, BroadcastLike, Index
from gradsmith._compiler.graph.primitives.sources import Iota


def batched(source: Graph, inputs: Sequence[bool]) -> tuple[Graph, list[bool]]:
    """The graph for inputs that are batched or not, and the same of its outputs."""
    graph = Graph()
    values = {
        node: graph.input(node.dtype, [None] * (node.rank + is_batched), source.is_open(node))
        for node, is_batched in zip(source.inputs, inputs, strict=True)
    }
    batch = _Batch(Iota(0)(graph.inputs[inputs.index(True)]), values)
    batch.add(source.needed())
    graph.outputs = list(map(batch.value, source.outputs))
    graph.is_region = source.is_region
    graph.saved = list(map(batch.value, source.saved))
    return graph, list(map(batch.is_batched, source.outputs + source.saved))


def over_steps(step: Node, results: Sequence[Node]) -> list[Node]:
    """Their values in all steps at once, for a loop that has no states."""
    steps = {step}
    body: list[Node] = []
    for node in reversed(step.graph.needed(results)):
        if node.steps & steps:
            body.insert(0, node)
            steps.update(node.operands[:1] if isinstance(node.primitive, Loop) else ())
    rows = (x for x in body if isinstance(x.primitive, At) and x.operands[1] is step)
    positions = Iota(0)(*step.operands)
    batch = _Batch(positions, {step: positions} | {x: x.operands[0] for x in rows})
    batch.add(body)
    return list(map(batch.batched, results))


class _Batch:
    """See `ir.Batch`."""

    def __init__(self, items: Node, values: dict[Node, Node]) -> None:
        self._items, self._values = items, values

    def add(self, nodes: Sequence[Node]) -> None:
        graph = self._items.graph
        for node in (node for node in nodes if node not in self._values):
            if node.primitive.is_always_batched or any(map(self.is_batched, node.operands)):
                self._values[node] = node.primitive.batch(self, node)
            else:
                self._values[node] = graph.add(node.primitive, *map(self.value, node.operands))

    def value(self, node: Node) -> Node:
        return self._values.get(node, node)

    def is_batched(self, node: Node) -> bool:
        return self.value(node).rank > node.rank

    def batched(self, node: Node) -> Node:
        if self.is_batched(node):
            return self.value(node)
        return BroadcastLike()(self.value(node), self.padded(self._items, node.rank + 1))

    def padded(self, x: Node, rank: int) -> Node:
        new = (None,) * (rank - x.rank)
        return Index((ALL, *new, *[ALL] * (x.rank - 1)))(x) if new else x
