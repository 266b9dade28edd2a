"""Runs a block on the CPU: a loop over its gangs for each stretch between two barriers.

    s[t] = a                GS_EACH_GANG { s[t] = a; }
    barrier()       ->
    b = s[0]                GS_EACH_GANG { b = s[0]; }

What a gang carries from one stretch to another lies in an array of `Locals`. All threads agree on
any branch or loop around a barrier (see `loops/barriers.py`), so the first thread decides those.
An exchange within a warp ends a stretch too.
"""

import contextlib
import itertools
from collections.abc import Iterator, Set

from gradsmith._compiler.codegen.threads.gangs import GangWriter
from gradsmith._compiler.codegen.threads.windows import neighbours
from gradsmith._compiler.loops.expressions import Expression, Named, Variable, ordered
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.operators import C_TYPES
from gradsmith._compiler.loops.statements import (
    Access,
    Accumulate,
    Array,
    Ballot,
    Body,
    Exchange,
    If,
    Loop,
    Pop,
    Push,
    Shuffle,
    Statement,
    Vote,
    array_in,
    arrays_of,
    changes_of,
    holds,
    live_after_each,
    reads_of,
    replaced_by,
    variables_in,
    waits,
    walk,
)


class OnCpu(GangWriter):
    header = "loops/threads_cpu.h"

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        # A task adds to these in pages of its own, so that sums do not depend on timing.
        self.paged = launch.summed
        self._carried: set[Variable] = set()
        self.lane_sums = {x: f"lane_sums{i}" for i, x in enumerate(ordered(self._swept_by_sums()))}
        self._has_barriers = any(map(waits, launch.body))
        self.groups = [
            (array, group)
            for array, group in neighbours(launch.body)
            if array.space == "global" and array not in self.paged - self._only_summed
            if all(self.varies(s.index) for s in group)
        ]

    @property
    def _only_summed(self) -> Set[Array]:
        return self.paged & self.launch.only_summed

    def _swept_by_sums(self) -> set[Array]:
        """The shared arrays to which a loop adds, with one element for a whole gang each time."""
        loops = (s for s in walk(self.launch.body) if isinstance(s, Loop) and not waits(s))
        sums = (s for loop in loops for s in walk(loop.body) if isinstance(s, Accumulate))
        shared = (s for s in sums if s.array.space == "shared" and s.array.type.kind == "f")
        return {s.array for s in shared if not self.varies(s.index)}

    def bind(self, array: Array, start: str, number: int | None = None) -> None:
        kind, parts = "const Direct", [start, self.size(array)]
        if array in self.paged:
            kind = "Summed" if array in self._only_summed else "const Paged"
            parts.append(f"launch.pages[{number}]")
        self.line(f"{kind}<{self.pointee(array)}> {self.name(array)}{{{', '.join(parts)}}};")

    def run(self) -> None:
        self.line("const Extent gridDim = launch.grid, blockDim = launch.block;")
        self.line("const Gangs gangs(blockDim);")
        self.line("InterruptPoll poll(launch.watch);")
        self.line(f"const Storage<Trail[{len(self.groups) or 1}]> trails(gangs.count);")
        for array, name in self.lane_sums.items():
            self.line(
                f"const LaneSumsMemory<{C_TYPES[array.type]}> {name}_memory({self.size(array)});"
            )
            self.line(f"const auto {name} = {name}_memory.of({self.name(array)});")
        before, self.lines = self.lines, []
        with self.each_block():
            self.begin_block()
            self._block(self.launch.body, set())
        self.lines, blocks = before, self.lines
        if self._keeps_locals:
            self._declare_locals()
        self.lines += blocks
        for array in ordered(self._only_summed):
            self.line(f"{self.name(array)}.flush();")

    @property
    def _keeps_locals(self) -> bool:
        return self._has_barriers or bool(self.launch.arrays_in("local"))

    def each_block(self) -> contextlib.AbstractContextManager:
        return self.braces("GS_EACH_BLOCK")

    def each_gang(self) -> contextlib.AbstractContextManager:
        return self.braces("GS_EACH_GANG")

    def begin_block(self) -> None:
        for name in self.lane_sums.values():
            self.line(f"flush({name});")
        if self.launch.arrays_in("shared"):
            self.line("shared.clear();")
        if self._has_barriers:
            self.line("locals.clear();")

    def barrier(self) -> None:
        self.line("// __syncthreads()")

    def _declare_locals(self) -> None:
        with self.braces("struct Locals", "};"):
            self.line("int64_t tape_top;")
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
        elif isinstance(s, Exchange):
            self._exchange(s)
        else:
            self.barrier()
        if isinstance(s, Vote):
            self._meet("int votes = 0;", f"votes += count({self._offered(s)})", s.target, "votes")

    def _offered(self, s: Vote | Exchange) -> str:
        return f"where_active({self._in_gang(s.value, 'gang')}, active)"

    def _exchange(self, s: Exchange) -> None:
        value = self._offered(s)
        if isinstance(s, Ballot):
            return self._meet(
                "Ballots warps;", f"warps.put(gang, {value})", s.target, "warps.get(gang)"
            )
        warps = f"Warps<{C_TYPES[s.target.type]}> warps(gangs);"
        distance = self._in_gang(s.expressions["distance"], "gang", may_be_scalar=True)
        if isinstance(s, Shuffle):
            self._meet(warps, f"warps.put(gang, {value})", s.target, f"warps.get(gang, {distance})")
        else:
            sent = f"warps.send(gang, {value}, {distance})"
            self._meet(f"{warps} warps.clear();", sent, s.target, "warps.get(gang, 0)")

    def _meet(self, place: str, giving: str, target: Variable, taking: str) -> None:
        """All gangs give something to a common place, and then all take from it."""
        self._carried.add(target)
        with self.braces(""):
            self.line(place)
            self.line(f"GS_EACH_GANG {giving};")
            self.line(f"GS_EACH_GANG locals[gang].{self.name(target)} = {taking};")

    def _fetches(self, names: Set[Named], gang: str) -> list[str]:
        self._carried |= (variables := variables_in(names) - self.given)
        return [
            f"{self.type_of(x)} {self.name(x)} = locals[{gang}].{self.name(x)};"
            for x in ordered(variables)
        ]

    def _in_gang(self, x: Expression, gang: str, may_be_scalar: bool = False) -> str:
        value = self.text(x) if may_be_scalar else self.spread(x)
        return f"GS_WITH({' '.join(self._fetches(x.variables, gang))} return {value};)"

    @contextlib.contextmanager
    def _windows(self, body: Body) -> Iterator[None]:
        statements, with_sums = set(walk(body)), []
        for number, (array, group) in enumerate(self.groups):
            if statements.isdisjoint(group):
                continue
            name = f"window{number}"
            self.stand_ins.update(dict.fromkeys(group, name))
            if array in self._only_summed:
                self.line(f"SumWindow {name}({self.name(array)});")
                with_sums.append(name)
            else:
                self.line(f"Window {name}({self.name(array)}, trails[gang][{number}]);")
        yield
        for name in with_sums:
            self.line(f"{name}.flush();")

    def _route_sums(self, body: Body) -> None:
        accesses = [s for s in walk(body) if isinstance(s, Access)]
        for array, name in self.lane_sums.items():
            own = [s for s in accesses if array_in(s) is array]
            is_only_added = all(isinstance(s, Accumulate) for s in own)
            self.stand_ins.update(dict.fromkeys(own, name if is_only_added else self.name(array)))
            if not is_only_added:
                self.line(f"flush({name});")

    def _stretch(self, body: Body, live: Set[Named]) -> None:
        handed_on = variables_in(changes_of(body) & live)
        taken_up = reads_of(body) | (handed_on - replaced_by(body))
        self._carried |= handed_on
        # Without barriers, each gang is done with its locals and its tape before the next begins.
        own, declared = "gang" if self._has_barriers else "0", set(self.given)
        self._route_sums(body)
        with self.each_gang():
            if self._has_barriers:
                declared |= taken_up
                for fetch in self._fetches(taken_up, own):
                    self.line(fetch)
            elif self._keeps_locals:
                self.line("locals.clear();")
            self.declare(taken_up, declared)
            for array in ordered(x for x in arrays_of(body) if x.space == "local"):
                self.line(f"auto& {self.name(array)} = locals[{own}].{self.name(array)};")
            if has_tape := holds(body, (Push, Pop)):
                top = "locals[gang].tape_top" if self._has_barriers else "0"
                self.line(f"Tape tape(launch, {own}, {top});")
            with self._windows(body):
                self.body(body, live, declared)
            for x in ordered(handed_on):
                self.line(f"locals[gang].{self.name(x)} = {self.name(x)};")
            if has_tape and self._has_barriers:
                self.line("locals[gang].tape_top = tape.used();")
