"""Runs a block on the CPU: a loop over its gangs for each stretch between two barriers.

    s[t] = a                GS_EACH_GANG { s[t] = a; }
    barrier()       ->
    b = s[0]                GS_EACH_GANG { b = s[0]; }

What a gang carries from one stretch to another lies in an array of `Locals`. All threads agree on
any branch or loop around a barrier (see `loops/barriers.py`), so the first thread decides those.
"""

import itertools
from collections.abc import Set

from gradsmith._compiler.codegen.threads.gangs import GangWriter
from gradsmith._compiler.codegen.threads.windows import neighbours
from gradsmith._compiler.loops.barriers import waits
from gradsmith._compiler.loops.expressions import Expression, Named, Variable, cast, ordered
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.operators import C_TYPES, LONG
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Body,
    If,
    Load,
    Loop,
    Pop,
    Push,
    Statement,
    Store,
    Vote,
    arrays_of,
    changes_of,
    holds,
    live_after_each,
    reads_of,
    replaced_by,
    variables_in,
    walk,
)


class OnCpu(GangWriter):
    header = "loops/threads_cpu.h"

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        # A task adds to these in pages of its own, so that sums do not depend on timing.
        self.paged = launch.summed
        self._carried: set[Variable] = set()
        self._has_barriers = any(map(waits, launch.body))
        self._groups = [
            (array, group)
            for array, group in neighbours(launch.body)
            if array.space == "global" and array not in self.paged
            if all(self.varies(s.index) for s in group)
        ]

    def bind(self, array: Array, start: str, number: int | None = None) -> None:
        kind, parts = "const Direct", [start, self.size(array)]
        if array in self.paged:
            kind = "Summed" if array in self.launch.only_summed else "const Paged"
            parts.append(f"launch.pages[{number}]")
        self.line(f"{kind}<{self.pointee(array)}> {self.name(array)}{{{', '.join(parts)}}};")

    def run(self) -> None:
        self.line("const Extent gridDim = launch.grid, blockDim = launch.block;")
        self.line("const Gangs gangs(blockDim);")
        self.line("InterruptPoll poll(launch.watch);")
        self.line(f"const Storage<Trail[{len(self._groups) or 1}]> trails(gangs.count);")
        before, self.lines = self.lines, []
        with self.braces("GS_EACH_BLOCK"):
            self.begin_block()
            self._block(self.launch.body, set())
        self.lines, blocks = before, self.lines
        if self._keeps_locals:
            self._declare_locals()
        self.lines += blocks
        for array in ordered(self.paged & self.launch.only_summed):
            self.line(f"{self.name(array)}.flush();")

    @property
    def _keeps_locals(self) -> bool:
        return self._has_barriers or bool(self.launch.arrays_in("local"))

    def begin_block(self) -> None:
        if self.launch.arrays_in("shared"):
            self.line("shared.clear();")
        if self._has_barriers:
            self.line("locals.clear();")

    def barrier(self) -> None:
        self.line("// __syncthreads()")

    def _declare_locals(self) -> None:
        with self.braces("struct Locals", "};"):
            self.line("Gang<int> tape_top;")
            for x in ordered(self._carried):
                self.line(f"{self.type_of(x)} {self.name(x)};")
            for array in self.launch.arrays_in("local"):
                self.line(f"Local<{C_TYPES[array.type]}, {array.length}> {self.name(array)};")
        self.line(f"const Storage<Locals> locals({'gangs.count' if self._has_barriers else 1});")

    def _block(self, body: Body, live: Set[Named]) -> None:
        pairs = zip(body, live_after_each(body, live), strict=True)
        for has_barrier, group in itertools.groupby(pairs, lambda pair: waits(pair[0])):
            if has_barrier:
                for statement, after in group:
                    self._together(statement, after)
            else:
                stretch, afters = zip(*group, strict=True)
                self._stretch(stretch, afters[-1])

    def _together(self, s: Statement, live: Set[Named]) -> None:
        if isinstance(s, If):
            with self.braces(f"if ({self._in_gang(s.condition, '0')}[0])"):
                self._block(s.then, live)
            if s.otherwise:
                with self.braces("else"):
                    self._block(s.otherwise, live)
        elif isinstance(s, Loop):
            with self.looping(f"while ({self._in_gang(s.condition, '0')}[0])"):
                self._block(s.body, live | s.reads)
        else:
            self.barrier()
        if isinstance(s, Vote):
            self._carried.add(s.target)
            with self.braces(""):
                self.line("bool vote = false;")
                self.line(f"GS_EACH_GANG vote |= any(active && {self._in_gang(s.value, 'gang')});")
                self.line(f"GS_EACH_GANG locals[gang].{self.name(s.target)} = vote;")

    def _fetches(self, names: Set[Named], gang: str) -> list[str]:
        self._carried |= (variables := variables_in(names) - self.given)
        return [
            f"{self.type_of(x)} {self.name(x)} = locals[{gang}].{self.name(x)};"
            for x in ordered(variables)
        ]

    def _in_gang(self, x: Expression, gang: str) -> str:
        return f"[&] {{ {' '.join(self._fetches(x.variables, gang))} return {self.spread(x)}; }}()"

    def _open_windows(self, body: Body) -> None:
        statements = set(walk(body))
        for number, (array, group) in enumerate(self._groups):
            if not statements.isdisjoint(group):
                self.line(f"Window window{number}({self.name(array)}, trails[gang][{number}]);")
                self.windows.update(dict.fromkeys(group, f"window{number}"))

    def _stretch(self, body: Body, live: Set[Named]) -> None:
        handed_on = variables_in(changes_of(body) & live)
        taken_up = reads_of(body) | (handed_on - replaced_by(body))
        self._carried |= handed_on
        # Without barriers, each gang is done with its locals and its tape before the next begins.
        own, declared = "gang" if self._has_barriers else "0", set(self.given)
        with self.braces("GS_EACH_GANG"):
            if self._has_barriers:
                declared |= taken_up
                for fetch in self._fetches(taken_up, own):
                    self.line(fetch)
            elif self._keeps_locals:
                self.line("locals.clear();")
            self.declare(taken_up, declared)
            for array in ordered(x for x in arrays_of(body) if x.space == "local"):
                self.line(f"auto& {self.name(array)} = locals[{own}].{self.name(array)};")
            self._open_windows(body)
            if has_tape := holds(body, (Push, Pop)):
                top = "locals[gang].tape_top" if self._has_barriers else "0"
                self.line(f"Tape tape(launch, {own}, {top});")
            self.body(body, live, declared)
            for x in ordered(handed_on):
                self.line(f"locals[gang].{self.name(x)} = {self.name(x)};")
            if has_tape and self._has_barriers:
                self.line("locals[gang].tape_top = tape.top;")


class RaceCheck(OnCpu):
    """Notes who touches each element that can change. All blocks run in one task."""

    header = "loops/races.h"

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.paged = set()
        watched = (x for x in launch.arrays if x in launch.written and x.space != "local")
        self._histories = {array: f"history{i}" for i, array in enumerate(watched)}

    def run(self) -> None:
        self.line("Clock clock;")
        for array, history in self._histories.items():
            is_shared = str(array.space == "shared").lower()
            self.line(f"History {history}(clock, {self.size(array)}, {is_shared});")
        super().run()

    def begin_block(self) -> None:
        super().begin_block()
        self.line("clock.begin_block(block);")

    def barrier(self) -> None:
        self.line("clock.pass_barrier();")

    def visit(self, s: Load | Store | Accumulate, array: Array) -> str:
        visit = super().visit(s, array)
        if array in self._histories:
            way = {Load: "kRead", Store: "kWrite", Accumulate: "kAdd"}[type(s)]
            index = self.spread(cast(s.index, LONG))
            self.line(f"{self._histories[array]}.note({way}, {index}, gang, {visit});")
        return visit
