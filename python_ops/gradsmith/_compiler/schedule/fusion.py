"""Fuses statements into nests of loops.

    for i0 in n0: tmp0[i0] = Exp(in0[i0])             parallel for i0 in n0:
    for i0 in n0: out0[i0] = Sin(in0[i0])      ->         tmp0[i0] = Exp(in0[i0])
                                                          out0[i0] = Sin(in0[i0])

Statements share a nest if they have the same loops, and neither waits for the other.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import LOOPS, Expr
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.pairs import Pairing, group_pairs
from gradsmith._compiler.schedule.program import Nest, Program, nests_in
from gradsmith._compiler.schedule.repeats import independent_items
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Lowered,
    Measure,
    Product,
    Repeat,
    Routine,
    Statement,
    Strips,
    as_store,
    is_for_engine,
)

MAX_BUFFERS = 400  # Frame::kMaxBuffers

Item: TypeAlias = Statement | Product
# For each item, its level and the buffers that it uses.
_Levels: TypeAlias = dict[Any, tuple[int, dict[Buffer, None]]]


def fuse(lowered: Lowered, body: list[Any], around: Nest | Strips | None = None) -> Program:
    """Only statements and products change places. One thread runs all that is `around`."""
    program: Program = []
    for kind, group in itertools.groupby(body, lambda x: isinstance(x, Item) or type(x)):
        if kind is Repeat:
            program += (_fuse_repeat(lowered, repeat, around) for repeat in group)
        elif kind is Strips:
            program += (dataclasses.replace(x, body=fuse(lowered, x.body, x)) for x in group)
        elif kind in (Measure, Routine):
            program += group
        elif isinstance(around, Nest):
            program += _fuse_parts(lowered.builder, list(group), around.grid)
        else:
            program += (fused := _fuse(lowered, list(group), not (lowered.gpu or around)))
            for nest in nests_in(fused):
                nest.is_in_strips = bool(around)
    return program


def _fuse_repeat(lowered: Lowered, repeat: Repeat, around: Nest | Strips | None) -> Nest | Repeat:
    def fused(around: Nest | Strips | None) -> Repeat:
        return dataclasses.replace(repeat, body=fuse(lowered, repeat.body, around))

    if not around and (items := independent_items(repeat)) is not None:
        nest = Nest(items, None, 0)
        nest.repeat = fused(nest)
        for part in nest.parts:
            nest.buffers |= part.buffers
        if len(nest.buffers) <= MAX_BUFFERS:
            return nest
    return fused(around)


def _actual(*buffers: Buffer | None) -> dict[Buffer, None]:
    return dict.fromkeys(x.actual for x in buffers if x)


def _weight(item: Item) -> float:
    """How many long axes it runs over."""
    if isinstance(item, Product) or is_for_engine(item):
        return math.inf
    inner = {x.args[0] for x in item.expressions() if x.op in LOOPS and x.op != "search"}
    return sum(len(x.extents) for x in item.loops if x.is_long) + any(x.is_long for x in inner)


def _levels(items: Sequence[Item], weight: Callable[[Item], float] = _weight) -> _Levels:
    """List scheduling. The lightest items go first, so that more heavy ones meet in a pass."""
    waits: dict[Item, set[Item]] = {}
    used: dict[Item, dict[Buffer, None]] = {}
    writers: dict[Buffer | None, Item] = {}
    followers = collections.defaultdict(list)
    for item in items:
        reads = item.reads()
        waits[item] = {writers[buffer] for buffer in (*reads, item.buffer) if buffer in writers}
        if isinstance(item, Statement) and item.edits and item.buffer:
            waits[item].update(x for x in used if item.buffer.actual in used[x])
        used[item] = _actual(*reads, item.buffer)
        if item.buffer and not item.buffer.is_state:
            writers[item.buffer] = item
        for earlier in waits[item]:
            followers[earlier].append(item)

    weights, levels = {item: weight(item) for item in items}, {}
    ready, counter = [item for item in items if not waits[item]], itertools.count()
    while ready:
        lightest = min(map(weights.__getitem__, ready))
        taken = [item for item in ready if weights[item] == lightest]
        ready = [item for item in ready if weights[item] != lightest]
        levels.update(dict.fromkeys(taken, next(counter)))
        for item, follower in ((x, y) for x in taken for y in followers[x]):
            waits[follower].remove(item)
            ready += [follower] * (not waits[follower])
    return {item: (levels[item], used[item]) for item in items}


def _fuse_parts(b: Builder, statements: list[Statement], items: tuple[Expr, ...]) -> list[Nest]:
    parts: dict[int, Nest] = {}
    for statement, (level, used) in _levels(statements, weight=lambda _: 0).items():
        part = parts.setdefault(level, Nest(items, None, level, is_part=True))
        part.statements.append(as_store(b, statement) if statement.action == "fold" else statement)
        part.buffers |= used
    return [parts[level] for level in sorted(parts)]


def _fuse(lowered: Lowered, items: list[Item], has_tiles: bool) -> list[Nest | Item]:
    nests: list[Nest] = []
    folds, flexible, gpu = [], [], lowered.gpu
    leveled, read = _levels(items), {buffer for item in items for buffer in item.reads()}
    if any(len(used) > MAX_BUFFERS for _, used in leveled.values()):
        raise ValueError(f"one loop of a kernel may use at most {MAX_BUFFERS} tensors")
    order = {x: leveled.pop(x)[0] for x in items if is_for_engine(x)}
    levels = {statement: level for statement, (level, _) in leveled.items()}
    pairings = group_pairs(lowered.builder, levels, read) if has_tiles else []
    edited = {x.buffer for x in leveled if x.edits}
    tiled = [_over_pairs(pairing, leveled) for pairing in pairings]
    for statement, (level, used) in leveled.items():
        nest = Nest(*_split(statement, gpu), level, [statement], buffers=used)
        nest.inner = statement.loops[len(nest.loops) :]
        buffer = statement.buffer
        is_result = buffer and buffer.actual in lowered.outputs and statement.action == "store"
        # A result or a check that nothing waits for may go wherever its loops are run.
        is_awaited = buffer in read or not edited.isdisjoint(statement.reads())
        if (is_result or not buffer) and not is_awaited:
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

    nests = [*(nests if gpu else (x for nest in nests for x in _distributed(nest))), *tiled]
    for nest in nests:
        # A GPU has a thread for every step, so only a fold needs a sweep there.
        if gpu and nest.sweep and all(s.action != "fold" for s in nest.statements):
            nest.grid, nest.sweep = (*nest.grid, nest.sweep), None
    return sorted([*nests, *order], key=lambda x: x.level if isinstance(x, Nest) else order[x])


def _distributed(nest: Nest) -> list[Nest]:
    """Statements that share no data get nests of their own, if each has work enough for one.

    The updates of many weights are then one function, with few streams through memory at a time.
    """
    if len(nest.buffers) <= costs.STREAMS:
        return [nest]
    groups: list[tuple[set[Buffer], list[Statement]]] = []
    used = {x: _actual(*x.reads(), x.buffer) for x in nest.statements}
    for statement, buffers in used.items():
        streams = {x for x in buffers if any(n != 1 for n in x.extents)}
        met = [group for group in groups if group[0] & streams]
        groups = [group for group in groups if not group[0] & streams]
        members = [x for _, statements in met for x in statements]
        groups.append((streams.union(*(x for x, _ in met)), [*members, statement]))
    parts = [set(members) for streams, members in groups if len(streams) >= costs.LEAST_STREAMS]
    if not parts or len(groups) == 1:
        return [nest]
    found = []
    for part in filter(None, [*parts, set(nest.statements).difference(*parts)]):
        statements = [x for x in nest.statements if x in part]
        buffers = dict.fromkeys(y for x in statements for y in used[x])
        found.append(dataclasses.replace(nest, statements=statements, buffers=buffers))
    return found


def _over_pairs(pairing: Pairing, leveled: _Levels) -> Nest:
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
    if statement.scatters and not gpu:
        grid = tuple(loop for loop in outer if loop in statement.owned)
        # Segments need copies to add to, which an update has not.
        rest = outer[len(grid) :] if statement.action == "scatter" else ()
        return grid, next(iter(rest), None)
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
