"""Scalar integers as sums of multiples, which tells how a counter moves and where it ends."""

import collections
import functools
from dataclasses import dataclass, field

from gradsmith._compiler.graph.axes import Axis
from gradsmith._compiler.graph.ir import INTEGERS, Graph, Node
from gradsmith._compiler.graph.primitives.pointwise import Cast, Elementwise
from gradsmith._compiler.graph.primitives.sources import Constant, Length

# With the factor of each operand. A counter is taken not to wrap around.
_SUMS = {
    **dict.fromkeys(["Add", "WrappingAdd"], (1, 1)),
    **dict.fromkeys(["Subtract", "WrappingSubtract"], (1, -1)),
    **dict.fromkeys(["Cast", "StopGradient", "WrapToInt32"], (1,)),
    "Negative": (-1,),
}
# An integer that takes more steps than this to compute is taken as it stands.
_MAX_DEPTH = 12


@dataclass(frozen=True)
class Atom:
    """An integer that is no sum. The lengths of axes that must be equal are one atom."""

    key: Node | Axis
    node: Node = field(compare=False)


@dataclass(frozen=True)
class Linear:
    constant: int = 0
    factors: dict[Atom, int] = field(default_factory=dict)

    @staticmethod
    def of(node: Node, depth: int = 0) -> "Linear":
        primitive, name = node.primitive, node.primitive.name
        if isinstance(primitive, Constant):
            return Linear(int(primitive.number))
        if isinstance(primitive, Length):
            return Linear(0, {Atom(node.operands[0].shape[primitive.axis].root, node): 1})
        if depth < _MAX_DEPTH and all(map(is_scalar_integer, node.operands)):
            parts = (Linear.of(x, depth + 1) for x in node.operands)
            if name in _SUMS:
                return sum((x * k for x, k in zip(parts, _SUMS[name], strict=True)), Linear())
            if name in ("Multiply", "WrappingMultiply"):
                a, b = sorted(parts, key=lambda part: len(part.factors))
                if not a.factors:
                    return b * a.constant
        return Linear(0, {Atom(node, node): 1})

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

    def node(self, graph: Graph) -> Node:
        def number(value: int) -> Node:
            return graph.add(Constant("int64", value))

        def term(x: Node, factor: int) -> Node:
            x = x if x.dtype == "int64" else Cast("int64")(x)
            return x if factor == 1 else Elementwise("Multiply")(x, number(factor))

        terms = [term(atom.node, factor) for atom, factor in self.factors.items()]
        terms += [number(self.constant)] * (self.constant != 0 or not terms)
        return functools.reduce(Elementwise("Add"), terms)


def is_scalar_integer(node: Node) -> bool:
    return node.dtype in INTEGERS and not node.rank
