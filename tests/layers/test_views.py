"""`gs.accelerate` on layers, losses and models of any class."""

import gc
import pickle
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import assert_as_tensorflow, assert_close, op_types, orders, run_python

import gradsmith as gs
from benchmarks.keras_models import MODELS, Autoencoder, RadialBasis

X = tf.constant(np.random.default_rng(0).normal(size=(20, 4)), tf.float32)
RANDOM = np.random.RandomState()

RELOAD = """
import sys, keras, numpy as np, benchmarks.keras_models
for name in sys.argv[1:]:
    model, x = keras.saving.load_model(f"{name}.keras"), np.load(f"{name}.npy")
    np.save(f"{name}.found.npy", model.predict(x, verbose=0))
    print("gradsmith" in sys.modules, int(model.optimizer.iterations))
"""


def compiled(make, wrap):
    keras.utils.set_random_seed(0)
    model, loss, x, y = make(rows=48, width=20)
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), loss)
    return wrap(model), x, y


@pytest.mark.quick_for("autoencoder")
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
    assert run_python("-c", RELOAD, tmp_path / "model").stdout.split() == ["False", "9"]
    assert_close(np.load(tmp_path / "model.found.npy"), stock.predict(x, verbose=0), 1e-4)
    ours.save_weights(tmp_path / "model.weights.h5")
    stock.load_weights(tmp_path / "model.weights.h5")


@pytest.mark.quick_for("autoencoder")
@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_it_trains_under_xla(make):
    losses = []
    for wrap in (gs.accelerate, lambda x: x):
        model, x, y = compiled(make, wrap)
        model.jit_compile = True
        losses.append(model.fit(x, y, 16, epochs=2, shuffle=False, verbose=0).history["loss"])
    assert_close(*losses, 1e-4)


def test_a_subclassed_model_is_compiled_by_itself():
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
    assert type(loaded.layers[0]) is RadialBasis
    assert_close(loaded(X), model(X), 1e-6)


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


class Untraceable(layers.Layer):
    def call(self, x):
        return x * float(x.numpy().max())


class Noisy(layers.Layer):
    def call(self, x):
        return tf.sin(x) + RANDOM.normal()


class Smoothed(layers.Layer):
    """It keeps a tensor from call to call."""

    level = 0.0

    def call(self, x):
        self.level = 0.5 * self.level + tf.sin(x)
        return self.level * x


@pytest.mark.parametrize(
    "make",
    [
        Untraceable,
        Noisy,
        Smoothed,
        lambda: layers.Lambda(lambda x: tf.sin(x) * RANDOM.normal()),
        lambda: layers.Activation(lambda x: tf.sin(x) * RANDOM.normal()),
        lambda: layers.Pipeline([layers.ReLU(), Noisy()]),
    ],
)
def test_an_eager_call_of_a_users_code_runs_that(make):
    def outcome(layer):
        RANDOM.seed(0)
        return [layer(X * n) for n in (1, 2, 2)]

    np.testing.assert_array_equal(outcome(gs.accelerate(make())), outcome(make()))


def test_an_eager_call_of_a_layer_of_keras_is_compiled_and_sees_each_change(capsys):
    layer = layers.LayerNormalization()
    layer.build(X.shape)
    fast = gs.accelerate(layer, verbose=True)

    def traces(x):
        assert_close(fast(x), layer(x), 1e-6)
        return capsys.readouterr().out.count("Kernel 1 does")

    assert [traces(X), traces(X + 1), traces(X[:1])] == [1, 0, 1]
    layer.gamma = tf.constant([1.0, 2, 3, 4])
    assert traces(X) == 1
    layer.epsilon = 0.5
    assert traces(X) == 1


class Record:
    def __init__(self):
        self.rows = []


@pytest.mark.parametrize(
    "keep, kept",
    [
        (lambda own, h: setattr(own, "h", h), lambda own: own.h),
        (lambda own, h: own.rows.append(h), lambda own: own.rows[0]),
        (lambda own, h: own.table.update({"h": (h,)}), lambda own: own.table["h"][0]),
        (lambda own, h: setattr(own.record, "h", h), lambda own: own.record.h),
        (lambda own, h: own.record.rows.append(h), lambda own: own.record.rows[0]),
    ],
)
def test_a_tensor_that_a_traced_call_keeps_has_its_gradient(keep, kept):
    class Keeping(layers.Layer):
        def build(self, shape):
            self.rows, self.table, self.record = [], {}, Record()

        def call(self, x):
            hidden = tf.sin(x)
            keep(self, hidden)
            return 3 * hidden + x

    fast = gs.accelerate(Keeping())
    fast.build(X.shape)

    @tf.function
    def slopes(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fast(x)
        return tape.gradient(y, kept(fast))

    np.testing.assert_array_equal(slopes(X), np.full(X.shape, 3))


def test_a_traced_call_gives_plain_values_as_they_are():
    class Counting(layers.Layer):
        def call(self, x):
            return 2 * tf.sin(x), x.shape[0]

    fast = gs.accelerate(Counting())
    assert tf.function(lambda x: [x] * fast(x)[1])(X[:3])[2].shape == (3, 4)


def test_a_trace_that_is_thrown_away_leaves_no_mark():
    class Picking(layers.Layer):
        def build(self, shape):
            self.row = 0

        def call(self, x):
            self.row += 1
            return x[self.row]

    fast = gs.accelerate(Picking())
    np.testing.assert_array_equal(tf.function(lambda x: fast(x))(X), X[1])


def test_traced_calls_draw_the_numbers_of_the_original():
    class Jittered(layers.Layer):
        def call(self, x):
            return tf.tanh(x) * x + tf.random.normal(x.shape)

    def difference(layer):
        tf.random.set_seed(1)
        return tf.function(lambda x: layer(x) - layer(x))(X)

    found, expected = difference(gs.accelerate(Jittered())), difference(Jittered())
    tf.random.set_seed(None)
    assert_close(found, expected, 1e-6)


def test_a_layer_can_be_copied_by_its_config():
    both = layers.Bidirectional(gs.accelerate(layers.GRU(3)))
    assert both(X[None]).shape == (1, 6) and both.backward_layer.go_backwards
    fast = gs.accelerate(layers.Dense(3))
    assert type(fast).from_config(fast.get_config())(X).shape == (20, 3)


@pytest.mark.parametrize("original", [keras.losses.Huber(2.0), layers.Dense(3)], ids=type)
def test_it_is_pickled_as_the_original(original):
    copy = pickle.loads(pickle.dumps(gs.accelerate(original)))
    assert type(copy) is type(original) and copy.get_config() == original.get_config()


def test_nothing_is_kept_alive():
    model = keras.Sequential([keras.Input((4,)), layers.LayerNormalization()])
    fast, layer = gs.accelerate(model), weakref.ref(model.layers[0])
    fast.predict(X, verbose=0)
    gs.accelerate(layer())(X)
    del model, fast
    gc.collect()
    gc.collect()
    assert layer() is None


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
