"""Reductions, and the mean squared error."""

from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from gradsmith._compiler.elementwise import (
    Derivative,
    both,
    divide,
    equal,
    exp,
    multiply,
    subtract,
    up,
    where,
)
from gradsmith._convert import Axes, TensorLike, floats, static_axes
from gradsmith._public import public, publish
from gradsmith._tf.records import Record, broadcast_like


class Reduction(Protocol):
    def __call__(
        self,
        input_tensor: TensorLike,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> tf.Tensor: ...


def _record(
    op_type: str, stock: Callable[..., tf.Tensor], *derivatives: Derivative, saved_outputs: int = 1
) -> Record:
    """The derivatives take (upstream, *inputs, axis), where the upstream has the inputs' rank."""

    def adapt(derivative: Callable[..., tf.Tensor]) -> Derivative:
        return lambda *tensors, axes, all_axes, keepdims: derivative(
            *tensors, None if all_axes else axes
        )

    return Record(
        op_type,
        lambda *inputs, axes, all_axes, keepdims: stock(
            *inputs, None if all_axes else axes, keepdims
        ),
        *map(adapt, derivatives),
        first_step=_restore_axes,
        attributes=("axes", "all_axes", "keepdims"),
        saved_outputs=saved_outputs,
    )


def _restore_axes(
    d: tf.Tensor, x: tf.Tensor, *_: tf.Tensor, axes: list[int], all_axes: bool, keepdims: bool
) -> tf.Tensor:
    if keepdims or all_axes or not axes:
        return d
    rank = tf.rank(x)
    reduced = tf.reduce_any(tf.range(rank)[:, None] == tf.constant(axes) % rank, axis=1)
    return tf.reshape(d, tf.where(reduced, tf.ones([], tf.int64), tf.shape(x, tf.int64)))


def _reduce(
    record: Record, op: str, inputs: list[tf.Tensor], axis: Axes, keepdims: bool, name: str | None
) -> tf.Tensor:
    axes = [] if axis is None else static_axes(op, axis)
    result = record.kernel(
        *inputs, all_axes=axis is None, axes=axes, keepdims=bool(keepdims), name=name
    )
    if axis is None and not keepdims and tf.is_symbolic_tensor(result):
        result.set_shape([])  # A scalar, even if the rank of the input is unknown.
    return result


def _reduction(op: str, doc: str, record: Record) -> Reduction:
    def function(
        input_tensor: TensorLike,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> tf.Tensor:
        return _reduce(record, op, floats(op, input_tensor), axis, keepdims, name)

    return publish(function, op, doc)


def _mean_derivative(d: tf.Tensor, x: tf.Tensor, axis: Axes) -> tf.Tensor:
    count = tf.size(x, tf.int64) // tf.maximum(tf.size(d, tf.int64), 1)
    return broadcast_like(divide(d, tf.cast(count, d.dtype)), x)


def _extremum_derivative(d: tf.Tensor, x: tf.Tensor, extremum: tf.Tensor, axis: Axes) -> tf.Tensor:
    ties = tf.cast(equal(x, extremum), x.dtype)
    return both(d, divide(ties, reduce_sum(ties, axis, keepdims=True)))


def _logsumexp_derivative(d: tf.Tensor, x: tf.Tensor, axis: Axes) -> tf.Tensor:
    peak = tf.stop_gradient(reduce_max(x, axis, keepdims=True))
    weights = exp(subtract(x, peak))
    shares = divide(weights, reduce_sum(weights, axis, keepdims=True))
    return up(d, where(tf.math.is_inf(peak), 0, shares))


def _norm_derivative(d: tf.Tensor, x: tf.Tensor, axis: Axes) -> tf.Tensor:
    length = norm(x, axis=axis, keepdims=True)
    return where(equal(length, 0), 0, up(d, divide(x, length)))


reduce_sum: Reduction = _reduction(
    "reduce_sum",
    "The sum, cascaded so that its error does not grow with its length.",
    _record("ReduceSum", tf.reduce_sum, lambda d, x, axis: broadcast_like(d, x)),
)
reduce_mean: Reduction = _reduction(
    "reduce_mean", "The mean.", _record("ReduceMean", tf.reduce_mean, _mean_derivative)
)
reduce_max: Reduction = _reduction(
    "reduce_max",
    "The largest value. NaN wins, and ties share the gradient.",
    _record(
        "ReduceMax",
        tf.reduce_max,
        lambda d, x, axis: _extremum_derivative(d, x, reduce_max(x, axis, keepdims=True), axis),
    ),
)
reduce_min: Reduction = _reduction(
    "reduce_min",
    "The smallest value. NaN wins, and ties share the gradient.",
    _record(
        "ReduceMin",
        tf.reduce_min,
        lambda d, x, axis: _extremum_derivative(d, x, reduce_min(x, axis, keepdims=True), axis),
    ),
)
reduce_logsumexp: Reduction = _reduction(
    "reduce_logsumexp",
    "`log(sum(exp(x)))`, without overflow. Where that is infinite, its gradient is 0.",
    _record("ReduceLogsumexp", tf.reduce_logsumexp, _logsumexp_derivative),
)

_NORM = _record(
    "Norm",
    lambda x, axis, keepdims: tf.sqrt(tf.reduce_sum(x * x, axis, keepdims)),
    _norm_derivative,
)


@public
def norm(
    tensor: TensorLike, *, axis: Axes = None, keepdims: bool = False, name: str | None = None
) -> tf.Tensor:
    """The Euclidean norm, without overflow or underflow in the squares. Its gradient at 0 is 0."""
    return _reduce(_NORM, "norm", floats("norm", tensor), axis, keepdims, name)


def _mse_derivative(d: tf.Tensor, x: tf.Tensor, other: tf.Tensor, axis: Axes) -> tf.Tensor:
    return up(_mean_derivative(d, x, axis), multiply(2, subtract(x, other)))


_MSE = _record(
    "Mse",
    lambda a, b, axis, keepdims: tf.reduce_mean(tf.math.squared_difference(a, b), axis, keepdims),
    _mse_derivative,
    lambda d, y_true, y_pred, axis: _mse_derivative(d, y_pred, y_true, axis),
    saved_outputs=0,
)


@public
def mse(
    y_true: TensorLike, y_pred: TensorLike, *, axis: Axes = None, name: str | None = None
) -> tf.Tensor:
    """The mean squared error, over all axes unless `axis` is given. The shapes must be equal."""
    return _reduce(_MSE, "mse", floats("mse", y_true, y_pred), axis, False, name)
