"""Turns a nest's statements into code, with each expression in the outermost loop that has it.

for i0 in n0, i1 in n1:                      parallel for i0 in n0:
    out0[i0] += Multiply(a[i0], b[i1])           v0 = a[i0]
for i0 in n0, i1 in n1:               ->         for i1 in n1:
    out1[i0] += Add(a[i0], b[i1])                    v1 = b[i1]
                                                     v2 += Multiply(v0, v1)
                                                     v3 += Add(v0, v1)
                                                 out0[i0], out1[i0] = v2, v3
"""

import functools
from collections.abc import Iterator

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule.blocks import Placer
from gradsmith._compiler.schedule.program import Nest, segment_of
from gradsmith._compiler.schedule.statements import Lowered, Statement


def _effects(b: Builder, nest: Nest, statement: Statement, gpu: bool) -> Iterator[Expr]:
    buffer, segment, zero = statement.buffer, segment_of(b), b.constant(0.0)
    over_pairs = statement.action in ("pair_fold", "chunks")
    shared = nest.loops[: None if over_pairs else len(nest.loops) - len(nest.inner)]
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
            value = b.fold(statement.formula, loops[-1], (condition, value), segment)
        else:
            value = b.where(condition, value, zero)
        totals.setdefault((offset, condition if statement.scatters else b.true), []).append(value)
    for (offset, condition), values in totals.items():
        total = functools.reduce(functools.partial(b.formula, "Add"), values)
        if statement.action == "fold":
            yield b.make("store", "other", in_copy(offset), total, segment, *nest.grid, data=buffer)
        elif statement.action == "scatter":
            yield under_loops("accumulate", offset if gpu else in_copy(offset), total, condition)
        else:
            op = (
                "accumulate"
                if over_pairs
                else "store"
                if statement.action == "replace"
                else statement.action
            )
            yield under_loops(op, offset, total, condition)


def hoist(lowered: Lowered, nest: Nest) -> None:
    b, placer = lowered.builder, Placer()
    effects = [x for one in nest.statements for x in _effects(b, nest, one, lowered.gpu)]
    variables = {*nest.grid, segment_of(b)}
    nest.body = placer.block(effects, variables)
    nest.prologue = placer.block(placer.invariants(effects, variables), None)
