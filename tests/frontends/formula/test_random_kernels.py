"""Random kernels have the values, and the first and second derivatives, of their own Python."""

import numpy as np
import pytest
import tensorflow as tf
from random_kernels import WITH_LOOPS, draw
from support import gradients, together

import gradsmith as gs

KERNELS_A_BATCH, STEPS = 4, 7


def batch(kind, number):
    """Several kernels as one, which compiles faster."""
    seeds = range(number * KERNELS_A_BATCH, (number + 1) * KERNELS_A_BATCH)
    drawn = [draw(number, 3, WITH_LOOPS)] if kind == "loops" else [draw(x, STEPS) for x in seeds]
    function, inputs = together(drawn)
    return gs.kernel(function), inputs


def assert_near(found, expected, tolerance, label):
    expected = tf.convert_to_tensor(expected).numpy()
    allowed = tolerance * (1 + np.abs(expected).max())
    np.testing.assert_allclose(found, expected, 0, allowed, err_msg=label, strict=True)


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


@pytest.mark.parametrize("kind", ["plain", "loops"])
@pytest.mark.parametrize("number", range(60))
@pytest.mark.quick_for("2")
@pytest.mark.quick_on_this_cpu
def test_random_kernels(kind, number, device):
    kernel, inputs = batch(kind, number)
    pairs = zip(two_orders(kernel, inputs), two_orders(kernel.python, inputs), strict=True)
    for i, (found, expected) in enumerate(pairs):
        assert_near(found, expected, 1e-10, f"result {i}")


@pytest.mark.parametrize("kind", ["plain", "loops"])
@pytest.mark.parametrize("number", range(40))
@pytest.mark.quick_for("2")
def test_random_kernels_vectorise_and_export(kind, number):
    kernel, inputs = batch(kind, number)
    stacked = [i for i in range(len(inputs)) if (i + number) % 3]
    items = [[x * (1 - k / 8) if i in stacked else x for i, x in enumerate(inputs)] for k in (0, 1)]

    def results(function, *x):
        return [*function(*x), *map(tf.convert_to_tensor, gradients(function, list(x)))]

    def of_item(own):
        return results(kernel, *(own.get(i, x) for i, x in enumerate(inputs)))

    batches = {i: tf.stack([item[i] for item in items]) for i in stacked}
    kernel(*inputs)
    # Items whose loops are counted by their own data are taken one after another.
    may_loop = "is_bound=False" in kernel.source("graph")
    mapped = tf.vectorized_map(of_item, batches, fallback_to_while_loop=may_loop)
    for k, item in enumerate(items):
        with gs.portable():
            replayed = results(kernel, *item)
        for i, expected in enumerate(results(kernel.python, *item)):
            assert_near(mapped[i][k], expected, 1e-10, f"mapped result {i}")
            assert_near(replayed[i], expected, 1e-6, f"replayed result {i}")
