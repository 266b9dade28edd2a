"""Where a slice lies on an axis whose length need not be compiled in.

Python cuts a slice's bounds off at the ends of the axis. On an axis that is long enough it never
has to, and each bound is a distance from one end: `x[1:-1]` has n - 2 elements for every n > 2.
Shorter axes get code of their own.
"""

from typing import NamedTuple, TypeAlias

from gradsmith._compiler.graph.axes import SHORT, Axis
from gradsmith._compiler.graph.ir import Node

Slice: TypeAlias = tuple[int | None, int | None, int | None]


class Place(NamedTuple):
    """`offset`, plus the length of the axis if it counts `from_end`."""

    offset: int
    from_end: bool

    @staticmethod
    def of(index: int) -> "Place":
        return Place(index, index < 0)


def step_of(bounds: Slice) -> int:
    if bounds[2] == 0:
        raise ValueError("slice step cannot be zero")
    return bounds[2] or 1


def ends_of(bounds: Slice) -> tuple[Place, Place]:
    """Its first element, and where it stops, on an axis that is long enough."""
    whole = (Place(0, False), Place(0, True))
    if step_of(bounds) < 0:
        whole = (Place(-1, True), Place(-1, False))
    start, stop = (x if b is None else Place.of(b) for b, x in zip(bounds, whole, strict=False))
    return start, stop


def settled(x: Node, axis: int, least: int) -> Axis:
    """An axis that is taken apart or joined, by code that holds from the length `least` on.

    A short one is compiled in, so that loops over it are unrolled, unless it is the first, which is
    usually a batch.
    """
    found = x.shape[axis]
    length = found.root.length
    if length is not None and (length < least or (axis > 0 and length <= SHORT)):
        found.fix()
    else:
        found.require(least)
    return found


def sliced(x: Node, axis: int, bounds: Slice) -> Axis:
    """The axis that is left."""
    (start, stop), step = ends_of(bounds), step_of(bounds)
    low, high = (start, stop) if step > 0 else (stop, start)
    # From the one to the other it is `growth * length + distance`.
    growth, distance = high.from_end - low.from_end, high.offset - low.offset
    least = max(abs(place.offset) for place in (start, stop))
    least = max(least, start.offset + 1, stop.offset + (step < 0), (1 - distance) * growth)
    source = settled(x, axis, least)
    if growth < 0:
        source.fix()
    if source.root.fixed or growth == 0:
        length = source.root.length if source.root.fixed else least
        result = Axis(None if length is None else len(range(length)[slice(*bounds)]), fixed=True)
        result.is_guessed = source.known is None
        return result
    if (distance, abs(step)) == (0, 1):
        return source
    # Rounded up, it is one more than the whole steps that fit after the first element.
    terms, divisor = (source, Axis(abs(step) - 1, fixed=True)), Axis(abs(step), fixed=True)
    return x.graph.derive("sum", terms, (divisor,), distance)
