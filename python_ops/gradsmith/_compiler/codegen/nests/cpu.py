"""C++, in which one loop runs along the lanes of a vector.

    parallel for i0 in n0:              for (int64_t item = begin, ...) {
        out0[i0] = Exp(in0[i0])   ->      const Real v1 = load<Real>(in0, Run<T>{i0, 1, count});
                                          const Real v2 = Exp::value(v1);
                                          store(out0, Run<T>{i0, 1, count}, v2);
                                        }

`Real`, `Int` and `Bool` are vectors. A `Run` is an index that moves evenly from lane to lane.
"""

import contextlib
import math
from collections.abc import Iterator

from gradsmith._compiler.codegen.nests.writer import Writer, length_of
from gradsmith._compiler.graph.scalars import Expr, split_constant
from gradsmith._compiler.schedule.blocks import Block, Interleaved, Loop, Prefetch
from gradsmith._compiler.schedule.costs import MOST_LANES
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.statements import Buffer, Repeat
from gradsmith._compiler.schedule.strides import NEXT, SAME


def _folds(loop: Loop) -> list[Expr]:
    return [member for member in loop.members if member.op == "fold"]


class OnCpu(Writer):
    header = "loops/nests.h"

    def _turn_to(self, nest: Nest) -> None:
        super()._turn_to(nest)
        self._count = "1"
        # Whether all that is stored is also added up, to show any NaN.
        self._is_probed = False
        # In the interior of a loop, how its tests come out.
        self._known: dict[Expr, bool] = {}
        # Whether this is the function of a memoized loop.
        self._is_in_memo = False

    def _once(self) -> None:
        if quick := (exact := self._nest).quick:
            self._turn_to(quick)
            self._line("Real probe = 0;")
            with self._braces(""):
                self._is_probed = True
                super()._once()
            self._line("if (__builtin_expect(!any(probe != probe), 1)) return;")
            self._turn_to(exact)
        super()._once()

    def _probe(self, expr: Expr) -> None:
        if self._is_probed and expr.op == "store" and expr.args[1].kind == "real":
            self._line(f"probe = probe + {self._name(expr.args[1])};")

    def _step(self, expr: Expr) -> None:
        self._probe(expr)
        super()._step(expr)

    def _records(self, item: Interleaved | Prefetch) -> None:
        if isinstance(item, Prefetch):
            return self._line(f"prefetch_records({self._address(item.scatter)});")
        first, address = item.fields[0], self._address(item.fields[0])
        if first.op == "load":
            self._line(f"Real {self._name(first)}_all[{item.width}];")
            self._line(f"load_records({address}, {self._name(first)}_all);")
            for field, x in item.fields.items():
                self._line(f"const Real {self._name(x)} = {self._name(first)}_all[{field}];")
            return
        for x in item.members:
            self._probe(x)
        values = (self._term(item.fields[i]) for i in range(item.width))
        count = [str(self._count)] * (first.op == "accumulate")
        self._line(f"{first.op}_records({', '.join([address, *count, *values])});")

    def _address(self, access: Expr) -> str:
        if access.op != "load" or len(access.args) == 1 or access in self._known:
            return super()._address(access)
        rest, shift = split_constant(access.args[0])
        at, size = self._value(rest) if rest else "int64_t{0}", self._position(access.args[1])
        fields = f"{at}, {self._extent(shift)}, {size}"
        return f"{self._buffers[access.data.actual]}, Speculative{{{fields}}}"

    def _compute(self, expr: Expr) -> str:
        if expr.op == "is_index" and expr in self._known:
            return f"Bool::first({'kLanes<T>' if self._known[expr] else 0})"
        if expr.op == "where" and expr.args[0] in self._known:
            return self._value(expr.args[1 if self._known[expr.args[0]] else 2])
        if (expr.op, expr.kind) == ("where", "int") and not self._varies(expr):
            return "any({}) ? {} : {}".format(*map(self._name, expr.args))
        if expr.op == "is_index" and self._strides.get(expr.args[0]) == NEXT:
            return f"lanes_inside<T>({', '.join(map(self._position, expr.args))})"
        return super()._compute(expr)

    def _offset(self, buffer: Buffer, offset: Expr) -> str:
        is_padded = buffer.is_padded and buffer.dtype == self._lowered.compute_type
        # The items of a task may end within a row, where those of another task begin.
        ends_anywhere = self._lanes.outermost() and len(self._nest.grid) > 1
        if is_padded and self._strides.get(offset) == NEXT and not ends_anywhere:
            return f"Whole{{{self._name(offset)}}}"
        return self._value(offset)

    def _take_steps(self, repeat: Repeat) -> None:
        """Each step goes over all items, so that no item waits for its own step before."""
        self._repeat(repeat, self._once)

    def _scatter_target(self, buffer: Buffer, slot: int) -> str:
        return f"static_cast<double*>(frame.buffers[{slot}])"

    @contextlib.contextmanager
    def _items(self) -> Iterator[None]:
        if self._nest.sweep and self._nest.is_segmented:
            length = self._length(*self._nest.sweep.extents)
            self._line("const int64_t first = segment * frame.segment_length;")
            self._line(f"const int64_t last = lesser({length}, first + frame.segment_length);")
        with self._memos(self._nest.body), self._grid_loop():
            yield

    @contextlib.contextmanager
    def _grid_loop(self) -> Iterator[None]:
        if not self._nest.grid:
            yield
            return
        along_lanes = self._lanes.outermost()
        self._strides |= along_lanes
        if along_lanes and len(self._nest.grid) == 1:
            with self._braces("for (int64_t item = begin; item < end; item += kLanes<T>)"):
                self._unravel_item()
                self._line(f"const int count = {self._live(self._nest.grid[0], 'end - item')};")
                self._count = "count"
                yield
            return
        with self._braces("for (int64_t item = begin, taken = 1; item < end; item += taken)"):
            self._unravel_item()
            for variable in along_lanes:
                length = self._length(*variable.extents)
                left = f"lesser(end - item, {length} - {self._name(variable)})"
                self._line(f"const int count = taken = {self._live(variable, left)};")
                self._count = "count"
            yield

    def _live(self, variable: Expr, left: str) -> str:
        """How many lanes have work. Tasks and segments are cut at whole vectors."""
        factor = math.prod(n for n in variable.extents if isinstance(n, int))
        is_whole = factor % MOST_LANES == 0 and not self._nest.tile_rows
        return "kLanes<T>" if is_whole else f"lesser(kLanes<T>, {left})"

    def _range(self, loop: Loop) -> tuple[str, str, str]:
        step = "kLanes<T>" if self._lanes.runs_along(loop) else "1"
        if loop.variable is self._nest.sweep and self._nest.is_segmented:
            return "first", "last", step
        return "0", self._length(*loop.variable.extents), step

    def _steps(self, loop: Loop) -> None:
        if loop.interior:
            first, last, _ = self._range(loop)
            with self._braces(""):
                self._line(f"Interior interior{{{first}, {last}}};")
                for terms, end, holds in loop.interior.values():
                    start, size = " + ".join(map(self._position, terms)) or "0", self._position(end)
                    self._line(f"interior.{'within' if holds else 'beside'}({start}, {size});")
                return super()._steps(loop)
        with self._memos(loop.body):
            super()._steps(loop)

    @contextlib.contextmanager
    def _memos(self, block: Block) -> Iterator[None]:
        """Around the loop over a block, a memo and a function for each memoized loop in that."""
        loops = [x for x in block if isinstance(x, Loop) and x.memo_key]
        with self._braces("") if loops else contextlib.nullcontext():
            memos = list(map(self._declare_memo, loops))
            yield
            for memo in memos:
                self._line(f"{memo}.catch_up({memo}_loop);")

    def _declare_memo(self, loop: Loop) -> str:
        memo, folds = f"{self._name(loop.members[0])}_memo", _folds(loop)
        self._line(f"Memo<T, {len(loop.memo_key)}, {len(folds)}> {memo};")
        head = f"const auto {memo}_loop = [=, &poll](auto& memo, [[maybe_unused]] Real times)"
        with self._braces(head, "};"):
            self._line("[[maybe_unused]] const int count = memo.count;")
            for i, x in enumerate(loop.memo_key):
                self._line(f"const auto {self._name(x)} = memo.{x.kind}_at({i});")
            outside, self._count, self._is_in_memo = self._count, "count", True
            super()._loop(loop)
            self._count, self._is_in_memo = outside, False
            for i, x in enumerate(folds):
                self._line(f"memo.results[{i}] = {self._name(x)};")
        return memo

    def _loop(self, loop: Loop) -> None:
        if not loop.memo_key:
            return super()._loop(loop)
        memo, folds = f"{self._name(loop.members[0])}_memo", _folds(loop)
        self._strides |= dict.fromkeys(loop.members)
        for x in folds:
            self._line(f"Real {self._name(x)} = {self._identity(x)};")
        with self._braces(f"if (any({self._name(loop.guard)}))"):
            # To add 0 turns -0 into 0.
            parts = (self._name(x) + " + Real(0)" * adds for x, adds in loop.memo_key.items())
            key = ", ".join(parts)
            scatters = str(len(folds) < len(loop.members)).lower()
            self._line(f"{memo}.run({memo}_loop, {scatters}, {self._count}, {key});")
            for i, x in enumerate(folds):
                self._line(f"{self._name(x)} = {memo}.results[{i}];")

    def _term(self, effect: Expr) -> str:
        return super()._term(effect) + " * times" * self._is_in_memo

    def _one_step(self, loop: Loop, end: str, has_dead_lanes: bool = False) -> None:
        if not self._lanes.runs_along(loop):
            return super()._one_step(loop, end)
        i, self._count = self._name(loop.variable), "count"
        if loop.interior:
            self._known = {x: bound.holds for x, bound in loop.interior.items()}
            self._line(f"const int64_t stop = interior.stop({i}, {end});")
            with self._braces(f"for (; {i} + kLanes<T> <= stop; {i} += kLanes<T>)"):
                self._line("[[maybe_unused]] constexpr int count = kLanes<T>;")
                super()._one_step(loop, end)
            self._known = {}
            self._line(f"if ({i} >= {end}) break;")
        self._line(f"const int count = {self._live(loop.variable, f'{end} - {i}')};")
        super()._one_step(loop, end, has_dead_lanes=True)

    def _merge(self, loop: Loop, member: Expr) -> None:
        if self._lanes.runs_along(loop) and (member.op, member.kind) == ("fold", "real"):
            name = self._name(member)
            self._line(f"{name} = across_lanes<{member.data.combiner}>({name});")

    def _declare_poll(self) -> None:
        self._line("[[maybe_unused]] InterruptPoll poll(frame.watch);")

    def _poll_interrupts(self) -> None:
        self._line("poll.tick();")

    def _varies(self, expr: Expr) -> bool:
        return self._strides.get(expr, SAME) is None

    def _value(self, expr: Expr) -> str:
        stride = self._strides.get(expr, SAME) if expr.kind == "int" else None
        if stride is None or stride == SAME:
            return self._name(expr)
        factor = length_of(abs(stride[0]), *stride[1])
        return f"Run<T>{{{self._name(expr)}, {'-' * (stride[0] < 0)}{factor}, count}}"

    def _apply(self, function: str, result: str, args: list[str]) -> str:
        if result == "int64_t":
            return super()._apply(function, result, args)
        return f"{result.lower()}_lanes<{function}, T>({', '.join(args)})"
