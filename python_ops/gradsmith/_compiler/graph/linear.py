"""Scalar integers as sums of multiples, which tells how a counter moves and where it ends."""

import collections
import functools
from collections.abc import Container
from dataclasses import dataclass, field

from gradsmith._compiler.graph.axes import Axis, Symbol
from gradsmith._compiler.graph.ir import INTEGERS, Graph, Node
from gradsmith._compiler.graph.primitives.movement import Concat, Index
from gradsmith._compiler.graph.primitives.pointwise import Cast, Elementwise
from gradsmith._compiler.graph.primitives.sources import Constant, Iota, Length, Range

# With the factor of each operand.
_SUMS = {
    **dict.fromkeys(["Add", "WrappingAdd"], (1, 1)),
    **dict.fromkeys(["Subtract", "WrappingSubtract"], (1, -1)),
    **dict.fromkeys(["Cast", "StopGradient", "WrapToInt32"], (1,)),
    "Negative": (-1,),
}
# An integer that takes more steps than this to compute is taken as it stands.
_MAX_DEPTH = 12
# Up to these, a sum of lengths and counters stays clear of the ends of int32.
_MAX_FACTORS, _MAX_CONSTANT = 16, 2**30


def wraps(node: Node) -> bool:
    return node.primitive.name.startswith("Wrap")


@dataclass(frozen=True)
class Atom:
    """An integer that is no sum. Lengths that are surely equal are one atom."""

    key: Node | Axis | Symbol
    node: Node = field(compare=False)

    @property
    def is_length(self) -> bool:
        return not isinstance(self.key, Node)


@dataclass(frozen=True)
class Linear:
    constant: int = 0
    factors: dict[Atom, int] = field(default_factory=dict)

    @staticmethod
    def of(
        node: Node, counters: Container[Node] = (), may_wrap: bool = True, depth: int = 0
    ) -> "Linear":
        """The same value exactly, so an op that may wrap around is an atom.

        `counters` are known to stay small, as lengths do. Unless it `may_wrap`, all integers are.
        """
        primitive, name = node.primitive, node.primitive.name
        if isinstance(primitive, Constant):
            return Linear(int(primitive.number))
        if isinstance(primitive, Length):
            axis = node.operands[0].shape[primitive.axis]
            return Linear(0, {Atom(axis.symbol if axis.known is None else axis.root, node): 1})
        found = None
        if depth < _MAX_DEPTH and all(map(is_scalar_integer, node.operands)):
            parts = (Linear.of(x, counters, may_wrap, depth + 1) for x in node.operands)
            if name in _SUMS:
                found = sum((x * k for x, k in zip(parts, _SUMS[name], strict=True)), Linear())
            elif name in ("Multiply", "WrappingMultiply"):
                a, b = sorted(parts, key=lambda part: len(part.factors))
                found = None if a.factors else b * a.constant
        if found and (not (may_wrap and wraps(node)) or found.is_small(counters)):
            return found
        return Linear(0, {Atom(node, node): 1})

    def is_small(self, counters: Container[Node] = ()) -> bool:
        return (
            all(atom.is_length or atom.node in counters for atom in self.factors)
            and sum(map(abs, self.factors.values())) <= _MAX_FACTORS
            and abs(self.constant) <= _MAX_CONSTANT
        )

    def __add__(self, other: "Linear | int") -> "Linear":
        other = Linear(other) if isinstance(other, int) else other
        factors = collections.Counter(self.factors)
        factors.update(other.factors)
        return Linear(self.constant + other.constant, {x: k for x, k in factors.items() if k})

    def __mul__(self, by: int) -> "Linear":
        return Linear(self.constant * by, {x: k * by for x, k in self.factors.items() if by})

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + other * -1

    @property
    def value(self) -> int | None:
        """In the call at hand, if that is known."""
        total = self.constant
        for atom, factor in self.factors.items():
            if not isinstance(atom.key, Axis) or atom.key.length is None:
                return None
            total += factor * atom.key.length
        return total

    def node(self, graph: Graph, wrapping: bool = False) -> Node:
        add, multiply = (Elementwise("Wrapping" * wrapping + name) for name in ("Add", "Multiply"))

        def number(value: int) -> Node:
            return graph.add(Constant("int64", value))

        def term(x: Node, factor: int) -> Node:
            x = x if x.dtype == "int64" else Cast("int64")(x)
            return x if factor == 1 else multiply(x, number(factor))

        terms = [term(atom.node, factor) for atom, factor in self.factors.items()]
        terms += [number(self.constant)] * (self.constant != 0 or not terms)
        return functools.reduce(add, terms)

    def positions(self, graph: Graph) -> Node | None:
        """0, 1, 2 and so on up to it, if it is a constant or one length plus a constant."""
        if not self.factors:
            return graph.add(Range(max(self.constant, 0)))
        (atom, factor), *others = self.factors.items()
        if not atom.is_length or factor != 1 or others:
            return None
        positions = Iota(atom.node.primitive.attributes["axis"])(*atom.node.operands)
        if self.constant > 0:
            return Iota(0)(Concat(0)(positions, graph.add(Range(self.constant))))
        return Index(((None, self.constant, None),))(positions) if self.constant else positions


def is_scalar_integer(node: Node) -> bool:
    return node.dtype in INTEGERS and not node.rank
