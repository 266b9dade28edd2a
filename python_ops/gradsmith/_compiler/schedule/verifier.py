"""The types of the loop form, and the check that a program keeps to them.

With GRADSMITH_VERIFY set, as it is in the tests, this runs after each pass.
"""

import collections
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gradsmith._compiler.graph.primitives.common import kind_of
from gradsmith._compiler.graph.scalars import (
    ACCESSES,
    Dynamic,
    Expr,
    LoopInfo,
    VariableInfo,
    operands,
    reachable,
)
from gradsmith._compiler.schedule.blocks import Block, Loop, members_of
from gradsmith._compiler.schedule.program import Nest, segment_of
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Lowered,
    Measure,
    Repeat,
    Statement,
    Strips,
)

_LETTERS = {"real": "r", "int": "i", "bool": "b", "index": "x", "other": "o"}
_NONE = type(None)
# For each op, a pattern for the kinds of its arguments and its result, and the type of its data.
# An effect's last arguments are the variables whose loops it must stay inside.
_SIGNATURES: dict[str, tuple[str, Any]] = {
    "constant": (">[rib]", str | int),
    "variable": (">i", VariableInfo),
    "length": (">i", Dynamic),
    **dict.fromkeys(["plus", "times", "quotient", "remainder", "clamp"], ("ii>i", _NONE)),
    "is_index": ("ii>b", _NONE),
    "integer": ("i+>[ib]", str),
    "formula": ("r+>r", str),
    "compare": ("rr>b", str),
    **dict.fromkeys(["and", "or"], ("bb>b", _NONE)),
    "not": ("b>b", _NONE),
    "where": (r"b([ri])\1>\1", _NONE),
    "convert": ("i>r", _NONE),
    "truncate": ("r>i", _NONE),
    "matrix": ("r+>o", tuple),
    "routine": ("o+>o", str),
    "member": ("o>r", str),
    "carry": ("rrri>r", _NONE),
    "for": ("iob>o", LoopInfo),
    "fold": (r"i([ri])bi*>\1", LoopInfo),
    "search": ("ibb>i", LoopInfo),
    "select": ("i[ri]b(oi)?>o", LoopInfo),
    "place": ("o>i", int),
    "index": ("i*>x", _NONE),
    "address": ("i>o", Buffer),
    "load": ("(x|ii?)>[rib]", Buffer),
    "store": ("i[rib]i*>o", Buffer),
    **dict.fromkeys(["accumulate", "update"], ("iri*>o", Buffer)),
    "check": ("iii*>o", _NONE),
    "signal": ("ibi*>o", _NONE),
    # In a tile.
    "pack": ("i[rib]>o", _NONE),
    "packed": ("ii>[rib]", _NONE),
    **dict.fromkeys(["live", "watched"], ("rii>r", _NONE)),
    "add_to": ("iiirr?>o", tuple),
    "accumulator": ("ii>[ro]", _NONE),
    "offer": ("[ri]ii>o", _NONE),
    "keep": ("r>o", int),
    "give": ("ri>o", int),
    "given": ("ii>r", str),
    "add_into": ("ir>o", Buffer),
}


class Malformed(Exception):
    """A pass has broken the program."""


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise Malformed(fault)


@functools.lru_cache(maxsize=1 << 16)
def _check_types(x: Expr) -> None:
    pattern, data = _SIGNATURES.get(x.op, ("", _NONE))
    kinds = "".join(_LETTERS[arg.kind] for arg in x.args) + ">" + _LETTERS[x.kind]
    _require(re.fullmatch(pattern, kinds), f"{x.op} has the kinds {kinds}, and not {pattern}")
    _require(isinstance(x.data, data), f"{x.op} has a {type(x.data).__name__} as its data")
    if x.op in ACCESSES:
        _check_access(x.data, x.args[0], x if x.op == "load" else x.args[1])


def _check_access(buffer: Buffer, index: Expr, value: Expr) -> None:
    # An int64 buffer holds booleans too.
    kinds = (kind_of(buffer.dtype), "bool" if buffer.dtype == "int64" else None)
    _require(value.kind in kinds, f"a {buffer.dtype} buffer holds a value of the kind {value.kind}")
    fits = index.kind == "int" or len(index.args) == len(buffer.extents)
    _require(fits, f"a buffer of rank {len(buffer.extents)} has {len(index.args)} indices")


def _check_scopes(block: Block, variables: set[Expr], known: set[Expr]) -> None:
    for item in block:
        if isinstance(item, Loop):
            _require(item.guard in known, "a loop comes before its guard")
            _check_scopes(item.body, variables | {item.variable}, inside := set(known))
            _require(all(x.args[1] in inside for x in item.members), "a loop lacks its own body")
        for x in members_of(item):
            _check_types(x)
            _require(x.free <= variables, f"{x.op} stands outside the loop of a variable")
            needs = (y for y in operands(x) if y.args and not isinstance(item, Loop))
            _require(known.issuperset(needs), f"{x.op} comes before an operand")
        known.update(members_of(item))


class _Verifier:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        # By a slot of the arena, or else by a buffer, what was last written there.
        self._holders: dict[object, Buffer] = {x: x for x in lowered.inputs}
        self._written: list[Buffer] = []

    def visit(self, body: Sequence[Any]) -> None:
        for item in body:
            if isinstance(item, Repeat | Strips):
                self._rounds(item.body)
            elif isinstance(item, Nest):
                self._nest(item)
            elif isinstance(item, Measure):
                self._move([item.buffer], [])
            else:
                self._steps([item])

    def _rounds(self, body: Sequence[Any]) -> None:
        first = len(self._written)
        self.visit([*body, *body])  # A round must leave the next what it reads.
        # A round may write just its own part of a buffer, and so restores none of the others.
        slots = collections.Counter(x.slot for x in set(self._written[first:]))
        for slot in (slot for slot, count in slots.items() if count > 1):
            self._holders.pop(slot, None)

    def _move(self, reads: Iterable[Buffer], writes: Sequence[Buffer]) -> None:
        def place(buffer: Buffer) -> object:
            return buffer if buffer.slot is None else buffer.slot

        reads = {x.actual for x in reads}
        for buffer in reads:
            is_there = self._holders.get(place(buffer)) is buffer
            _require(is_there, "a buffer is read that nothing has written, or that is overwritten")
        for buffer in (x.actual for x in writes):
            _require(buffer not in self._lowered.inputs, "an input is written")
            self._holders[place(buffer)] = buffer
            self._written.append(buffer)
        live = reads | {x.actual for x in writes}
        _require(len(set(map(place, live))) == len(live), "two live buffers share a slot")

    def _steps(self, items: Sequence[Any]) -> None:
        """Statements or products that run side by side."""
        for statement in (x for x in items if isinstance(x, Statement)):
            for x in statement.expressions():
                _check_types(x)
            for index, value, condition in statement.entries:
                free = index.free | value.free | condition.free
                _require(free <= set(statement.loops), "a statement lacks the loop of a variable")
                _require(condition.kind == "bool", "a statement's condition is no boolean")
                if statement.buffer:
                    _check_access(statement.buffer, index, value)
        self._move((y for x in items for y in x.reads()), [x.buffer for x in items if x.buffer])

    def _nest(self, nest: Nest) -> None:
        if nest.repeat:
            return self.visit([nest.repeat])
        self._steps(nest.statements)
        for one in filter(None, [nest, nest.quick]):
            _check_scopes(one.prologue, set(), known := set[Expr]())
            _check_scopes(one.body, {*one.grid, segment_of(self._lowered.builder)}, known)
        if tiling := nest.tiling:
            passes = filter(None, [tiling.exact, tiling.quick])
            roots = [x for one in passes for stretch in one.stretches for x in stretch.steps]
            for block in (tiling.pack, *tiling.finish.values()):
                roots += (x for item in block for x in members_of(item))
            for x in reachable(roots):
                _check_types(x)


def verify(lowered: Lowered, program: Sequence[Any], after: str) -> None:
    try:
        _Verifier(lowered).visit(program)
    except Malformed as fault:
        raise Malformed(f"after {after}: {fault}") from None
