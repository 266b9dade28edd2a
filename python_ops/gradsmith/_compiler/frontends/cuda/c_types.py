"""C++ types, as the loops see them."""

import math
import re

import numpy as np

from gradsmith._compiler.frontends.cuda import libclang
from gradsmith._compiler.frontends.cuda.bits import BFLOAT, HALF, Scalar
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, kind
from gradsmith._compiler.frontends.cuda.refusals import Unsupported
from gradsmith._compiler.loops.operators import Type

POINTER_SIZE = 8

_KINDS = {
    "BOOL": "b",
    **dict.fromkeys(["CHAR_S", "SCHAR", "SHORT", "INT", "LONG", "LONGLONG"], "i"),
    **dict.fromkeys(["CHAR_U", "UCHAR", "USHORT", "UINT", "ULONG", "ULONGLONG"], "u"),
    **dict.fromkeys(["FLOAT", "DOUBLE"], "f"),
}
# The prelude names these `__half` and `__nv_bfloat16`.
_NARROW_REALS = {"__fp16": HALF, "__bf16": BFLOAT}
# `x(other.x)` or `this->x = other.x;`, and what is left of a method that does no more.
_COPIED = re.compile(r"(?:this->)?(\w+)(?:[({]| = )\w+\.\1[)};]")
_EMPTY = re.compile(r"(?:[\s:,{}]|noexcept|return \*this;)*")
_ATTRIBUTE = re.compile(r"__attribute__\(\(\w+\)\)")


def type_of(cursor: Cursor) -> CType:
    return cursor.type.get_canonical()


def is_pointer(type: CType) -> bool:
    return kind(type) in ("POINTER", "NULLPTR")


def is_reference(type: CType) -> bool:
    return kind(type) in ("LVALUEREFERENCE", "RVALUEREFERENCE")


def is_array(type: CType) -> bool:
    return kind(type) in ("CONSTANTARRAY", "INCOMPLETEARRAY")


def pointee(type: CType) -> CType:
    """A parameter that is declared as an array keeps that type here, though it is a pointer."""
    return type.element_type if is_array(type) else type.get_pointee()


def referred(type: CType) -> CType:
    return type.get_pointee() if is_reference(type) else type


def is_lambda(type: CType) -> bool:
    return kind(type) == "RECORD" and type.get_declaration().spelling.startswith("(lambda at")


def is_callable(type: CType) -> bool:
    """A lambda, a function, or a pointer to a function."""
    return is_lambda(type) or "FUNCTIONPROTO" in (kind(type), kind(type.get_pointee()))


def is_struct(type: CType) -> bool:
    return kind(type) == "RECORD" and not is_lambda(type)


def is_union(type: CType) -> bool:
    return kind(type) == "RECORD" and kind(type.get_declaration()) == "UNION_DECL"


def is_held_as_pointer(type: CType) -> bool:
    return is_pointer(type) or is_reference(type) or is_callable(type)


def _narrow_real(type: CType) -> Scalar | None:
    is_candidate = kind(type) in ("HALF", "UNEXPOSED")
    return _NARROW_REALS.get(type.spelling.split()[-1]) if is_candidate else None


def is_scalar(type: CType) -> bool:
    return kind(type) in _KINDS or kind(type) == "ENUM" or _narrow_real(type) is not None


def stored(type: CType) -> Scalar:
    if kind(type) == "ENUM":
        return stored(type.get_declaration().enum_type.get_canonical())
    if kind(type) in _KINDS:
        return Scalar.of(np.dtype(f"{_KINDS[kind(type)]}{type.get_size()}"))
    if narrow := _narrow_real(type):
        return narrow
    raise Unsupported(f"the type {type.spelling} is not supported here")


def scalar(type: CType) -> Type:
    return stored(type).type


def declared_members(type: CType) -> list[Cursor]:
    """libclang shows none for an instance of a template, so then they are the template's."""
    declaration = type.get_declaration()
    own = libclang.members(declaration)
    return own or libclang.members(libclang.template_of(declaration) or declaration)


def fields(type: CType) -> list[Cursor]:
    found = list(type.get_fields())
    for member in [*declared_members(type), *found]:
        if trouble := _trouble_with(member):
            raise Unsupported(f"{type.spelling} has {trouble}, which is not supported")
    return found


def _trouble_with(member: Cursor) -> str | None:
    name = kind(member)
    if name == "CXX_BASE_SPECIFIER":
        return "a base class"
    if name == "FIELD_DECL" and member.is_bitfield():
        return "a bit field"
    if name in ("CXX_METHOD", "DESTRUCTOR") and member.is_virtual_method():
        return "a virtual method"
    if name == "DESTRUCTOR" and any(libclang.children(x) for x in libclang.children(member)):
        return "a destructor that does something"
    return None


def path_to(field: Cursor) -> list[Cursor]:
    """The nameless unions and structs that it lies in, from the outside in, and then itself."""
    record = field.semantic_parent
    if not libclang.is_nameless_record(record):
        return [field]
    outer = record.semantic_parent.type.get_fields()
    return [*path_to(next(x for x in outer if type_of(x).get_declaration() == record)), field]


def default_of(field: Cursor) -> Cursor | None:
    """The initializer in its declaration."""
    parts = libclang.children(field)
    is_given = parts and re.search(r"(=.*|\})$", libclang.printed(field), re.DOTALL)
    return parts[-1] if is_given and libclang.is_expression(parts[-1]) else None


def _is_written_out(method: Cursor) -> bool:
    return not (method.is_default_method() or method.is_deleted_method())


def constructors(type: CType) -> list[Cursor]:
    """The constructors that the source writes out."""
    members = declared_members(type) if is_struct(type) else []
    declared = (
        x for x in members if kind(x) == "CONSTRUCTOR" or libclang.is_constructor_template(x)
    )
    return list(filter(_is_written_out, declared))


def is_copying(method: Cursor) -> bool:
    if kind(method) == "CONSTRUCTOR":
        return method.is_copy_constructor() or method.is_move_constructor()
    return kind(method) == "CXX_METHOD" and method.is_copy_assignment_operator_method()


def _is_memberwise(method: Cursor, type: CType) -> bool:
    text = _ATTRIBUTE.sub("", libclang.printed(method.get_definition() or method)).partition(")")[2]
    is_whole = sorted(_COPIED.findall(text)) == sorted(x.spelling for x in fields(type))
    return is_whole and bool(_EMPTY.fullmatch(_COPIED.sub("", text)))


def check_plain_copy(type: CType, only_members: bool = False) -> None:
    """libclang does not show where the compiler calls a struct's own way of copying."""
    if is_array(type):
        return check_plain_copy(type.element_type)
    if not is_struct(type):
        return None
    for method in [] if only_members else filter(is_copying, declared_members(type)):
        if _is_written_out(method) and not _is_memberwise(method, type):
            raise Unsupported(
                f"here {type.spelling} would be copied in its own way, which is not supported"
            )
    for field in fields(type):
        check_plain_copy(type_of(field))


def starts_blank(type: CType) -> bool:
    """Whether making one without arguments runs no code."""
    if is_array(type):
        return starts_blank(type.element_type)
    if not is_struct(type):
        return True
    is_plain = (not default_of(x) and starts_blank(type_of(x)) for x in fields(type))
    return not constructors(type) and all(is_plain)


def leaf_types(type: CType) -> list[CType]:
    """The numbers and pointers in it. An array counts as one element."""
    if is_array(type):
        return leaf_types(type.element_type)
    if is_struct(type):
        return [leaf for field in fields(type) for leaf in leaf_types(type_of(field))]
    return [] if kind(type) == "VOID" else [type]


def scalars_in(type: CType) -> list[Scalar]:
    return list(dict.fromkeys(stored(x) for x in leaf_types(type) if not is_held_as_pointer(x)))


def holds_union(type: CType) -> bool:
    if is_array(type):
        return holds_union(type.element_type)
    return is_union(type) or (
        is_struct(type) and any(holds_union(type_of(x)) for x in fields(type))
    )


def unit(type: CType) -> int:
    """How many bytes an offset counts, in a pointer to this type."""
    sizes = [POINTER_SIZE if is_held_as_pointer(x) else x.get_size() for x in leaf_types(type)]
    return math.gcd(*sizes, max(type.get_size(), 0)) if sizes else 1
