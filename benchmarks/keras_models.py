"""Keras models of different kinds, each with data to fit. The tests train them too."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

# A model, its loss, its inputs and their targets.
Problem = tuple[keras.Model, str, np.ndarray, np.ndarray]


@keras.saving.register_keras_serializable("benchmarks")
class Autoencoder(keras.Model):
    """Subclassed, with an added loss, random draws, and weights that `build` makes."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.seeds = width, keras.random.SeedGenerator(1)
        self.hidden, self.code = layers.Dense(width, "mish"), layers.Dense(16)

    def build(self, shape: Any) -> None:
        self.hidden.build(shape)
        self.code.build((None, self.width))
        self.basis = self.add_weight((8, shape[-1]), "glorot_uniform")

    def call(self, x: Any, training: bool = False) -> Any:
        mean, log_variance = ops.split(self.code(self.hidden(x)), 2, -1)
        self.add_loss(ops.mean(mean**2 + ops.exp(log_variance) - log_variance) / 10)
        if training:
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds, dtype=mean.dtype)
            mean = mean + noise * ops.exp(log_variance / 2)
        return ops.softplus(mean @ self.basis) - 1

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "width": self.width}


@keras.saving.register_keras_serializable("benchmarks")
class RadialBasis(layers.Layer):
    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, shape: Any) -> None:
        self.centres = self.add_weight((self.units, shape[-1]), "random_normal")

    def call(self, x: Any) -> Any:
        return ops.exp(-ops.sum(ops.square(x[:, None] - self.centres), -1))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units}


def _draw(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape)


def autoencoder(rows: int, width: int) -> Problem:
    model = Autoencoder(width)
    model.build((None, width))
    return model, "mse", _draw(rows, width), _draw(rows, width)


def transformer(rows: int, width: int) -> Problem:
    tokens = keras.Input((width // 2,), dtype="int32")
    x = layers.Embedding(50, width, mask_zero=True)(tokens)
    attended = layers.MultiHeadAttention(2, width // 2, dropout=0.1, seed=1)(x, x)
    x = layers.LayerNormalization()(x + attended)
    x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(2 * width, "gelu")(x)))
    model = keras.Model(tokens, layers.Dense(5, "softmax")(x))
    data = np.abs(_draw(rows, width // 2) * 10).astype("int32") % 50
    data[::2, -3:] = 0
    return model, "sparse_categorical_crossentropy", data, data % 5


def convolutional(rows: int, width: int) -> Problem:
    def block(channels: int) -> list[keras.Layer]:
        return [layers.Conv2D(channels, 3), layers.BatchNormalization(), layers.Activation("silu")]

    model = keras.Sequential([keras.Input((width // 2, width // 2, 3)), *block(8), *block(20)])
    for layer in (
        layers.GlobalAveragePooling2D(),
        layers.Dropout(0.2, seed=1),
        layers.Dense(1, "sigmoid"),
    ):
        model.add(layer)
    return model, "binary_crossentropy", _draw(rows, width // 2, width // 2, 3), _draw(rows, 1) > 0


def recurrent(rows: int, width: int) -> Problem:
    stack = [
        layers.LayerNormalization(),
        layers.GRU(width),
        layers.Dense(width, "tanh"),
        layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((6, width)), *stack])
    return model, "huber", _draw(rows, 6, width), _draw(rows, 1)


def radial(rows: int, width: int) -> Problem:
    x = keras.Input((4,))
    features = layers.Concatenate()([RadialBasis(4 * width)(x), ops.sin(x) * x])
    return keras.Model(x, layers.Dense(1)(features)), "mae", _draw(rows, 4), _draw(rows, 1)


MODELS = [autoencoder, transformer, convolutional, recurrent, radial]
