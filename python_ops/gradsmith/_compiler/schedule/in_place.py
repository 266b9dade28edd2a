"""Updates a loop's state in place, where each element is dead by the time it is written.

    tmp0[(n2 + 1) % 2, i0] = f(tmp0[n2 % 2, i0])      ->      tmp0[i0] = f(tmp0[i0])

One row takes half the cache of two, and a store to it finds its line there already. The engine can
then read weights where they lie, and needs no copy in each step.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from gradsmith._compiler.graph.scalars import LOOPS
from gradsmith._compiler.schedule.program import Nest, Program, nests_in
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Repeat,
    Statement,
    flattened,
    is_for_engine,
)


def _repeats(body: Sequence[Any]) -> Iterator[Repeat]:
    for item in flattened(body):
        if isinstance(item, Repeat):
            yield item
        elif isinstance(item, Nest) and item.repeat:
            yield from _repeats([item.repeat])


def _reads(item: Any) -> set[Buffer]:
    if isinstance(item, Nest):
        return {x for part in item.parts for one in part.statements for x in one.reads()}
    if hasattr(item, "body"):
        return {x for inner in item.body for x in _reads(inner)}
    return set(item.reads())


def _reads_only_what_it_writes(nest: Nest, store: Statement) -> bool:
    """Then one block holds all accesses to an element, and its loads come before its stores."""
    places = {entry.at.args[1:] for entry in store.entries}
    for statement in (x for x in nest.statements if x is store or store.buffer in x.reads()):
        steps = statement.expressions()
        is_plain = statement.action == "store" and not any(x.op in LOOPS for x in steps)
        is_whole = all(entry.condition.op == "constant" for entry in statement.entries)
        own = (x for x in steps if x.data is store.buffer)
        if not (is_plain and is_whole and statement.loops == store.loops) or any(
            x.op != "load" or x.args[0].args[1:] not in places for x in own
        ):
            return False
    return True


def update_in_place(program: Program) -> None:
    for repeat in list(_repeats(program)):
        read_later: set[Buffer] = set()
        for item in reversed(repeat.body):
            for store in item.statements if isinstance(item, Nest) else ():
                state = store.buffer
                if not (state and state.takes_turns == repeat.counter):
                    continue
                if state not in read_later and _reads_only_what_it_writes(item, store):
                    state.extents = (1, *state.extents[1:])  # Which drops that index.
            read_later |= _reads(item)
        _spare_copies(repeat)


def _copied_state(statement: Statement) -> Buffer | None:
    """The state that it copies whole, if that has one row with the same layout."""
    copy, loads = statement.buffer, [entry.value for entry in statement.entries]
    if not copy or statement.action != "store" or {x.op for x in loads} != {"load"}:
        return None
    state = loads[0].data
    is_alike = (state.dtype, state.extents) == (copy.dtype, (1, *copy.extents))
    is_plain = all(
        value.data is state and value.args[0].args[1:] == at.args and condition.op == "constant"
        for at, value, condition in statement.entries
    )
    return state if is_alike and is_plain and state.takes_turns and not copy.is_state else None


def _spare_copies(repeat: Repeat) -> None:
    """Those that only the engine reads, and all before the step changes their state."""
    in_nests = {x for nest in nests_in(repeat.body) for x in _reads(nest)}
    # For each buffer, the last item of the step in which the engine reads it, or a nest writes it.
    read_at, written_at = dict[Buffer, int](), dict[Buffer | None, int]()
    for i, item in enumerate(repeat.body):
        read_at.update((x, i) for y in filter(is_for_engine, flattened([item])) for x in y.reads())
        written_at.update((x.buffer, i) for x in getattr(item, "statements", ()))
    for nest in [x for x in repeat.body if isinstance(x, Nest) and x.statements]:
        for statement in nest.statements.copy():
            copy, state = statement.buffer, _copied_state(statement)
            is_spare = copy in read_at and copy not in in_nests
            if copy and state and is_spare and read_at[copy] < written_at.get(state, -1):
                copy.alias = state
                nest.statements.remove(statement)
                del nest.buffers[copy]
        if not nest.statements:
            repeat.body.remove(nest)
