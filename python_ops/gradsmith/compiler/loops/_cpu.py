"""Runs a block on the CPU: a loop over its threads for each stretch between two barriers.

What a thread carries from one stretch to another lies in an array of `Locals`. All threads agree on
any branch or loop around a barrier (see `_barriers.py`), so the first thread's values decide those.
"""

import itertools
from collections.abc import Set

from gradsmith.compiler.loops._barriers import waits
from gradsmith.compiler.loops._checked import Checked
from gradsmith.compiler.loops._expressions import Expression, Named, ordered
from gradsmith.compiler.loops._kernel import Kernel
from gradsmith.compiler.loops._operators import C_TYPES
from gradsmith.compiler.loops._statements import (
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
    variables_in,
)


class OnCpu(Checked):
    header = "loops/threads_cpu.h"
    function_prefix = "GS_THREAD_INLINE"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        # A task adds to these in pages of its own, so that sums do not depend on timing.
        self.paged = kernel.summed
        self._carried: set[Named] = set()

    def bind(self, array: Array, number: int) -> None:
        if array not in self.paged:
            return super().bind(array, number)
        type = C_TYPES[self.buffer_type(array)]
        self.line(f"const Paged<{type}> {self.name(array)}(launch, {number});")

    def load(self, s: Load) -> str:
        element = super().load(s)
        return f"{element}.value()" if s.source in self.paged else element

    def run(self) -> None:
        self.line("const Extent gridDim = launch.grid, blockDim = launch.block;")
        body, start = self.kernel.body, len(self.lines)
        has_stretches = any(map(waits, body))
        with self.braces("GS_EACH_BLOCK"):
            self.begin_block()
            if has_stretches:
                self.line("locals.clear();")
                self._block(body, set())
            else:
                with self.braces("GS_EACH_THREAD"):
                    if holds(body, Push):
                        self.line("Tape tape(launch, 0, 1);")
                    self.thread()
        if has_stretches:
            self.lines, rest = self.lines[:start], self.lines[start:]
            self._declare_locals()
            self.lines += rest

    def begin_block(self) -> None:
        if self.kernel.arrays_in("shared"):
            self.line("shared.clear();")

    def barrier(self) -> None:
        self.line("// __syncthreads()")

    def _declare_locals(self) -> None:
        with self.braces("struct Locals", "};"):
            self.line("int64_t tape_top;")
            for x in ordered(self._carried):
                self.line(f"{C_TYPES[x.type]} {self.name(x)};")
            for array in self.kernel.arrays_in("local"):
                self.line(f"{self.array_declaration(array)};")
        self.line("const Storage<Locals> locals(blockDim.size());")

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
            with self.braces(f"if ({self._in_thread(s.condition, '0')})"):
                self._block(s.then, live)
            if s.otherwise:
                with self.braces("else"):
                    self._block(s.otherwise, live)
        elif isinstance(s, Loop):
            with self.braces(f"while ({self._in_thread(s.condition, '0')})"):
                self._block(s.body, live | s.reads)
        else:
            self.barrier()
        if isinstance(s, Vote):
            self._carried.add(s.target)
            with self.braces(""):
                self.line("bool any = false;")
                self.line(f"GS_EACH_THREAD any |= {self._in_thread(s.value, 'thread')};")
                self.line(f"GS_EACH_THREAD locals[thread].{self.name(s.target)} = any;")

    def _fetches(self, names: Set[Named], thread: str) -> list[str]:
        self._carried |= (variables := variables_in(names) - self.given)
        return [
            f"{C_TYPES[x.type]} {self.name(x)} = locals[{thread}].{self.name(x)};"
            for x in ordered(variables)
        ]

    def _in_thread(self, x: Expression, thread: str) -> str:
        fetches = " ".join(self._fetches(x.variables, thread))
        return f"[&] {{ {fetches} return {self.text(x)}; }}()"

    def _stretch(self, body: Body, live: Set[Named]) -> None:
        handed_on = variables_in(changes_of(body) & live)
        replaced = frozenset().union(*(statement.replaces for statement in body))
        taken_up = reads_of(body) | (handed_on - replaced)
        self._carried |= handed_on
        with self.braces("GS_EACH_THREAD"):
            for fetch in self._fetches(taken_up, "thread"):
                self.line(fetch)
            for array in ordered(arrays_of(body)):
                if array.space == "local":
                    self.line(f"auto& {self.name(array)} = locals[thread].{self.name(array)};")
            if has_tape := holds(body, (Push, Pop)):
                self.line("Tape tape(launch, thread, blockDim.size(), locals[thread].tape_top);")
            self.body(body, live, {*self.given, *taken_up})
            for x in ordered(handed_on):
                self.line(f"locals[thread].{self.name(x)} = {self.name(x)};")
            if has_tape:
                self.line("locals[thread].tape_top = tape.top;")


class RaceCheck(OnCpu):
    """Notes who touches each element that can change. All blocks run in one task."""

    header = "loops/races.h"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.paged = set()
        watched = (x for x in kernel.arrays if x in kernel.written and x.space != "local")
        self._histories = {array: f"history{i}" for i, array in enumerate(watched)}

    def run(self) -> None:
        self.line("Clock clock;")
        for array, history in self._histories.items():
            is_shared = str(array.space == "shared").lower()
            self.line(f"History {history}(launch, clock, {self.size(array)}, {is_shared});")
        super().run()

    def begin_block(self) -> None:
        super().begin_block()
        self.line("clock.begin_block(block);")

    def barrier(self) -> None:
        self.line("clock.pass_barrier();")

    def check(self, s: Load | Store | Accumulate, array: Array) -> int:
        site = super().check(s, array)
        if array in self._histories:
            way = {Load: "kRead", Store: "kWrite", Accumulate: "kAdd"}[type(s)]
            touch = f"{self._histories[array]}.races({way}, {self.index(s.index)}, thread, {site})"
            self.line(f"if ({touch}) return;")
        return site
