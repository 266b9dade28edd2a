"""Finds the variables that may differ between threads that run in step.

    if threadIdx.x < n:
        while j < 4:                ->      a varies, and j does not
            a = a + x[threadIdx.x]
            j = j + 1

Threads part at a branch or a loop whose condition differs. What is assigned there differs too, but
only if the threads that were left out still need their own value of it. So the counter of a loop
inside `if (i < n)` is the same for all that run the loop.
"""

from collections.abc import Set

from gradsmith._compiler.loops.expressions import Named
from gradsmith._compiler.loops.statements import (
    Array,
    Atomic,
    Body,
    Exchange,
    Greatest,
    If,
    Load,
    Loop,
    Statement,
    Take,
    Vote,
    live_after_each,
    reads_of,
    variables_in,
)


def varying_variables(body: Body, coordinates: Set[Named]) -> set[Named]:
    varying, count = set(coordinates), -1
    while count != (count := len(varying)):
        _spread(body, frozenset(), varying)
    return varying


def needed_by_others(s: If | Loop, live: Set[Named]) -> Set[Named]:
    """What the threads that wait while others run part of this statement must find unchanged."""
    return live | reads_of(s.otherwise) if isinstance(s, If) else live


def _spread(body: Body, live: Set[Named], varying: set[Named]) -> None:
    for s, after in zip(body, live_after_each(body, live), strict=True):
        if isinstance(s, If | Loop):
            if s.condition.variables & varying:
                varying |= variables_in(s.changes & needed_by_others(s, after))
            for inner in (s.then, s.otherwise) if isinstance(s, If) else [s.body]:
                _spread(inner, after | s.reads if isinstance(s, Loop) else after, varying)
        elif not isinstance(s, Vote | Greatest) and (is_own(s) or s.reads & varying):
            varying |= {x for x in s.changes if not isinstance(x, Array)}


def is_own(s: Statement) -> bool:
    """Whether it may give each thread another result from the same operands."""
    is_local = isinstance(s, Load) and s.source.space == "local"
    return is_local or isinstance(s, Exchange | Atomic | Take)
