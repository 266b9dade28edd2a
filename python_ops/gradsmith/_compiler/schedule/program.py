"""What scheduling gives: nests of loops, with the statements of each turned into its code."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import TypeAlias

from gradsmith._compiler.graph.scalars import Builder, Expr
from gradsmith._compiler.schedule.blocks import Block, Placer
from gradsmith._compiler.schedule.fusion import GATED, fused, ungated
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Measure,
    Product,
    Repeat,
    Statement,
    Strips,
    flattened,
)

# So many gated products repay a second copy of the code.
_MANY_GATED = 12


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
    # What is computed once, and what for each item.
    prologue: Block = dataclasses.field(default_factory=list)
    body: Block = dataclasses.field(default_factory=list)
    # In place of those, the steps that each item takes. Their parts are nests with the same grid.
    repeat: Repeat | None = None
    is_part: bool = False
    # If it runs over pairs a tile at a time, the axis of those that lies along the lanes.
    tile_rows: Expr | None = None
    # The same with plain products. If that stores no NaN, this one need not run.
    quick: "Nest | None" = None

    @property
    def parts(self) -> list["Nest"]:
        return nests_in(self.repeat.body) if self.repeat else [self]

    @property
    def loops(self) -> tuple[Expr, ...]:
        return (*self.grid, *filter(None, [self.sweep]), *self.inner)

    def is_merged(self, statement: Statement) -> bool:
        """Whether each segment gives a result of its own, which the runtime then merges."""
        if statement.action == "tally":
            return self.sweep not in statement.owned
        return statement.action in ("fold", "scatter")


Program: TypeAlias = list[Nest | Product | Strips | Repeat | Measure]


def nests_in(program: Program) -> list[Nest]:
    return [item for item in flattened(program) if isinstance(item, Nest)]


def segment_of(builder: Builder) -> Expr:
    return builder.variable((), "segment")


def _effects(b: Builder, nest: Nest, statement: Statement, gpu: bool) -> Iterator[Expr]:
    buffer, segment, zero = statement.buffer, segment_of(b), b.constant(0.0)
    shared = nest.loops[: len(nest.loops) - len(nest.inner)]
    is_tally = statement.action in ("tally", "chunks")
    shared = nest.loops if is_tally else shared
    loops = [*shared, *(loop for loop in statement.loops if loop not in shared)]

    def in_copy(offset: Expr) -> Expr:
        return b.plus(b.times(segment, b.length(*buffer.extents)), offset) if buffer else offset

    def under_loops(op: str, offset: Expr, value: Expr, condition: Expr) -> Expr:
        effect = b.make(op, "other", offset, value, segment, *loops, data=buffer)
        for depth in reversed(range(len(nest.grid), len(loops))):
            known = (c for c in b.conjuncts(condition) if c.free <= set(loops[:depth]))
            effect = b.loop("for", "other", loops[depth], effect, b.all_of(*known))
        return effect

    if not buffer:
        yield from (under_loops(statement.action, *entry) for entry in statement.entries)
        return
    # Entries for one place are added up first. Only a scatter can keep their conditions apart.
    totals: dict[tuple[Expr, Expr], list[Expr]] = {}
    for offset, value, condition in statement.entries:
        if statement.action == "fold":
            term = (condition, value)
            value = b.fold(statement.formula, loops[-1], term, segment)
        else:
            value = b.where(condition, value, zero)
        place = offset, condition if statement.action == "scatter" else b.true
        totals.setdefault(place, []).append(value)
    for (offset, condition), values in totals.items():
        total = functools.reduce(functools.partial(b.formula, "Add"), values)
        if statement.action == "fold":
            yield b.make("store", "other", in_copy(offset), total, segment, *nest.grid, data=buffer)
        elif statement.action == "scatter":
            yield under_loops("accumulate", offset if gpu else in_copy(offset), total, condition)
        else:
            yield under_loops("accumulate" if is_tally else "store", offset, total, condition)


def place(builder: Builder, nest: Nest, gpu: bool) -> None:
    effects = [e for one in nest.statements for e in _effects(builder, nest, one, gpu)]
    placer = Placer()
    variables = {*nest.grid, segment_of(builder)}
    nest.body = placer.block(effects, variables)
    nest.prologue = placer.block(placer.invariants(effects, variables), None)


def quick_form(b: Builder, nest: Nest) -> Nest | None:
    steps = {x for statement in nest.statements for x in statement.expressions()}
    gated = sum(x.op == "formula" and x.data in GATED for x in steps)
    if gated < _MANY_GATED or any(statement.action != "store" for statement in nest.statements):
        return None
    statements = [
        dataclasses.replace(
            s, entries=[x._replace(value=fused(b, ungated(b, x.value))) for x in s.entries]
        )
        for s in nest.statements
    ]
    quick = dataclasses.replace(nest, statements=statements)
    place(b, quick, gpu=False)
    return quick
