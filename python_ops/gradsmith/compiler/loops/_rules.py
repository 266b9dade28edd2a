"""The derivative of each operator. Where `gs` has the same op, this is that op's own rule."""

import functools
import math
from collections.abc import Callable
from typing import Any

from gradsmith._public import Symbol
from gradsmith.compiler.loops._expressions import Apply, Expression, apply, constant
from gradsmith.ops import _elementwise as ops
from gradsmith.ops._record import RECORDS, Rule


class _Term(Symbol):
    """An expression, in a form that the rules can compute with. It is its own tracer."""

    def __init__(self, expression: Expression) -> None:
        self.expression, self.tracer = expression, self

    @staticmethod
    def call(op: str, *operands: Any) -> "_Term":
        if op in _SPELLED_OUT:
            return _SPELLED_OUT[op](*operands)
        types = [x.expression.type for x in operands if isinstance(x, _Term)]
        type = next((type for type in types if type.kind == "f"), types[0])
        expressions = (
            x.expression if isinstance(x, _Term) else constant(x, type) for x in operands
        )
        return _Term(apply(op, *expressions))

    def __and__(self, other: "_Term") -> "_Term":
        return self.call("and", self, other)


def _function(op: str) -> Callable[..., _Term]:
    return functools.partial(_Term.call, op)


_SPELLED_OUT: dict[str, Callable[..., _Term]] = {
    "square": lambda x: _Term.call("multiply", x, x),
    "abs": _function("fabs"),
    "maximum": _function("fmax"),
    "stop_gradient": lambda x: x,  # The rules stop only gradients that would cancel anyway.
}


def _by_slope(slope: Callable[..., Any]) -> Rule:
    return lambda d, *operands: ops.up(d, slope(*operands))


def _share(beats: Callable[..., Any]) -> Rule:
    """Of the first operand. A tie is shared as in `gs.maximum`, but here a NaN loses."""

    def rule(d: Any, x: Any, y: Any) -> Any:
        wins = _Term.call("or", beats(x, y), ops.not_equal(y, y))
        return ops.where(wins, d, ops.where(ops.equal(x, y), ops.multiply(d, 0.5), 0))

    return rule


def _either_side(rule: Rule) -> tuple[Rule, Rule]:
    return rule, lambda d, x, y: rule(d, y, x)


def _hypot_slope(x: Any, y: Any) -> Any:
    length = _Term.call("hypot", x, y)
    return ops.where(ops.equal(length, 0), 0, ops.divide(x, length))


def _whole_turns(x: Any, y: Any) -> Any:
    """As many as fmod took off, which x / y may miss by its rounding."""
    return _Term.call("rint", ops.divide(ops.subtract(x, _Term.call("fmod", x, y)), y))


_SLOPES: dict[str, Callable[..., Any]] = {
    # The op's rule calls pow, which is slow on scalars, and reuses nothing.
    "rsqrt": lambda x: ops.multiply(ops.multiply(-0.5, ops.rsqrt(x)), ops.square(ops.rsqrt(x))),
    "cbrt": lambda x: ops.divide(1 / 3, ops.square(_Term.call("cbrt", x))),
    "exp2": lambda x: ops.multiply(math.log(2), _Term.call("exp2", x)),
    "log2": lambda x: ops.divide(1 / math.log(2), x),
    "sinh": _function("cosh"),
    "cosh": _function("sinh"),
    "tanh": _function("tanh_slope"),
    "tanh_slope": lambda x: ops.multiply(
        ops.multiply(-2, _Term.call("tanh", x)), _Term.call("tanh_slope", x)
    ),
    "asinh": lambda x: ops.divide(1, _Term.call("hypot", x, 1)),
    "acosh": lambda x: ops.multiply(ops.rsqrt(ops.subtract(x, 1)), ops.rsqrt(ops.add(x, 1))),
    "atanh": lambda x: ops.divide(1, ops.multiply(ops.subtract(1, x), ops.add(1, x))),
}

_RULES: dict[str, tuple[Rule | None, ...]] = {
    **{op: (_by_slope(slope),) for op, slope in _SLOPES.items()},
    **dict.fromkeys(["trunc", "rint"], (None,)),
    "cast": (lambda d, x: d,),
    "fabs": RECORDS["Abs"].rules,
    "erfc": (lambda d, x: ops.negative(RECORDS["Erf"].rules[0](d, x)),),  # type: ignore[misc]
    "fmax": _either_side(_share(ops.greater)),
    "fmin": _either_side(_share(ops.less)),
    "hypot": _either_side(_by_slope(_hypot_slope)),
    "fmod": (lambda d, x, y: d, _by_slope(lambda x, y: ops.negative(_whole_turns(x, y)))),
    "fma": (_by_slope(lambda x, y, z: y), _by_slope(lambda x, y, z: x), lambda d, x, y, z: d),
    "where": (None, *RECORDS["Where"].rules),
}


def is_active(expression: Expression) -> bool:
    """Whether it can have a derivative."""
    return expression.type.kind == "f" and any(x.type.kind == "f" for x in expression.variables)


def partials(x: Apply) -> list[tuple[Expression, Callable[[Expression], Expression]]]:
    """Its active operands, each with a function that multiplies by the derivative for that operand.

    The product has the type of `x`, which only a cast does not share with its operand.
    """

    def bound(rule: Rule) -> Callable[[Expression], Expression]:
        return lambda d: rule(*map(_Term, (d, *x.operands))).expression

    if x.op == "multiply" and x.operands[0] == x.operands[1]:
        x = Apply("square", x.operands[:1], x.type)
    rules = _RULES[x.op] if x.op in _RULES else RECORDS[ops.op_type_of(x.op)].rules
    pairs = zip(x.operands, rules, strict=True)
    return [(operand, bound(rule)) for operand, rule in pairs if rule and is_active(operand)]
