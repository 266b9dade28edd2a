"""Finds the place behind a name, and makes the places of new variables."""

from collections.abc import Hashable, Set

from gradsmith._compiler.frontends.cuda import c_types, libclang
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.initializers import Initializers
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, children, kind, name_of
from gradsmith._compiler.frontends.cuda.places import (
    Fields,
    Function,
    Memory,
    Place,
    Reference,
    Register,
    Value,
)
from gradsmith._compiler.frontends.cuda.refusals import Consequence, Unsupported
from gradsmith._compiler.frontends.cuda.source import Source, is_users
from gradsmith._compiler.loops.expressions import BUILT_IN

# The last is a name in a structured binding.
_VARIABLES = ("VAR_DECL", "PARM_DECL", "UNEXPOSED_DECL")


class Declarations(Initializers):
    def __init__(self, source: Source, in_memory: Set[Hashable]) -> None:
        super().__init__(source, in_memory)
        self._statics: dict[tuple[int, int], Place] = {}

    def declare(self, variable: Cursor) -> None:
        if libclang.is_static(variable) or libclang.has_attribute(variable, "shared"):
            return  # It is made when it is first used.
        type, given = type_of(variable), libclang.initializer(variable)
        places, key = self.frames[-1].places, libclang.identity(variable)
        if c_types.is_reference(type):
            places[key] = self.pinned(given)
            return
        places[key] = self.places.new(name_of(variable), type, self.site)
        if given is not None:
            self.initialize(places[key], type, given)

    def unpack(self, binding: Cursor) -> None:
        """`auto [a, b] = pair;`"""
        self.declare(binding)
        type, places = type_of(binding), self.frames[-1].places
        members = self.places.members(places[libclang.identity(binding)], c_types.referred(type))
        names = [x for x in children(binding) if kind(x) == "UNEXPOSED_DECL"]
        for name, (place, _) in zip(names, members, strict=True):
            places[libclang.identity(name)] = place

    def named(self, cursor: Cursor) -> Value | Place:
        """What an expression that names a variable or a constant stands for."""
        variable = cursor.referenced
        if variable is not None and kind(variable) in ("FUNCTION_DECL", "CXX_METHOD"):
            return Reference(Function(variable))
        if variable is None or kind(variable) not in _VARIABLES:
            if (parts := children(cursor)) and not c_types.is_scalar(
                type_of(cursor)
            ):  # A function that is a template's argument.
                return self.value(parts[0])
            return self.constant(cursor)
        key = libclang.identity(variable)
        place = self.frames[-1].places.get(key) or self._statics.get(key)
        if place is None:
            found = self._static(variable, cursor)
            if not isinstance(found, Place):
                return found
            place = self._statics[key] = found
        return Memory(place.address, self.site) if isinstance(place, Memory) else place

    def _static(self, variable: Cursor, use: Cursor) -> Value | Place:
        name, type = name_of(variable), type_of(variable)
        if name in BUILT_IN and not is_users(variable):
            return Fields(dict(zip("xyz", map(Register, BUILT_IN[name]), strict=True)))
        if libclang.has_attribute(variable, "shared"):
            if kind(type) == "INCOMPLETEARRAY":
                return Memory(self.storage.dynamic_shared(name, c_types.unit(type)), self.site)
            return self.places.in_new_buffer(name, type, "shared", self.site)
        if c_types.is_scalar(type) and libclang.evaluated(use) is not None:
            return self.constant(use)
        if not libclang.is_static(variable) and not type.is_const_qualified():
            raise Consequence(f"the declaration of {name} is not supported")
        given = libclang.initializer(variable.get_definition() or variable)
        is_fixed = type.is_const_qualified() or libclang.has_attribute(variable, "constant")
        is_blank = given is None or (kind(given) == "CALL_EXPR" and not children(given))
        if not is_fixed or (is_blank and (given is None or not type.is_const_qualified())):
            raise Unsupported(
                f"{name} is a global variable with no fixed value; make it a parameter"
            )
        if c_types.is_scalar(type):
            return self.constant(given, type)
        return self._table(name, type, given) if c_types.is_array(type) else self.value(given)

    def _table(self, name: str, type: CType, given: Cursor) -> Memory:
        place = self.places.in_new_buffer(name, type, "constant", self.site)
        (buffer,), scalars = place.address.targets.buffers(), c_types.scalars_in(type)
        buffer.home = scalars[0] if len(scalars) == 1 else None
        for leaf, value in self.constants_in(place, type, given):
            buffer.values[leaf.address.offset.value * leaf.address.unit] = value
        return place
