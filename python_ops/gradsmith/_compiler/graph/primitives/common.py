"""Checks and small steps that many primitives share."""

import functools
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

from gradsmith._compiler.graph.axes import MAX_LENGTH, Axis, Shape, broadcast, join, lengths_of
from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.ir import DTYPES, INTEGERS, Batch, Node, Position, Primitive
from gradsmith._compiler.graph.scalars import Expr, Kind

Item = TypeVar("Item")


def checked_integer(value: Any, what: str, least: int = 0, most: int = MAX_LENGTH) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{what} must be an integer from {least} to {most}, not {value!r:.40}")
    return value


def one_of(value: Any, what: str, choices: Any) -> Any:
    if value not in choices:
        raise TypeError(f"{what} must be one of {', '.join(map(str, choices))}, not {value!s:.40}")
    return value


def checked_flag(value: Any, what: str) -> bool:
    return one_of(value, what, [False, True])


def axis_of(x: Node, axis: Any) -> Axis:
    return x.shape[checked_integer(axis, "the axis", 0, x.rank - 1)]


def common_type(operands: Sequence[Node], allowed: tuple[str, ...] = DTYPES) -> str:
    if not operands:
        raise ValueError("at least one operand is needed")
    first, *others = (operand.dtype for operand in operands)
    for other in others:
        if other != first:
            raise TypeError(f"the types {first} and {other} meet; bring them to one with gs.cast")
    return one_of(first, "the type", allowed)


def broadcast_shape(operands: Sequence[Node], count: int) -> Shape:
    if len(operands) != count:
        raise ValueError(f"{count} operands are needed, not {len(operands)}")
    return functools.reduce(broadcast, (operand.shape for operand in operands))


def equal_shape(
    first: Shape, second: Shape, a: Node, b: Node, demand: str = "must be equal"
) -> Shape:
    """Makes two shapes equal. The message is about the nodes that they come from."""
    joint = join(first, second)
    if joint is None:
        raise ValueError(f"shapes {lengths_of(a.shape)} and {lengths_of(b.shape)} {demand}")
    return joint


def replaced(
    items: tuple[Item, ...], start: int, new: tuple[Item, ...], count: int = 1
) -> tuple[Item, ...]:
    return items[:start] + new + items[start + count :]


def kind_of(dtype: str) -> Kind:
    return "bool" if dtype == "bool" else "int" if dtype in INTEGERS else "real"


def number(builder: Builder, kind: Kind, value: float) -> Expr:
    return builder.constant({"bool": bool, "int": int, "real": float}[kind](value))


def operands_at(node: Node, position: Position) -> Generator[Any, Expr, list[Expr]]:
    values = []
    for operand in node.operands:
        values.append((yield operand, position))
    return values


def stock_length(tf: Any, x: Any, axis: int) -> Any:
    """An int if it is known, and otherwise an int64 tensor."""
    return tf.shape(x, tf.int64)[axis] if x.shape[axis] is None else x.shape[axis]


class Broadcasting(Primitive, abstract=True):
    """Its operands broadcast against each other, so shared ones need no batch axis."""

    def batch(self, batch: Batch, node: Node) -> Node:
        def aligned(x: Node) -> Node:
            value = batch.value(x)
            return batch.padded(value, node.rank + 1) if batch.is_batched(x) else value

        return self(*map(aligned, node.operands))


class ByRoutine(Primitive, abstract=True):
    """An engine computes all of it at once, from operands that are stored."""

    # A name that ops_cc/core/routines.cc knows, and whether that transposes its matrix.
    routine: str
    transposed: bool = False
