"""Arithmetic, elementary functions and comparisons. Their formulas are in ops_cc/math."""

import math
from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from gradsmith._convert import TensorLike, as_mask, floats
from gradsmith._public import find_symbol, public, public_with, publish
from gradsmith.ops._record import Record, Rule
from gradsmith.ops._shape import stop_gradient


class Unary(Protocol):
    def __call__(self, x: TensorLike, *, name: str | None = None) -> tf.Tensor: ...


class Binary(Protocol):
    def __call__(self, x: TensorLike, y: TensorLike, *, name: str | None = None) -> tf.Tensor: ...


def elementwise(op_type: str, stock: Callable[..., tf.Tensor], *rules: Rule | None) -> Record:
    return Record(op_type, stock, *rules, elementwise=True)


def op_type_of(op: str) -> str:
    return "".join(word.capitalize() for word in op.split("_"))


def unary(op: str, doc: str, stock: Callable[..., tf.Tensor], rule: Rule | None) -> Unary:
    kernel = elementwise(op_type_of(op), stock, rule).kernel

    def function(x: TensorLike, *, name: str | None = None) -> tf.Tensor:
        return kernel(*floats(op, x), name)

    return publish(function, op, doc, kernel)


def binary(op: str, doc: str, stock: Callable[..., tf.Tensor], *rules: Rule | None) -> Binary:
    kernel = elementwise(op_type_of(op), stock, *rules).kernel

    def function(x: TensorLike, y: TensorLike, *, name: str | None = None) -> tf.Tensor:
        return kernel(*floats(op, x, y), name)

    return publish(function, op, doc, kernel)


# The products in which rules are written, so that an unused branch stays silent at every order.
_UP = elementwise(
    "Up",
    lambda a, b: tf.math.multiply_no_nan(b, a),
    lambda d, a, b: up(d, b),
    lambda d, a, b: both(d, a),
)
_BOTH = elementwise(
    "Both",
    lambda a, b: tf.where((a == 0) | (b == 0), tf.zeros_like(a), a * b),
    lambda d, a, b: both(d, b),
    lambda d, a, b: both(d, a),
)


def internal(record: Record, op: str, *values: TensorLike) -> tf.Tensor:
    """Calls an op that only rules use, on tensors or inside a kernel."""
    symbol = find_symbol(values)
    return (
        record.kernel(*floats(op, *values)) if symbol is None else symbol.tracer.call(op, *values)
    )


def up(a: TensorLike, b: TensorLike) -> tf.Tensor:
    """`a * b`, but 0 wherever `a` is 0."""
    return internal(_UP, "up", a, b)


def both(a: TensorLike, b: TensorLike) -> tf.Tensor:
    """`a * b`, but 0 wherever either is 0."""
    return internal(_BOTH, "both", a, b)


add: Binary = binary("add", "`x + y`.", tf.add, lambda d, x, y: d, lambda d, x, y: d)
subtract: Binary = binary(
    "subtract", "`x - y`.", tf.subtract, lambda d, x, y: d, lambda d, x, y: negative(d)
)
multiply: Binary = binary(
    "multiply", "`x * y`.", tf.multiply, lambda d, x, y: up(d, y), lambda d, x, y: up(d, x)
)
divide: Binary = binary(
    "divide",
    "`x / y`.",
    tf.divide,
    lambda d, x, y: up(d, divide(1, y)),
    lambda d, x, y: up(d, negative(divide(divide(x, y), y))),
)
pow: Binary = binary(
    "pow",
    "`x ** y`.",
    tf.pow,
    lambda d, x, y: up(d, up(y, pow(x, subtract(y, 1)))),
    lambda d, x, y: up(d, both(pow(x, y), log(where(equal(x, 0) & greater_equal(y, 0), 1, x)))),
)


def _share_of_larger(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return where(equal(x, y), 0.5, maximum(sign(subtract(x, y)), 0))


maximum: Binary = binary(
    "maximum",
    "The larger of `x` and `y`. NaN wins, and a tie shares the gradient.",
    tf.maximum,
    lambda d, x, y: both(d, _share_of_larger(x, y)),
    lambda d, x, y: both(d, _share_of_larger(y, x)),
)
minimum: Binary = binary(
    "minimum",
    "The smaller of `x` and `y`. NaN wins, and a tie shares the gradient.",
    tf.minimum,
    lambda d, x, y: both(d, _share_of_larger(y, x)),
    lambda d, x, y: both(d, _share_of_larger(x, y)),
)
copysign: Binary = binary(
    "copysign",
    "The magnitude of `x` with the sign bit of `y`.",
    lambda x, y: tf.where((y < 0) | (1 / y < 0), -tf.abs(x), tf.abs(x)),
    lambda d, x, y: both(d, multiply(sign(x), copysign(1, y))),
    None,
)


def _over_squared_radius(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    # Any unit gives the same value, so it needs no gradient.
    unit = stop_gradient(maximum(abs(a), abs(b)))
    a, b = divide(a, unit), divide(b, unit)
    return divide(divide(a, add(square(a), square(b))), unit)


_ATAN2 = elementwise(
    "Atan2",
    tf.atan2,
    lambda d, y, x: up(d, _over_squared_radius(x, y)),
    lambda d, y, x: up(d, _over_squared_radius(negative(y), x)),
)


@public_with(_ATAN2.kernel)
def atan2(y: TensorLike, x: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The angle of the point (`x`, `y`), in [-pi, pi]."""
    return _ATAN2.kernel(*floats("atan2", y, x), name)


def _arc_slope(x: tf.Tensor) -> tf.Tensor:
    return rsqrt(multiply(subtract(1, x), add(1, x)))


negative: Unary = unary("negative", "`-x`.", tf.negative, lambda d, x: negative(d))
abs: Unary = unary("abs", "`|x|`, with gradient 0 at 0.", tf.abs, lambda d, x: both(d, sign(x)))
sign: Unary = unary("sign", "-1, 0 or 1.", tf.sign, None)
floor: Unary = unary("floor", "Rounds down.", tf.floor, None)
ceil: Unary = unary("ceil", "Rounds up.", tf.math.ceil, None)
round: Unary = unary("round", "Rounds to the nearest integer, and ties to even.", tf.round, None)
square: Unary = unary("square", "`x * x`.", tf.square, lambda d, x: up(d, add(x, x)))
cube: Unary = unary(
    "cube", "`x * x * x`.", lambda x: x * x * x, lambda d, x: up(d, multiply(3, square(x)))
)
sqrt: Unary = unary(
    "sqrt", "The square root.", tf.sqrt, lambda d, x: up(d, multiply(0.5, rsqrt(x)))
)
rsqrt: Unary = unary(
    "rsqrt", "`1 / sqrt(x)`.", tf.math.rsqrt, lambda d, x: up(d, multiply(-0.5, pow(x, -1.5)))
)
exp: Unary = unary("exp", "`e ** x`.", tf.exp, lambda d, x: up(d, exp(x)))
expm1: Unary = unary(
    "expm1", "`exp(x) - 1`, precise near 0.", tf.math.expm1, lambda d, x: up(d, exp(x))
)
log: Unary = unary("log", "The natural logarithm.", tf.math.log, lambda d, x: up(d, divide(1, x)))
log1p: Unary = unary(
    "log1p",
    "`log(1 + x)`, precise near 0.",
    tf.math.log1p,
    lambda d, x: up(d, divide(1, add(1, x))),
)
log10: Unary = unary(
    "log10",
    "The logarithm to base 10.",
    lambda x: tf.math.log(x) * (1 / math.log(10)),
    lambda d, x: up(d, divide(1 / math.log(10), x)),
)
sin: Unary = unary("sin", "The sine.", tf.sin, lambda d, x: up(d, cos(x)))
cos: Unary = unary("cos", "The cosine.", tf.cos, lambda d, x: up(d, negative(sin(x))))
tan: Unary = unary("tan", "The tangent.", tf.tan, lambda d, x: up(d, add(1, square(tan(x)))))
asin: Unary = unary("asin", "The inverse sine.", tf.asin, lambda d, x: up(d, _arc_slope(x)))
acos: Unary = unary(
    "acos", "The inverse cosine.", tf.acos, lambda d, x: up(d, negative(_arc_slope(x)))
)
atan: Unary = unary(
    "atan", "The inverse tangent.", tf.atan, lambda d, x: up(d, divide(1, add(1, square(x))))
)
erf: Unary = unary(
    "erf",
    "The error function.",
    tf.math.erf,
    lambda d, x: up(d, multiply(2 / math.sqrt(math.pi), exp(negative(square(x))))),
)

_CLIP = elementwise(
    "ClipByValue",
    lambda x, low, high: tf.maximum(tf.minimum(x, high), low),
    lambda d, x, low, high: where(less(x, low) | greater(x, high), 0, d),
    lambda d, x, low, high: where(less(x, low) | less(high, low), d, 0),
    lambda d, x, low, high: where(greater(x, high) & greater_equal(high, low), d, 0),
)


@public
def clip_by_value(
    t: TensorLike,
    clip_value_min: TensorLike,
    clip_value_max: TensorLike,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Brings `t` within the bounds. A value on a bound keeps its gradient."""
    return _CLIP.kernel(*floats("clip_by_value", t, clip_value_min, clip_value_max), name)


def _gaussian_rule(factor: Callable[[tf.Tensor], tf.Tensor]) -> Rule:
    """Each derivative of the density is the density, times a factor of the score, over sigma."""

    def rule(d: tf.Tensor, x: tf.Tensor, mu: tf.Tensor, sigma: tf.Tensor) -> tf.Tensor:
        score = before_saturation(divide(subtract(x, mu), sigma))
        return up(d, divide(multiply(gaussian(x, mu, sigma), factor(score)), sigma))

    return rule


def before_saturation(x: tf.Tensor) -> tf.Tensor:
    """Clips `x` where exp(-|x|) has long underflowed, so that no rule meets 0 times infinity."""
    return clip_by_value(x, -1000, 1000)


_GAUSSIAN = elementwise(
    "Gaussian",
    lambda x, mu, sigma: tf.exp(-0.5 * tf.square((x - mu) / sigma)) / (sigma * math.sqrt(math.tau)),
    _gaussian_rule(negative),
    _gaussian_rule(lambda score: score),
    _gaussian_rule(lambda score: subtract(square(score), 1)),
)
_STANDARD_GAUSSIAN = elementwise(
    "StandardGaussian",
    lambda x: _GAUSSIAN.stock(x, 0, 1),
    lambda d, x: up(d, multiply(gaussian(x), negative(before_saturation(x)))),
)


@public
def gaussian(
    x: TensorLike, mu: TensorLike = 0, sigma: TensorLike = 1, *, name: str | None = None
) -> tf.Tensor:
    """The density of the normal distribution. It is NaN unless `sigma` is positive."""
    if isinstance(mu, int | float) and isinstance(sigma, int | float) and (mu, sigma) == (0, 1):
        return _STANDARD_GAUSSIAN.kernel(*floats("gaussian", x), name)
    return _GAUSSIAN.kernel(*floats("gaussian", x, mu, sigma), name)


less: Binary = binary("less", "`x < y`.", tf.less)
less_equal: Binary = binary("less_equal", "`x <= y`.", tf.less_equal)
greater: Binary = binary("greater", "`x > y`.", tf.greater)
greater_equal: Binary = binary("greater_equal", "`x >= y`.", tf.greater_equal)
equal: Binary = binary("equal", "`x == y`.", tf.equal)
not_equal: Binary = binary("not_equal", "`x != y`.", tf.not_equal)

_WHERE = elementwise(
    "Where",
    tf.where,
    lambda d, condition, x, y: where(condition, d, 0),
    lambda d, condition, x, y: where(condition, 0, d),
)


@public
def where(
    condition: TensorLike, x: TensorLike = None, y: TensorLike = None, *, name: str | None = None
) -> tf.Tensor:
    """`x` where `condition` holds, and `y` elsewhere. The branch not taken poisons no gradient.

    Without `x` and `y` this is `tf.where`, and gives the positions where `condition` holds.
    """
    if x is None and y is None:
        return tf.where(condition, name=name)
    return _WHERE.kernel(as_mask("where", "condition", condition), *floats("where", x, y), name)
