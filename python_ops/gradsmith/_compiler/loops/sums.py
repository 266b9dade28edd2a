"""Finds the arrays that a kernel reads only to add to them.

    old = y[i]
    y[i] = old + a      ->      y[i] += a

No derivative needs the values of such an array, so a gradient has no store to undo there.
"""

import collections
import itertools
from collections.abc import Iterator

from gradsmith._compiler.loops.expressions import Named
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Assign,
    Body,
    If,
    Load,
    Loop,
    Statement,
    Store,
    increment,
    live_after_each,
    rewritten,
    walk,
)


def with_sums(body: Body) -> Body:
    pairs = list(_updates(body, frozenset()))
    loads = collections.Counter(s.source for s in walk(body) if isinstance(s, Load))
    updates = collections.Counter(load.source for load, _, _ in pairs)
    replacements: dict[Statement, Body] = {}
    for load, store, total in pairs:
        if updates[load.source] == loads[load.source]:
            replacements |= {load: [], store: [total]}
    return rewritten(body, lambda s: replacements.get(s, [s]))


def _updates(body: Body, live: frozenset[Named]) -> Iterator[tuple[Load, Store, Accumulate]]:
    afters = list(map(frozenset, live_after_each(body, live)))
    for s, after in zip(body, afters, strict=True):
        if isinstance(s, If):
            yield from itertools.chain(_updates(s.then, after), _updates(s.otherwise, after))
        elif isinstance(s, Loop):
            yield from _updates(s.body, after | s.reads)
    for load, store, after in zip(body, body[1:], afters[1:], strict=False):
        if not (isinstance(load, Load) and isinstance(store, Store)) or load.target in after:
            continue
        if (load.source, load.index) != (store.array, store.index) or load.target.type.kind != "f":
            continue
        if amount := increment(Assign(load.target, store.value)):
            yield load, store, Accumulate(store.array, store.index, amount, store.site, False)
