"""Lowers expressions: operators, conversions, members and elements."""

import functools
from collections.abc import Callable
from typing import Any

from gradsmith._compiler.frontends.cuda import bits, c_types, libclang
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.declarations import Declarations
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, children, kind
from gradsmith._compiler.frontends.cuda.places import (
    Place,
    Pointer,
    Reference,
    Value,
    address_of,
    are_equal,
    as_address,
    offsets_of,
    one_of,
)
from gradsmith._compiler.frontends.cuda.pointers import NULL
from gradsmith._compiler.frontends.cuda.refusals import Consequence, Unsupported
from gradsmith._compiler.loops.expressions import (
    TRUE,
    Constant,
    Expression,
    apply,
    cast,
    constant,
    is_constant,
)
from gradsmith._compiler.loops.operators import BOOL, INT, LONG, OPERATORS, Type
from gradsmith._compiler.loops.statements import Require

_BINARY, _UNARY = (
    {operator.symbol: op for op, operator in OPERATORS.items() if operator.arity == arity}
    for arity in (2, 1)
)
_LITERALS = ("INTEGER_LITERAL", "FLOATING_LITERAL", "CHARACTER_LITERAL", "CXX_BOOL_LITERAL_EXPR")
_CASTS = (
    "CSTYLE_CAST_EXPR",
    "CXX_STATIC_CAST_EXPR",
    "CXX_FUNCTIONAL_CAST_EXPR",
    "CXX_REINTERPRET_CAST_EXPR",
)
_REFUSED = {
    "ASM_STMT": "inline assembly",
    "CASE_STMT": "a label inside another statement of its switch",
    "DEFAULT_STMT": "a label inside another statement of its switch",
    "CXX_DELETE_EXPR": "delete",
    "CXX_NEW_EXPR": "new",
    "CXX_DYNAMIC_CAST_EXPR": "dynamic_cast",
    "CXX_THROW_EXPR": "throw",
    "CXX_TRY_STMT": "try",
    "GOTO_STMT": "goto",
    "LABEL_STMT": "a label for goto",
    "STRING_LITERAL": "a string",
    "StmtExpr": "a statement inside an expression",
    "VAR_DECL": "a declaration inside a condition",
}


def _promoted(type: Type) -> Type:
    return INT if type.itemsize < 4 else type


def _common_type(a: Type, b: Type) -> Type:
    """By C's usual arithmetic conversions."""
    return max(map(_promoted, (a, b)), key=lambda x: (x.kind == "f", x.itemsize, x.kind == "u"))


def _is_same(a: CType, b: CType) -> bool:
    """Apart from const and the like."""
    if c_types.is_pointer(a) and c_types.is_pointer(b):
        return kind(a) == kind(b) and (
            kind(a) == "NULLPTR" or _is_same(a.get_pointee(), b.get_pointee())
        )
    if c_types.is_array(a) and c_types.is_array(b):
        return _is_same(a.element_type, b.element_type)
    return kind(a) == kind(b) and a.get_declaration() == b.get_declaration()


def _held_as(value: Any, type: CType) -> Any:
    """The result of a conversion or an operator, rounded as its type demands."""
    return bits.rounded(value, c_types.stored(type)) if c_types.is_scalar(type) else value


def _is_reference_cast(cast: Cursor) -> bool:
    """libclang shows `(int&)x` with the type int. But any `(int)x` has a conversion inside."""
    new, old = type_of(cast), type_of(inner := children(cast)[-1])
    if _is_same(old, new):
        return kind(inner) != "UNEXPOSED_EXPR" and kind(cast) != "CXX_FUNCTIONAL_CAST_EXPR"
    is_converted = kind(new) in ("VOID", "ENUM", "POINTER") or kind(old) in ("ENUM", "POINTER")
    return not is_converted and kind(cast) in ("CSTYLE_CAST_EXPR", "CXX_REINTERPRET_CAST_EXPR")


def _bare(cursor: Cursor) -> Cursor:
    """Without brackets, and conversions that change nothing."""
    while kind(cursor) in ("PAREN_EXPR", "UNEXPOSED_EXPR") and len(parts := children(cursor)) == 1:
        if not _is_same(type_of(cursor), type_of(parts[0])):
            break
        cursor = parts[0]
    return cursor


def _is_string(cursor: Cursor) -> bool:
    while kind(cursor) in ("PAREN_EXPR", "UNEXPOSED_EXPR") and len(parts := children(cursor)) == 1:
        cursor = parts[0]
    return kind(cursor) == "STRING_LITERAL"


def _is_copied(side: Cursor) -> bool:
    """A `?:` that stands for a place converts its sides only to make them const."""
    return kind(side) == "UNEXPOSED_EXPR" and not type_of(side).is_const_qualified()


class Operations(Declarations):
    def call(self, cursor: Cursor) -> Value | Place:
        raise NotImplementedError

    def capture(self, cursor: Cursor) -> Reference:
        raise NotImplementedError

    def evaluate(self, cursor: Cursor) -> Value | Place:
        type, name = type_of(cursor), kind(cursor)
        if kind(type) == "DEPENDENT":
            raise Consequence("this relies on a declaration that has an error")
        if name in (*_LITERALS, "CXX_UNARY_EXPR", "SIZE_OF_PACK_EXPR"):
            return self.constant(cursor)
        if name in ("CXX_NULL_PTR_LITERAL_EXPR", "GNU_NULL_EXPR"):
            return NULL
        if name == "CXX_THIS_EXPR":
            return address_of(self.frames[-1].this)  # type: ignore[arg-type]
        if name in ("PAREN_EXPR", "UNEXPOSED_EXPR", "CXX_CONST_CAST_EXPR", *_CASTS):
            return self._cast(cursor, is_written=name in _CASTS)
        handlers: dict[str, Callable[[Cursor], Value | Place]] = {
            "DECL_REF_EXPR": self.named,
            "MEMBER_REF_EXPR": self._member,
            "ARRAY_SUBSCRIPT_EXPR": self._subscript,
            "UNARY_OPERATOR": self._unary,
            "BINARY_OPERATOR": self._binary,
            "COMPOUND_ASSIGNMENT_OPERATOR": self._assignment,
            "CONDITIONAL_OPERATOR": self._conditional,
            "COMPOUND_LITERAL_EXPR": lambda literal: self.evaluate(children(literal)[-1]),
            "LAMBDA_EXPR": self.capture,
            "INIT_LIST_EXPR": self._braces,
            "CALL_EXPR": self.call,
        }
        if name not in handlers:
            construct = _REFUSED.get(name) or f"this construct ({name.lower().replace('_', ' ')})"
            raise Unsupported(f"{construct} is not supported")
        return handlers[name](cursor)

    def place(self, cursor: Cursor, may_copy: bool = False) -> Place:
        bare = _bare(cursor)
        if kind(bare) == "BINARY_OPERATOR" and libclang.binary_operator(bare) == ",":
            self.evaluate(children(bare)[0])
            return self.place(children(bare)[1], may_copy)
        if kind(bare) != "CONDITIONAL_OPERATOR" or any(map(_is_copied, children(bare)[1:])):
            return super().place(cursor, may_copy)
        with self.at(bare):
            test, *sides = children(bare)
            condition = self.builder.held(self.condition(test), "holds")
            if isinstance(condition, Constant):
                return self.place(sides[0] if condition.value else sides[1], may_copy)
            finds = (functools.partial(self.pinned, side, may_copy) for side in sides)
            return one_of(condition, *self.builder.branch_to(condition, *finds))

    def condition(self, cursor: Cursor) -> Expression:
        value = self.value(cursor)
        return (
            apply("not", are_equal(value, NULL))
            if isinstance(value, Pointer)
            else cast(value, BOOL)
        )

    def converted(self, value: Any, old: CType, type: CType) -> Any:
        if kind(type) == "RECORD" or (c_types.is_callable(type) and isinstance(value, Reference)):
            return value
        if c_types.is_pointer(type) or c_types.is_array(type):
            if isinstance(value, Constant) and is_constant(value, 0):
                return NULL
            if isinstance(value, Pointer):
                return value
        elif not isinstance(value, Pointer):
            return (
                cast(value, c_types.scalar(type)) if _is_same(old, type) else _held_as(value, type)
            )
        elif kind(type) == "BOOL":
            return apply("not", are_equal(value, NULL))
        else:
            return cast(as_address(value).as_number(), c_types.scalar(type))
        raise Unsupported("a cast from a number to a pointer is not supported")

    def _cast(self, cursor: Cursor, is_written: bool) -> Value | Place:
        """Clang shows an implicit conversion only as an expression with another type."""
        type, parts = type_of(cursor), children(cursor)
        if not parts and (c_types.is_struct(type) or c_types.is_pointer(type)):
            self.by_default(place := self.places.new("value", type, self.site), type, clears=True)
            return place
        if not parts:
            return self.constant(cursor)  # As `T()` is.
        if len(parts) > 1 and not is_written:
            raise Unsupported("this kind of expression is not supported")
        inner, old = parts[-1], type_of(parts[-1])
        is_reference = is_written and _is_reference_cast(cursor)
        if kind(type) == "VOID" or (_is_same(old, type) and (is_reference or not is_written)):
            with self.at(inner):
                return self.evaluate(inner)
        if is_reference:
            return self.target_of(self._recast(address_of(self.place(inner, may_copy=True)), type))
        if kind(type) == "BOOL" and _is_string(inner):  # As in assert(n > 0 && "why").
            return TRUE
        value = self.value(inner)
        if c_types.is_struct(type) and c_types.is_array(old):  # A std::initializer_list.
            return [value, constant(old.element_count, LONG)]
        if c_types.is_struct(type) and not _is_same(old, type):
            raise Unsupported(f"a cast from {old.spelling} to {type.spelling} is not supported")
        is_data = kind(type) == "POINTER" and not c_types.is_callable(type)
        if isinstance(value, Pointer) and is_data and value != NULL:
            is_recast = not _is_same(c_types.pointee(old), type.get_pointee())
            return self._recast(value, type.get_pointee()) if is_recast else value
        return self.converted(value, old, type)

    def _recast(self, pointer: Pointer, pointee: CType) -> Pointer:
        return self.storage.recast(as_address(pointer), c_types.unit(pointee), self.site)

    def _braces(self, cursor: Cursor) -> Value | Place:
        type = type_of(cursor)
        self.initialize(place := self.places.new("value", type, self.site), type, cursor)
        return place

    def owner(self, member: Cursor) -> Place:
        """The struct before the `.` or `->`, which may be left out in a method."""
        if not (parts := children(member)):
            return self.frames[-1].this  # type: ignore[return-value]
        type = type_of(parts[0])
        if kind(type) != "RECORD":
            return self.target_of(self.value(parts[0]))
        return self.place(parts[0], may_copy=True)

    def _member(self, cursor: Cursor) -> Value | Place:
        if kind(cursor.referenced) != "FIELD_DECL":
            return self.named(cursor)
        field = cursor.referenced
        place = functools.reduce(self.places.member, c_types.path_to(field), self.owner(cursor))
        if c_types.is_reference(type_of(field)):
            return self.target_of(self.places.read(place, type_of(field)))
        return place

    def _subscript(self, cursor: Cursor) -> Place:
        pointer, index = sorted(
            map(self.value, children(cursor)), key=lambda x: not isinstance(x, Pointer)
        )
        return self.target_of(self._moved(pointer, index, type_of(cursor)))

    @staticmethod
    def _moved(pointer: Pointer, steps: Expression, pointee: CType) -> Pointer:
        if is_constant(steps, 0):
            return pointer
        return as_address(pointer).moved(steps, max(pointee.get_size(), 1))

    def _unary(self, cursor: Cursor) -> Value | Place:
        (symbol, is_postfix), (operand,) = libclang.unary_operator(cursor), children(cursor)
        type = type_of(operand)
        if symbol in "&*" and c_types.is_callable(type) and not c_types.is_lambda(type):
            return self.value(operand)
        if symbol == "&":
            return address_of(self.place(operand))
        if symbol == "*":
            return self.target_of(self.value(operand))
        if symbol in ("++", "--"):
            place = self.place(operand)
            old = self.places.read(place, type)
            result = self._held(old, type) if is_postfix else place
            new = self._arithmetic(symbol[0], old, constant(1, INT), type)
            self.places.write(place, type, _held_as(new, type))
            return result
        if symbol == "+":
            return self.value(operand)
        if symbol not in _UNARY:
            raise Unsupported(f"the operator {symbol} is not supported")
        return self.builder.apply(_UNARY[symbol], self.value(operand))

    def _held(self, value: Any, type: CType) -> Value:
        if isinstance(value, Expression):
            return self.builder.held(value)
        if isinstance(value, Pointer):
            return self.places.held(value)
        return self.places.read(self.holding("value", type, value), type)

    def _binary(self, cursor: Cursor) -> Value | Place:
        symbol = libclang.binary_operator(cursor)
        if symbol == "=":
            return self._assignment(cursor)
        if symbol == ",":
            self.evaluate(children(cursor)[0])
            return self.evaluate(children(cursor)[1])
        # A long sum leans to the left, and would be too deep for recursion.
        chain = []
        while kind(cursor) == "BINARY_OPERATOR" and libclang.binary_operator(cursor) in _BINARY:
            chain.append((cursor, *children(cursor)))
            cursor = chain[-1][1]
        if not chain:
            raise Unsupported(f"the operator {symbol} is not supported")
        value = self.value(cursor)
        for operation, left, right in reversed(chain):
            with self.at(operation):
                if (symbol := libclang.binary_operator(operation)) in ("&&", "||"):
                    value = self._short_circuit(_BINARY[symbol], value, right)
                else:
                    pointer = left if isinstance(value, Pointer) else right
                    value = self._arithmetic(symbol, value, self.value(right), type_of(pointer))
                value = self.bounded(_held_as(value, type_of(operation)))
        return value

    def _short_circuit(self, op: str, left: Expression, right: Cursor) -> Expression:
        block, value = self.builder.apart(lambda: self.condition(right))
        if not block.body:
            return self.builder.apply(op, left, value)
        self.builder.assign(result := self.builder.temporary("holds", BOOL), left)
        with self.builder.inside(block):
            self.builder.assign(result, value)
        is_open = result if op == "and" else apply("not", result)
        self.builder.branch(is_open, block, self.builder.apart(lambda: None)[0])
        return result

    def _arithmetic(self, symbol: str, a: Any, b: Any, pointer_type: CType) -> Any:
        op = _BINARY[symbol]
        if isinstance(a, Pointer) or isinstance(b, Pointer):
            return self._pointer_arithmetic(op, a, b, pointer_type)
        type = _promoted(a.type) if op.startswith("shift") else _common_type(a.type, b.type)
        a, b = cast(a, type), cast(b, type)
        if op in ("divide", "remainder") and type.kind != "f" and cast(b, BOOL) != TRUE:
            self.builder.emit(Require(cast(b, BOOL), f"{self.site} divides an integer by zero"))
        return self.builder.apply(op, a, b)

    def _pointer_arithmetic(self, op: str, a: Any, b: Any, type: CType) -> Any:
        if op in ("equal", "not_equal"):
            return are_equal(a, b) if op == "equal" else apply("not", are_equal(a, b))
        if isinstance(a, Pointer) and isinstance(b, Pointer):
            unit, *offsets = offsets_of(a, b)
            result = apply(op, *offsets)
            stride = constant(max(c_types.pointee(type).get_size() // unit, 1), LONG)
            return apply("divide", result, stride) if op == "subtract" else result
        pointer, steps = (a, b) if isinstance(a, Pointer) else (b, a)
        if op == "subtract":
            steps = apply("negative", cast(steps, LONG))
        return self._moved(pointer, steps, c_types.pointee(type))

    def assign(self, left: Cursor, right: Cursor, symbol: str = "") -> Place:
        """The right side goes first."""
        value, type = self.value(right), type_of(left)
        block, place = self.builder.apart(lambda: self.place(left), deeper=0)
        if block.body:
            value = self._held(value, type_of(right))
            self.builder.splice(block)
        if symbol:
            value = _held_as(
                self._arithmetic(symbol, self.places.read(place, type), value, type), type
            )
        self.places.write(place, type, value)
        return place

    def _assignment(self, cursor: Cursor) -> Place:
        left, right = children(cursor)
        return self.assign(left, right, libclang.binary_operator(cursor).removesuffix("="))

    def _conditional(self, cursor: Cursor) -> Value | Place:
        test, *sides = children(cursor)
        condition, type = self.condition(test), type_of(cursor)
        lower = self.evaluate if kind(type) == "VOID" else self.value
        yes, no = (functools.partial(lower, side) for side in sides)
        if isinstance(condition, Constant):
            return yes() if condition.value else no()
        if kind(type) == "VOID":
            self.builder.branch_to(condition, yes, no)
            return None
        return self.places.chosen(condition, type, self.site, yes, no)
