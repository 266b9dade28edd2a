"""Pointers, and the places that hold values. Neither is left in the loops.

A pointer into memory is two integers: which array, and an offset in it. An access through one that
may point into several arrays becomes a chain of branches, once all assignments to it are known.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from gradsmith._compiler.frontends.cuda import c_types
from gradsmith._compiler.frontends.cuda.builder import Builder
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor
from gradsmith._compiler.frontends.cuda.source import Unsupported
from gradsmith._compiler.loops.expressions import (
    FALSE,
    Expression,
    Variable,
    apply,
    cast,
    constant,
    ordered,
)
from gradsmith._compiler.loops.operators import INT, LONG, Type
from gradsmith._compiler.loops.statements import (
    Array,
    Body,
    Declare,
    If,
    Load,
    Require,
    Statement,
    Store,
)

# For all arrays of one kind together.
MAX_ELEMENTS = {"local": 16_384, "shared": 65_536, "constant": 16_384}

NOWHERE = constant(-1, INT)


@dataclasses.dataclass(eq=False)
class Targets:
    """What a pointer may point into: arrays, None for null, and what other pointers may."""

    members: list["Array | Targets | None"]

    def known(self) -> set[Array | None]:
        seen, pending = set(), list(self.members)
        while pending:
            if (member := pending.pop()) not in seen:
                seen.add(member)
                pending += member.members if isinstance(member, Targets) else []
        return {member for member in seen if not isinstance(member, Targets)}


@dataclasses.dataclass(frozen=True)
class Address:
    targets: Targets
    which: Expression
    offset: Expression
    # What the offset counts. The null pointer has no such thing.
    element: Type | None
    name: str
    # Whether it is sure to point into an array of a fixed size, where an int holds any offset.
    is_near: bool = False

    def moved(self, steps: Expression, stride: int = 1) -> "Address":
        width = (
            INT
            if self.is_near and max(steps.type.itemsize, self.offset.type.itemsize) < 8
            else LONG
        )
        distance = apply("multiply", cast(steps, width), constant(stride, width))
        return dataclasses.replace(self, offset=apply("add", cast(self.offset, width), distance))


NULL = Address(Targets([None]), NOWHERE, constant(0, INT), None, "null")


@dataclasses.dataclass(frozen=True)
class Reference:
    """A pointer to a variable. Which one is settled here, and not at run time."""

    place: "Place"


@dataclasses.dataclass(frozen=True)
class Register:
    variable: Variable


@dataclasses.dataclass(eq=False)
class PointerRegister:
    name: str
    held: Address | Reference | None = None


@dataclasses.dataclass(frozen=True)
class Fields:
    """A struct that is a variable."""

    members: dict[str, "Place"]


@dataclasses.dataclass(frozen=True)
class Memory:
    address: Address
    site: str


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of two places, as `?:` gives, or a function that returns a reference."""

    condition: Expression
    sides: tuple["Place", "Place"]


Place: TypeAlias = Register | PointerRegister | Fields | Memory | Choice
Pointer: TypeAlias = Address | Reference
# A struct is the list of its scalars and pointers. None is the value of a void expression.
Value: TypeAlias = Expression | Pointer | list[Any] | None


def address_of(place: Place) -> Pointer:
    return place.address if isinstance(place, Memory) else Reference(place)


def as_address(pointer: Any) -> Address:
    if not isinstance(pointer, Address):
        raise Unsupported("a pointer to a variable cannot be moved or compared; use an array")
    return pointer


def are_equal(a: Pointer, b: Pointer) -> Expression:
    if NULL in (a, b):
        other = b if a == NULL else a
        return FALSE if isinstance(other, Reference) else apply("equal", other.which, NOWHERE)
    a, b = as_address(a), as_address(b)
    offsets = (cast(pointer.offset, LONG) for pointer in (a, b))
    return apply("and", apply("equal", a.which, b.which), apply("equal", *offsets))


def one_of(condition: Expression, yes: Place, no: Place) -> Place:
    if not (isinstance(yes, Memory) and isinstance(no, Memory)):
        return Choice(condition, (yes, no))
    a, b = yes.address, no.address
    which = apply("where", condition, a.which, b.which)
    offset = apply("where", condition, cast(a.offset, LONG), cast(b.offset, LONG))
    address = Address(Targets([a.targets, b.targets]), which, offset, a.element, a.name)
    return Memory(address, yes.site)


class Places:
    """Makes places, and reads and writes them."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._numbers: dict[Array, int] = {}
        self._views: dict[Type, Address] = {}

    def start_of(self, array: Array) -> Address:
        number = self._numbers.setdefault(array, len(self._numbers))
        which, is_near = constant(number, INT), array.space != "global"
        return Address(Targets([array]), which, constant(0, INT), array.type, array.name, is_near)

    def new_array(self, name: str, type: CType, space: str) -> Array:
        array = Array(name, c_types.element(type), space, c_types.length(type))
        total = sum(x.length or 0 for x in [array, *self._numbers] if x.space == space)
        if total > MAX_ELEMENTS[space]:
            raise Unsupported(f"{space} arrays may have {MAX_ELEMENTS[space]:,} elements in all")
        return array

    def dynamic_shared(self, name: str, element: Type) -> Address:
        """All `extern __shared__` arrays of one type are the same array."""
        if element not in self._views:
            self._views[element] = self.start_of(
                Array(name, element, "shared", unit=element.itemsize)
            )
        return self._views[element]

    def maybe_null(self, array: Array, is_given: Expression) -> PointerRegister:
        start, place = self.start_of(array), PointerRegister(array.name)
        which = apply("where", is_given, start.which, NOWHERE)
        self.point(place, dataclasses.replace(start, which=which))
        return place

    def new(self, name: str, type: CType, site: str, is_temporary: bool = False) -> Place:
        if c_types.is_pointer(type):
            return PointerRegister(name)
        if c_types.is_struct(type):
            fields = {field.spelling: c_types.type_of(field) for field in c_types.fields(type)}
            return Fields({key: self.new(f"{name}_{key}", x, site) for key, x in fields.items()})
        if c_types.is_array(type):
            self._builder.emit(Declare(array := self.new_array(name, type, "local")))
            return Memory(self.start_of(array), site)
        variable = (self._builder.temporary if is_temporary else Variable)(
            name, c_types.scalar(type)
        )
        self._builder.assign(variable, constant(0, variable.type))
        return Register(variable)

    def viewed_as(self, pointer: Pointer, pointee: CType) -> Pointer:
        if pointer == NULL or pointee.kind.name == "VOID":
            return pointer
        if isinstance(pointer, Reference):
            raise Unsupported("a pointer to a variable cannot be cast to another type")
        old, new = pointer.element, c_types.element(pointee)
        if old is None or old == new:
            return dataclasses.replace(pointer, element=new)
        if not all(array and array.unit for array in pointer.targets.known()):
            raise Unsupported(f"memory that holds {old.name} cannot be read as {new.name}")
        bytes_in = apply("multiply", cast(pointer.offset, INT), constant(old.itemsize, INT))
        steps = apply("divide", bytes_in, constant(new.itemsize, INT))
        return self.dynamic_shared(pointer.name, new).moved(steps)

    def member(self, place: Place, field: Cursor) -> Place:
        if isinstance(place, Choice):
            return one_of(place.condition, *(self.member(side, field) for side in place.sides))
        if isinstance(place, Fields):
            return place.members[field.spelling]
        assert isinstance(place, Memory)
        steps = field.get_field_offsetof() // 8 // c_types.element(c_types.type_of(field)).itemsize
        return Memory(place.address.moved(constant(steps, INT)), place.site)

    def members(self, place: Place, type: CType) -> Iterator[tuple[Place, CType]]:
        """Of a struct or an array."""
        if c_types.is_struct(type):
            yield from ((self.member(place, x), c_types.type_of(x)) for x in c_types.fields(type))
            return
        assert isinstance(place, Memory)
        item, stride = type.element_type, c_types.length(type.element_type)
        for i in range(type.element_count):
            yield Memory(place.address.moved(constant(i, INT), stride), place.site), item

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
            return self.pointer_in(place)
        assert isinstance(place, Memory)
        if c_types.is_array(type):
            return place.address
        loaded = self._builder.temporary(f"{place.address.name}_value", c_types.scalar(type))
        self.access(place, lambda array, index: Load(loaded, array, index, place.site))
        return loaded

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
            value = cast(value, c_types.scalar(type))
            self.access(place, lambda array, index: Store(array, index, value, place.site))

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

    def pointer_in(self, place: PointerRegister) -> Pointer:
        return place.held or self._open(place, None)

    def _open(self, place: PointerRegister, element: Type | None) -> Address:
        which, offset = Variable(f"{place.name}_array", INT), Variable(f"{place.name}_offset", LONG)
        place.held = Address(Targets([]), which, offset, element, place.name)
        return place.held

    def point(self, place: PointerRegister, pointer: Pointer) -> None:
        if isinstance(pointer, Reference) or isinstance(place.held, Reference):
            if place.held not in (None, pointer):
                raise Unsupported("a pointer to a variable must always point to that one variable")
            place.held = pointer
            return
        held: Any = place.held or self._open(place, pointer.element)
        if held.element is None:
            place.held = dataclasses.replace(held, element=pointer.element)
        elif pointer.element is not None and pointer.element != held.element:
            raise Unsupported("a pointer must always point to the same type")
        held.targets.members.append(pointer.targets)
        self._builder.assign(held.offset, cast(pointer.offset, LONG))
        self._builder.assign(held.which, pointer.which)

    def access(self, place: Memory, make: Callable[[Array, Expression], Statement]) -> None:
        self._builder.emit(functools.partial(self._accesses, place, make))

    def _accesses(self, place: Memory, make: Callable[[Array, Expression], Statement]) -> Body:
        address, targets = place.address, place.address.targets.known()
        arrays = ordered(array for array in targets if array)
        if len(targets) == len(arrays) == 1:
            return [make(arrays[0], address.offset)]
        chain: Body = [Require(FALSE, f"{place.site} uses {address.name}, which is a null pointer")]
        for array in reversed(arrays):
            is_this = apply("equal", address.which, constant(self._numbers[array], INT))
            chain = [If(is_this, [make(array, address.offset)], chain)]
        return chain
