"""Calls of TensorFlow that, between them, reach every entry of the table of decompositions."""

import functools

import numpy as np
import tensorflow as tf
from support import gradients

import gradsmith as gs
from gradsmith._compiler.elementwise import FORMULAS

raw = tf.raw_ops
_random = np.random.default_rng(0)


def reals(*shape, low=-2.0, high=2.0):
    return tf.constant(_random.uniform(low, high, shape or (19, 3)))


def positive(*shape):
    return reals(*shape, low=0.3, high=3)


def unit(*shape):
    return reals(*shape, low=-0.9, high=0.9)


def kinks(*shape):
    """With ties, zeros, and the corners of activations."""
    return tf.constant(_random.choice([-2.5, -1, 0, 0, 0.5, 1, 6], shape or (19, 3)))


def extremes():
    return tf.constant([0.0, -1.5, np.inf, -np.inf, np.nan, 3e9, -3e9, 2.5], tf.float64)


def integers(dtype=tf.int32):
    """Their sums and products overflow. None is 0 or -1, so they may divide."""
    values = [dtype.min, dtype.min + 1, -70_000, -7, 2, 3, 50_000, dtype.max - 1, dtype.max]
    return tf.constant(_random.choice(values, (19, 3)), dtype)


def indices(high, *shape, low=0):
    return tf.constant(_random.integers(low, high, shape), tf.int32)


def masks(*shape):
    return tf.constant(_random.random(shape or (19, 3)) < 0.5)


def each(module, names, *draws):
    return [(getattr(module, name), [draw() for draw in draws]) for name in names.split()]


def binary(names, *draws):
    return [(lambda x, y, op=op: op(x=x, y=y), inputs) for op, inputs in each(raw, names, *draws)]


def slope(function):
    return lambda *inputs: gradients(lambda *x: tf.sin(function(*x)), list(inputs))


def long(dtype):
    return functools.partial(integers, dtype)


def ours(formula):
    def call(*inputs):
        if formula.name == "where":
            return gs.where(inputs[0] > 0.5, *inputs[1:])
        if formula.name == "polygamma":
            inputs = tf.floor(3 * inputs[0]), inputs[1]
        return formula.on_tensors(*(x + (formula.name == "acosh") for x in inputs))

    def with_gradients(*inputs):
        return call(*inputs), gradients(call, list(inputs)) if formula.derivatives else ()

    return with_gradients, [
        reals(5, low=0.1, high=0.9) for _ in range(formula.arity + (formula.name == "where"))
    ]


@gs.kernel
def _a_kernel(x):
    return gs.norm(x, axis=0) * gs.maximum(x, 0)


REDUCTIONS = "reduce_sum reduce_mean reduce_max reduce_min reduce_prod"


def squares():
    """Symmetric, with values that lie well apart."""
    a = unit(19, 3, 3) / 4
    return a + tf.linalg.matrix_transpose(a) + np.diag([2.0, 4, 6])


def squared(function):
    """A vector's sign is anybody's choice."""
    return lambda a: [x * x for x in function(a)]


def draws(x, seed):
    return [
        x * tf.random.stateless_normal(x.shape, seed, dtype=x.dtype),
        x * tf.random.stateless_uniform(x.shape, seed, dtype=x.dtype),
        tf.random.stateless_uniform(x.shape, seed, -5, 9, tf.int32),
        tf.random.split(seed),
        tf.random.stateless_categorical(tf.reshape(x, [1, -1])[:, :9], 5, seed),
        tf.bitcast(x, tf.int64) & tf.int64.min,
    ]


def draws_by_tries(x):
    seed, x = [3, 4], x * x
    return [
        tf.random.stateless_gamma(x.shape, seed, x),
        tf.random.stateless_poisson(x.shape, seed, 9 * x),
        tf.random.stateless_binomial(x.shape, seed, 60.0, x / 4),
    ]


def older_diagonals(a):
    diagonal = raw.MatrixDiagPartV2(input=a, k=0, padding_value=0)
    zeros = {"k": 0, "num_rows": -1, "num_cols": -1, "padding_value": 0}
    square = raw.MatrixDiagV2(diagonal=diagonal, **zeros)
    return raw.MatrixSetDiagV2(input=a, diagonal=tf.sin(diagonal), k=0) + square


def sparse_product(places, values, b):
    a = tf.SparseTensor(tf.cast(places, tf.int64), values, [4, 4])
    return tf.sparse.sparse_dense_matmul(a, b)


def in_complex_numbers(x, y):
    z = tf.linalg.adjoint(tf.complex(x, y)) * tf.math.conj(
        tf.complex(tf.transpose(y), 2 + tf.transpose(x))
    )
    return tf.abs(z) * tf.math.real(z) + tf.math.angle(z) * tf.math.imag(z)


FAMILIES = {
    "complex": [(in_complex_numbers, [reals(), reals()])],
    "bits": [
        *each(tf.bitwise, "bitwise_and bitwise_or bitwise_xor", integers, integers),
        *each(tf.bitwise, "left_shift right_shift", integers, integers),
        *each(tf.bitwise, "invert", integers),
        (draws, [reals(), indices(99, 2)]),
    ],
    "matrices": [
        *each(tf.linalg, "det slogdet inv cholesky", squares),
        *each(tf.linalg, "solve triangular_solve", squares, lambda: reals(19, 3, 2)),
        *each(tf.linalg, "qr", squares),
        (older_diagonals, [squares()]),
        (sparse_product, [indices(4, 19, 2), reals(19), reals(4, 3)]),
        (squared(tf.linalg.eigh), [squares()]),
        (squared(tf.linalg.svd), [squares()[:, :2]]),
    ],
    "functions": [
        *each(tf.math, "nextafter", reals, reals),
        *each(tf.math, "sin cos atan sinh cosh asinh tanh exp expm1 erf erfc sigmoid", reals),
        *each(tf.math, "softplus bessel_i0e bessel_i1e", reals),
        *each(tf.math, "tan asin acos atanh erfinv log1p", unit),
        *each(tf.math, "log sqrt rsqrt lgamma digamma reciprocal", positive),
        (
            lambda x: (tf.acosh(1 + x), raw.Inv(x=x), tf.math.polygamma(2 * tf.ones_like(x), x)),
            [positive()],
        ),
        *each(tf.math, "atan2", reals, reals),
    ],
    "kinks": [
        *each(tf.math, "abs sign floor ceil round rint negative square", kinks),
        *each(tf.nn, "relu relu6 elu selu softsign leaky_relu silu", kinks),
        *each(
            tf.math,
            "maximum minimum squared_difference divide_no_nan multiply_no_nan",
            kinks,
            kinks,
        ),
        *each(tf.math, "equal not_equal less less_equal greater greater_equal", kinks, kinks),
        *each(tf.math, "xlogy xlog1py", reals, positive),
        *each(tf.math, "xdivy", kinks, positive),
        # Where x is 0, TensorFlow's two mixed derivatives differ from each other.
        *(
            (lambda x, y, f=f: f(x, tf.stop_gradient(y)), [kinks(), positive()])
            for f in (tf.math.xlogy, tf.math.xlog1py)
        ),
        *each(tf.math, "is_nan is_inf is_finite", extremes),
    ],
    "arithmetic": [
        *binary("Add Sub Mul RealDiv Div FloorDiv FloorMod", kinks, positive),
        (
            lambda x, y: (x**y, x**3, x**-2, y**0.5, y**1.7, 2.0**x),
            [kinks() ** 2 + 0.5, positive()],
        ),
        (lambda x, y: x ** tf.round(y), [reals(), positive()]),
        (lambda x: tf.maximum(x, x[::-1]), [extremes()]),
        (lambda x, y: tf.add_n([x, y, x * y]), [reals(), reals()]),
        (lambda x, y: raw.ApproximateEqual(x=x, y=y, tolerance=0.7), [kinks(), kinks()]),
        (
            lambda x: tf.stop_gradient(raw.ClipByValue(t=x, clip_value_min=-1, clip_value_max=1)),
            [kinks()],
        ),
        (lambda x: tf.stop_gradient(raw.Snapshot(input=x)) * tf.identity(x), [reals()]),
        (
            lambda x: (raw.ZerosLike(x=x), raw.OnesLike(x=x), tf.ensure_shape(x, [None, 3])),
            [reals()],
        ),
        (lambda x, y: tf.linalg.cross(x, y), [reals(), reals()]),
        (
            lambda c, x, y: (tf.where(c[:, None], x, y), raw.Select(condition=c, x=x, y=y)),
            [masks(19), reals(), reals()],
        ),
    ],
    "integers": [
        *(
            case
            for dtype in (tf.int32, tf.int64)
            for case in [
                *binary(
                    "AddV2 Sub Mul SquaredDifference Maximum Minimum", long(dtype), long(dtype)
                ),
                *binary("FloorDiv FloorMod Div TruncateDiv TruncateMod", long(dtype), long(dtype)),
                *each(tf.math, "negative abs square sign", long(dtype)),
                (
                    lambda x: (x**3, (x * x) // 7, x + x > 0, tf.reduce_prod(x, 1)),
                    [integers(dtype)],
                ),
                (lambda x: (tf.reduce_max(x, 0), tf.reduce_min(x[:0], 0)), [integers(dtype)]),
            ]
        ),
        (
            lambda x: (tf.reduce_sum(x, 0), tf.cast(x, tf.int64), tf.cast(x, tf.float64)),
            [integers()],
        ),
        (
            lambda x: (tf.cast(tf.cast(x, tf.int32), tf.int64), tf.cast(x, tf.bool)),
            [integers(tf.int64)],
        ),
        (lambda x: tf.cast(x, tf.int32), [reals(low=-9, high=9)]),
        (
            lambda a, b: (a & b, a | b, ~a, tf.reduce_any(a, 1), tf.reduce_all(a, 1)),
            [masks(), masks()],
        ),
    ],
    "reductions": [
        *(
            (functools.partial(op, axis=axis, keepdims=axis == 0), [kinks(19, 3)])
            for op, _ in each(tf, REDUCTIONS)
            for axis in (0, -1, None)
        ),
        (lambda x: tf.reduce_prod(x, 0), [reals() * tf.constant(np.eye(19, 3) == 0, tf.float64)]),
        *(
            (functools.partial(op, axis=axis, exclusive=exclusive, reverse=reverse), [reals()])
            for op in (tf.cumsum, tf.math.cumprod, tf.math.cumulative_logsumexp)
            for axis in (0, -1)
            for exclusive, reverse in ((False, False), (True, True))
        ),
        (lambda x: (tf.cumsum(x, 1), tf.math.cumprod(x, 1)), [integers()]),
        (lambda x: tf.math.reduce_euclidean_norm(x, 1), [reals()]),
        (lambda x: (tf.argmax(x, 0), tf.argmin(x, 1, tf.int32)), [kinks()]),
        (lambda x: tuple(tf.math.top_k(x, 3)), [reals(4, 19)]),
        (lambda x: tf.math.in_top_k([3, 0, 18, 7], tf.cast(x, "float32"), 9), [reals(4, 19)]),
        (
            lambda x, y: [tf.searchsorted(x, y, side) for side in ("left", "right")],
            [tf.sort(kinks(4, 19)), kinks(4, 5)],
        ),
        (lambda a, b: tf.matmul(a, b, transpose_b=True), [reals(), reals(2, 3)]),
        (
            lambda a, b: (
                a @ b,
                raw.BatchMatMul(x=a, y=b),
                raw.BatchMatMulV3(x=a, y=b, Tout=a.dtype),
            ),
            [reals(19, 2, 3), reals(19, 3, 2)],
        ),
        (lambda a, b: tf.einsum("...ij,kj->k...i", a, b), [reals(19, 2, 3), reals(4, 3)]),
    ],
    "networks": [
        *each(tf.nn, "softmax log_softmax l2_loss", reals),
        (tf.nn.bias_add, [reals(), reals(3)]),
        (lambda x, b: tf.nn.bias_add(x, b, "NCHW"), [reals(2, 3, 2, 2), reals(3)]),
        (
            lambda x, y: tf.nn.softmax_cross_entropy_with_logits(tf.stop_gradient(y), x),
            [reals(), positive()],
        ),
        (tf.nn.sparse_softmax_cross_entropy_with_logits, [indices(3, 19), reals()]),
    ],
    "arrays": [
        (lambda x: (tf.reshape(x, [-1]), tf.reshape(x, [3, 1, 19]), tf.transpose(x)), [reals()]),
        (lambda x: (tf.squeeze(tf.expand_dims(x, -2)), tf.reverse(x, [0, 1])), [reals()]),
        (lambda x, y: (tf.concat([x, y], 0), tf.stack([x, y], -2)), [reals(), reals()]),
        (lambda x: (tf.unstack(x, axis=1), tf.split(x, [4, -1]), tf.split(x, 3, 1)), [reals()]),
        (
            lambda x: (x[2:-3:2, None, -1], x[..., ::-1], x[-30:4], tf.slice(x, [1, 0], [5, -1])),
            [reals()],
        ),
        (lambda x, n: (tf.roll(x, [2, -4], [0, 1]), tf.roll(x, n, 0)), [reals(), tf.constant(-23)]),
        (lambda x: (tf.tile(x, [2, 3]), tf.broadcast_to(x[:, :1], [2, 19, 4])), [reals()]),
        (
            lambda x: (tf.fill([19, 2], x), tf.cast(tf.range(3, 4000, 2), x.dtype) * x),
            [tf.constant(1.5, tf.float64)],
        ),
        (
            lambda x: [
                tf.pad(x, [[2, 1], [0, 2]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")
            ],
            [reals()],
        ),
        (lambda x: tf.pad(x, [[1, 1], [1, 0]], constant_values=2), [reals()]),
    ],
    "picks": [
        (
            lambda x, i: (tf.gather(x, i), tf.gather(x, i, batch_dims=1)),
            [reals(), indices(3, 19, 2)],
        ),
        (tf.gather_nd, [reals(5, 4, 2), indices(4, 19, 2)]),
        (lambda i: (tf.one_hot(i, 4), tf.one_hot(i, 20, 2, -1, axis=0)), [indices(5, 19, low=-1)]),
        (lambda x, i: tf.math.unsorted_segment_sum(x, i, 4), [reals(), indices(4, 19, low=-1)]),
        (lambda i, x: tf.scatter_nd(i, x, [4, 5, 3]), [indices(4, 19, 2), reals()]),
        (tf.tensor_scatter_nd_add, [reals(4, 3), indices(4, 19, 1), reals()]),
        (tf.tensor_scatter_nd_sub, [reals(4, 3), indices(4, 19, 1), reals()]),
        (tf.tensor_scatter_nd_update, [reals(4, 3), indices(4, 1, 1), reals(1, 3)]),
        (
            lambda x: [tf.linalg.band_part(x, *band) for band in [(-1, 0), (1, 1), (0, -1)]],
            [reals(2, 4, 5)],
        ),
        *((tf.linalg.diag_part, [reals(2, n, n)]) for n in (3, 19)),
        (lambda x, d: (tf.linalg.diag(d), tf.linalg.set_diag(x, d)), [reals(19, 3, 3), reals()]),
    ],
    "images": [
        *(
            (function, inputs)
            for forward, inputs in [
                (
                    lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"),
                    [reals(2, 5, 6, 2), reals(2, 3, 2, 3)],
                ),
                (
                    lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "VALID", "NDHWC"),
                    [reals(2, 3, 2, 4, 2), reals(2, 1, 2, 2, 3)],
                ),
                (
                    lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME", dilations=[2, 1]),
                    [reals(2, 5, 4, 2), reals(2, 2, 2, 1)],
                ),
                (lambda x: tf.nn.avg_pool2d(x, 2, 1, "SAME"), [reals(2, 3, 4, 2)]),
            ]
            for function in (forward, slope(forward))
        ),
    ],
    "tapes": [
        *((slope(f), x) for f, x in each(tf.math, "tanh sigmoid softplus", reals)),
        *((slope(f), x) for f, x in each(tf.math, "sqrt rsqrt reciprocal", positive)),
        *((slope(f), x) for f, x in each(tf.nn, "relu relu6 leaky_relu elu selu", kinks)),
        (lambda y, d: (raw.InvGrad(y=y, dy=d), raw.TanhGrad(y=y, dy=d)), [reals(), reals()]),
        (
            lambda d, y: (
                raw.EluGrad(gradients=d, outputs=y),
                raw.SeluGrad(gradients=d, outputs=y),
            ),
            [reals(), kinks()],
        ),
        (
            lambda d, x: tf.stop_gradient(raw.SoftsignGrad(gradients=d, features=x)),
            [reals(), reals()],
        ),
        (slope(tf.nn.bias_add), [reals(), reals(3)]),
        (slope(lambda x: x[1::2, -1] * x[:-1:2, 0]), [reals()]),
        (slope(lambda x, y: tf.reduce_mean(x * y, 0) + tf.reduce_max(x)), [reals(), reals(3)]),
    ],
}

# TensorFlow has these in float32 alone, or has no gradient for their gradients.
FIRST_ORDER = [
    (function, [tf.cast(reals(*shape), tf.float32)])
    for forward, shape in [
        (lambda x: tf.nn.max_pool2d(x, 2, 1, "SAME"), (2, 3, 4, 2)),
        (lambda x: tf.nn.avg_pool3d(x, 2, 1, "SAME"), (2, 3, 2, 4, 2)),
        (lambda x: tf.image.resize(x, [5, 3]), (2, 3, 4, 2)),
        (lambda x: tf.image.resize(x, [5, 3], "nearest"), (2, 3, 4, 2)),
        (lambda x: draws_by_tries(x)[0], (19, 3)),
    ]
    for function in (forward, slope(forward))
]
FIRST_ORDER.append((draws_by_tries, [tf.cast(reals(), tf.float32)]))

# `accelerate` meets these as ops. Inside a kernel they are traced before they get so far.
OURS = [
    *(ours(formula) for formula in FORMULAS.values() if formula.native),
    *each(gs, "reduce_sum reduce_mean reduce_max reduce_min reduce_logsumexp norm", kinks),
    *each(gs, "softmax log_softmax", reals),
    *each(gs, "dot outer cross mse softmax_cross_entropy", reals, reals),
    (lambda x: gs.softmax_cross_entropy(tf.argmin(x, -1), x), [reals()]),
    (lambda x, w, b: gs.matmul(gs.dense(x, w, b, "tanh"), w), [reals(), reals(3, 3), reals(3)]),
    (
        lambda x, y: gs._tf.records.sum_like(gs._tf.records.broadcast_like(y, x) * x, y),
        [reals(), reals(3)],
    ),
    (slope(_a_kernel), [kinks()]),
]
