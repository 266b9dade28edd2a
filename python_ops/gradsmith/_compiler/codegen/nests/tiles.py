"""C++ for a nest over pairs. A tile is a few columns by a few vectors of rows, held in registers.

    Real v0[kColumns][kVectors];                       // One for each pair of the tile.
    for (int64_t i2 = ...) {
      Real v1[kVectors];
      GS_EACH(v, kVectors) tile.unpack(v, i2, v1[v]);
      GS_EACH(c, kColumns) GS_EACH(v, kVectors) {
        v0[c][v] = fma(v1[v], load<Real>(in1, tile.column(c) * n2 + i2), v0[c][v]);
      }
    }

So a wide loop lies outside those over the tile, and each stretch between loops has its own.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from gradsmith._compiler.codegen.nests.cpu import OnCpu
from gradsmith._compiler.codegen.nests.tile_program import TileProgram
from gradsmith._compiler.codegen.nests.wide_sums import WideSums
from gradsmith._compiler.codegen.nests.writer import length_of
from gradsmith._compiler.graph.scalars import Expr, operands, reachable
from gradsmith._compiler.schedule.blocks import Block, Loop, Placer
from gradsmith._compiler.schedule.fusion import term_of
from gradsmith._compiler.schedule.program import segment_of
from gradsmith._compiler.schedule.strides import NEXT, SAME, Stride


class InTiles(OnCpu):
    # From lane to lane of a tile.
    _row_stride: Stride = NEXT

    def _once(self) -> None:
        program = self._program = TileProgram(self._lowered.builder, self._nest)
        self._placer, self._pair = Placer(), {program.row, program.column}
        rows, columns = program.finish.values()
        effects = [*program.pack.values(), *program.quick, *program.exact, *rows, *columns]
        effects += filter(None, [program.extremes])
        effects += (effect for sums in program.wide_sums.values() for effect in sums.effects)
        per_item = {*self._nest.grid, segment_of(self._lowered.builder)}
        outside = [
            *self._placer.invariants(effects, {*self._pair, *program.wide_sums}),
            *self._sizes(),
        ]
        self._block(self._placer.block(self._placer.invariants(outside, per_item), None))

        self._line(f"{self._runner()};")
        with self._items():
            self._block(self._placer.block(outside, per_item))
            self._run()

    def _sizes(self) -> list[Expr]:
        return [slots.count for slots in (self._program.panel, *self._program.slots.values())]

    def _runner(self) -> str:
        """Declares what loops over the tiles."""
        program = self._program
        fields = [program.combiner, "4" if program.has_loops or program.combiner != "Add" else "2"]
        if program.selection:
            fields.append(self._selection_type(program.selection))
        sizes = [*map(self._name, self._sizes()), str(len(program.kept))]
        return f"Pairs<T, {', '.join(fields)}> pairs({', '.join(sizes)})"

    def _run(self) -> None:
        program = self._program
        row, column = self._name(program.row), self._name(program.column)
        with self._lambda("pack", f"int64_t {row}, int count, auto panel"):
            self._for_one(list(program.pack.values()))
        self._finish_rows()
        with self._lambda("finish_column", f"int64_t {column}, bool adds, auto tallies"):
            self._for_one(program.finish[program.column])
        is_retried = bool(program.quick) and program.is_light
        self._tile("exact", program.exact, unrolls=program.is_light and not is_retried)
        if is_retried:
            self._tile("quick", program.quick, unrolls=True)
        spans = ", ".join(map(self._span, (program.row, program.column)))
        steps = f"pack, {'quick' if is_retried else 'nullptr'}, exact, finish_rows, finish_column"
        for number, sums in enumerate(program.wide_sums.values()):
            self._wide_sums(name := f"wide{number}", sums)
            steps += f", {name}"
        self._line(f"pairs.run({spans}, poll, {steps});")

    def _wide_sums(self, name: str, sums: WideSums) -> None:
        sides = {self._program.row: "row", self._program.column: "column"}
        self._held = {
            (side, self._lowered.builder.constant(slot)): f"term.{word}_sums[{slot}]"
            for side, word in sides.items()
            for slot in range(len(sums.finish[side]))
        }
        self._combine, arguments = "Add", []

        def write(word: str, parameters: str, effects: Sequence[Expr]) -> None:
            arguments.append(f"{name}_{word}")
            with self._lambda(arguments[-1], parameters, SAME):
                self._strides[sums.axis] = NEXT
                self._block(self._placer.block(effects, {*self._pair, sums.axis}))

        place = {
            x: f"int64_t {self._name(x)}, int64_t {self._name(sums.axis)}, int count" for x in sides
        }
        for side, word in sides.items():
            write(word, f"{place[side]}, Real* values", sums.values[side])
        write("quick", "auto term", sums.quick)
        write("exact", "auto term", sums.exact)
        for side, word in sides.items():
            write(f"finish_{word}", f"{place[side]}, Real* tallies, bool adds", sums.finish[side])
        counts = (f"Side<{len(sums.values[x])}, {len(sums.finish[x])}>{{}}" for x in sides)
        fields = "T{}", *counts, length_of(*sums.axis.extents), *arguments
        self._line(f"WideSums {name}({', '.join(fields)});")

    def _finish_rows(self) -> None:
        row = self._program.row
        with self._lambda("finish_rows", f"int64_t {self._name(row)}, int count, auto tallies"):
            self._for_one(self._program.finish[row])

    def _span(self, axis: Expr) -> str:
        return "{first, last}" if axis is self._nest.sweep else f"{{0, {length_of(*axis.extents)}}}"

    @contextlib.contextmanager
    def _lambda(self, name: str, parameters: str, row_stride: Stride = NEXT) -> Iterator[None]:
        outside, self._count = self._strides, "count"
        self._strides = {**outside, self._program.row: row_stride, self._program.column: SAME}
        with self._braces(f"const auto {name} = GS_STEP({parameters})", "};"):
            yield
        self._strides = outside

    def _for_one(self, effects: Sequence[Expr]) -> None:
        """For one vector of rows, or one column."""
        self._block(self._placer.block(effects, self._pair))

    def _poll_interrupts(self) -> None:
        """What loops over the tiles does."""

    def _compute(self, expr: Expr) -> str:
        if expr.op == "tallied":
            return f"tallies[{self._name(expr.args[0])}]"
        if expr.op == "given":
            return f"term.{expr.data}"
        if expr.op in ("live", "watched"):
            return f"tile.{expr.op}(c, v, {self._name(expr.args[0])})"
        return super()._compute(expr)

    def _step(self, expr: Expr) -> None:
        if expr.op == "pack":
            self._line("pack_into(panel, {}, {});".format(*map(self._name, expr.args)))
        elif expr.op == "accumulate":
            total = self._name(expr.args[1])
            self._line(
                f"fold_into<{self._program.combiner}>({self._address(expr)}, {total}, adds);"
            )
        elif expr.op == "keep":
            self._line(f"tile.keep(c, v, {expr.data}, {self._name(expr.args[0])});")
        elif expr.op == "give":
            self._line(f"values[{expr.data}] = {self._name(expr.args[0])};")
        elif expr.op == "add_into":
            self._line(f"add_into({self._address(expr)}, {self._name(expr.args[1])}, adds);")
        elif expr.op == "offer":
            self._line(f"tile.offer(c, v, {self._name(expr.args[0])});")
        elif expr.op == "tally":
            total, (_, sign) = self._held[self._slot_of(expr)], expr.data
            first, *others = map(self._name, expr.args[3:])
            if others:
                self._line(f"{total} = fma({first}, {'-' * (sign < 0)}{others[0]}, {total});")
            else:
                self._line(f"{total} = {self._combine}::value({total}, {'-' * (sign < 0)}{first});")
        else:
            super()._step(expr)

    @staticmethod
    def _slot_of(tally: Expr) -> tuple[Expr, Expr]:
        return tally.data[0], tally.args[0]

    def _tile(self, name: str, effects: Sequence[Expr], unrolls: bool) -> None:
        self._each = "GS_EACH" if unrolls else "GS_EACH_ROLLED"
        combiner = self._program.combiner
        self._combine = f"Quick<{combiner}>" if name == "quick" else combiner
        names = dict(self._names)
        with self._lambda(name, "auto& tile", self._row_stride):
            self._tile_block(self._placer.block(effects, self._pair))
        self._names = names

    def _tile_block(self, block: Block) -> None:
        # The values that have an array, with an element for each pair.
        held: set[Expr] = set()
        stretch: list[Expr] = []
        for place, item in enumerate([*block, None]):
            if isinstance(item, Expr):
                stretch.append(item)
                continue
            reals = {x for x in stretch if x.kind == "real" and self._pair <= x.free}
            later = [root for x in block[place:] for root in _roots(x)]
            kept = [x for x in self._needed(later, held | reals) if x in reals]
            self._stretch([x for x in stretch if x.kind == "other"], kept, held, sums=[])
            held, stretch = held.union(kept), []
            if item:
                self._tile_loop(item, held)

    def _needed(self, roots: Sequence[Expr], given: set[Expr]) -> list[Expr]:
        """What varies within a tile, down to the values that are given."""
        found = reachable(
            roots, lambda x: operands(x) if x.free & self._pair and x not in given else ()
        )
        return [x for x in found if x.free & self._pair]

    def _tile_loop(self, loop: Loop, held: set[Expr]) -> None:
        sums = [member for member in loop.members if member.op == "fold"]
        i, end = self._name(loop.variable), length_of(*loop.variable.extents)
        totals = list(map(self._name, sums))
        for total in totals:
            self._line(f"auto {total} = tile.zeros();")
        with contextlib.ExitStack() as stack:
            first, step = "0", "1"
            if sums:
                head, end, step = self._blocks(loop, first, end, step, "kDepth")
                stack.enter_context(self._braces(head))
                first = f"{i}_block"
            for total in totals:
                self._line(f"auto {total}_block = tile.zeros();")
            with self._braces(f"for (int64_t {i} = {first}; {i} < {end}; {i} += {step})"):
                self._block(
                    [x for x in loop.body if isinstance(x, Expr) and not x.free & self._pair]
                )
                effects = [member.args[1] for member in loop.members if member.op == "for"]
                self._stretch(effects, [], held, sums)
            for total in totals:
                self._line(f"{total} += {total}_block;")
        self._names.update((x, f"{self._name(x)}[c][v]") for x in sums)
        held.update(sums)

    def _stretch(
        self, effects: Sequence[Expr], kept: Sequence[Expr], held: set[Expr], sums: Sequence[Expr]
    ) -> None:
        """Code for every pair of the tile. It fills an array for each value that is `kept`."""
        steps = self._needed([*effects, *kept, *itertools.chain(*map(term_of, sums))], held)
        steps = [x for x in steps if x not in held]
        if not steps:
            return
        row, column, each = self._program.row, self._program.column, self._each
        slots = dict.fromkeys(self._slot_of(x) for x in steps if x.op == "tally")
        names = {slot: f"tally{number}" for number, slot in enumerate(slots)}
        self._held = {x: name + "[v]" * (x[0] is row) for x, name in names.items()}
        places = {
            name: f"tile.{'rows(v' if side is row else 'columns(c'}, {self._name(slot)})"
            for (side, slot), name in names.items()
        }
        by_row = {name: places[name] for (side, _), name in names.items() if side is row}
        by_column = {name: place for name, place in places.items() if name not in by_row}
        packed = {x: self._name(x).removesuffix("[v]") for x in steps if x.op == "packed"}
        self._strides.update(dict.fromkeys(packed))
        self._names.update((x, f"{name}[v]") for x, name in packed.items())

        for x in kept:
            self._line(f"auto {self._name(x)}_all = tile.zeros();")
        with self._braces(""):
            for x, name in packed.items():
                self._line(f"{self._type(x)} {name}[kTileVectors];")
                slot = self._name(x.args[0])
                self._line(f"GS_EACH(v, kTileVectors) tile.unpack(v, {slot}, {name}[v]);")
            for name, place in by_row.items():
                self._line(f"Real {name}[kTileVectors];")
                self._line(f"GS_EACH(v, kTileVectors) {name}[v] = {place};")
            with self._braces(f"{each}(c, tile.kColumns)"):
                self._line(f"const int64_t {self._name(column)} = tile.column(c);")
                for name, place in by_column.items():
                    self._line(f"Real {name} = {place};")
                with self._braces(f"{each}(v, kTileVectors)"):
                    self._line(
                        f"[[maybe_unused]] const auto [{self._name(row)}, count] = tile.vector(v);"
                    )
                    self._block([x for x in steps if x not in packed])
                    for x in kept:
                        self._line(f"{self._name(x)}_all[c][v] = {self._name(x)};")
                    for fold in sums:
                        total = f"{self._name(fold)}_block[c][v]"
                        self._line(f"{total} = {self._added(fold, total)};")
                for name, place in by_column.items():
                    self._line(f"{place} = {name};")
            for name, place in by_row.items():
                self._line(f"GS_EACH(v, kTileVectors) {place} = {name}[v];")
        self._names.update((x, f"{self._name(x)}_all[c][v]") for x in kept)


def _roots(item: Expr | Loop) -> Sequence[Expr]:
    if isinstance(item, Loop):
        return [member.args[1] for member in item.members]
    return [item]
