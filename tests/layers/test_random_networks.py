"""Random stacks of Keras's layers, at sizes that threads share out, trained beside stock."""

import keras
import numpy as np
import pytest
from keras import layers
from support import assert_as_tensorflow

import gradsmith as gs


class RandomNetwork:
    """Its activations are smooth, since rounding would send a kink's gradient either way."""

    def __init__(self, seed):
        self._random = np.random.default_rng(seed)
        self.batch = self._one_of(1, 2, 3, 5, 8, 24, 37)
        kind = self._one_of(
            self._images, self._images, self._sequences, self._sequences, self._rows
        )
        lengths = {self._images: [(9, 60)] * 2, self._sequences: [(5, 200)], self._rows: []}[kind]
        self.shape = (*(int(self._random.integers(*n)) for n in lengths), self._width())
        self.batch *= 1 if lengths else self._one_of(1, 4, 30)
        x = given = keras.Input(self.shape)
        for _ in range(self._random.integers(2, 5)):
            y = self._one_of(*kind(), *self._rows())(x)
            x = x + y if x.shape == y.shape and self._one_of(0, 1) else y
        pool = [layers.Identity, layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D]
        x = self._one_of(pool[len(lengths)], layers.Flatten)()(x)
        self.model = keras.Model(given, layers.Dense(self._one_of(2, 10, 33), "softmax")(x))

    def _one_of(self, *choices):
        return choices[self._random.integers(len(choices))]

    def _width(self):
        return self._one_of(1, 3, 8, 12, 16, 17, 24, 40, 64, 67)

    def _options(self):
        steps = self._one_of({}, {}, {"strides": 2}, {"dilation_rate": 2})
        return {"padding": "same", "activation": self._one_of(None, "tanh", "silu"), **steps}

    def _rows(self):
        return [
            layers.Dense(self._width() * self._one_of(1, 1, 5), self._one_of("tanh", "gelu")),
            layers.Dense(self._width(), "softmax"),
            layers.LayerNormalization(epsilon=0.1),
            layers.BatchNormalization(epsilon=0.1),
            layers.Dropout(0.2),
        ]

    def _images(self):
        size = self._one_of(1, 3, 3, 5, (2, 3))
        return [
            *(layers.Conv2D(self._width(), size, **self._options()) for _ in range(3)),
            layers.DepthwiseConv2D(3, **self._options()),
            layers.SeparableConv2D(self._width(), 3, padding="same"),
            # With a size of 1 and a stride of 2, TensorFlow's own oneDNN kernel may crash.
            layers.Conv2DTranspose(self._width(), size, self._one_of(1, 1 + (size != 1)), "same"),
            layers.AveragePooling2D(self._one_of(2, 3), self._one_of(1, 2), "same"),
            layers.Cropping2D(((1, 0), (0, 1))),
            layers.GroupNormalization(1, epsilon=0.1),
        ]

    def _sequences(self):
        attention = layers.MultiHeadAttention(self._one_of(1, 3), self._width(), dropout=0.1)
        is_causal, units = self._one_of(False, True), self._one_of(20, 33, 64)
        cell = self._one_of(layers.LSTM, layers.GRU)(units, return_sequences=True)
        return [
            layers.Conv1D(self._width(), self._one_of(2, 3, 7), **self._options()),
            layers.DepthwiseConv1D(5, padding="same"),
            layers.AveragePooling1D(2, padding="same"),
            *[lambda x: attention(x, x, use_causal_mask=is_causal)] * 2,
            cell,
            layers.Bidirectional(cell),
        ]


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.full
def test_training_with_a_short_last_batch(seed, capsys):
    def outcome(wrap):
        keras.utils.set_random_seed(seed)
        network, random = RandomNetwork(seed), np.random.default_rng(seed)
        rows = 2 * network.batch + seed % 2
        x, y = random.normal(size=(rows, *network.shape)), random.integers(0, 2, rows)
        model = wrap(network.model)
        model.compile(keras.optimizers.SGD(1e-3), "sparse_categorical_crossentropy")
        start = model.get_weights()
        loss = model.fit(x, y, network.batch, verbose=0, shuffle=False).history["loss"]
        moves = [(a - b) * 100 for a, b in zip(model.get_weights(), start, strict=True)]
        return [[loss, model.predict(x, verbose=0), *moves]]

    found = outcome(lambda model: gs.accelerate(model, verbose=True))
    assert_as_tensorflow(found, outcome(lambda model: model), 2e-4)
    assert "Kernel 1 does" in capsys.readouterr().out
