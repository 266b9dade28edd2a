"""Scalar expressions over loop variables: what a graph is lowered to. `builder` makes them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from gradsmith._compiler.graph.axes import SHORT

# An index is a position in a buffer. Effects, matrices and selections are of the kind "other".
Kind: TypeAlias = Literal["real", "int", "bool", "index", "other"]


class Dynamic(NamedTuple):
    """A length that is given at run time."""

    number: int

    def __str__(self) -> str:
        return f"n{self.number}"


# The length of an axis in compiled code.
Extent: TypeAlias = int | Dynamic


class VariableInfo(NamedTuple):
    # It counts up to the product of these.
    extents: tuple[Extent, ...]
    # "outer" for a statement's loop, "inner" for one inside an expression, "probe" for a binary
    # search, "serial" for one whose steps must run in order, and "segment" for the number of the
    # segment of a sweep.
    role: str
    # Tells apart variables that are alike otherwise.
    number: int


class LoopInfo(NamedTuple):
    # The formula by which a fold combines two values.
    combiner: str = ""
    # How many values a selection keeps, and whether those are the largest.
    top_k: tuple[int, bool] = (0, False)
    # The number of the graph's node, if that could get a buffer in place of this loop.
    node: int | None = None
    # Whether a selection visits only the chunks that schedule/searches.py has shortlisted.
    # Its last arguments are then the address of their extremes, and the loop over its rows.
    shortlist: bool = False
    # Whether a sum's terms are added in the one order that ops_cc/loops/common.h lays down.
    is_ordered: bool = False


# A loop's arguments are its variable, its body and its guard. It does nothing in the lanes where
# the guard does not hold, and may be skipped if that holds in none.
LOOPS = ("for", "fold", "select", "search")
# Their first argument is an index into the buffer that is their data, until schedule/flattening.py
# makes an offset of it.
ACCESSES = ("load", "store", "accumulate", "update")


@dataclasses.dataclass(eq=False, slots=True)
class Expr:
    """schedule/verifier.py lists the ops, with the kinds of their arguments and their data."""

    number: int
    op: str
    kind: Kind
    args: tuple["Expr", ...]
    # What is no expression: a constant's value, a formula's name, a buffer, or one of the above.
    data: Any
    # The variables that it depends on.
    free: frozenset["Expr"]
    # Whether it must be computed just as it stands (see graph/decisions.py).
    is_pinned: bool = False

    def __hash__(self) -> int:
        return self.number  # So that sets, and with them the code, come out the same in every run.

    @property
    def extents(self) -> tuple[Extent, ...]:
        """The extents that a variable counts through."""
        return self.data.extents

    @property
    def is_long(self) -> bool:
        """Whether a variable has too many steps to unroll."""
        return any(isinstance(extent, Dynamic) or extent > SHORT for extent in self.extents)

    @property
    def is_serial(self) -> bool:
        """Whether a variable's steps must run in order."""
        return self.data.role == "serial"


def split_constant(expr: Expr) -> tuple[Any, int]:
    """The rest of a sum, or None, and its constant."""
    if expr.op == "constant":
        return None, expr.data
    if expr.op == "plus" and expr.args[1].op == "constant":
        return expr.args[0], expr.args[1].data
    return expr, 0


def operands(expr: Expr) -> Sequence[Expr]:
    """Its arguments, less the constant in an offset, which goes into the address."""
    if expr.op not in ACCESSES:
        return expr.args
    return [*filter(None, split_constant(expr.args[0])[:1]), *expr.args[1:]]


class _HasNumber(Protocol):
    number: int


Numbered = TypeVar("Numbered", bound=_HasNumber)


def reachable(
    roots: Iterable[Numbered], children: Callable[[Any], Iterable[Numbered]] = lambda x: x.args
) -> list[Numbered]:
    """The roots and all below them, in the order in which they were made. It takes nodes too."""
    found, pending = set(), list(roots)
    while pending:
        expr = pending.pop()
        if expr not in found:
            found.add(expr)
            pending.extend(children(expr))
    return sorted(found, key=lambda expr: expr.number)


def pin(root: Expr) -> None:
    for expr in reachable([root], lambda x: () if x.is_pinned else x.args):
        expr.is_pinned = True
