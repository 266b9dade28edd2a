"""The table of elementwise ops. Their values and gradient kernels are in ops_cc/math.

Each derivative stands twice. In ops_cc/math it is written for accuracy, and gives the first order.
Here it is written in other ops of this table, so that differentiating it again gives every higher
order: on tensors, on the nodes of a graph and on the expressions of a CUDA kernel alike.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

# (upstream, *inputs) -> the gradient of one input, before any sum over broadcast axes
Derivative: TypeAlias = Callable[..., Any]

# By their names in C++, which are also those in stored models.
FORMULAS: dict[str, "Formula"] = {}


def op_type_of(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


class Operand:
    """A value in one of the compiler's forms, on which a derivative can be evaluated."""

    def apply(self, function: str, *operands: Any) -> Any:
        """The operands are like this one, or Python numbers."""
        raise NotImplementedError

    def __and__(self, other: Any) -> Any:
        return self.apply("and", self, other)

    def __or__(self, other: Any) -> Any:
        return self.apply("or", self, other)


class _Inputs(Operand):
    def __init__(self, positions: frozenset[int]) -> None:
        self.positions = positions

    def apply(self, function: str, *operands: Any) -> "_Inputs":
        return _Inputs(frozenset().union(*(getattr(x, "positions", ()) for x in operands)))


class Function:
    """What a derivative may call. `gradsmith.ops` says what it does on tensors."""

    on_tensors: Callable[..., Any]

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *operands: Any, **options: Any) -> Any:
        for operand in operands:
            if isinstance(operand, Operand):
                return operand.apply(self.name, *operands)
        return self.on_tensors(*operands, **options)


class Formula(Function):
    """One elementwise op.

    Args:
        name: In snake case.
        stock: The path of the same function in TensorFlow, or a function of `tf` and the inputs.
        derivatives: One for each real input, or None where that is 0. A comparison has none.
        doc: If it is given, the op is public as `gs.<name>(x)` or `gs.<name>(x, y)`.
        integers: Whether ops_cc/loops/integers.h has it too, so that a kernel may apply it to them.
        reals: Whether it is one of ops_cc/math, and so takes real numbers.
        inline: Whether a kernel evaluates the derivatives in place of the gradient formula. That
            is for those that are as exact, and that share work with the value.
        native: Whether it is an op outside kernels too.
        jumps: Whether its value or its derivative has a step.
    """

    def __init__(
        self,
        name: str,
        stock: str | Callable[..., Any],
        *derivatives: Derivative | None,
        doc: str = "",
        integers: bool = False,
        reals: bool = True,
        inline: bool = False,
        native: bool = True,
        jumps: bool = False,
    ) -> None:
        super().__init__(name)
        self.op_type, self.derivatives, self.doc = op_type_of(name), derivatives, doc
        self.integers, self.reals, self.inline, self.native = integers, reals, inline, native
        self.jumps, self._stock = jumps or not derivatives, stock
        FORMULAS[self.op_type] = self

    @property
    def compares(self) -> bool:
        return not self.derivatives

    @property
    def arity(self) -> int:
        return len(self.derivatives) or 2

    @functools.cache  # noqa: B019 (the table lives as long as the process)
    def inputs_of_derivative(self, operand: int) -> frozenset[int]:
        """The positions of the inputs that the derivative by this one depends on."""
        derivative = self.derivatives[operand]
        inputs = (_Inputs(frozenset([i])) for i in range(self.arity))
        return derivative(_Inputs(frozenset()), *inputs).positions if derivative else frozenset()

    def stock(self, tf: Any) -> Callable[..., Any]:
        if isinstance(self._stock, str):
            return operator.attrgetter(self._stock)(tf)
        return functools.partial(self._stock, tf)


stop_gradient = Function("stop_gradient")

# The two products in which derivatives are written. `up(a, b)` is 0 wherever a is 0, and
# `both(a, b)` wherever either is. So a branch that is not used stays silent at every order.

up: Formula = Formula(
    "up",
    lambda tf, a, b: tf.math.multiply_no_nan(b, a),
    lambda d, a, b: up(d, b),
    lambda d, a, b: both(d, a),
    inline=True,
)
both: Formula = Formula(
    "both",
    lambda tf, a, b: tf.where((a == 0) | (b == 0), tf.zeros_like(a), a * b),
    lambda d, a, b: both(d, b),
    lambda d, a, b: both(d, a),
    inline=True,
)

# Comparing and choosing.

less = Formula("less", "less", doc="`x < y`.", integers=True)
less_equal = Formula("less_equal", "less_equal", doc="`x <= y`.", integers=True)
greater = Formula("greater", "greater", doc="`x > y`.", integers=True)
greater_equal = Formula("greater_equal", "greater_equal", doc="`x >= y`.", integers=True)
equal = Formula("equal", "equal", doc="`x == y`.", integers=True)
not_equal = Formula("not_equal", "not_equal", doc="`x != y`.", integers=True)
where: Formula = Formula(
    "where",
    "where",
    lambda d, condition, x, y: where(condition, d, 0),
    lambda d, condition, x, y: where(condition, 0, d),
)


def _share_of_larger(x: Any, y: Any) -> Any:
    return where(equal(x, y), 0.5, maximum(sign(subtract(x, y)), 0))


maximum: Formula = Formula(
    "maximum",
    "maximum",
    lambda d, x, y: both(d, _share_of_larger(x, y)),
    lambda d, x, y: both(d, _share_of_larger(y, x)),
    doc="The larger of `x` and `y`. NaN wins, and a tie shares the gradient.",
    jumps=True,
    integers=True,
)
minimum = Formula(
    "minimum",
    "minimum",
    lambda d, x, y: both(d, _share_of_larger(y, x)),
    lambda d, x, y: both(d, _share_of_larger(x, y)),
    doc="The smaller of `x` and `y`. NaN wins, and a tie shares the gradient.",
    jumps=True,
    integers=True,
)
clip_by_value = Formula(
    "clip_by_value",
    lambda tf, x, low, high: tf.maximum(tf.minimum(x, high), low),
    lambda d, x, low, high: where(less(x, low) | greater(x, high), 0, d),
    lambda d, x, low, high: where(less(x, low) | less(high, low), d, 0),
    lambda d, x, low, high: where(greater(x, high) & greater_equal(high, low), d, 0),
    jumps=True,
    integers=True,
)

# Arithmetic.

negative: Formula = Formula(
    "negative", "negative", lambda d, x: negative(d), doc="`-x`.", integers=True, inline=True
)
add = Formula(
    "add", "add", lambda d, x, y: d, lambda d, x, y: d, doc="`x + y`.", integers=True, inline=True
)
subtract = Formula(
    "subtract",
    "subtract",
    lambda d, x, y: d,
    lambda d, x, y: negative(d),
    doc="`x - y`.",
    integers=True,
    inline=True,
)
multiply = Formula(
    "multiply",
    "multiply",
    lambda d, x, y: up(d, y),
    lambda d, x, y: up(d, x),
    doc="`x * y`.",
    integers=True,
    inline=True,
)
divide: Formula = Formula(
    "divide",
    "divide",
    lambda d, x, y: up(d, divide(1, y)),
    lambda d, x, y: up(d, negative(divide(divide(x, y), y))),
    doc="`x / y`.",
)
multiply_no_nan = Formula(
    "multiply_no_nan",
    "math.multiply_no_nan",
    lambda d, x, y: both(d, y),
    lambda d, x, y: up(d, x),
    doc="`x * y`, but 0 wherever `y` is 0.",
    jumps=True,
)
divide_no_nan: Formula = Formula(
    "divide_no_nan",
    "math.divide_no_nan",
    lambda d, x, y: up(d, divide_no_nan(1, y)),
    lambda d, x, y: up(d, negative(divide_no_nan(divide_no_nan(x, y), y))),
    doc="`x / y`, but 0 wherever `y` is 0.",
    jumps=True,
)
square = Formula("square", "square", lambda d, x: up(d, add(x, x)), doc="`x * x`.", integers=True)
cube = Formula(
    "cube", lambda tf, x: x * x * x, lambda d, x: up(d, multiply(3, square(x))), doc="`x * x * x`."
)
sign = Formula("sign", "sign", None, doc="-1, 0 or 1.", integers=True, jumps=True)
abs = Formula(
    "abs",
    "abs",
    lambda d, x: both(d, sign(x)),
    doc="`|x|`, with gradient 0 at 0.",
    integers=True,
    jumps=True,
)
copysign: Formula = Formula(
    "copysign",
    lambda tf, x, y: tf.where((y < 0) | (1 / y < 0), -tf.abs(x), tf.abs(x)),
    lambda d, x, y: both(d, multiply(sign(x), copysign(1, y))),
    None,
    doc="The magnitude of `x` with the sign bit of `y`.",
    jumps=True,
)
floor = Formula("floor", "floor", None, doc="Rounds down.", jumps=True)
ceil = Formula("ceil", "math.ceil", None, doc="Rounds up.", jumps=True)
round = Formula(
    "round", "round", None, doc="Rounds to the nearest integer, and ties to even.", jumps=True
)


def _stock_floor_divide(tf: Any, x: Any, y: Any) -> Any:
    """TensorFlow's own takes the floor of a rounded quotient, so that 1.0 // 0.1 is 10."""
    if not x.dtype.is_floating:
        return x // y
    quotient = tf.where(tf.abs(y) < math.inf, (x - x % y) / y, -tf.cast(x * y < 0, x.dtype))
    return tf.stop_gradient(tf.where(y == 0, x / y, tf.round(quotient)))


floor_divide = Formula(
    "floor_divide", _stock_floor_divide, None, None, integers=True, native=False, jumps=True
)
floor_modulo = Formula(
    "floor_modulo",
    "math.floormod",
    lambda d, x, y: d,
    lambda d, x, y: both(d, negative(floor_divide(x, y))),
    integers=True,
    inline=True,
    native=False,
    jumps=True,
)

# Integers. TensorFlow's wrap around, where those of a kernel stay out of range once they overflow.


def _on_integers(name: str, stock: str | Callable[..., Any], arity: int) -> Formula:
    return Formula(name, stock, *[None] * arity, integers=True, reals=False, native=False)


wrapping_add = _on_integers("wrapping_add", "add", 2)
wrapping_subtract = _on_integers("wrapping_subtract", "subtract", 2)
wrapping_multiply = _on_integers("wrapping_multiply", "multiply", 2)
wrap_to_int32 = _on_integers(
    "wrap_to_int32", lambda tf, x: tf.cast(tf.cast(x, "int32"), x.dtype), 1
)
bitwise_and = _on_integers("bitwise_and", "bitwise.bitwise_and", 2)
bitwise_or = _on_integers("bitwise_or", "bitwise.bitwise_or", 2)
bitwise_xor = _on_integers("bitwise_xor", "bitwise.bitwise_xor", 2)
left_shift = _on_integers("left_shift", "bitwise.left_shift", 2)
right_shift = _on_integers("right_shift", "bitwise.right_shift", 2)


def _stock_philox(tf: Any, key: Any, low: Any, high: Any, block: Any, is_last: Any) -> Any:
    def words(x: Any) -> tuple[Any, Any]:
        return x & 0xFFFFFFFF, tf.bitwise.right_shift(x, tf.constant(32, x.dtype)) & 0xFFFFFFFF

    low, sign = low + block, tf.constant(-(2**63), tf.int64)
    high += tf.cast((low ^ sign) < (block ^ sign), tf.int64)
    (a, b), (c, d), keys = words(low), words(high), words(key)
    for turn in range(10):
        left, right = words(a * 0xD2511F53), words(c * 0xCD9E8D57)
        a, b = (right[1] ^ b ^ keys[0] + turn * 0x9E3779B9) & 0xFFFFFFFF, right[0]
        c, d = (left[1] ^ d ^ keys[1] + turn * 0xBB67AE85) & 0xFFFFFFFF, left[0]
    return tf.where(is_last != 0, c + d * 2**32, a + b * 2**32)


# Random bits, as ops_cc/loops/philox.h tells.
philox = _on_integers("philox", _stock_philox, 5)

# Powers and logarithms.

pow: Formula = Formula(
    "pow",
    "pow",
    lambda d, x, y: up(d, up(y, pow(x, subtract(y, 1)))),
    lambda d, x, y: up(d, both(pow(x, y), log(where(equal(x, 0) & greater_equal(y, 0), 1, x)))),
    doc="`x ** y`.",
)
rsqrt = Formula(
    "rsqrt", "math.rsqrt", lambda d, x: up(d, multiply(-0.5, pow(x, -1.5))), doc="`1 / sqrt(x)`."
)
sqrt = Formula("sqrt", "sqrt", lambda d, x: up(d, multiply(0.5, rsqrt(x))), doc="The square root.")
exp: Formula = Formula("exp", "exp", lambda d, x: up(d, exp(x)), doc="`e ** x`.", inline=True)
expm1 = Formula(
    "expm1", "math.expm1", lambda d, x: up(d, exp(x)), doc="`exp(x) - 1`, precise near 0."
)
log: Formula = Formula(
    "log", "math.log", lambda d, x: up(d, divide(1, x)), doc="The natural logarithm."
)
log1p = Formula(
    "log1p",
    "math.log1p",
    lambda d, x: up(d, divide(1, add(1, x))),
    doc="`log(1 + x)`, precise near 0.",
)
log10 = Formula(
    "log10",
    lambda tf, x: tf.math.log(x) * (1 / math.log(10)),
    lambda d, x: up(d, divide(1 / math.log(10), x)),
    doc="The logarithm to base 10.",
)


def _weighted_logarithm(name: str, logarithm: Formula, pole: int, doc: str) -> Formula:
    """Where x = 0 hides a logarithm that is not finite, it hides it from the gradient too."""
    return Formula(
        name,
        f"math.{name}",
        lambda d, x, y: up(d, logarithm(where(equal(x, 0) & less_equal(y, pole), pole + 1, y))),
        lambda d, x, y: up(d, up(x, divide(1, subtract(y, pole)))),
        doc=doc,
    )


xlogy = _weighted_logarithm("xlogy", log, 0, "`x * log(y)`, but 0 wherever `x` is 0.")
xlog1py = _weighted_logarithm("xlog1py", log1p, -1, "`x * log1p(y)`, but 0 wherever `x` is 0.")

# Angles.


def _arc_slope(x: Any) -> Any:
    return rsqrt(multiply(subtract(1, x), add(1, x)))


def _over_squared_radius(a: Any, b: Any) -> Any:
    # Any unit gives the same value, so it needs no gradient.
    unit = stop_gradient(maximum(abs(a), abs(b)))
    a, b = divide(a, unit), divide(b, unit)
    return divide(divide(a, add(square(a), square(b))), unit)


sin: Formula = Formula("sin", "sin", lambda d, x: up(d, cos(x)), doc="The sine.", inline=True)
cos: Formula = Formula(
    "cos", "cos", lambda d, x: up(d, negative(sin(x))), doc="The cosine.", inline=True
)
tan: Formula = Formula("tan", "tan", lambda d, x: up(d, add(1, square(tan(x)))), doc="The tangent.")
asin = Formula("asin", "asin", lambda d, x: up(d, _arc_slope(x)), doc="The inverse sine.")
acos = Formula(
    "acos", "acos", lambda d, x: up(d, negative(_arc_slope(x))), doc="The inverse cosine."
)
atan = Formula(
    "atan", "atan", lambda d, x: up(d, divide(1, add(1, square(x)))), doc="The inverse tangent."
)
atan2 = Formula(
    "atan2",
    "atan2",
    lambda d, y, x: up(d, _over_squared_radius(x, y)),
    lambda d, y, x: up(d, _over_squared_radius(negative(y), x)),
)

# Hyperbolic functions.

sinh: Formula = Formula("sinh", "sinh", lambda d, x: up(d, cosh(x)), doc="The hyperbolic sine.")
cosh: Formula = Formula("cosh", "cosh", lambda d, x: up(d, sinh(x)), doc="The hyperbolic cosine.")
asinh = Formula(
    "asinh", "asinh", lambda d, x: up(d, rsqrt(add(1, square(x)))), doc="The inverse of `sinh`."
)
acosh = Formula(
    "acosh",
    "acosh",
    lambda d, x: up(d, multiply(rsqrt(subtract(x, 1)), rsqrt(add(x, 1)))),
    doc="The inverse of `cosh`.",
)
atanh = Formula(
    "atanh",
    "atanh",
    lambda d, x: up(d, divide(1, multiply(subtract(1, x), add(1, x)))),
    doc="The inverse of `tanh`.",
)

# Gamma and Bessel functions.

polygamma: Formula = Formula(
    "polygamma", "math.polygamma", None, lambda d, a, x: up(d, polygamma(add(a, 1), x))
)
digamma = Formula(
    "digamma",
    "math.digamma",
    lambda d, x: up(d, polygamma(1, x)),
    doc="The derivative of `lgamma`.",
)
lgamma = Formula(
    "lgamma", "math.lgamma", lambda d, x: up(d, digamma(x)), doc="`log(|gamma(x)|)`.", inline=True
)


def _bessel_i1e_derivative(d: Any, x: Any) -> Any:
    # Near 0 the quotient's derivatives cancel, so its series takes over.
    is_near, squared = less(abs(x), 0.05), square(x)
    series: Any = 0.5
    for k in (4, 3, 2, 1):
        series = add(0.5, multiply(multiply(squared, 1 / (4 * k * (k + 1))), series))
    near = multiply(series, exp(negative(abs(x))))
    over_x = where(is_near, near, divide(bessel_i1e(x), x))
    return up(d, subtract(subtract(bessel_i0e(x), multiply(sign(x), bessel_i1e(x))), over_x))


bessel_i0e: Formula = Formula(
    "bessel_i0e",
    "math.bessel_i0e",
    lambda d, x: up(d, subtract(bessel_i1e(x), multiply(sign(x), bessel_i0e(x)))),
    doc="The modified Bessel function of order 0, times `exp(-|x|)`.",
)
bessel_i1e: Formula = Formula(
    "bessel_i1e",
    "math.bessel_i1e",
    _bessel_i1e_derivative,
    doc="The modified Bessel function of order 1, times `exp(-|x|)`.",
)

# The normal distribution.


def _before_saturation(x: Any) -> Any:
    """Clips `x` where exp(-|x|) has long underflowed, so that 0 never meets an infinity."""
    return clip_by_value(x, -1000, 1000)


def _stock_gaussian(tf: Any, x: Any, mu: Any = 0, sigma: Any = 1) -> Any:
    return tf.exp(-0.5 * tf.square((x - mu) / sigma)) / (sigma * math.sqrt(math.tau))


def _gaussian_derivative(factor: Callable[[Any], Any]) -> Derivative:
    """Each is the density, times a factor of the score, over sigma."""

    def derivative(d: Any, x: Any, mu: Any, sigma: Any) -> Any:
        score = _before_saturation(divide(subtract(x, mu), sigma))
        return up(d, divide(multiply(gaussian(x, mu, sigma), factor(score)), sigma))

    return derivative


def _erf_slope(x: Any) -> Any:
    return multiply(2 / math.sqrt(math.pi), exp(negative(square(x))))


erf = Formula("erf", "math.erf", lambda d, x: up(d, _erf_slope(x)), doc="The error function.")
erfc = Formula(
    "erfc",
    "math.erfc",
    lambda d, x: up(d, negative(_erf_slope(x))),
    doc="`1 - erf(x)`, precise where that is small.",
)
erfinv: Formula = Formula(
    "erfinv",
    "math.erfinv",
    lambda d, x: up(d, divide(1, _erf_slope(erfinv(x)))),
    doc="The inverse of `erf`.",
)
gaussian: Formula = Formula(
    "gaussian",
    _stock_gaussian,
    _gaussian_derivative(negative),
    _gaussian_derivative(lambda score: score),
    _gaussian_derivative(lambda score: subtract(square(score), 1)),
)
standard_gaussian: Formula = Formula(
    "standard_gaussian",
    _stock_gaussian,
    lambda d, x: up(d, multiply(standard_gaussian(x), negative(_before_saturation(x)))),
)

# Activations.


def _sigmoid_slope(x: Any) -> Any:
    return multiply(sigmoid(x), sigmoid(negative(x)))


def _gated_slope(gate: Any, growth: Any) -> Any:
    """The derivative of x sigmoid(gate(x)), where `growth` is x gate'(x)."""
    return add(sigmoid(gate), multiply(_sigmoid_slope(gate), growth))


def _silu_derivative(d: Any, x: Any) -> Any:
    x = _before_saturation(x)
    return up(d, _gated_slope(x, x))


def _gelu_derivative(d: Any, x: Any) -> Any:
    x = _before_saturation(x)
    cumulative = multiply(0.5, add(1, erf(multiply(x, math.sqrt(0.5)))))
    return up(d, add(cumulative, multiply(x, standard_gaussian(x))))


def _gelu_tanh_derivative(d: Any, x: Any) -> Any:
    x = _before_saturation(x)
    linear = multiply(math.sqrt(8 / math.pi), x)
    cubic = multiply(linear, multiply(0.044715, square(x)))
    return up(d, _gated_slope(add(linear, cubic), add(linear, multiply(3, cubic))))


def _tanh_curve_derivative(d: Any, x: Any) -> Any:
    slope = tanh_slope(x)
    return up(d, multiply(slope, subtract(4, multiply(6, slope))))


relu = Formula("relu", "nn.relu", lambda d, x: both(d, sign(maximum(x, 0))), jumps=True)
leaky_relu = Formula(
    "leaky_relu",
    lambda tf, x, alpha: tf.where(x > 0, x, alpha * x),
    lambda d, x, alpha: both(d, where(less_equal(x, 0), alpha, sign(x))),
    lambda d, x, alpha: both(d, minimum(x, 0)),
    jumps=True,
)
elu = Formula(
    "elu",
    "nn.elu",
    lambda d, x: up(d, exp(where(greater_equal(x, 0), 0, x))),
    doc="`x` where that is positive, and `exp(x) - 1` elsewhere.",
)
sigmoid: Formula = Formula("sigmoid", "sigmoid", lambda d, x: up(d, _sigmoid_slope(x)))
softplus = Formula("softplus", "nn.softplus", lambda d, x: up(d, sigmoid(x)))
silu = Formula("silu", "nn.silu", _silu_derivative)
swish = Formula(
    "swish",
    lambda tf, x, beta: x * tf.sigmoid(beta * x),
    lambda d, x, beta: _silu_derivative(d, up(beta, x)),
    lambda d, x, beta: up(d, up(up(_sigmoid_slope(up(beta, x)), x), x)),
)
gelu = Formula("gelu", "nn.gelu", _gelu_derivative)
gelu_tanh = Formula("gelu_tanh", lambda tf, x: tf.nn.gelu(x, True), _gelu_tanh_derivative)
# The first two derivatives of tanh are ops themselves, which keep their digits where it is near 1.
tanh_curve = Formula(
    "tanh_curve", lambda tf, x: -2 * tf.tanh(x) / tf.cosh(x) ** 2, _tanh_curve_derivative
)
tanh_slope: Formula = Formula(
    "tanh_slope", lambda tf, x: tf.cosh(x) ** -2, lambda d, x: up(d, tanh_curve(x))
)
tanh = Formula("tanh", "tanh", lambda d, x: up(d, tanh_slope(x)), doc="The hyperbolic tangent.")

# As TensorFlow has them: the slope comes from the result, which is cheaper, and 0 in the tails.
stock_sigmoid: Formula = Formula(
    "stock_sigmoid",
    "sigmoid",
    lambda d, x: up(d, multiply(stock_sigmoid(x), subtract(1, stock_sigmoid(x)))),
    inline=True,
    native=False,
)
stock_tanh: Formula = Formula(
    "stock_tanh",
    "tanh",
    lambda d, x: up(d, subtract(1, multiply(stock_tanh(x), stock_tanh(x)))),
    inline=True,
    native=False,
)

# Steps that keep a kernel's reductions from overflowing. They drop out of the results.


def _finite_or(tf: Any, x: Any, other: float) -> Any:
    return tf.where(tf.abs(x) < math.inf, x, tf.cast(other, x.dtype))


finite_or_zero = Formula("finite_or_zero", lambda tf, x: _finite_or(tf, x, 0), None, native=False)
norm_scale = Formula(
    "norm_scale",
    lambda tf, peak: 1 / tf.where(peak > 0, _finite_or(tf, peak, 1), tf.ones_like(peak)),
    None,
    native=False,
)
