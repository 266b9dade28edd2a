"""The runtime shares out the work in other ways at each size, so one kernel meets many batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_close, op_types

import gradsmith as gs

BATCHES = [1, 2, 3, 4, 5, 17, 50, 131]


def attention(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 20)(x, x))
    return layers.GlobalAveragePooling1D()(layers.Dense(60, "gelu")(x))


def stack(*make):
    return lambda x: keras.Sequential([one() for one in make])(x)


MODELS = {
    "dense": ((700,), stack(lambda: layers.Dense(600, "tanh"), lambda: layers.Dense(90, "silu"))),
    "convolutional": (
        (72, 72, 5),
        stack(
            lambda: layers.Conv2D(24, 3, padding="same", activation="tanh"),
            layers.BatchNormalization,
            lambda: layers.DepthwiseConv2D(3, activation="silu"),
            layers.GlobalAveragePooling2D,
        ),
    ),
    "wide_filters": (
        (4, 4, 150),
        stack(
            lambda: layers.Conv2D(275, 3, padding="same", activation="tanh"),
            lambda: layers.Conv2D(131, 1, 2, activation="tanh"),
            layers.Flatten,
        ),
    ),
    "dilated": (
        (3000, 6),
        stack(
            lambda: layers.Conv1D(40, 3, dilation_rate=2, padding="causal", activation="tanh"),
            lambda: layers.AveragePooling1D(4),
            layers.Flatten,
        ),
    ),
    "recurrent": ((40, 7), stack(lambda: layers.Bidirectional(layers.GRU(70)))),
    "attention": ((300, 40), attention),
    "long_attention": ((600, 24), attention),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.quick_for("convolutional")
def test_a_loss_and_its_gradients(name):
    keras.utils.set_random_seed(0)
    shape, network = MODELS[name]
    model = keras.Model(x := keras.Input(shape), layers.Dense(20)(network(x)))

    taken = tf.Variable(0)

    def steps(x):
        """In a loop, as `fit` takes them."""
        totals = [tf.zeros(()), *map(tf.zeros_like, model.trainable_weights)]
        for i in tf.range(2.0):
            taken.assign_add(1)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x + i / 4, training=True) - 1))
            found = [loss, *tape.gradient(loss, model.trainable_weights)]
            totals = list(map(tf.add, totals, found))
        return tf.concat([tf.reshape(x, [-1]) for x in totals], 0)

    signature = [tf.TensorSpec((None, *shape))]
    fast, stock = (wrap(steps, input_signature=signature) for wrap in (gs.accelerate, tf.function))
    for batch in BATCHES:
        x = np.random.default_rng(batch).normal(size=(batch, *shape)).astype("float32")
        assert_close(fast(x), stock(x), 1e-4, f"a batch of {batch}")
    assert "GradsmithKernel" in op_types(fast.get_concrete_function())
