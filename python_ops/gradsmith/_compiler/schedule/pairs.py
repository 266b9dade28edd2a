"""Finds the statements that run over all pairs of two long axes, and are faster in tiles.

    for i0 in n0, i1 in n1:                      parallel for segment:
        out0[i0] += f(a[i0], b[i1])       ->         for i0 in n0[segment], i1 in n1:  # in tiles
    for i1 in n1, i0 in n0:                              v0 = f(a[i0], b[i1])
        out1[i1] += f(a[i0], b[i1])                      out0[i0] += v0
                                                         out1[i1] += v0

Sums along either axis then share one pass. A pair may also have *wide* loops: a contraction inside
its formula, or one over the columns of a result. A tile makes of those what a matrix product does,
since each value that it loads serves several pairs. `tiling` works out what a tile does.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import LOOPS, Dynamic, Expr, reachable
from gradsmith._compiler.schedule.blocks import Loop
from gradsmith._compiler.schedule.costs import is_costly
from gradsmith._compiler.schedule.flattening import address
from gradsmith._compiler.schedule.statements import Buffer, Statement, as_store
from gradsmith._compiler.schedule.strides import NEXT, stride_along

# A tile keeps each result of a pair in memory, and has code for it.
_MAX_ENTRIES = 128


@dataclasses.dataclass(eq=False)
class Pairing:
    batch: tuple[Expr, ...]
    # Threads share out the first.
    axes: tuple[Expr, Expr]
    # The axis that must lie along the lanes, if an access depends on both.
    contiguous: Expr | None
    is_wide: bool
    # Each statement in its new form, by its old one.
    statements: dict[Statement, Statement]

    @property
    def rows(self) -> Expr:
        return self.contiguous or self.axes[0]

    @property
    def goes_both_ways(self) -> bool:
        return all(any(x in s.owned for s in self.statements.values()) for x in self.axes)

    def expressions(self) -> set[Expr]:
        return {x for statement in self.statements.values() for x in statement.expressions()}


def group_pairs(b: Builder, levels: dict[Statement, int], read: set[Buffer]) -> list[Pairing]:
    groups: list[tuple[int, Pairing]] = []
    for statement in sorted(levels, key=lambda x: (x.action == "store", -levels[x])):
        if not (new := next(pairings_of(b, statement), None)):
            continue
        level, can_wait = levels[statement], statement.buffer not in read
        others = (group for at, group in groups if at == level or (can_wait and at > level))
        if statement.action == "store":  # It could only be in the way of a group that gains.
            others = (group for group in others if _gains(group))
        if not any(_join(b, group, new) for group in others):
            groups.append((level, new))
    return [_oriented(group) for _, group in groups if _gains(group)]


def meets_pairs(statement: Statement) -> bool:
    """Whether it reads along two long axes, each without the other."""
    loads = (x for x in statement.expressions() if x.op == "load")
    axes = {frozenset(filter(_is_long, x.free)) for x in loads}
    return any(a - b and b - a for a, b in itertools.combinations(axes, 2))


def _gains(group: Pairing) -> bool:
    shares_a_search = any(statement.is_shared_search for statement in group.statements)
    # Tiles read a matrix of pairs down its columns, which only a costly formula repays.
    is_heavy = any(is_costly(x) and x.free.issuperset(group.axes) for x in group.expressions())
    shares_a_pass = group.goes_both_ways and (is_heavy or not group.contiguous)
    return group.is_wide or shares_a_search or shares_a_pass


def _oriented(group: Pairing) -> Pairing:
    """With sums both ways, the rows are those of the earlier input, which is usually the longer."""

    def order(variable: Expr) -> float:
        (extent,) = variable.extents
        return extent.number if isinstance(extent, Dynamic) else math.inf

    if group.goes_both_ways and order(group.axes[1]) < order(group.axes[0]):
        group.axes = group.axes[::-1]
    return group


def _join(b: Builder, group: Pairing, new: Pairing) -> bool:
    """Two axes of one length may have their names swapped, if more is shared then."""
    ((original, statement),), other = new.statements.items(), next(iter(group.statements.values()))
    entries = sum(len(s.entries) for s in (statement, *group.statements.values()))
    is_alike = other.action == "pair_fold" and statement.formula == other.formula
    is_alike &= statement.action == "pair_fold" or not statement.selections
    is_alike &= statement.action != "chunks"
    if not is_alike or set(new.batch) != set(group.batch) or entries > _MAX_ENTRIES:
        return False

    known, choices = group.expressions(), []
    for axes in (group.axes, group.axes[::-1]):
        names = dict(zip(new.axes, axes, strict=True))
        contiguous = {group.contiguous, new.contiguous and names[new.contiguous]} - {None}
        clashes = set(axes).intersection(statement.loops).difference(new.axes)
        if all(x.extents == y.extents for x, y in names.items()) and len(contiguous) < 2:
            renamed = statement.rewritten(functools.partial(b.replace, changes=names))
            choices += [(renamed, contiguous)] * (not clashes)
    if not choices:
        return False
    renamed, contiguous = max(choices, key=lambda x: len(known.intersection(x[0].expressions())))
    group.statements[original], group.contiguous = renamed, next(iter(contiguous), None)
    group.is_wide |= new.is_wide
    return True


def pairings_of(b: Builder, original: Statement) -> Iterator[Pairing]:
    """The ways to read a statement that repeat no costly step, the best first."""
    entries, loops = original.entries, original.loops
    is_plain = all(entry.condition is b.true for entry in entries) and len(entries) <= _MAX_ENTRIES
    if not (original.buffer and entries and is_plain) or any(len(x.extents) > 1 for x in loops):
        return
    for statement, axes, wide in _readings(b, original):
        if pairing := _try(b, statement, axes, wide):
            pairing.statements = {original: statement}
            yield pairing


def _readings(
    b: Builder, statement: Statement
) -> Iterator[tuple[Statement, tuple[Expr, Expr], Expr | None]]:
    """Each is a form of it, the two axes of a pair, and any wide loop of its result."""
    if statement.action == "chunks":
        yield statement, (statement.loops[-2], statement.loops[-1]), None
    if not (owned := _covering_loops(b, statement)):
        return
    summed = [loop for loop in statement.loops if loop not in owned]
    if not summed and statement.action == "store":
        selections = statement.selections
        for selection in selections * (len(selections) == 1):
            rows = selection.args[-1:] if selection.data.shortlist else owned
            if set(owned) <= selection.free and selection.args[2] is b.true:
                yield from ((statement, (row, selection.args[0]), None) for row in rows)
        yield from ((statement, (row, owned[-1]), None) for row in owned[:-1] if not selections)
    if len(summed) != 1 or statement.action not in ("fold", "scatter"):
        return

    offsets = _offsets(b, statement.expressions())
    if statement.action == "fold" and any(stride_along(summed[0], x) == NEXT for x in offsets):
        yield from ((as_store(b, statement), (row, owned[-1]), None) for row in owned[:-1])
    fold = dataclasses.replace(statement, action="pair_fold", owned=frozenset(owned))
    yield from ((fold, (row, summed[0]), wide) for row, wide in itertools.permutations(owned, 2))
    yield from ((fold, (row, summed[0]), None) for row in reversed(owned))


def _covering_loops(b: Builder, statement: Statement) -> list[Expr]:
    """The loops along the axes of its buffer. There are none, unless it reaches every element."""
    assert statement.buffer
    extents = statement.buffer.extents
    positions = {entry.at.args for entry in statement.entries}
    (*loops,) = (x for x in next(iter(positions)) if x.op != "constant")
    for position in positions:
        axes = [(x, n) for x, n in zip(position, extents, strict=False) if x.op != "constant"]
        if [x for x, n in axes if x in statement.loops and x.extents == (n,)] != loops:
            return []
    reached = b.length(len(positions), *(n for loop in loops for n in loop.extents))
    return loops if reached is b.length(*extents) and len(set(loops)) == len(loops) else []


def _offsets(b: Builder, values: Iterable[Expr]) -> list[Expr]:
    return [address(b, x.args[0], x.data.extents, True)[0] for x in values if x.op == "load"]


def _try(
    b: Builder, statement: Statement, axes: tuple[Expr, Expr], wide: Expr | None
) -> Pairing | None:
    assert statement.buffer
    (row, column), pair = axes, set(axes)
    values = reachable(entry.value for entry in statement.entries)
    loops = [x for x in values if x.op in LOOPS and x.free & pair and x.args[0] is not column]
    offsets = _offsets(b, values)
    stored = [b.ravel(entry.at.args, statement.buffer.extents) for entry in statement.entries]

    def is_read(along: Iterable[Expr | None], but: Expr) -> bool:
        return any(set(along) - {None} <= x.free and but not in x.free for x in offsets)

    def is_contraction(loop: Expr) -> bool:
        inside = reachable([loop.args[1]], lambda x: x.args if loop.args[0] in x.free else ())
        is_flat = not any(x.op in LOOPS for x in inside) and loop.args[2].op == "constant"
        costly = (x for x in inside if is_costly(x) and loop.args[0] in x.free)
        repeats = not all(pair <= x.free for x in costly)
        return (
            Loop.is_sum(loop)
            and is_flat
            and not repeats
            and pair <= loop.free
            and wide not in loop.free
        )

    shared = [x for x in values if pair <= x.free and x.kind == "real"]
    is_product = is_read([column, wide], but=row) and (wide or is_read([row], but=column))
    if not (is_product and all(map(is_contraction, loops)) and all(map(_is_long, axes))):
        return None
    if any(x.op in ("carry", "routine") for x in values):
        return None
    if wide and (
        all(wide in x.free for x in shared) or any(wide in x.free for x in shared if is_costly(x))
    ):
        return None

    # What is read or written for each pair must be so once, and a vector at a time.
    by_pair = [x for x in offsets + stored if pair <= x.free]
    inner = {wide, *(loop.args[0] for loop in loops)}
    along = [v for v in axes if all(stride_along(v, x) == NEXT for x in by_pair)]
    selects = any(x.op == "select" for x in values)
    if not along or any(x.free & inner for x in by_pair) or (selects and along[0] is not row):
        return None
    batch = tuple(x for x in statement.loops if x not in pair and x is not wide)
    return Pairing(batch, axes, along[0] if by_pair else None, bool(wide or loops), {})


def _is_long(variable: Expr) -> bool:
    return variable.is_long and not variable.is_serial
