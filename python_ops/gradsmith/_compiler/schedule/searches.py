"""Lets two searches among the same pairs, one along each axis, share most of their work.

    for i0 in n0:                                  for i0 in n0, i1 in n1:
        out0[i0] = argmin(f(i0, i1) for i1)            v0 = f(i0, i1)
    for i1 in n1:                            ->        tmp0[i0, chunk of i1] min= v0
        out1[i1] = argmin(f(i0, i1) for i0)            tmp1[i1, chunk of i0] min= v0
                                                   for i0 in n0:
                                                       out0[i0] = argmin(f(i0, i1) for i1 in ...)

The shared pass keeps no indices, and so needs no branch. Each search then visits only the chunks
whose extremes show that they hold one of the best k.
"""

import collections
import dataclasses
import itertools
from typing import NamedTuple

from gradsmith._compiler.graph.scalars import LOOPS, Builder, Expr, Extent, reachable
from gradsmith._compiler.schedule.fusion import fused
from gradsmith._compiler.schedule.space import MAX_LENGTHS, Space
from gradsmith._compiler.schedule.statements import Buffer, Entry, Statement
from gradsmith._compiler.schedule.storage import Storage

CHUNKS = 32  # Shortlist::kChunks
# A chunk is a whole number of the largest tiles.
_CHUNK_UNIT = 32
# With more, the second pass would visit too many of the chunks.
_MAX_K = 4


class _Search(NamedTuple):
    statement: Statement
    selection: Expr
    row: Expr

    @property
    def column(self) -> Expr:
        return self.selection.args[0]


class _Chunks(NamedTuple):
    """An axis in chunks. The last may overhang, and then repeats the last element."""

    number: Expr
    within: Expr
    extent: Extent

    @classmethod
    def of(cls, b: Builder, space: Space, extent: Extent) -> "_Chunks":
        most = CHUNKS * _CHUNK_UNIT
        units = space.derived("sum", (extent, most - 1), (most,))
        length = space.derived("product", (units, _CHUNK_UNIT))
        count = space.derived("sum", (extent, length), (length,), offset=-1)
        return cls(b.variable((count,), "outer"), b.variable((length,), "outer"), extent)

    def position(self, b: Builder) -> Expr:
        """With the overhang."""
        return b.plus(b.times(self.number, b.length(*self.within.extents)), self.within)

    def element(self, b: Builder) -> Expr:
        last = b.shifted(b.length(self.extent), -1)
        return b.make("integer", "int", self.position(b), last, data="Minimum")


def share_searches(scope: Storage) -> None:
    b, alike = scope.builder, collections.defaultdict(list)
    for search in (x for item in scope.statements for x in _searches_in(item)):
        names = {x: b.variable(x.extents, "pair") for x in (search.row, search.column)}
        (value,) = b.replace([search.selection.args[1]], names)
        alike[value, search.selection.data.top_k[1]].append(search)
    taken: set[Statement] = set()
    for first, second in (x for found in alike.values() for x in itertools.combinations(found, 2)):
        both = {first.statement, second.statement}
        has_room = len(scope.space.bounds) + 6 <= MAX_LENGTHS
        if first.row.extents == second.column.extents and has_room and not both & taken:
            taken |= both
            _share(scope, first, second)


def _searches_in(item: object) -> list[_Search]:
    """One for each loop that may be the rows."""
    if not isinstance(item, Statement) or item.action != "store":
        return []
    loops = [x for x in item.expressions() if x.op in (*LOOPS, "routine")]
    if len(loops) != 1 or loops[0].op != "select":
        return []
    (selection,), (column, value, _) = loops, loops[0].args
    offsets = [x.args[0] for x in reachable([value]) if x.op == "load"]
    if (
        value.kind != "real"
        or selection.data.top_k[0] > _MAX_K
        or selection.free != set(item.loops)
    ):
        return []
    return [
        _Search(item, selection, row)
        for row in item.loops
        if row.extents != column.extents and not any({row, column} <= x.free for x in offsets)
    ]


def _share(scope: Storage, *searches: _Search) -> None:
    b = scope.builder
    chunks = {x.row.extents: _Chunks.of(b, scope.space, *x.row.extents) for x in searches}
    place = min(scope.statements.index(search.statement) for search in searches)
    for search in searches:
        rows, columns = chunks[search.row.extents], chunks[search.column.extents]
        batch = [x for x in search.statement.loops if x is not search.row]
        owned = (*batch, rows.number, rows.within, columns.number)
        extremes = Buffer(scope.compute_type, tuple(x.extents[0] for x in owned))

        # Both passes must come to the same bits.
        value = fused(b, search.selection.args[1])
        indices = {search.row: rows.element(b), search.column: columns.element(b)}
        entry = Entry(b.ravel(owned, extremes.extents), b.replace([value], indices)[0], b.true)
        formula = "Maximum" if search.selection.data.top_k[1] else "Minimum"
        fold = Statement("fold", extremes, (*owned, columns.within), [entry], formula)

        padded = b.length(*rows.number.extents, *rows.within.extents)
        item = b.ravel(batch, extremes.extents[: len(batch)])
        start = b.times(
            b.plus(b.times(item, padded), search.row), b.length(*columns.number.extents)
        )
        shortlist = b.make("address", "other", start, data=extremes)
        length = b.length(*columns.within.extents)
        info = search.selection.data._replace(shortlist=True)
        narrowed = b.make(
            "select", "other", search.column, value, b.true, shortlist, length, data=info
        )
        entries = [
            Entry(*b.replace(entry, {search.selection: narrowed}))
            for entry in search.statement.entries
        ]
        at = scope.statements.index(search.statement)
        scope.statements[at] = dataclasses.replace(search.statement, entries=entries)
        scope.statements.insert(place, fold)
