"""Code that looks for races on the CPU. Its support is in ops_cc/loops/races.h."""

import contextlib
from collections.abc import Iterator

from gradsmith._compiler.codegen.threads.cpu import OnCpu
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.statements import Array


class RaceCheck(OnCpu):
    """Notes who touches each element that can change, and changes no buffer."""

    header = "loops/races.h"

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.paged, self.groups, self.lane_sums = set(), [], {}

    def unpack(self) -> None:
        self.line("Clock clock(launch);")
        super().unpack()

    def bind(self, array: Array, start: str, number: int | None = None) -> None:
        values = "nullptr" if array.space == "shared" else start
        parts = f"clock, {values}, {self.size(array)}"
        self.line(f"Watched<{self.pointee(array)}> {self.name(array)}({parts});")

    def each_block(self) -> contextlib.AbstractContextManager:
        return self.braces("clock.each_block([&](const Extent blockIdx)", "});")

    @contextlib.contextmanager
    def each_gang(self) -> Iterator[None]:
        with super().each_gang():
            self.line("clock.gang = gang;")
            yield

    def barrier(self) -> None:
        self.line("clock.pass_barrier();")


class WithRaceCheck(OnCpu):
    """A gradient, which the launcher can also ask to check its kernel."""

    header = RaceCheck.header

    def functions(self) -> None:
        assert self.launch.suspect
        check = RaceCheck(self.launch.suspect)
        check.bindings, check.sites = self.bindings, self.sites
        with check.braces("GS_COLD void look_for_races(const Launch& launch)"):
            check.unpack()
            check.run()
        self.lines += [*check.lines, ""]
        super().functions()

    def unpack(self) -> None:
        self.line("if (launch.race_check != gs::RaceCheck::kNone) return look_for_races(launch);")
        super().unpack()
