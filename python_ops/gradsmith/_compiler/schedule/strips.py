"""Blocks by rows: the products, statements and loops that treat each row alone take a few at once.

    tmp0 = in0 @ in1                             for n3 rows from n4 of n0:
    for i0 in n0 * n2:                  ->           tmp0 = in0 @ in1
        tmp1[i0] = Tanh(tmp0[i0])                    for i0 in n3 * n2:
    out0 = tmp1.T @ in2                                  tmp1[i0] = Tanh(tmp0[i0])
                                                     out0 += tmp1.T @ in2

What lies between two layers of a network then stays in cache, and takes no memory. A thread takes
its rows through all steps of a recurrent layer, with weights that it has packed once, and waits
for no other. ops_cc/cpu/strips.cc runs the result.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import Expr, Extent, reachable
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.inlining import inlined
from gradsmith._compiler.schedule.recomputing import with_own_copies, worth_recomputing
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Entry,
    Lowered,
    Measure,
    Product,
    Repeat,
    Routine,
    Statement,
    Strips,
    flattened,
    is_for_engine,
)

_Item: TypeAlias = Statement | Product | Repeat
# The axis of a buffer along which a strip keeps to its own rows. Or it reads any, or adds to all.
_Role: TypeAlias = int | Literal["whole", "total"]


class _ByRows(NamedTuple):
    """How some items run on a part of the rows."""

    rows: Extent
    roles: dict[Buffer, _Role]
    written: set[Buffer]
    # Each statement's loop over the rows or over all their elements.
    loops: dict[Statement, Expr]


_Stage: TypeAlias = tuple[list[_Item], _ByRows | None]


def block_by_rows(lowered: Lowered) -> None:
    uses = collections.Counter(_buffers(lowered.body) + lowered.inputs + lowered.outputs)

    def blocked(body: list[Any], around: Repeat | None) -> Iterator[Any]:
        choices = _row_choices(lowered, body)
        ways = {item: _by_rows(lowered.builder, item, choices) for item in body}

        def may_move(item: Any) -> bool:
            return bool(ways[item]) or isinstance(item, Statement | Product)

        for movable, group in itertools.groupby(body, may_move):
            if not movable:
                for item in (items := list(group)):
                    if isinstance(item, Repeat):
                        item.body = list(blocked(item.body, item))
                yield from items
                continue
            stages = list(_stages({item: ways[item] for item in group}, around))
            if _contracts(ways):
                stages = _recomputing(lowered, stages, uses, around)
            for items, way in stages:
                is_blocked = way and _repays(items, way.rows, is_step=bool(around))
                yield from [_strips(lowered, items, way, uses)] if way and is_blocked else items

    lowered.body = list(blocked(lowered.body, None))


def _row_choices(lowered: Lowered, body: list[Any]) -> list[Extent]:
    """The rows of a contraction are its batch, unless the pairs of one item are too many."""
    long = [x[-2] for x in sorted(lowered.pairs, key=str) if lowered.space.are_many_pairs(x)]
    choices = [x.rows for x in flattened(body) if isinstance(x, Product)]
    for statement in (x for x in flattened(body) if isinstance(x, Statement) and is_for_engine(x)):
        ((at, term, _),) = statement.entries
        indices = at, *(load.args[0] for load in term.args)
        firsts = [next(iter(x for x in index.args if x.free), None) for index in indices]
        choices += (x.extents[0] for x in firsts if x in statement.loops and firsts.count(x) > 1)
    return long or choices


def _recomputing(
    lowered: Lowered, stages: list[_Stage], uses: collections.Counter[Buffer], around: Repeat | None
) -> list[_Stage]:
    """The stages with contractions get copies of what is not worth keeping, and inline some."""
    in_strips = {x for items, way in stages if way for x in items}
    writers = worth_recomputing(lowered, [items for items, _ in stages], in_strips, around)
    b = lowered.builder

    def changed(stage: _Stage, change: Callable[[list[_Item], Extent], list[_Item]]) -> _Stage:
        items, way = stage
        if not (way and _contracts(items)):
            return stage
        new = change(items, way.rows)
        if not (joint := _joined([_by_rows(b, x, [way.rows]) for x in new])):
            return stage
        uses.subtract(_buffers(items))
        uses.update(_buffers(new))
        return new, joint

    def with_copies(items: list[_Item], rows: Extent) -> list[_Item]:
        return with_own_copies(b, items, writers, functools.partial(_roles, b, rows))

    found = [changed(stage, with_copies) for stage in stages]
    for items, _ in reversed(found):
        for item in reversed(items.copy()):
            if isinstance(item, Statement) and item.buffer in writers and uses[item.buffer] == 1:
                uses.subtract(_buffers([item]))
                items.remove(item)
    return [changed(stage, lambda items, _: inlined(b, items, uses)) for stage in found]


def _roles(b: Builder, rows: Extent, statement: Statement) -> dict[Buffer, _Role]:
    return way.roles if (way := _by_rows(b, statement, [rows])) else {}


def _contracts(items: Iterable[Any]) -> bool:
    return any(isinstance(x, Statement) and is_for_engine(x) for x in items)


def _buffers(body: Iterable[Any]) -> list[Buffer]:
    """Each buffer, once for each statement or product that uses it."""
    steps = (x for x in flattened(body) if not isinstance(x, Repeat))
    return [y.actual for x in steps for y in (x.buffer, *x.reads()) if y]


def _repays(items: list[_Item], rows: Extent, is_step: bool) -> bool:
    if _contracts(items) or any(isinstance(x, Repeat) for x in items):
        return True
    are_few = is_step and isinstance(rows, int) and rows < costs.ROWS_OF_STRIPS_IN_A_STEP
    return len(items) > 1 and any(isinstance(x, Product) for x in items) and not are_few


def _stages(ways: dict[_Item, _ByRows | None], around: Repeat | None) -> Iterator[_Stage]:
    """Items that can share strips, and those between them, in an order in which they can run."""
    stages: dict[tuple[int, Extent | None], list[_Item]] = collections.defaultdict(list)
    joint: dict[tuple[int, Extent | None], _ByRows | None] = {}
    # The stages that have read each buffer, and those that have written it.
    readers, writers = (collections.defaultdict[Buffer, set[Any]](set) for _ in range(2))
    for item, way in ways.items():
        steps = [x for x in flattened([item]) if not isinstance(x, Repeat)]
        reads, writes = {y for x in steps for y in x.reads()}, {x.buffer for x in steps if x.buffer}
        if around:  # A step reads its states in one row, and writes them in the other.
            reads = {x for x in reads if x.takes_turns != around.counter}
        before = [*(writers[x] for x in reads | writes), *(readers[x] for x in writes)]
        rows = way and way.rows
        number = max((at + (other != rows) for at, other in set().union(*before)), default=0)
        number += number % 2 != bool(way)  # Strips have the odd numbers.
        while (
            (number, rows) in joint
            and way
            and (_clash([*stages[number, rows], item]) or not _joined([joint[number, rows], way]))
        ):
            number += 2
        key = number, rows
        stages[key].append(item)
        joint[key] = _joined([joint[key], way]) if key in joint else way
        for users, buffers in ((readers, reads), (writers, writes)):
            for buffer in buffers:
                users[buffer].add(key)
    return ((stages[key], joint[key]) for key in sorted(stages, key=lambda key: key[0]))


def _clash(items: Sequence[_Item]) -> bool:
    """Images go a few at a time, and so few rows would not repay reading a layer's weights."""
    kinds = {type(x) for x in flattened(items) if is_for_engine(x)}
    return len(kinds) > 1


def _joined(ways: Sequence[_ByRows | None]) -> _ByRows | None:
    """None if one would use the rows of another strip, or a total that is not yet complete."""
    if not (parts := list(filter(None, ways))) or len(parts) < len(ways):
        return None
    loops = {statement: x for way in parts for statement, x in way.loops.items()}
    uses = [use for way in parts for use in way.roles.items()]
    return _checked(parts[0].rows, uses, set().union(*(way.written for way in parts)), loops)


def _checked(
    rows: Extent,
    uses: Iterable[tuple[Buffer, _Role]],
    written: set[Buffer],
    loops: dict[Statement, Expr],
) -> _ByRows | None:
    roles: dict[Buffer, _Role] = {}
    for buffer, role in uses:
        roles[buffer] = role if roles.get(buffer, role) == role else "whole"
    is_sound = all(roles[buffer] != "whole" for buffer in written)
    return _ByRows(rows, roles, written, loops) if is_sound else None


def _by_rows(b: Builder, item: Any, choices: Sequence[Extent]) -> _ByRows | None:
    if isinstance(item, Product):
        return _product_by_rows(item)
    if isinstance(item, Statement):
        return _statement_by_rows(b, item, choices)
    parts = list(flattened([item]))
    rows = {x.rows for x in parts if isinstance(x, Product)}
    if len(rows) != 1 or any(isinstance(x, Measure | Routine) for x in parts):
        return None
    if any(isinstance(x, Repeat) and x.is_while for x in parts):
        return None
    return _joined([_by_rows(b, x, list(rows)) for x in parts if not isinstance(x, Repeat)])


def _product_by_rows(product: Product) -> _ByRows | None:
    left, *others = product.operands
    uses: list[tuple[Buffer, _Role]] = [(left, 0)]
    if not product.transpose_a:
        uses += [(product.buffer, 0), *((x, "whole") for x in others)]
    elif not product.transpose_b:
        uses += [(product.buffer, "total"), *((x, 0) for x in others)]
    else:
        return None
    return _checked(product.rows, uses, {product.buffer}, {})


def _role(b: Builder, buffer: Buffer, index: Expr, loop: Expr) -> _Role:
    if len(loop.extents) == 1:
        is_own = loop in index.args and (buffer.is_state or loop.extents[0] in buffer.extents)
        return index.args.index(loop) if is_own else "whole"
    spanning = (*buffer.extents[:1], *(x for x in buffer.extents[1:] if x != 1))
    return (
        0 if loop.extents == spanning and b.ravel(index.args, buffer.extents) is loop else "whole"
    )


def _statement_by_rows(
    b: Builder, statement: Statement, choices: Sequence[Extent]
) -> _ByRows | None:
    if statement.action not in ("store", "fold", "contract", "check") or statement.is_shared_search:
        return None
    buffer, accesses = statement.buffer, statement.expressions()

    def along(loop: Expr) -> _ByRows | None:
        uses = [(x.data, _role(b, x.data, x.args[0], loop)) for x in accesses if x.op == "load"]
        uses += [(x.data, "whole") for x in accesses if x.op == "address"]
        if buffer and statement.action == "fold" and statement.loops[-1] is loop:
            uses += [(buffer, "total" if statement.formula == "Add" else "whole")]
        elif buffer and statement.action == "contract" and loop not in statement.entries[0].at.free:
            uses += [(buffer, "total")]
        elif buffer:
            uses += [(buffer, _role(b, buffer, x.at, loop)) for x in statement.entries]
        written = {buffer} if buffer and statement.entries else set()
        return _checked(loop.extents[0], uses, written, {statement: loop})

    # Where two axes are of one length, the rows are likely to be the first.
    place = statement.entries[0].at.args if buffer and statement.entries else ()
    indices = [place, *(x.args[0].args for x in accesses if x.op == "load")]
    later = {
        y for index in indices for x, y in itertools.combinations(index, 2) if _are_alike(x, y)
    }
    loops = sorted(
        statement.loops, key=lambda x: (x in later, place.index(x) if x in place else -1)
    )
    fitting = (x for x in loops if x.extents[0] in choices and not x.is_serial)
    return next(filter(None, map(along, fitting)), None)


def _are_alike(x: Expr, y: Expr) -> bool:
    return x.op == y.op == "variable" and x.extents == y.extents


def _strips(
    lowered: Lowered, items: list[_Item], way: _ByRows, uses: collections.Counter[Buffer]
) -> Strips:
    b, own_uses = lowered.builder, collections.Counter(_buffers(items))
    count, first = lowered.space.counter("rows"), lowered.space.counter("first row")
    axes = {x: axis for x in way.written if isinstance(axis := way.roles[x], int)}
    # A buffer that nothing else uses needs the rows of one strip only.
    private = {x: axis for x, axis in axes.items() if own_uses[x.actual] == uses[x.actual]}
    for buffer, axis in axes.items():
        # The room past the end of a strip's rows belongs to the next strip.
        buffer.is_padded &= axis < len(buffer.extents) - 1
    for buffer, axis in private.items():
        buffer.extents = (*buffer.extents[:axis], count, *buffer.extents[axis + 1 :])

    def in_strip(item: Any) -> Any:
        if isinstance(item, Repeat):
            return dataclasses.replace(item, body=list(map(in_strip, item.body)))
        if isinstance(item, Product):
            return item
        loop = way.loops[item]
        own = b.variable((count, *loop.extents[1:]), "outer")
        return _moved(b, item, loop, own, b.length(first, *loop.extents[1:]), private)

    totals = [x for x, role in way.roles.items() if role == "total"]
    return Strips(count, first, way.rows, totals, list(map(in_strip, items)))


def _moved(
    b: Builder, statement: Statement, loop: Expr, own: Expr, start: Expr, private: dict[Buffer, int]
) -> Statement:
    """The statement for `own` steps of the loop from `start` on. Private rows count from 0."""
    changes = {loop: b.plus(start, own)}

    def index_of(buffer: Buffer | None, index: Expr) -> Expr:
        if buffer not in private:
            return b.replace([index], changes)[0]
        moved, local = b.replace(index.args, changes), b.replace(index.args, {loop: own})
        is_local = [len(loop.extents) > 1 or i == private[buffer] for i in range(len(moved))]
        return b.with_args(index, (x[own] for *x, own in zip(moved, local, is_local, strict=True)))

    for x in reachable(part for entry in statement.entries for part in entry):
        if x.op == "load" and x.data in private:
            changes[x] = b.with_args(x, [index_of(x.data, x.args[0])])
    values = iter(b.replace([x for entry in statement.entries for x in entry[1:]], changes))
    result = statement.rewritten(lambda roots: [own if x is loop else x for x in roots])
    result.entries = [
        Entry(index_of(statement.buffer, entry.at), next(values), next(values))
        for entry in statement.entries
    ]
    return result
