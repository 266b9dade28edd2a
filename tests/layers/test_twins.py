"""`gs.accelerate` on layers, losses and models of any class."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import assert_as_tensorflow, assert_close, op_types, orders, run_python

import gradsmith as gs
from benchmarks.keras_models import MODELS, Autoencoder, RadialBasis

X = tf.constant(np.random.default_rng(0).normal(size=(20, 4)), tf.float32)

RELOAD = """
import sys, keras, numpy as np, gradsmith as gs, benchmarks.keras_models
for name in sys.argv[1:]:
    model, x = keras.saving.load_model(f"{name}.keras"), np.load(f"{name}.npy")
    np.save(f"{name}.found.npy", model.predict(x, verbose=0))
    print(type(model).__module__.startswith("gradsmith"), int(model.optimizer.iterations))
"""


def compiled(make, wrap):
    keras.utils.set_random_seed(0)
    model, loss, x, y = make(rows=48, width=20)
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), loss)
    return wrap(model), x, y


@pytest.mark.quick_for("autoencoder", "transformer")
@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_it_trains_step_for_step_and_loads_in_a_new_process(make, tmp_path):
    (ours, x, y), (stock, *_) = compiled(make, gs.accelerate), compiled(make, lambda x: x)
    assert isinstance(ours, type(stock)) and "Kernel 1" in gs.explain(ours, x, training=True)
    histories = [m.fit(x, y, 18, epochs=3, shuffle=False, verbose=0).history for m in (ours, stock)]
    assert_close(*(history["loss"] for history in histories), 1e-5)
    for found, expected in zip(ours.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)

    ours.save(tmp_path / "model.keras")
    np.save(tmp_path / "model.npy", x)
    assert run_python("-c", RELOAD, tmp_path / "model").stdout.split() == ["True", "9"]
    assert_close(np.load(tmp_path / "model.found.npy"), stock.predict(x, verbose=0), 1e-4)
    ours.save_weights(tmp_path / "model.weights.h5")
    stock.load_weights(tmp_path / "model.weights.h5")


@pytest.mark.quick_for("transformer")
@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_it_trains_under_xla(make):
    losses = []
    for wrap in (gs.accelerate, lambda x: x):
        model, x, y = compiled(make, wrap)
        model.jit_compile = True
        losses.append(model.fit(x, y, 16, epochs=2, shuffle=False, verbose=0).history["loss"])
    assert_close(*losses, 1e-4)


def test_a_subclassed_model_shares_weights_and_nothing_else():
    class Own(Autoencoder):
        def train_step(self, data):
            return {**super().train_step(data), "own": 1.0}

    model = Own(20)
    model.build((None, 4))
    fast = gs.accelerate(model)
    assert [id(x) for x in fast.weights] == [id(x) for x in model.weights]
    fast.compile("sgd", "mse")
    assert fast.fit(X, X, verbose=0).history["own"] == [1.0]
    assert not model.compiled and model.metrics == []
    assert_close(fast(X), model(X), 1e-6)
    assert_close(fast.losses, model.losses, 1e-6)


def test_a_layer_that_is_built_later_is_still_one_layer(tmp_path):
    layer = RadialBasis(30, dtype="float64")
    fast = gs.accelerate(layer)
    x = tf.cast(X, tf.float64)
    assert fast(X).dtype == tf.float64 and fast.weights[0] is layer.weights[0]
    weights = [layer.centres.value]
    assert_as_tensorflow(orders(fast, [x], weights), orders(layer, [x], weights), 1e-13)
    assert "GradsmithKernel" in op_types(tf.function(fast).get_concrete_function(x))

    model = keras.Sequential(
        [keras.Input((4,)), fast, gs.accelerate(gs.accelerate(layers.Dense(2)))]
    )
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(loaded.layers[0], RadialBasis) and type(loaded.layers[0]) is not RadialBasis
    assert_close(loaded(X), model(X), 0)


def test_a_layer_follows_training_and_its_own_settings():
    layer = layers.BatchNormalization(momentum=0.0)
    fast = gs.accelerate(layer)
    outer = keras.Sequential([fast])
    assert_close(outer(X), X / np.sqrt(1.001), 1e-6)
    assert np.abs(np.mean(outer(X, training=True), 0)).max() < 1e-6
    assert_close(layer.moving_mean.value, np.mean(X, 0), 1e-6)
    layer.trainable = False
    fast(X + 5, training=True)
    assert_close(layer.moving_mean.value, np.mean(X, 0), 1e-6)


def test_masks_added_losses_and_kept_tensors_pass_through():
    class Pooled(layers.Layer):
        def call(self, x, mask=None):
            self.weights_seen = ops.cast(mask, x.dtype)[..., None] * ops.exp(x)
            self.add_loss(ops.sum(self.weights_seen))
            return self.weights_seen * x

        def compute_mask(self, x, mask=None):
            return mask

    def results(layer, x):
        y = layer(layers.Masking()(x))
        return y, y._keras_mask, *layer.losses, layer.weights_seen

    x = X[:, :, None] * tf.constant([1.0, 1, 0, 1])[:, None]
    expected = results(Pooled(), x)
    for wrap in (lambda f: f, tf.function):
        assert_as_tensorflow([wrap(results)(gs.accelerate(Pooled()), x)], [expected], 1e-6)


def test_mixed_precision():
    layer = layers.LayerNormalization(dtype="mixed_bfloat16")
    found = gs.accelerate(layer)(X)
    assert found.dtype == tf.bfloat16
    assert_close(found, layer(X), 1e-2)


def test_a_layer_that_cannot_be_traced_runs_as_it_is():
    class Eager(layers.Layer):
        def call(self, x):
            return x * float(x.numpy().max())

    with pytest.warns(UserWarning, match="cannot be traced, and runs as it is"):
        assert_close(gs.accelerate(Eager())(X), X * np.max(X), 0)
    with pytest.raises(AttributeError, match="numpy"):
        gs.accelerate(Eager(), strict=True)(X)


def test_a_loss_keeps_weights_logits_and_its_place_in_a_file(tmp_path):
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1, reduction="sum")
    fast = gs.accelerate(loss)
    labels, saturated = tf.one_hot(tf.range(20) % 4, 4), keras.activations.softmax(40 * X)
    assert isinstance(fast, keras.losses.CategoricalCrossentropy)
    assert_close(fast(labels, saturated, X[:, 0]), loss(labels, saturated, X[:, 0]), 1e-6)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, "softmax")])
    model.compile("sgd", fast)
    model.fit(X, labels, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.evaluate(X, labels, verbose=0), loss(labels, model(X)), 1e-6)


def test_a_model_exports_with_and_without_our_ops(tmp_path):
    model = gs.accelerate(Autoencoder(20))
    expected = model(X)
    model.export(tmp_path / "ours", verbose=False)
    with gs.portable():
        model.export(tmp_path / "stock", verbose=False)
    for name in ("ours", "stock"):
        loaded = tf.saved_model.load(tmp_path / name)
        assert_close(loaded.serve(X), expected, 1e-6)
        assert (b"GradsmithKernel" in (tmp_path / name / "saved_model.pb").read_bytes()) == (
            name == "ours"
        )
