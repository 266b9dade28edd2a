"""The passes that make a program of nests from a graph, in their order."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

from gradsmith._compiler.graph.axes import Axis, is_short
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import Loop, walk
from gradsmith._compiler.schedule.collapsing import collapse
from gradsmith._compiler.schedule.flattening import flatten_accesses
from gradsmith._compiler.schedule.fusion import fuse
from gradsmith._compiler.schedule.heat import mark_cold
from gradsmith._compiler.schedule.hoisting import hoist
from gradsmith._compiler.schedule.in_place import update_in_place
from gradsmith._compiler.schedule.interleaving import interleave
from gradsmith._compiler.schedule.lowering import lower
from gradsmith._compiler.schedule.memoizing import memoize
from gradsmith._compiler.schedule.memory import plan_memory
from gradsmith._compiler.schedule.outlining import outline
from gradsmith._compiler.schedule.pairs import meets_pairs
from gradsmith._compiler.schedule.peeling import peel
from gradsmith._compiler.schedule.program import Nest, Program, all_nests, nests_in
from gradsmith._compiler.schedule.searches import share_searches
from gradsmith._compiler.schedule.statements import Lowered
from gradsmith._compiler.schedule.strips import block_by_rows
from gradsmith._compiler.schedule.teams import assign_teams
from gradsmith._compiler.schedule.tiling import tile
from gradsmith._compiler.schedule.ungating import add_quick_form
from gradsmith._compiler.schedule.vectorizing import size_segments, vectorize
from gradsmith._compiler.schedule.verifier import verify

# Changes one nest in place.
Transform: TypeAlias = Callable[[Lowered, Nest], None]

_INTO_CODE: list[Transform] = [add_quick_form, flatten_accesses, collapse, hoist]
ON_CPU: list[Transform] = [vectorize, size_segments, outline, tile, peel, memoize, interleave]
ON_GPU: list[Transform] = [assign_teams, size_segments, outline]


def schedule(
    graph: Graph, wanted: Sequence[bool], gpu: bool, transforms: Sequence[Transform] | None = None
) -> tuple[Lowered, Program]:
    """The program for the `wanted` outputs, after these transforms or else the device's own."""
    lowered, program = _fused(graph, wanted, gpu, unrolls=True)
    # A tile is faster with a loop over a short axis than with all its elements at once.
    if not gpu and _unrolls_pairs(graph, lowered):
        _, nests = rolled = _fused(graph, wanted, gpu, unrolls=False)
        plain = (x for nest in nests_in(nests) if not nest.tile_rows for x in nest.parts)
        if not any(meets_pairs(statement) for x in plain for statement in x.statements):
            lowered, program = rolled
    _apply(lowered, program, (ON_GPU if gpu else ON_CPU) if transforms is None else transforms)
    if not gpu:
        mark_cold(lowered, program)
    plan_memory(lowered, program)
    _check(lowered, program, plan_memory)
    return lowered, program


def _check(lowered: Lowered, program: Sequence[object], after: Callable[..., object]) -> None:
    if os.environ.get("GRADSMITH_VERIFY"):
        verify(lowered, program, after.__name__)


def _apply(lowered: Lowered, program: Program, transforms: Sequence[Transform]) -> None:
    for transform in transforms:
        for nest in list(all_nests(program)):
            transform(lowered, nest)
        _check(lowered, program, transform)


def _unrolls_pairs(graph: Graph, lowered: Lowered) -> bool:
    def is_unrolled(axis: Axis) -> bool:
        return is_short(axis) and (axis.length or 0) > costs.ALWAYS_UNROLLED

    shapes = {tuple(axis.root for axis in node.shape) for node in graph.needed()}
    if not any(graph.is_broadcast(shape) for shape in shapes if any(map(is_unrolled, shape))):
        return False
    return any(meets_pairs(x) for x in lowered.statements if x.action != "contract")


def _fused(
    graph: Graph, wanted: Sequence[bool], gpu: bool, unrolls: bool
) -> tuple[Lowered, Program]:
    saved = itertools.compress(graph.saved, wanted[len(graph.outputs) :])
    stored = {node.number for node in saved}
    while True:
        lowered = lower(graph, wanted, stored, gpu, unrolls)
        _check(lowered, lowered.body, lower)
        if not gpu:
            share_searches(lowered)
            _check(lowered, lowered.body, share_searches)
            block_by_rows(lowered)
            _check(lowered, lowered.body, block_by_rows)
        program = fuse(lowered, lowered.body)
        _check(lowered, program, fuse)
        if not gpu:
            update_in_place(program)
            _check(lowered, program, update_in_place)
        _apply(lowered, program, _INTO_CODE)
        # Memory is spent where that is the only way to keep the time from growing faster.
        if not (repeated := _repeated_reductions(program) - stored):
            return lowered, program
        stored.add(max(repeated))


def _repeated_reductions(program: Program) -> set[int]:
    """The nodes whose reductions would be run again at each step of a long loop around them."""
    repeated = set()
    for nest in all_nests(program):
        for item, around in walk(nest.body, nest.grid):
            for reduction in item.members if isinstance(item, Loop) else ():
                ignored = (variable for variable in around if variable not in reduction.free)
                if reduction.data.node is not None and any(x.is_long for x in ignored):
                    repeated.add(reduction.data.node)
    return repeated
