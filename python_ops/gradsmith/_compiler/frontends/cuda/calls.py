"""Lowers calls of functions, methods, constructors and lambdas. Every one is inlined."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence, Set
from typing import Any

from gradsmith._compiler.frontends.cuda import c_types, libclang
from gradsmith._compiler.frontends.cuda.built_ins import BuiltIns
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.headers import headers
from gradsmith._compiler.frontends.cuda.initializers import written_initializers
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, children, kind, name_of
from gradsmith._compiler.frontends.cuda.places import (
    Closure,
    Function,
    Place,
    PointerRegister,
    Reference,
    Register,
    Value,
    one_of,
    unit_behind,
)
from gradsmith._compiler.frontends.cuda.reader import Frame
from gradsmith._compiler.frontends.cuda.refusals import Consequence, Unsupported
from gradsmith._compiler.frontends.cuda.source import Source
from gradsmith._compiler.loops.expressions import Variable, apply, constant
from gradsmith._compiler.loops.operators import INT

_METHODS = ("CXX_METHOD", "CONVERSION_FUNCTION")


class Calls(BuiltIns):
    def __init__(self, source: Source, in_memory: Set[Hashable]) -> None:
        super().__init__(source, in_memory)
        self.old_sums = {}
        self.headers: dict[tuple[int, int], list[bool]] = {}
        self._bodies: dict[tuple[int, int], Cursor] = {}

    def statement(self, cursor: Cursor) -> None:
        raise NotImplementedError

    def body_of(self, function: Cursor) -> Cursor:
        if (key := libclang.identity(function)) not in self._bodies:
            for location, message in self.source.errors_in(function):
                self.refusals.add(location or self.location, message)
            bodies = [x for x in function.get_children() if kind(x) == "COMPOUND_STMT"]
            if libclang.is_invalid(function) or not bodies:
                raise Consequence(f"{function.spelling} has an error, or no body")
            with self.at(function):
                self.headers |= headers(function)
            self._bodies[key] = bodies[0]
        return self._bodies[key]

    def run(self, frame: Frame, body: Cursor) -> None:
        self.frames.append(frame)
        with self.builder.leavable("function"):
            self.statement(body)
        self.frames.pop()

    def call(self, cursor: Cursor) -> Value | Place:
        function, arguments, type = cursor.referenced, list(cursor.get_arguments()), type_of(cursor)
        name = kind(function) if function is not None else ""
        if name == "CONSTRUCTOR":
            if function.is_default_method() and arguments:
                return self._copy(arguments[0])
            place = self.places.new("value", type, self.site)
            if function.is_default_method():  # As `Pair()` does.
                self.by_default(place, type, clears=True)
            else:
                self.construct(place, type, function, arguments)
            return self.places.read(place, type)
        if name == "CXX_METHOD" and function.is_default_method():
            c_types.check_plain_copy(type_of(arguments[0]), only_members=True)
            return self.assign(*arguments)
        if name not in ("FUNCTION_DECL", *_METHODS):
            name, function = "FUNCTION_DECL", self._callee(children(cursor)[0])
        is_whole = c_types.is_scalar(type) and c_types.scalar(type).kind != "f"
        if name == "FUNCTION_DECL" and is_whole and libclang.evaluated(cursor) is not None:
            return self.constant(cursor)  # It is constexpr, and may well be recursive.
        definition = function.get_definition()
        if definition is None:
            return self.built_in(function, arguments)
        frame = Frame(definition)
        if name in _METHODS and not function.is_static_method():
            is_operator = len(arguments) > len(list(function.get_arguments()))
            if is_operator and c_types.is_lambda(type_of(arguments[0])):
                closure = self.value(arguments.pop(0)).place
                frame = Frame(definition, closure.this, places=dict(closure.places))
            elif is_operator:
                frame.this = self.pinned(arguments.pop(0))
            else:
                frame.this = self.owner(children(cursor)[0])
        self._bind(frame, function, arguments)
        return self._result_of(frame)

    def _callee(self, pointer: Cursor) -> Cursor:
        if isinstance(found := self.value(pointer), Reference) and isinstance(
            found.place, Function
        ):
            return found.place.declaration
        raise Unsupported("which function this calls must not depend on the run")

    def _copy(self, original: Cursor) -> Value:
        """By a constructor that the compiler wrote."""
        c_types.check_plain_copy(type_of(original), only_members=True)
        return self._copied(self.value(original))

    def construct(
        self, place: Place, type: CType, constructor: Cursor, arguments: Sequence[Cursor]
    ) -> None:
        if constructor.is_default_method():
            if arguments:
                return self.places.write(place, type, self._copy(arguments[0]))
            return self.by_default(place, type, clears=False)
        if c_types.is_array(type):
            return self.each_element(
                place, type, lambda at, of: self.construct(at, of, constructor, arguments)
            )
        if (definition := constructor.get_definition()) is None:
            raise Unsupported(f"a constructor of {type.spelling} has no body in this source")
        self._bind(frame := Frame(definition, place), constructor, arguments)
        body, given = self.body_of(definition), written_initializers(definition)
        self.frames.append(frame)
        if None in given:
            self.initialize(place, type, given[None])
        else:
            self.fill_fields(place, type, given, clears=False)
        self.frames.pop()
        self.run(frame, body)

    def _bind(self, frame: Frame, declaration: Cursor, arguments: Sequence[Cursor]) -> None:
        """Gives the parameters their values. Only `declaration` is sure to have the defaults."""
        function = frame.function
        if any(caller.function == function for caller in self.frames):
            raise Unsupported(f"{function.spelling} calls itself, and recursion is not supported")
        parameters = list(zip(function.get_arguments(), declaration.get_arguments(), strict=True))
        if len(parameters) != len(arguments):
            raise Unsupported("a variable number of arguments is not supported")
        for (parameter, declared), argument in zip(parameters, arguments, strict=True):
            if kind(argument) == "UNEXPOSED_EXPR" and argument.location.file is None:
                argument = libclang.initializer(declared)
            type, name = type_of(parameter), name_of(parameter)
            if c_types.is_array(type):
                place: Place = PointerRegister(name, unit_behind(type))
                self.places.write(place, type, self.value(argument))
            elif c_types.is_reference(type) and not self._needs_conversion(argument, type):
                place = self.pinned(argument)
            else:
                type = c_types.referred(type)
                value = self.converted(self.value(argument), type_of(argument), type)
                place = self.holding(name, type, value)
            frame.places[libclang.identity(parameter)] = place

    @staticmethod
    def _needs_conversion(argument: Cursor, reference: CType) -> bool:
        """Inside nested braces, libclang shows an argument as it was written."""
        given, wanted = type_of(argument), reference.get_pointee()
        return (
            c_types.is_scalar(given) and c_types.is_scalar(wanted) and kind(given) != kind(wanted)
        )

    def _result_of(self, frame: Frame) -> Value | Place:
        function, body = frame.function, self.body_of(frame.function)
        type, name = (
            function.result_type.get_canonical(),
            f"{name_of(function)}_result".removeprefix("__"),
        )
        if c_types.is_reference(type):
            return self._referent(frame, body, Variable(name, INT))
        if kind(type) != "VOID":
            frame.result = self.places.new(name, type, self.site, is_temporary=True)
        self.run(frame, body)
        return frame.result and self.places.read(frame.result, type)

    def _referent(self, frame: Frame, body: Cursor, position: Variable) -> Place:
        """Runs a function that returns a reference."""
        frame.result = Register(position)
        self.builder.assign(position, constant(0, INT))
        self.run(frame, body)
        if not frame.returned:
            raise Consequence(f"{frame.function.spelling} never returns its reference")
        place, *others = frame.returned
        for i, other in enumerate(others, 1):
            place = one_of(apply("equal", position, constant(i, INT)), other, place)
        return place

    def capture(self, cursor: Cursor) -> Reference:
        """The value of a lambda expression."""
        caller = self.frames[-1]
        closure = Closure(caller.this, dict(caller.places), {})
        if (own := _copied_this(cursor)) and caller.this:
            closure.this = self._copy_of("self", caller.this, own)
        for variable, is_copied in _captures(cursor, caller):
            key, type = libclang.identity(variable), c_types.referred(type_of(variable))
            if key not in caller.places:  # As in [twice = 2 * x].
                self.declare(variable)
                closure.places[key] = caller.places.pop(key)
            elif is_copied:
                closure.places[key] = self._copy_of(name_of(variable), caller.places[key], type)
            if is_copied:
                closure.copies[key] = type
        return Reference(closure)

    def _copy_of(self, name: str, place: Place, type: CType) -> Place:
        if isinstance(place, PointerRegister) and c_types.is_array(type):  # A parameter.
            self.places.write(
                copy := dataclasses.replace(place, held=None), type, self.places.read(place, type)
            )
            return copy
        if c_types.is_lambda(type):
            return self.holding(name, type, self._copied(self.places.read(place, type)))
        c_types.check_plain_copy(type)
        self.places.assign(own := self.places.new(name, type, self.site), place, type)
        return own

    def _copied(self, value: Any) -> Any:
        """The copy of a lambda has its own copies of what that captured by value."""
        if not (isinstance(value, Reference) and isinstance(closure := value.place, Closure)):
            return value
        own = {
            key: self._copy_of("captured", closure.places[key], x)
            for key, x in closure.copies.items()
        }
        return Reference(dataclasses.replace(closure, places=closure.places | own))


def _copied_this(expression: Cursor) -> CType | None:
    """The type of `*this`, if it captures that."""
    words = [
        x.spelling
        for x in itertools.takewhile(lambda x: x.spelling != "]", libclang.tokens(expression))
    ]
    if ("*", "this") not in itertools.pairwise(words):
        return None
    scope = type_of(expression).get_declaration().semantic_parent
    while not c_types.is_struct(type_of(scope)):
        scope = scope.semantic_parent
    return type_of(scope)


def _captures(expression: Cursor, caller: Frame) -> list[tuple[Cursor, bool]]:
    """Its variables, and whether each is copied, as the fields of its type tell."""
    listed = [x for x in expression.get_children() if kind(x) == "VARIABLE_REF"]
    fields = list(type_of(expression).get_fields())
    captures = {}
    for name in listed:
        field = next((x for x in fields if x.location.offset == name.location.offset), fields[0])
        fields = [x for x in fields if x is not field]
        is_copied = not c_types.is_reference(type_of(field))
        captures[libclang.identity(name.referenced)] = name.referenced, is_copied
    if fields and not any(c_types.is_reference(type_of(x)) for x in fields):
        for use in libclang.descendants(children(expression)[-1]):
            variable = use.referenced if kind(use) == "DECL_REF_EXPR" else None
            if variable is not None and (key := libclang.identity(variable)) in caller.places:
                captures.setdefault(key, (variable, True))
    return list(captures.values())
