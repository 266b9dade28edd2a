"""Pointers into memory. None is left in the loops.

A pointer is two integers: which buffer, and an offset in it. An access through one that may point
into several buffers becomes a chain of branches, once all assignments to it are known.
"""

import dataclasses
from collections.abc import Iterable

from gradsmith._compiler.frontends.cuda.bits import Scalar, shifted
from gradsmith._compiler.loops.expressions import Constant, Expression, apply, cast, constant
from gradsmith._compiler.loops.operators import INT, LONG
from gradsmith._compiler.loops.statements import Array

NOWHERE = constant(-1, INT)


@dataclasses.dataclass(eq=False)
class Buffer:
    """What the source declares as one piece of memory. It ends as one array, or several."""

    name: str
    space: str
    number: int
    # In bytes. None where the call decides it.
    size: int | None
    # Whether one place in it may be reached as several types.
    is_recast: bool = False
    # The kinds of number in its own type.
    declared: list[Scalar] = dataclasses.field(default_factory=list)
    takes_atomics: bool = False
    # What all accesses go through, unless each type has an array of its own.
    home: Scalar | None = None
    arrays: dict[Scalar, Array] = dataclasses.field(default_factory=dict)
    # For constant memory: what lies at each byte.
    values: dict[int, Constant] = dataclasses.field(default_factory=dict)

    def array_of(self, scalar: Scalar, name: str) -> Array:
        """A new one that spans it."""
        length = None if self.size is None else self.size // scalar.size
        unit = scalar.size if self.space == "shared" and length is None else 0
        return Array(name, scalar.type, self.space, length, unit)


@dataclasses.dataclass(eq=False)
class Targets:
    """What a pointer may point into: buffers, None for null, and what other pointers may."""

    members: list["Buffer | Targets | None"]

    def known(self) -> set[Buffer | None]:
        seen, pending = set(), list(self.members)
        while pending:
            if (member := pending.pop()) not in seen:
                seen.add(member)
                pending += member.members if isinstance(member, Targets) else []
        return {member for member in seen if not isinstance(member, Targets)}

    def buffers(self) -> list[Buffer]:
        return in_order(x for x in self.known() if x)


def in_order(buffers: Iterable[Buffer]) -> list[Buffer]:
    return sorted(buffers, key=lambda buffer: buffer.number)


@dataclasses.dataclass(frozen=True)
class Address:
    targets: Targets
    which: Expression
    offset: Expression
    # The bytes that the offset counts, which is a power of two.
    unit: int
    name: str
    # Whether it is sure to point into a buffer of a fixed size, where an int holds any offset.
    is_near: bool = False

    def moved(self, steps: Expression, stride: int) -> "Address":
        """`stride` is in bytes."""
        if stride % self.unit:
            return self.in_units(stride & -stride).moved(steps, stride)
        is_narrow = self.is_near and max(steps.type.itemsize, self.offset.type.itemsize) < 8
        width = INT if is_narrow else LONG
        distance = apply("multiply", cast(steps, width), constant(stride // self.unit, width))
        return dataclasses.replace(self, offset=apply("add", cast(self.offset, width), distance))

    def in_units(self, unit: int) -> "Address":
        """A larger unit rounds down."""
        if unit <= self.unit:
            offset = apply("multiply", self.offset, constant(self.unit // unit, self.offset.type))
        else:
            offset = shifted(self.offset, self.unit.bit_length() - unit.bit_length())
        return dataclasses.replace(self, offset=offset, unit=unit)

    def indices(self, scalar: Scalar, held: Scalar) -> list[Expression]:
        """Those of the elements of type `held` that a number here lies in."""
        first = self.in_units(held.size).offset
        count = max(scalar.size // held.size, 1)
        return [apply("add", first, constant(i, first.type)) for i in range(count)]

    def as_number(self) -> Expression:
        """As if each buffer began at a multiple of 2**44, which is enough to test alignment."""
        start = shifted(cast(apply("subtract", self.which, NOWHERE), LONG), 44)
        return apply("add", start, cast(self.in_units(1).offset, LONG))

    def past(self, unit: int) -> Expression:
        """How many of its own units it lies beyond a multiple of this one."""
        return apply("bit_and", self.offset, constant(unit // self.unit - 1, self.offset.type))


NULL = Address(Targets([None]), NOWHERE, constant(0, INT), 1, "null")
