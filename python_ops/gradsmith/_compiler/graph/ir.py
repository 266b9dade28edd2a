"""A kernel as a graph of primitives on whole tensors."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

from gradsmith._compiler.graph.axes import (
    MAX_LENGTH,
    Axis,
    Lengths,
    Relation,
    Shape,
    derived_symbol,
    fits_within,
    lengths_of,
    settle_last_axis,
)
from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import Expr, Extent

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int32", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)

MAX_RANK = 32
# Gradients of high order are many times as large as what a user may write.
MAX_NODES = 200_000
# A tensor up to so many times an input's size is no product. A loop needs room for one step only.
_SLACK, _SLACK_IN_LOOPS = 2, 64

TensorType: TypeAlias = tuple[str, Shape]
# An expression for the position along each axis.
Position: TypeAlias = tuple[Expr, ...]
# Computes one element. It yields each node and position that it needs, and is sent that element,
# so a graph of any depth is lowered without recursion.
Element: TypeAlias = Generator[tuple["Node", Position], Expr, Expr]

# By name. Defining a subclass of Primitive enters it.
PRIMITIVES: dict[str, type["Primitive"]] = {}


class Scope(Protocol):
    """What `Primitive.element` may ask of the pass that lowers a graph."""

    builder: Builder

    def extent(self, axis: Axis) -> Extent: ...

    def extents(self, shape: Shape) -> tuple[Extent, ...]: ...

    def length(self, node: "Node", axis: int) -> Expr: ...

    def check(
        self, node: "Node", size: Expr, as_index: Callable[[Expr], Expr] = ...
    ) -> Generator[Any, Expr, Any]:
        """Has every element of `node` checked as an index into an axis of this size."""


class Batch(Protocol):
    """What `Primitive.batch` may ask of the pass that gives values a first axis, the batch."""

    def value(self, node: "Node") -> "Node":
        """The counterpart of a node of the graph for one item."""

    def is_batched(self, node: "Node") -> bool:
        """Whether that counterpart has the new axis. Otherwise all items share it."""

    def batched(self, node: "Node") -> "Node":
        """The counterpart, with the new axis in any case."""

    def padded(self, x: "Node", rank: int) -> "Node":
        """A batched value with axes of length 1 behind the batch, up to this rank."""


class Primitive:
    """An operation of the graph. A subclass is a frozen dataclass of its attributes.

    Calling an instance on nodes adds one more node to their graph.
    """

    # Whether its gradient can do without the values of its operands.
    is_linear: ClassVar[bool] = False
    # Whether it makes new numbers, which a narrower type may not hold.
    is_inexact: ClassVar[bool] = False
    # The operands whose elements go into its own. The others lend a shape or a gradient.
    reads: ClassVar[slice] = slice(None)
    # The axes of its result that are computed at once. A position along them must be a constant.
    whole_axes: ClassVar[tuple[int, ...]] = ()
    # Whether `batch` applies even if no operand is batched.
    is_always_batched: ClassVar[bool] = False
    # The first version of the stored graph that has it.
    since: ClassVar[int] = 1

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            PRIMITIVES[cls.__name__] = cls

    def __call__(self, first: "Node", *others: "Node") -> "Node":
        return first.graph.add(self, first, *others)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def attributes(self) -> dict[str, Any]:
        return vars(self)

    def infer(self, *args: Any, **kwargs: Any) -> TensorType:
        """The type and shape of the result for these operands.

        A graph from a file meets no other check, so this raises for any operand or attribute that
        the later passes could not compile safely.
        """
        raise NotImplementedError

    def steps_around(self, node: "Node") -> frozenset["Node"]:
        return frozenset().union(*[x.steps for x in node.operands])

    def decides_on(self, node: "Node") -> Iterable["Node"]:
        """The operands whose last bit can change its result, or its gradient, by a whole step."""
        return ()

    def differentiable_operands(self, node: "Node") -> Iterable[int]:
        return [0]

    def gradient(self, node: "Node", upstream: "Node", operand: int) -> "Node":
        """The gradient of the operand with this number."""
        raise NotImplementedError

    def for_differentiation(self, node: "Node") -> "Node":
        """A node with the same value, in the form in which it is differentiated."""
        return node

    def batch(self, batch: Batch, node: "Node") -> "Node":
        """The result for a whole batch. At least one operand is batched."""
        return self(*map(batch.batched, node.operands))

    def element(self, scope: Scope, node: "Node", position: Position) -> Element:
        """One element of the result. Those that may need a buffer leave this to `schedule`."""
        raise NotImplementedError

    def in_stock_ops(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the module `tf` and tensors, and gives the result for `gradsmith.portable`.

        Those that need more than that leave it to `_tf.replay`.
        """
        raise NotImplementedError

    def show(self, operands: Sequence[str]) -> str:
        attributes = (f"{name}={value!r}" for name, value in self.attributes.items())
        return f"{self.name}({', '.join([*operands, *attributes])})"


@dataclasses.dataclass(frozen=True)
class Input(Primitive, abstract=True):
    def differentiable_operands(self, node: "Node") -> Iterable[int]:
        return []


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    graph: "Graph"
    number: int
    primitive: Primitive
    operands: tuple["Node", ...]
    dtype: str
    shape: Shape
    # The Step of each loop in whose body it lies.
    steps: frozenset["Node"] = frozenset()

    @property
    def is_floating(self) -> bool:
        return self.dtype in FLOATS

    @property
    def rank(self) -> int:
        return len(self.shape)


class Graph:
    """Nodes in an order in which they can be computed. Equal nodes are made once.

    It holds ranks but no lengths, apart from those that its author wrote. The lengths in its
    shapes belong to the one call for which it was built, or read from its text.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        # The inputs whose last axis is expected to change, and so is never compiled in.
        self.open_inputs: list[Node] = []
        self.outputs: list[Node] = []
        # Results of reductions, which are further outputs so that the gradient need not redo them.
        self.saved: list[Node] = []
        # Whether it stands for some of TensorFlow's ops. Then an input that no output depends on
        # gets no gradient, as there, and not zeros.
        self.is_region = False
        self.relations: list[Relation] = []
        # The axes that it is an error to give fewer elements than these.
        self.demands: list[tuple[Axis, int]] = []
        # The axes whose lengths are computed from values, while the kernel runs.
        self.measured: list[Axis] = []
        # The shapes that the engines' products take and give, which are stored in any case.
        self.matrices: set[Shape] = set()
        # The inputs that only spare it computing a value again.
        self.copies: set[Node] = set()
        self._has_loops = False
        self._known: dict[tuple[Any, ...], Node] = {}

    def input(self, dtype: str, lengths: Lengths, is_open: bool = False) -> Node:
        node = self._append(Input(), (), dtype, tuple(Axis(length) for length in lengths))
        self.inputs.append(node)
        if is_open and node.rank > 1:
            self.open_inputs.append(node)
        else:
            settle_last_axis(node.shape)
        return node

    def is_open(self, node: Node) -> bool:
        """Whether its last axis is that of an open input."""
        return bool(node.rank) and any(
            x.shape[-1].root is node.shape[-1].root for x in self.open_inputs
        )

    def placeholder(self, like: Node) -> Node:
        """A node like no other, which must be replaced before anything computes it."""
        return self._append(Input(), (), like.dtype, like.shape)

    def add(self, primitive: Primitive, *operands: Node) -> Node:
        if not (node := self._known.get(key := (primitive, operands))):
            node = self._known[key] = self._append(primitive, operands, *primitive.infer(*operands))
        return node

    def stand_in(self, node: Node, equal: Node) -> None:
        """From now on, whoever adds that node gets this one."""
        self._known[node.primitive, node.operands] = equal

    def note_stored(self, *shapes: Shape) -> None:
        self.matrices.update(tuple(axis.root for axis in shape) for shape in shapes)

    def derive(self, kind: str, terms: Shape, divisors: Shape = (), offset: int = 0) -> Axis:
        """A new axis whose length follows from theirs, as `Relation` tells."""
        given: Any = lengths_of(terms), lengths_of(divisors)
        length = None
        if None not in given[0] + given[1]:
            total = (sum if kind == "sum" else math.prod)(given[0]) + offset
            if (length := total // (math.prod(given[1]) or 1)) > MAX_LENGTH:
                raise ValueError(f"an axis cannot have the length {length}")
        axis = Axis(length, fixed=all(x.root.fixed for x in terms + divisors))
        axis.is_guessed = length is not None and any(x.is_guessed for x in terms + divisors)
        axis.symbol = derived_symbol(kind, terms, divisors, offset)
        if not axis.fixed:
            axis.origin = Relation(len(self.relations), kind, axis, terms, divisors, offset)
            self.relations.append(axis.origin)
        return axis

    def _append(
        self, primitive: Primitive, operands: tuple[Node, ...], dtype: str, shape: Shape
    ) -> Node:
        if len(shape) > MAX_RANK:
            raise ValueError(f"tensors may have at most {MAX_RANK} axes")
        if len(self.nodes) == MAX_NODES:
            raise ValueError(f"a kernel or its gradient may have at most {MAX_NODES:,} nodes")
        node = Node(self, len(self.nodes), primitive, operands, dtype, shape)
        node.steps = primitive.steps_around(node)
        self._has_loops |= bool(node.steps)
        self.nodes.append(node)
        return node

    @property
    def compute_type(self) -> str:
        """The type of the registers and the temporaries that hold its real numbers."""
        wide = any(node.dtype == "float64" for node in [*self.inputs, *self.needed()])
        return "float64" if wide else "float32"

    def saved_types(self) -> list[str]:
        """A saved value is not rounded."""
        real = self.compute_type
        return [real if node.is_floating else "int64" for node in self.saved]

    def needed(self, roots: Iterable[Node] | None = None) -> list[Node]:
        """The nodes that these, or else all outputs, depend on, in order."""
        found = set([*self.outputs, *self.saved] if roots is None else roots)
        for node in reversed(self.nodes):
            if node in found:
                found.update(node.operands)
        return [node for node in self.nodes if node in found]

    def readers(self, roots: Iterable[Node]) -> dict[Node, list[Node]]:
        """The readers of each node whose elements go into these."""
        found: dict[Node, list[Node]] = {root: [] for root in roots}
        for node in reversed(self.nodes):
            for x in node.operands[node.primitive.reads] if node in found else ():
                found.setdefault(x, []).append(node)
        return found

    def can_return(self, node: Node) -> bool:
        """Whether it lies in no loop, and has a shape that is known before the kernel runs."""
        measured = {axis.root for axis in self.measured}
        return not node.steps and measured.isdisjoint(axis.root for axis in node.shape)

    def is_broadcast(self, shape: Shape) -> bool:
        """Whether a tensor of this shape could be far larger than any that must be stored."""
        # A copy may be a product itself. The results of a loop are stored in any case.
        inputs = (x for x in self.inputs if self._has_loops or x not in self.copies)
        given = itertools.chain((node.shape for node in [*inputs, *self.outputs]), self.matrices)
        return not fits_within(shape, given, _SLACK_IN_LOOPS if self._has_loops else _SLACK)
