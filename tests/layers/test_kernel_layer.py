"""Kernels as Keras's layers, losses and activations."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.testing import TestCase
from support import assert_close, run_python

import gradsmith as gs

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
STEPS = np.array([[1, 2, 0], [3, 0, 0]])


@gs.kernel
def scaled(x, w):
    return gs.tanh(x) * w


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


class TestAsKerasTestsItsOwn(TestCase):
    def test_kernel(self):
        for weights in [{"w": (3,)}, {"w": ((None,), "ones")}]:
            self.run_layer_test(
                gs.layers.Kernel,
                {"kernel": scaled, "weights": weights},
                input_shape=(2, 3),
                expected_output_shape=(2, 3),
                expected_num_trainable_weights=1,
                supports_masking=True,
            )

    def test_the_other_layers(self):
        for kind, options, width in [
            (gs.layers.Dense, {"units": 4, "activation": "gelu"}, 4),
            (gs.layers.Activation, {"activation": "tanh"}, 3),
            (gs.layers.MLP, {"units": [5, 4, 2], "activation": ["tanh", "relu"]}, 2),
        ]:
            self.run_layer_test(
                kind, options, (2, 3), expected_output_shape=(2, width), supports_masking=True
            )

    def test_the_configs_of_called_kernels_and_of_losses(self):
        layer = gs.layers.Kernel(scaled, {"w": [1.0, 2.0, 3.0]})
        layer(X)
        self.run_class_serialization_test(layer)
        self.run_class_serialization_test(gs.losses.MeanSquaredError(name="own"))
        self.run_class_serialization_test(gs.losses.SoftmaxCrossEntropy("sum"))


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_time_distributed(policy, tmp_path):
    inner = gs.layers.Kernel(lambda x, w: x @ w, {"w": lambda s: (s[-1], 2)}, dtype=policy)
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, layers.TimeDistributed(inner, dtype=policy)(inputs))
    assert model.output_shape == (None, None, 2)
    loaded, x = reloaded(model, tmp_path), X.reshape(2, 3, 3)
    for each in (model, loaded):
        assert_close(each(x), x @ inner.get_weights()[0], 2e-2 if "mixed" in policy else 1e-6)


def test_output_shapes_and_types():
    def lookup(i, table):
        return gs.gather(table, i), gs.argmax(i, 1)

    layer = gs.layers.Kernel(lookup, {"table": (9, 4)})
    assert layer.compute_output_shape((None, 5)) == ((None, 5, 4), (None,))
    assert [y.dtype for y in layer(keras.Input((5,), dtype="int32"))] == ["float32", "int64"]
    pair = gs.layers.Kernel(lambda a, b: gs.outer(a, b))
    assert pair.compute_output_shape([(None, 2), (None, 5)]) == (None, 2, 5)


@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize("weight", [(None,), (3, 3)], ids=["by feature", "by step"])
def test_a_mask_goes_on(length, weight, tmp_path):
    inputs = keras.Input((length,), dtype="int32")
    hidden = gs.layers.Kernel(scaled, {"w": weight})(layers.Embedding(4, 3, mask_zero=True)(inputs))
    model = keras.Model(inputs, [hidden, layers.GlobalAveragePooling1D()(hidden)])
    for each in (model, reloaded(model, tmp_path)):
        for steps, mean in (each(STEPS), each.predict(STEPS, verbose=0)):
            assert_close(mean, [np.mean(steps[0, :2], 0), steps[1, 0]], 1e-6)


def test_a_mask_goes_only_where_the_steps_do():
    embedded = layers.Embedding(4, 3, mask_zero=True)(STEPS)

    def three_ways(x):  # Each starts with the lengths of the mask, but for two that is by chance.
        return gs.reduce_sum(x, 1), gs.reduce_sum(x, 2), gs.transpose(x, [0, 2, 1])

    masks = [getattr(y, "_keras_mask", None) for y in gs.layers.Kernel(three_ways)(embedded)]
    assert masks[0] is masks[2] is None
    np.testing.assert_array_equal(masks[1], STEPS != 0)
    with pytest.warns(UserWarning, match="its mask is lost"):
        gs.layers.Kernel(lambda x: gs.reduce_sum(x, 1))(embedded)


def test_weights_keep_their_options(tmp_path):
    def precise(x, exact, wide, picks, cast):
        total = gs.cast(gs.cast(exact, "float64") + wide, "float32") - 2
        return gs.gather(gs.cast(x * cast, "float32"), picks, axis=1) * total

    weights = {
        "picks": {"shape": (2,), "dtype": "int32", "trainable": False, "initializer": "ones"},
        "exact": {"initializer": keras.initializers.Constant(1.001), "autocast": False},
        "wide": {"initializer": "ones", "dtype": "float64", "autocast": False},
        "cast": {"shape": (3,), "regularizer": "l2", "constraint": "non_neg"},
    }
    layer = gs.layers.Kernel(precise, weights, dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((3,)), layer])
    layer.weights[0].trainable = False
    loaded = reloaded(model, tmp_path)

    def facts(model):
        kinds = ("name", "dtype", "trainable", "_autocast")
        return [(*(getattr(w, kind) for kind in kinds), type(w.constraint)) for w in model.weights]

    assert facts(loaded) == facts(model)
    np.testing.assert_array_equal(loaded(X), model(X), strict=True)
    assert np.all(model(X) != 0) and loaded.losses == model.losses
    assert keras.models.clone_model(loaded).get_weights()[0] == np.float32(1.001)


def test_a_layer_that_was_saved_frozen_can_be_thawed(tmp_path):
    layer = gs.layers.Kernel(scaled, {"w": (3,)}, trainable=False, autocast=False)
    (loaded,) = reloaded(keras.Sequential([keras.Input((3,)), layer]), tmp_path).layers
    assert (loaded.trainable_weights, loaded.autocast) == ([], False)
    loaded.trainable = True
    assert len(loaded.trainable_weights) == 1


@pytest.mark.parametrize(
    "weight",
    [(None,), (-1,), ((None,), "ones"), {"shape": (None,)}, lambda shape: shape[-1:]],
)
def test_one_weight_for_each_feature(weight):
    for width in (3, 7):
        layer = gs.layers.Kernel(scaled, {"w": weight})
        assert layer(keras.Input((width,))).shape == (None, width)
        assert layer.weights[0].shape == (width,)
    with pytest.raises(ValueError, match=r"the weight w needs .* shape \(None, None\)"):
        gs.layers.Kernel(scaled, {"w": weight})(keras.Input((None,)))


def test_a_layer_that_has_not_been_called(tmp_path):
    model = keras.Sequential([gs.layers.Kernel(scaled, {"w": ((None,), "ones")})])
    assert_close(keras.models.clone_model(model)(X), np.tanh(X), 1e-6)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="must be called before"):
        model.save(tmp_path / "model.keras")


@gs.kernel
def snake(x, frequency=2.0):
    return x + gs.square(gs.sin(frequency * x))


@gs.kernel
def huber(y_true, y_pred):
    error = abs(y_true - y_pred)
    return gs.reduce_mean(gs.where(error < 1, error * error / 2, error - 0.5), axis=-1)


def test_losses_and_activations_load_in_a_new_process(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, snake), layers.Activation(snake)])
    model.compile("sgd", loss=huber, metrics=[huber])
    model.save(tmp_path / "model.keras")  # Before any of the kernels has been called.
    np.save(tmp_path / "x.npy", X)
    program = """
import gradsmith, keras, numpy as np
keras.saving.load_model("model.keras").save("again.keras")
model, x = keras.saving.load_model("again.keras"), np.load("x.npy")
history = model.fit(x, x, shuffle=False, verbose=0).history
np.savez("found.npz", model(x), history["loss"], history["huber"])
"""
    run_python("-c", program, cwd=tmp_path)
    history = model.fit(X, X, shuffle=False, verbose=0).history
    expected = [model(X), history["loss"], history["huber"]]
    for found, wanted in zip(np.load(tmp_path / "found.npz").values(), expected, strict=True):
        assert_close(found, wanted, 1e-6)


def round_trip(kernel):
    return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(kernel))


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float64])
def test_a_saved_function_takes_other_types_and_ranks(dtype):
    loaded, x = round_trip(gs.kernel(snake.python)), tf.cast(X.reshape(2, 3, 3), dtype)
    np.testing.assert_array_equal(loaded(x), snake(x), strict=True)
    with pytest.raises(ValueError, match=r"snake was not saved for the arguments \[\('int32'"):
        loaded(tf.ones(2, tf.int32))


def test_a_function_that_needs_its_lengths_is_saved_as_it_was_called():
    kernel = gs.kernel(lambda x: sum(x[:, k] for k in range(x.shape[1])))
    with pytest.raises(ValueError, match="run the model once"):
        round_trip(kernel)
    expected = kernel(X)
    np.testing.assert_array_equal(round_trip(kernel)(X[:2]), expected[:2])
    kernel.gradient(lambda upstream, output, x: x)
    with pytest.raises(ValueError, match="its own gradient"):
        round_trip(kernel)
