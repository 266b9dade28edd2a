"""The elementwise activations. Their formulas are in ops_cc/math/activations.h."""

import math

import tensorflow as tf

from gradsmith._convert import TensorLike, floats
from gradsmith._public import public, public_with
from gradsmith.ops._elementwise import (
    Unary,
    add,
    before_saturation,
    both,
    elementwise,
    erf,
    gaussian,
    internal,
    less_equal,
    maximum,
    minimum,
    multiply,
    negative,
    sign,
    square,
    subtract,
    unary,
    up,
    where,
)

DEFAULT_LEAK = 0.2


def with_logits(output: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Keras's cross entropies look for this attribute, and lose all precision without it."""
    output._keras_logits = logits
    return output


def _sigmoid_slope(x: tf.Tensor) -> tf.Tensor:
    return multiply(sigmoid(x), sigmoid(negative(x)))


def _gated_slope(gate: tf.Tensor, growth: tf.Tensor) -> tf.Tensor:
    """The derivative of x sigmoid(gate(x)), where `growth` is x gate'(x)."""
    return add(sigmoid(gate), multiply(_sigmoid_slope(gate), growth))


def _silu_rule(d: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    x = before_saturation(x)
    return up(d, _gated_slope(x, x))


def _gelu_rule(d: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    x = before_saturation(x)
    cumulative = multiply(0.5, add(1, erf(multiply(x, math.sqrt(0.5)))))
    return up(d, add(cumulative, multiply(x, gaussian(x))))


def _gelu_tanh_rule(d: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    x = before_saturation(x)
    linear = multiply(math.sqrt(8 / math.pi), x)
    cubic = multiply(linear, multiply(0.044715, square(x)))
    return up(d, _gated_slope(add(linear, cubic), add(linear, multiply(3, cubic))))


_RELU = elementwise("Relu", tf.nn.relu, lambda d, x: both(d, sign(maximum(x, 0))))
_LEAKY_RELU = elementwise(
    "LeakyRelu",
    lambda x, alpha: tf.where(x > 0, x, alpha * x),
    lambda d, x, alpha: both(d, where(less_equal(x, 0), alpha, sign(x))),
    lambda d, x, alpha: both(d, minimum(x, 0)),
)
_SIGMOID = elementwise("Sigmoid", tf.sigmoid, lambda d, x: up(d, _sigmoid_slope(x)))
_SOFTPLUS = elementwise("Softplus", tf.nn.softplus, lambda d, x: up(d, sigmoid(x)))
_SILU = elementwise("Silu", tf.nn.silu, _silu_rule)
_SWISH = elementwise(
    "Swish",
    lambda x, beta: x * tf.sigmoid(beta * x),
    lambda d, x, beta: _silu_rule(d, up(beta, x)),
    lambda d, x, beta: up(d, up(up(_sigmoid_slope(up(beta, x)), x), x)),
)
_GELU = elementwise("Gelu", tf.nn.gelu, _gelu_rule)
_GELU_TANH = elementwise("GeluTanh", lambda x: tf.nn.gelu(x, approximate=True), _gelu_tanh_rule)


def tanh_slope(x: tf.Tensor) -> tf.Tensor:
    return internal(_TANH_SLOPE, "tanh_slope", x)


def tanh_curve(x: tf.Tensor) -> tf.Tensor:
    return internal(_TANH_CURVE, "tanh_curve", x)


def _tanh_curve_rule(d: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    slope = tanh_slope(x)
    return up(d, multiply(slope, subtract(4, multiply(6, slope))))


_TANH_CURVE = elementwise(
    "TanhCurve", lambda x: -2 * tf.tanh(x) / tf.cosh(x) ** 2, _tanh_curve_rule
)
_TANH_SLOPE = elementwise(
    "TanhSlope",
    lambda x: tf.cosh(x) ** -2,
    lambda d, x: up(d, tanh_curve(x)),
)
tanh: Unary = unary("tanh", "The hyperbolic tangent.", tf.tanh, lambda d, x: up(d, tanh_slope(x)))


@public_with(_RELU.kernel)
def relu(features: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """`max(features, 0)`, with gradient 0 at 0."""
    return _RELU.kernel(*floats("relu", features), name)


@public
def leaky_relu(
    features: TensorLike, alpha: TensorLike = DEFAULT_LEAK, *, name: str | None = None
) -> tf.Tensor:
    """`features`, times `alpha` where negative. `alpha` may be a tensor, and be trained."""
    return _LEAKY_RELU.kernel(*floats("leaky_relu", features, alpha), name)


@public
def sigmoid(x: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """`1 / (1 + exp(-x))`."""
    (x,) = floats("sigmoid", x)
    return with_logits(_SIGMOID.kernel(x, name), x)


@public_with(_SOFTPLUS.kernel)
def softplus(features: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """`log(1 + exp(features))`."""
    return _SOFTPLUS.kernel(*floats("softplus", features), name)


@public
def silu(features: TensorLike, beta: TensorLike = 1.0, *, name: str | None = None) -> tf.Tensor:
    """`features * sigmoid(beta * features)`."""
    if isinstance(beta, int | float) and beta == 1:
        return _SILU.kernel(*floats("silu", features), name)
    return _SWISH.kernel(*floats("silu", features, beta), name)


@public
def gelu(features: TensorLike, approximate: bool = False, *, name: str | None = None) -> tf.Tensor:
    """`features` times its normal distribution function, or the form of that in `tanh`."""
    return (_GELU_TANH if approximate else _GELU).kernel(*floats("gelu", features), name)
