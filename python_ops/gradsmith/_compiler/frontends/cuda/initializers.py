"""Fills new places: from a value, from braces, by a constructor, or by default."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from gradsmith._compiler.frontends.cuda import c_types, libclang
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, children, kind
from gradsmith._compiler.frontends.cuda.places import Place, address_of
from gradsmith._compiler.frontends.cuda.pointers import NULL
from gradsmith._compiler.frontends.cuda.reader import Frame, Reader
from gradsmith._compiler.frontends.cuda.refusals import Unsupported
from gradsmith._compiler.loops.expressions import Constant, Expression, as_single, constant
from gradsmith._compiler.loops.operators import FLOAT, INT

# Longer arrays are filled by a loop.
_MAX_UNROLLED = 16

_Items: TypeAlias = collections.deque[Cursor]
# A field, with the struct that it is of.
_Member: TypeAlias = tuple[Place, Cursor]
# A place, its type, what it is made from if anything is, and what it is a member of.
_Part: TypeAlias = tuple[Any, CType, Cursor | None, _Member | None]
_NAMES_A_PLACE = ("DECL_REF_EXPR", "MEMBER_REF_EXPR", "ARRAY_SUBSCRIPT_EXPR")


def _designated(item: Cursor) -> Cursor | None:
    """The field of `.x = 1`."""
    first = next(item.get_children(), None) if kind(item) == "UNEXPOSED_EXPR" else None
    return first.referenced if first is not None and kind(first) == "MEMBER_REF" else None


def _clears(call: Cursor) -> bool:
    """Whether it is written as `Pair()`, and so gives zeros where a bare declaration gives none."""
    names_type = any(kind(x).endswith("_REF") for x in call.get_children())
    return names_type and call.referenced.is_default_method() and not children(call)


def written_initializers(constructor: Cursor) -> dict[str | None, Cursor]:
    """What stands after its colon, by field. None is for a call of another constructor."""
    pairs = itertools.pairwise([constructor, *constructor.get_children()])
    return {
        before.spelling if kind(before) == "MEMBER_REF" else None: part
        for before, part in pairs
        if libclang.is_expression(part)
    }


class Initializers(Reader):
    def converted(self, value: Any, old: CType, type: CType) -> Any:
        raise NotImplementedError

    def construct(
        self, place: Place, type: CType, constructor: Cursor, arguments: Sequence[Cursor]
    ) -> None:
        raise NotImplementedError

    def constant(self, cursor: Cursor, type: CType | None = None) -> Constant:
        scalar, value = c_types.scalar(type or type_of(cursor)), libclang.evaluated(cursor)
        if value is None:
            raise Unsupported("this is no constant that can be worked out")
        # The shortest digits that give this float are what was written, and what a double takes.
        return constant(float(str(as_single(value))) if scalar == FLOAT else value, scalar)

    def initialize(self, place: Place, type: CType, given: Cursor) -> None:
        for part, part_type, item, field in self._parts(place, type, collections.deque([given])):
            if item is None:
                self.by_default(part, part_type, field, clears=True)
            else:
                self._make(part, part_type, item)

    def constants_in(
        self, place: Place, type: CType, given: Cursor
    ) -> Iterator[tuple[Any, Constant]]:
        """The numbers in a table that are given, each with its place."""
        for part, part_type, item, _ in self._parts(place, type, collections.deque([given])):
            if not (c_types.is_scalar(part_type) if item else c_types.starts_blank(part_type)):
                raise Unsupported("a table of constants must be given as numbers in braces")
            if item is not None:
                yield part, self.constant(item, part_type)

    def _parts(
        self, place: Place, type: CType, items: _Items, field: _Member | None = None
    ) -> Iterator[_Part]:
        """Takes as many items as the place needs. Inner braces may be left out."""
        if items and kind(items[0]) == "INIT_LIST_EXPR" and not c_types.constructors(type):
            items = collections.deque(children(items.popleft()))
            field = None
        if not items:
            yield place, type, None, field
            return
        given = type_of(items[0])
        is_whole = given.get_declaration() == type.get_declaration() or c_types.constructors(type)
        if c_types.is_array(type) and not (
            c_types.is_array(given)
            and kind(items[0]) != "DECL_REF_EXPR"
            and given.get_size() == type.get_size()
        ):
            yield from self._elements(place, type, items)
        elif c_types.is_struct(type) and not is_whole:
            yield from self._fields(place, type, items)
        elif kind(items[0]) == "INIT_LIST_EXPR" and not c_types.constructors(type):
            yield from self._parts(place, type, items)
        else:
            yield place, type, items.popleft(), field

    def _elements(self, place: Place, type: CType, items: _Items) -> Iterator[_Part]:
        is_cleared = type.element_count > _MAX_UNROLLED and len(items) < type.element_count
        if is_cleared:
            yield place, type, None, None
        for member in self.places.members(place, type):
            if is_cleared and not items:
                return
            yield from self._parts(*member, items)

    def _fields(self, place: Place, type: CType, items: _Items) -> Iterator[_Part]:
        fields = c_types.fields(type)
        if c_types.is_union(type):
            yield place, type, None, None
            fields = [_designated(items[0]) or fields[0]]
        for field in fields:
            own = items
            if items and (named := _designated(items[0])):
                is_this = named.spelling == field.spelling
                own = collections.deque(children(items.popleft()) if is_this else [])
            yield from self._parts(
                self.places.member(place, field), type_of(field), own, (place, field)
            )
        if items and _designated(items[0]):
            raise Unsupported("designators must name the fields in their order")

    def _make(self, place: Place, type: CType, item: Cursor) -> None:
        is_call = kind(item) == "CALL_EXPR" and kind(item.referenced or item) == "CONSTRUCTOR"
        is_own_type = type_of(item).get_declaration() == type.get_declaration()
        if c_types.is_reference(type):
            self.places.write(place, type, address_of(self.pinned(item)))
        elif is_call and (is_own_type or c_types.is_array(type)) and not _clears(item):
            with self.at(item):
                self.construct(place, type, item.referenced, list(item.get_arguments()))
        elif (
            c_types.is_array(type) and not is_call and children(item)
        ):  # A structured binding copies it.
            source = self.place(children(item)[0])
            self.places.assign(place, source, type)
        elif c_types.is_array(type):  # As in `values()`.
            self.by_default(place, type, clears=True)
        elif c_types.is_struct(type) and not is_own_type:
            self._construct_unseen(
                place, type, children(item) if kind(item) == "INIT_LIST_EXPR" else [item]
            )
        elif c_types.is_struct(type_of(item)) and not is_own_type:
            raise Unsupported(
                f"inside braces, {type_of(item).spelling} must be cast to {type.spelling}"
            )
        else:
            if kind(item) in _NAMES_A_PLACE:
                c_types.check_plain_copy(type)
            self.places.write(place, type, self.converted(self.value(item), type_of(item), type))

    def each_element(self, place: Place, type: CType, fill: Callable[[Place, CType], None]) -> None:
        def fill_one(index: Expression) -> None:
            fill(self.places.element(place, type, index), type.element_type)

        if type.element_count > _MAX_UNROLLED:
            return self.builder.count(constant(type.element_count, INT), fill_one)
        for i in range(type.element_count):
            fill_one(constant(i, INT))

    def by_default(
        self, place: Place, type: CType, field: _Member | None = None, clears: bool = False
    ) -> None:
        """What is given no value. If it `clears`, numbers become 0 and pointers null."""
        if field and (given := c_types.default_of(field[1])):
            # It may name the fields before it.
            self.frames.append(Frame(self.frames[-1].function, this=field[0]))
            self.initialize(place, type, given)
            self.frames.pop()
            return
        if not clears and c_types.starts_blank(type):
            return
        if c_types.is_array(type):
            self.each_element(place, type, functools.partial(self.by_default, clears=clears))
        elif _fitting(type, 0):
            self._construct_unseen(place, type, [])
        elif c_types.is_union(type):
            for member in self.places.members(place, type):
                self.by_default(*member, clears=clears)
        elif c_types.is_struct(type):
            self.fill_fields(place, type, {}, clears)
        else:
            zero = NULL if c_types.is_held_as_pointer(type) else constant(0, c_types.scalar(type))
            self.places.write(place, type, zero)

    def fill_fields(
        self, place: Place, type: CType, given: dict[str | None, Cursor], clears: bool
    ) -> None:
        for field in c_types.fields(type):
            self._fill_field(place, field, given, clears)

    def _fill_field(
        self, owner: Place, field: Cursor, given: dict[str | None, Cursor], clears: bool
    ) -> None:
        place, type = self.places.member(owner, field), type_of(field)
        if field.spelling in given:
            self.initialize(place, type, given[field.spelling])
        elif c_types.is_struct(type) and libclang.is_nameless_record(type.get_declaration()):
            self.by_default(place, type, clears=True)
            for inner in c_types.fields(type):
                if (
                    inner.spelling in given
                    or not c_types.is_union(type)
                    or libclang.is_nameless_record(type_of(inner).get_declaration())
                ):
                    self._fill_field(place, inner, given, clears=False)
        else:
            self.by_default(place, type, (owner, field), clears)

    def _construct_unseen(self, place: Place, type: CType, arguments: Sequence[Cursor]) -> None:
        """Where libclang does not show which constructor is meant, it goes by their count."""
        fitting = _fitting(type, len(arguments))
        if not fitting and not arguments:
            return self.fill_fields(place, type, {}, clears=True)
        given = None
        if len(fitting) == 1 and kind(constructor := fitting[0]) == "CONSTRUCTOR":
            defaults = map(libclang.initializer, _parameters(constructor)[len(arguments) :])
            arguments = [*arguments, *defaults]
            if constructor.semantic_parent == type.get_declaration():
                return self.construct(place, type, constructor, arguments)
            # A template's constructor cannot be lowered, but mostly hands its arguments on.
            given = _handed_on(constructor, arguments)
        if given is None:
            raise Unsupported(f"here the constructor of {type.spelling} must be called by its name")
        for field in c_types.fields(type):
            self._fill_field(place, field, given, clears=True)


def _parameters(function: Cursor) -> list[Cursor]:
    return [x for x in function.get_children() if kind(x) == "PARM_DECL"]


def _fitting(type: CType, count: int) -> list[Cursor]:
    """The constructors that take so many arguments, and do not copy."""

    def takes_them(parameters: list[Cursor]) -> bool:
        return len(parameters) >= count and all(map(libclang.initializer, parameters[count:]))

    others = (x for x in c_types.constructors(type) if not c_types.is_copying(x))
    return [x for x in others if takes_them(_parameters(x))]


def _handed_on(constructor: Cursor, arguments: Sequence[Cursor]) -> dict[str | None, Cursor] | None:
    """What each field gets, if that is always an argument or a literal, and there is no more."""
    if not constructor.is_definition() or children(children(constructor)[-1]):
        return None
    by_name = {x.spelling: y for x, y in zip(constructor.get_arguments(), arguments, strict=True)}
    given: dict[str | None, Cursor] = {}
    for field, item in written_initializers(constructor).items():
        while kind(item) in ("UNEXPOSED_EXPR", "INIT_LIST_EXPR") and len(children(item)) == 1:
            (item,) = children(item)
        if kind(item) == "DECL_REF_EXPR" and field and item.spelling in by_name:
            given[field] = by_name[item.spelling]
        elif kind(item).endswith("_LITERAL") and field:
            given[field] = item
        else:
            return None
    return given
