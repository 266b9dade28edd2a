"""The derivative of each operator. Where `gs` has the same op, this is that op's own."""

import functools
import math
from collections.abc import Callable
from typing import Any

from gradsmith._compiler import elementwise as ops
from gradsmith._compiler.elementwise import FORMULAS, Derivative, Operand
from gradsmith._compiler.loops.expressions import Apply, Expression, apply, constant
from gradsmith._compiler.loops.operators import ROUNDINGS


class _Term(Operand):
    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    @staticmethod
    def apply(op: str, *operands: Any) -> "_Term":
        if op in _SPELLED_OUT:
            return _SPELLED_OUT[op](*operands)
        types = [x.expression.type for x in operands if isinstance(x, _Term)]
        type = next((type for type in types if type.kind == "f"), types[0])
        expressions = (
            x.expression if isinstance(x, _Term) else constant(x, type) for x in operands
        )
        return _Term(apply(op, *expressions))


def _function(op: str) -> Callable[..., _Term]:
    return functools.partial(_Term.apply, op)


_SPELLED_OUT: dict[str, Callable[..., _Term]] = {
    "square": lambda x: _Term.apply("multiply", x, x),
    "abs": _function("fabs"),
    "maximum": _function("fmax"),
    "stop_gradient": lambda x: x,  # Derivatives stop only gradients that would cancel anyway.
}


def _by_slope(slope: Callable[..., Any]) -> Derivative:
    return lambda d, *operands: ops.up(d, slope(*operands))


def _share(beats: Callable[..., Any]) -> Derivative:
    """The first operand's derivative. A tie is shared as in `gs.maximum`, but a NaN loses."""

    def derivative(d: Any, x: Any, y: Any) -> Any:
        wins = _Term.apply("or", beats(x, y), ops.not_equal(y, y))
        return ops.where(wins, d, ops.where(ops.equal(x, y), ops.multiply(d, 0.5), 0))

    return derivative


def _either_side(derivative: Derivative) -> tuple[Derivative, Derivative]:
    return derivative, lambda d, x, y: derivative(d, y, x)


def _hypot_slope(x: Any, y: Any) -> Any:
    length = _Term.apply("hypot", x, y)
    return ops.where(ops.equal(length, 0), 0, ops.divide(x, length))


def _multiples(x: Any, y: Any) -> Any:
    """As many as fmod took off, which x / y may miss by its rounding."""
    return _Term.apply("rint", ops.divide(ops.subtract(x, _Term.apply("fmod", x, y)), y))


_SLOPES: dict[str, Callable[..., Any]] = {
    # The op's derivative calls pow, which is slow on scalars, and reuses nothing.
    "rsqrt": lambda x: ops.multiply(ops.multiply(-0.5, ops.rsqrt(x)), ops.square(ops.rsqrt(x))),
    "cbrt": lambda x: ops.divide(1 / 3, ops.square(_Term.apply("cbrt", x))),
    "exp2": lambda x: ops.multiply(math.log(2), _Term.apply("exp2", x)),
    "log2": lambda x: ops.divide(1 / math.log(2), x),
    "sinh": _function("cosh"),
    "cosh": _function("sinh"),
    "tanh": _function("tanh_slope"),
    "tanh_slope": lambda x: ops.multiply(
        ops.multiply(-2, _Term.apply("tanh", x)), _Term.apply("tanh_slope", x)
    ),
    "asinh": lambda x: ops.divide(1, _Term.apply("hypot", x, 1)),
    "acosh": lambda x: ops.multiply(ops.rsqrt(ops.subtract(x, 1)), ops.rsqrt(ops.add(x, 1))),
    "y0": lambda x: ops.negative(_Term.apply("y1", x)),
    "y1": lambda x: ops.subtract(_Term.apply("y0", x), ops.divide(_Term.apply("y1", x), x)),
    "atanh": lambda x: ops.divide(1, ops.multiply(ops.subtract(1, x), ops.add(1, x))),
}

_DERIVATIVES: dict[str, tuple[Derivative | None, ...]] = {
    **{op: (_by_slope(slope),) for op, slope in _SLOPES.items()},
    **dict.fromkeys(["trunc", "rint", "as_float", "as_double"], (None,)),
    **dict.fromkeys(["cast", *ROUNDINGS.values()], (lambda d, x: d,)),
    "fabs": ops.abs.derivatives,
    "erfc": (lambda d, x: ops.negative(ops.erf.derivatives[0](d, x)),),  # type: ignore[misc]
    "fmax": _either_side(_share(ops.greater)),
    "fmin": _either_side(_share(ops.less)),
    "hypot": _either_side(_by_slope(_hypot_slope)),
    "fmod": (lambda d, x, y: d, _by_slope(lambda x, y: ops.negative(_multiples(x, y)))),
    "fma": (_by_slope(lambda x, y, z: y), _by_slope(lambda x, y, z: x), lambda d, x, y, z: d),
    "where": (None, *ops.where.derivatives),
}


def is_active(expression: Expression) -> bool:
    """Whether it can have a derivative."""
    return expression.type.kind == "f" and any(x.type.kind == "f" for x in expression.variables)


def partials(x: Apply) -> list[tuple[Expression, Callable[[Expression], Expression]]]:
    """Its active operands, each with a function that multiplies by the derivative for that operand.

    The product has the type of `x`, which only a cast does not share with its operand.
    """

    def bound(derivative: Derivative) -> Callable[[Expression], Expression]:
        return lambda d: derivative(*map(_Term, (d, *x.operands))).expression

    if x.op == "multiply" and x.operands[0] == x.operands[1]:
        x = Apply("square", x.operands[:1], x.type)
    derivatives = _DERIVATIVES.get(x.op) or FORMULAS[ops.op_type_of(x.op)].derivatives
    pairs = zip(x.operands, derivatives, strict=True)
    return [(operand, bound(one)) for operand, one in pairs if one and is_active(operand)]
