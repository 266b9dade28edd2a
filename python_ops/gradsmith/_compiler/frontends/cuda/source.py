"""Parses a file, finds its kernel, and decides which of its errors matter."""

import collections
import functools
import itertools
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gradsmith._compiler.frontends.cuda import libclang
from gradsmith._compiler.frontends.cuda.libclang import Cursor, kind
from gradsmith._compiler.frontends.cuda.refusals import Refusals

_PRELUDE = pathlib.Path(__file__).with_name("prelude")
_DEFINES = str(_PRELUDE / "defines")

_ARGUMENTS = [
    *("-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_75", "-std=c++17", "-fno-builtin"),
    *("-nocudainc", "-nocudalib", "-nostdinc", "-include", str(_PRELUDE / "all.cuh")),
    *("-Xclang", "-fnative-half-type", "-Xclang", "-fnative-half-arguments-and-returns"),
    *("-ferror-limit=0", "-fno-spell-checking", "-w", "-Wno-c++11-narrowing", "-Wno-register"),
]
_ERROR = 3
_SCOPES = ("NAMESPACE", "LINKAGE_SPEC", "UNEXPOSED_DECL")
_FUNCTIONS = (
    "FUNCTION_DECL",
    "FUNCTION_TEMPLATE",
    "CXX_METHOD",
    "CONSTRUCTOR",
    "DESTRUCTOR",
    "CONVERSION_FUNCTION",
)
_INSTANCE = "gradsmith_instance"


def is_users(thing: Any) -> bool:
    """Whether a cursor or a diagnostic lies in the user's source."""
    file = thing.location.file
    return file is not None and not file.name.startswith(str(_PRELUDE))


def _qualified_name(cursor: Cursor) -> str:
    names = []
    while kind(cursor) != "TRANSLATION_UNIT":
        names += [cursor.spelling] if cursor.spelling else []
        cursor = cursor.semantic_parent
    return "::".join(reversed(names))


def _contains(cursor: Cursor, location: Any) -> bool:
    start, end = cursor.extent.start, cursor.extent.end
    return str(start.file) == str(location.file) and start.offset <= location.offset <= end.offset


class Source:
    """A parsed file. Errors in it are passed over until something that the kernel uses has one."""

    def __init__(self, file: str, text: bytes, defines: Mapping[str, str]) -> None:
        self._file, self._text, self._defines = file, text, defines
        self._parse(hidden=[])
        if taken := self._names_taken():
            self._parse(hidden=sorted(taken))

    def _parse(self, hidden: list[str]) -> None:
        """The prelude's own things of the `hidden` names get other names."""
        options = [f"-D{name}=__gs_hidden_{name}" for name in hidden]
        # After the prelude, which the user's macros must not change.
        macros = "".join(f"#undef {name}\n" for name in [*hidden, *self._defines])
        macros += "".join(f"#define {name} {value}\n\n" for name, value in self._defines.items())
        files = [(self._file, self._text), (_DEFINES, macros.encode(errors="replace"))]
        self._unit = libclang.parse(files, [*_ARGUMENTS, "-include", _DEFINES, *options])
        errors = (error for error in self._unit.diagnostics if error.severity >= _ERROR)
        self._errors = [error for error in errors if not error.spelling.endswith("file not found")]

    def _names_taken(self) -> set[str]:
        """The prelude's names that the source declares anew, for more than the host."""
        clashes = (
            error.location
            for error in filter(is_users, self._errors)
            if not error.spelling.startswith("__host__ function")
            if any(x.spelling.startswith("previous") and not is_users(x) for x in error.children)
        )
        words = (re.match(rb"[A-Za-z_]\w*", self._line_at(x)[x.column - 1 :]) for x in clashes)
        return {word[0].decode() for word in words if word}

    def site(self, location: Any) -> str:
        name = str(location.file)
        included = "" if name == self._file else f" of {pathlib.Path(name).name!r:.100}"
        return f"line {location.line}{included}"

    def _line_at(self, location: Any) -> bytes:
        name = location.file.name
        text = self._text if name == self._file else pathlib.Path(name).read_bytes()
        return b"".join(text.splitlines()[location.line - 1 : location.line])

    def quoted(self, location: Any, message: str) -> str:
        if location.file is None:
            return message
        line = self._line_at(location).decode(errors="replace").strip()[:200]
        return f"{self.site(location)}, column {location.column}: {message}\n  {line}"

    def error(self, location: Any, message: str) -> ValueError:
        return ValueError(self.quoted(location, message))

    def _declarations(self, scope: Cursor) -> Iterator[Cursor]:
        for cursor in filter(is_users, scope.get_children()):
            yield from self._declarations(cursor) if kind(cursor) in _SCOPES else [cursor]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Cursor]]:
        found = collections.defaultdict(list)
        for cursor in self._declarations(self._unit.cursor):
            if kind(cursor) not in ("MACRO_INSTANTIATION", "INCLUSION_DIRECTIVE"):
                members = cursor.get_children() if kind(cursor) == "ENUM_DECL" else []
                for named in [cursor, *members]:
                    found[named.spelling].append(cursor)
        return dict(found)

    def kernel(self, entry: str | None, template_args: Sequence[str]) -> tuple["Source", Cursor]:
        """Its definition, which for a template lies in another parse of the source."""
        name, found = self._candidates(entry)
        templates = [cursor for cursor in found if kind(cursor) == "FUNCTION_TEMPLATE"]
        if templates:
            return self._instance(name, templates[0], template_args)
        if template_args:
            raise self.error(
                found[0].location, f"{name} is no template, so it takes no template_args"
            )
        definitions = [cursor for cursor in found if cursor.is_definition()]
        if len(definitions) != 1:
            self._check(*found)
            trouble = "is overloaded; give each form a name" if definitions else "has no body"
            raise self.error(found[-1].location, f"{name} {trouble}")
        return self, definitions[0]

    def _candidates(self, entry: str | None) -> tuple[str, list[Cursor]]:
        kernels = collections.defaultdict(list)
        for cursor in self._declarations(self._unit.cursor):
            if kind(cursor) in _FUNCTIONS and libclang.has_attribute(cursor, "global"):
                kernels[_qualified_name(cursor)].append(cursor)
        suffix = "::" + entry.removeprefix("::") if entry else ""
        chosen = [x for x in kernels if x == entry]
        chosen = chosen or [x for x in kernels if f"::{x}".endswith(suffix)]
        if len(chosen) == 1:
            return chosen[0], kernels[chosen[0]]
        if chosen:
            raise ValueError(f"choose one of the kernels {', '.join(chosen)} with entry=")
        message = f"there is no __global__ function{f' named {entry}' * bool(entry)}"
        if kernels:
            raise ValueError(f"{message}; the source has {', '.join(kernels)}")
        if self._errors:
            first = self._errors[0]
            raise self.error(first.location, f"{first.spelling} (and {message})")
        raise ValueError(f"{message}. To read a file, pass a pathlib.Path")

    def _instance(
        self, name: str, template: Cursor, args: Sequence[str]
    ) -> tuple["Source", Cursor]:
        spelled = f"{name}<{', '.join(args)}>"
        line = f"\n\nauto* const {_INSTANCE} = &::{spelled};\n"
        source = Source(self._file, self._text + line.encode(), self._defines)
        for holder in source._by_name.get(_INSTANCE, []):
            for cursor in libclang.descendants(holder):
                function = cursor.referenced if kind(cursor) == "DECL_REF_EXPR" else None
                if function is not None and kind(function) == "FUNCTION_DECL":
                    source._check(holder)
                    return source, function.get_definition() or function
        self._check(template)
        names = [x.spelling for x in template.get_children() if kind(x).endswith("_PARAMETER")]
        raise self.error(
            template.location,
            f"{spelled} cannot be instantiated; template_args must give {', '.join(names)}",
        )

    def _check(self, *declarations: Cursor) -> None:
        refusals = Refusals()
        for declaration in declarations:
            for location, message in self.errors_in(declaration):
                refusals.add(location or declaration.location, message)
        if refusals:
            raise refusals.error(self.quoted)

    def errors_in(self, declaration: Cursor) -> Iterator[tuple[Any, str]]:
        """The errors in it, or in a type, constant or macro that it names.

        Clang goes on after an error with a guess, such as `int` or an empty body, and says nothing
        more where that is used. Macros hide such uses from the tree, so this goes by words. An
        error in the prelude comes without its place.
        """
        pending, seen = [declaration] if self._errors else [], set()
        while pending:
            if libclang.identity(cursor := pending.pop()) in seen:
                continue
            seen.add(libclang.identity(cursor))
            for error in self._own_errors(cursor):
                unknown = re.search("undeclared identifier|unknown type name", error.spelling)
                hint = ". If it comes from a header, define it in the source or in defines="
                yield (
                    error.location if is_users(error) else None,
                    error.spelling + hint * bool(unknown),
                )
            for word in self._words(cursor) if is_users(cursor) else []:
                for named in (declarations := self._by_name.get(word, [])):
                    # A function is checked when it is called. Its broken overloads do no harm.
                    if kind(named) not in _FUNCTIONS or all(map(self._is_lost, declarations)):
                        pending.append(named)

    def _is_lost(self, function: Cursor) -> bool:
        return libclang.is_invalid(function) and libclang.has_attribute(function, "device")

    def _own_errors(self, cursor: Cursor) -> Iterator[Any]:
        is_function = kind(cursor) in _FUNCTIONS
        methods = [] if is_function else [x for x in cursor.get_children() if kind(x) in _FUNCTIONS]
        for error in self._errors:
            if _contains(cursor, error.location) and not any(
                _contains(method, error.location) for method in methods
            ):
                yield error

    @staticmethod
    def _words(cursor: Cursor) -> list[str]:
        """The words that may name something outside it."""
        own = {
            x.spelling for x in libclang.descendants(cursor) if kind(x) in ("VAR_DECL", "PARM_DECL")
        }
        # Not comments or strings, whose text need not be UTF-8.
        tokens = [x for x in libclang.tokens(cursor) if kind(x) in ("IDENTIFIER", "PUNCTUATION")]
        words = ["", *(token.spelling for token in tokens)]
        free = (b for a, b in itertools.pairwise(words) if a not in (".", "->"))
        return [word for word in dict.fromkeys(free) if word not in own]
