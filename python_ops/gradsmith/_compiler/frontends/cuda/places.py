"""The places that hold values: variables, structs of them, and memory."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Set
from typing import Any, TypeAlias

from gradsmith._compiler.frontends.cuda import c_types
from gradsmith._compiler.frontends.cuda.builder import Builder
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, kind, name_of
from gradsmith._compiler.frontends.cuda.memory import Storage
from gradsmith._compiler.frontends.cuda.pointers import NOWHERE, NULL, Address, Targets
from gradsmith._compiler.frontends.cuda.refusals import Unsupported
from gradsmith._compiler.loops.expressions import FALSE, Expression, Variable, apply, cast, constant
from gradsmith._compiler.loops.operators import INT, LONG


@dataclasses.dataclass(frozen=True)
class Register:
    variable: Variable
    # Tells the declaration that it is part of, in any reading of the source.
    origin: Hashable = None


@dataclasses.dataclass(eq=False)
class PointerRegister:
    name: str
    unit: int
    origin: Hashable = None
    held: "Pointer | None" = None


@dataclasses.dataclass(frozen=True)
class Fields:
    """A struct that is a variable."""

    members: dict[str, "Place"]
    origin: Hashable = None


@dataclasses.dataclass(frozen=True)
class Memory:
    address: Address
    site: str


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of two places, as `?:` gives, or a function that returns a reference."""

    condition: Expression
    sides: tuple["Place", "Place"]


@dataclasses.dataclass(eq=False)
class Closure:
    """What a lambda has captured. A lambda's value is a Reference to this."""

    this: "Place | None"
    places: dict[tuple[int, int], "Place"]
    # The types of those that are copies, and can change.
    copies: dict[tuple[int, int], CType]


@dataclasses.dataclass(frozen=True)
class Function:
    """A pointer to a function is a Reference to this."""

    declaration: Cursor


Place: TypeAlias = Register | PointerRegister | Fields | Memory | Choice


@dataclasses.dataclass(frozen=True)
class Reference:
    """A pointer to a variable. Which one is settled here, and not at run time."""

    place: Any


Pointer: TypeAlias = Address | Reference
# A struct is the list of its scalars and pointers. None is the value of a void expression.
Value: TypeAlias = Expression | Pointer | list[Any] | None


class NeedsMemory(Exception):
    """Variables with these origins must lie in memory, so the source is to be read again."""

    def __init__(self, *pointers: Pointer | None) -> None:
        places = [pointer.place for pointer in pointers if isinstance(pointer, Reference)]
        self.origins = set()
        while places:
            if isinstance(place := places.pop(), Choice):
                places += place.sides
            elif isinstance(place, Closure | Function):
                raise Unsupported("which function or lambda this is must not depend on the run")
            elif not isinstance(place, Memory):
                self.origins.add(place.origin)


def address_of(place: Place) -> Pointer:
    return place.address if isinstance(place, Memory) else Reference(place)


def as_address(pointer: Any) -> Address:
    if isinstance(pointer, Reference):
        raise NeedsMemory(pointer)
    return pointer


def are_equal(a: Pointer, b: Pointer) -> Expression:
    if NULL in (a, b):
        other = b if a == NULL else a
        return FALSE if isinstance(other, Reference) else apply("equal", other.which, NOWHERE)
    is_same = apply("equal", as_address(a).which, as_address(b).which)
    return apply("and", is_same, apply("equal", *offsets_of(a, b)[1:]))


def offsets_of(a: Pointer, b: Pointer) -> tuple[int, Expression, Expression]:
    """A unit that suits both, and their offsets in that."""
    a, b = as_address(a), as_address(b)
    unit = min(a.unit, b.unit)
    return unit, cast(a.in_units(unit).offset, LONG), cast(b.in_units(unit).offset, LONG)


def one_of(condition: Expression, yes: Place, no: Place) -> Place:
    if not (isinstance(yes, Memory) and isinstance(no, Memory)):
        return Choice(condition, (yes, no))
    a, b = yes.address, no.address
    unit, *offsets = offsets_of(a, b)
    which, offset = apply("where", condition, a.which, b.which), apply("where", condition, *offsets)
    return Memory(Address(Targets([a.targets, b.targets]), which, offset, unit, a.name), yes.site)


def unit_behind(pointer: CType) -> int:
    """What offsets count in a pointer of this type."""
    has_target = kind(pointer) != "NULLPTR" and not c_types.is_callable(pointer)
    return c_types.unit(c_types.pointee(pointer)) if has_target else 1


class Places:
    """Makes places, and reads and writes them.

    Args:
        builder: Takes the statements.
        in_memory: The origins of the variables that must lie in memory.
        where: Gives a key for the construct that is being read.
    """

    def __init__(
        self, builder: Builder, in_memory: Set[Hashable], where: Callable[[], Hashable]
    ) -> None:
        self._builder, self._in_memory, self._where = builder, in_memory, where
        self.storage = Storage(builder)

    def new(self, name: str, type: CType, site: str, is_temporary: bool = False) -> Place:
        if (origin := (self._where(), name)) in self._in_memory:
            return self.in_new_buffer(name, type, "local", site)
        return self._in_registers(name, type, site, origin, is_temporary)

    def in_new_buffer(self, name: str, type: CType, space: str, site: str) -> Memory:
        size = c_types.POINTER_SIZE if c_types.is_reference(type) else type.get_size()
        start = self.storage.new(name, space, size, c_types.unit(type))
        (buffer,) = start.targets.buffers()
        buffer.is_recast, buffer.declared = c_types.holds_union(type), c_types.scalars_in(type)
        return Memory(start, site)

    def _in_registers(
        self, name: str, type: CType, site: str, origin: Hashable, is_temporary: bool = False
    ) -> Place:
        if c_types.is_held_as_pointer(type):
            return PointerRegister(name, unit_behind(type), origin)
        if c_types.is_array(type) or c_types.is_union(type):
            return self.in_new_buffer(name, type, "local", site)
        if c_types.is_struct(type):
            members = {
                x.spelling: self._in_registers(f"{name}_{name_of(x)}", type_of(x), site, origin)
                for x in c_types.fields(type)
            }
            return Fields(members, origin)
        make = self._builder.temporary if is_temporary else Variable
        variable = make(name, c_types.scalar(type))
        self._builder.assign(variable, constant(0, variable.type))
        return Register(variable, origin)

    def member(self, place: Place, field: Cursor) -> Place:
        if isinstance(place, Choice):
            return one_of(place.condition, *(self.member(side, field) for side in place.sides))
        if isinstance(place, Fields):
            return place.members[field.spelling]
        assert isinstance(place, Memory)
        unit = min(place.address.unit, c_types.unit(type_of(field)))
        steps = constant(field.get_field_offsetof() // 8 // unit, INT)
        return Memory(place.address.moved(steps, unit), place.site)

    def element(self, array: Any, type: CType, index: Expression) -> Memory:
        return Memory(array.address.moved(index, type.element_type.get_size()), array.site)

    def members(self, place: Place, type: CType) -> Iterator[tuple[Place, CType]]:
        """The members of a struct or an array. A union has only its largest."""
        if c_types.is_array(type):
            for i in range(type.element_count):
                yield self.element(place, type, constant(i, INT)), type.element_type
            return
        fields = c_types.fields(type)
        if c_types.is_union(type):
            fields = sorted(fields, key=lambda x: -type_of(x).get_size())[:1]
        yield from ((self.member(place, x), type_of(x)) for x in fields)

    def leaves(self, place: Place, type: CType) -> Iterator[tuple[Place, CType]]:
        if c_types.is_struct(type) or c_types.is_array(type):
            for member in self.members(place, type):
                yield from self.leaves(*member)
        else:
            yield place, type

    def read(self, place: Place, type: CType) -> Value:
        if c_types.is_struct(type):
            return [self.read(*leaf) for leaf in self.leaves(place, type)]
        if isinstance(place, Choice):
            reads = (functools.partial(self.read, side, type) for side in place.sides)
            return self.chosen(place.condition, type, "", *reads)
        if isinstance(place, Register):
            return place.variable
        if isinstance(place, PointerRegister):
            return place.held or self._open(place)
        assert isinstance(place, Memory)
        if c_types.is_array(type):
            return place.address
        if c_types.is_held_as_pointer(type):
            return self.storage.load_pointer(place.address, unit_behind(type), place.site)
        return self.storage.load(place.address, c_types.stored(type), place.site)

    def write(self, place: Place, type: CType, value: Any) -> None:
        if c_types.is_struct(type):
            for leaf, part in zip(self.leaves(place, type), value, strict=True):
                self.write(*leaf, part)
        elif isinstance(place, Choice):
            writes = (functools.partial(self.write, side, type, value) for side in place.sides)
            self._builder.branch_to(place.condition, *writes)
        elif isinstance(place, Register):
            self._builder.assign(place.variable, cast(value, place.variable.type))
        elif isinstance(place, PointerRegister):
            self.point(place, value)
        else:
            assert isinstance(place, Memory)
            self._store(place.address, type, value, place.site)

    def _store(self, address: Address, type: CType, value: Any, site: str) -> None:
        if c_types.is_held_as_pointer(type):
            return self.storage.store_pointer(
                address, as_address(value).in_units(unit_behind(type)), site
            )
        scalar = c_types.stored(type)
        if is_volatile := type.is_volatile_qualified():
            self.storage.keep_in_step(address)
        self.storage.store(address, scalar, cast(value, scalar.type), site)
        if is_volatile:
            self.storage.keep_in_step(address)

    def assign(self, to: Place, source: Place, type: CType) -> None:
        """Arrays too, which are no values."""
        for (leaf, _), given in zip(self.leaves(to, type), self.leaves(source, type), strict=True):
            self.write(leaf, given[1], self.read(*given))

    def chosen(
        self, condition: Expression, type: CType, site: str, *sides: Callable[[], Any]
    ) -> Value:
        """What the first side gives if the condition holds, and otherwise the second."""
        blocks, values = zip(*map(self._builder.apart, sides), strict=True)
        if c_types.is_scalar(type) and not any(block.body for block in blocks):
            return self._builder.apply("where", condition, *values)
        result = self.new("choice", type, site, is_temporary=True)
        for block, value in zip(blocks, values, strict=True):
            with self._builder.inside(block):
                self.write(result, type, value)
        self._builder.branch(condition, *blocks)
        return self.read(result, type)

    def held(self, pointer: Pointer) -> Pointer:
        """Where it points now, whatever is assigned later."""
        if isinstance(pointer, Reference):
            return pointer
        which, offset = map(self._builder.held, (pointer.which, pointer.offset))
        return dataclasses.replace(pointer, which=which, offset=offset)

    def _open(self, place: PointerRegister) -> Address:
        which, offset = Variable(f"{place.name}_array", INT), Variable(f"{place.name}_offset", LONG)
        place.held = Address(Targets([]), which, offset, place.unit, place.name)
        return place.held

    def point(self, place: PointerRegister, pointer: Pointer) -> None:
        if isinstance(pointer, Reference) or isinstance(place.held, Reference):
            if place.held not in (None, pointer):
                raise NeedsMemory(place.held, pointer)
            place.held = pointer
            return
        held: Any = place.held or self._open(place)
        held.targets.members.append(pointer.targets)
        self._builder.assign(held.offset, cast(pointer.in_units(place.unit).offset, LONG))
        self._builder.assign(held.which, pointer.which)
