"""The ways of training that TensorFlow and Keras offer, each beside stock layers or one process."""

import concurrent.futures
import json
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients, run_python

import gradsmith as gs

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
Y = np.sin(X[:, :2])


def bump(x, width):
    return x * gs.exp(-gs.square(x) * width)


class StockBump(keras.layers.Layer):
    def build(self, shape):
        self.width = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * tf.exp(-tf.square(x) * self.width)


def trained(library, policy="float32", jit_compile=False, **options):
    """How far four steps move the weights."""
    keras.utils.set_random_seed(0)
    first, last = (library.layers.Dense(*args, dtype=policy) for args in [(8, "gelu"), (2,)])
    own = StockBump(dtype=policy)
    if library is gs:
        own = gs.layers.Kernel(bump, {"width": 1.0}, dtype=policy)
    model = keras.Sequential([keras.Input((4,)), first, own, last])
    optimizer = keras.optimizers.SGD(0.1, **options)
    if policy == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0)
    model.compile(optimizer, library.losses.MeanSquaredError(), jit_compile=jit_compile)
    before = model.get_weights()
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    assert model.jit_compile == jit_compile
    return np.concatenate(
        [np.ravel(a - b) for a, b in zip(model.get_weights(), before, strict=True)]
    )


@pytest.mark.parametrize(
    "options, tolerance",
    [
        ({"jit_compile": True}, 1e-4),
        ({"policy": "mixed_float16"}, 1e-2),
        ({"policy": "mixed_bfloat16", "jit_compile": True}, 5e-2),
        ({"gradient_accumulation_steps": 2}, 1e-4),
        ({"global_clipnorm": 0.05}, 1e-4),
        ({"clipvalue": 0.01}, 1e-4),
    ],
    ids=str,
)
def test_keras_trains_as_with_its_own_layers(options, tolerance):
    expected = trained(keras, **options)
    assert expected.any()
    assert_close(trained(gs, **options), expected, tolerance)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_recompute_grad(wrap):
    weights, width = tf.Variable(X[:4]), tf.Variable(0.5)
    kernel = gs.kernel(lambda x: bump(x, width))

    def block(x):
        return kernel(gs.dense(x, weights, activation="tanh"))

    def slopes(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = gs.mse(x, function(function(x)))
        return tape.gradient(loss, [x, weights, width])

    found = wrap(lambda x: slopes(tf.recompute_grad(block), x))(tf.constant(X))
    for ours, expected in zip(found, slopes(block, tf.constant(X)), strict=True):
        assert_close(ours, expected, 1e-6)


def test_while_loops_and_conditions():
    def iterate(x):
        def body(i, x):
            return i + 1, tf.cond(i % 2 == 0, lambda: gs.tanh(x), lambda: gs.kernel(bump)(x, 0.5))

        return tf.while_loop(lambda i, x: i < 3, body, (tf.constant(0), x), maximum_iterations=3)[1]

    for jit_compile in (False, True):
        traced = tf.function(lambda x: gradients(iterate, [x])[0], jit_compile=jit_compile)
        assert_close(traced(tf.constant(X)), gradients(iterate, [tf.constant(X)])[0], 1e-6)


def assert_like_one_process(result):
    words = result.stdout.split()
    assert words[0] == "2"
    assert float(words[-1]) < 1e-5


def test_mirrored_strategy():
    assert_like_one_process(run_python("examples/distribution.py"))


def test_keras_fit_under_mirrored_strategy():
    program = """
import numpy as np, tensorflow as tf
halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
from layers.test_training import gs, keras, trained
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    np.testing.assert_allclose(trained(gs), trained(keras), atol=1e-6)
"""
    run_python("-c", program)


@pytest.mark.full
def test_multi_worker_mirrored_strategy():
    with socket.create_server(("localhost", 0)) as a, socket.create_server(("localhost", 0)) as b:
        cluster = {"worker": [f"localhost:{free.getsockname()[1]}" for free in (a, b)]}

    def worker(index):
        config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        return run_python("examples/distribution.py", TF_CONFIG=json.dumps(config))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for result in pool.map(worker, range(2)):
            assert_like_one_process(result)
