"""CUDA, in which a team of threads takes each item. schedule/teams.py tells what that means.

    parallel for i0 in n0:           for (int64_t i1 = team.lane; i1 < n1; i1 += team.size) {
        for i1 in n1:          ->      v2 = Maximum::value(v2, load<Real>(in0, i0 * n1 + i1));
            v2 = max(v2, ...)        }
        out0[i0] = v2                v2 = team.fold<Maximum>(v2);
                                     if (leads) store(out0, i0, v2);

Outside the loops that they share, all threads of a team compute the same, and one stores it.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import cast

from gradsmith._compiler.codegen.nests.writer import Writer, length_of
from gradsmith._compiler.graph.scalars import Expr, reachable
from gradsmith._compiler.schedule.blocks import Block, Loop, members_of
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.statements import Buffer, Repeat
from gradsmith._compiler.schedule.teams import Teams


class OnGpu(Writer):
    header = "loops/cuda.h"

    def _turn_to(self, nest: Nest) -> None:
        super()._turn_to(nest)
        self._teams = cast(Teams, self._lanes)
        # Under which a thread stores, if not every one does.
        self._condition = ""

    def _take_steps(self, repeat: Repeat) -> None:
        with self._items():
            self._repeat(repeat, lambda: self._block(self._nest.prologue + self._nest.body))

    def _scatter_target(self, buffer: Buffer, slot: int) -> str:
        start = f"static_cast<T*>(frame.buffers[{slot}])"
        return f"own_copy(frame, {start}, {length_of(*buffer.extents)})"

    @contextlib.contextmanager
    def _items(self) -> Iterator[None]:
        teams = self._teams
        self._line(f"const Team team({'frame.team_size' if teams.shared else 1});")
        if teams.variable and teams.tiles:
            self._line(f"GS_TILE(tile, {max(map(len, teams.tiles.values()))});")
            call = f"for_each_tiled_work(frame, team, {length_of(*teams.variable.extents)}"
        else:
            neighbours = "kItems" if teams.outermost() else "kSegments"
            call = f"for_each_work<Neighbours::{neighbours}>(frame, team"
        with self._braces(f"{call}, [&](Work work)", "});"):
            self._line("[[maybe_unused]] const int64_t item = work.item, segment = work.segment;")
            if teams.shared:
                self._line("[[maybe_unused]] const bool leads = work.is_live && team.lane == 0;")
                self._condition = "leads"
            self._unravel_item()
            yield

    def _range(self, loop: Loop) -> tuple[str, str, str]:
        length, is_shared = length_of(*loop.variable.extents), loop in self._teams.shared
        if loop.variable is not self._nest.sweep:
            return ("team.lane", length, "team.size") if is_shared else ("0", length, "1")
        if is_shared:
            return "segment * team.size + team.lane", length, "frame.segments * team.size"
        return "segment", length, "frame.segments"

    def _varies(self, expr: Expr) -> bool:
        return False

    def _effect(self, expr: Expr) -> str:
        return f"if ({self._condition}) " * bool(self._condition) + super()._effect(expr)

    def _steps(self, loop: Loop) -> None:
        outside = self._condition
        if loop in self._teams.shared:
            self._condition = "work.is_live" * bool(self._teams.tiles)
        self._tiled_steps(loop) if loop in self._teams.tiles else super()._steps(loop)
        self._condition = outside

    def _tiled_steps(self, loop: Loop) -> None:
        values, i = self._teams.tiles[loop], self._name(loop.variable)
        tile, end, length = f"{i}_tile", f"{i}_end", length_of(*loop.variable.extents)
        first, stride = "0", "kTileSteps"
        if loop.variable is self._nest.sweep:
            first, stride = "segment * kTileSteps", "frame.segments * kTileSteps"

        with self._braces(f"for (int64_t {tile} = {first}; {tile} < {length}; {tile} += {stride})"):
            self._line(f"const int {end} = lesser({length} - {tile}, kTileSteps);")
            self._line("__syncthreads();")
            with self._braces(f"if (const int step = threadIdx.x; step < {end})"):
                self._line(f"const int64_t {i} = {tile} + step;")
                self._block(_needed(loop.body, values))
                for row, value in enumerate(values):
                    self._line(f"tile[{row}][step] = {self._name(value)};")
            self._line("__syncthreads();")
            with self._braces(f"for (int step = team.lane; step < {end}; step += team.size)"):
                self._line(f"[[maybe_unused]] const int64_t {i} = {tile} + step;")
                for row, value in enumerate(values):
                    self._line(f"const Real {self._name(value)} = tile[{row}][step];")
                self._block(_needed(loop.body, [x.args[1] for x in loop.members], given=values))
                for member in loop.members:
                    self._update(member, self._name(member.args[1]))
            self._cascade_sums(loop)

    def _merge(self, loop: Loop, member: Expr) -> None:
        if loop not in self._teams.shared:
            return
        name, combiner = self._name(member), member.data.combiner
        if member.op == "select":
            self._line(f"{name}.merge(team);")
        else:
            formula = f"integer::{combiner}" if member.kind == "int" else combiner
            self._line(f"{name} = team.fold<{formula}>({name});")


def _needed(block: Block, results: Iterable[Expr], given: Iterable[Expr] = ()) -> Block:
    """The part of a block that these results need, beyond what is given."""
    given = set(given)
    needed = set(reachable(results, lambda x: () if x in given else x.args)) - given
    return [x for x in block if needed.intersection(members_of(x))]
