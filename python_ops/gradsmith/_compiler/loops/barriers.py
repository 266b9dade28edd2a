"""Makes every thread of a block reach every barrier, and every exchange within a warp.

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

What is the same for all threads is computed by the waiting ones too. So a loop with a common count
stays as it is, even inside such a branch.
"""

import dataclasses
import itertools
from collections.abc import Set

from gradsmith._compiler.loops.expressions import (
    BUILT_IN,
    TRUE,
    Expression,
    Named,
    Variable,
    apply,
    cast,
    constant,
    ordered,
)
from gradsmith._compiler.loops.operators import BOOL, INT
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Assign,
    Atomic,
    Barrier,
    Body,
    Exchange,
    If,
    Loop,
    Statement,
    Store,
    Vote,
    holds,
    live_after_each,
    reads_of,
    replaced_by,
    variables_in,
    waits,
    written_by,
)
from gradsmith._compiler.loops.varying import is_own, needed_by_others


def converged(body: Body) -> list[Statement]:
    if not any(map(waits, body)):
        return list(body)
    body = _in_phases(body)
    varying: set[Named] = {*BUILT_IN["threadIdx"], *written_by(body)}
    count = 0
    while count != (count := len(varying)):
        _spread(body, frozenset(), varying, is_guarded=False)
    return _guarded(body, frozenset(), _Threads(TRUE, frozenset(), varying))


def _in_phases(body: Body) -> list[Statement]:
    """Makes both sides of a branch do what stands before a barrier, before either goes past it."""
    result: list[Statement] = []
    for s in body:
        if isinstance(s, Loop):
            result.append(Loop(s.condition, _in_phases(s.body)) if waits(s) else s)
        elif isinstance(s, If) and waits(s):
            result += _phases_of(s.condition, _in_phases(s.then), _in_phases(s.otherwise))
        else:
            result.append(s)
    return result


def _phases_of(condition: Expression, then: Body, otherwise: Body) -> list[Statement]:
    if not (holds(then, Barrier) and holds(otherwise, (Barrier, Store, Accumulate, Atomic))):
        return [If(condition, then, otherwise)]
    taken = Variable("taken", BOOL)
    result: list[Statement] = [Assign(taken, condition)]
    while all(any(type(s) is Barrier for s in side) for side in (then, otherwise)):
        i, j = ([type(s) for s in side].index(Barrier) for side in (then, otherwise))
        result += [If(taken, then[:i], otherwise[:j]), Barrier()]
        then, otherwise = then[i + 1 :], otherwise[j + 1 :]
    if any(map(waits, otherwise)):
        return [*result, If(taken, then, otherwise)]
    return [*result, If(apply("not", taken), otherwise, then)]


@dataclasses.dataclass(frozen=True)
class _Threads:
    # Which of them run a body, and what the others will need afterwards.
    active: Expression
    protected: Set[Named]
    varying: Set[Named]


def _spread(body: Body, live: Set[Named], varying: set[Named], is_guarded: bool) -> None:
    """Adds what may differ between the threads of a block, the waiting ones among them."""
    for s, after in zip(body, live_after_each(body, live), strict=True):
        if not isinstance(s, If | Loop):
            is_skipped = is_guarded and not isinstance(s, Assign)
            if not isinstance(s, Vote) and (is_skipped or is_own(s) or s.reads & varying):
                varying |= s.changes
            continue
        parts = is_guarded or bool(s.condition.variables & varying)
        if parts and not waits(s):
            varying |= s.changes
            continue
        if s.condition.variables & varying:
            varying |= s.changes & needed_by_others(s, after)
        for inner in (s.then, s.otherwise) if isinstance(s, If) else [s.body]:
            _spread(inner, after | s.reads if isinstance(s, Loop) else after, varying, parts)


def _guarded(body: Body, live: Set[Named], threads: _Threads) -> list[Statement]:
    """All threads run the result. Only the active ones do more than keep up with them."""

    def is_for_all(pair: tuple[Statement, Set[Named]]) -> bool:
        return waits(s := pair[0]) or (isinstance(s, Assign) and s.target not in threads.varying)

    result: list[Statement] = []
    pairs = zip(body, live_after_each(body, live), strict=True)
    for all_run_it, group in itertools.groupby(pairs, is_for_all):
        statements, afters = zip(*group, strict=True)
        if all_run_it:
            for s, after in zip(statements, afters, strict=True):
                result += _for_all(s, after, threads)
        elif threads.active == TRUE:
            result += statements
        else:
            # Otherwise these would seem to keep their earlier values, which a gradient would tape.
            fresh = replaced_by(statements) & afters[-1] - reads_of(statements) - threads.protected
            result += (Assign(x, constant(0, x.type)) for x in ordered(variables_in(fresh)))
            result.append(If(threads.active, statements))
    return result


def _for_all(s: Statement, live: Set[Named], threads: _Threads) -> Body:
    active = threads.active
    if isinstance(s, Vote | Exchange):
        value = apply("where", active, s.value, constant(0, s.value.type))
        return [dataclasses.replace(s, value=value)]
    if not isinstance(s, If | Loop):
        return [s]

    def only(condition: Expression) -> _Threads:
        return _Threads(condition, threads.protected | needed_by_others(s, live), threads.varying)

    agrees = not s.condition.variables & threads.varying
    if isinstance(s, If):
        if agrees:
            return [If(s.condition, *(_guarded(b, live, threads) for b in (s.then, s.otherwise)))]
        taken, passed = Variable("active", BOOL), Variable("passed_over", BOOL)
        return [
            Assign(taken, apply("and", active, s.condition)),
            Assign(passed, apply("and", active, apply("not", taken))),
            *_guarded(s.then, live, only(taken)),
            *_guarded(s.otherwise, live, only(passed)),
        ]
    count, looping = Variable("threads_looping", INT), Variable("looping", BOOL)
    anyone = cast(count, BOOL)
    iteration = _guarded(s.body, live | s.reads, threads if agrees else only(looping))
    if agrees:
        loop = Loop(s.condition, iteration)
        # With no thread active, nothing might end it.
        return [loop] if active == TRUE else [Vote(count, active), If(anyone, [loop])]
    test = [Assign(looping, apply("and", looping, s.condition)), Vote(count, looping)]
    return [Assign(looping, active), *test, Loop(anyone, iteration + test)]
