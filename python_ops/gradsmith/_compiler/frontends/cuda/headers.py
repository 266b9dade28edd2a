"""What libclang's tree leaves out of a function, taken from its text with the macros expanded.

The tree lists only those parts of `for (a; b; c)` and `if (a; b)` that are there, and so does not
tell which they are.
"""

import re

from gradsmith._compiler.frontends.cuda import libclang
from gradsmith._compiler.frontends.cuda.builder import check_statement_count
from gradsmith._compiler.frontends.cuda.libclang import Cursor, kind
from gradsmith._compiler.frontends.cuda.refusals import Consequence

_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_OPENING = re.compile(r"\b(?:for|if|if constexpr) \(")
_MARKS = re.compile(r"[();]")


def headers(function: Cursor) -> dict[tuple[int, int], list[bool]]:
    """For each `for` and `if`: which of the parts between its semicolons are there."""
    text = _QUOTED.sub("0", libclang.printed(function))
    text = text[text.find("{") :]
    check_statement_count(text.count(";"))  # Now, because walking the tree is slow.
    parts = [_parts(text, opening.end()) for opening in _OPENING.finditer(text)]
    if not parts:
        return {}
    kinds = ("FOR_STMT", "CXX_FOR_RANGE_STMT", "IF_STMT")
    statements = [cursor for cursor in libclang.descendants(function) if kind(cursor) in kinds]
    if len(parts) != len(statements):
        raise Consequence(f"the loops and branches of {function.spelling} cannot be made out")
    return dict(zip(map(libclang.identity, statements), parts, strict=True))


def _parts(text: str, start: int) -> list[bool]:
    present, depth = [], 0
    for mark in _MARKS.finditer(text, start):
        depth += {"(": 1, ")": -1, ";": 0}[mark[0]]
        if depth < 0 or (depth == 0 and mark[0] == ";"):
            present.append(bool(text[start : mark.start()].strip()))
            start = mark.end()
        if depth < 0:
            break
    return present
