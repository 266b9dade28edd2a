"""Has the lanes in a mask meet, though they come to their shuffles or votes by different ways.

    if t & 1:                           if t & 1: value = x
        a = shuffle(x, mask)            else:     value = y
    else:                       ->      got = shuffle(value)
        b = shuffle(y, mask)            if t & 1: a = got
                                        else:     b = got

From sm_70 on, a thread waits until each lane in its mask has come to an exchange, or has returned.
In the loops, threads meet only at the same statement. So those on the two sides of a branch become
one, and it is an error if a lane is missed at one exchange and then comes to another.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from gradsmith._compiler.loops.expressions import (
    BUILT_IN,
    FALSE,
    TRUE,
    Expression,
    Variable,
    apply,
    cast,
    constant,
    substituted,
)
from gradsmith._compiler.loops.operators import BOOL, UNSIGNED
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import (
    Assign,
    Ballot,
    Barrier,
    Body,
    If,
    Loop,
    Program,
    Require,
    Shuffle,
    Statement,
    holds,
    walk,
)
from gradsmith._compiler.loops.varying import varying_variables

_NO_LANES = constant(0, UNSIGNED)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Masked(Statement):
    """An exchange with the mask of the lanes that it waits for. It never leaves the front end."""

    expected: Expression
    site: str

    # Another lane may read what it shows.
    is_essential = True


@dataclasses.dataclass(frozen=True, eq=False)
class MaskedShuffle(Masked, Shuffle):
    def plain(self) -> Statement:
        return Shuffle(self.target, self.value, self.distance)


@dataclasses.dataclass(frozen=True, eq=False)
class MaskedBallot(Masked, Ballot):
    def plain(self) -> Statement:
        return Ballot(self.target, self.value)


def with_meetings(program: Program) -> Body:
    if not holds(program.body, Masked):
        return program.body
    simplify = functools.partial(simplified, results=program.parameters, keep_accesses=True)
    body = _Pairing(body := simplify(program.body)).paired(body)
    return simplify(_Attendance(body).taken(body))


def _waits(s: Statement) -> bool:
    return isinstance(s, Masked) and s.expected != _NO_LANES


class _Pairing:
    def __init__(self, body: Body) -> None:
        self._varying = varying_variables(body, set(BUILT_IN["threadIdx"]))
        simple = [s for s in walk(body) if not isinstance(s, If | Loop)]
        changes = collections.Counter(x for s in simple for x in s.changes)
        # The variables that follow from the launch alone, as the mask of a tile does.
        self._fixed: dict[Expression, Expression] = {}
        for s in simple:
            if isinstance(s, Assign) and changes[s.target] == 1 and s.target.type.kind != "f":
                value = self._resolved(s.value)
                if value.size < 100 and value.variables.isdisjoint(changes):
                    self._fixed[s.target] = value

    def _resolved(self, x: Expression) -> Expression:
        return substituted(x, lambda part: self._fixed.get(part, part))

    def paired(self, body: Body) -> list[Statement]:
        result: list[Statement] = []
        for s in (s.with_bodies(self.paired) for s in body):
            parts = isinstance(s, If) and s.condition.variables & self._varying
            result += self._around_pairs(s) if isinstance(s, If) and parts else [s]
        return result

    def _exchanges(self, side: Body, branch: If) -> Iterator[tuple[Any, int]]:
        """What each must have in common with its partner, and its position."""
        barriers = 0
        for position, s in enumerate(side):
            barriers += holds([s], Barrier)
            if not (isinstance(s, MaskedShuffle | MaskedBallot) and _waits(s)):
                continue
            if not (mask := self._resolved(s.expected)).variables & branch.changes:
                yield (type(s), s.value.type, mask, barriers), position

    def _around_pairs(self, s: If) -> list[Statement]:
        result: list[Statement] = []
        while True:
            partners = dict(reversed(list(self._exchanges(s.otherwise, s))))
            pairs = ((i, partners[x]) for x, i in self._exchanges(s.then, s) if x in partners)
            if not (pair := next(pairs, None)):
                return [*result, s]
            sides = list(zip((s.then, s.otherwise), pair, strict=True))
            first: Any = s.then[pair[0]]
            given = {name: Variable(name, x.type) for name, x in first.expressions.items()}
            del given["expected"]
            taken, got = Variable("taken", BOOL), Variable(first.target.name, first.target.type)
            before = (
                [*side[:i], *(Assign(x, side[i].expressions[name]) for name, x in given.items())]
                for side, i in sides
            )
            mask = self._resolved(first.expected)
            meeting = dataclasses.replace(first, target=got, expected=mask, **given)
            result += [Assign(taken, s.condition), If(taken, *before), meeting]
            s = If(taken, *([Assign(side[i].target, got), *side[i + 1 :]] for side, i in sides))  # type: ignore[attr-defined]


class _Attendance:
    """Where no exchange follows, simplifying removes all of this again."""

    def __init__(self, body: Body) -> None:
        self._varying = varying_variables(body, set(BUILT_IN["threadIdx"]))
        # The lanes that a thread went on without, and whether another went on without it.
        self._missed, self._is_late = Variable("missed", UNSIGNED), Variable("is_late", BOOL)
        self._afresh = [Assign(self._missed, _NO_LANES), Assign(self._is_late, FALSE)]

    def taken(self, body: Body) -> list[Statement]:
        return [*self._afresh, *self._among(None, body)]

    def _among(self, present: Variable | None, body: Body) -> list[Statement]:
        """`present` has the lanes that run the body, unless all do."""
        result: list[Statement] = []
        for s in body:
            if isinstance(s, If | Loop):
                parts = s.condition.variables & self._varying and any(map(_waits, walk([s])))
                same = functools.partial(self._among, present)
                result += self._parted(s) if parts else [s.with_bodies(same)]
            elif isinstance(s, MaskedShuffle | MaskedBallot):
                if _waits(s):
                    result.append(Require(apply("not", self._is_late), _complaint(s)))
                if _waits(s) and present:
                    absent = apply("bit_and", s.expected, apply("bit_not", present))
                    result.append(Assign(self._missed, apply("bit_or", self._missed, absent)))
                result.append(s.plain())
            else:
                result += [s, *self._afresh] if isinstance(s, Barrier) else [s]
        return result

    def _parted(self, s: If | Loop) -> list[Statement]:
        """Once the threads are together again, those that missed any lane tell the others."""

        def by_some(body: Body) -> Body:
            present = Variable("present", UNSIGNED)
            return [Ballot(present, TRUE), *self._among(present, body)]

        here, waiting = Variable("here", UNSIGNED), Variable("waiting", UNSIGNED)
        taken, waits = Variable("taken", BOOL), Variable("waits", BOOL)
        is_late = apply("and", cast(waiting, BOOL), apply("not", waits))
        result: list[Statement] = [
            Assign(taken, s.condition),
            s.with_bodies(by_some),
            Ballot(here, TRUE),
            Assign(waits, cast(apply("bit_and", self._missed, here), BOOL)),
            Ballot(waiting, waits),
            Assign(self._is_late, apply("or", self._is_late, is_late)),
            Assign(self._missed, apply("bit_and", self._missed, apply("bit_not", here))),
        ]
        other = next(filter(_waits, walk(s.otherwise)), None) if isinstance(s, If) else None
        if isinstance(s, If) and other and any(map(_waits, walk(s.then))):
            opposite = Variable("waiting_opposite", UNSIGNED)
            both_wait = apply("and", apply("and", waits, taken), cast(opposite, BOOL))
            result += [
                Ballot(opposite, apply("and", waits, apply("not", taken))),
                Require(apply("not", both_wait), _complaint(other)),
            ]
        return result


def _complaint(s: Any) -> str:
    return (
        f"lanes wait at another shuffle or vote for one that comes to that on {s.site}; move both "
        "out of their branches or loops, or give each a mask of the lanes that come to it"
    )
