"""Complex numbers are compiled, with TensorFlow's values and its conventions for gradients."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close

import gradsmith as gs
from gradsmith._tf import complex_tensors


def drawn(*shape, dtype="complex128"):
    real, imag = np.random.default_rng(shape).normal(size=(2, *shape))
    return tf.constant((real + 1j * imag).astype(dtype))


def assert_same(found, expected, tolerance=1e-12):
    for x, y in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        assert x.dtype == y.dtype
        assert_close(
            *(complex_tensors.as_pairs(tf.convert_to_tensor(z)) for z in (x, y)), tolerance
        )


def with_gradients(function):
    def both(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = function(*inputs)
            loss = tf.reduce_sum(tf.sin(complex_tensors.as_pairs(y) + 1))
        return y, tape.gradient(loss, inputs, unconnected_gradients="zero")

    return both


def assert_compiled_alike(function, inputs, **options):
    """With the tape around it and inside it. `strict` leaves no op for lack of a form."""
    expected = with_gradients(tf.function(function))(*inputs)
    options = {"strict": True} | options
    inside = gs.accelerate(with_gradients(function), **options)
    outside = with_gradients(gs.accelerate(function, **options))
    assert_same(inside(*inputs), expected)
    assert_same(outside(*inputs), expected)


real, imag, conj = tf.math.real, tf.math.imag, tf.math.conj
OPS = {
    "arithmetic": lambda z, w: (z * w - w) / (z + 2j) + tf.math.reciprocal(w) - tf.square(z) ** 3,
    "functions": lambda z, w: tf.exp(z) * tf.math.log(w) + tf.sqrt(z) - tf.sin(w) * tf.cos(z),
    "parts": lambda z, w: tf.complex(tf.abs(z) * imag(w), tf.math.angle(conj(z))[0] + real(w)[:1]),
    "powers": lambda z, w: z * tf.cast(tf.abs(z - w) ** 2 + tf.square(tf.abs(w)), z.dtype),
    "casts": lambda z, w: tf.cast(tf.cast(z, tf.float64) + tf.abs(w), z.dtype) * tf.ones_like(z),
    "choices": lambda z, w: tf.where((z == z[0]) | (real(w) > 0), z, tf.where(z != w, w, 1 - 2j)),
    "movement": lambda z, w: tf.concat([tf.roll(z, 1, 0), tf.stack([w, z])[1, ::-1]], 1)[:, 2:],
    "sums": lambda z, w: tf.cumsum(z) * tf.reduce_mean(w, 0) + tf.reduce_sum(z * w),
    "picks": lambda z, w: tf.gather(z, [2, 0, 2], axis=1) * tf.pad(w[:, :2], [[0, 0], [1, 0]]),
    "products": lambda z, w: tf.linalg.adjoint(z) @ w + tf.einsum("ia,ib->ba", z, w),
    "adjoints": lambda z, w: tf.matmul(z[None], w[None], adjoint_a=True) * [1j, 2, 3 - 1j],
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.usefixtures("without_compiler")
def test_values_and_gradients(name):
    def function(z, w):
        y = OPS[name](z * w + 1, w * w - z)
        return y / tf.complex(1 + tf.abs(y), tf.abs(y))

    assert_compiled_alike(function, [drawn(20, 3), drawn(20, 3)[::-1]])


def test_extremes_and_the_cut():
    def function(z):
        roots = tf.sqrt(z)
        return tf.abs(z), real(roots), imag(roots), real(z / (z + z)), tf.math.angle(z)

    z = tf.constant([3e30 + 4e30j, 3e-30 - 4e-30j, -4, complex(-4, -0.0), 2j], tf.complex64)
    for found, expected in zip(gs.accelerate(function, strict=True)(z), function(z), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    at_zero = gs.accelerate(with_gradients(lambda z: tf.abs(z * 2 - z * z)), strict=True)
    assert_same(at_zero(0 * z), (tf.zeros(5), [0 * z]), 0)


def escape(c, z):
    def step(z, _):
        return tf.cond(tf.abs(z[0]) < 0.5, lambda: z * z + c, lambda: conj(z) / 2)

    return tf.scan(step, tf.range(6), z)


@pytest.mark.parametrize(
    "length, words", [(40, "with a loop"), (None, "if unknown lengths are equal")]
)
@pytest.mark.quick_for("40")
def test_a_loop_is_one_kernel(length, words):
    inputs, specs = (
        [drawn(40) / 4, drawn(40)[::-1] / 4],
        [tf.TensorSpec([length], "complex128")] * 2,
    )
    assert words in str(gs.explain(escape, *specs))
    assert_compiled_alike(escape, inputs, input_signature=specs, strict=bool(length))


def test_kernels_stand_between_ffts_with_a_second_order():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            z = tf.signal.fft(tf.exp(tf.complex(-x * x, 3 * x)) * tf.complex(x, 1.0))
            loss = tf.reduce_sum(tf.abs(tf.signal.ifft(z * conj(z) * z / 99 + z)) ** 2)
        return tape.gradient(loss, x)

    x = tf.linspace(-2.0, 2.0, 64)
    assert "FFT" in str(gs.explain(slope, x)) and "ComplexAbs" not in str(gs.explain(slope, x))
    assert_same(with_gradients(gs.accelerate(slope))(x), with_gradients(slope)(x), 2e-3)


@pytest.mark.full
def test_a_formula_may_work_in_complex_numbers():
    turns = drawn(30)
    kernel = gs.kernel(lambda x: tf.abs(tf.reduce_sum(tf.complex(x, x * x) * turns)))
    x = tf.linspace(tf.constant(0.0, tf.float64), 1, 30)
    assert_close(kernel(x), abs(np.sum((x.numpy() + 1j * x.numpy() ** 2) * turns.numpy())), 1e-13)
    gs.check_gradients(kernel, x, order=2)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_modulus_and_its_gradient_hold_over_the_whole_range(dtype):
    limits = np.finfo(dtype)
    sizes = 2.0 ** np.arange(limits.minexp + 3, limits.maxexp - 2)
    z = tf.constant((sizes * (0.6 - 0.8j)).astype(dtype))
    with tf.GradientTape() as tape:
        tape.watch(z)
        found = gs.accelerate(lambda z: tf.abs(-conj(-z)) + 0, strict=True)(z)
    np.testing.assert_allclose(found, sizes, 4 * limits.eps)
    np.testing.assert_allclose(tape.gradient(found, z), 0.6 - 0.8j, 4 * limits.eps)


def test_a_few_ops_do_not_repay_taking_their_complex_inputs_apart():
    def update(w, slope, damping):
        return (w - 0.01 * slope) / (1 + 0.1 * damping)

    assert "0 kernels" in gs.explain(update, *(drawn(30) for _ in range(3)))


@pytest.mark.parametrize("length, is_in_turn", [(64, True), (16_384, False)])
def test_long_transforms_in_a_loop_may_run_side_by_side(length, is_in_turn):
    def smoothed(x):
        for _ in tf.range(3):
            x = tf.sin(tf.signal.irfft(tf.signal.rfft(x)) * tf.signal.irfft(tf.signal.rfft(2 * x)))
        return x

    trace = gs.accelerate(smoothed).get_concrete_function(tf.zeros(length))
    assert trace.runner._is_in_turn == is_in_turn
