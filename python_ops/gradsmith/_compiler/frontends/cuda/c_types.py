"""C++ types, as the loops see them. Memory holds one type of scalar, and offsets count those."""

import numpy as np

from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, kind
from gradsmith._compiler.frontends.cuda.source import Unsupported
from gradsmith._compiler.loops.operators import Type

_KINDS = {
    "BOOL": "b",
    **dict.fromkeys(["CHAR_S", "SCHAR", "SHORT", "INT", "LONG", "LONGLONG"], "i"),
    **dict.fromkeys(["CHAR_U", "UCHAR", "USHORT", "UINT", "ULONG", "ULONGLONG"], "u"),
    **dict.fromkeys(["FLOAT", "DOUBLE"], "f"),
}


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


def is_struct(type: CType) -> bool:
    return kind(type) == "RECORD"


def is_scalar(type: CType) -> bool:
    return kind(type) in _KINDS or kind(type) == "ENUM"


def scalar(type: CType) -> Type:
    if kind(type) == "ENUM":
        return scalar(type.get_declaration().enum_type.get_canonical())
    if kind(type) not in _KINDS:
        raise Unsupported(f"the type {type.spelling} is not supported here")
    return np.dtype(f"{_KINDS[kind(type)]}{type.get_size()}")


def fields(type: CType) -> list[Cursor]:
    declaration, found = type.get_declaration(), list(type.get_fields())
    if (
        not type.is_pod()
        or kind(declaration) == "UNION_DECL"
        or any(kind(x) == "CXX_BASE_SPECIFIER" for x in declaration.get_children())
        or any(field.is_bitfield() or not field.spelling.isidentifier() for field in found)
    ):
        raise Unsupported(
            f"{type.spelling} is no plain struct. Constructors, default values, bases, unions and "
            "bit fields are not supported"
        )
    return found


def element(type: CType) -> Type:
    """The one type of scalar that it is made of."""
    if is_array(type):
        return element(type.element_type)
    if is_pointer(type):
        raise Unsupported(f"an array of {type.spelling}, or a pointer to one, is not supported")
    if not is_struct(type):
        return scalar(type)
    found = {element(type_of(field)) for field in fields(type)}
    if len(found) != 1:
        raise Unsupported(f"{type.spelling} cannot lie in memory: its fields must share one type")
    return found.pop()


def length(type: CType) -> int:
    """In scalars."""
    return type.get_size() // element(type).itemsize
