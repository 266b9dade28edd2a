"""The elementwise activations that have arguments of their own."""

import tensorflow as tf

from gradsmith._convert import TensorLike, floats
from gradsmith._public import public, public_with
from gradsmith._tf.internals import with_logits
from gradsmith._tf.records import RECORDS
from gradsmith.ops import _elementwise as _elementwise  # It enters their records.

DEFAULT_LEAK = 0.2


@public_with(RECORDS["Relu"].kernel)
def relu(features: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """`max(features, 0)`, with gradient 0 at 0."""
    return RECORDS["Relu"].kernel(*floats("relu", features), name)


@public
def leaky_relu(
    features: TensorLike, alpha: TensorLike = DEFAULT_LEAK, *, name: str | None = None
) -> tf.Tensor:
    """`features`, times `alpha` where negative. `alpha` may be a tensor, and be trained."""
    return RECORDS["LeakyRelu"].kernel(*floats("leaky_relu", features, alpha), name)


@public
def sigmoid(x: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """`1 / (1 + exp(-x))`."""
    (x,) = floats("sigmoid", x)
    return with_logits(RECORDS["Sigmoid"].kernel(x, name), x)


@public_with(RECORDS["Softplus"].kernel)
def softplus(features: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """`log(1 + exp(features))`."""
    return RECORDS["Softplus"].kernel(*floats("softplus", features), name)


@public
def silu(features: TensorLike, beta: TensorLike = 1.0, *, name: str | None = None) -> tf.Tensor:
    """`features * sigmoid(beta * features)`."""
    if isinstance(beta, int | float) and beta == 1:
        return RECORDS["Silu"].kernel(*floats("silu", features), name)
    return RECORDS["Swish"].kernel(*floats("silu", features, beta), name)


@public
def gelu(features: TensorLike, approximate: bool = False, *, name: str | None = None) -> tf.Tensor:
    """`features` times its normal distribution function, or the form of that in `tanh`."""
    return RECORDS["GeluTanh" if approximate else "Gelu"].kernel(*floats("gelu", features), name)
