"""Lowers statements."""

import functools
from collections.abc import Sequence
from typing import Any

from gradsmith._compiler.frontends.cuda import c_types, libclang
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.calls import Calls
from gradsmith._compiler.frontends.cuda.libclang import Cursor, children, kind
from gradsmith._compiler.frontends.cuda.places import Register, as_address
from gradsmith._compiler.frontends.cuda.pointers import Address
from gradsmith._compiler.frontends.cuda.refusals import Unsupported
from gradsmith._compiler.frontends.cuda.source import is_users
from gradsmith._compiler.loops.expressions import (
    FALSE,
    TRUE,
    Constant,
    Expression,
    apply,
    cast,
    constant,
)
from gradsmith._compiler.loops.operators import INT

_JUMPS = {"BREAK_STMT": ("loop", "switch"), "CONTINUE_STMT": ("iteration",)}


class Control(Calls):
    def statement(self, cursor: Cursor) -> None:
        if not self.builder.reaches_next():
            return
        with self.going_on(), self.at(cursor):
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
                self._if(parts, has_start=len(self.headers[libclang.identity(cursor)]) > 1)
            elif name == "FOR_STMT":
                present = self.headers[libclang.identity(cursor)]
                start, test, step = (parts.pop(0) if is_there else None for is_there in present)
                self._for(start, test, step, parts[-1])
            elif name == "CXX_FOR_RANGE_STMT":
                self._for_each(*parts)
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
        with self.going_on(), self.at(cursor):
            if kind(cursor) == "VAR_DECL":
                self.declare(cursor)
            elif kind(cursor) == "UNEXPOSED_DECL" and cursor.spelling.startswith("["):
                self.unpack(cursor)

    def _return(self, parts: Sequence[Cursor]) -> None:
        frame = self.frames[-1]
        type = frame.function.result_type.get_canonical()
        if frame.result is None:
            for part in parts:
                self.evaluate(part)
        elif c_types.is_reference(type):
            assert isinstance(frame.result, Register)
            frame.returned.append(self.pinned(parts[0]))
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

    def _for_each(self, variable: Cursor, sequence: Cursor, body: Cursor) -> None:
        first, count = self._items_of(sequence)
        # Clang declares the variable from a pointer of its own.
        names = libclang.descendants(libclang.initializer(variable))
        pointer = next(
            x.referenced
            for x in names
            if kind(x) == "DECL_REF_EXPR" and x.spelling.startswith("__begin")
        )
        type = type_of(pointer)

        def iteration(i: Expression) -> None:
            item = first.moved(i, type.get_pointee().get_size())
            self.frames[-1].places[libclang.identity(pointer)] = self.holding("item", type, item)
            self._declaration(variable)
            self.statement(body)

        self.builder.count(count, iteration)

    def _items_of(self, sequence: Cursor) -> tuple[Address, Expression]:
        """The first, and how many there are."""
        place: Any = self.pinned(sequence)
        type = type_of(sequence)
        name = "" if is_users(declaration := type.get_declaration()) else declaration.spelling
        if name == "initializer_list":
            first, count = (self.places.read(*x) for x in self.places.members(place, type))
            return as_address(first), cast(count, INT)  # type: ignore[arg-type]
        if name == "array":
            ((place, type),) = self.places.members(place, type)
        if not c_types.is_array(type):
            raise Unsupported(f"a range-based for takes an array or braces, not {type.spelling}")
        return place.address, constant(type.element_count, INT)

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
