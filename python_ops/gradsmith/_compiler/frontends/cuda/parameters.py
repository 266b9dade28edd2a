"""Makes the parameters of the loops, which are numbers and arrays, from those of a kernel."""

import dataclasses
from typing import Any

from gradsmith._compiler.frontends.cuda import c_types
from gradsmith._compiler.frontends.cuda.bits import SCALARS, rounded
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, name_of
from gradsmith._compiler.frontends.cuda.lowered import Choices, Parameter
from gradsmith._compiler.frontends.cuda.memory import usual_scalar
from gradsmith._compiler.frontends.cuda.places import Memory, Place, PointerRegister, unit_behind
from gradsmith._compiler.frontends.cuda.pointers import NOWHERE, Buffer
from gradsmith._compiler.frontends.cuda.reader import Reader
from gradsmith._compiler.frontends.cuda.refusals import OverLimit, Unsupported
from gradsmith._compiler.frontends.cuda.source import is_users
from gradsmith._compiler.loops.expressions import Variable, apply, constant
from gradsmith._compiler.loops.operators import BOOL, INT
from gradsmith._compiler.loops.statements import Array

MAX_PARAMETERS = 100


def _other_types(pointee: CType) -> tuple[str, ...]:
    """What people keep behind such a pointer, though it names another type."""
    scalars = c_types.scalars_in(pointee)
    if len(scalars) != 1:
        return tuple(SCALARS)
    reals = tuple(name for name, x in SCALARS.items() if x.is_real)
    by_size = {("uint16", 2): ("float16", "bfloat16"), ("int32", 16): reals, ("uint32", 16): reals}
    return by_size.get((scalars[0].name, pointee.get_size()), ())


class Parameters:
    def __init__(self, reader: Reader, choices: Choices) -> None:
        self._reader, self._choices = reader, dict(choices)
        self._leaves: list[tuple[Parameter, Variable | Buffer]] = []
        self._is_given: dict[Buffer, Variable] = {}

    def declare(self, cursor: Cursor) -> tuple[Parameter, Place]:
        name, type, reader = name_of(cursor), type_of(cursor), self._reader
        if c_types.is_array(type):
            place: Place = PointerRegister(name, unit_behind(type))
            return self._pointer(name, type, place), place
        place = reader.places.new(name, type, reader.site)
        return self._filled(name, type, place), place

    def settled(self) -> tuple[list[Variable | Array], dict[Array, Variable]]:
        """The parameters, and for each array a variable that tells whether it is not null."""
        parameters: list[Variable | Array] = []
        is_given = {}
        for parameter, leaf in self._leaves:
            if isinstance(leaf, Buffer):
                ((scalar, array),) = leaf.arrays.items()
                parameter.holds, is_given[array] = scalar.name, self._is_given[leaf]
                if leaf.is_recast and [x.size for x in leaf.declared] == [1]:  # As for a pitch.
                    parameter.also_takes = tuple(SCALARS)
            parameters.append(array if isinstance(leaf, Buffer) else leaf)
        return parameters, is_given

    def _leaf(self, name: str, form: str, leaf: Variable | Buffer, **facts: Any) -> Parameter:
        if len(self._leaves) == MAX_PARAMETERS:
            raise OverLimit(
                f"a kernel may take at most {MAX_PARAMETERS} numbers and pointers, counting those "
                "in structs and arrays"
            )
        parameter = Parameter(name, form, position=len(self._leaves), **facts)
        self._leaves.append((parameter, leaf))
        return parameter

    def _filled(self, name: str, type: CType, place: Place) -> Parameter:
        places = self._reader.places
        if c_types.is_pointer(type):
            return self._pointer(name, type, place)
        if c_types.is_scalar(type):
            variable = Variable(name, c_types.scalar(type))
            places.write(place, type, rounded(variable, c_types.stored(type)))
            return self._leaf(name, "number", variable, holds=c_types.stored(type).name)
        if c_types.is_array(type):
            members = enumerate(places.members(place, type))
            return Parameter(
                name,
                "struct",
                {str(i): self._filled(f"{name}_{i}", x, at) for i, (at, x) in members},
            )
        if not c_types.is_struct(type) or c_types.is_union(type):
            raise Unsupported(f"a kernel takes numbers, pointers and structs, not {type.spelling}")
        declaration = type.get_declaration()
        if declaration.spelling == "GenericPackedTensorAccessor" and not is_users(declaration):
            data, *sizes = places.leaves(place, type)
            names = [name, *(f"{name}_size{i}" for i in range(len(sizes)))]
            leaves = zip(names, [data, *sizes], strict=True)
            return Parameter(
                name, "accessor", {x: self._filled(x, of, at) for x, (at, of) in leaves}
            )
        fields = zip(c_types.fields(type), places.members(place, type), strict=True)
        parts = {x.spelling: self._filled(f"{name}_{name_of(x)}", of, at) for x, (at, of) in fields}
        return Parameter(name, "struct", parts)

    def _pointer(self, name: str, type: CType, place: Place) -> Parameter:
        pointee, storage = c_types.pointee(type), self._reader.storage
        if any(map(c_types.is_held_as_pointer, c_types.leaf_types(pointee))):
            return self._list(name, type, place)
        start = storage.new(name, "global", None, c_types.unit(pointee))
        (buffer,), scalars = start.targets.buffers(), c_types.scalars_in(pointee)
        narrowest = usual_scalar(scalars)
        buffer.home = SCALARS.get(self._choices.get(name), narrowest)  # type: ignore[arg-type]
        is_given = self._is_given[buffer] = Variable(f"{name}_is_given", BOOL)
        which = apply("where", is_given, start.which, NOWHERE)
        self._reader.places.write(place, type, dataclasses.replace(start, which=which))
        buffer.declared = scalars
        return self._leaf(name, "pointer", buffer, also_takes=_other_types(pointee))

    def _list(self, name: str, type: CType, place: Place) -> Parameter:
        """A pointer to pointers, or to structs that hold some."""
        item, count = c_types.pointee(type), int(self._choices.get(name, 1))
        start = self._reader.storage.new(name, "local", count * item.get_size(), c_types.unit(item))
        self._reader.places.write(place, type, start)
        items = (
            Memory(start.moved(constant(i, INT), item.get_size()), self._reader.site)
            for i in range(count)
        )
        return Parameter(
            name,
            "list",
            {str(i): self._filled(f"{name}_{i}", item, x) for i, x in enumerate(items)},
        )
