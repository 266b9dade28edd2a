import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import derivative, gradients

import gradsmith as gs

c = tf.constant
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])


@gs.kernel
def root(x):
    return gs.sqrt(x)


@contextlib.contextmanager
def anomaly(message, function):
    """On the line of this one-line function."""
    line = rf"{message} \(at .*test_debugging.py, line {function.__code__.co_firstlineno}: .*lambda"
    with pytest.raises(tf.errors.InvalidArgumentError, match=line), gs.detect_anomaly():
        yield


@both_ways
@pytest.mark.parametrize(
    "function, order, message",
    [
        (lambda x: gs.sqrt(x - 1), 0, "GradsmithSqrt made a NaN"),
        (lambda x: gs.sin(gs.log(x)), 0, "GradsmithLog made an infinity"),
        (lambda x: gs.sin(tf.math.log(x)), 0, ": Log made an infinity"),
        (lambda x: root(x - 1), 0, "root made a NaN"),
        (lambda x: gs.sin(gs.sqrt(x)), 1, "the gradient of GradsmithSqrt made an infinity"),
        (lambda x: tf.sqrt(x), 1, "the gradient of Sqrt made an infinity"),
        (lambda x: root(x), 1, "the gradient of root made an infinity"),
    ],
)
def test_the_first_op_and_its_line_are_named(function, order, message, wrap):
    run = wrap(derivative(function, order))
    assert not np.isfinite(run(c([0.0, 4.0]))).all()
    with anomaly(message, function):
        assert np.isfinite(run(c([2.0, 4.0]))).all()
        run(c([0.0, 4.0]))
    run(c([0.0, 4.0]))


def test_a_tape_outside_a_traced_function():
    function = lambda x: gs.sqrt(x)  # noqa: E731
    with anomaly("the gradient of GradsmithSqrt made an infinity", function):
        gradients(tf.function(function), [c(0.0)])


@both_ways
def test_what_is_only_passed_on_or_silenced_is_let_through(wrap):
    def function(x):
        masked = gs.softmax(x + c([0, -np.inf, 0]))
        return gs.where(x > 0, gs.sqrt(x), masked * masked)

    slopes, x = wrap(derivative(function)), c([0.0, 0.0, 4.0])
    with gs.detect_anomaly(), gs.detect_anomaly():
        found = slopes(x)
    np.testing.assert_allclose(found, slopes(x), rtol=1e-6)


def test_the_results_of_xla_are_checked():
    function = tf.function(lambda x: gs.sqrt(x), jit_compile=True)
    with gs.detect_anomaly(), pytest.raises(tf.errors.InvalidArgumentError, match="the function"):
        function(c(-1.0))


def test_in_keras_fit():
    model = keras.Sequential([gs.layers.Dense(2), keras.layers.Activation(gs.exp)])
    model.compile("adam", "mse")
    x = np.float32([[1, -1], [-1, 1]])
    model.fit(x, x, verbose=0)
    with gs.detect_anomaly():
        model.fit(x, x, verbose=0)
        with pytest.raises(tf.errors.InvalidArgumentError, match="GradsmithExp made an infinity"):
            model.fit(x * 1e6, x, verbose=0)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_a_hook_sees_and_replaces_a_gradient(wrap):
    seen, x = tf.Variable([0.0, 0.0]), tf.Variable([1.0, -3.0])

    def look(gradient):
        seen.assign(gradient)

    @wrap
    def slopes():
        with tf.GradientTape() as tape:
            clipped = gs.on_gradient(x, lambda gradient: gs.clip_by_value(gradient, -4, 4))
            value = gs.square(gs.on_gradient(clipped, look))
        return value, tape.gradient(value, x)

    np.testing.assert_array_equal(slopes(), [[1, 9], [2, -4]])
    np.testing.assert_array_equal(seen, [2, -6])


def test_a_bad_hook_is_named():
    with pytest.raises(TypeError, match="must be a function"):
        gs.on_gradient(1.0, 2.0)
    with pytest.raises(ValueError, match=r"returned shape \(\) for \(2,\)"):
        gradients(lambda x: gs.on_gradient(x, gs.reduce_sum), [tf.ones(2)])
