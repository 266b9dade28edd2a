"""The models, for any backend of Keras. `scale` multiplies their widths and batches."""

import dataclasses

import keras
import numpy as np
from keras import layers

ITEMS, WORDS = 20_000, 5000


@dataclasses.dataclass
class Problem:
    model: keras.Model
    loss: str
    x: np.ndarray
    y: np.ndarray
    batch: int


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def _whole(below: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(1).integers(0, below, shape).astype("int32")


def curve(scale: float) -> Problem:
    width, batch = int(48 * scale), int(32 * scale)
    hidden = [layers.Dense(width, "tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input((1,)), *hidden, layers.Dense(1)])
    x = _normal(500 * batch, 1)
    return Problem(model, "mse", x, np.sin(3 * x), batch)


def table(scale: float) -> Problem:
    model, batch = keras.Sequential([keras.Input((40,))]), int(128 * scale)
    for width in 192, 96, 48:
        model.add(layers.Dense(int(width * scale), "relu"))
        model.add(layers.BatchNormalization())
        model.add(layers.Dropout(0.2))
    model.add(layers.Dense(5, "softmax"))
    rows = 200 * batch
    return Problem(
        model, "sparse_categorical_crossentropy", _normal(rows, 40), _whole(5, rows), batch
    )


def recommender(scale: float) -> Problem:
    width, batch = int(40 * scale), int(256 * scale)
    pair = keras.Input((2,), dtype="int32")
    both = layers.Concatenate()([layers.Embedding(ITEMS, width)(pair[:, i]) for i in range(2)])
    model = keras.Model(pair, layers.Dense(1)(layers.Dense(int(64 * scale), "relu")(both)))
    return Problem(model, "mse", _whole(ITEMS, 100 * batch, 2), _normal(100 * batch, 1), batch)


def lstm(scale: float) -> Problem:
    batch = int(32 * scale)
    model = keras.Sequential([keras.Input((90, 8)), layers.LSTM(int(48 * scale)), layers.Dense(1)])
    return Problem(model, "mse", _normal(40 * batch, 90, 8), _normal(40 * batch, 1), batch)


def text(scale: float) -> Problem:
    width, batch = int(60 * scale), int(48 * scale)
    stack = [layers.Embedding(WORDS, width), layers.Bidirectional(layers.GRU(width))]
    model = keras.Sequential(
        [keras.Input((70,), dtype="int32"), *stack, layers.Dense(2, "softmax")]
    )
    x, y = _whole(WORDS, 20 * batch, 70), _whole(2, 20 * batch)
    return Problem(model, "sparse_categorical_crossentropy", x, y, batch)


def convolutional(scale: float) -> Problem:
    model, batch = keras.Sequential([keras.Input((28, 28, 1))]), int(64 * scale)
    for width in 24, 48:
        model.add(layers.Conv2D(int(width * scale), 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    for layer in layers.Flatten(), layers.Dense(10, "softmax"):
        model.add(layer)
    x, y = _normal(16 * batch, 28, 28, 1), _whole(10, 16 * batch)
    return Problem(model, "sparse_categorical_crossentropy", x, y, batch)


def mobile(scale: float) -> Problem:
    width, batch = int(16 * scale), int(32 * scale)

    def normalized(layer: layers.Layer, x: keras.KerasTensor, activation: str) -> keras.KerasTensor:
        return layers.Activation(activation)(layers.BatchNormalization()(layer(x)))

    images = keras.Input((48, 48, 3))
    x = normalized(layers.Conv2D(width, 3, 2, "same", use_bias=False), images, "silu")
    for _ in range(2):
        y = normalized(layers.Conv2D(4 * width, 1, use_bias=False), x, "silu")
        y = normalized(layers.DepthwiseConv2D(3, padding="same", use_bias=False), y, "silu")
        x = x + normalized(layers.Conv2D(width, 1, use_bias=False), y, "linear")
    model = keras.Model(images, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))
    x, y = _normal(6 * batch, 48, 48, 3), _whole(10, 6 * batch)
    return Problem(model, "sparse_categorical_crossentropy", x, y, batch)


def transformer(scale: float) -> Problem:
    width, batch = int(48 * scale), int(32 * scale)
    tokens = keras.Input((160, width))
    x = layers.LayerNormalization()(
        tokens + layers.MultiHeadAttention(2, width // 2)(tokens, tokens)
    )
    x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(2 * width, "relu")(x)))
    model = keras.Model(tokens, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x)))
    x, y = _normal(8 * batch, 160, width), _whole(2, 8 * batch)
    return Problem(model, "sparse_categorical_crossentropy", x, y, batch)


def dilated(scale: float) -> Problem:
    model, batch = keras.Sequential([keras.Input((200, 8))]), int(32 * scale)
    for rate in 1, 2, 4:
        options = {"padding": "causal", "dilation_rate": rate, "activation": "relu"}
        model.add(layers.Conv1D(int(40 * scale), 3, **options))
    for layer in layers.GlobalAveragePooling1D(), layers.Dense(1):
        model.add(layer)
    return Problem(model, "mse", _normal(20 * batch, 200, 8), _normal(20 * batch, 1), batch)
