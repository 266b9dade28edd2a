"""Tells which loops are worth checkpoints, and what a checkpoint puts on the tape.

    while t < n:                while t < n:
        h = a * h + x[t]  ->        push(h), push(t)
        t = t + 1                   ... a chunk of the iterations, with no tape ...

In reverse, each chunk is run again from its checkpoint, and only then taped. Each chunk is one
iteration longer than the one before, so the tape grows as the square root of the count, which
need not be known.
"""

from collections.abc import Iterator, Set

from gradsmith._compiler.loops.expressions import (
    SHARED_BYTES,
    THREAD,
    THREADS,
    TRUE,
    Expression,
    Variable,
    apply,
    constant,
)
from gradsmith._compiler.loops.operators import LONG
from gradsmith._compiler.loops.statements import (
    Array,
    Assign,
    Barrier,
    Body,
    Declare,
    If,
    Load,
    Loop,
    Pop,
    Push,
    Slot,
    Statement,
    Store,
    counting,
    holds,
    loaded_by,
    walk,
)
from gradsmith._compiler.loops.unrolling import iteration_count

FIRST_CHUNK = 16
# A loop that is known to end within so many iterations gets no checkpoints.
_SHORT = 256


def long_loops(
    body: Body, taped: Set[Loop], rerun: Set[Loop], possible: Set[Loop]
) -> Iterator[Loop]:
    """The loops whose tapes would be long.

    Args:
        body: Where to look.
        taped: The loops that push anything which a gradient needs.
        rerun: The loops that are taped only for a moment, if they lie in another.
        possible: The loops that checkpoints can bring back.
    """
    for place, s in enumerate(body):
        if isinstance(s, If):
            for branch in (s.then, s.otherwise):
                yield from long_loops(branch, taped, rerun, possible)
        elif isinstance(s, Loop):
            inner = {x for x in walk(s.body) if isinstance(x, Loop)}
            # An iteration that holds a whole loop tapes little for the work that it does.
            grows = bool(inner & (taped - rerun)) if inner else s in taped
            is_long = grows and s in possible and not _is_short(s, body[:place])
            if is_long:
                yield s
            yield from long_loops(s.body, taped, rerun, possible & rerun if is_long else possible)


def _is_short(loop: Loop, before: Body) -> bool:
    in_shared = any(array.space == "shared" for array in loaded_by(loop.body))
    is_over_a_tile = in_shared and not holds(loop.body, Barrier)
    return is_over_a_tile or iteration_count(loop, before, _SHORT) is not None


def snapshot(array: Array) -> tuple[list[Statement], list[Statement]]:
    """What pushes all its elements, and what pops them. The threads share out a shared array."""
    length: Expression = constant(array.length or 0, LONG)
    if array.unit:
        length = apply("divide", SHARED_BYTES, constant(array.unit, LONG))
    one, turn = constant(1, LONG), Variable("turn", LONG)
    own, sharing = (THREAD, THREADS) if array.space == "shared" else (constant(0, LONG), one)
    turns = apply("divide", apply("add", length, apply("subtract", sharing, one)), sharing)

    i, value = Variable("element", LONG), Variable(f"{array.name}_value", array.type)
    slot = Slot(array.name, array.type)

    def each(number: Expression, *body: Statement) -> list[Statement]:
        index = Assign(i, apply("add", apply("multiply", number, sharing), own))
        is_there = apply("less", i, length) if array.space == "shared" else TRUE
        return counting(turn, turns, [index, If(is_there, body)])

    backwards = apply("subtract", apply("subtract", turns, one), turn)
    pushes = each(turn, Load(value, array, i, ""), Push(slot, value))
    pops = each(backwards, Pop(value, slot), Store(array, i, value, ""))
    return pushes, [Declare(array), *pops]
