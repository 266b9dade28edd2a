"""The ops of `tf.nn`."""

from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    decompose_all,
    decomposes,
    gs,
)
from gradsmith._compiler.frontends.tracing.traced import Traced

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def channel_axis(x: Traced, data_format: str) -> int:
    return 1 if data_format == "NCHW" else x.ndim - 1


@decomposes("BiasAdd")
def _bias_add(x: Traced, bias: Traced, *, data_format: str) -> Traced:
    return x + bias[(..., *[None] * (x.ndim - 1 - channel_axis(x, data_format)))]


@decomposes("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(logits: Traced, labels: Traced) -> list[Traced]:
    """TensorFlow's gradient takes the labels to sum to 1. A term that is 0 makes up the rest."""
    missing = 1 - gs.stop_gradient(gs.reduce_sum(labels, -1))
    total = gs.reduce_logsumexp(logits, -1)
    loss = gs.softmax_cross_entropy(labels, logits) + missing * (total - gs.stop_gradient(total))
    return [loss, gs.softmax(logits) - gs.stop_gradient(labels)]


@decomposes("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(logits: Traced, labels: Traced) -> list[Traced]:
    is_label = gs.range(logits.shape[-1], dtype=labels.dtype) == labels[:, None]
    slope = gs.softmax(logits) - gs.cast(is_label, logits.dtype)
    return [gs.softmax_cross_entropy(labels, logits), slope]


decompose_all(
    Relu6=lambda x: gs.where(x >= 6, 6, gs.relu(x)),
    LeakyRelu=lambda x, *, alpha: gs.leaky_relu(x, alpha),
    Elu=lambda x: gs.where(x > 0, x, gs.expm1(x)),
    Selu=lambda x: SELU_SCALE * gs.where(x < 0, SELU_ALPHA * gs.expm1(x), x),
    Softsign=lambda x: x / (1 + abs(x)),
    Softmax=lambda logits: gs.softmax(logits),
    LogSoftmax=lambda logits: gs.log_softmax(logits),
    L2Loss=lambda x: gs.reduce_sum(gs.square(x)) / 2,
)
