"""Propagates constants and copies, and removes what no result needs.

    a = 2
    b = x[i] * 3.0         ->       y[i + 2] = 1.0
    y[i + a] = 1.0

Other passes rely on this, since they find it easier to write too much.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Set
from typing import Any

from gradsmith._compiler.loops.expressions import (
    FALSE,
    TRUE,
    Apply,
    Constant,
    Expression,
    Named,
    Variable,
    apply,
    constant,
    is_constant,
    substituted,
)
from gradsmith._compiler.loops.operators import BOOL
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Atomic,
    Barrier,
    Body,
    Declare,
    If,
    Load,
    Loop,
    Pop,
    Require,
    Statement,
    Store,
    holds,
    loaded_by,
    walk,
    written_by,
)


def simplified(
    body: Body, results: Collection[Named], keep_accesses: bool = False
) -> list[Statement]:
    """Only what the results need. Accesses can be kept regardless, so that each gets checked."""
    # A copy can be seen through only once the dead changes of its original are gone.
    for _ in range(2):
        body = _propagated(body, _Facts(written_by(body)))
        body = _pruned(body, set(results), keep_accesses)
    return list(body)


def _pruned(body: Body, results: Set[Named], keep_accesses: bool) -> Body:
    kept = _Pruner(keep_accesses).pruned(body, set(results))
    # An atomic also sees what other threads do further on in the program.
    seen = {s.array for s in walk(kept) if isinstance(s, Atomic)}
    return kept if keep_accesses or seen <= results else _pruned(body, results | seen, False)


_LOOK_BACK = 32
# Stands for all that other threads do to memory, which shows at a barrier.
_OTHERS = Named("others", BOOL)


def _changes_seen_after(s: Statement) -> Set[Named]:
    return s.changes | {_OTHERS} if holds([s], Barrier) else s.changes


class _Facts:
    """What variables hold: a constant, a copy, a real expression or an element."""

    _clock = itertools.count()

    def __init__(self, written: Set[Array]) -> None:
        self._written = written
        self._changed_at: dict[Named, int] = {}
        # By an expression, or an array and an index: its value, since when, and what that rests on.
        self._known: dict[Any, tuple[Expression, int, Set[Named]]] = {}

    def copy(self) -> "_Facts":
        other = _Facts(self._written)
        other._changed_at, other._known = dict(self._changed_at), dict(self._known)
        return other

    def forget(self, changed: Iterable[Named]) -> None:
        self._changed_at.update(dict.fromkeys(changed, next(self._clock)))

    def _recall(self, key: Any) -> Expression | None:
        value, since, basis = self._known.get(key, (None, 0, ()))
        return value if all(self._changed_at.get(x, -1) < since for x in basis) else None

    def value_of(self, x: Expression) -> Expression:
        return self._recall(x) or x

    def resolved(self, expression: Expression) -> Expression:
        return substituted(expression, self.value_of)

    def element(self, array: Array, index: Expression) -> Expression | None:
        return self._recall((array, index))

    def without_load(self, s: Statement) -> Statement:
        if isinstance(s, Load) and (earlier := self.element(s.source, s.index)):
            return Assign(s.target, earlier)
        if isinstance(s, Accumulate) and s.array.space == "local":
            is_empty = self.element(s.array, s.index) == constant(0, s.array.type)
            return Store(s.array, s.index, s.value, s.site) if is_empty else s
        return s

    def learn(self, s: Statement) -> None:
        self.forget(_changes_seen_after(s))
        now = next(self._clock)
        if isinstance(s, Assign) and not isinstance(s.value, Apply):
            self._known[s.target] = s.value, now, s.value.variables | {s.target}
        elif isinstance(s, Assign) and s.target.type.kind == "f" and s.target not in s.reads:
            self._known[s.value] = s.target, now, s.value.variables | {s.target}
        elif isinstance(s, Load) and s.target not in s.reads:
            self._learn_element(s.source, s.index, s.target, now)
        elif isinstance(s, Store):
            self._learn_element(s.array, s.index, s.value, now)

    def _learn_element(self, array: Array, index: Expression, value: Expression, now: int) -> None:
        basis: set[Named] = {array, *index.variables, *value.variables}
        if array in self._written and array.space != "local":
            basis.add(_OTHERS)
        self._known[array, index] = value, now, basis


def _does_nothing(s: Statement, facts: _Facts) -> bool:
    return (
        (isinstance(s, Assign) and s.value == facts.value_of(s.target))
        or (isinstance(s, Accumulate) and is_constant(s.value, 0))
        or (isinstance(s, Require) and s.condition == TRUE)
    )


def _propagated(body: Body, facts: _Facts) -> list[Statement]:
    result: list[Statement] = []
    for s in body:
        if isinstance(s, If):
            result += _propagated_branches(s, facts)
        elif isinstance(s, Loop):
            if facts.resolved(s.condition) != FALSE:
                facts.forget(_changes_seen_after(s))
                result.append(Loop(facts.resolved(s.condition), _propagated(s.body, facts.copy())))
        elif not _does_nothing(s := facts.without_load(s.mapped(facts.resolved)), facts):
            facts.learn(s)
            if isinstance(s, Store) and s.array.space == "local":
                _drop_overwritten(result, s)
            result.append(s)
    return result


def _drop_overwritten(body: list[Statement], store: Store) -> None:
    """Removes the latest store, if it is to the same element and nothing could have read that."""
    for place in reversed(range(len(body))[-_LOOK_BACK:]):
        s = body[place]
        if type(s) is Store and (s.array, s.index) == (store.array, store.index):
            del body[place]
            return
        if store.array in s.reads | s.changes or s.changes & store.index.variables:
            return


def _propagated_branches(branch: If, facts: _Facts) -> list[Statement]:
    condition = facts.resolved(branch.condition)
    if isinstance(condition, Constant):
        return _propagated(branch.then if condition.value else branch.otherwise, facts)
    yes, no = facts.copy(), facts.copy()
    result = If(condition, _propagated(branch.then, yes), _propagated(branch.otherwise, no))
    facts.forget(_changes_seen_after(result))
    for name in result.changes:
        if isinstance(name, Variable):
            value = yes.value_of(name)
            if isinstance(value, Constant) and value == no.value_of(name):
                facts.learn(Assign(name, value))
    return [result]


class _Pruner:
    def __init__(self, keep_accesses: bool) -> None:
        self._always_kept = (Load, Store, Accumulate, Atomic, Declare) if keep_accesses else ()
        # It only grows, so an inner loop goes on from where the last pass over it ended.
        self._live_in_loop: dict[Loop, set[Named]] = {}

    def pruned(self, body: Body, live: set[Named]) -> list[Statement]:
        """Changes `live` from what is needed after the body to what is needed before it."""
        kept: list[Statement] = []
        # The first of those kept, if it copies a variable that nothing reads after it.
        handover: Assign | None = None
        for statement in reversed(body):
            if not (s := self._needed_part(statement, live)):
                continue
            if handover and isinstance(s, Assign | Load | Pop) and s.target is handover.value:
                live.remove(s.target)
                s = dataclasses.replace(s, target=handover.target)
                kept.pop()
                handover = None
            else:
                is_copy = isinstance(s, Assign) and isinstance(s.value, Variable)
                handover = s if is_copy and s.value not in live else None  # type: ignore
            live -= s.replaces
            live |= s.reads
            if not (type(s) is Barrier and kept and type(kept[-1]) is Barrier):
                kept.append(s)
        return kept[::-1]

    def _needed_part(self, s: Statement, live: Set[Named]) -> Statement | None:
        if isinstance(s, If):
            if holds([s], Barrier):  # The threads of one side may read what the others stored.
                live = live | {x for x in loaded_by([s]) if x.space != "local"}
            then, otherwise = self.pruned(s.then, set(live)), self.pruned(s.otherwise, set(live))
            if then:
                return If(s.condition, then, otherwise)
            return If(apply("not", s.condition), otherwise) if otherwise else None
        if isinstance(s, Loop):
            return self._needed_iterations(s, live)
        is_kept = s.is_essential or isinstance(s, self._always_kept)
        return s if is_kept or not live.isdisjoint(s.changes) else None

    def _needed_iterations(self, loop: Loop, live: Set[Named]) -> Loop | None:
        around = self._live_in_loop.setdefault(loop, set())
        around |= live
        while body := self.pruned(loop.body, before := set(around)):
            before |= loop.condition.variables
            if before <= around:
                return Loop(loop.condition, body)
            around |= before
        return None
