"""Gives each temporary a slot in the call's arena, which it takes over from one that is dead.

    tmp0 = f(in0)                     tmp0: slot 0
    tmp1 = g(tmp0)          ->        tmp1: slot 1
    tmp2 = h(tmp1)                    tmp2: slot 0

The runtime makes a slot as large as the largest of its buffers.
"""

import collections
import itertools
from typing import Any

from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.schedule.program import Nest, Program
from gradsmith._compiler.schedule.statements import Buffer, Lowered, Repeat, Strips


def _used_by(item: Any) -> list[Buffer]:
    """Each buffer, once for each step that uses it."""
    if isinstance(item, Repeat | Strips):
        return [buffer for inner in item.body for buffer in _used_by(inner)]
    if isinstance(item, Nest):
        return list(item.buffers)
    return [x.actual for x in (item.buffer, *item.reads())]


def _lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    """The first and the last moment at which each buffer must be there."""
    spans: dict[Buffer, tuple[int, int]] = {}
    clock = itertools.count()
    all_uses = collections.Counter(buffer for item in program for buffer in _used_by(item))

    def visit(item: Any) -> None:
        start, held = next(clock), _used_by(item)
        if isinstance(item, Repeat | Strips):
            for inner in item.body:
                visit(inner)
            # What the rounds share with each other or with the outside must last through them all.
            uses = collections.Counter(held)
            held = [x for x in uses if uses[x] < all_uses[x] or _outlasts_a_round(x, item)]
        end = next(clock)
        spans.update({x: (min(spans.get(x, [start])[0], start), end) for x in held})

    for item in program:
        visit(item)
    return spans


def _outlasts_a_round(buffer: Buffer, item: Repeat | Strips) -> bool:
    return buffer.is_state if isinstance(item, Repeat) else item.counter not in buffer.extents


def _rank(buffer: Buffer) -> int:
    return sum(not isinstance(n, int) or n > SHORT for n in buffer.extents)


def plan_memory(lowered: Lowered, program: Program) -> None:
    spans, holders = _lifetimes(program), list[Buffer]()
    for buffer in sorted(lowered.temporaries, key=spans.__getitem__):
        # A small buffer would keep a large one out of its slot.
        dead = [x for x in holders if spans[x][1] < spans[buffer][0] and _rank(x) == _rank(buffer)]
        if last := max(
            dead, key=lambda x: (x.extents == buffer.extents, spans[x][1]), default=None
        ):
            buffer.slot = holders.index(last)
            holders[buffer.slot] = buffer
        else:
            buffer.slot = len(holders)
            holders.append(buffer)
