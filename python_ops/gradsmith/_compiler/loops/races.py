"""Makes the kernel that looks for another's races.

    s[t] = x[i]                 claim(s[t], store)
    y[i] = s[7 - t]     ->      claim(s[7 - t], load)

An access needs no claim if its index proves that it meets no other thread's, or if barriers stand
between. The rest of the kernel stays only as far as a claim depends on it. Claims of one element
meet in its *note*, as ops_cc/loops/races.h tells.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Set
from typing import NamedTuple

from gradsmith._compiler.loops.expressions import Constant, Expression, Named, Variable, constant
from gradsmith._compiler.loops.operators import LONG
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import (
    Access,
    Array,
    Assign,
    Barrier,
    Body,
    Claim,
    If,
    Load,
    Loop,
    Statement,
    Store,
    array_in,
    arrays_of,
    holds,
    loaded_by,
    reads_of,
    rewritten,
    stepped,
    written_by,
)

# The barriers that may have been the latest. None stands for the start.
_Latest = frozenset[Barrier | None]


class _Kind(NamedTuple):
    """Accesses to one array that are alike in this can clash with the same others."""

    way: str
    stored: Constant | None
    owner: Hashable
    latest: _Latest

    def may_clash(self, other: "_Kind", space: str) -> bool:
        agree = self.way == other.way and (self.way != "store" or self.stored is not None)
        is_harmless = agree and self.stored == other.stored
        is_own = self.owner is not None and self.owner == other.owner
        are_apart = space == "shared" and self.latest.isdisjoint(other.latest)
        return not (is_harmless or is_own or are_apart)


def _way(s: Access) -> str:
    return "load" if isinstance(s, Load) else "store" if isinstance(s, Store) else "atomic"


def _follow_barriers(body: Body, latest: _Latest, found: dict[Access, _Latest]) -> _Latest:
    for s in body:
        if isinstance(s, Barrier):
            latest = frozenset([s])
        elif isinstance(s, If):
            latest = _follow_barriers(s.then, latest, found) | _follow_barriers(
                s.otherwise, latest, found
            )
        elif isinstance(s, Loop):
            latest |= _last_barriers(s.body)
            _follow_barriers(s.body, latest, found)
        elif isinstance(s, Access):
            found[s] = latest
    return latest


def _last_barriers(body: Body) -> _Latest:
    last: _Latest = frozenset()
    for s in body:
        if isinstance(s, Barrier):
            last = frozenset([s])
        elif isinstance(s, If | Loop):
            sides = (s.then, s.otherwise) if isinstance(s, If) else [s.body]
            last = last.union(*map(_last_barriers, sides))
    return last


def _suspects(body: Body, owners: Mapping[Access, Hashable]) -> dict[Statement, bool]:
    """The accesses that may race, each with whether two stores could clash there."""
    latest: dict[Access, _Latest] = {}
    _follow_barriers(body, frozenset([None]), latest)
    alike: dict[Array, dict[_Kind, list[Access]]] = {
        x: collections.defaultdict(list) for x in written_by(body) if x.space != "local"
    }
    for s, barriers in latest.items():
        if (array := array_in(s)) in alike:
            stored = s.value if isinstance(s, Store) and isinstance(s.value, Constant) else None
            alike[array][_Kind(_way(s), stored, owners.get(s), barriers)].append(s)
    suspects: dict[Statement, bool] = {}
    for array, kinds in alike.items():
        for kind, accesses in kinds.items():
            if rivals := {other.way for other in kinds if kind.may_clash(other, array.space)}:
                suspects |= dict.fromkeys(accesses, kind.way == "store" and "store" in rivals)
    return suspects


def _scopes(body: Body, array: Array) -> list[str]:
    if array.space == "shared":
        return ["interval"]
    places = [place for place, s in enumerate(body) if array in arrays_of([s])]
    is_parted = holds(body[places[0] : places[-1] + 1], Barrier)
    return ["interval", "blocks"] if is_parted else ["threads"]


def race_check(body: Body, owners: Mapping[Access, Hashable]) -> Body:
    """Empty if there can be no race.

    Args:
        body: All threads of a block must reach each of its barriers.
        owners: What `privacy.owners_of` gives.
    """
    if not (suspects := _suspects(body, owners)):
        return []
    interval = Variable("interval", LONG)
    notes: dict[tuple[Array, str], Array] = {}
    scopes = functools.cache(functools.partial(_scopes, body))

    def claim(s: Access, scope: str) -> Claim:
        array = array_in(s)
        if (array, scope) not in notes:
            like = array.like(f"{array.name}_notes")
            notes[array, scope] = dataclasses.replace(like, type=LONG, primal=array)
        value: Expression | None = s.value if isinstance(s, Store) and suspects[s] else None
        when = interval if scope == "interval" else constant(0, LONG)
        return Claim(notes[array, scope], s.index, _way(s), scope, when, value, s.site)

    def claiming(s: Statement) -> Body:
        if isinstance(s, Barrier):
            return [s, stepped(interval, 1)]
        if isinstance(s, Access) and s in suspects:
            return [*(claim(s, scope) for scope in scopes(array_in(s))), s]
        return [s]

    return simplified([Assign(interval, constant(0, LONG)), *rewritten(body, claiming)], [])


def deciding(check: Body) -> Set[Named]:
    """All on which it depends which elements the threads claim."""
    places = rewritten(
        check, lambda s: [dataclasses.replace(s, value=None) if isinstance(s, Claim) else s]
    )
    places = simplified(places, [])
    return reads_of(places) | loaded_by(places)
