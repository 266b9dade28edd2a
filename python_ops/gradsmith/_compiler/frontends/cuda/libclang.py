"""libclang, with the calls that its Python bindings leave out."""

import ctypes
import functools
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from clang import cindex

Cursor: TypeAlias = Any
CType: TypeAlias = Any

_HANDLE, _STRING = ctypes.c_void_p, cindex._CXString
_SIGNATURES = {
    "getCursorBinaryOperatorKind": (ctypes.c_int, cindex.Cursor),
    "getBinaryOperatorKindSpelling": (_STRING, ctypes.c_int),
    "getCursorUnaryOperatorKind": (ctypes.c_int, cindex.Cursor),
    "getUnaryOperatorKindSpelling": (_STRING, ctypes.c_int),
    "getCursorPrettyPrinted": (_STRING, cindex.Cursor, _HANDLE),
    "isInvalidDeclaration": (ctypes.c_uint, cindex.Cursor),
    "Cursor_getVarDeclInitializer": (cindex.Cursor, cindex.Cursor),
    "Cursor_hasVarDeclGlobalStorage": (ctypes.c_int, cindex.Cursor),
    "Cursor_isAnonymousRecordDecl": (ctypes.c_uint, cindex.Cursor),
    "getSpecializedCursorTemplate": (cindex.Cursor, cindex.Cursor),
    "getTemplateCursorKind": (ctypes.c_int, cindex.Cursor),
    "Cursor_Evaluate": (_HANDLE, cindex.Cursor),
    "EvalResult_getKind": (ctypes.c_int, _HANDLE),
    "EvalResult_getAsLongLong": (ctypes.c_longlong, _HANDLE),
    "EvalResult_getAsDouble": (ctypes.c_double, _HANDLE),
    "EvalResult_dispose": (None, _HANDLE),
}
_GETTERS = {1: "EvalResult_getAsLongLong", 2: "EvalResult_getAsDouble"}
_POSTFIX_OPERATORS = (1, 2)
# Without this, a missing include would stop the instantiation of templates.
_KEEP_GOING = 0x200


@functools.cache
def _function(name: str) -> Any:
    result, *arguments = _SIGNATURES[name]
    return ctypes.CFUNCTYPE(result, *arguments)((f"clang_{name}", cindex.conf.lib))


def _call(name: str, *arguments: Any) -> Any:
    result = _function(name)(*arguments)
    return _STRING.from_result(result) if isinstance(result, _STRING) else result


def parse(files: list[tuple[str, bytes]], arguments: list[str]) -> Any:
    """The first of these files, each of which is a name and its text."""
    options = cindex.TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD | _KEEP_GOING
    return cindex.Index.create().parse(files[0][0], arguments, files, options)


def kind(thing: Cursor | CType) -> str:
    try:
        return thing.kind.name
    except ValueError:  # The bindings do not know every kind that the library has.
        return "UNKNOWN"


def children(cursor: Cursor) -> list[Cursor]:
    """Without attributes, and without the names of types and namespaces."""
    return [x for x in cursor.get_children() if not kind(x).endswith(("_REF", "_ATTR"))]


def members(record: Cursor) -> list[Cursor]:
    return [x for x in children(record) if not is_expression(x)]


def is_expression(cursor: Cursor) -> bool:
    return kind(cursor) != "UNKNOWN" and cursor.kind.is_expression()


def name_of(cursor: Cursor) -> str:
    name = re.sub(r"\W", "_", cursor.spelling)[:60]
    return name if name.isidentifier() else "unnamed"


def descendants(cursor: Cursor) -> Iterator[Cursor]:
    """In the order of the source."""
    pending = [cursor]
    while pending:
        yield (current := pending.pop())
        pending += reversed(list(current.get_children()))


def tokens(cursor: Cursor) -> Iterator[Any]:
    """Its own extent would give none if it begins with a macro, as `__device__` is."""
    unit, ends = cursor.translation_unit, (cursor.extent.start, cursor.extent.end)
    in_file = (cindex.SourceLocation.from_offset(unit, x.file, x.offset) for x in ends)
    return unit.get_tokens(extent=cindex.SourceRange.from_locations(*in_file))


def has_attribute(cursor: Cursor, attribute: str) -> bool:
    return any(kind(x) == f"CUDA{attribute.upper()}_ATTR" for x in cursor.get_children())


def identity(cursor: Cursor) -> tuple[int, int]:
    """A key for it. Cursors themselves cannot be hashed."""
    return cursor.hash, cursor.location.offset


def binary_operator(cursor: Cursor) -> str:
    return _call("getBinaryOperatorKindSpelling", _call("getCursorBinaryOperatorKind", cursor))


def unary_operator(cursor: Cursor) -> tuple[str, bool]:
    """Its symbol, and whether that follows its operand."""
    number = _call("getCursorUnaryOperatorKind", cursor)
    return _call("getUnaryOperatorKindSpelling", number), number in _POSTFIX_OPERATORS


def printed(declaration: Cursor) -> str:
    """With all macros expanded."""
    return _call("getCursorPrettyPrinted", declaration, None)


def is_invalid(declaration: Cursor) -> bool:
    return bool(_call("isInvalidDeclaration", declaration))


def is_nameless_record(declaration: Cursor) -> bool:
    """Whether its members count as those of the struct around it."""
    return bool(_call("Cursor_isAnonymousRecordDecl", declaration))


def is_constructor_template(member: Cursor) -> bool:
    return _call("getTemplateCursorKind", member) == cindex.CursorKind.CONSTRUCTOR.value


def template_of(declaration: Cursor) -> Cursor | None:
    found = _call("getSpecializedCursorTemplate", declaration)
    return cindex.Cursor.from_result(found, None, [declaration])


def is_static(variable: Cursor) -> bool:
    return _call("Cursor_hasVarDeclGlobalStorage", variable) == 1


def initializer(variable: Cursor) -> Cursor | None:
    found = _call("Cursor_getVarDeclInitializer", variable)
    return cindex.Cursor.from_result(found, None, [variable])


def evaluated(cursor: Cursor) -> int | float | None:
    """The value of a constant. Side effects are passed over, so this must have none."""
    if not (result := _call("Cursor_Evaluate", cursor)):
        return None
    getter = _GETTERS.get(_call("EvalResult_getKind", result))
    value = _call(getter, result) if getter else None
    _call("EvalResult_dispose", result)
    return value
