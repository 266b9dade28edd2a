"""How the states of a loop lie in memory."""

import copy
import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from gradsmith._compiler.graph.ir import Element, Node, Position
from gradsmith._compiler.graph.primitives.common import kind_of
from gradsmith._compiler.graph.scalars import Dynamic, Expr, Extent
from gradsmith._compiler.schedule.costs import MOST_LANES
from gradsmith._compiler.schedule.statements import Buffer
from gradsmith._compiler.schedule.storage import Steps, Storage

# For no, one and more long axes: what is added to each, from the last. That leaves room for a
# vector, and keeps the rows out of each other's sets of the cache.
_PADDINGS = ((), (80,), (16, 1))


class StateBuffers:
    """A row for some nodes' values at each of a few boundaries, with their long axes last.

    The nodes that are updated `in_place` have one row for all boundaries.
    """

    def __init__(
        self,
        scope: Storage,
        nodes: Iterable[Node],
        count: Extent,
        row_of: Callable[[Expr], Expr],
        in_place: Sequence[Node] = (),
        factors: Container[Node] = (),
    ) -> None:
        self._scope, self.row_of, self.in_place = scope, row_of, in_place
        self.buffers: dict[Node, Buffer] = {}
        for node in nodes:
            buffer = self.buffers[node] = scope.temporary(node)
            extents = [1 if node in in_place else count, *self._ordered(node, buffer.extents)]
            long = sum(not scope.space.is_short(extent) for extent in buffer.extents)
            # Without padding, it can be the result or the factor of a product as it lies.
            long *= node not in in_place and node not in factors
            for axis, padding in enumerate(_PADDINGS[min(long, 2)], 1):
                if axis == 1 and long > 1 and isinstance(length := extents[-1], int):
                    spare = -length % MOST_LANES  # Each row then starts on a whole vector.
                    padding = spare + padding * ((length + spare) % (4 * MOST_LANES) == 0)
                extents[-axis] = scope.space.derived("sum", (extents[-axis], padding))
            buffer.extents, buffer.is_state, buffer.is_padded = tuple(extents), True, long > 0

    def with_rows(self, row_of: Callable[[Expr], Expr]) -> "StateBuffers":
        """The same buffers, with another row for each boundary."""
        other = copy.copy(self)
        other.row_of = row_of
        return other

    def _ordered(self, node: Node, entries: Sequence[Any]) -> list[Any]:
        extents, is_short = self._scope.extents(node.shape), self._scope.space.is_short
        return [
            entries[i] for i in sorted(range(node.rank), key=lambda i: not is_short(extents[i]))
        ]

    def position(self, node: Node, boundary: Expr, index: Position) -> Position:
        return self.row_of(boundary), *self._ordered(node, index)

    def read(self, node: Node, boundary: Expr, index: Position) -> Expr:
        position = self.position(node, boundary, index)
        return self._scope.load(self.buffers[node], kind_of(node.dtype), position)

    def write(
        self, boundary: Expr, element: Callable[[Node, Position], Element], but: Sequence[Node] = ()
    ) -> Steps:
        for node, buffer in (x for x in self.buffers.items() if x[0] not in but):
            position = functools.partial(self.position, node, boundary)
            yield from self._scope.fill(buffer, node, functools.partial(element, node), position)

    def copy(self, source: "StateBuffers", boundary: Expr) -> Steps:
        def element(node: Node, index: Position) -> Element:
            yield from ()
            return source.read(node, boundary, index)

        return self.write(boundary, element)

    @property
    def rough_size(self) -> tuple[Extent, ...]:
        """Factors of the size of one row, if no node is longer than the longest."""
        rows = [buffer.extents[1:] for buffer in self.buffers.values()]
        dynamic = max(([n for n in row if isinstance(n, Dynamic)] for row in rows), key=len)
        return *dynamic, sum(math.prod(n for n in row if isinstance(n, int)) for row in rows)
