"""Helpers that several test files share."""

import os
import pathlib
import subprocess
import sys

import numpy as np
import tensorflow as tf

ROOT = pathlib.Path(__file__).parents[1]
TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
TOLERANCE = {tf.float16: 1e-3, tf.bfloat16: 8e-3, tf.float32: 4e-6, tf.float64: 1e-13}


def as_float64(tensor):
    if tf.is_tensor(tensor):
        tensor = tf.convert_to_tensor(tensor).numpy()
    return np.asarray(tensor).astype(np.float64)


def assert_close(found, expected, tolerance, what=""):
    """Within `tolerance` of the element, plus as much of the largest finite element."""
    found, expected = as_float64(found), as_float64(expected)
    assert found.shape == expected.shape, what
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        found, expected, rtol=tolerance, atol=tolerance * scale, err_msg=what
    )


def gradients(function, inputs, upstream=None):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = function(*inputs)
    return tape.gradient(value, inputs, upstream, unconnected_gradients="zero")


def derivative(function, order=1):
    """Of the sum of a function of one tensor."""
    if order == 0:
        return function
    return lambda x: gradients(derivative(function, order - 1), [x])[0]


def forward_derivative(function):
    """The same, in forward mode, for an elementwise function."""

    def result(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            value = function(x)
        return accumulator.jvp(value, unconnected_gradients="zero")

    return result


def run_python(*arguments, check=True, cwd=ROOT, **environment):
    """A fresh interpreter, which can import the modules of the tests."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
