"""The axes of a kernel's values, and what its operations reveal about their lengths."""

from collections.abc import Sequence

# A last axis this short is compiled in, and loops over so few steps are unrolled.
SHORT = 16
MAX_LENGTH = 2**63 - 1

Lengths = Sequence[int | None]


class Axis:
    """An axis, with its length in the call at hand, if that is known.

    Axes that must be equal are joined. The code holds for any length of theirs between `least` and
    `most`, unless one of them has been fixed.
    """

    __slots__ = ("_parent", "fixed", "least", "length", "most")

    def __init__(self, length: int | None, fixed: bool = False) -> None:
        self.length = length
        self.fixed = fixed
        self.least, self.most = 0, MAX_LENGTH
        self._parent = self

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
        known, joined = (other, self) if self.length is None else (self, other)
        root, absorbed = known.root, joined.root
        if root is not absorbed:
            if root.length is None:
                root, absorbed = absorbed, root
            absorbed._parent = root
            root.fixed |= absorbed.fixed
            root.require(absorbed.least, absorbed.most)
        return known

    def stretches_to(self, other: "Axis") -> bool:
        """Whether this is broadcast along `other`. A batch of one beside its like is not."""
        if self.length != 1 or self.root is other.root:
            return False
        if other.length != 1 or (self.root.fixed and not other.root.fixed):
            self.fix()
            return True
        return False


Shape = tuple[Axis, ...]


def lengths_of(shape: Shape) -> tuple[int | None, ...]:
    return tuple(axis.length for axis in shape)


def ones(count: int) -> Shape:
    return tuple(Axis(1, fixed=True) for _ in range(count))


def broadcast(first: Shape, second: Shape) -> Shape:
    rank = min(len(first), len(second))
    joint = list((first if len(first) > rank else second)[: abs(len(first) - len(second))])
    for a, b in zip(first[len(first) - rank :], second[len(second) - rank :], strict=True):
        axis = b if a.stretches_to(b) else a if b.stretches_to(a) else a.join(b)
        if axis is None:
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


def fits_within(shape: Shape, others: Sequence[Shape]) -> bool:
    """Whether `shape` is no broadcast product: one of the others has all its long axes."""

    def long_axes(axes: Shape) -> list[object]:
        roots = [axis.root for axis in axes if not is_short(axis)]
        return [root.length if root.fixed and root.length else root for root in roots]

    wanted = long_axes(shape)
    return len(wanted) < 2 or any(
        all(wanted.count(axis) <= offered.count(axis) for axis in wanted)
        for offered in map(long_axes, others)
    )
