"""Softmax and the cross entropy."""

import tensorflow as tf

from gradsmith._compiler.elementwise import negative, subtract, up
from gradsmith._convert import TensorLike, as_indices, floats, static_int
from gradsmith._public import public
from gradsmith._tf.internals import with_logits
from gradsmith._tf.records import Record
from gradsmith.ops._reductions import reduce_sum


def _softmax_derivative(d: tf.Tensor, logits: tf.Tensor, axis: int) -> tf.Tensor:
    y = softmax(logits, axis)
    return up(subtract(d, reduce_sum(up(d, y), axis, keepdims=True)), y)


def _log_softmax_derivative(d: tf.Tensor, logits: tf.Tensor, axis: int) -> tf.Tensor:
    return subtract(d, up(reduce_sum(d, axis, keepdims=True), softmax(logits, axis)))


_SOFTMAX = Record(
    "Softmax", tf.nn.softmax, _softmax_derivative, attributes=["axis"], saved_outputs=1
)
_LOG_SOFTMAX = Record(
    "LogSoftmax", tf.nn.log_softmax, _log_softmax_derivative, attributes=["axis"], saved_outputs=1
)


def _axis(op: str, axis: int | None) -> int:
    return -1 if axis is None else static_int(op, "axis", axis)


@public
def softmax(logits: TensorLike, axis: int | None = None, *, name: str | None = None) -> tf.Tensor:
    """`exp(logits)`, scaled to sum to 1 along `axis`, which is the last by default."""
    (logits,) = floats("softmax", logits)
    return with_logits(_SOFTMAX.kernel(logits, _axis("softmax", axis), name), logits)


@public
def log_softmax(
    logits: TensorLike, axis: int | None = None, *, name: str | None = None
) -> tf.Tensor:
    """The logarithm of `softmax`, precise where that underflows."""
    return _LOG_SOFTMAX.kernel(*floats("log_softmax", logits), _axis("log_softmax", axis), name)


def _logits_derivative(d: tf.Tensor, weights: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return up(d, negative(_log_softmax_derivative(weights, logits, -1)))


def _one_hot(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.one_hot(labels, tf.shape(logits)[-1], dtype=logits.dtype)


def _per_logit(d: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(d, -1)


_WEIGHTED = Record(
    "SoftmaxCrossEntropy",
    lambda weights, logits: -tf.reduce_sum(weights * tf.nn.log_softmax(logits), -1),
    lambda d, weights, logits: up(d, negative(log_softmax(logits))),
    _logits_derivative,
    first_step=_per_logit,
)
_SPARSE = Record(
    "SparseSoftmaxCrossEntropy",
    lambda labels, logits: _WEIGHTED.stock(_one_hot(labels, logits), logits),
    lambda d, labels, logits: _logits_derivative(d, _one_hot(labels, logits), logits),
    first_step=_per_logit,
)


@public
def softmax_cross_entropy(
    labels: TensorLike, logits: TensorLike, *, name: str | None = None
) -> tf.Tensor:
    """One loss for each row of `logits`, whose last axis holds the classes.

    `labels` are integer class numbers, one a row, or weights with the shape of `logits`. Weights
    need not sum to 1, and a class of weight 0 may have a logit of -inf.
    """
    op = "softmax_cross_entropy"
    given = labels if isinstance(labels, tf.Tensor) else tf.convert_to_tensor(labels)
    if given.dtype.is_floating:
        return _WEIGHTED.kernel(*floats(op, labels, logits), name)
    (logits,) = floats(op, logits)
    if given.shape.rank is not None and given.shape.rank == logits.shape.rank:
        return _WEIGHTED.kernel(tf.cast(given, logits.dtype), logits, name)
    return _SPARSE.kernel(as_indices(op, "class numbers", given), logits, name)
