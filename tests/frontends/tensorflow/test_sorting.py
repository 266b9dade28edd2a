"""Sorts and long running totals are compiled, and give what TensorFlow's do."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs


def with_ties(shape, dtype):
    random = np.random.default_rng(0)
    x = np.round(random.normal(size=shape) * 10.0 ** random.integers(0, 8, shape)).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[:4] = np.inf, -0.0, -np.inf, 0.0
    return tf.constant(x)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "float16"])
@pytest.mark.quick_for("float32", "int64")
def test_rows_are_sorted_with_ties_in_order(dtype, device):
    kernel = gs.kernel(lambda x: tuple(gs.top_k(x, 65)))
    for shape in (3, 2, 65), (1, 2, 777):
        with np.errstate(over="ignore"):
            x = with_ties(shape, dtype)
        for found, expected in zip(kernel(x), tf.math.top_k(x, 65), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_a_nan_comes_first_in_a_kernel(device):
    x = np.float32([*range(70), np.nan, np.inf, -np.nan])
    assert kernel_of_places(x)[:4].numpy().tolist() == [70, 72, 71, 69]


@gs.kernel
def kernel_of_places(x):
    return gs.top_k(x, x.shape[0]).indices


def test_too_few_values():
    with pytest.raises(ValueError, match="length 70 does not hold 71 values"):
        gs.kernel(lambda x: gs.top_k(x, 71).values)(tf.ones(70))


def sliced_distance(x, y):
    return tf.reduce_mean(tf.square(tf.cumsum(tf.sort(x, axis=0) - tf.sort(y, axis=0))))


def resampled(x, y):
    def step(_, x):
        return _ + 1, tf.sin(
            tf.gather(x, tf.argsort(x[:, 0] * y[:, 0], direction="DESCENDING")) + y
        )

    return tf.reduce_sum(tf.while_loop(lambda i, _: i < 3, step, (0, x))[1] * y)


@pytest.mark.parametrize("function", [sliced_distance, resampled])
def test_a_program_that_sorts_is_one_kernel(function):
    inputs = list(tf.constant(np.random.default_rng(0).normal(size=(2, 1500, 3))))
    fast = gs.accelerate(function, strict=True)
    assert "1 kernel" in str(gs.explain(function, *inputs))
    assert_close(fast(*inputs), function(*inputs), 1e-12)
    for found, expected in zip(gradients(fast, inputs), gradients(function, inputs), strict=True):
        assert_close(found, expected, 1e-12)


@pytest.mark.parametrize("runs", [1, 2, 4, 5])
def test_sorted_runs_are_merged_with_ties_in_order(runs):
    random = np.random.default_rng(runs)
    parts = [-np.sort(random.integers(-90, 90, random.integers(130, 300))) for _ in range(runs)]
    x = np.concatenate(parts).astype("float32")
    np.testing.assert_array_equal(any_length_of_places(x), np.argsort(-x, kind="stable")[:130])


any_length_of_places = gs.kernel(lambda x: gs.top_k(x, 130).indices)


def test_long_running_totals_of_integers_and_of_exponentials():
    def totals(x):
        counts = tf.cumsum(tf.cast(x > 0, tf.int32) * 2**29, reverse=True)
        return counts, tf.math.cumulative_logsumexp(x * tf.range(3000.0))

    x = tf.random.stateless_normal([3000], [1, 2])
    (counts, sums), expected = gs.accelerate(totals, strict=True)(x), totals(x)
    np.testing.assert_array_equal(counts, expected[0])
    np.testing.assert_allclose(sums, expected[1], 1e-6, 1e-6)
