"""A graph for a whole batch, from that for one item. Batched values gain a first axis.

With x0 batched and x1 shared by all items:

    def kernel(x0, x1):                         def kernel(x0, x1):
        v0 = Multiply(x0, x1)            ->         v0 = Multiply(x0, x1)
        v1 = ReduceSum(v0, axes=(0,))               v1 = ReduceSum(v0, axes=(1,))
        return v1                                   return v1
"""

from collections.abc import Sequence

from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.movement import ALL, BroadcastLike, Index
from gradsmith._compiler.graph.primitives.sources import Iota


def batched(source: Graph, inputs: Sequence[bool]) -> tuple[Graph, list[bool]]:
    """The graph for inputs that are batched or not, and the same of its outputs."""
    batch = _Batch(source, inputs)
    for node in source.needed():
        if node in batch.values:
            continue
        if any(map(batch.is_batched, node.operands)):
            batch.values[node] = node.primitive.batch(batch, node)
        else:
            batch.values[node] = batch.graph.add(node.primitive, *map(batch.value, node.operands))
    batch.graph.outputs = list(map(batch.value, source.outputs))
    batch.graph.is_region = source.is_region
    batch.graph.saved = list(map(batch.value, source.saved))
    return batch.graph, list(map(batch.is_batched, source.outputs + source.saved))


class _Batch:
    """See `ir.Batch`."""

    def __init__(self, source: Graph, inputs: Sequence[bool]) -> None:
        self.graph = Graph()
        self.values = {
            node: self.graph.input(node.dtype, [None] * (node.rank + is_batched))
            for node, is_batched in zip(source.inputs, inputs, strict=True)
        }
        self._items = Iota(0)(self.graph.inputs[inputs.index(True)])

    def value(self, node: Node) -> Node:
        return self.values[node]

    def is_batched(self, node: Node) -> bool:
        return self.values[node].rank > node.rank

    def batched(self, node: Node) -> Node:
        if self.is_batched(node):
            return self.values[node]
        return BroadcastLike()(self.values[node], self.padded(self._items, node.rank + 1))

    def padded(self, x: Node, rank: int) -> Node:
        new = (None,) * (rank - x.rank)
        return Index((ALL, *new, *[ALL] * (x.rank - 1)))(x) if new else x
