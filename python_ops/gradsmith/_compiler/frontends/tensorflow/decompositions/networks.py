"""The ops of `tf.nn`."""

import math

from gradsmith._compiler.frontends.tensorflow.decompositions.arithmetic import add
from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    decompose_all,
    decomposes,
    gs,
    same_shape,
    with_gradient_of,
)
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.movement import BroadcastLike

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def channel_axis(x: Traced, data_format: str) -> int:
    return 1 if data_format == "NCHW" else x.ndim - 1


@decomposes("BiasAdd")
def _bias_add(x: Traced, bias: Traced, *, data_format: str) -> Traced:
    axis = channel_axis(x, data_format)
    bias = same_shape(bias, frame(x.tracer, [x.shape[axis]]))
    return add(x, bias[(..., *[None] * (x.ndim - 1 - axis))])


@decomposes("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(logits: Traced, labels: Traced) -> list[Traced]:
    """TensorFlow's gradient takes the labels to sum to 1. One more term makes up the rest."""
    logits, labels = (
        x.tracer.add(BroadcastLike(), x, y) for x, y in ((logits, labels), (labels, logits))
    )
    missing = 1 - gs.stop_gradient(gs.reduce_sum(labels, -1))
    total = gs.reduce_logsumexp(logits, -1)
    loss = gs.softmax_cross_entropy(labels, logits)
    return [
        with_gradient_of(loss + missing * total, loss),
        gs.softmax(logits) - gs.stop_gradient(labels),
    ]


@decomposes("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(logits: Traced, labels: Traced) -> list[Traced]:
    classes = gs.range(logits.shape[-1], dtype=labels.dtype)
    # There must be a class, even in an empty batch.
    labels = same_shape(labels, logits[:, 0])
    # Looking a label up has it checked, even if only the slope is used.
    is_label = classes == gs.gather(classes, labels)[:, None]
    slope = gs.softmax(logits) - gs.cast(is_label, logits.dtype)
    return [gs.softmax_cross_entropy(labels, logits), slope]


@decomposes("Relu")
def _relu(x: Traced) -> Traced:
    """A NaN stays one, but gets no gradient."""
    value = gs.where(x <= 0, 0, x)
    return with_gradient_of(gs.where(x > 0, x, 0), value) if x.dtype.is_floating else value


@decomposes("Softsign")
def _softsign(x: Traced) -> Traced:
    x = gs.where(abs(x) == math.inf, gs.stop_gradient(x), x)
    return x / (1 + abs(x))


decompose_all(
    Relu6=lambda x: gs.where(x >= 6, 6, _relu(x)),
    LeakyRelu=lambda x, *, alpha: gs.where(x > 0, x, x * alpha),
    Elu=lambda x: gs.where(x > 0, x, gs.expm1(x)),
    Selu=lambda x: SELU_SCALE * gs.where(x < 0, SELU_ALPHA * gs.expm1(x), x),
    Softmax=lambda logits: gs.softmax(logits),
    LogSoftmax=lambda logits: gs.log_softmax(logits),
    L2Loss=lambda x: gs.reduce_sum(gs.square(x)) / 2,
)
