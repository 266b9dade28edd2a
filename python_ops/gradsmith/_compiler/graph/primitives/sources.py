"""Primitives that read no values: constants, lengths and ranges."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.graph.axes import Axis
from gradsmith._compiler.graph.ir import (
    DTYPES,
    FLOATS,
    Batch,
    Element,
    Node,
    Position,
    Primitive,
    Scope,
    TensorType,
)
from gradsmith._compiler.graph.primitives.common import (
    axis_of,
    checked_integer,
    kind_of,
    number,
    one_of,
    stock_length,
)


class Source(Primitive, abstract=True):
    reads = slice(0)

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return []


@dataclass(frozen=True)
class Constant(Source):
    dtype: str
    # A real number is in Python's hexadecimal form, which tells -0.0 from 0.0.
    value: str | int
    is_inexact = True

    @staticmethod
    def of(value: float, dtype: str) -> "Constant":
        return Constant(dtype, float(value).hex() if dtype in FLOATS else int(value))

    @property
    def number(self) -> float:
        return float.fromhex(self.value) if isinstance(self.value, str) else self.value

    def infer(self) -> TensorType:
        if one_of(self.dtype, "the type", DTYPES) in FLOATS:
            if type(self.value) is not str or self.number.hex() != self.value:
                raise ValueError("a real constant must be in Python's hexadecimal form")
        elif self.dtype == "bool":
            checked_integer(self.value, "a truth value", 0, 1)
        else:
            limit = 2**31 if self.dtype == "int32" else 2**63
            checked_integer(self.value, f"a constant of type {self.dtype}", -limit, limit - 1)
        return self.dtype, ()

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        yield from ()
        return number(scope.builder, kind_of(self.dtype), self.number)

    def in_stock_ops(self, tf: Any) -> Any:
        return tf.constant(bool(self.number) if self.dtype == "bool" else self.number, self.dtype)

    def show(self, operands: Sequence[str]) -> str:
        return f"{self.dtype}({self.number})"


def scalar_like(x: Node, value: float) -> Node:
    return x.graph.add(Constant.of(value, x.dtype))


@dataclass(frozen=True)
class Length(Source):
    axis: int

    def infer(self, x: Node) -> TensorType:
        axis_of(x, self.axis)
        return "int64", ()

    def batch(self, batch: Batch, node: Node) -> Node:
        return Length(self.axis + 1)(batch.value(node.operands[0]))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        yield from ()
        return scope.length(node.operands[0], self.axis)

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.convert_to_tensor(stock_length(tf, x, self.axis), tf.int64)


@dataclass(frozen=True)
class Range(Source):
    """0, 1, 2 and so on, of a length that is compiled in."""

    length: int

    def infer(self) -> TensorType:
        return "int64", (Axis(checked_integer(self.length, "the length"), fixed=True),)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        yield from ()
        return position[0]

    def in_stock_ops(self, tf: Any) -> Any:
        return tf.range(self.length)


@dataclass(frozen=True)
class Iota(Source):
    """0, 1, 2 and so on, as long as an axis of its operand."""

    axis: int

    def infer(self, x: Node) -> TensorType:
        return "int64", (axis_of(x, self.axis),)

    def batch(self, batch: Batch, node: Node) -> Node:
        return Iota(self.axis + 1)(batch.value(node.operands[0]))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        yield from ()
        return position[0]

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.range(stock_length(tf, x, self.axis))
