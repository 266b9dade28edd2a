"""Finds the accesses that take whole records, such as points, along the lanes.

    v0 = in0[i0 * 3]                      Real v0_all[3];
    v1 = in0[i0 * 3 + 1]          ->      load_records(in0, Run<T>{i0 * 3, 3, count}, v0_all);
    v2 = in0[i0 * 3 + 2]

Each alone would go lane by lane. Together they are three whole vectors, and a few shuffles. A
scatter to the fields of records that lie anywhere goes through the lanes once for them all.
"""

import collections
import itertools
from typing import Any, NamedTuple

from gradsmith._compiler.graph.scalars import ACCESSES, Builder, Expr, operands, reachable
from gradsmith._compiler.schedule.blocks import Block, Loop
from gradsmith._compiler.schedule.strides import NEXT, SAME, Stride, is_record_stride, stride_of

# Its code takes about as long as a miss of the cache.
_LONG_BLOCK = 150


class Records(NamedTuple):
    width: int
    # By their fields, in the order of the block. With the first and the last they span the records.
    accesses: dict[int, Expr]


def find(block: Block, strides: dict[Expr, Stride], dtype: str) -> dict[Expr, tuple[Records, int]]:
    """For each access that is part of some, those and its field. Stores must fill all fields."""
    alike: dict[tuple[Any, ...], dict[int, Expr]] = collections.defaultdict(dict)
    scatters: dict[tuple[Any, ...], dict[int, Expr]] = collections.defaultdict(dict)
    for item in block:
        if isinstance(item, Loop):
            strides.update(dict.fromkeys(item.members))
            continue
        strides[item] = stride_of(item, strides)
        if item.op in ACCESSES and item.data.dtype == dtype:
            rest, shift = Builder.split_constant(item.args[0])
            stride = strides.get(rest, SAME)
            if item.op == "accumulate" and stride not in (SAME, NEXT):
                scatters[item.data, rest].setdefault(shift, item)
            elif item.op != "accumulate" and stride and is_record_stride(stride):
                alike[stride[0], item.op, item.data, rest][shift] = item

    found: dict[Expr, tuple[Records, int]] = {}
    for by_shift in scatters.values():
        for first in (at for at in by_shift if at - 1 not in by_shift):
            width = next(n for n in itertools.count() if first + n not in by_shift)
            fields = {at - first: x for at, x in by_shift.items() if 0 <= at - first < width}
            found.update((x, (Records(width, fields), field)) for field, x in fields.items())
    for (width, op, *_), by_shift in alike.items():
        for first in sorted(by_shift):
            fields = {at - first: x for at, x in by_shift.items() if 0 <= at - first < width}
            is_whole = len(fields) == width or (op == "load" and width - 1 in fields)
            if is_whole and not any(access in found for access in fields.values()):
                found.update((x, (Records(width, fields), field)) for field, x in fields.items())
    return found


def ahead_of_scatters(
    block: Block, found: dict[Expr, tuple[Records, int]]
) -> tuple[set[Expr], list[Expr]]:
    """What to compute first, so that these scatters' records can be fetched meanwhile."""
    if len(block) < _LONG_BLOCK or any(isinstance(item, Loop) for item in block):
        return set(), []
    scatters = [x for x, (_, field) in found.items() if x.op == "accumulate" and field == 0]
    early = set(reachable((operands(x)[0] for x in scatters), operands))
    # The first load of some records brings all their fields.
    siblings = [x for load in early & found.keys() for x in found[load][0].accesses.values()]
    return early.union(reachable(siblings, operands)), scatters
