"""Keeps track of where in the source the lowering is, and of what it has refused."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Set
from typing import Any

from gradsmith._compiler.frontends.cuda import c_types, libclang
from gradsmith._compiler.frontends.cuda.builder import Builder
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor
from gradsmith._compiler.frontends.cuda.places import (
    Memory,
    NeedsMemory,
    Place,
    Places,
    Reference,
    Value,
    as_address,
)
from gradsmith._compiler.frontends.cuda.pointers import Address
from gradsmith._compiler.frontends.cuda.refusals import (
    Consequence,
    OverLimit,
    Refusals,
    Unsupported,
)
from gradsmith._compiler.frontends.cuda.source import Source, is_users
from gradsmith._compiler.loops.expressions import Variable

# With room for the statements around an expression, and the conversions inside it.
_MAX_DEPTH = 1050


@dataclasses.dataclass
class Frame:
    """One call of a function."""

    function: Cursor
    this: Place | None = None
    # If the function returns a reference, this holds its position in `returned`.
    result: Place | None = None
    returned: list[Place] = dataclasses.field(default_factory=list)
    places: dict[tuple[int, int], Place] = dataclasses.field(default_factory=dict)


class Reader:
    """One reading of a kernel. `in_memory` has what earlier readings found to need memory."""

    def __init__(self, source: Source, in_memory: Set[Hashable]) -> None:
        self.source = source
        self.refusals = Refusals()
        self.builder = Builder(lambda: self.location, self.refusals)
        self.places = Places(self.builder, in_memory, lambda: libclang.identity(self._cursors[-1]))
        self.storage = self.places.storage
        self.frames: list[Frame] = []
        self.needing_memory: set[Hashable] = set()
        self._in_memory = in_memory
        # An exception leaves this as it was, and so the place to blame on top.
        self._cursors: list[Cursor] = []

    def evaluate(self, cursor: Cursor) -> Value | Place:
        raise NotImplementedError

    @contextlib.contextmanager
    def at(self, cursor: Cursor) -> Iterator[None]:
        self._cursors.append(cursor)
        if len(self._cursors) > _MAX_DEPTH:
            raise OverLimit(
                "this is nested too deeply. Operators, brackets and calls may be about 1,000 deep; "
                "write several statements"
            )
        yield
        self._cursors.pop()

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        """Notes what stops the lowering of its part, and lets the rest go on."""
        depth, calls, state = len(self._cursors), len(self.frames), self.builder.state
        try:
            return (yield)
        except OverLimit:
            raise
        except Unsupported as reason:
            self.refusals.add(self.location, reason)
        except NeedsMemory as need:
            if fresh := need.origins - self._in_memory - {None}:
                self.needing_memory |= fresh
            else:
                self.refusals.add(self.location, "this takes an address that cannot be kept")
        except Exception as error:
            # Mostly an earlier refusal has left a hole. If not, the place is still worth telling.
            self.refusals.add(self.location, Consequence(f"this cannot be read ({error!r:.100})"))
        del self._cursors[depth:], self.frames[calls:]
        self.builder.state = state

    @property
    def location(self) -> Any:
        """The innermost one in the user's own source."""
        return next(filter(is_users, reversed(self._cursors))).location

    @property
    def site(self) -> str:
        return self.source.site(self.location)

    def value(self, cursor: Cursor) -> Any:
        type = type_of(cursor)
        is_number = c_types.is_scalar(type)
        with self.going_on() if is_number else contextlib.nullcontext(), self.at(cursor):
            found = self.evaluate(cursor)
            return (
                self.places.read(found, type) if isinstance(found, Place) else self.bounded(found)
            )
        return Variable("refused", c_types.scalar(type))

    def bounded(self, value: Any) -> Any:
        """With a large expression in it put into a variable."""
        if isinstance(value, Address):
            return dataclasses.replace(value, offset=self.builder.bounded(value.offset))
        return self.builder.bounded(value)

    def place(self, cursor: Cursor, may_copy: bool = False) -> Place:
        with self.at(cursor):
            found = self.evaluate(cursor)
            if isinstance(found, Place):
                return found
            if not may_copy:
                raise Unsupported("only a variable, a member or an element can be changed")
            return self.holding("value", type_of(cursor), found)

    def target_of(self, pointer: Any) -> Place:
        return pointer.place if isinstance(pointer, Reference) else Memory(pointer, self.site)

    def holding(self, name: str, type: CType, value: Value) -> Place:
        place = self.places.new(name, type, self.site)
        self.places.write(place, type, value)
        return place

    def pinned(self, cursor: Cursor, may_copy: bool = True) -> Place:
        """What a reference stands for: a place that stays when its index or pointer changes."""
        place = self.place(cursor, may_copy)
        if not isinstance(place, Memory):
            return place
        return Memory(as_address(self.places.held(place.address)), place.site)
