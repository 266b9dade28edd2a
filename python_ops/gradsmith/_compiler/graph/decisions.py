"""Finds the values that must have the same bits wherever they are computed.

    v0 = ReduceSum(Square(Subtract(x0, x1)), axes=(2,))
    return Equal(v0, ReduceMin(v0, axes=(1,)))

`v0` is too large to store, so it is computed once for the minimum and again for the comparison.
A *decision* (a comparison, a search, a rounding or a kink) turns a difference in the last bit into
another answer. So all that flows into one is *pinned*: no schedule may fuse its products with its
sums, or add its terms in an order of its own. The rule reads only the flow of data, so a kernel and
its gradient agree on it.
"""

from gradsmith._compiler.graph.axes import is_short
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.reductions import ReduceSum
from gradsmith._compiler.graph.scalars import reachable


def is_summed_once(node: Node) -> bool:
    """Whether it is a sum that gets a buffer, which all uses read and the gradient is handed."""
    if not isinstance(node.primitive, ReduceSum) or node.graph.is_broadcast(node.shape):
        return False
    return not all(is_short(node.operands[0].shape[axis]) for axis in node.primitive.axes)


def pinned_nodes(graph: Graph) -> set[Node]:
    nodes = graph.readers(graph.outputs + graph.saved)

    def sources(node: Node) -> list[Node]:
        read = () if is_summed_once(node) else node.operands[node.primitive.reads]
        return [x for x in read if x.is_floating]

    seen = (x for node in nodes for x in node.primitive.decides_on(node) if x.is_floating)
    return set(reachable(seen, sources))
