"""Lays a nest out on a GPU: what neighbouring threads take, and what a block shares.

    parallel for i0 in n0:                  parallel for i0 in n0:  # along the lanes
        for i1 in n1:                 ->        for i1 in n1:  # shared by a team, from a tile
            v0 += f(in0[i0], in1[i1])               v0 += f(in0[i0], in1[i1])

A *team* is up to a warp of threads that take one item together. They share the steps of its loops,
and merge their results by shuffles. The size of a team is chosen at run time, from the lengths.

If all items of a row read the same values in a loop, as in a sum over pairs, a block fetches those
once for all its items, a *tile* of steps at a time.
"""

import dataclasses
from collections.abc import Iterator

from gradsmith._compiler.graph.scalars import ACCESSES, Expr, operands, reachable
from gradsmith._compiler.schedule.blocks import Loop, walk
from gradsmith._compiler.schedule.costs import gpu_cost
from gradsmith._compiler.schedule.program import Lanes, Nest
from gradsmith._compiler.schedule.statements import Lowered

# For each step of a tile. In float64 they take 32 kB, of the 48 that any card gives a block.
MAX_TILED_VALUES = 16


@dataclasses.dataclass
class Teams(Lanes):
    """Neighbouring threads go along `variable` if that is in the grid, and else along `shared`."""

    # The loops whose steps a team shares. None of them lies in another.
    shared: list[Loop]
    # For some of those, the values that come from a tile.
    tiles: dict[Loop, list[Expr]] = dataclasses.field(default_factory=dict)

    def runs_along(self, loop: Loop) -> bool:
        return not self.outermost() and loop in self.shared

    def cost(self) -> float:
        return sum(times * gpu_cost(expr, stride) for expr, stride, times in self.steps())


def _can_share(nest: Nest, loop: Loop) -> bool:
    """One thread takes all of an inner sum, whose order may be fixed."""
    is_inner_sum = loop.variable not in nest.loops and any(map(Loop.is_sum, loop.members))
    return not is_inner_sum and loop.members[0].op != "search" and not loop.variable.is_serial


def _tiled_values(loop: Loop, row: Expr) -> list[Expr]:
    """The values that come from memory, and that all items along `row` have in common."""
    both = {loop.variable, row}
    inside = [item for item, _ in walk(loop.body) if isinstance(item, Expr)]
    reads_pairs = any(x.op in ACCESSES and both <= x.args[0].free for x in inside)
    # The threads of a block must all come to its barriers, which a guard could keep them from.
    if reads_pairs or loop.guard.op != "constant" or all(row not in x.free for x in loop.members):
        return []

    common: set[Expr] = set()
    loaded: set[Expr] = set()
    for x in (item for item in loop.body if isinstance(item, Expr) and row not in item.free):
        needs = [y for y in operands(x) if loop.variable in y.free and y is not loop.variable]
        if common.issuperset(needs):
            common.add(x)
            if x.op == "load" or loaded.intersection(needs):
                loaded.add(x)
    eligible = {x for x in loaded if x.kind == "real"}
    used = reachable((x.args[1] for x in loop.members), lambda x: () if x in eligible else x.args)
    return [x for x in used if x in eligible][:MAX_TILED_VALUES]


def _layouts(nest: Nest) -> Iterator[Teams]:
    outer = [x for x in nest.body if isinstance(x, Loop) and _can_share(nest, x)]
    sweeps = [loop for loop in outer if loop.variable is nest.sweep]
    innermost = [
        loop
        for loop, _ in walk(nest.body)
        if isinstance(loop, Loop) and loop not in sweeps and _can_share(nest, loop)
        if not any(isinstance(item, Loop) for item in loop.body)
    ]
    if sweeps:
        yield Teams(nest, nest.sweep, sweeps)
    for variable in reversed(nest.grid):
        tiles = {loop: _tiled_values(loop, variable) for loop in sweeps or outer}
        yield Teams(nest, variable, sweeps or outer, {k: v for k, v in tiles.items() if v})
    if innermost or not (nest.grid or sweeps):
        yield Teams(nest, None, innermost)


def assign_teams(lowered: Lowered, nest: Nest) -> None:
    if nest.repeat or nest.is_part:
        nest.lanes = Teams(nest, nest.grid[-1] if nest.grid else None, shared=[])
    else:
        nest.lanes = min(_layouts(nest), key=lambda teams: (not teams.tiles, teams.cost()))
