"""Keras losses that run on Gradsmith's ops. Sample weights and masks work as in Keras's own."""

from typing import Any

import keras
import tensorflow as tf

from gradsmith import _public
from gradsmith._tf import internals, records
from gradsmith.ops import _reductions, _softmax

__all__ = ["MeanSquaredError", "SoftmaxCrossEntropy"]


@keras.saving.register_keras_serializable(_public.KERAS_PACKAGE)
class MeanSquaredError(keras.losses.Loss):
    """A drop-in for `keras.losses.MeanSquaredError`."""

    def __init__(
        self,
        reduction: str | None = "sum_over_batch_size",
        name: str = "mean_squared_error",
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        y_true, y_pred = _match_rank(y_true, y_pred)
        y_pred, y_true = _match_rank(y_pred, y_true)
        if not (y_true.shape == y_pred.shape and y_true.shape.is_fully_defined()):
            # Keras's loss broadcasts. This copies nothing when the shapes turn out equal.
            y_true = records.broadcast_like(y_true, y_pred)
            y_pred = records.broadcast_like(y_pred, y_true)
        return _reductions.mse(y_true, y_pred, axis=None if y_pred.shape.rank == 0 else -1)


@keras.saving.register_keras_serializable(_public.KERAS_PACKAGE)
class SoftmaxCrossEntropy(keras.losses.Loss):
    """The cross entropy of logits, against class numbers or against weights over the classes.

    If the model ends in a softmax, the logits that went into it are used.
    """

    def __init__(
        self,
        reduction: str | None = "sum_over_batch_size",
        name: str = "softmax_cross_entropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        # Before Keras casts y_pred to the type of the loss, which would lose them.
        return super().__call__(y_true, internals.logits_of(y_pred, self.dtype), sample_weight)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        # Keras has made floats of the labels, so only their shape tells what they are.
        if y_true.shape.rank == y_pred.shape.rank:
            if y_true.shape[-1] != 1 or y_pred.shape[-1] == 1:
                return _softmax.softmax_cross_entropy(y_true, y_pred)
            y_true = tf.squeeze(y_true, -1)
        return _softmax.softmax_cross_entropy(tf.cast(y_true, tf.int64), y_pred)


def _match_rank(a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Reconciles `a` of shape (..., 1) with `b` of shape (...), as Keras does."""
    if b.shape.rank is None or a.shape.rank != b.shape.rank + 1 or a.shape[-1] != 1:
        return a, b
    return (a, tf.expand_dims(b, -1)) if b.shape.rank == 1 else (tf.squeeze(a, -1), b)
