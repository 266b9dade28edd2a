"""CUDA kernels in graphs, under XLA, in Keras and in saved models."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from cuda_cases import CASES
from documents import changed_json
from support import assert_close, derivative, gradients, run_python

import gradsmith as gs
from gradsmith._tf.library import raw_op

kernel = gs.cuda_kernel("""
// A secret of the trade.
__global__ void gate(float* x, const float* gain, int n, int width) {
  GPU_1D_KERNEL_LOOP(i, n) x[i] *= tanhf(gain[i % width] * x[i]);
}""")
X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
GAIN = np.float32([0.5, 1, -2])


def gate(x, gain=GAIN):
    n = tf.size(x)
    return kernel(x, gain, n, 3, grid=(n + 7) // 8, block=8)


class Gate(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        return gate(x, self.gain)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_one_trace_serves_every_length(jit_compile):
    @tf.function(input_signature=[tf.TensorSpec([None, 3])], jit_compile=jit_compile)
    def orders(x):
        assert gate(x).shape.as_list() == [None, 3]
        return [derivative(gate, order)(x) for order in range(3)]

    for x in map(tf.constant, (X, X[:5])):
        for order, found in enumerate(orders(x)):
            assert_close(found, derivative(lambda x: x * tf.tanh(GAIN * x), order)(x), 1e-5)


def test_an_overrun_under_xla():
    with pytest.raises(tf.errors.OpError, match=r"line 4 reads gain\[2\]"):
        tf.function(gate, jit_compile=True)(X, GAIN[:2])


def test_a_jacobian():
    x = tf.Variable(X[:2])
    with tf.GradientTape() as tape:
        y = gate(x)
    slopes = np.ravel(derivative(gate)(tf.constant(X[:2])))
    assert_close(np.reshape(tape.jacobian(y, x), (6, 6)), np.diag(slopes), 0)


def test_what_cannot_hold_one_says_so():
    with pytest.raises(ValueError, match="gate is CUDA source"), gs.portable():
        gate(X)
    with pytest.raises(TypeError, match=r"cannot be called inside a gs\.kernel"):
        gs.kernel(lambda x: kernel(x, GAIN, 36, 3, 1, 8))(X)
    with pytest.raises(ValueError, match="a variable that is not its layer's weight"):
        kernel(keras.Input((3,), 12), tf.Variable(GAIN), 36, 3, 1, 8)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_layer_learns(jit_compile):
    model = keras.Sequential([keras.Input((3,)), Gate()])
    model.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=jit_compile)
    model.fit(X, gate(X, GAIN / 2), batch_size=8, epochs=50, verbose=0, shuffle=False)
    np.testing.assert_allclose(model.get_weights()[0], GAIN / 2, atol=0.05)


def test_models_load_in_a_process_that_never_sees_the_source(tmp_path):
    own = keras.Sequential([keras.Input((3,)), Gate()])
    own.export(tmp_path / "saved", verbose=False)
    stored = (tmp_path / "saved/saved_model.pb").read_bytes()
    assert b'"version":"loops 3"' in stored
    assert not any(word in stored for word in (b"secret", b"__global__", b"tanhf", b"KERNEL_LOOP"))

    inputs, fixed = keras.Input((3,), 12), {"n": 36, "width": 3, "grid": 2, "block": 8}
    hidden = gs.layers.Kernel(kernel, {"gain": GAIN}, fixed)(inputs)
    model = keras.Model(inputs, kernel(hidden, GAIN, **fixed))
    assert_close(model(X), gate(gate(X)), 0)
    model.save(tmp_path / "model.keras")

    np.save(tmp_path / "x.npy", X)
    program = """
import sys, gradsmith, keras, numpy as np, tensorflow as tf
from documents import changed_json
from support import gradients
x, saved, found = tf.constant(np.load("x.npy")), tf.saved_model.load("saved"), []
for model in saved.serve, keras.saving.load_model("model.keras"):
    found += [model(x), *gradients(model, [x])]
assert "clang" not in sys.modules
np.save("found.npy", found)
"""
    run_python("-c", program, cwd=tmp_path, GRADSMITH_CACHE=str(tmp_path / "empty"))
    expected = [y for f in (own, model) for y in (f(X), *gradients(f, [tf.constant(X)]))]
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), expected)


def stored_loops():
    case = CASES["softmax_rows"]
    graph = tf.function(lambda: case(*case.arguments)).get_concrete_function().graph
    (op,) = [op for op in graph.get_operations() if op.type == "GradsmithLaunch"]
    return json.loads(op.get_attr("graph"))


LOOPS = stored_loops()
INJECTION = '0); system("touch owned"); //'


def changed(path, value):
    return changed_json(LOOPS, path, value).encode()


@pytest.mark.parametrize(
    "path, value, message",
    [
        (["version"], "loops 4", "format version 'loops 4'.*upgrade"),
        (["declarations", 0, 0], INJECTION, "damaged"),
        (["results"], [2], "damaged"),
        (["flat", 0], True, "more axes than the loops allow"),
    ],
)
def test_bad_loops_are_refused_by_the_op(path, value, message):
    x, (rows, width) = tf.ones([3, 5], tf.float64), tf.constant([3, 5], tf.int64)
    inputs = [x, x, rows, width, tf.constant([2, 1, 1, 3, 1, 1, 0], tf.int64)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        raw_op("Kernel")(inputs, [tf.float64], changed(path, value))
