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
from collections.abc import Iterator

from gradsmith._compiler.codegen.nests.cpu import OnCpu
from gradsmith._compiler.codegen.nests.writer import length_of
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule.blocks import Block
from gradsmith._compiler.schedule.program import Stretch, TilePass, WideProduct
from gradsmith._compiler.schedule.strides import NEXT, SAME, Stride


class InTiles(OnCpu):
    # From lane to lane of a tile.
    _row_stride: Stride = NEXT

    def _once(self) -> None:
        assert self._nest.tiling
        self._tiling = self._nest.tiling
        self._block(self._tiling.prologue)
        self._line(f"{self._runner()};")
        with self._items():
            self._block(self._tiling.body)
            self._run()

    def _runner(self) -> str:
        """Declares what loops over the tiles."""
        tiling = self._tiling
        fields = [tiling.combiner, str(tiling.columns)]
        if tiling.selection:
            fields.append(self._selection_type(tiling.selection))
        return f"Pairs<T, {', '.join(fields)}> pairs({', '.join(map(self._name, tiling.sizes))})"

    def _run(self) -> None:
        tiling = self._tiling
        row, column = self._name(tiling.row), self._name(tiling.column)
        with self._lambda("pack", f"int64_t {row}, int count, auto panel"):
            self._block(tiling.pack)
        self._finish_rows()
        with self._lambda("finish_column", f"int64_t {column}, bool adds, auto accumulators"):
            self._block(tiling.finish[tiling.column])
        self._tile("exact", tiling.exact)
        if tiling.quick:
            self._tile("quick", tiling.quick)
        spans = ", ".join(map(self._span, (tiling.row, tiling.column)))
        steps = f"pack, {'quick' if tiling.quick else 'nullptr'}, exact, finish_rows, finish_column"
        for number, product in enumerate(tiling.products):
            self._wide_product(name := f"wide{number}", product)
            steps += f", {name}"
        self._line(f"pairs.run({spans}, poll, {steps});")

    def _wide_product(self, name: str, product: WideProduct) -> None:
        sides, axis = {self._tiling.row: "row", self._tiling.column: "column"}, product.axis
        self._held = {
            (side, self._lowered.builder.constant(slot)): f"term.{word}_sums[{slot}]"
            for side, word in sides.items()
            for slot in range(product.counts[side][1])
        }
        self._combine, arguments = "Add", []

        def write(word: str, parameters: str, block: Block) -> None:
            arguments.append(f"{name}_{word}")
            with self._lambda(arguments[-1], parameters, SAME):
                self._strides[axis] = NEXT
                self._block(block)

        at = {x: f"int64_t {self._name(x)}, int64_t {self._name(axis)}, int count" for x in sides}
        for side, word in sides.items():
            write(word, f"{at[side]}, Real* values", product.values[side])
        write("quick", "auto term", product.quick)
        write("exact", "auto term", product.exact)
        for x, word in sides.items():
            write(f"finish_{word}", f"{at[x]}, Real* accumulators, bool adds", product.finish[x])
        counts = (f"Side<{values}, {sums}>{{}}" for values, sums in product.counts.values())
        fields = "T{}", *counts, length_of(*axis.extents), *arguments
        self._line(f"WideSums {name}({', '.join(fields)});")

    def _finish_rows(self) -> None:
        row = self._tiling.row
        with self._lambda(
            "finish_rows", f"int64_t {self._name(row)}, int count, auto accumulators"
        ):
            self._block(self._tiling.finish[row])

    def _span(self, axis: Expr) -> str:
        return "{first, last}" if axis is self._nest.sweep else f"{{0, {length_of(*axis.extents)}}}"

    @contextlib.contextmanager
    def _lambda(self, name: str, parameters: str, row_stride: Stride = NEXT) -> Iterator[None]:
        outside, self._count = self._strides, "count"
        self._strides = {**outside, self._tiling.row: row_stride, self._tiling.column: SAME}
        with self._braces(f"const auto {name} = GS_STEP({parameters})", "};"):
            yield
        self._strides = outside

    def _poll_interrupts(self) -> None:
        """What loops over the tiles does."""

    def _compute(self, expr: Expr) -> str:
        if expr.op == "accumulator":
            return f"accumulators[{self._name(expr.args[0])}]"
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
            self._line(f"fold_into<{self._tiling.combiner}>({self._address(expr)}, {total}, adds);")
        elif expr.op == "keep":
            self._line(f"tile.keep(c, v, {expr.data}, {self._name(expr.args[0])});")
        elif expr.op == "give":
            self._line(f"values[{expr.data}] = {self._name(expr.args[0])};")
        elif expr.op == "add_into":
            self._line(f"add_into({self._address(expr)}, {self._name(expr.args[1])}, adds);")
        elif expr.op == "offer":
            self._line(f"tile.offer(c, v, {self._name(expr.args[0])});")
        elif expr.op == "add_to":
            total, (_, sign) = self._held[self._slot_of(expr)], expr.data
            first, *others = map(self._name, expr.args[3:])
            if others:
                self._line(f"{total} = fma({first}, {'-' * (sign < 0)}{others[0]}, {total});")
            else:
                self._line(f"{total} = {self._combine}::value({total}, {'-' * (sign < 0)}{first});")
        else:
            super()._step(expr)

    @staticmethod
    def _slot_of(add_to: Expr) -> tuple[Expr, Expr]:
        return add_to.data[0], add_to.args[0]

    def _tile(self, name: str, code: TilePass) -> None:
        self._each = "GS_EACH" if code.unrolls else "GS_EACH_ROLLED"
        combiner = self._tiling.combiner
        self._combine = f"Quick<{combiner}>" if name == "quick" else combiner
        names = dict(self._names)
        with self._lambda(name, "auto& tile", self._row_stride):
            for stretch in code.stretches:
                self._under_loop(stretch) if stretch.loop else self._stretch(stretch)
        self._names = names

    def _under_loop(self, stretch: Stretch) -> None:
        loop = stretch.loop
        assert loop
        i, end = self._name(loop.variable), length_of(*loop.variable.extents)
        totals = list(map(self._name, stretch.sums))
        for total in totals:
            self._line(f"auto {total} = tile.zeros();")
        with contextlib.ExitStack() as stack:
            first, step = "0", "1"
            if totals:
                head, end, step = self._blocks(loop, first, end, step, "kDepth")
                stack.enter_context(self._braces(head))
                first = f"{i}_block"
            for total in totals:
                self._line(f"auto {total}_block = tile.zeros();")
            with self._braces(f"for (int64_t {i} = {first}; {i} < {end}; {i} += {step})"):
                self._block(loop.body)
                self._stretch(stretch)
            for total in totals:
                self._line(f"{total} += {total}_block;")
        self._names.update((x, f"{self._name(x)}[c][v]") for x in stretch.sums)

    def _stretch(self, stretch: Stretch) -> None:
        """It fills an array for each value that is kept."""
        steps, kept, sums, _ = stretch
        if not (steps or sums):
            return
        row, column, each = self._tiling.row, self._tiling.column, self._each
        slots = dict.fromkeys(self._slot_of(x) for x in steps if x.op == "add_to")
        names = {slot: f"sum{number}" for number, slot in enumerate(slots)}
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
