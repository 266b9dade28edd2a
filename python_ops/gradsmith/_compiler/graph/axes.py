"""The axes of a kernel's values, and what its operations reveal about their lengths."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A last axis this short is compiled in, and loops over so few steps are unrolled.
SHORT = 16
MAX_LENGTH = 2**63 - 1

Lengths = Sequence[int | None]


class Symbol(NamedTuple):
    """An unknown length: what those of the sources broadcast to, plus an offset."""

    sources: frozenset[object]
    offset: int

    @property
    def parts(self) -> frozenset[object]:
        return frozenset([self]) if self.offset else self.sources


class Axis:
    """An axis, with its length in the call at hand, if that is known.

    Axes that must be equal are joined. The code holds for any length of theirs between `least` and
    `most`, unless one of them has been fixed.

    A join of unknown lengths is only a guess at the usual call: either may turn out to be 1, and
    the graph is then read anew. What must hold for every call is asked of `known` and `is_surely`.
    """

    __slots__ = ("_parent", "fixed", "is_guessed", "least", "length", "most", "origin", "symbol")

    def __init__(self, length: int | None, fixed: bool = False) -> None:
        self.length = length
        self.fixed = fixed
        self.least, self.most = 0, MAX_LENGTH
        # The relation that it came from, unless it is joined to an axis that is given.
        self.origin: Relation | None = None
        self._parent = self
        # Whether `length` holds only if an unknown axis is long enough, as that of `x[:5]` does.
        self.is_guessed = False
        self.symbol = Symbol(frozenset([object()]), 0)

    @property
    def known(self) -> int | None:
        return None if self.is_guessed else self.length

    @property
    def identity(self) -> "int | Symbol":
        """What all axes that surely have its length share."""
        return self.symbol if self.known is None else self.known

    def is_surely(self, other: "Axis") -> bool:
        return self.identity == other.identity

    def stretches_surely_to(self, other: "Axis") -> bool:
        """Whether it has the length of the other or 1, in every call that works at all."""
        is_part = self.known is other.known is None and self.symbol.parts <= other.symbol.parts
        return is_part or self.known == 1 or self.is_surely(other)

    @property
    def root(self) -> "Axis":
        axis = self
        while axis._parent is not axis:
            axis._parent = axis._parent._parent
            axis = axis._parent
        return axis

    def fix(self) -> int | None:
        self.root.fixed = True
        return self.length

    def require(self, least: int, most: int = MAX_LENGTH) -> None:
        root = self.root
        root.least, root.most = max(root.least, least), min(root.most, most)

    def expect_data(self) -> None:
        """For an axis that is read at computed places: an empty one gets code of its own."""
        if self.length == 0:
            self.fix()
        else:
            self.require(1)

    def join(self, other: "Axis") -> "Axis | None":
        """Makes the two equal, and returns the one that knows more, or None if they differ."""
        if None not in (self.length, other.length) and self.length != other.length:
            return None
        knows_less = self.length is None or (self.is_guessed and other.known is not None)
        known, joined = (other, self) if knows_less else (self, other)
        root, absorbed = known.root, joined.root
        # Two lengths cannot both be right, so one of the joins that led to them was a bad guess.
        are_at_odds = None not in (root.length, absorbed.length) and root.length != absorbed.length
        if root is not absorbed and not are_at_odds:
            if root.length is None:
                root, absorbed = absorbed, root
            absorbed._parent = root
            root.fixed |= absorbed.fixed
            root.origin = root.origin and absorbed.origin and _older(root.origin, absorbed.origin)
            root.require(absorbed.least, absorbed.most)
        return known

    def broadcast(self, other: "Axis") -> "Axis | None":
        """The axis that the two give together, or None if they differ."""
        for short, long in ((self, other), (other, self)):
            if short.stretches_to(long) or (short.length == 1 and long.length is None):
                return long
        joint = self.join(other)
        if not joint or joint.known is not None or self.is_surely(other):
            return joint
        either = Axis(joint.length)
        either._parent, either.is_guessed = joint.root, joint.is_guessed
        either.symbol = Symbol(self.symbol.parts | other.symbol.parts, 0)
        return either

    def stretches_to(self, other: "Axis") -> bool:
        """Whether this is broadcast along `other`. A batch of one beside its like is not."""
        if self.length != 1 or self.root is other.root:
            return False
        if other.length != 1 or (self.root.fixed and not other.root.fixed):
            self.fix()
            return True
        return False


Shape = tuple[Axis, ...]


class Relation(NamedTuple):
    """How a length follows from others, as that of a slice, a concatenation or a reshape does.

    A sum is `(sum(terms) + offset) // prod(divisors)`, and a product is `prod(terms) /
    prod(divisors)`, with nothing left over.
    """

    number: int
    kind: str
    result: Axis
    terms: Shape
    divisors: Shape
    offset: int


def _older(first: Relation, second: Relation) -> Relation:
    """Its terms were there before either result, so following origins never leads in a circle."""
    return first if first.number < second.number else second


def lengths_of(shape: Shape) -> tuple[int | None, ...]:
    return tuple(axis.length for axis in shape)


def known_lengths(shape: Shape) -> tuple[int | None, ...]:
    return tuple(axis.known for axis in shape)


def derived_symbol(kind: str, terms: Shape, divisors: Shape, offset: int) -> Symbol:
    """The symbol of a `Relation`'s result."""
    unknown = [axis.symbol for axis in terms if axis.length is None]
    if kind == "sum" and len(unknown) == 1 and all(axis.length == 1 for axis in divisors):
        added = sum(axis.length or 0 for axis in terms) + offset
        return Symbol(unknown[0].sources, unknown[0].offset + added)
    parts = (tuple(axis.identity for axis in shape) for shape in (terms, divisors))
    return Symbol(frozenset([(kind, *parts, offset)]), 0)


def ones(count: int) -> Shape:
    return tuple(Axis(1, fixed=True) for _ in range(count))


def broadcast(first: Shape, second: Shape) -> Shape:
    rank = min(len(first), len(second))
    joint = list((first if len(first) > rank else second)[: abs(len(first) - len(second))])
    for a, b in zip(first[len(first) - rank :], second[len(second) - rank :], strict=True):
        if not (axis := a.broadcast(b)):
            raise ValueError(
                f"shapes {lengths_of(first)} and {lengths_of(second)} do not broadcast"
            )
        joint.append(axis)
    return tuple(joint)


def join(first: Shape, second: Shape) -> Shape | None:
    """Makes two shapes equal, or returns None if they differ."""
    if len(first) != len(second):
        return None
    joint = tuple(filter(None, map(Axis.join, first, second)))
    return joint if len(joint) == len(first) else None


def is_short(axis: Axis) -> bool:
    root = axis.root
    return root.fixed and root.length is not None and root.length <= SHORT


def settle_last_axis(shape: Shape) -> None:
    """Compiles in the last axis of an input if it is short. That of a vector is a batch."""
    if len(shape) > 1 and (length := shape[-1].length) is not None:
        if length <= SHORT:
            shape[-1].fix()
        else:
            shape[-1].require(SHORT + 1)


def _volume(shape: Shape) -> tuple[collections.Counter[Axis], float]:
    """Roughly its size, leaving out short axes: the product of some given axes and a number."""
    axes: collections.Counter[Axis] = collections.Counter()
    factor, pending = 1.0, [axis.root for axis in shape if not is_short(axis)]
    while pending:
        root = pending.pop()
        if root.fixed and root.length is not None:
            factor *= root.length
        elif root.origin is None:
            axes[root] += 1
        elif root.origin.kind == "sum":
            pending += [term.root for term in root.origin.terms if not term.root.fixed][:1]
        else:
            pending += [term.root for term in root.origin.terms if not is_short(term)]
            factor /= math.prod(x.length or 1 for x in root.origin.divisors if not is_short(x))
    return axes, factor


def fits_within(shape: Shape, others: Iterable[Shape], slack: int) -> bool:
    """Whether `shape` is no broadcast product: one of the others is about as large."""
    axes, factor = _volume(shape)
    if axes.total() + sum(x.root.fixed and not is_short(x) for x in shape) < 2:
        return True
    return any(axes <= offered and factor <= slack * room for offered, room in map(_volume, others))
