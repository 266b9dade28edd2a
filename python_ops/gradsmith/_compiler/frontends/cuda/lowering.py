"""Lowers statements and calls, and so a whole kernel. Every call is inlined."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith._compiler.frontends.cuda import c_types, libclang
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.declarations import Frame, name_of
from gradsmith._compiler.frontends.cuda.headers import headers
from gradsmith._compiler.frontends.cuda.libclang import Cursor, children, kind
from gradsmith._compiler.frontends.cuda.lowered import Lowered
from gradsmith._compiler.frontends.cuda.operations import Operations
from gradsmith._compiler.frontends.cuda.places import (
    Memory,
    Place,
    PointerRegister,
    Register,
    Value,
    one_of,
)
from gradsmith._compiler.frontends.cuda.source import Source, Unsupported, is_users
from gradsmith._compiler.loops.expressions import (
    FALSE,
    TRUE,
    Constant,
    Expression,
    Variable,
    apply,
    cast,
    constant,
)
from gradsmith._compiler.loops.operators import BOOL, INT, LIBRARY
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Barrier,
    Program,
    Require,
    reads_of,
    written_by,
)

MAX_PARAMETERS = 50

_JUMPS = {"BREAK_STMT": ("loop", "switch"), "CONTINUE_STMT": ("iteration",)}


def read(
    file: str,
    text: bytes,
    defines: Mapping[str, str],
    entry: str | None,
    template_args: Sequence[str],
) -> Lowered:
    """Raises a ValueError that names the line and column of whatever is not supported."""
    source, kernel = Source(file, text, defines).kernel(entry, template_args)
    lowering = _Lowering(source)
    try:
        return lowering.kernel(kernel)
    except Unsupported as error:
        raise source.error(lowering.location, str(error)) from None


class _Lowering(Operations):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._headers: dict[tuple[int, int], list[bool]] = {}
        self._bodies: dict[tuple[int, int], Cursor] = {}
        # What each atomicAdd returns, and where it stands.
        self._old_sums: dict[Variable, Any] = {}

    def kernel(self, function: Cursor) -> Lowered:
        with self.at(function):
            body, frame = self._body_of(function), Frame(function)
            declared = list(function.get_arguments())
            if len(declared) > MAX_PARAMETERS:
                raise Unsupported(f"a kernel may have at most {MAX_PARAMETERS} parameters")
            is_given: dict[Array, Variable] = {}
            parameters = [self._parameter(cursor, frame, is_given) for cursor in declared]
            self._run(frame, body)
            statements = self.builder.finished()
            needed = simplified(statements, parameters)
            for old_sum in self._old_sums.keys() & reads_of(needed):
                message = (
                    "what atomicAdd returns depends on the order of threads, so it cannot be used"
                )
                raise self.source.error(self._old_sums[old_sum], message)
            written = [x for x in parameters if isinstance(x, Array) and x in written_by(needed)]
            if not written:
                raise Unsupported("the kernel writes through none of its pointers")
        return Lowered(name_of(function), Program(parameters, statements), is_given, written)

    def _parameter(
        self, cursor: Cursor, frame: Frame, is_given: dict[Array, Variable]
    ) -> Variable | Array:
        name, type = name_of(cursor), type_of(cursor)
        parameter: Variable | Array
        with self.at(cursor):
            if c_types.is_pointer(type) or c_types.is_array(type):
                parameter = Array(name, c_types.element(c_types.pointee(type)), "global")
                is_given[parameter] = Variable(f"{name}_is_given", BOOL)
                place: Place = self.places.maybe_null(parameter, is_given[parameter])
            elif c_types.is_scalar(type):
                parameter = Variable(name, c_types.scalar(type))
                place = self.holding(name, type, parameter)
            else:
                raise Unsupported(f"a kernel takes numbers and pointers, not {type.spelling}")
        frame.places[libclang.identity(cursor)] = place
        return parameter

    def _body_of(self, function: Cursor) -> Cursor:
        if (key := libclang.identity(function)) not in self._bodies:
            self.source.check(function)
            bodies = [x for x in function.get_children() if kind(x) == "COMPOUND_STMT"]
            if libclang.is_invalid(function) or not bodies:
                raise Unsupported(f"{function.spelling} has an error, or no body")
            with self.at(function):
                self._headers |= headers(function)
            self._bodies[key] = bodies[0]
        return self._bodies[key]

    def _run(self, frame: Frame, body: Cursor) -> None:
        self.frames.append(frame)
        with self.builder.leavable("function"):
            self.statement(body)
        self.frames.pop()

    def statement(self, cursor: Cursor) -> None:
        if not self.builder.reaches_next():
            return
        with self.at(cursor):
            name, parts = kind(cursor), children(cursor)
            # The second has a #pragma.
            if name in ("COMPOUND_STMT", "UNEXPOSED_STMT", "NULL_STMT"):
                for part in parts:
                    self.statement(part)
            elif name == "DECL_STMT":
                for part in parts:
                    self._declaration(part)
            elif name in _JUMPS:
                self.builder.jump(*_JUMPS[name])
            elif name == "RETURN_STMT":
                self._return(parts)
            elif name == "IF_STMT":
                self._if(parts, has_start=len(self._headers[libclang.identity(cursor)]) > 1)
            elif name == "FOR_STMT":
                present = self._headers[libclang.identity(cursor)]
                start, test, step = (parts.pop(0) if is_there else None for is_there in present)
                self._for(start, test, step, parts[-1])
            elif name == "WHILE_STMT":
                self._for(None, parts[0], None, parts[-1])
            elif name == "DO_STMT":
                iteration, test = functools.partial(self.statement, parts[0]), parts[1]
                self.builder.loop(lambda: TRUE, iteration, lambda: self.condition(test))
            elif name == "SWITCH_STMT":
                self._switch(*parts)
            else:
                self.evaluate(cursor)

    def _declaration(self, cursor: Cursor) -> None:
        with self.at(cursor):
            if kind(cursor) == "VAR_DECL":
                self.declare(cursor)
            elif kind(cursor) == "UNEXPOSED_DECL":
                raise Unsupported("this kind of declaration is not supported")

    def _return(self, parts: Sequence[Cursor]) -> None:
        frame = self.frames[-1]
        type = frame.function.result_type.get_canonical()
        if frame.result is None:
            for part in parts:
                self.evaluate(part)
        elif c_types.is_reference(type):
            assert isinstance(frame.result, Register)
            frame.returned.append(self.bound(type, parts[0]))
            self.builder.assign(frame.result.variable, constant(len(frame.returned) - 1, INT))
        else:
            self.places.write(frame.result, type, self.value(parts[0]))
        self.builder.jump("function")

    def _if(self, parts: list[Cursor], has_start: bool) -> None:
        if has_start:
            self.statement(parts.pop(0))
        condition = self.condition(parts[0])
        if isinstance(condition, Constant):
            self._statements(parts[1:2] if condition.value else parts[2:])
        else:
            self._branch(condition, parts[1:2], parts[2:])

    def _statements(self, cursors: Sequence[Cursor]) -> None:
        for cursor in cursors:
            self.statement(cursor)

    def _branch(self, condition: Expression, *sides: Sequence[Cursor]) -> bool:
        """Whether a thread can come out at the end of the first side."""
        then, otherwise = (
            self.builder.apart(functools.partial(self._statements, x))[0] for x in sides
        )
        self.builder.branch(condition, then, otherwise)
        return not then.is_dead

    def _for(self, start: Cursor, test: Cursor, step: Cursor, body: Cursor) -> None:
        def stepped() -> Expression:
            self._statements([] if step is None else [step])
            return TRUE

        self._statements([] if start is None else [start])
        self.builder.loop(
            lambda: TRUE if test is None else self.condition(test),
            lambda: self.statement(body),
            stepped,
        )

    def _switch(self, test: Cursor, body: Cursor, *more: Cursor) -> None:
        if more:
            raise Unsupported("a declaration inside a condition is not supported")
        value = self.builder.held(self.value(test))
        # Each has its labels, where None is `default`, and its statements.
        sections: list[tuple[list[Expression | None], list[Cursor]]] = []
        for cursor in children(body) if kind(body) == "COMPOUND_STMT" else [body]:
            labels: list[Expression | None] = []
            while kind(cursor) in ("CASE_STMT", "DEFAULT_STMT"):
                *label, cursor = children(cursor)
                if len(label) > 1:
                    raise Unsupported("a range of cases is not supported")
                labels += [
                    apply("equal", value, cast(self.constant(x), value.type)) for x in label
                ] or [None]
            if labels:
                sections.append((labels, []))
            elif not sections:
                raise Unsupported("a statement before the first case is not supported")
            sections[-1][1].append(cursor)

        def any_of(conditions: Sequence[Expression]) -> Expression:
            either = functools.partial(self.builder.apply, "or")
            return functools.reduce(either, conditions) if conditions else FALSE

        is_default = apply("not", any_of([x for labels, _ in sections for x in labels if x]))
        with self.builder.leavable("switch"):
            fell_through: Expression = FALSE
            for labels, statements in sections:
                if self.builder.reaches_next():
                    is_entered = any_of([fell_through, *(label or is_default for label in labels)])
                    fell_through = is_entered if self._branch(is_entered, statements, []) else FALSE

    def call(self, cursor: Cursor) -> Value | Place:
        function, arguments = cursor.referenced, list(cursor.get_arguments())
        name = kind(function) if function is not None else ""
        if name == "CONSTRUCTOR":
            c_types.fields(type_of(cursor))
            if not function.is_default_method():
                raise Unsupported("a constructor is not supported; fill the struct with braces")
            return self.value(arguments[0]) if arguments else self.zero(type_of(cursor))
        if name == "CXX_METHOD" and function.is_default_method():
            return self.assign(*arguments)
        if name not in ("FUNCTION_DECL", "CXX_METHOD"):
            raise Unsupported("only a function or a method can be called, and by its name")
        definition = function.get_definition()
        if definition is None:
            return self._built_in(function, arguments)
        frame, declared = Frame(definition), list(function.get_arguments())
        if name == "CXX_METHOD" and not function.is_static_method():
            is_operator = len(arguments) > len(declared)
            frame.this = (
                self.place(arguments.pop(0), may_copy=True)
                if is_operator
                else self.owner(children(cursor)[0])
            )
        for i, argument in enumerate(arguments[: len(declared)]):
            if kind(argument) == "UNEXPOSED_EXPR" and argument.location.file is None:
                arguments[i] = libclang.initializer(declared[i])
        return self._inlined(frame, arguments)

    def _inlined(self, frame: Frame, arguments: Sequence[Cursor]) -> Value | Place:
        function = frame.function
        if any(caller.function == function for caller in self.frames):
            raise Unsupported(f"{function.spelling} calls itself, and recursion is not supported")
        declared, body = list(function.get_arguments()), self._body_of(function)
        if len(declared) != len(arguments):
            raise Unsupported("a variable number of arguments is not supported")
        for parameter, argument in zip(declared, arguments, strict=True):
            type, name = type_of(parameter), name_of(parameter)
            if c_types.is_reference(type):
                place = self.bound(type, argument)
            elif c_types.is_array(type):
                self.places.point(place := PointerRegister(name), self.value(argument))
            else:
                place = self.holding(name, type, self.value(argument))
            frame.places[libclang.identity(parameter)] = place

        type, name = function.result_type.get_canonical(), f"{name_of(function)}_result"
        if c_types.is_reference(type):
            return self._referent(frame, body, Variable(name, INT))
        if kind(type) != "VOID":
            frame.result = self.places.new(name, type, self.site, is_temporary=True)
        self._run(frame, body)
        return frame.result and self.places.read(frame.result, type)

    def _referent(self, frame: Frame, body: Cursor, position: Variable) -> Place:
        """Runs a function that returns a reference."""
        frame.result = Register(position)
        self.builder.assign(position, constant(0, INT))
        self._run(frame, body)
        if not frame.returned:
            raise Unsupported(f"{frame.function.spelling} never returns its reference")
        place, *others = frame.returned
        for i, other in enumerate(others, 1):
            place = one_of(apply("equal", position, constant(i, INT)), other, place)
        return place

    def _built_in(self, function: Cursor, arguments: Sequence[Cursor]) -> Value:
        name = function.spelling
        op = name if name in LIBRARY else name.removesuffix("f")
        if name == "__builtin_expect":
            return self.value(arguments[0])
        if op in LIBRARY:
            return self.builder.apply(op, *map(self.value, arguments))
        if name == "atomicAdd":
            return self._atomic_add(*arguments)
        if name == "__syncthreads":
            self.builder.emit(Barrier())
        elif name == "__gs_assert":
            holds = self.condition(arguments[0])
            self.builder.emit(Require(holds, f"the assertion on {self.site} fails"))
        else:
            trouble = "has no body in this source" if is_users(function) else "is not supported"
            raise Unsupported(f"{name} {trouble}")
        return None

    def _atomic_add(self, pointer: Cursor, amount: Cursor) -> Variable:
        place = self.target_of(self.value(pointer), c_types.pointee(type_of(pointer)))
        value = self.value(amount)
        if not isinstance(place, Memory):
            raise Unsupported("atomicAdd takes an element of an array, not a variable")
        self.places.access(place, lambda array, at: Accumulate(array, at, value, place.site))
        self._old_sums[old_sum := Variable("old_sum", value.type)] = self.location
        return old_sum
