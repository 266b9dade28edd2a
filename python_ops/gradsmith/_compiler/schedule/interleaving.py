"""Groups the accesses that take whole records, such as points, along the lanes.

    v0 = in0[i0 * 3]
    v1 = in0[i0 * 3 + 1]          ->      v0, v1, v2 = 3 fields at in0[i0 * 3]
    v2 = in0[i0 * 3 + 2]

Each alone would go lane by lane. Together they are three whole vectors, and a few shuffles. A
scatter to the fields of records that lie anywhere goes through the lanes once for them all.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from gradsmith._compiler.graph.scalars import ACCESSES, Expr, operands, reachable, split_constant
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import Block, Interleaved, Loop, Prefetch
from gradsmith._compiler.schedule.program import Nest, Strides
from gradsmith._compiler.schedule.statements import Lowered
from gradsmith._compiler.schedule.strides import NEXT, SAME, is_record_stride


def _groups(block: Block, strides: Strides, dtype: str) -> Iterator[Interleaved]:
    """A group spans its records from the first field to the last. Stores must fill all fields."""
    alike: dict[tuple[Any, ...], dict[int, Expr]] = collections.defaultdict(dict)
    scatters: dict[tuple[Any, ...], dict[int, Expr]] = collections.defaultdict(dict)
    for x in block:
        if isinstance(x, Expr) and x.op in ACCESSES and x.data.dtype == dtype:
            rest, shift = split_constant(x.args[0])
            stride = strides.get(rest, SAME)
            if x.op == "accumulate" and stride not in (SAME, NEXT):
                scatters[x.data, rest].setdefault(shift, x)
            elif x.op in ("load", "store") and stride and is_record_stride(stride):
                alike[stride[0], x.op, x.data, rest][shift] = x

    def group(by_shift: dict[int, Expr], first: int, width: int) -> Interleaved:
        fields = {at - first: x for at, x in by_shift.items() if 0 <= at - first < width}
        return Interleaved(width, fields)

    for by_shift in scatters.values():
        for first in (at for at in by_shift if at - 1 not in by_shift):
            width = next(n for n in itertools.count() if first + n not in by_shift)
            yield group(by_shift, first, width)
    for (width, op, *_), by_shift in alike.items():
        free = min(by_shift)
        for first in sorted(by_shift):
            fields = (found := group(by_shift, first, width)).fields
            if first >= free and (len(fields) == width or (op == "load" and width - 1 in fields)):
                free = first + width
                yield found


def _with_prefetches(block: Block, groups: list[Interleaved], strides: Strides) -> Block:
    """The places of scatters are computed first, so that they can be fetched meanwhile."""
    if len(block) < costs.CACHE_MISS or any(isinstance(item, Loop) for item in block):
        return block
    scatters = [x.fields[0] for x in groups if x.fields[0].op == "accumulate"]
    early = set(reachable((operands(x)[0] for x in scatters), operands))
    fetched = [Prefetch(x) for x in scatters if strides.get(operands(x)[0], SAME) is None]
    return [*(x for x in block if x in early), *fetched, *(x for x in block if x not in early)]


def interleave_block(block: Block, strides: Strides, dtype: str) -> None:
    """A group of loads takes the place of its first, and any other group that of its last."""
    groups = list(_groups(block, strides, dtype))
    ordered = _with_prefetches(block, groups, strides)
    places = {item: place for place, item in enumerate(ordered)}
    new: dict[object, Interleaved | None] = {x: None for one in groups for x in one.members}
    for one in groups:
        end = min if one.fields[0].op == "load" else max
        new[end(one.members, key=places.__getitem__)] = one
    block[:] = filter(None, (new.get(item, item) for item in ordered))


def interleave(lowered: Lowered, nest: Nest) -> None:
    for block, strides, _ in () if nest.tile_rows else nest.lanes.blocks():
        interleave_block(block, strides, lowered.compute_type)
