"""Finds the place behind a name, and makes and fills the places of new variables."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

from gradsmith._compiler.frontends.cuda import c_types, libclang
from gradsmith._compiler.frontends.cuda.builder import Builder
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, kind
from gradsmith._compiler.frontends.cuda.places import (
    NULL,
    Address,
    Fields,
    Memory,
    Place,
    Places,
    Register,
    Value,
    as_address,
)
from gradsmith._compiler.frontends.cuda.source import Source, Unsupported, is_users
from gradsmith._compiler.loops.expressions import (
    BUILT_IN,
    Constant,
    Variable,
    apply,
    as_single,
    constant,
)
from gradsmith._compiler.loops.operators import FLOAT, INT
from gradsmith._compiler.loops.statements import Assign, Loop, Store

# Longer arrays are cleared by a loop.
_MAX_UNROLLED = 16
# With room for the statements around an expression, and the conversions inside it.
_MAX_DEPTH = 1050


def name_of(cursor: Cursor) -> str:
    name = re.sub(r"\W", "_", cursor.spelling)[:60]
    return name if name.isidentifier() else "unnamed"


@dataclasses.dataclass
class Frame:
    """One call of a function."""

    function: Cursor
    this: Place | None = None
    # If the function returns a reference, this holds its position in `returned`.
    result: Place | None = None
    returned: list[Place] = dataclasses.field(default_factory=list)
    places: dict[tuple[int, int], Place] = dataclasses.field(default_factory=dict)


class Declarations:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.builder = Builder()
        self.places = Places(self.builder)
        self.frames: list[Frame] = []
        # An exception leaves this as it was, and so the place to blame on top.
        self._cursors: list[Cursor] = []
        self._statics: dict[tuple[int, int], Place] = {}

    def evaluate(self, cursor: Cursor) -> Value | Place:
        raise NotImplementedError

    @contextlib.contextmanager
    def at(self, cursor: Cursor) -> Iterator[None]:
        self._cursors.append(cursor)
        if len(self._cursors) > _MAX_DEPTH:
            raise Unsupported(
                "this is nested too deeply. Operators, brackets and calls may be about 1,000 deep; "
                "write several statements"
            )
        yield
        self._cursors.pop()

    @property
    def location(self) -> Any:
        """The innermost one in the user's own source."""
        return next(filter(is_users, reversed(self._cursors))).location

    @property
    def site(self) -> str:
        return self.source.site(self.location)

    def value(self, cursor: Cursor) -> Any:
        with self.at(cursor):
            found = self.evaluate(cursor)
            if isinstance(found, Place):
                return self.places.read(found, type_of(cursor))
            return self.bounded(found)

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

    def holding(self, name: str, type: CType, value: Value) -> Place:
        place = self.places.new(name, type, self.site)
        self.places.write(place, type, value)
        return place

    def bound(self, type: CType, cursor: Cursor) -> Place:
        """What a reference of this type stands for from now on."""
        may_copy = kind(type) == "RVALUEREFERENCE" or type.get_pointee().is_const_qualified()
        return self.pinned(cursor, may_copy)

    def pinned(self, cursor: Cursor, may_copy: bool) -> Place:
        """A place that stays the same when its index or pointer changes."""
        place = self.place(cursor, may_copy)
        if not isinstance(place, Memory):
            return place
        return Memory(as_address(self.places.held(place.address)), place.site)

    def constant(self, cursor: Cursor, type: CType | None = None) -> Constant:
        scalar, value = c_types.scalar(type or type_of(cursor)), libclang.evaluated(cursor)
        if value is None:
            raise Unsupported("this is no constant that can be worked out")
        # The shortest digits that give this float are what was written, and what a double takes.
        return constant(float(str(as_single(value))) if scalar == FLOAT else value, scalar)

    def declare(self, variable: Cursor) -> None:
        if libclang.is_static(variable) or libclang.has_attribute(variable, "shared"):
            return  # It is made when it is first used.
        type, given = type_of(variable), libclang.initializer(variable)
        if c_types.is_reference(type):
            place = self.bound(type, given)
        else:
            place = self.places.new(name_of(variable), type, self.site)
        self.frames[-1].places[libclang.identity(variable)] = place
        # An array of structs has a call of their constructor, which does nothing.
        is_idle = given is None or (c_types.is_array(type) and kind(given) == "CALL_EXPR")
        if not is_idle and not c_types.is_reference(type):
            self.initialize(place, type, given)

    def initialize(self, place: Place, type: CType, given: Cursor) -> None:
        is_long = c_types.is_array(type) and c_types.length(type) > _MAX_UNROLLED
        if is_long:
            self._clear(place, type)
        self._fill(place, type, collections.deque([given]), self.value, clears=not is_long)

    def _clear(self, place: Any, type: CType) -> None:
        i, zero = Variable("i", INT), constant(0, c_types.element(type))
        (array,) = place.address.targets.known()
        iteration = [
            Store(array, i, zero, place.site),
            Assign(i, apply("add", i, constant(1, INT))),
        ]
        self.builder.assign(i, constant(0, INT))
        self.builder.emit(Loop(apply("less", i, constant(array.length, INT)), iteration))

    def _fill(
        self,
        place: Place,
        type: CType,
        items: collections.deque[Cursor],
        value: Callable[[Cursor], Any],
        clears: bool,
    ) -> None:
        """Takes as many items as the place needs. Inner braces may be left out."""
        is_list = bool(items) and kind(items[0]) == "INIT_LIST_EXPR"
        if is_list:
            items = collections.deque(libclang.children(items.popleft()))
        is_whole = bool(items) and type_of(items[0]).get_declaration() == type.get_declaration()
        if c_types.is_array(type) or (c_types.is_struct(type) and not is_whole):
            for member in self.places.members(place, type):
                if items or clears:
                    self._fill(*member, items, value, clears)
        elif items and kind(items[0]) == "INIT_LIST_EXPR":
            self._fill(place, type, items, value, clears)
        elif items:
            self.places.write(place, type, self.converted(value(items.popleft()), type))
        elif clears:
            self.places.write(place, type, self.zero(type))

    def converted(self, value: Any, type: CType) -> Any:
        raise NotImplementedError

    def zero(self, type: CType) -> Value:
        if c_types.is_struct(type):
            blank = self.places.new("value", type, self.site)
            return [self.zero(leaf) for _, leaf in self.places.leaves(blank, type)]
        return NULL if c_types.is_pointer(type) else constant(0, c_types.scalar(type))

    def named(self, cursor: Cursor) -> Value | Place:
        """What an expression that names a variable or a constant stands for."""
        variable = cursor.referenced
        if variable is None or kind(variable) not in ("VAR_DECL", "PARM_DECL"):
            if not c_types.is_scalar(type_of(cursor)):
                raise Unsupported("a function can only be called")
            return self.constant(cursor)
        key = libclang.identity(variable)
        place = self.frames[-1].places.get(key) or self._statics.get(key)
        if place is None:
            found = self._static(variable, cursor)
            if isinstance(found, Constant):
                return found
            place = self._statics[key] = found
        return Memory(place.address, self.site) if isinstance(place, Memory) else place

    def _static(self, variable: Cursor, use: Cursor) -> Constant | Place:
        name, type = name_of(variable), type_of(variable)
        if name in BUILT_IN and not is_users(variable):
            return Fields(dict(zip("xyz", map(Register, BUILT_IN[name]), strict=True)))
        if libclang.has_attribute(variable, "shared"):
            if kind(type) == "INCOMPLETEARRAY":
                return Memory(self.places.dynamic_shared(name, c_types.element(type)), self.site)
            return Memory(
                self.places.start_of(self.places.new_array(name, type, "shared")), self.site
            )
        if c_types.is_scalar(type) and libclang.evaluated(use) is not None:
            return self.constant(use)
        given = libclang.initializer(variable.get_definition() or variable)
        is_fixed = type.is_const_qualified() or libclang.has_attribute(variable, "constant")
        if (
            given is None
            or not is_fixed
            or (kind(given) == "CALL_EXPR" and not libclang.children(given))
        ):
            raise Unsupported(
                f"{name} is a global variable with no fixed value; make it a parameter"
            )
        if c_types.is_scalar(type):
            return self.constant(given, type)
        return self._table(name, type, given)

    def _table(self, name: str, type: CType, given: Cursor) -> Memory:
        array = self.places.new_array(name, type, "constant")
        place = Memory(self.places.start_of(array), self.site)
        items = collections.deque([given])
        stores, _ = self.builder.apart(lambda: self._fill(place, type, items, self.constant, False))
        values = [constant(0, array.type).value] * c_types.length(type)
        for store in self.builder.finished(stores.body):
            values[store.index.value] = store.value.value  # type: ignore[attr-defined]
        array.values = tuple(values)
        return place
