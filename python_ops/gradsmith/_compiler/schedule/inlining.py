"""Computes a value where it is read, once its stage of strips turns out to have few readers of it.

    for i0 in n0: tmp0[i0] = Exp(in0[i0])          ->      for i0 in n0:
    for i0 in n0: tmp1[i0] = in0[i0] * tmp0[i0]                tmp1[i0] = in0[i0] * Exp(in0[i0])

Lowering has stored it for the many passes of the whole kernel, which now have copies of their own.
"""

import collections
import math
from typing import Any

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import LOOPS, Expr, reachable
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.statements import Buffer, Repeat, Statement, is_for_engine


def inlined(b: Builder, items: list[Any], uses: collections.Counter[Buffer]) -> list[Any]:
    """`uses` counts the writers and the loads of each buffer in the whole kernel."""
    if any(isinstance(x, Repeat) for x in items):
        return items
    items = list(items)
    for number, writer in enumerate(items):
        if not _is_elementwise(writer):
            continue
        later = dict(enumerate(items[number + 1 :], number + 1))
        readers = {i: x for i, x in later.items() if writer.buffer in x.reads()}
        overwritten = {x.buffer.actual for x in later.values() if x.buffer}
        if (
            uses[writer.buffer.actual] == 1 + len(readers)
            and _is_cheap(writer, repeats=len(readers) - 1)
            and overwritten.isdisjoint(x.actual for x in writer.reads())
            and all(_reads_each_once(x, writer) for x in readers.values())
        ):
            items[number] = None
            for i, reader in readers.items():
                items[i] = _with_value(b, reader, writer)
    return list(filter(None, items))


def _is_elementwise(item: Any) -> bool:
    """Whether it stores a function of the indices, with one entry and no inner loop."""
    if not isinstance(item, Statement) or item.action != "store" or len(item.entries) != 1:
        return False
    (at, value, condition), buffer = item.entries[0], item.buffer
    if (
        condition.op != "constant"
        or not buffer
        or buffer.is_state
        or buffer.alias
        or any(x.is_serial for x in item.loops)
    ):
        return False
    steps = reachable([value], lambda x: () if x in at.args else x.args)
    return not any(
        x.op in LOOPS or (x.op == "variable" and x not in at.args) for x in steps
    ) and all(
        x.op in ("variable", "quotient", "remainder") or n == 1
        for x, n in zip(at.args, buffer.extents, strict=True)
    )


def _is_cheap(writer: Statement, repeats: int) -> bool:
    """A chain of concatenations has no formulas, but its tests would pile up in each reader."""
    steps = writer.expressions()
    has_tests = any(x.op == "is_index" for x in steps)
    return not (repeats and has_tests) and repeats * costs.work_of(steps) <= costs.INLINED


def _load(reader: Statement, writer: Statement) -> Expr:
    return next(x for x in reader.expressions() if x.op == "load" and x.data is writer.buffer)


def _reads_each_once(reader: Any, writer: Statement) -> bool:
    """Or nearly, as a copy with padding does."""
    if is_for_engine(reader) or reader.action not in ("store", "fold"):
        return False
    if any(x.op in (*LOOPS, "address") for x in reader.expressions()):
        return False
    index, own = _load(reader, writer).args[0], writer.entries[0].at
    if not index.free:
        return False
    # A flat loop would have to divide, to find the indices that the value needs.
    if index is not own and any(x.op in ("quotient", "remainder") for x in reachable([index])):
        return False
    steps, elements = (
        math.prod(costs.guessed_size(x.extents) for x in one.loops) for one in (reader, writer)
    )
    return steps <= costs.MOST_PADDED * elements


def _with_value(b: Builder, reader: Statement, writer: Statement) -> Statement:
    load, ((at, value, _),) = _load(reader, writer), writer.entries
    places = {x: y for x, y in zip(at.args, load.args[0].args, strict=True) if x.free}
    (value,) = b.replace([value], places)
    return reader.rewritten(lambda roots: b.replace(roots, {load: value}))
