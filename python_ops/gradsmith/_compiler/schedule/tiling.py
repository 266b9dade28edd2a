"""Tiles a nest over pairs, into code for a vector of rows, for a tile of pairs and for a result.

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
import itertools
from collections.abc import Iterator, Sequence

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import Expr, operands, reachable
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import Block, Loop, Placer, members_of
from gradsmith._compiler.schedule.fma import fused, quick_term, term_of, ungated
from gradsmith._compiler.schedule.interleaving import interleave_block
from gradsmith._compiler.schedule.program import (
    Nest,
    Stretch,
    Strides,
    TilePass,
    Tiling,
    segment_of,
)
from gradsmith._compiler.schedule.statements import Buffer, Lowered, Statement
from gradsmith._compiler.schedule.strides import NEXT
from gradsmith._compiler.schedule.wide_sums import MAX_KEPT, WideSums, parts_of


class _Slots:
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


class _Tiler:
    """Each part is a list of effects. `quick` may give a NaN where `exact` does not."""

    def __init__(self, b: Builder, nest: Nest) -> None:
        assert nest.tile_rows
        self._builder, self._nest, self.row = b, nest, nest.tile_rows
        (self.column,) = (x for x in nest.loops[-2:] if x is not self.row)
        self.combiner = nest.statements[0].formula
        self.panel, self.slots = _Slots(b), {self.row: _Slots(b), self.column: _Slots(b)}
        self.pack: dict[Expr, Expr] = {}
        self.finish: dict[Expr, list[Expr]] = {self.row: [], self.column: []}
        self.exact: list[Expr] = []
        self.quick: list[Expr] = []
        self.selection: Expr | None = None
        # For a shared search, the address of its chunks' extremes.
        self.extremes: Expr | None = None
        # By their axes, the sums that run after the tiles, and the slots of what is kept for them.
        self.wide_sums: dict[Expr, WideSums] = {}
        self.kept: dict[Expr, int] = {}

        values = reachable(entry.value for s in nest.statements for entry in s.entries)
        by_pair = [x for x in values if {self.row, self.column} <= x.free]
        costly = sum(map(costs.is_costly, by_pair))
        self.is_light = len(by_pair) <= costs.MAX_COPIED and costly <= costs.MAX_COPIED_COSTLY
        # Tiles add to their rows as fast as a product does, but not to their columns.
        self._makes_products = self.combiner == "Add" and any(
            self.column in s.owned and self._wide_loop(entry.at)
            for s in nest.statements
            for entry in s.entries
        )
        ways = {"pair_fold": self._add_fold, "store": self._add_store, "chunks": self._add_chunks}
        for statement in nest.statements:
            ways[statement.action](statement)
        for value, slot in self.kept.items():
            for effects, form in ((self.exact, value), (self.quick, ungated(b, value))):
                effects.append(self._effect("keep", self._live(self._packed(form)), data=slot))
        self.has_loops = any(x.op in ("for", "fold") for x in reachable(self.exact))

    def _wide_loop(self, value: Expr) -> Expr | None:
        return next(iter(value.free.difference(self._nest.loops)), None)

    def _effect(self, op: str, *args: Expr, data: object = None, wide: Expr | None = None) -> Expr:
        effect = self._builder.make(op, "other", *args, data=data)
        return self._builder.loop("for", "other", wide, effect) if wide else effect

    def _packed(self, root: Expr) -> Expr:
        """A value as a tile computes it: fused, with what the row alone decides from the panel."""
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
            self.pack[key] = self._effect("pack", slot, key, wide=common)
            changes[value] = b.make("packed", value.kind, self.panel.of(key, wide, width), row)
        return b.replace([root], changes)[0]

    def _live(self, value: Expr, op: str = "live") -> Expr:
        return self._builder.make(op, "real", value, self.row, self.column)

    def _offer(self, value: Expr) -> None:
        self.exact.append(self._effect("offer", self._packed(value), self.row, self.column))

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
                self.quick += self.exact[-1:] * (self._nest.statements[0].action == "pair_fold")
            return
        self._offer(self.selection.args[1])
        if self.selection.data.shortlist:
            self.extremes = self.selection.args[-2]
        found = b.make("accumulator", "other", b.constant(0), self.row)
        self.slots[self.row].of(found, None)
        for entry in statement.entries:
            offset, value, _ = b.replace(entry, {self.selection: found})
            self.finish[self.row].append(self._effect("store", offset, value, data=buffer))

    def _add_fold(self, statement: Statement) -> None:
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
                    self._effect("add_to", slot, *pair, exact, data=(side, 1), wide=wide)
                )
                sign, parts = self._quick_term(value, wide)
                self.quick.append(
                    self._effect("add_to", slot, *pair, *parts, data=(side, sign), wide=wide)
                )
            total = b.make("accumulator", "real", slot, side)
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


def _stretches(block: Block, pair: set[Expr]) -> Iterator[Stretch]:
    """Distributes the loops over a tile, so that each wide loop lies outside its own."""
    # The values that have an array, with an element for each pair.
    held: set[Expr] = set()

    def needed(roots: Sequence[Expr], given: set[Expr]) -> list[Expr]:
        found = reachable(roots, lambda x: operands(x) if x.free & pair and x not in given else ())
        return [x for x in found if x.free & pair]

    def steps(roots: Sequence[Expr]) -> list[Expr]:
        return [x for x in needed(roots, held) if x not in held]

    end = 0
    for is_loop, group in itertools.groupby(block, lambda item: isinstance(item, Loop)):
        end += len(items := list(group))
        for loop in (item for item in items if isinstance(item, Loop)):
            sums = [x for x in loop.members if x.op == "fold"]
            roots = [y for x in loop.members for y in (term_of(x) if x in sums else x.args[1:2])]
            once: Block = [x for x in loop.body if isinstance(x, Expr) and not x.free & pair]
            yield Stretch(steps(roots), [], sums, Loop(loop.members, once))
            held.update(sums)
        if not is_loop:
            own = [x for item in items for x in members_of(item)]
            reals = {x for x in own if x.kind == "real" and pair <= x.free}
            later = [
                x.args[1] if isinstance(item, Loop) else x
                for item in block[end:]
                for x in members_of(item)
            ]
            kept = [x for x in needed(later, held | reals) if x in reals]
            yield Stretch(steps([*(x for x in own if x.kind == "other"), *kept]), kept, [], None)
            held.update(kept)


def tile(lowered: Lowered, nest: Nest) -> None:
    if not nest.tile_rows:
        return
    b, placer, t = lowered.builder, Placer(), _Tiler(lowered.builder, nest)
    pair, per_item = {t.row, t.column}, {*nest.grid, segment_of(b)}
    effects = [*t.pack.values(), *t.quick, *t.exact, *itertools.chain(*t.finish.values())]
    effects += filter(None, [t.extremes])
    effects += (effect for sums in t.wide_sums.values() for effect in sums.effects)
    sizes = [*(slots.count for slots in (t.panel, *t.slots.values())), b.constant(len(t.kept))]
    outside = [*placer.invariants(effects, {*pair, *t.wide_sums}), *sizes]
    prologue = placer.block(placer.invariants(outside, per_item), None)
    body = placer.block(outside, per_item)
    *_, (_, strides, _) = nest.lanes.within(prologue + body, {})

    def code(effects: Sequence[Expr], along: Strides) -> Block:
        block = placer.block(effects, pair.union(along))
        for inner, found, _ in nest.lanes.within(block, strides | along):
            interleave_block(inner, found, lowered.compute_type)
        return block

    def one_pass(effects: Sequence[Expr], unrolls: bool) -> TilePass:
        return TilePass(list(_stretches(placer.block(effects, pair), pair)), unrolls)

    # Without a loop, a wider tile would only run out of registers.
    is_wide = t.has_loops or (t.combiner != "Add" and not t.extremes)
    is_retried = bool(t.quick) and t.is_light
    nest.tiling = Tiling(
        *(t.row, t.column, t.combiner, 4 if is_wide else 2, sizes, prologue, body),
        # A shared search takes rows that lie anywhere.
        pack=code(list(t.pack.values()), {t.row: None if t.extremes else NEXT}),
        finish={side: code(effects, {t.row: NEXT}) for side, effects in t.finish.items()},
        exact=one_pass(t.exact, unrolls=t.is_light and not is_retried),
        quick=one_pass(t.quick, unrolls=True) if is_retried else None,
        products=[x.product(code) for x in t.wide_sums.values()],
        selection=t.selection,
        extremes=t.extremes,
    )
