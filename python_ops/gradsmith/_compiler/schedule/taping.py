"""Chooses the values of a step that a tape holds, so that a gradient need not compute them again.

v0 = MatrixProduct(h, w)
v1 = StockSigmoid(v0[:, :8])       # Taped, since its gradient reads only this.
v2 = Gelu(v0[:, 8:])               # Its gradient reads the slice, so that is taped.
v3 = StockTanh(Multiply(v1, v2))   # Computed again, since all that it needs is there.
"""

from collections.abc import Collection, Iterable, Sequence

from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.pointwise import Elementwise
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.scalars import reachable
from gradsmith._compiler.schedule import costs


def _is_costly_formula(node: Node) -> bool:
    is_formula = isinstance(node.primitive, Elementwise) and node.is_floating
    return is_formula and costs.formula_cost(node.primitive.name) == costs.COSTLY


def last_costly_values(step: Sequence[Node], sums: Collection[Node], read: set[Node]) -> list[Node]:
    """`sums` are the step's `costly_sums`, and `read` the nodes that its gradient reads."""
    derived = set(sums)
    for node in step:
        if derived.intersection(node.operands[node.primitive.reads]):
            derived.add(node)

    def nearest(nodes: Iterable[Node], ends: Collection[Node]) -> set[Node]:
        def sources(node: Node) -> Iterable[Node]:
            return () if node in ends else derived.intersection(node.operands[node.primitive.reads])

        return {x for x in reachable(derived.intersection(nodes), sources) if x in ends}

    costly = {*sums, *filter(_is_costly_formula, derived)}
    taped = nearest(read, costly)
    products = {x for x in sums if isinstance(x.primitive, MatrixProduct)}
    for node in reversed(step):
        if node in taped and nearest([node], (others := taped - {node}) | products) <= others:
            taped = others
    return [node for node in step if node in taped]
