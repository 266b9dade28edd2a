"""Guesses which accesses take elements beside those that the same thread took just before.

    r = image[3 * i]
    g = image[3 * i + 1]      ->      one group, of r and g
    m = mask[i]

On the CPU they share a window (ops_cc/loops/gangs/windows.h), which checks the guess as it runs.
"""

import collections
from collections.abc import Hashable, Iterator

from gradsmith._compiler.loops.expressions import Apply, Constant, Expression, is_constant
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Body,
    Load,
    Loop,
    Store,
    walk,
)

# Stands for the counter of any loop that steps by 1.
_COUNTER = "counter"

_Terms = frozenset[Hashable]


def neighbours(body: Body) -> Iterator[tuple[Array, list[Load | Store | Accumulate]]]:
    """Groups of accesses to one array, whose indices differ only by constants and counters."""
    known: dict[Expression, _Terms] = {}
    groups = collections.defaultdict(list)
    for s in walk(body):
        if isinstance(s, Loop):
            for x, step in s.steps.items():
                is_unit = is_constant(step, 1) or is_constant(step, -1)
                known[x] = frozenset([x, _COUNTER] if is_unit else [x])
        elif isinstance(s, Assign) and s.target not in s.reads:
            known[s.target] = _terms(s.value, known)
        elif isinstance(s, Load | Store | Accumulate):
            groups[s.source if isinstance(s, Load) else s.array, _terms(s.index, known)].append(s)
    for (array, terms), group in groups.items():
        if _COUNTER in terms or len({s.index for s in group}) > 1:
            yield array, group


def _terms(x: Expression, known: dict[Expression, _Terms]) -> _Terms:
    if isinstance(x, Apply) and x.op in ("add", "subtract", "cast"):
        return frozenset().union(*(_terms(operand, known) for operand in x.operands))
    return frozenset() if isinstance(x, Constant) else known.get(x, frozenset([x]))
