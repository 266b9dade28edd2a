"""Makes every thread of a block reach every barrier.

    if i < n:                   active = i < n
        s[t] = a                if active:
        barrier()       ->          s[t] = a
        b = s[0]                barrier()
                                if active:
                                    b = s[0]

In CUDA a thread that has returned holds up no barrier. In a gradient that thread goes on to the
reverse pass, and its barriers would pair with the wrong ones of its neighbours. So a branch that
may differ between threads is closed before a barrier and opened again after it, and such a loop
goes on until all threads are done. The CPU relies on this too, to run from barrier to barrier.
"""

import itertools
from collections.abc import Set

from gradsmith._compiler.loops.expressions import (
    BUILT_IN,
    TRUE,
    Expression,
    Named,
    Variable,
    apply,
)
from gradsmith._compiler.loops.operators import BOOL
from gradsmith._compiler.loops.statements import (
    Assign,
    Barrier,
    Body,
    If,
    Loop,
    Statement,
    Vote,
    holds,
    written_by,
)


def waits(statement: Statement) -> bool:
    return holds([statement], Barrier)


def converged(body: Body) -> list[Statement]:
    varying: set[Named] = {*BUILT_IN["threadIdx"], *written_by(body)}
    count = 0
    while count != (count := len(varying)):
        _spread(body, varying)
    return _guarded(body, TRUE, varying)


def _spread(body: Body, varying: set[Named]) -> None:
    """Adds what may differ between the threads of a block."""
    for s in body:
        if not isinstance(s, If | Loop):
            if s.reads & varying:
                varying |= s.changes
        elif s.condition.variables & varying:
            varying |= s.changes
        else:
            _spread(s.body if isinstance(s, Loop) else [*s.then, *s.otherwise], varying)


def _guarded(body: Body, active: Expression, varying: Set[Named]) -> list[Statement]:
    """All threads run the result. Only the active ones do more than wait."""
    result: list[Statement] = []
    for has_barrier, group in itertools.groupby(body, waits):
        statements = list(group)
        if has_barrier:
            result += (x for s in statements for x in _around_barrier(s, active, varying))
        else:
            result += statements if active == TRUE else [If(active, statements)]
    return result


def _around_barrier(s: Statement, active: Expression, varying: Set[Named]) -> Body:
    if not isinstance(s, If | Loop):
        return [s]
    agrees = active == TRUE and not s.condition.variables & varying
    if isinstance(s, If):
        if agrees:
            return [If(s.condition, *(_guarded(b, TRUE, varying) for b in (s.then, s.otherwise)))]
        taken, passed = Variable("active", BOOL), Variable("passed_over", BOOL)
        return [
            Assign(taken, apply("and", active, s.condition)),
            Assign(passed, apply("and", active, apply("not", taken))),
            *_guarded(s.then, taken, varying),
            *_guarded(s.otherwise, passed, varying),
        ]
    if agrees:
        return [Loop(s.condition, _guarded(s.body, TRUE, varying))]
    looping, anyone = Variable("looping", BOOL), Variable("any_looping", BOOL)
    test = [Assign(looping, apply("and", looping, s.condition)), Vote(anyone, looping)]
    iteration = [*_guarded(s.body, looping, varying), *test]
    return [Assign(looping, active), *test, Loop(anyone, iteration)]
