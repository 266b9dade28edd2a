"""The state of lowering: the buffers that nodes have got, and the statements that fill them."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeAlias

from gradsmith._compiler.graph.axes import Axis, Shape
from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.decisions import pinned_nodes
from gradsmith._compiler.graph.edits import Version
from gradsmith._compiler.graph.ir import Element, Graph, Node, Position
from gradsmith._compiler.graph.primitives.common import kind_of
from gradsmith._compiler.graph.scalars import Expr, Extent, Kind, reachable
from gradsmith._compiler.schedule.flattening import with_offsets
from gradsmith._compiler.schedule.space import Space
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Entry,
    Measure,
    Product,
    Repeat,
    Routine,
    Statement,
)

# Like an Element, but it may give anything.
Steps: TypeAlias = Generator[tuple[Node, Position], Expr, Any]


def requested(node: Node, index: Position) -> Element:
    return (yield node, index)


class Body:
    """What is lowered for the whole kernel, or for each step of a Repeat inside `parent`."""

    def __init__(self, step: Node | None = None, parent: "Body | None" = None) -> None:
        self.step, self.parent = step, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.statements: list[Statement | Product | Repeat | Measure | Routine] = []
        # A node with several buffers is their sum.
        self.buffers: dict[Node, list[Buffer]] = {}
        # How to read a step, a state or the result of a loop.
        self.given: dict[Node, Callable[[Position], Expr]] = {}
        self.elements: dict[tuple[Node, Position], Expr] = {}
        self.checked: set[tuple[Node, Expr, str]] = set()


class Storage:
    """An `ir.Scope`. `stored` has the numbers of reductions that get a buffer at any size."""

    def __init__(self, graph: Graph, stored: set[int], gpu: bool, max_unrolled: int) -> None:
        self.graph, self.stored, self.gpu = graph, stored, gpu
        self.builder = Builder()
        self.space = Space(graph, self.builder, max_unrolled)
        self.compute_type = graph.compute_type
        self.pinned = pinned_nodes(graph)
        self.versions: dict[Node, Version] = {}
        self.pairs: set[tuple[Extent, ...]] = set()
        # While a node is lowered, this is its home.
        self.body = Body()
        self.buffers.update({node: [self.buffer_as(node)] for node in graph.inputs})

    @property
    def statements(self) -> list[Statement | Product | Repeat | Measure | Routine]:
        return self.body.statements

    @property
    def buffers(self) -> dict[Node, list[Buffer]]:
        return self.body.buffers

    def home(self, node: Node) -> Body:
        """The outermost of the bodies at hand in which it can be computed."""
        body = self.body
        while body.parent and body.step not in node.steps:
            body = body.parent
        return body

    @contextlib.contextmanager
    def inside(self, body: Body) -> Iterator[Body]:
        outside, self.body = self.body, body
        yield body
        self.body = outside

    def extent(self, axis: Axis) -> Extent:
        return self.space.extent(axis)

    def extents(self, shape: Shape) -> tuple[Extent, ...]:
        return self.space.extents(shape)

    def length(self, node: Node, axis: int) -> Expr:
        return self.builder.length(self.extent(node.shape[axis]))

    def buffer_as(self, node: Node) -> Buffer:
        is_widened = node.dtype.endswith("float16") and not self.gpu
        return Buffer("float32" if is_widened else node.dtype, self.extents(node.shape))

    def temporary(self, node: Node) -> Buffer:
        dtype = (
            self.compute_type if node.is_floating else "bool" if node.dtype == "bool" else "int64"
        )
        return Buffer(dtype, self.extents(node.shape))

    def entry(self, buffer: Buffer, index: Position, value: Expr, condition: Any = None) -> Entry:
        b = self.builder
        return Entry(b.index(index, buffer.extents), b.dense(value), condition or b.true)

    def load(self, buffer: Buffer, kind: Kind, index: Position) -> Expr:
        b = self.builder
        return b.make("load", kind, b.index(index, buffer.extents), data=buffer)

    def read(self, node: Node, index: Position) -> Expr:
        b, kind = self.builder, kind_of(node.dtype)
        loads = [self.load(buffer, kind, index) for buffer in self.buffers[node]]
        return loads[0] if len(loads) == 1 else b.sum_of((b.true, load) for load in loads)

    def check(
        self, node: Node, size: Expr, as_index: Callable[[Expr], Expr] = lambda x: x
    ) -> Steps:
        """Has every element of `node` checked, whether or not a loop comes to use it."""
        home = self.home(node)
        if (key := (node, size, as_index.__name__)) in home.checked:
            return
        home.checked.add(key)
        b, extents = self.builder, self.extents(node.shape)
        loops, indices = self.space.cover(extents, by_parts=True, by_factors=range(node.rank))
        entries = []
        for index in indices:
            place = as_index((yield node, index))
            if b.is_index(place, size) is not b.true:
                entries.append(Entry(place, size, b.true))
        if entries:
            home.statements.append(Statement("check", None, loops, entries))

    def flat(self, node: Node, element: Callable[[Position], Element] | None = None) -> Steps:
        """One loop over all of `node` and the element under it, if that needs no division."""
        extents = self.extents(node.shape)
        if extents in self.pairs and self.space.are_many_pairs(extents):
            return None  # Strips take those by an inner axis.
        if cover := self.space.cover_flat(extents):
            loop, index = cover
            value = (yield from element(index)) if element else (yield node, index)
            steps = reachable(with_offsets(self.builder, [value], not self.gpu))
            if not any(expr.op in ("quotient", "remainder") for expr in steps):
                return loop, index, value
        return None

    def is_inlined(self, node: Node) -> bool:
        return node.number not in self.stored and self.graph.is_broadcast(node.shape)

    def inner_variable(self, x: Node, axis: int, index: Position) -> Expr:
        taken = (variable for entry in index for variable in entry.free)
        return self.builder.variable((self.extent(x.shape[axis]),), "inner", taken)

    def fill(
        self,
        buffer: Buffer,
        like: Node,
        element: Callable[[Position], Element],
        place: Callable[[Position], Position] = lambda index: index,
        whole: Iterable[int] = (),
    ) -> Steps:
        """Stores an element for each of those of `like`, at its place in the buffer."""
        loops, indices = self.space.cover(
            self.extents(like.shape), like in self.space.joined, whole
        )
        entries = []
        for index in indices:
            entries.append(self.entry(buffer, place(index), (yield from element(index))))
        self.statements.append(Statement("store", buffer, loops, entries))

    def clear(self, buffer: Buffer) -> None:
        flat = self.space.cover_flat(buffer.extents)
        loops, indices = ((flat[0],), [flat[1]]) if flat else self.space.cover(buffer.extents)
        zero = self.builder.constant(0.0 if kind_of(buffer.dtype) == "real" else 0)
        entries = [self.entry(buffer, index, zero) for index in indices]
        self.statements.append(Statement("store", buffer, loops, entries))

    def store_flat(self, node: Node, element: Callable[[Position], Element]) -> Steps:
        """As `store`, in one loop if it can, so that short rows leave no vector part empty."""
        if node.primitive.whole_axes or not (flat := (yield from self.flat(node, element))):
            return (yield from self.store(node, element))
        (loop, index, value), buffer = flat, self.temporary(node)
        self.statements.append(
            Statement("store", buffer, (loop,), [self.entry(buffer, index, value)])
        )
        self.buffers[node] = [buffer]

    def store(self, node: Node, element: Callable[[Position], Element]) -> Steps:
        buffer, whole = self.temporary(node), [i % node.rank for i in node.primitive.whole_axes]
        yield from self.fill(buffer, node, element, whole=whole)
        self.buffers[node] = [buffer]
