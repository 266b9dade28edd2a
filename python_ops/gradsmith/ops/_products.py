"""Products of matrices and vectors, and the dense layer."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from gradsmith._compiler.elementwise import add, multiply, op_type_of, subtract, up
from gradsmith._compiler.schedule.costs import NARROW_LAYER
from gradsmith._convert import TensorLike, floats
from gradsmith._public import PUBLIC_OPS, public
from gradsmith._tf.inlining import is_inlining
from gradsmith._tf.records import RECORDS, Record
from gradsmith.ops._activations import DEFAULT_LEAK
from gradsmith.ops._reductions import reduce_sum
from gradsmith.ops._softmax import log_softmax, softmax

FUSED_ACTIVATIONS = ("linear", "relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu", "softplus")
# These need a whole row, so they run after the product.
_ROW_ACTIVATIONS: dict[str, Callable[..., tf.Tensor]] = {
    "softmax": softmax,
    "log_softmax": log_softmax,
}
ACTIVATIONS = (*FUSED_ACTIVATIONS, *_ROW_ACTIVATIONS)


def _matmul_a_derivative(
    d: tf.Tensor, a: tf.Tensor, b: tf.Tensor, transpose_a: bool, transpose_b: bool
) -> tf.Tensor:
    return matmul(b, d, transpose_b, True) if transpose_a else matmul(d, b, False, not transpose_b)


def _matmul_b_derivative(
    d: tf.Tensor, a: tf.Tensor, b: tf.Tensor, transpose_a: bool, transpose_b: bool
) -> tf.Tensor:
    return matmul(d, a, True, transpose_a) if transpose_b else matmul(a, d, not transpose_a, False)


_MATMUL = Record(
    "Matmul",
    tf.matmul,
    _matmul_a_derivative,
    _matmul_b_derivative,
    attributes=["transpose_a", "transpose_b"],
)


@public
def matmul(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    output_type: tf.DType = None,
    grad_a: bool = False,
    grad_b: bool = False,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """The product of the matrices in the last two axes. The other axes broadcast.

    `a_is_sparse`, `b_is_sparse`, `grad_a` and `grad_b` are TensorFlow's hints, and have no effect.
    """
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        raise ValueError("matmul: a matrix cannot be both transposed and adjoint")
    a, b = floats("matmul", a, b)
    if output_type is not None:
        a, b = floats("matmul", tf.cast(a, output_type), tf.cast(b, output_type))
    return _MATMUL.kernel(
        a, b, bool(transpose_a or adjoint_a), bool(transpose_b or adjoint_b), name
    )


def _column(x: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(x, -1)


def _row(x: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(x, -2)


_DOT = Record(
    "Dot",
    lambda a, b: tf.reduce_sum(a * b, -1),
    lambda d, a, b: up(_column(d), b),
    lambda d, a, b: up(_column(d), a),
)
_OUTER = Record(
    "Outer",
    lambda a, b: _column(a) * _row(b),
    lambda d, a, b: reduce_sum(up(d, _row(b)), -1),
    lambda d, a, b: reduce_sum(up(d, _column(a)), -2),
)


@public
def dot(a: TensorLike, b: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The inner product over the last axis. The other axes broadcast."""
    return _DOT.kernel(*floats("dot", a, b), name)


@public
def outer(a: TensorLike, b: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The outer product over the last axis: (..., m) and (..., n) give (..., m, n)."""
    return _OUTER.kernel(*floats("outer", a, b), name)


@public
def cross(a: TensorLike, b: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The cross product over the last axis, which has length 3. The other axes broadcast."""
    a, b = floats("cross", a, b)
    if not all(x.shape[-1:].is_compatible_with([3]) for x in (a, b)):
        raise ValueError(f"cross: shapes {a.shape} and {b.shape} must both end in 3")
    u, v = tf.unstack(a, 3, axis=-1), tf.unstack(b, 3, axis=-1)
    pairs = ((1, 2), (2, 0), (0, 1))
    parts = [subtract(multiply(u[i], v[j]), multiply(u[j], v[i])) for i, j in pairs]
    return tf.stack(parts, -1, name or "cross")


def name_of(activation: Callable[..., Any]) -> str | None:
    """Our name for one of Keras's activations or one of our own, or None if we lack it."""
    for name in ACTIVATIONS:
        if activation is getattr(keras.activations, name) or activation is PUBLIC_OPS.get(name):
            return name
    return None


def activation_named(op: str, given: Any) -> str:
    """One of ACTIVATIONS."""
    name = "linear" if given is None else name_of(given) if callable(given) else given
    if isinstance(name, str) and name in (*ACTIVATIONS, "swish"):
        return "silu" if name == "swish" else name
    names = ", ".join(ACTIVATIONS)
    raise ValueError(f"{op}: there is no activation {given!r:.60}; choose from {names}")


def _activation_call(activation: str, z: tf.Tensor) -> tuple[Record, list[tf.Tensor]]:
    parameters = [DEFAULT_LEAK] if activation == "leaky_relu" else []
    return RECORDS[op_type_of(activation)], floats(activation, z, *parameters)


def activate(z: tf.Tensor, activation: str) -> tf.Tensor:
    return z if activation == "linear" else PUBLIC_OPS[activation](z)


def _stock_dense(x: tf.Tensor, w: tf.Tensor, b: tf.Tensor, activation: str) -> list[tf.Tensor]:
    # oneDNN ends the process on a fused product over an empty axis.
    z = (tf.reduce_sum(_column(x) * w, -2) if 0 in w.shape else tf.tensordot(x, w, 1)) + b
    if activation == "linear":
        return [z]
    record, inputs = _activation_call(activation, z)
    return [record.stock(*inputs)]


def dense_in_steps(x: tf.Tensor, w: tf.Tensor, b: tf.Tensor, activation: str) -> tf.Tensor:
    return activate(add(tf.squeeze(matmul(_row(x), w), -2), b), activation)


def _to_preactivation(
    d: tf.Tensor, x: tf.Tensor, w: tf.Tensor, b: tf.Tensor, activation: str
) -> tf.Tensor:
    if activation == "linear":
        return d
    record, inputs = _activation_call(activation, dense(x, w, b))
    return record.gradient_kernel(d, *inputs, skip=list(range(1, len(inputs))))[0]


def as_matrix(x: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 2:
        return x
    shape = tf.shape(x, tf.int64)
    return tf.reshape(x, [tf.reduce_prod(shape[:-1]), shape[-1]])


def no_bias(w: tf.Tensor) -> tf.Tensor:
    return tf.zeros(w.shape[-1:] if w.shape.is_fully_defined() else tf.shape(w)[-1:], w.dtype)


_DENSE = Record(
    "Dense",
    _stock_dense,
    lambda dz, x, w, b, activation: dense(dz, tf.transpose(w)),
    lambda dz, x, w, b, activation: matmul(as_matrix(x), as_matrix(dz), transpose_a=True),
    lambda dz, x, w, b, activation: dz,
    first_step=_to_preactivation,
    in_steps=dense_in_steps,
    attributes=["activation"],
    saved_outputs=2,
)


def fuses_in_steps(w: tf.Tensor, b: tf.Tensor) -> bool:
    """Whether `accelerate` is tracing, and would fuse this layer's steps with other ops."""
    is_layer = w.shape.rank == 2 and w.shape.is_fully_defined() and w.shape[1:] == b.shape
    # In steps, a 16-bit layer would be rounded three times.
    if not (is_inlining() and is_layer and w.dtype.size > 2):
        return False
    return max(w.shape) <= NARROW_LAYER or not tf.config.get_visible_devices("GPU")


@public
def dense(
    x: TensorLike,
    w: TensorLike,
    b: TensorLike = None,
    activation: str | None = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """`activation(x @ w + b)` in one kernel, for `x` of any rank.

    `activation` is None, "linear", "relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu" (or
    "swish") or "softplus". "softmax" and "log_softmax" run as a second kernel.
    """
    activation = activation_named("dense", activation)
    if activation in _ROW_ACTIVATIONS:
        return _ROW_ACTIVATIONS[activation](dense(x, w, b), name=name)
    if b is None:
        x, w = floats("dense", x, w)
        b = no_bias(w)
    x, w, b = floats("dense", x, w, b)
    if fuses_in_steps(w, b) and x.shape.rank == 2 and x.shape[1] == w.shape[0]:
        return activate(add(matmul(x, w), b), activation)
    return _DENSE.kernel(x, w, b, activation, name)[0]
