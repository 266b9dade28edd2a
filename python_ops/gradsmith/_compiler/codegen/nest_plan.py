"""From a graph to its executable. ops_cc/core/nests.cc reads the plan."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from gradsmith._compiler.codegen.executable import Executable, Plan
from gradsmith._compiler.codegen.nests.cpu import OnCpu
from gradsmith._compiler.codegen.nests.gpu import OnGpu
from gradsmith._compiler.codegen.nests.searches import ByChunks, InShortlists
from gradsmith._compiler.codegen.nests.source import emit
from gradsmith._compiler.codegen.nests.tiles import InTiles
from gradsmith._compiler.codegen.nests.writer import Writer
from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.graph.scalars import Expr, Extent
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import Loop, walk
from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.program import Nest, Program, nests_in
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Measure,
    Product,
    Repeat,
    Routine,
    Statement,
    Strips,
    flattened,
)
from gradsmith._compiler.schedule.strides import stride_along
from gradsmith._compiler.schedule.teams import Teams

_FOLDS = {"Add": "sum", "Maximum": "max", "Minimum": "min"}


def executable(graph: Graph, wanted: Sequence[bool], cuda: bool) -> Executable:
    lowered, program = schedule(graph, wanted, gpu=cuda)
    writer, names = OnGpu if cuda else OnCpu, lowered.buffer_names()
    writers = [
        (_writer_of_tiles(nest) if nest.tiling else writer)(lowered, nest, names)
        for nest in nests_in(program)
    ]
    source, functions = emit(lowered, writers, writer.header)
    function_of = dict(zip(map(id, nests_in(program)), functions, strict=True))

    has_while = any(isinstance(x, Repeat) and x.is_while for x in flattened(lowered.body))
    checks = any(statement.action == "check" for statement in lowered.statements)
    plan = Plan("nests", checks_indices=checks or has_while)
    for least, most in lowered.space.bounds:
        plan.add("length", least=least, most=most)
    for counter in lowered.space.counters:
        plan.add("counter", length=counter)
    for rule in lowered.space.rules:
        plan.add("relation", **{field: getattr(rule, field) for field in rule._fields})
    for buffer in lowered.inputs:
        plan.add("input", type=buffer.dtype, shape=buffer.extents)
    for buffer, is_wanted in zip(lowered.outputs, wanted, strict=True):
        plan.add("output", type=buffer.dtype, shape=buffer.extents, wanted=is_wanted)
    for buffer in lowered.temporaries:
        plan.add("temporary", type=buffer.dtype, shape=buffer.extents, slot=buffer.slot)
    numbers = {buffer: number for number, buffer in enumerate(names)}

    def add(body: Program) -> None:
        for item in body:
            if isinstance(item, Nest):
                name, function = function_of[id(item)]
                fields = _describe(item, {x: numbers[x] for x in function.buffers})
                plan.add("nest", function=name, lengths=function.lengths, **fields)
            elif isinstance(item, Product):
                plan.add("product", **_describe_product(item, numbers))
            elif isinstance(item, Statement):
                _add_contraction(plan, lowered.builder, item, numbers)
            elif isinstance(item, Strips):
                totals = [numbers[buffer.actual] for buffer in item.totals]
                plan.add(
                    "strips", counter=item.counter, first=item.first, rows=item.rows, totals=totals
                )
                add(item.body)
                plan.add("end")
            elif isinstance(item, Routine):
                buffers = [numbers[x.actual] for x in (item.buffer, *item.operands)]
                shapes = {f"shape{i}": shape for i, shape in enumerate(item.shapes)}
                plan.add(
                    "routine", name=item.name, transposed=item.transposed, buffers=buffers, **shapes
                )
            elif isinstance(item, Measure):
                plan.add("measure", length=item.length, buffer=numbers[item.buffer])
            else:
                flags = {
                    name: getattr(item, name)
                    for name in ("reverse", "skips_last_chunk", "is_while")
                }
                plan.add(
                    "repeat",
                    counter=item.counter,
                    **item.span._asdict(),
                    stride=item.stride,
                    **flags,
                )
                add(item.body)
                plan.add("end")

    add(program)
    return Executable(plan.text, source)


def _writer_of_tiles(nest: Nest) -> type[Writer]:
    first = nest.statements[0]
    if not first.is_shared_search:
        return InTiles
    return ByChunks if first.action == "chunks" else InShortlists


def _extents(variables: Sequence[Expr]) -> list[Extent]:
    return [extent for variable in variables for extent in variable.extents]


def _describe_product(product: Product, numbers: dict[Buffer, int]) -> dict[str, Any]:
    rows, columns = product.buffer.extents
    return {
        "lengths": [rows, product.terms, columns],
        "buffers": [numbers[buffer.actual] for buffer in (product.buffer, *product.operands)],
        "transpose_a": product.transpose_a,
        "transpose_b": product.transpose_b,
        "accumulates": product.accumulates,
    }


def _add_contraction(plan: Plan, b: Builder, item: Statement, numbers: dict[Buffer, int]) -> None:
    ((at, term, _),) = item.entries
    assert item.buffer
    accesses = [(item.buffer, at), *((load.data, load.args[0]) for load in term.args)]
    offsets = [b.ravel(index.args, buffer.extents) for buffer, index in accesses]
    buffers = [numbers[buffer.actual] for buffer, _ in accesses]
    plan.add("contraction", buffers=buffers, keeps_ties=item.keeps_ties)
    for loop in item.loops:
        strides: Any = (stride_along(loop, offset) for offset in offsets)
        result, left, right = ([factor, *lengths] for factor, lengths in strides)
        plan.add("axis", length=loop.extents[0], result=result, left=left, right=right)


def _describe_teams(teams: Teams) -> dict[str, Any]:
    def guessed_steps(variable: Expr) -> float:
        return math.prod(n if isinstance(n, int) else 2**32 for n in variable.extents)

    longest = max((loop.variable for loop in teams.shared), key=guessed_steps, default=None)
    is_grid = teams.outermost() or not longest
    return {
        "lanes": "grid" if is_grid else "sweep" if teams.variable else "inner",
        "team_steps": longest and longest.extents,
        "tile_items": teams.variable.extents if teams.variable and teams.tiles else None,
    }


def _describe(nest: Nest, slots: dict[Buffer, int]) -> dict[str, Any]:
    """What the runtime needs to share a nest among threads."""
    lanes, statements = nest.lanes, [x for part in nest.parts for x in part.statements]
    loops = [(*around, x.variable) for x, around in walk(nest.body) if isinstance(x, Loop)]
    deepest = max(loops, key=len, default=())
    if any(statement.action == "scatter" for statement in nest.statements):
        # A rare loop repays no copy of a result.
        rare = {x.variable for x, _ in walk(nest.body) if isinstance(x, Loop) and x.is_rare}
        deepest = tuple(itertools.takewhile(lambda x: x not in rare, deepest))
    sweep = nest.sweep if nest.is_segmented else None
    inner = [v for v in deepest if v is not sweep and v.data.role != "probe"]
    uses = {
        s.buffer.actual: s.action if s.scatters else _FOLDS[s.formula]
        for s in statements
        if s.buffer and (s.scatters or nest.is_merged(s))
    }
    return {
        "grid": _extents(nest.grid),
        "sweep": _extents([sweep] if sweep else []),
        "inner": _extents(inner),
        "cost": nest.cost,
        "steps": nest.repeat
        and [costs.STEPS_OF_A_WHILE if nest.repeat.is_while else nest.repeat.span.length],
        "lanes": "grid"
        if lanes.outermost() or nest.repeat
        else "sweep"
        if lanes.variable or not inner
        else "inner",
        "max_segment_length": nest.max_segment,
        "min_segment_length": nest.min_segment,
        "buffers": list(slots.values()),
        "uses": [uses.get(buffer, "plain") for buffer in slots],
        **(_describe_teams(lanes) if isinstance(lanes, Teams) else {}),
    }
