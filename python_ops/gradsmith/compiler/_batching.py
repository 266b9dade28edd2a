"""A graph for a whole batch, from that for one item. A stacked value gains a first axis."""

import functools
from typing import Any

from gradsmith.compiler import _format
from gradsmith.compiler._graph import Graph, Node
from gradsmith.compiler._op import Callee
from gradsmith.compiler._primitives import COMPARISONS, FORMULAS, INTEGER_FORMULAS, WHOLE

_BROADCASTING = {*FORMULAS, *INTEGER_FORMULAS, *COMPARISONS, "Gradient", "BroadcastLike"}
_BROADCASTING |= {"And", "Or", "Not", "Where", "Rarely", "Cast", "StopGradient"}

# How the attributes that count axes make room for one more.
_SHIFTS: dict[str, Any] = {
    **dict.fromkeys(["axis", "batch_dims", "start"], lambda axis: axis + 1),
    "axes": lambda axes: tuple(axis + 1 for axis in axes),
    "order": lambda order: (0, *(axis + 1 for axis in order)),
    "key": lambda key: (WHOLE, *key),
}


@functools.lru_cache(maxsize=256)
def batched(text: bytes, stacked: tuple[bool, ...]) -> tuple[Callee, list[bool]]:
    """The graph for inputs that are `stacked` or not, and the same of its outputs."""
    source = _format.read(text)
    batch = _Batch(source, stacked)
    for node in source.needed():
        if node not in batch.values:
            batch.values[node] = batch.convert(node)
    batch.graph.outputs = [batch.values[node] for node in source.outputs]
    batch.graph.saved = [batch.values[node] for node in source.saved]
    return Callee.of(batch.graph), list(map(batch.is_stacked, source.outputs + source.saved))


class _Batch:
    def __init__(self, source: Graph, stacked: tuple[bool, ...]) -> None:
        self.graph = Graph()
        self._add = self.graph.add
        # For each node of the source, its counterpart.
        self.values = {
            node: self.graph.input(node.dtype, [None] * (len(node.shape) + more))
            for node, more in zip(source.inputs, stacked, strict=True)
        }
        self._items = self._add("Positions", self.graph.inputs[stacked.index(True)], axis=0)

    def is_stacked(self, node: Node) -> bool:
        return len(self.values[node].shape) > len(node.shape)

    def _padded(self, x: Node, rank: int) -> Node:
        """With new axes behind the batch, up to this rank."""
        new = (None,) * (rank - len(x.shape))
        return self._add("Index", x, key=(WHOLE, *new, *[WHOLE] * (len(x.shape) - 1))) if new else x

    def _stacked(self, node: Node) -> Node:
        """A value that all items share is broadcast, which stores nothing."""
        if self.is_stacked(node):
            return self.values[node]
        like = self._padded(self._items, len(node.shape) + 1)
        return self._add("BroadcastLike", self.values[node], like)

    def convert(self, node: Node) -> Node:
        op, operands, attributes = node.op, node.operands, node.attributes
        if not any(map(self.is_stacked, operands)):
            return self._add(op, *(self.values[x] for x in operands), **attributes)
        if op in _BROADCASTING:
            rank = len(node.shape) + 1
            aligned = (self._padded(self.values[x], rank * self.is_stacked(x)) for x in operands)
            return self._add(op, *aligned, **attributes)
        shifted = {
            name: _SHIFTS[name](x) if name in _SHIFTS else x for name, x in attributes.items()
        }
        special = {
            "SumLike": self._sum_like,
            "Search": self._search,
            "Gather": self._gather,
            "ScatterAdd": self._scatter_add,
        }
        if op in special:
            return special[op](*operands, **shifted)  # type: ignore[operator]
        return self._add(op, *map(self._stacked, operands), **shifted)

    def _sum_like(self, x: Node, like: Node) -> Node:
        padded = self._padded(self._stacked(like), len(x.shape) + 1)
        key = (WHOLE, *[0] * (len(x.shape) - len(like.shape)), *[WHOLE] * len(like.shape))
        total = self._add("SumLike", self._stacked(x), padded)
        return self._add("Index", total, key=key) if 0 in key else total

    def _search(self, sequence: Node, values: Node, right: bool) -> Node:
        if len(sequence.shape) > 1:
            return self._add("Search", self._stacked(sequence), self._stacked(values), right=right)
        if not self.is_stacked(sequence):
            return self._add("Search", self.values[sequence], self.values[values], right=right)
        # Each value gets a row of its own, in its item's sequence.
        whole = (WHOLE,) * (len(values.shape) + 1)
        rows = self._add("Index", self._stacked(values), key=(*whole, None))
        padded = self._padded(self.values[sequence], len(rows.shape))
        found = self._add("Search", self._add("BroadcastLike", padded, rows), rows, right=right)
        return self._add("Index", found, key=(*whole, 0))

    def _gather(self, params: Node, indices: Node, fill: Node | None = None, **axes: int) -> Node:
        table, places = self._stacked(params), self._stacked(indices)
        if fill is None or not self.is_stacked(fill):
            return self._add("Gather", table, places, *[self.values[fill]] if fill else [], **axes)
        # A gather takes one fill for all items, so each item's own is put in afterwards.
        no, yes = (self._add("Constant", dtype="bool", value=value) for value in (0, 1))
        missing = self._add("Gather", self._add("BroadcastLike", no, table), places, yes, **axes)
        found = self._add("Gather", table, places, self._add("Cast", no, dtype=fill.dtype), **axes)
        return self._add("Where", missing, self._padded(self.values[fill], len(found.shape)), found)

    def _scatter_add(self, updates: Node, indices: Node, ruler: Node, **attributes: Any) -> Node:
        steps = self._add("Positions", self.values[ruler], axis=int(self.is_stacked(ruler)))
        operands = self._stacked(updates), self._stacked(indices), steps
        return self._add("ScatterAdd", *operands, **attributes)
