"""Updates a loop's state in place, where each element is dead by the time it is written.

    tmp0[(n2 + 1) % 2, i0] = f(tmp0[n2 % 2, i0])      ->      tmp0[i0] = f(tmp0[i0])

One row takes half the cache of two, and a store to it finds its line there already.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from gradsmith._compiler.graph.scalars import LOOPS
from gradsmith._compiler.schedule.program import Nest, Program
from gradsmith._compiler.schedule.statements import Buffer, Repeat, Statement, flattened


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
    for repeat in _repeats(program):
        read_later: set[Buffer] = set()
        for item in reversed(repeat.body):
            for store in item.statements if isinstance(item, Nest) else ():
                state = store.buffer
                if not (state and state.takes_turns == repeat.counter):
                    continue
                if state not in read_later and _reads_only_what_it_writes(item, store):
                    state.extents = (1, *state.extents[1:])  # Which drops that index.
            read_later |= _reads(item)
