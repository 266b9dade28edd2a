"""A kernel as a graph of primitives on tensors."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from gradsmith.compiler import _primitives
from gradsmith.compiler._axes import Axis, Lengths, Shape, fits_within, settle_last_axis

MAX_RANK = 32
# Gradients of high order are many times as large as what a user may write.
MAX_NODES = 200_000


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    graph: "Graph"
    number: int
    op: str
    operands: tuple["Node", ...]
    attributes: dict[str, Any]
    dtype: str
    shape: Shape

    @property
    def is_floating(self) -> bool:
        return self.dtype in _primitives.FLOATS


class Graph:
    """Nodes in an order in which they can be computed. Equal nodes are made once.

    It holds ranks but no lengths, apart from those that its author wrote. The lengths in its
    shapes belong to the one call for which it was built, or read from its text.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        # Results of reductions, which are further outputs so that the gradient need not redo them.
        self.saved: list[Node] = []
        self._known: dict[tuple[Any, ...], Node] = {}

    def input(self, dtype: str, lengths: Lengths) -> Node:
        shape = tuple(Axis(length) for length in lengths)
        settle_last_axis(shape)
        self.inputs.append(self._append("Input", (), {}, dtype, shape))
        return self.inputs[-1]

    def add(self, op: str, *operands: Node, **attributes: Any) -> Node:
        key = (op, operands, *sorted(attributes.items()))
        if key not in self._known:
            dtype, shape = _primitives.RULES[op](*operands, **attributes)
            self._known[key] = self._append(op, operands, attributes, dtype, shape)
        return self._known[key]

    def _append(
        self,
        op: str,
        operands: tuple[Node, ...],
        attributes: dict[str, Any],
        dtype: str,
        shape: Shape,
    ) -> Node:
        if len(shape) > MAX_RANK:
            raise ValueError(f"tensors may have at most {MAX_RANK} axes")
        if len(self.nodes) == MAX_NODES:
            raise ValueError(f"a kernel or its gradient may have at most {MAX_NODES:,} nodes")
        self.nodes.append(Node(self, len(self.nodes), op, operands, attributes, dtype, shape))
        return self.nodes[-1]

    @property
    def compute_type(self) -> str:
        """The one type in which all its real numbers are computed."""
        wide = any(node.dtype == "float64" for node in [*self.inputs, *self.needed()])
        return "float64" if wide else "float32"

    def saved_type(self, node: Node) -> str:
        """A saved value is not rounded."""
        return self.compute_type if node.is_floating else "int64"

    def needed(self, roots: Iterable[Node] | None = None) -> list[Node]:
        """The nodes that these, or else all outputs, depend on, in order."""
        found = set([*self.outputs, *self.saved] if roots is None else roots)
        for node in reversed(self.nodes):
            if node in found:
                found.update(node.operands)
        return [node for node in self.nodes if node in found]

    def is_product(self, shape: Shape) -> bool:
        """Whether a tensor of this shape could be far larger than any input or output."""
        return not fits_within(shape, [node.shape for node in [*self.inputs, *self.outputs]])
