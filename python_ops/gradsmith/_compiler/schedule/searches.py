"""Lets two searches among the same pairs, one along each axis, share most of their work.

    for i0 in n0:                                  for i0 in n0, i1 in n1:
        out0[i0] = argmin(f(i0, i1) for i1)            v0 = f(i0, i1)
    for i1 in n1:                            ->        tmp0[chunk of i1, i0] min= v0
        out1[i1] = argmin(f(i0, i1) for i0)            tmp0[chunk of i0, n0 + i1] min= v0
                                                   for i0 in n0:
                                                       out0[i0] = argmin(f(i0, i1) for i1 in ...)

The shared pass keeps no indices, and so needs no branch. Each search then visits only the chunks
whose extremes show that they hold one of the best k. Both passes run in tiles, which give a value
the same bits in either. ops_cc/loops/searches.h has their loops.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule.pairs import pairings_of
from gradsmith._compiler.schedule.space import MAX_LENGTHS
from gradsmith._compiler.schedule.statements import Buffer, Entry, Lowered, Statement

_CHUNKS = 32  # Chunks::kMost
# Lets the end of a row of extremes be read as a whole vector, and keeps the rows from falling into
# the same sets of the cache.
_SPARE = 16
# With more, the second pass would visit too many of the chunks.
_MAX_K = 4


class _Search(NamedTuple):
    statement: Statement
    selection: Expr
    row: Expr

    @property
    def column(self) -> Expr:
        return self.selection.args[0]


def share_searches(lowered: Lowered) -> None:
    b, alike = lowered.builder, collections.defaultdict(list)
    for search in _searches(lowered):
        names = {x: b.variable(x.extents, "pair") for x in (search.row, search.column)}
        (value,) = b.replace([search.selection.args[1]], names)
        alike[value, search.selection.data.top_k[1]].append(search)
    taken: set[Statement] = set()
    for first, second in (x for found in alike.values() for x in itertools.combinations(found, 2)):
        both = {first.statement, second.statement}
        has_room = len(lowered.space.bounds) < MAX_LENGTHS
        if first.row.extents == second.column.extents and has_room and not both & taken:
            taken |= both
            _share(lowered, first, second)


def _searches(lowered: Lowered) -> Iterator[_Search]:
    for statement in (item for item in lowered.body if isinstance(item, Statement)):
        for pairing in pairings_of(lowered.builder, statement) if statement.selections else ():
            search = _Search(statement, statement.selections[0], pairing.rows)
            is_apart = search.row.extents != search.column.extents and not pairing.contiguous
            if is_apart and search.selection.data.top_k[0] <= _MAX_K:
                yield search


def _share(lowered: Lowered, first: _Search, second: _Search) -> None:
    b = lowered.builder
    batch = [x for x in first.statement.loops if x is not first.row]
    width = lowered.space.derived("sum", (*first.row.extents, *second.row.extents, _SPARE))
    extremes = Buffer(lowered.compute_type, (*(x.extents[0] for x in batch), _CHUNKS, width))
    start = b.index([*batch, b.constant(0), b.constant(0)], extremes.extents)
    offset = b.ravel(start.args, extremes.extents)
    place = min(lowered.body.index(search.statement) for search in (first, second))

    for search, side in ((first, b.constant(0)), (second, b.length(*first.row.extents))):
        own = b.make("address", "other", b.plus(offset, side), data=extremes)
        info = search.selection.data._replace(shortlist=True)
        narrowed = b.make("select", "other", *search.selection.args, own, search.row, data=info)
        change = functools.partial(b.replace, changes={search.selection: narrowed})
        lowered.body[lowered.body.index(search.statement)] = search.statement.rewritten(change)

    formula = "Maximum" if first.selection.data.top_k[1] else "Minimum"
    entry = Entry(start, first.selection.args[1], b.true)
    loops = (*batch, first.row, first.column)
    lowered.body.insert(place, Statement("chunks", extremes, loops, [entry], formula))
