"""Filters of 3 x 3 over many channels, which a step of a model takes by Winograd's method."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close

from gradsmith._compiler.frontends.tensorflow.function import accelerated
from gradsmith._tf.fallback import Net


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def by_shifts(x, w):
    """The direct sum, in float64."""
    x = np.pad(np.float64(x), [(0, 0), (1, 1), (1, 1), (0, 0)])
    height, width = x.shape[1] - 2, x.shape[2] - 2
    with np.errstate(invalid="ignore"):
        return sum(x[:, i : i + height, j : j + width] @ w[i, j] for i, j in np.ndindex(3, 3))


def convolved(x, w, d=None):
    """With an upstream gradient, also the two gradients."""
    with tf.GradientTape() as tape:
        tape.watch([x, w])
        y = tf.nn.conv2d(x, w, 1, "SAME")
    return y if d is None else [y, *tape.gradient(y, [x, w], d)]


same = accelerated(convolved, Net("step", strict=True), None, is_whole_step=True)


def test_it_is_not_the_direct_sum():
    x, w = normal(2, 7, 9, 33), normal(3, 3, 33, 70)
    direct = accelerated(convolved, Net("function", strict=True), None)
    for found, other in zip(*(f(x, w, normal(2, 7, 9, 70)) for f in (same, direct)), strict=True):
        assert np.any(found != other)


# The height, the width, and the channels in and out.
SHAPES = {"odd": (7, 9, 33, 70), "even": (8, 6, 290, 32), "long_rows": (2, 301, 41, 140)}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.quick_for("odd")
def test_values_and_gradients_alone_and_in_strips(name, dtype, tolerance, instruction_set):
    *sides, inputs, outputs = SHAPES[name]
    for batch in 1, 3, 37:
        x, w = (
            normal(batch, *sides, inputs, dtype=dtype),
            normal(3, 3, inputs, outputs, dtype=dtype),
        )
        given = list(map(tf.constant, (x, w, normal(batch, *sides, outputs, seed=1, dtype=dtype))))
        for found, expected in zip(same(*given), convolved(*given), strict=True):
            assert_close(found, expected, tolerance)


def test_an_image_gets_the_same_bits_in_any_batch():
    x, w = normal(9, 7, 9, 33), normal(3, 3, 33, 70)
    np.testing.assert_array_equal(same(x, w)[5:7], same(x[5:7], w))


def test_a_flat_area_stays_flat():
    x, w = normal(2, 7, 9, 33), normal(3, 3, 33, 70)
    x[:, :, 1:7] = x[0, 0, 0]
    flat = same(x, w).numpy()[:, 1:-1, 2:6]
    assert (flat == flat[0, 0, 0]).all()


@pytest.mark.parametrize("masked", [np.s_[:, :], np.s_[:, 3:9], np.s_[30:, :]])
def test_nothing_comes_through_a_mask(masked):
    """It hides the row below from some channels in, or for some channels out."""
    x, w = normal(2, 7, 9, 33), normal(3, 3, 33, 70)
    (sources, targets), changed = masked, x.copy()
    w[2, :, sources, targets], changed[:, 3, :, sources] = 0, 1e20
    found = same(changed, w)[:, 2, :, targets]
    np.testing.assert_array_equal(found, same(x, w)[:, 2, :, targets])
    assert_close(same(x, w), by_shifts(x, w), 1e-5)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("batch", [2, 40])
def test_infinity_and_nan_reach_what_they_do_in_the_direct_sum(value, batch):
    x, w, d = normal(batch, 7, 9, 33), normal(3, 3, 33, 70), normal(batch, 7, 9, 70, seed=1)
    plain, x[-1, 0, 3, 5] = same(x, w, d)[0].numpy(), value
    y, _, by_filters = (part.numpy() for part in same(x, w, d))
    padded = np.pad(np.float64(x), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    pairs = (
        (y, by_shifts(x, w)),
        (
            by_filters,
            np.einsum("nyxcij,nyxk->ijck", windows, d),
        ),
    )
    for found, expected in pairs:
        is_finite = np.isfinite(expected)
        assert 0 < (~is_finite).mean() < 0.1
        np.testing.assert_array_equal(found[~is_finite], expected[~is_finite])
        assert_close(found[is_finite], expected[is_finite], 1e-5)
    np.testing.assert_array_equal(y[np.isfinite(y)], plain[np.isfinite(y)])
