"""Small inputs that tensor libraries tend to get wrong, by kind."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from support import as_float64, derivative, forward_derivative, gradients

import gradsmith as gs
from gradsmith.ops._products import FUSED_ACTIVATIONS

pytestmark = pytest.mark.usefixtures("backend")
INF, NAN = np.inf, np.nan
c = tf.constant


def expect(found, expected, rtol=1e-5):
    np.testing.assert_allclose(as_float64(found), expected, rtol=rtol)


def test_powers_at_zero():
    expect(derivative(lambda x: gs.pow(x, [0, 1, 2]))(c(0.0)), 1)
    expect(derivative(lambda x: gs.pow(x, [1, 3, 2]), 2)(c(0.0)), 2)
    expect(derivative(lambda x: gs.pow(x, [0, 1, 2, 3, 4]), 3)(c(0.0)), 6)
    expect(derivative(lambda y: gs.pow([0, 3], y))(c([2.5, 2.5])), [0, 17.1257])
    expect(derivative(lambda y: gs.pow(0, y), 2)(c(2.5)), 0)
    expect([derivative(gs.cube, order)(c(0.0)) for order in (1, 2, 3, 4)], [0, 0, 6, 0])


def test_unused_branch():
    expect(derivative(lambda x: gs.where(x < 5, gs.exp(x), x))(c(120.0)), 1)
    x = c([-2.0, 3.0])
    expect(derivative(lambda w: gs.where(x > 0, gs.multiply(w, gs.log(x)), 0))(c(1.0)), 1.09861)
    expect(derivative(lambda x: gs.square(gs.sqrt(gs.reduce_sum(gs.square(x)))))(c([0.0, 0.0])), 0)
    expect(derivative(lambda x: gs.square(gs.norm(x)))(c([0.0, 0.0])), 0)


@pytest.mark.parametrize("order, expected", [(2, 2), pytest.param(3, 0, marks=pytest.mark.full)])
def test_unused_branch_in_every_nesting_of_modes(order, expected):
    for modes in itertools.product([derivative, forward_derivative], repeat=order):
        if modes == (forward_derivative, forward_derivative, derivative):
            continue  # TensorFlow 2.22 fails on this nesting, with its own ops too.
        function = functools.reduce(
            lambda inner, mode: mode(inner),
            modes,
            lambda x: gs.where(x > 0, gs.multiply(x, gs.log(x)), gs.square(x)),
        )
        expect(function(c(0.0)), expected)


@pytest.mark.parametrize("activation", FUSED_ACTIVATIONS)
def test_unused_branch_through_a_fused_activation(activation):
    def layer(b):
        return gs.where([False, True], gs.dense([[1.0]], [[1.0, 1.0]], b, activation), 0)

    for poison in (NAN, INF, -INF):
        assert derivative(layer)(c([poison, 0.5]))[0] == 0


def test_needless_overflow():
    expect(gradients(gs.divide, [c(3e-25), c(2e-25)])[1], -7.5e24)
    expect(gradients(gs.divide, [c(3e25), c(2e25)])[1], -7.5e-26)
    expect(gradients(gs.atan2, [c(3e-25), c(4e-25)]), [1.6e24, -1.2e24])
    expect(gradients(gs.atan2, [c(3e25), c(4e25)]), [1.6e-26, -1.2e-26])
    expect(derivative(lambda x: gs.gelu(x, approximate=True))(c(300, tf.float16)), 1)
    expect(gs.reduce_logsumexp([1e30, 1e30]), 1e30)
    expect(derivative(gs.reduce_logsumexp)(c([1e30, 1e30])), 0.5)
    expect(gs.reduce_logsumexp([[-INF, -INF], [INF, 0]], 1), [-INF, INF])
    for scale in (1e-30, 1e30):
        expect(gs.norm([3 * scale, 4 * scale]), 5 * scale)
        expect(derivative(gs.norm)(c([3 * scale, 4 * scale])), [0.6, 0.8])


@pytest.mark.parametrize(
    "op", [gs.silu, gs.gelu, functools.partial(gs.gelu, approximate=True), gs.softplus, gs.relu]
)
def test_activations_far_out(op):
    x = c([-INF, -3e38, 3e38, INF])
    expect(op(x), [0, 0, 3e38, INF])
    expect(derivative(op)(x), [0, 0, 1, 1])
    expect(derivative(op, 2)(x), 0)


@pytest.mark.parametrize("op", [gs.gaussian, gs.erf, gs.tanh, gs.sigmoid])
def test_flat_tails_have_no_slope(op):
    for order in (1, 2):
        expect(derivative(op, order)(c([-INF, -3e38, 3e38, INF])), 0)


def test_cross_entropy():
    loss = gs.softmax_cross_entropy
    expect(loss([1.0, 0, 0], [1, -INF, 2]), 1.31326)
    expect(loss(0, [1, -INF, 2]), 1.31326)
    expect(derivative(lambda x: loss([1.0, 0, 0], x))(c([1, -INF, 2])), [-0.731059, 0, 0.731059])
    expect(derivative(lambda x: loss([0.0, 0.0], x))(c([1.0, 3.0])), [0, 0])
    expect(loss(2, [3e7, 3e7, 3e7]), 1.09861)
    expect(loss([0.0, 0, 1], [3e7, 3e7, 3e7]), 1.09861)
    expect(gs.log_softmax([3e7, 3e7, 3e7]), -1.09861)


def test_long_sums():
    tenths = tf.fill((3_000_000, 2), 0.1)
    expect(gs.reduce_sum(tenths, 0), 300_000, 1e-6)
    expect(gs.reduce_sum(tf.ones((9000, 2), tf.float16), 0), 9000)
    expect(gs.reduce_mean(tf.fill([70_000], c(1.5, tf.float16))), 1.5)


def test_long_sums_inside_other_ops():
    rows = 300_000
    tenths, ones = tf.fill((rows, 2), 0.1), tf.ones((rows, 2))
    expect(gradients(gs.multiply, [tenths, c([1.0, 1.0])])[1], rows / 10, 1e-6)
    expect(gs.dot(tenths[:, 0], ones[:, 0]), rows / 10, 1e-6)
    expect(gs.mse(tenths, 2 * tenths), 0.01, 1e-6)
    expect(gs.scatter_add(tenths, tf.zeros(rows, tf.int32), 1), rows / 10, 1e-6)
    half = tf.ones((9000, 2), tf.float16)
    expect(gs.matmul(half, half, transpose_a=True), 9000)
    expect(gradients(gs.dense, [half, half[:2], half[0]])[2], 9000)
    expect(gs.scatter_add(half, tf.zeros(9000, tf.int32), 1), 9000)


def test_float64_constants():
    minus_one = c(-1, tf.float64)
    assert gs.leaky_relu(minus_one, 0.2).numpy() == -0.2
    assert gs.dense([[minus_one]], [[1]], activation="leaky_relu").numpy() == -0.2
    assert gs.multiply(minus_one, 0.1).numpy() == -0.1
    assert gs.clip_by_value(minus_one, [0.1], 1).numpy() == 0.1
    assert gs.gather([minus_one], 1, fill_value=0.1).numpy() == 0.1
    expect(gs.gelu(c(1.3, tf.float64)), 1.1741593700387066, 1e-15)


def test_shapes():
    expect(
        gs.reduce_sum(gs.multiply(tf.ones((2, 1, 3, 1, 2, 1)), tf.ones((1, 2, 1, 2, 1, 3)))), 144
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\(3,\) and \(3, 1\)"):
        gs.mse(tf.ones(3), tf.ones((3, 1)))
    expect(gs.losses.MeanSquaredError()(c([1.0, 2, 3]), c([[1.0], [2], [3]])), 0)
    product = gs.matmul(tf.ones((2, 1, 0)), tf.ones((2, 0, 2)))
    np.testing.assert_array_equal(product, np.zeros((2, 1, 2), np.float32), strict=True)
    slopes = derivative(lambda b: gs.add(tf.ones((2, 0)), b))(tf.ones((2, 1)))
    np.testing.assert_array_equal(slopes, np.zeros((2, 1), np.float32), strict=True)


def test_nan_propagates():
    expect(gs.reduce_max([4, NAN, 7]), NAN)
    expect(gs.maximum([NAN, 6], [6, NAN]), NAN)
    expect(gs.minimum([NAN, 6], [6, NAN]), NAN)
    expect(gs.clip_by_value([NAN, 1, 1], [0, NAN, 0], [2, 2, NAN]), NAN)
    for activation in FUSED_ACTIVATIONS:
        expect(gs.dense([[NAN]], [[1]], activation=activation), NAN)
    for op in (gs.relu, gs.leaky_relu, gs.sign, gs.softmax):
        expect(op([NAN]), NAN)


@pytest.mark.parametrize("op", [gs.reduce_max, gs.reduce_min, gs.reduce_logsumexp, gs.norm])
def test_nan_survives_at_any_place_in_a_reduction(op):
    square = np.where(np.eye(70), NAN, 1)
    expect(op(square, axis=0), NAN)
    expect(op(square, axis=1), NAN)
    for place in (0, 5000, -1):
        long = np.ones(9001)
        long[place] = NAN
        expect(op(long), NAN)


def test_ties_and_repeats():
    expect(derivative(gs.reduce_max)(c([9.0, 2, 9, 9])), [1 / 3, 0, 1 / 3, 1 / 3])
    expect(derivative(gs.reduce_min)(c([1.0, 2, 1])), [0.5, 0, 0.5])
    expect(gradients(gs.maximum, [c(1.0), c(1.0)]), 0.5)
    expect(gradients(gs.minimum, [c(1.0), c(1.0)]), 0.5)
    expect(derivative(lambda x: gs.gather(x, [2, 0, 2, 2]))(tf.ones(3)), [1, 0, 3])
    expect([derivative(op)(c(0.0)) for op in (gs.relu, gs.abs)], 0)


def test_second_derivatives():
    x = c([-60.0, 25.0])
    expect(derivative(gs.softplus, 2)(x), [8.75651e-27, 1.38879e-11])
    expect(derivative(gs.sigmoid, 2)(x), [8.75651e-27, -1.38879e-11])
    expect(derivative(gs.tanh)(x / 2), [4 * 8.75651e-27, 4 * 1.38879e-11])
    expect(derivative(lambda x: gs.square(gs.subtract(gs.exp(x), 1)), 2)(c(0.0)), 2)
