"""What a nest over pairs computes for a vector of rows, for a tile of pairs, and for a result.

    pack:     panel[k] = a[row, k]
    tile:     v0 = Exp(sum(Square(panel[k] - b[column, k]) for k))
              rows[k] += v0 * b[column, k]
              columns[0] += v0
    finish:   out0[row, k] = rows[k]
              out1[column] = columns[0]

All that depends on the row alone is packed into a panel, so that its lanes lie side by side. Each
result of a row or a column has a *slot*, which holds a vector. ops_cc/loops/pairs.h has the loops.
"""

import collections
from collections.abc import Sequence

from gradsmith._compiler.codegen.nests.wide_sums import MAX_KEPT, WideSums, parts_of
from gradsmith._compiler.graph.scalars import Builder, Expr, reachable
from gradsmith._compiler.schedule.costs import is_costly
from gradsmith._compiler.schedule.fusion import fused, quick_term, ungated
from gradsmith._compiler.schedule.program import Nest, segment_of
from gradsmith._compiler.schedule.statements import Buffer, Statement

# A tile with more expressions, or costly formulas, has enough to do for each pair alone.
_MAX_UNROLLED, _MAX_UNROLLED_COSTLY = 400, 4


class Slots:
    """Gives out places in an array: one for a value, and a run of them for one under a loop."""

    def __init__(self, b: Builder) -> None:
        self._builder, self.count = b, b.constant(0)
        self._starts: dict[object, Expr] = {}

    def of(self, key: object, wide: Expr | None, width: int = 1) -> Expr:
        b = self._builder
        if key not in self._starts:
            self._starts[key] = self.count
            self.count = b.plus(self.count, b.length(width, *wide.extents if wide else ()))
        start = self._starts[key]
        return b.plus(start, b.times(wide, b.constant(width))) if wide else start


class TileProgram:
    """Each part is a list of effects. `quick` may give a NaN where `exact` does not."""

    def __init__(self, b: Builder, nest: Nest) -> None:
        assert nest.tile_rows
        self._builder, self._nest, self.row = b, nest, nest.tile_rows
        (self.column,) = (x for x in nest.loops[-2:] if x is not self.row)
        self.combiner = nest.statements[0].formula
        self.panel, self.slots = Slots(b), {self.row: Slots(b), self.column: Slots(b)}
        self.pack: dict[Expr, Expr] = {}
        self.finish: dict[Expr, list[Expr]] = {self.row: [], self.column: []}
        self.exact: list[Expr] = []
        self.quick: list[Expr] = []
        self.selection: Expr | None = None
        # Of a shared search: the address of its chunks' extremes.
        self.extremes: Expr | None = None
        # By their axes, the sums that run after the tiles, and the slots of what is kept for them.
        self.wide_sums: dict[Expr, WideSums] = {}
        self.kept: dict[Expr, int] = {}

        values = reachable(entry.value for s in nest.statements for entry in s.entries)
        by_pair = [x for x in values if {self.row, self.column} <= x.free]
        costly = sum(map(is_costly, by_pair))
        self.is_light = len(by_pair) <= _MAX_UNROLLED and costly <= _MAX_UNROLLED_COSTLY
        # Tiles add to their rows as fast as a product does, but not to their columns.
        self._makes_products = self.combiner == "Add" and any(
            self.column in s.owned and self._wide_loop(entry.offset)
            for s in nest.statements
            for entry in s.entries
        )
        ways = {"tally": self._add_tally, "store": self._add_store, "chunks": self._add_chunks}
        for statement in nest.statements:
            ways[statement.action](statement)
        for value, slot in self.kept.items():
            for effects, form in ((self.exact, value), (self.quick, ungated(b, value))):
                effects.append(self._effect("keep", self._live(self._packed(form)), data=slot))
        self.has_loops = any(x.op in ("for", "fold") for x in reachable(self.exact))

    def _wide_loop(self, value: Expr) -> Expr | None:
        return next(iter(value.free.difference(self._nest.loops)), None)

    def _effect(self, op: str, *args: Expr, data: object, wide: Expr | None = None) -> Expr:
        effect = self._builder.make(op, "other", *args, data=data)
        return self._builder.loop("for", "other", wide, effect) if wide else effect

    def _packed(self, root: Expr) -> Expr:
        """As a tile computes it: fused, with what depends on the row alone read from the panel."""
        b, row = self._builder, self.row
        root = fused(b, root)

        def is_packed(x: Expr) -> bool:
            if row not in x.free or self.column in x.free or x.kind == "other":
                return False
            # An offset that follows from the row's number lets a vector be read whole.
            return x.kind != "int" or any(y.op == "load" and row in y.free for y in reachable([x]))

        changes = {}
        for value in filter(is_packed, reachable([root], lambda x: () if is_packed(x) else x.args)):
            # Loops of one length share a panel.
            wide = self._wide_loop(value)
            common = wide and b.variable(wide.extents, "packed")
            (key,) = b.replace([value], {wide: common} if wide and common else {})
            width = 2 if value.kind == "int" else 1
            slot = self.panel.of(key, common, width)
            self.pack[key] = self._effect("pack", slot, key, data=0, wide=common)
            changes[value] = b.make("packed", value.kind, self.panel.of(key, wide, width), row)
        return b.replace([root], changes)[0]

    def _live(self, value: Expr, op: str = "live") -> Expr:
        return self._builder.make(op, "real", value, self.row, self.column)

    def _offer(self, value: Expr) -> None:
        self.exact.append(
            self._effect("offer", self._packed(value), self.row, self.column, data=None)
        )

    def _add_chunks(self, statement: Statement) -> None:
        ((start, value, _),) = statement.entries
        self.extremes = self._builder.make("address", "other", start, data=statement.buffer)
        self._offer(value)

    def _add_store(self, statement: Statement) -> None:
        b, buffer = self._builder, statement.buffer
        self.selection = next((x for x in statement.expressions() if x.op == "select"), None)
        if not self.selection:
            for offset, value, _ in statement.entries:
                self.exact.append(self._effect("store", offset, self._packed(value), data=buffer))
            return
        self._offer(self.selection.args[1])
        if self.selection.data.shortlist:
            self.extremes = self.selection.args[-2]
        found = b.make("tallied", "other", b.constant(0), self.row)
        self.slots[self.row].of(found, None)
        for entry in statement.entries:
            offset, value, _ = b.replace(entry, {self.selection: found})
            self.finish[self.row].append(self._effect("store", offset, value, data=buffer))

    def _add_tally(self, statement: Statement) -> None:
        b, buffer = self._builder, statement.buffer
        assert buffer
        side = self.row if self.row in statement.owned else self.column
        terms = collections.defaultdict(list)
        for offset, value, _ in statement.entries:
            terms[offset].append(value)
        for offset, values in terms.items():
            wide = self._wide_loop(offset)
            if self._nest.is_merged(statement):
                offset = b.plus(b.times(segment_of(b), b.length(*buffer.extents)), offset)
            if wide and self._suit_a_product(values, wide):
                self._add_wide_sum(side, buffer, wide, offset, values)
                continue
            slot = self.slots[side].of((buffer, offset), wide)
            for value in values:
                pair = self.row, self.column
                exact = self._live(self._packed(value))
                self.exact.append(
                    self._effect("tally", slot, *pair, exact, data=(side, 1), wide=wide)
                )
                sign, parts = self._quick_term(value, wide)
                self.quick.append(
                    self._effect("tally", slot, *pair, *parts, data=(side, sign), wide=wide)
                )
            total = b.make("tallied", "real", slot, side)
            op = "store" if side is self.row else "accumulate"
            self.finish[side].append(self._effect(op, offset, total, data=buffer, wide=wide))

    def _suit_a_product(self, values: Sequence[Expr], wide: Expr) -> bool:
        kept = set(self.kept)
        for value in values:
            if (parts := parts_of(value, {self.row, self.column}, wide)) is None:
                return False
            kept.update(x for x in parts if wide not in x.free)
        # Pairs cuts its blocks to the size that a product takes only if it keeps something.
        return self._makes_products and 0 < len(kept) <= MAX_KEPT

    def _add_wide_sum(
        self, side: Expr, buffer: Buffer, wide: Expr, offset: Expr, values: Sequence[Expr]
    ) -> None:
        b, axis = self._builder, self._builder.variable(wide.extents, "wide")
        if axis not in self.wide_sums:
            self.wide_sums[axis] = WideSums(b, self.row, self.column, axis, self.kept)
        offset, *terms = b.replace([offset, *values], {wide: axis})
        self.wide_sums[axis].add(side, buffer, offset, terms)

    def _quick_term(self, value: Expr, wide: Expr | None) -> tuple[int, Sequence[Expr]]:
        """A sign, and one or two factors. The factor that most terms share silences dead pairs."""
        b = self._builder
        if self.combiner != "Add":
            return 1, [self._live(self._packed(value), "watched")]
        sign, factors = quick_term(b, value)
        parts = sorted(
            map(self._packed, factors),
            key=lambda x: (wide in x.free, not {self.row, self.column} <= x.free),
        )
        return sign, [self._live(parts[0], "watched"), *parts[1:]]
