"""Has a stage of strips compute a value again, where that is faster than keeping it in memory.

    for rows: tmp1 = Tanh(tmp0); ...            for rows: tmp1 = Tanh(tmp0); ...
    ...                                  ->     ...
    for rows: ... = tmp1 * tmp2                 for rows: tmp3 = Tanh(tmp0); ... = tmp3 * tmp2

Each copy then belongs to one strip, and stays in cache. That is how attention stores no scores, and
a layer of images only what goes into its activation.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import LOOPS
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.statements import Buffer, Lowered, Repeat, Statement, flattened

Writers = dict[Buffer, Statement]


def _size(buffer: Buffer) -> int:
    return costs.guessed_size(buffer.extents)


def _steps(items: Iterable[Any]) -> list[Any]:
    return [x for x in flattened(items) if not isinstance(x, Repeat)]


def worth_recomputing(
    lowered: Lowered, stages: Sequence[Sequence[Any]], in_strips: Set[Any], around: Repeat | None
) -> Writers:
    """Those of the statements `in_strips`, by their buffers."""

    def is_final(x: Buffer) -> bool:
        takes_turns = around and x.takes_turns == around.counter
        return bool(takes_turns) or done.issuperset(writes[x.actual])

    homes: dict[Buffer, set[int]] = collections.defaultdict(set)
    writes: dict[Buffer, list[Any]] = collections.defaultdict(list)
    steps = [(number, step) for number, items in enumerate(stages) for step in _steps(items)]
    for number, step in steps:
        for buffer in filter(None, (step.buffer, *step.reads())):
            homes[buffer.actual].add(number)
        if step.buffer:
            writes[step.buffer.actual].append(step)
    given = {*lowered.inputs, *lowered.outputs}
    found: Writers = {}
    # For each of those: the stored buffers that it comes from, and the work from there.
    origins: dict[Buffer, tuple[set[Buffer], int]] = {}
    done: set[Any] = set()
    for step in (x for items in stages for x in items):
        done.update(_steps([step]))
        if not isinstance(step, Statement) or step not in in_strips or not (buffer := step.buffer):
            continue
        if buffer.is_state or buffer.alias or buffer in given or len(writes[buffer]) > 1:
            continue
        if not all(map(is_final, step.reads())):
            continue
        if buffer.extents in lowered.pairs:
            found[buffer] = step
        elif step.action == "store" and not any(x.op in LOOPS for x in step.expressions()):
            parts = [origins.get(x, ({x}, 0)) for x in set(step.reads())]
            sources = {x for stored, _ in parts for x in stored if 16 * _size(x) > _size(buffer)}
            work = costs.work_of(step.expressions())
            work = work // max(len(step.entries), 1) + sum(cost for _, cost in parts)
            are_stored = all(x in given or x.is_state or len(homes[x.actual]) > 1 for x in sources)
            are_fewer = 0 < sum(map(_size, sources)) <= _size(buffer)
            if are_stored and are_fewer and work <= costs.RECOMPUTED:
                found[buffer], origins[buffer] = step, (sources, work)
    return found


def with_own_copies(
    b: Builder, items: list[Any], writers: Writers, roles: Callable[[Statement], dict[Buffer, Any]]
) -> list[Any]:
    """The same after copies of the writers that they read, where both go by the same rows."""
    result: list[Any] = []
    copies: dict[Buffer, Buffer] = {}

    def reading_copies(statement: Statement) -> Statement:
        loads = [x for x in statement.expressions() if x.op == "load" and x.data in writers]
        foreign = {x.data for x in loads if writers[x.data] not in items}
        alike = {x for x in foreign if roles(statement).get(x) == roles(writers[x]).get(x, "none")}
        loads = [x for x in loads if x.data in alike]
        for buffer in (x.data for x in loads if x.data not in copies):
            writer = reading_copies(writers[buffer])
            writer.buffer = copies[buffer] = dataclasses.replace(buffer)
            result.append(writer)
        changes = {x: b.make("load", x.kind, *x.args, data=copies[x.data]) for x in loads}
        return statement.rewritten(lambda roots: b.replace(roots, changes))

    for item in items:
        result.append(reading_copies(item) if isinstance(item, Statement) else item)
    return result
