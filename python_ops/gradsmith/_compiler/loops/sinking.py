"""Moves each load from shared memory down to where its value is first used.

    a = s[0]                    a = s[0]
    b = s[1]                    p = p * a
    p = p * a           ->      b = s[1]
    q = q * b                   q = q * b

People load a whole vector first. Its derivatives would then all wait in registers until the last.
"""

from gradsmith._compiler.loops.statements import Barrier, Body, If, Load, Loop, Statement

_MAX_DISTANCE = 200


def with_loads_sunk(body: Body) -> list[Statement]:
    # In reverse, so that the next statement is the last.
    later: list[Statement] = []
    for s in reversed(body):
        s = s.with_bodies(with_loads_sunk)
        place = len(later)
        if isinstance(s, Load) and s.source.space == "shared":
            while place > max(len(later) - _MAX_DISTANCE, 0) and _can_pass(s, later[place - 1]):
                place -= 1
        later.insert(place, s)
    return later[::-1]


def _can_pass(load: Load, s: Statement) -> bool:
    if isinstance(s, Barrier | If | Loop):
        return False
    return load.target not in s.reads | s.changes and s.changes.isdisjoint(load.reads)
