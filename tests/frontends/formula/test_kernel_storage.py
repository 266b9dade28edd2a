"""Kernels in saved models, and the stored graph."""

import functools
import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from documents import changed_json
from support import assert_close, gradients, run_python

import gradsmith as gs
from benchmarks.kernels import field
from gradsmith._runtime import cache
from gradsmith._tf.library import raw_op

X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)


class Field(keras.layers.Layer):
    def build(self, shape):
        self.centres, self.heights = self.add_weight(shape=(5, 3)), self.add_weight(shape=(5,))

    def call(self, x):
        return field(x, self.centres, self.heights)


def test_a_saved_model_runs_and_differentiates_in_a_fresh_process(tmp_path):
    model = keras.Sequential([keras.Input((3,)), Field()])
    model.compile("adam", "mse")
    losses = model.fit(X, np.ones(12), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.export(tmp_path / "model", verbose=False)
    stored = (tmp_path / "model/saved_model.pb").read_bytes()
    assert b"ReduceSum" in stored
    assert not any(word in stored for word in (b"GS_NEST", b"gs.exp", os.fsencode(cache.folder())))

    np.save(tmp_path / "x.npy", X)
    program = """
import numpy as np, tensorflow as tf, gradsmith
model, x = tf.saved_model.load("model"), tf.constant(np.load("x.npy"))
with tf.GradientTape() as tape:
    tape.watch(x)
    y = model.serve(x)
assert model.signatures["serve"].outputs[0].shape.as_list() == [None]
np.savez("found.npz", y, tape.gradient(y, x))
"""
    run_python("-c", program, cwd=tmp_path, GRADSMITH_CACHE=str(tmp_path / "empty"))
    expected = [model(X), *gradients(model, [tf.constant(X)])]
    for found, wanted in zip(np.load(tmp_path / "found.npz").values(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_gradient_of_its_own_is_saved(tmp_path):
    rounded = gs.kernel(lambda x: gs.round(x))
    rounded.gradient(lambda upstream, output, x: upstream * output)
    module = tf.Module()
    module.f = tf.function(lambda x: rounded(x), input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(module, tmp_path)
    assert_close(gradients(tf.saved_model.load(tmp_path).f, [tf.constant([2.2])])[0], [2], 0)


def test_keras_files_load_without_the_source(tmp_path):
    @gs.kernel
    def bumps(x, centres, height, width=0.7, shape="exp"):
        d2 = gs.reduce_sum(gs.square(x[:, None, :] * np.array([1, 2, 3]) - centres), axis=-1)
        return height * getattr(gs, shape)(-d2 / width)

    weights = {"centres": ((4, 3), "random_normal"), "height": 2.0}
    inputs = keras.Input((3,))
    hidden = gs.layers.Kernel(bumps, weights, {"shape": "sigmoid"})(inputs)
    total, _ = gs.kernel(lambda x, k: (gs.reduce_sum(x, -1) * k, x))(hidden, 0.1)
    model = keras.Model(inputs, total)
    assert [(w.name, w.shape) for w in model.trainable_weights] == [
        ("centres", (4, 3)),
        ("height", ()),
    ]
    model.compile("adam", "mse")
    model.fit(X, np.ones(12), epochs=2, verbose=0)
    assert model.get_weights()[1] > 2
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    program = """
import gradsmith, keras, numpy as np
model, x = keras.saving.load_model("model.keras"), np.load("x.npy")
model.save("again.keras")
model = keras.saving.load_model("again.keras")
np.save("found.npy", model(x[:7]))
before = model.evaluate(x, np.ones(12), verbose=0)
model.fit(x, np.ones(12), verbose=0)
assert model.evaluate(x, np.ones(12), verbose=0) < before
"""
    run_python("-c", program, cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), model(X[:7]))


def test_a_loaded_layer_keeps_the_lengths_that_its_code_knew():
    def weighted(x, w):
        return sum(k * x[:, k] for k in range(x.shape[1])) * w

    layer = gs.layers.Kernel(weighted, {"w": 1.0}, dtype="mixed_bfloat16")
    expected = layer(np.ones((2, 20)))
    loaded = gs.layers.Kernel.from_config(layer.get_config())
    loaded.set_weights(layer.get_weights())
    np.testing.assert_array_equal(loaded(np.ones((3, 20)))[:2], expected, strict=True)
    with pytest.raises(ValueError, match=r"saved for the shapes \[\(None, 20\)"):
        loaded(np.ones((2, 21)))


def test_keras_refuses_what_it_could_not_save():
    outside = tf.Variable(2.0)
    with pytest.raises(ValueError, match="a variable that is not its layer's weight"):
        gs.kernel(lambda x: x * (2 * outside))(keras.Input((3,)))


def stored_graph():
    @gs.kernel
    def busy(x, i):
        picks = gs.concat([gs.gather(x, i), gs.reshape(x[1:3], [1, 6])[:, ::2]], 0)
        d = gs.dot(picks[:, None], x)
        total = gs.scatter_add(gs.reduce_min(d, 1)[:-1], i, 4, drop=True)
        return gs.stack([total, gs.softmax(total)], 1), gs.searchsorted(total, x)

    inputs = [tf.constant(X), tf.constant([0, 3, 11])]
    (op,) = [
        op
        for op in tf.function(busy).get_concrete_function(*inputs).graph.get_operations()
        if "Kernel" in op.type
    ]
    return json.loads(op.get_attr("graph")), inputs, op.get_attr("Tout")


GRAPH, INPUTS, TYPES = stored_graph()
INJECTION = '0); system("touch owned"); //'
changed = functools.partial(changed_json, GRAPH)


@pytest.mark.parametrize(
    "text, message",
    [
        (changed(["version"], 99), "format version 99"),
        (changed(["nodes", 0, 0], INJECTION), "no primitive"),
        (changed(["nodes", 0, 1], [0, 99]), "damaged"),
        (changed(["inputs", 0, 1], 3), "the index does not fit shape"),
        (changed(["inputs", 0, 0], "float64"), "types that the graph states|types float"),
        (changed(["outputs"], [0]), "outputs"),
        ("[" * 100_000, "damaged"),
        (b"\xff", "damaged"),
    ],
    ids=range(8),
)
def test_a_bad_graph_is_refused_by_the_op(text, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"kernel: .*({message})"):
        raw_op("Kernel")(INPUTS, TYPES, text)


def test_wrong_types_and_shapes_are_refused_by_the_op():
    text, (x, i) = json.dumps(GRAPH), INPUTS
    for inputs, types in [
        ([x, i], [tf.bool, *TYPES[1:]]),
        ([x[:2], i], TYPES),
        ([x], TYPES),
        ([i, x], TYPES),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError):
            raw_op("Kernel")(inputs, types, text)


def test_a_bad_graph_is_refused_when_a_model_is_loaded(tmp_path):
    module = tf.Module()
    module.f = tf.function(gs.kernel(lambda x: gs.erf(x)), input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(module, tmp_path)
    file = tmp_path / "saved_model.pb"
    file.write_bytes(file.read_bytes().replace(b'"Erf"', b'"Err"'))
    with pytest.raises(ValueError, match="'Err', which is no primitive"):
        tf.saved_model.load(tmp_path)


@pytest.mark.parametrize("second", [tf.zeros_like, tf.sin])
def test_a_few_rows_that_are_added_to_a_large_table(second):
    def added(x, rows, updates):
        table = tf.stack([tf.zeros_like(x), second(x)], 1)
        table = table if second is tf.sin else tf.zeros(tf.shape(table), x.dtype)
        table = tf.tensor_scatter_nd_add(table, tf.cast(rows, tf.int32), updates)
        return table[:, 0] + x * table[:, 1]

    random = np.random.default_rng(0)
    x, updates = (tf.constant(random.normal(size=shape)) for shape in [(2000, 20), (30, 2, 20)])
    rows = tf.constant(random.choice([0.0, 7, 1000, 1999], (30, 1)))
    kernel = gs.kernel(added)
    assert_close(kernel(x, rows, updates), added(x, rows, updates), 1e-14)
    assert ("int64[n0]" in kernel.source("loops")) == (second is tf.zeros_like)
