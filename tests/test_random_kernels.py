"""Random kernels have the values, and the first and second derivatives, of their own Python."""

import numpy as np
import pytest
import tensorflow as tf
from random_kernels import draw
from support import gradients

import gradsmith as gs

KERNELS_A_BATCH, STEPS = 4, 7


def batch(number):
    """Several kernels as one, which compiles faster."""
    drawn = [draw(number * KERNELS_A_BATCH + i, STEPS) for i in range(KERNELS_A_BATCH)]

    def function(*inputs):
        remaining = iter(inputs)
        return tuple(f(*(next(remaining) for _ in own)) for f, own in drawn)

    return gs.kernel(function), [tensor for _, own in drawn for tensor in own]


def two_orders(function, inputs):
    random = np.random.default_rng(0)
    values = function(*inputs)
    upstream, direction = (
        [tf.constant(random.normal(size=x.shape)) for x in tensors] for tensors in (values, inputs)
    )

    def slopes(*x):
        found = gradients(lambda *x: list(function(*x)), list(x), upstream)
        return [tf.convert_to_tensor(gradient) for gradient in found]

    return [*values, *slopes(*inputs), *gradients(slopes, inputs, direction)]


@pytest.mark.parametrize(
    "number", [*range(6), *(pytest.param(n, marks=pytest.mark.full) for n in range(6, 60))]
)
def test_random_kernels(number, device):
    kernel, inputs = batch(number)
    pairs = zip(two_orders(kernel, inputs), two_orders(kernel.python, inputs), strict=True)
    for i, (found, expected) in enumerate(pairs):
        expected = tf.convert_to_tensor(expected).numpy()
        tolerance = 1e-10 * (1 + np.abs(expected).max())
        np.testing.assert_allclose(
            found, expected, 0, tolerance, err_msg=f"result {i}", strict=True
        )
