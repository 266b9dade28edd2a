"""Finds the accesses that take whole records, such as points, along the lanes.

    v0 = in0[i0 * 3]                      Real v0_all[3];
    v1 = in0[i0 * 3 + 1]          ->      load_records(in0, Run<T>{i0 * 3, 3, count}, v0_all);
    v2 = in0[i0 * 3 + 2]

Each alone would go lane by lane. Together they are three whole vectors, and a few shuffles.
"""

import collections
from typing import Any, NamedTuple

from gradsmith._compiler.graph.scalars import Builder, Expr
from gradsmith._compiler.schedule.blocks import Block, Loop
from gradsmith._compiler.schedule.strides import Stride, is_record_stride, stride_of


class Records(NamedTuple):
    width: int
    # By their fields, in the order of the block. With the first and the last they span the records.
    accesses: dict[int, Expr]


def find(block: Block, strides: dict[Expr, Stride], dtype: str) -> dict[Expr, tuple[Records, int]]:
    """For each access that is part of some, those and its field. Stores must fill all fields."""
    alike: dict[tuple[Any, ...], dict[int, Expr]] = collections.defaultdict(dict)
    for item in block:
        if isinstance(item, Loop):
            strides.update(dict.fromkeys(item.members))
            continue
        strides[item] = stride_of(item, strides)
        if item.op in ("load", "store") and item.data.dtype == dtype:
            rest, shift = Builder.split_constant(item.args[0])
            if (stride := strides.get(rest)) and is_record_stride(stride):
                alike[stride[0], item.op, item.data, rest][shift] = item

    found: dict[Expr, tuple[Records, int]] = {}
    for (width, op, *_), by_shift in alike.items():
        for first in sorted(by_shift):
            fields = {at - first: x for at, x in by_shift.items() if 0 <= at - first < width}
            is_whole = len(fields) == width or (op == "load" and width - 1 in fields)
            if is_whole and not any(access in found for access in fields.values()):
                found.update((x, (Records(width, fields), field)) for field, x in fields.items())
    return found
