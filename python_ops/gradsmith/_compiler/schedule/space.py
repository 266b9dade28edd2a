"""The extents of a graph's axes in one specialisation, and the loops that run over them."""

import itertools
from collections.abc import Iterable

from gradsmith._compiler.graph.axes import SHORT, Axis, Shape
from gradsmith._compiler.graph.ir import Graph, Node, Position
from gradsmith._compiler.graph.primitives.movement import Index, Join
from gradsmith._compiler.graph.primitives.reductions import ArgTopK
from gradsmith._compiler.graph.scalars import Builder, Dynamic, Expr, Extent

MAX_LENGTHS = 64  # Frame::kMaxLengths
# An axis whose elements are named one by one is unrolled up to this length, and the axes of one
# tensor up to this many elements.
MAX_LISTED, MAX_UNROLLED = 128, 256


def _listed_lengths(node: Node) -> list[int | None]:
    """Of the axes that this node takes apart or puts together."""
    if isinstance(node.primitive, Join):
        return [node.shape[node.primitive.axis].length]
    if isinstance(node.primitive, ArgTopK):
        return [node.primitive.k]
    if isinstance(node.primitive, Index):
        entries = [entry for entry in node.primitive.key if entry is not None]
        axes = zip(node.operands[0].shape, entries, strict=True)
        return [axis.length for axis, entry in axes if isinstance(entry, int)]
    return []


class Space:
    def __init__(self, graph: Graph, builder: Builder) -> None:
        self._builder = builder
        roots = dict.fromkeys(axis.root for node in graph.inputs for axis in node.shape)
        free = [root for root in roots if not root.fixed]
        if len(free) > MAX_LENGTHS:
            raise ValueError(f"a kernel may have at most {MAX_LENGTHS} independent lengths")
        self._symbols = {root: Dynamic(number) for number, root in enumerate(free)}
        self.bounds = [(root.least, root.most) for root in free]
        builder.positive.update(self._symbols[root] for root in free if root.least > 0)
        listed = {length for node in graph.nodes for length in _listed_lengths(node)}
        self._short = {*range(SHORT + 1), *(n for n in listed if n and n <= MAX_LISTED)}

    def extent(self, axis: Axis) -> Extent:
        root = axis.root
        if not root.fixed:
            return self._symbols[root]
        if root.length is None:
            raise ValueError("the code depends on a length that was not known in the latest call")
        return root.length

    def extents(self, shape: Shape) -> tuple[Extent, ...]:
        return tuple(map(self.extent, shape))

    def unrolled(self, extents: tuple[Extent, ...]) -> set[int]:
        axes, elements = set(), 1
        for axis, extent in reversed(list(enumerate(extents))):
            if (
                isinstance(extent, int)
                and extent in self._short
                and elements * extent <= MAX_UNROLLED
            ):
                axes.add(axis)
                elements *= extent
        return axes

    def variable(self, extent: Extent, taken: Iterable[Expr]) -> Expr:
        return self._builder.variable((extent,), "outer", taken)

    def cover(self, extents: tuple[Extent, ...]) -> tuple[Position, list[Position]]:
        """Loops over the long axes, and under them a position for each element of the others."""
        unrolled = self.unrolled(extents)
        loops: list[Expr] = []
        choices = []
        for axis, extent in enumerate(extents):
            if isinstance(extent, int) and axis in unrolled:
                choices.append([self._builder.constant(i) for i in range(extent)])
            else:
                loops.append(self.variable(extent, loops))
                choices.append(loops[-1:])
        return tuple(loops), list(itertools.product(*choices))

    def cover_flat(self, extents: tuple[Extent, ...]) -> tuple[Expr, Position] | None:
        """One loop over all the elements, if that is another cover than the usual one."""
        spanning = tuple(extent for extent in extents if extent != 1)
        if len(spanning) < 2 or 0 in spanning or len(self.unrolled(spanning)) == len(spanning):
            return None
        loop = self._builder.variable(spanning, "outer")
        entries, zero = iter(self._builder.unravel(loop, spanning)), self._builder.constant(0)
        return loop, tuple(zero if extent == 1 else next(entries) for extent in extents)
