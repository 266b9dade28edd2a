"""`tf.` and `keras.ops` functions inside a kernel, and lengths that stay open."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, assert_close, gradients, op_types, orders

import gradsmith as gs
from gradsmith._runtime import jit

X = tf.constant(np.random.default_rng(0).normal(size=(40, 3)))


@gs.kernel
def force(x, depth):
    with tf.GradientTape() as tape:
        tape.watch(x)
        squared = tf.reduce_sum(gs.square(tf.expand_dims(x, 1) - x), -1)
        energy = depth * gs.reduce_mean(keras.ops.exp(-gs.sqrt(squared + 1)))
    return -tape.gradient(energy, x)


@pytest.fixture
def compiles(monkeypatch):
    """The code that each call of the compiler has given."""
    build, found = jit.build, []
    monkeypatch.setattr(jit, "build", lambda *args: found.append(build(*args)) or found[-1])
    return found


def test_a_force_from_an_energy_is_one_kernel(device):
    inputs = [X, tf.constant(1.5, tf.float64)]
    assert_as_tensorflow(orders(force, inputs), orders(force.python, inputs), 1e-12)
    for spec in (X, tf.TensorSpec([None, 3], tf.float64)):
        traced = tf.function(force).get_concrete_function(spec, inputs[1])
        assert op_types(traced) == {"Placeholder", "GradsmithKernel", "Identity"}
        assert_close(traced(*inputs), force.python(*inputs), 1e-12)
    with gs.portable():
        assert_close(force(*inputs), force.python(*inputs), 1e-12)


def test_a_custom_gradient_survives_a_portable_export():
    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda upstream: upstream * tf.cos(x)

    kernel = gs.kernel(lambda x: rounded(tf.nn.silu(x)) * x)
    expected = orders(kernel.python, [X])
    assert_as_tensorflow(orders(kernel, [X]), expected, 1e-13)
    with gs.portable():
        assert_as_tensorflow(orders(kernel, [X]), expected, 1e-13)


def test_each_op_keeps_its_own_rule_at_a_tie():
    kernel = gs.kernel(lambda x, y: tf.maximum(x, y) + 10 * gs.maximum(x, y))
    assert_close(gradients(kernel, [X, X + 0]), [np.full(X.shape, 6), np.full(X.shape, 5)], 0)


def test_captured_variables_and_tensors_get_gradients():
    variable, small, large = tf.Variable(X[0]), X[1] + 0, tf.tile(X, [2, 1])
    weight = keras.Variable(2.0, dtype="float64")

    def function(x):
        return (
            tf.sin(x * variable + small) * large[::2] * weight
            + tf.zeros_like(x)
            + np.arange(120.0).reshape(40, 3)
        )

    found, expected = (
        orders(lambda *_, f=f: f(X), [small, large], [variable, weight.value])
        for f in (gs.kernel(function), function)
    )
    assert_as_tensorflow(found, expected, 1e-13)


@pytest.mark.parametrize("wrap", [lambda x: x, tf.identity], ids=["ours", "TensorFlow's"])
def test_tensors_as_indices(wrap):
    def function(x, i, j):
        x = wrap(x)
        return x[i], x[:, j], x[i[:, None], j], x[i, 1], x[1:, None][i[0]], x[[2, 0]]

    i, j = np.array([3, -1, 0, 39], np.int32), np.array([2, -3])
    expected = function(X.numpy(), i, j) if wrap is not tf.identity else None
    wrapped, wrap = gs.kernel(function)(X, tf.constant(i), tf.constant(j)), np.asarray
    for found, value in zip(wrapped, expected or function(X.numpy(), i, j), strict=True):
        np.testing.assert_array_equal(found, value)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"index 3 is out of range \[0, 3\)"):
        gs.kernel(lambda x, i: x[i, i])(X, tf.constant([3]))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: tf.math.zeta(x, x), r"Zeta has no form.*line \d+: .*tf.math.zeta"),
        (
            lambda x: tf.reduce_prod(tf.tile(tf.cast(x, "int32"), [20, 1]), 0),
            "Prod of .* at most 16",
        ),
        (
            lambda x: x + tf.random.normal(tf.shape(x), dtype=x.dtype),
            "RandomStandardNormal has an effect",
        ),
        (lambda x: np.sin(x), "NumPy's functions are not supported"),
    ],
)
def test_it_is_one_op_or_an_error(function, message):
    with pytest.raises(TypeError, match=message):
        gs.kernel(function)(X)


@pytest.mark.parametrize("shape, axis", [((37,), 0), ((19, 21), 1), ((21, 19), 0), ((5, 18, 3), 1)])
@pytest.mark.quick_for("shape0", "shape3")
def test_running_totals_along_a_long_axis(shape, axis, device):
    def totals(x):
        return tf.cumsum(tf.sin(x), axis, reverse=True) * tf.math.cumprod(x, axis, exclusive=True)

    x = tf.constant(np.random.default_rng(0).uniform(0.5, 1.5, shape))
    assert_as_tensorflow(orders(gs.kernel(totals), [x]), orders(totals, [x]), 1e-9)


def test_a_running_product_has_the_true_gradients_at_zeros():
    x = np.random.default_rng(0).uniform(0.5, 1.5, (2, 20))
    x[0, 3] = x[1, 0] = x[1, 7] = 0
    assert gs.check_gradients(gs.kernel(lambda x: tf.math.cumprod(x, 1)), x, order=2) < 1e-7


def test_a_running_product_is_vectorised_and_exported():
    product = gs.kernel(lambda x: tf.math.cumprod(x, 1, reverse=True))
    x = tf.constant(np.random.default_rng(0).uniform(0.5, 1.5, (2, 3, 20)))
    expected = tf.math.cumprod(x, 2, reverse=True)
    np.testing.assert_allclose(tf.vectorized_map(product, x), expected, rtol=1e-12)
    with gs.portable():
        np.testing.assert_allclose(tf.function(product)(x[0]), expected[0], rtol=1e-12)


OPEN = {
    "difference": lambda x: x[1:] - x[:-1],
    "ends": lambda x: x[0] * x[-1] + x[-2:] * x[:2],
    "steps": lambda x: gs.concat([x[::2], x[::-1], x[-2:0:-3]], 0),
    "flat": lambda x: gs.reshape(x, [-1]) * 2,
    "regrouped": lambda x: gs.reshape(gs.reshape(x, [x.shape[0] * 3, 1])[3:], [-1, 3]) * x[1:],
    "swapped": lambda x: gs.reshape(x, [3, x.shape[0]]),
    "padded": lambda x: gs.pad(x, [[1, 2], [0, 0]], "REFLECT") * gs.pad(x, [[3, 0], [0, 0]]),
    "TensorFlow's": lambda x: tf.roll(x, 1, 0) * tf.zeros_like(x) + tf.reduce_prod(x, 0),
}


@pytest.mark.parametrize("name", OPEN)
def test_a_new_length_compiles_nothing(name, compiles):
    kernel = gs.kernel(OPEN[name])
    for rows in (40, 5, 17, 18, 33):
        assert_close(kernel(X[:rows]), kernel.python(X[:rows]), 1e-13)
        assert_close(
            *(gradients(lambda x, f=f: tf.sin(f(x)), [X[:rows]]) for f in (kernel, kernel.python)),
            1e-13,
        )
    # These have a short last axis, or a short constant, at the length 5.
    assert len({path for _, path in compiles}) <= (4 if name in ("swapped", "TensorFlow's") else 2)


@pytest.mark.quick_on_this_cpu
def test_every_slice_of_every_length_is_pythons(device):
    def joined(keys):
        return lambda x: gs.concat([x[key] for key in keys], 0)

    bounds = [None, -3, -1, 0, 2]
    keys = [slice(a, b, step) for a in bounds for b in bounds for step in (1, -1, 2, -3)]
    keys = np.random.default_rng(0).choice(keys, 24, replace=False)
    # Bounds from both ends that would fix the length for all the others go apart.
    for group in np.array_split(keys, 4):
        kernel = gs.kernel(joined(group))
        for length in (23, 30, 4, 2):
            x = X[:length, 0]
            np.testing.assert_array_equal(kernel(x), kernel.python(x))
        x = X[:, 0]
        assert_close(
            *(gradients(lambda x, f=f: tf.sin(f(x)), [x]) for f in (kernel, kernel.python)), 1e-14
        )


def test_lengths_that_stop_fitting_are_an_error():
    function = tf.function(
        gs.kernel(lambda x, y: gs.reshape(x, [-1, 2])[:, 0] + y[3:]), [tf.TensorSpec([None])] * 2
    )
    assert function(tf.ones(8), tf.ones(7)).shape == (4,)
    for x, y, message in [(9, 7, "cannot reshape"), (8, 9, "do not broadcast")]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            function(tf.ones(x), tf.ones(y))
