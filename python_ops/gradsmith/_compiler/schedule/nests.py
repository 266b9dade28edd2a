"""Fuses statements into nests of loops, and gives each expression its place in one.

    for i0 in n0, i1 in n1:                      parallel for i0 in n0:
        out0[i0] += Multiply(a[i0], b[i1])           v0 = a[i0]
    for i0 in n0, i1 in n1:               ->         for i1 in n1:
        out1[i0] += Add(a[i0], b[i1])                    v1 = b[i1]
                                                         v2 += Multiply(v0, v1)
                                                         v3 += Add(v0, v1)
                                                     out0[i0], out1[i0] = v2, v3

Statements share a nest if they have the same loops, and neither waits for the other.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gradsmith._compiler.graph.axes import is_short
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.graph.scalars import Builder, Expr
from gradsmith._compiler.schedule.blocks import Loop, walk
from gradsmith._compiler.schedule.lowering import ALWAYS_UNROLLED, lower
from gradsmith._compiler.schedule.pairs import Pairing, group_pairs, meets_pairs
from gradsmith._compiler.schedule.program import Nest, Program, nests_in, place, quick_form
from gradsmith._compiler.schedule.repeats import independent_items
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Lowered,
    Measure,
    Product,
    Repeat,
    Statement,
    Strips,
    as_store,
)
from gradsmith._compiler.schedule.strips import Item, in_stages

MAX_BUFFERS = 400  # Frame::kMaxBuffers
# Products run at multiples of this level, so that all that lies between two layers can be fused.
_LAYER = 1 << 16


def schedule(graph: Graph, wanted: Sequence[bool], gpu: bool) -> tuple[Lowered, Program]:
    """On a `gpu` threads may add to the same place, and 16-bit tensors are used as they lie."""
    lowered, program = _schedule(graph, wanted, gpu, unrolls=True)
    # A tile is faster with a loop over a short axis than with all its elements at once.
    if not gpu and _unrolls_pairs(graph, lowered):
        _, nests = rolled = _schedule(graph, wanted, gpu, unrolls=False)
        plain = (s for nest in nests_in(nests) if not nest.tile_rows for s in nest.statements)
        if not any(map(meets_pairs, plain)):
            return rolled
    return lowered, program


def _unrolls_pairs(graph: Graph, lowered: Lowered) -> bool:
    shapes = (node.shape for node in graph.needed() if graph.is_product(node.shape))
    lengths = (axis.length or 0 for shape in shapes for axis in filter(is_short, shape))
    if max(lengths, default=0) <= ALWAYS_UNROLLED:
        return False
    return any(map(meets_pairs, lowered.statements))


def _schedule(
    graph: Graph, wanted: Sequence[bool], gpu: bool, unrolls: bool
) -> tuple[Lowered, Program]:
    saved = itertools.compress(graph.saved, wanted[len(graph.outputs) :])
    stored = {node.number for node in saved}
    while True:
        lowered = lower(graph, wanted, stored, gpu, unrolls)
        program = _arrange(lowered, lowered.body, gpu)
        nests = [part for nest in nests_in(program) for part in nest.parts]
        # Memory is spent where that is the only way to keep the time from growing faster.
        repeated = _repeated_reductions(nests) - stored
        if not repeated:
            return lowered, program
        stored.add(max(repeated))


def _arrange(
    lowered: Lowered, body: list[Any], gpu: bool, items: tuple[Expr, ...] | None = None
) -> Program:
    """Nothing moves past a Repeat or a Measure. `items` are those of the nest around the body."""
    program: Program = []
    for kind, group in itertools.groupby(body, lambda x: isinstance(x, Item) or type(x)):
        if kind is Repeat:
            program += (_arrange_repeat(lowered, repeat, gpu, items) for repeat in group)
        elif kind is Measure:
            program += group
        elif items is None:
            program += _fuse_stages(lowered, list(group), gpu)
        else:
            program += _fuse_parts(lowered.builder, list(group), items, gpu)
    return program


def _arrange_repeat(
    lowered: Lowered, repeat: Repeat, gpu: bool, items: tuple[Expr, ...] | None
) -> Nest | Repeat:
    def arranged(items: tuple[Expr, ...] | None) -> Repeat:
        return dataclasses.replace(repeat, body=_arrange(lowered, repeat.body, gpu, items))

    if items is None and (own := independent_items(lowered.builder, repeat)) is not None:
        nest = Nest(own, None, 0, repeat=arranged(own))
        for part in nest.parts:
            nest.statements += part.statements
            nest.buffers |= part.buffers
        if len(nest.buffers) <= MAX_BUFFERS:
            return nest
    return arranged(items)


def _with_levels(
    statements: Sequence[Any],
) -> Iterator[tuple[Any, int, dict[Buffer, None]]]:
    """Each with the level that it must wait for, and the buffers that it uses."""
    levels: dict[Buffer, int] = {}
    for statement in statements:
        reads = statement.reads()
        level = max((levels[buffer] + 1 for buffer in reads if buffer in levels), default=0)
        if isinstance(statement, Product):
            level += _LAYER - level % _LAYER
        if statement.buffer and not statement.buffer.is_state:
            levels[statement.buffer] = level
        yield statement, level, dict.fromkeys(x.actual for x in [*reads, statement.buffer] if x)


def _fuse_parts(
    builder: Builder, statements: list[Statement], items: tuple[Expr, ...], gpu: bool
) -> list[Nest]:
    parts: dict[int, Nest] = {}
    for statement, level, used in _with_levels(statements):
        part = parts.setdefault(level, Nest(items, None, level, is_part=True))
        is_fold = statement.action == "fold"
        part.statements.append(as_store(builder, statement) if is_fold else statement)
        part.buffers |= used
    for part in parts.values():
        place(builder, part, gpu)
    return [parts[level] for level in sorted(parts)]


def _fuse_stages(
    lowered: Lowered, items: list[Item], gpu: bool
) -> Iterator[Nest | Product | Strips]:
    for stage in in_stages(lowered, items) if lowered.strip_rows else [items]:
        if isinstance(stage, Strips):
            body = _fuse(lowered, stage.body, gpu)
            for nest in nests_in(list(body)):
                nest.quick = quick_form(lowered.builder, nest)
            yield dataclasses.replace(stage, body=body)
        else:
            yield from _fuse(lowered, stage, gpu)


def _fuse(lowered: Lowered, items: list[Item], gpu: bool) -> list[Nest | Product]:
    nests: list[Nest] = []
    folds, flexible = [], []
    leveled = {item: (level, used) for item, level, used in _with_levels(items)}
    if any(len(used) > MAX_BUFFERS for _, used in leveled.values()):
        raise ValueError(f"one loop of a kernel may use at most {MAX_BUFFERS} tensors")
    order = {x: leveled.pop(x)[0] for x in items if isinstance(x, Product)}
    levels = {statement: level for statement, (level, _) in leveled.items()}
    pairings = [] if gpu else group_pairs(lowered, levels, items)
    tiled = [_over_pairs(pairing, leveled) for pairing in pairings]
    for statement, (level, used) in leveled.items():
        nest = Nest(*_split(statement, gpu), level, [statement], buffers=used)
        nest.inner = statement.loops[len(nest.loops) :]
        # Nothing waits for an output or a check, so they may go wherever their loops are run.
        if not statement.buffer or statement.buffer in lowered.outputs:
            flexible.append(nest)
        elif statement.action == "fold":
            folds.append(nest)
        else:
            _join(nests, nest, flexible=False)
    for nest in folds:
        if not _fuse_into_inner_loop(lowered.builder, nests, nest):
            _join(nests, nest, flexible=False)
    for nest in sorted(flexible, key=lambda nest: -nest.level):
        _join(nests, nest, flexible=True)

    nests += tiled
    for nest in nests:
        # A GPU has a thread for every step, so only a fold needs a sweep there.
        if gpu and nest.sweep and all(s.action != "fold" for s in nest.statements):
            nest.grid, nest.sweep = (*nest.grid, nest.sweep), None
        place(lowered.builder, nest, gpu)
    return sorted([*nests, *order], key=lambda x: x.level if isinstance(x, Nest) else order[x])


def _over_pairs(pairing: Pairing, leveled: dict[Statement, Any]) -> Nest:
    """Takes its statements out of `leveled`."""
    first, second = pairing.axes
    nest = Nest(pairing.batch, first, 0, [], (second,), tile_rows=pairing.rows)
    for original, statement in pairing.statements.items():
        level, used = leveled.pop(original)
        nest.level, nest.buffers = max(nest.level, level), nest.buffers | used
        nest.statements.append(statement)
    return nest


def _split(statement: Statement, gpu: bool) -> tuple[tuple[Expr, ...], Expr | None]:
    outer = statement.loops[: statement.outer]
    if statement.action == "scatter" and not gpu:
        grid = tuple(loop for loop in outer if loop in statement.owned)
        return grid, next(iter(outer[len(grid) :]), None)
    return outer[:-1], next(iter(outer[-1:]), None)


def _fuse_into_inner_loop(b: Builder, nests: list[Nest], new: Nest) -> bool:
    """Puts a fold in a nest whose innermost loop already runs along it, if there is one."""
    (fold,) = new.statements
    for nest in nests:
        fits = nest.level == new.level and len(nest.buffers | new.buffers) <= MAX_BUFFERS
        if fits and nest.inner == (new.sweep,) and set(nest.loops) == set(new.loops):
            nest.statements.append(as_store(b, fold))
            nest.buffers |= new.buffers
            return True
    return False


def _join(nests: list[Nest], new: Nest, flexible: bool) -> None:
    def suits(nest: Nest) -> bool:
        if len(nest.buffers | new.buffers) > MAX_BUFFERS:
            return False
        if nest.level == new.level and (nest.grid, nest.sweep) == (new.grid, new.sweep):
            return not flexible or set(nest.inner) == set(new.inner)
        same_loops = set(nest.loops) == set(new.loops) and not new.inner
        return flexible and nest.level >= new.level and same_loops

    nest = next(filter(suits, nests), None)
    if nest:
        nest.statements += new.statements
        nest.buffers |= new.buffers
    else:
        nests.append(new)


def _repeated_reductions(nests: list[Nest]) -> set[int]:
    """The nodes whose reductions would be run again at each step of a long loop around them."""
    repeated = set()
    for nest in nests:
        for item, around in walk(nest.body, nest.grid):
            for reduction in item.members if isinstance(item, Loop) else ():
                ignored = (variable for variable in around if variable not in reduction.free)
                if reduction.data.node is not None and any(x.is_long for x in ignored):
                    repeated.add(reduction.data.node)
    return repeated
