"""How an index changes from one lane of a vector to the next."""

from collections.abc import Iterable
from typing import TypeAlias

from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.scalars import Dynamic, Expr, Extent, operands, reachable

# How an integer changes from lane to lane: by a constant times these run-time extents. None stands
# for any other way.
Stride: TypeAlias = tuple[int, tuple[Dynamic, ...]] | None
SAME: Stride = (0, ())
NEXT: Stride = (1, ())


def is_record_stride(stride: Stride) -> bool:
    """Whether neighbouring lanes take neighbouring rows, of a length that is short."""
    return stride is not None and not stride[1] and 2 <= stride[0] <= SHORT


def _factor(expr: Expr) -> Stride:
    """An expression that is a constant times run-time lengths, in the form of a stride."""
    if expr.op in ("constant", "length"):
        return (expr.data, ()) if expr.op == "constant" else (1, (expr.data,))
    return _product(*map(_factor, expr.args)) if expr.op == "times" else None


def _product(a: Stride, b: Stride) -> Stride:
    return (a[0] * b[0], tuple(sorted(a[1] + b[1], reverse=True))) if a and b else None


def _of_operand(expr: Expr, strides: dict[Expr, Stride]) -> Stride:
    """A test of integers that all lanes agree on picks the same integer for all of them."""
    if expr.kind == "int":
        return strides.get(expr, SAME)
    return strides.get(expr) if expr.kind == "bool" else None


def stride_of(expr: Expr, strides: dict[Expr, Stride]) -> Stride:
    """The stride of an integer whose arguments are in `strides`."""
    if expr.op == "variable":
        return strides.get(expr, SAME)
    if expr.op in ("constant", "length"):
        return SAME
    args = [_of_operand(arg, strides) for arg in operands(expr)]
    if all(stride == SAME for stride in args):
        return SAME
    moving = [stride for stride in args if stride != SAME]
    if expr.op == "plus" and len(moving) == 1:
        return moving[0]
    if expr.op == "times" and args[1] == SAME:
        return _product(args[0], _factor(expr.args[1]))
    return None


def stride_along(variable: Expr, index: Expr) -> Stride:
    strides = {variable: NEXT}
    for expr in reachable([index]):
        strides[expr] = stride_of(expr, strides)
    return strides[index]


def times_extents(stride: Stride, extents: Iterable[Extent]) -> Stride:
    for extent in extents:
        stride = _product(stride, (extent, ()) if isinstance(extent, int) else (1, (extent,)))
    return stride
