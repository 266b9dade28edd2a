"""Finds the products and statements that treat each row alone, and can take a few rows at a time.

    tmp0 = in0 @ in1                             for n3 rows at a time of n0:
    for i0 in n0 * n2:                  ->           tmp0 = in0 @ in1
        tmp1[i0] = Tanh(tmp0[i0])                    for i0 in n3 * n2:
    out0 = tmp1.T @ in2                                  tmp1[i0] = Tanh(tmp0[i0])
                                                     out0 += tmp1.T @ in2

What lies between two layers of a network then stays in cache, and takes no memory. The runtime
(ops_cc/cpu/strips.cc) moves the buffers along, so the code just sees a problem of fewer rows.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from gradsmith._compiler.graph.scalars import Builder, Dynamic, Expr, Extent, reachable
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Lowered,
    Measure,
    Product,
    Repeat,
    Statement,
    Strips,
    flattened,
)

Item: TypeAlias = Statement | Product
# A strip has its own rows of a buffer, or reads all of it, or adds to it.
Role: TypeAlias = Literal["cut", "whole", "total"]


class _ByRows(NamedTuple):
    rows: Extent
    roles: dict[Buffer, Role]
    # A statement's loop over the rows or over all their elements.
    loop: Expr | None = None


def in_stages(lowered: Lowered, items: Sequence[Item]) -> Iterator[Strips | list[Item]]:
    """Strips, and the items between them, in an order in which they can run."""
    choices = [way.rows for x in items if isinstance(x, Product) and (way := _product_by_rows(x))]
    counter = lowered.space.counter(depth=0)
    ways = {item: _by_rows(lowered.builder, item, choices) for item in items}
    stages: dict[tuple[int, Extent | None], list[Item]] = collections.defaultdict(list)
    roles: dict[tuple[int, Extent | None], dict[Buffer, Role]] = collections.defaultdict(dict)
    made_in: dict[Buffer, tuple[int, Extent | None]] = {}
    # Strips have the odd numbers.
    for item, way in ways.items():
        rows, own = (way.rows, way.roles) if way else (None, {})
        sources = [made_in[x] for x in item.reads() if x in made_in]
        number = max((at + (other != rows) for at, other in sources), default=0)
        number += number % 2 != bool(way)
        while any(roles[number, rows].get(x, role) != role for x, role in own.items()) or any(
            roles[number, rows].get(x) == "total" for x in item.reads()
        ):
            number += 2
        stages[number, rows].append(item)
        roles[number, rows] |= own
        if item.buffer:
            made_in[item.buffer] = number, rows

    for key in sorted(stages, key=lambda key: key[0]):
        members, rows = stages[key], key[1]
        if rows is None or len(members) < 2 or all(isinstance(x, Statement) for x in members):
            yield members
        else:
            yield _strips(lowered, counter, rows, {x: ways[x] for x in members}, roles[key])


def _strips(
    lowered: Lowered,
    counter: Dynamic,
    rows: Extent,
    ways: dict[Item, _ByRows | None],
    roles: dict[Buffer, Role],
) -> Strips:
    b, shared = lowered.builder, {*lowered.inputs, *lowered.outputs}
    for other in flattened(lowered.body):
        if not isinstance(other, Repeat) and other not in ways:
            reads = [] if isinstance(other, Measure) else other.reads()
            shared.update(x.actual for x in [other.buffer, *reads] if x)
    cut = [x for x, role in roles.items() if role == "cut"]
    for buffer in cut:
        if buffer.actual not in shared:
            buffer.extents = (counter, *buffer.extents[1:])

    def for_strip(item: Item, way: _ByRows | None) -> Item:
        if isinstance(item, Product) or not (way and way.loop):
            return item
        new = {way.loop: b.variable((counter, *way.loop.extents[1:]), "outer")}
        return item.rewritten(lambda roots: b.replace(roots, new))

    body = [for_strip(item, way) for item, way in ways.items()]
    return Strips(counter, rows, [x.actual for x in cut if x.actual in shared], body)


def _by_rows(b: Builder, item: Item, choices: Sequence[Extent]) -> _ByRows | None:
    if isinstance(item, Product):
        return _product_by_rows(item)
    loops = (x for x in item.loops if x.extents[0] in choices and not x.is_serial)
    return next(filter(None, (_statement_by_rows(b, item, loop) for loop in loops)), None)


def _with_roles(
    rows: Extent, uses: Sequence[tuple[Buffer, Role]], loop: Expr | None = None
) -> _ByRows | None:
    return _ByRows(rows, dict(uses), loop) if len(set(uses)) == len(dict(uses)) else None


def _product_by_rows(product: Product) -> _ByRows | None:
    left, *others = product.operands
    uses: list[tuple[Buffer, Role]] = [(left, "cut")]
    if not product.transpose_a:
        uses += [(product.buffer, "cut"), *((x, "whole") for x in others)]
    else:
        uses += [(product.buffer, "total"), *((x, "cut") for x in others)]
    return (
        None if product.transpose_a and product.transpose_b else _with_roles(left.extents[0], uses)
    )


def _statement_by_rows(b: Builder, statement: Statement, loop: Expr) -> _ByRows | None:
    def within_row(buffer: Buffer, index: Expr) -> Sequence[Expr] | None:
        """What else says which element it is, if that lies in the loop's own row."""
        if buffer.extents[:1] != loop.extents[:1]:
            return None
        position, is_flat = index.args, b.ravel(index.args, buffer.extents) is loop
        if is_flat and loop.extents[1:] == tuple(x for x in buffer.extents[1:] if x != 1):
            return []
        return position[1:] if position[:1] == (loop,) and len(loop.extents) == 1 else None

    def values_in(x: Expr) -> Sequence[Expr]:
        if x.op == "load":
            rest = within_row(x.data, x.args[0])
            return x.args if rest is None else rest
        return x.args

    if not statement.buffer or statement.action not in ("store", "fold"):
        return None
    sums_rows = statement.action == "fold" and statement.loops[-1] is loop
    roots = [x for entry in statement.entries for x in entry[1:]]
    for index, *_ in statement.entries:
        rest = within_row(statement.buffer, index)
        roots += [index] if rest is None else rest
    # Any other use of the loop needs the true number of a row.
    values = reachable(roots, values_in)
    if loop in values or (sums_rows and statement.formula != "Add"):
        return None
    uses: list[tuple[Buffer, Role]] = [(statement.buffer, "total" if sums_rows else "cut")]
    for access in (x for x in values if x.op in ("load", "address")):
        is_own = access.op == "load" and within_row(access.data, access.args[0]) is not None
        uses.append((access.data, "cut" if is_own else "whole"))
    return _with_roles(loop.extents[0], uses, loop)
