"""Helpers that several test files share."""

import collections
import os
import pathlib
import subprocess
import sys

import forked
import numpy as np
import tensorflow as tf

from gradsmith._tf import graphs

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


def random_like(tensor, seed=1):
    """Values that every type holds exactly."""
    steps = np.random.default_rng(seed).integers(16, 64, tensor.shape)
    signs = np.random.default_rng(seed + 1).choice([-1, 1], tensor.shape)
    return tf.cast(steps / 64 * signs, tensor.dtype)


def together(cases):
    """Many (function, inputs) as one function, and all its inputs."""

    def function(*inputs):
        remaining = iter(inputs)
        return tuple(f(*(next(remaining) for _ in own)) for f, own in cases)

    return function, [tensor for _, own in cases for tensor in own]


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


def run_python(*arguments, check=True, cwd=ROOT, fresh=False, **environment):
    """A process that has not imported Gradsmith, and can import the modules of the tests.

    Unless it must be `fresh`, it is forked from one that has imported TensorFlow, which is slow.
    """
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment}
    if fresh:
        result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
    else:
        result = forked.run(command, environment, cwd)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def op_types(concrete_function):
    """Those of the functions that it calls too."""
    graph = concrete_function.graph.as_graph_def()
    called = (node for function in graph.library.function for node in function.node_def)
    return {node.op for node in [*graph.node, *called]}


def ops_that_run(concrete_function):
    """The types of those that its results and effects need, each as often as it stands there."""
    graph = concrete_function.graph
    roots = [*(y.op for y in graph.outputs), *graph.control_outputs]
    ops = graphs.in_order(roots, lambda op: [*(x.op for x in op.inputs), *op.control_inputs])
    return collections.Counter(op.type for op in ops)


def orders(function, inputs, variables=(), count=2):
    """The results, and so many orders of gradients along fixed directions. None stays None."""
    sources = [*(x for x in inputs if x.dtype.is_floating), *variables]

    def along(tensors):
        real = [tf.convert_to_tensor(x) for x in tensors if x is not None and x.dtype.is_floating]
        return sum(tf.cast(tf.reduce_sum(x * random_like(x)), tf.float64) for x in real) + tf.zeros(
            [], tf.float64
        )

    if not count:
        return (tf.nest.flatten(function(*inputs)),)
    with tf.GradientTape() as tape:
        tape.watch(sources)
        lower = orders(function, inputs, variables, count - 1)
        total = along(lower[-1])
    return *lower, tape.gradient(total, sources)


def assert_as_tensorflow(found, expected, tolerance):
    """Two results of `orders`. Where TensorFlow has NaN, a number will do."""
    for order, pair in enumerate(zip(found, expected, strict=True)):
        for i, (ours, stock) in enumerate(zip(*pair, strict=True)):
            what = f"order {order}, tensor {i}"
            if ours is None or stock is None:
                given = stock if ours is None else ours
                assert given is None or not np.nan_to_num(as_float64(given)).any(), what
                continue
            ours, stock = map(tf.convert_to_tensor, (ours, stock))
            assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape), what
            if stock.dtype.is_floating:
                ours = tf.where(tf.math.is_nan(stock), stock, ours)
                scale = np.abs(np.nan_to_num(as_float64(stock), posinf=0, neginf=0)).max(initial=1)
                np.testing.assert_allclose(
                    *map(as_float64, (ours, stock)), tolerance, tolerance * scale, err_msg=what
                )
            else:
                np.testing.assert_array_equal(ours, stock, what)
