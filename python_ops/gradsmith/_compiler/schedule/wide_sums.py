"""Takes the sums with a long axis of their own out of the tiles, and makes a product of them.

    rows[k] += v0 * (a[row, k] - b[column, k])    ->    tile:     kept[0] = v0
                                                        row:      values[0] = a[row, k]
                                                        column:   values[0] = b[column, k]
                                                        term:     rows[0] += kept[0] * (... - ...)

The terms run after a whole block of tiles, with the lanes along k. ops_cc/loops/wide_sums.h has
their loops.
"""

from collections.abc import Callable, Sequence

from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import Expr, reachable
from gradsmith._compiler.schedule.blocks import Block
from gradsmith._compiler.schedule.fma import fused, quick_term
from gradsmith._compiler.schedule.program import Strides, WideProduct
from gradsmith._compiler.schedule.strides import NEXT

# The tiles keep so many values for each pair, at most.
MAX_KEPT = 4
# What a term may do with values of its row, its column and its pair.
_ARITHMETIC = ("formula", "where", "compare", "and", "or", "not")


def parts_of(value: Expr, pair: set[Expr], wide: Expr) -> list[Expr] | None:
    """What a term is made of, if it suits a product. Each lacks one of the three axes."""

    def is_term(x: Expr) -> bool:
        is_sign = (x.op, x.data) == ("formula", "Negative")
        return is_sign or {*pair, wide} <= x.free

    found = reachable([value], lambda x: x.args if is_term(x) else ())
    parts = [x for x in found if not is_term(x) and x.free & {*pair, wide}]
    is_long = not any(isinstance(n, int) and n <= SHORT for n in wide.extents)
    is_plain = all(x.op in _ARITHMETIC and x.kind != "int" for x in found if is_term(x))
    return parts if is_long and is_plain and all(x.kind == "real" for x in parts) else None


class WideSums:
    """The sums along one axis. They add to `kept`, the slots of what the tiles keep for any."""

    def __init__(self, b: Builder, row: Expr, column: Expr, axis: Expr, kept: dict[Expr, int]):
        self._builder, self._kept, self._pair, self.axis = b, kept, (row, column), axis
        self._slots: dict[Expr, dict[Expr, int]] = {row: {}, column: {}}
        # Lists of effects. Two are by the row or the column, and have one for each slot.
        self.values: dict[Expr, list[Expr]] = {row: [], column: []}
        self.finish: dict[Expr, list[Expr]] = {row: [], column: []}
        self.exact: list[Expr] = []
        self.quick: list[Expr] = []

    @property
    def effects(self) -> list[Expr]:
        lists = (*self.values.values(), *self.finish.values(), self.exact, self.quick)
        return [effect for effects in lists for effect in effects]

    def product(self, code: Callable[[Sequence[Expr], Strides], Block]) -> WideProduct:
        along: Strides = {self.axis: NEXT}
        return WideProduct(
            self.axis,
            {x: (len(self.values[x]), len(self.finish[x])) for x in self._pair},
            {x: code(self.values[x], along) for x in self._pair},
            {x: code(self.finish[x], along) for x in self._pair},
            code(self.quick, along),
            code(self.exact, along),
        )

    def add(self, side: Expr, buffer: object, offset: Expr, values: Sequence[Expr]) -> None:
        b, slot = self._builder, self._builder.constant(len(self.finish[side]))
        for value in values:
            parts = parts_of(value, set(self._pair), self.axis)
            assert parts is not None
            (term,) = b.replace([value], {part: self._given(part) for part in parts})
            sign, factors = quick_term(b, term)
            for effects, operands, flip in ((self.exact, [term], 1), (self.quick, factors, sign)):
                arguments = slot, *self._pair, *(fused(b, x) for x in operands)
                effects.append(b.make("add_to", "other", *arguments, data=(side, flip)))
        total = b.make("accumulator", "real", slot, side)
        self.finish[side].append(b.make("add_into", "other", offset, total, data=buffer))

    def _given(self, part: Expr) -> Expr:
        """What stands for it in a term."""
        b, (row, column) = self._builder, self._pair
        if self.axis not in part.free:
            name = f"of_pair({self._kept.setdefault(part, len(self._kept))})"
        else:
            side = column if column in part.free else row
            slots = self._slots[side]
            if part not in slots:
                slots[part] = len(slots)
                self.values[side].append(b.make("give", "other", part, side, data=slots[part]))
            name = f"{'row' if side is row else 'column'}_values[{slots[part]}]"
        return b.make("given", "real", row, column, data=name)
