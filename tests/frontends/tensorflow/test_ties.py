"""Which convolutions of a model's step may round equal windows differently."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close

import gradsmith as gs
from gradsmith._compiler.kernels import GraphKernel

RANDOM = np.random.default_rng(0)
# Two equal blobs, of which one starts at an even place and the other at an odd one.
IMAGES = np.zeros((4, 12, 12, 32), "float32")
IMAGES[:, 2:5, 2:5] = IMAGES[:, 7:10, 7:10] = RANDOM.normal(size=(4, 3, 3, 32))
TARGETS = RANDOM.normal(size=(4, 32)).astype("float32")


@pytest.fixture
def contractions(monkeypatch):
    """Tells how many of those in the latest kernel keep ties, and how many do not."""
    graphs, make = [], GraphKernel.of
    monkeypatch.setattr(GraphKernel, "of", lambda graph: graphs.append(graph) or make(graph))

    def count():
        names = [x.primitive.name for x in graphs[-1].readers(graphs[-1].outputs)]
        return names.count("Contraction"), names.count("TieFreeContraction")

    return count


def peaks(kind=keras.Model, after=lambda y: keras.layers.GlobalMaxPooling2D()(y)):
    keras.utils.set_random_seed(0)
    images = keras.Input(IMAGES.shape[1:])
    hidden = keras.layers.Conv2D(32, 3, padding="same", activation="tanh")(images)
    model = kind(images, after(keras.layers.Conv2D(32, 3, padding="same")(hidden)))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return model


@pytest.mark.parametrize("method", ["predict", "predict_on_batch"])
def test_a_prediction_has_no_use_for_ties(method, contractions):
    found = getattr(gs.accelerate(peaks(), strict=True), method)(np.tile(IMAGES, (16, 1, 1, 1)))
    assert contractions() == (0, 2)
    assert_close(found[:4], peaks()(IMAGES), 1e-5)


def test_training_keeps_them_on_the_way_to_a_maximum(contractions):
    ours, stock = gs.accelerate(peaks(), strict=True), peaks()
    for model in ours, stock:
        model.fit(IMAGES, TARGETS, batch_size=2, shuffle=False, verbose=0)
    assert contractions() == (2, 3)
    for found, expected in zip(ours.weights, stock.weights, strict=True):
        assert_close(found, expected, 1e-5)


def slopes_of(model, images):
    with tf.GradientTape() as tape:
        tape.watch(images)
        y = model(images)
    return tape.gradient(y, images)


class Saliency(keras.Model):
    def predict_step(self, data):
        return slopes_of(self, *data)


@pytest.mark.parametrize(
    "slopes",
    [
        lambda: gs.accelerate(peaks(Saliency)).predict_on_batch(IMAGES),
        lambda: slopes_of(gs.accelerate(peaks()), tf.constant(IMAGES)).numpy(),
    ],
    ids=["in_a_step", "around_a_call"],
)
def test_equal_blobs_share_the_gradient_of_a_maximum(slopes):
    found = slopes()
    assert_close(found[:, 2:5, 2:5], found[:, 7:10, 7:10], 1e-5)


def highest(y):
    return tf.cast(y == tf.reduce_max(y, [1, 2], keepdims=True), y.dtype)


class Highest(keras.layers.Layer):
    """Marks the places of each channel's maximum, which may go by way of a variable."""

    def __init__(self, when):
        super().__init__()
        self.when, self.kept = when, self.add_weight((4, 12, 12, 32), trainable=False)

    def call(self, y):
        before = tf.convert_to_tensor(self.kept)
        self.kept.assign(y)
        return highest({"at_once": y, "kept": self.kept + 0, "next_step": before}[self.when])


def assert_both_blobs(found):
    assert np.any(found[:, 2:5, 2:5])
    np.testing.assert_array_equal(found[:, 2:5, 2:5], found[:, 7:10, 7:10])


@pytest.mark.parametrize("when", ["at_once", "kept", "next_step"])
def test_a_comparison_finds_both_blobs(when):
    model = gs.accelerate(peaks(after=Highest(when)))
    model.predict_on_batch(IMAGES)
    assert_both_blobs(model.predict_on_batch(IMAGES))


def test_a_step_inside_another_function_is_not_the_whole():
    model = gs.accelerate(peaks(after=lambda y: y))
    model.make_predict_function()
    assert_both_blobs(gs.accelerate(lambda x: highest(model.predict_function([x])))(IMAGES))
