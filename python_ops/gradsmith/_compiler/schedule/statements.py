"""Buffers, and the statements that fill them: the lowered kernel, before it is scheduled."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import LOOPS, Dynamic, Expr, Extent, reachable
from gradsmith._compiler.schedule.space import Space

Action: TypeAlias = Literal[
    "store",
    "fold",
    "scatter",
    "update",
    "replace",
    "contract",
    "pair_fold",
    "chunks",
    "check",
    "signal",
]


@dataclasses.dataclass(eq=False)
class Buffer:
    dtype: str
    extents: tuple[Extent, ...]
    # The output that this temporary turned out to be.
    alias: "Buffer | None" = None
    # Whether it holds states, so that what a step writes is for the next step to read.
    is_state: bool = False
    # If its two rows take turns as a state before and after a step, the counter of those steps.
    takes_turns: Dynamic | None = None
    # Whether its last axis has room for a vector past its end.
    is_padded: bool = False
    # Its place in the arena, which temporaries share if they are never live at once.
    slot: int | None = None

    @property
    def actual(self) -> "Buffer":
        return self.alias or self


class Entry(NamedTuple):
    """A value for one element of a buffer, which counts where the condition holds.

    A check holds an integer in `at`, and the size of its axis in `value`.
    """

    at: Expr
    value: Expr
    condition: Expr


@dataclasses.dataclass(eq=False)
class Statement:
    """Entries under loops. A fold combines them along its last loop, and a scatter adds them up.

    An update adds them to what the buffer holds already, and "replace" writes over that.
    A pair fold combines them along whichever
    axis of a nest over pairs their indices lack. "chunks" does so along both of its last two loops,
    for each chunk apart, from its index on. A signal keeps a While going if any value is true.
    "contract" has the engine add up the products of two loads.
    """

    action: Action
    buffer: Buffer | None
    loops: tuple[Expr, ...]
    entries: list[Entry]
    formula: str = "Add"
    # The loops from this one on must stay innermost, or something costly would be repeated.
    outer: int = 0
    # The loops of a scatter whose steps go to separate parts of the buffer.
    owned: frozenset[Expr] = frozenset()
    # Whether the equal windows of a contraction must give equal bits.
    keeps_ties: bool = True

    def __post_init__(self) -> None:
        keeps_order = self.action in ("fold", "chunks")
        costly = frozenset() if keeps_order else costly_variables(self.entries)
        parallel = [loop for loop in self.loops if not loop.is_serial]
        first = [loop for loop in parallel if loop in costly] or parallel
        second = []
        if self.scatters:
            first.sort(key=lambda loop: loop not in self.owned)
            # A condition on the source is tested before the loops that it can skip.
            tested = frozenset().union(*(entry.condition.free for entry in self.entries))
            if tested - self.owned:
                first, second = [x for x in first if x in tested], first
        self.loops = tuple(dict.fromkeys([*first, *second, *self.loops]))
        self.outer = len(first)

    @property
    def scatters(self) -> bool:
        return self.action in ("scatter", "update")

    @property
    def edits(self) -> bool:
        return self.action in ("update", "replace")

    def rewritten(self, change: Callable[[Sequence[Expr]], Sequence[Expr]]) -> "Statement":
        """A copy, whose loops and entries have all gone through one call of `change`."""
        roots = [*self.loops, *(x for entry in self.entries for x in entry)]
        new = dict(zip(roots, change(roots), strict=True))
        statement = copy.copy(self)
        statement.loops = tuple(new[x] for x in self.loops)
        statement.owned = frozenset(new[x] for x in self.owned)
        statement.entries = [Entry(*(new[x] for x in entry)) for entry in self.entries]
        return statement

    def expressions(self) -> list[Expr]:
        return reachable(part for entry in self.entries for part in entry)

    @property
    def selections(self) -> list[Expr]:
        """Its searches for the best few among real numbers."""
        return [x for x in self.expressions() if x.op == "select" and x.args[1].kind == "real"]

    @property
    def is_shared_search(self) -> bool:
        """Whether it is either pass of one (see schedule/searches.py)."""
        return self.action == "chunks" or any(x.data.shortlist for x in self.selections)

    def reads(self) -> list[Buffer]:
        loaded = [x.data for x in self.expressions() if x.op in ("load", "address")]
        return [*loaded, self.buffer] if self.buffer and self.edits else loaded


def is_for_engine(item: object) -> bool:
    return isinstance(item, Product) or (isinstance(item, Statement) and item.action == "contract")


def as_store(b: Builder, fold: Statement) -> Statement:
    """The same fold, with its last loop inside its entries."""
    entries = [
        Entry(index, b.fold(fold.formula, fold.loops[-1], (condition, value)), b.true)
        for index, value, condition in fold.entries
    ]
    return Statement("store", fold.buffer, fold.loops[:-1], entries)


def costly_variables(entries: Iterable[Entry]) -> frozenset[Expr]:
    """The variables that the inner loops and the conditions of these entries depend on."""
    entries = list(entries)
    inner = [e for e in reachable(entry.value for entry in entries) if e.op in LOOPS]
    return frozenset().union(*(e.free for e in [*inner, *(entry.condition for entry in entries)]))


@dataclasses.dataclass(eq=False)
class Product:
    """A matrix product with any bias after its operands, or the sum of several products."""

    buffer: Buffer
    operands: list[Buffer]
    terms: Extent
    transpose_a: bool
    transpose_b: bool
    # Whether it adds to what the buffer holds, as each step of a loop does to a total.
    accumulates: bool = False

    @property
    def rows(self) -> Extent:
        """The first axis of its left factor, as that lies in memory."""
        return self.terms if self.transpose_a else self.buffer.extents[0]

    def reads(self) -> list[Buffer]:
        return [*self.operands, *[self.buffer] * self.accumulates]


@dataclasses.dataclass(eq=False)
class Routine:
    """Has an engine fill a buffer from whole others. See `ByRoutine`."""

    name: str
    transposed: bool
    buffer: Buffer
    operands: list[Buffer]
    # Of all these, which may turn out to be outputs of other shapes.
    shapes: list[tuple[Extent, ...]]

    def reads(self) -> list[Buffer]:
        return self.operands


@dataclasses.dataclass(eq=False)
class Strips:
    """Runs its body on a few of the rows at a time: so many as `counter` says, from `first` on.

    A buffer with `counter` among its extents is private to a strip.
    """

    counter: Dynamic
    first: Dynamic
    rows: Extent
    # The buffers that every strip adds to.
    totals: list[Buffer]
    # Products and Repeats, and statements or later nests.
    body: list[Any]


class Span(NamedTuple):
    """So many positions from `start` on, as far as they lie below `limit`."""

    start: Extent
    length: Extent
    limit: Extent


@dataclasses.dataclass(eq=False)
class Repeat:
    """Runs its body again and again, with the length `counter` at one position after another.

    `Steps` of ops_cc/loops/frame.h has the same fields.
    """

    counter: Dynamic
    span: Span
    stride: Extent
    reverse: bool
    # Statements, or later nests, among Repeats and Measures.
    body: list[Any]
    # Whether it takes no step if its span is the last of its kind: the one that reaches the limit
    # or, in reverse, that starts at 0.
    skips_last_chunk: bool = False
    # Whether it ends after a step that gives no signal.
    is_while: bool = False


@dataclasses.dataclass(eq=False)
class Measure:
    """Sets a length to the integer in a buffer, or to 0 if that is negative."""

    length: Extent
    buffer: Buffer

    def reads(self) -> list[Buffer]:
        return [self.buffer]


def flattened(body: Iterable[Any]) -> Iterator[Any]:
    """Each item, and after a Repeat or Strips those of its body."""
    for item in body:
        yield item
        if isinstance(item, Repeat | Strips):
            yield from flattened(item.body)


@dataclasses.dataclass
class Lowered:
    builder: Builder
    space: Space
    compute_type: str
    # On a GPU threads may add to the same place, and 16-bit tensors are used as they lie.
    gpu: bool
    inputs: list[Buffer]
    outputs: list[Buffer]
    body: list[Statement | Product | Routine | Strips | Repeat | Measure]
    # The extents of the contractions that are like the scores of attention.
    pairs: set[tuple[Extent, ...]]

    @property
    def statements(self) -> list[Statement]:
        return [item for item in flattened(self.body) if isinstance(item, Statement)]

    @property
    def temporaries(self) -> list[Buffer]:
        steps = (x for x in flattened(self.body) if isinstance(x, Statement | Product | Routine))
        written = (x.buffer.actual for x in steps if x.buffer)
        return [buffer for buffer in dict.fromkeys(written) if buffer not in self.outputs]

    def buffer_names(self) -> dict[Buffer, str]:
        groups = {"in": self.inputs, "out": self.outputs, "tmp": self.temporaries}
        return {x: f"{prefix}{i}" for prefix, group in groups.items() for i, x in enumerate(group)}
