"""The loop form: nests of loops, with each choice that a transform has made for them."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import ACCESSES, Expr, split_constant
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import Block, Loop
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Measure,
    Product,
    Repeat,
    Routine,
    Statement,
    Strips,
    flattened,
)
from gradsmith._compiler.schedule.strides import NEXT, SAME, Stride, stride_of

Strides: TypeAlias = dict[Expr, Stride]


@dataclasses.dataclass(eq=False)
class Nest:
    """A grid of independent items, and for each a sweep that is cut into segments at run time."""

    grid: tuple[Expr, ...]
    sweep: Expr | None
    # It runs after all nests of a lower level, whose results it may read.
    level: int
    statements: list[Statement] = dataclasses.field(default_factory=list)
    # The loops of a statement here that has more than the grid and the sweep.
    inner: tuple[Expr, ...] = ()
    buffers: dict[Buffer, None] = dataclasses.field(default_factory=dict)
    # In place of statements, the steps that each item takes. Their parts have the same grid.
    repeat: Repeat | None = None
    is_part: bool = False
    is_in_strips: bool = False
    # If it runs over pairs a tile at a time, the axis of those that lies along the lanes.
    tile_rows: Expr | None = None

    # The transforms fill in the rest. This is the nest with plain products, which is tried first.
    quick: "Nest | None" = None
    # What is computed once, and what for each item.
    prologue: Block = dataclasses.field(default_factory=list)
    body: Block = dataclasses.field(default_factory=list)
    lanes: "Lanes" = dataclasses.field(init=False)
    tiling: "Tiling | None" = None
    # What a step costs, and the least and the most steps of a segment if it has such bounds.
    cost: int = 1
    min_segment: int | None = None
    max_segment: int = 0
    # The formulas and the routines that it calls, in place of inlining them.
    outlined_formulas: frozenset[str] = frozenset()
    outlined_routines: list[str] = dataclasses.field(default_factory=list)
    # From this size on, known lengths and offsets are passed to it at run time all the same.
    least_passed: float = math.inf
    # Whether it is compiled in haste.
    is_cold: bool = False

    def __post_init__(self) -> None:
        self.lanes = Lanes(self, None)

    @property
    def parts(self) -> list["Nest"]:
        return nests_in(self.repeat.body) if self.repeat else [self]

    @property
    def loops(self) -> tuple[Expr, ...]:
        return (*self.grid, *filter(None, [self.sweep]), *self.inner)

    @property
    def is_segmented(self) -> bool:
        """Whether the runtime may cut its sweep. In strips, a known length is better kept whole."""
        is_known = all(isinstance(n, int) for n in (self.sweep.extents if self.sweep else ()))
        return bool(self.sweep) and not (self.is_in_strips and is_known)

    def is_merged(self, statement: Statement) -> bool:
        """Whether each segment gives a result of its own, which the runtime then merges."""
        if statement.action == "pair_fold":
            return self.sweep not in statement.owned
        return statement.action in ("fold", "scatter")


@dataclasses.dataclass
class Lanes:
    """The vectorized loop: one of the grid or the sweep or, if it is None, each innermost one."""

    nest: Nest
    variable: Expr | None

    def runs_along(self, loop: Loop) -> bool:
        if self.variable:
            return loop.variable is self.variable
        plain = all(m.op == "for" or (m.op, m.kind) == ("fold", "real") for m in loop.members)
        is_innermost = not any(isinstance(item, Loop) for item in loop.body)
        return plain and is_innermost and not loop.variable.is_serial

    def outermost(self) -> Strides:
        return {self.variable: NEXT} if self.variable and self.variable in self.nest.grid else {}

    def enter(self, loop: Loop, strides: Strides) -> Strides:
        """The strides inside a loop. Its results vary freely, which is noted in those outside."""
        strides.update(dict.fromkeys(loop.members))
        inside = NEXT if self.runs_along(loop) else SAME
        return {**strides, loop.variable: None if loop.members[0].op == "search" else inside}

    def within(
        self, block: Block, strides: Strides, loops: tuple[Loop, ...] = ()
    ) -> Iterator[tuple[Block, Strides, tuple[Loop, ...]]]:
        """This block and each inside it, with the strides of its values and the loops around it."""
        for item in block:
            if isinstance(item, Loop):
                yield from self.within(item.body, self.enter(item, strides), (*loops, item))
            elif isinstance(item, Expr):
                strides[item] = stride_of(item, strides)
        yield block, strides, loops

    def blocks(self) -> Iterator[tuple[Block, Strides, tuple[Loop, ...]]]:
        strides: Strides = {}
        yield from self.within(self.nest.prologue, strides)
        yield from self.within(self.nest.body, strides | self.outermost())

    def steps(self) -> Iterator[tuple[Expr, Stride, float]]:
        """Each expression, the stride of its offset or value, and how often an item computes it."""

        def trips(loop: Loop) -> int:
            count = min(costs.STEPS, costs.guessed_size(loop.variable.extents))
            return -(-count // costs.LANES) if self.runs_along(loop) else count

        *_, (_, outside, _) = self.within(self.nest.prologue, {})
        for block, strides, loops in self.within(self.nest.body, outside | self.outermost()):
            times = math.prod(map(trips, loops)) / (costs.LANES if self.outermost() else 1)
            for x in block:
                if isinstance(x, Loop):
                    yield from ((member, None, times) for member in x.members)
                elif isinstance(x, Expr):
                    subject = split_constant(x.args[0])[0] if x.op in ACCESSES else x
                    yield x, strides.get(subject, SAME), times


class Stretch(NamedTuple):
    """Code for every pair of a tile, under a wide loop or between two."""

    steps: list[Expr]
    # The values that later stretches read, and the sums that its loop adds to.
    kept: list[Expr]
    sums: list[Expr]
    # What its loop computes once for the whole tile is the body of this.
    loop: Loop | None


class TilePass(NamedTuple):
    stretches: list[Stretch]
    unrolls: bool


class WideProduct(NamedTuple):
    """The sums along one axis that run after a block of tiles. See `wide_sums`."""

    axis: Expr
    # By the row or the column: its number of values and of sums, and the code for each.
    counts: dict[Expr, tuple[int, int]]
    values: dict[Expr, Block]
    finish: dict[Expr, Block]
    quick: Block
    exact: Block


@dataclasses.dataclass
class Tiling:
    """The code of a nest over pairs, in the parts that ops_cc/loops/pairs.h calls."""

    row: Expr
    column: Expr
    combiner: str
    columns: int
    # The numbers of slots: in the panel, of a row, of a column, and kept for each pair.
    sizes: list[Expr]
    prologue: Block
    body: Block
    pack: Block
    finish: dict[Expr, Block]
    exact: TilePass
    # It may give a NaN where `exact` does not.
    quick: TilePass | None
    products: list[WideProduct]
    selection: Expr | None
    # For a shared search, the address of its chunks' extremes.
    extremes: Expr | None


# A statement stands by itself if it is a contraction.
Program: TypeAlias = list[Nest | Product | Statement | Strips | Repeat | Measure | Routine]


def nests_in(program: Iterable[object]) -> list[Nest]:
    return [item for item in flattened(program) if isinstance(item, Nest)]


def all_nests(program: Program) -> Iterator[Nest]:
    """Each nest, after its parts and its quick form."""
    for nest in nests_in(program):
        yield from nest.parts if nest.repeat else filter(None, [nest.quick])
        yield nest


def segment_of(builder: Builder) -> Expr:
    return builder.variable((), "segment")
