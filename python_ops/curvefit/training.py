"""Fits a small network of Gradsmith's layers to a curve."""

import sys
from dataclasses import dataclass

import keras
import numpy as np

import gradsmith as gs
from curvefit.reading import Curve

WIDTH = 48
# A batch is an eighth of the rows, within these bounds. A larger one fits no better.
LEAST_BATCH, MOST_BATCH = 64, 512
EPOCHS = 40


@dataclass
class Fit:
    activation: str
    rmse: float
    x: np.ndarray
    y: np.ndarray
    steps: np.ndarray
    # The mean squared error over the variance of the data, at those steps.
    losses: list[float]
    # If x spans decades: the magnitude at which they begin.
    least_x: float | None = None


class Scale:
    """Brings values of any size and offset to mean 0 and variance 1, without overflow."""

    def __init__(self, values: np.ndarray) -> None:
        self.unit = np.abs(values).max() or 1.0
        self.mean = np.mean(values / self.unit)
        self.spread = np.std(values / self.unit)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return ((values / self.unit - self.mean) / (self.spread or 1)).astype(np.float32)[:, None]

    def restore(self, values: np.ndarray) -> np.ndarray:
        return (values[:, 0].astype(np.float64) * self.spread + self.mean) * self.unit


class Features:
    """What the network sees of x. If most of x is crowded near 0, that is its logarithm too."""

    def __init__(self, x: np.ndarray) -> None:
        sizes = np.abs(x[x != 0])
        spans_decades = sizes.min() < sizes.max() / 100 and np.median(sizes) < sizes.max() / 5
        self.least_x = float(sizes.min()) if spans_decades else None
        self._scales = list(map(Scale, self._unscaled(x)))

    def _unscaled(self, x: np.ndarray) -> list[np.ndarray]:
        if not self.least_x:
            return [x]
        # This goes through 0, and a ratio of x to the least could overflow.
        return [x, np.sign(x) * (np.log(np.abs(x) + self.least_x) - np.log(self.least_x))]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.hstack(list(map(Scale.standardise, self._scales, self._unscaled(x))))


def _first_units(x: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Slopes and biases for one feature.

    The units bend where the data is, each as sharply as the data is dense there. From the usual
    start they would all bend gently at the mean, and take long to find any detail.
    """
    knots = np.quantile(x, np.linspace(0, 1, count))
    reach = np.maximum(np.pad(knots, 3, "edge")[6:] - np.pad(knots, 3, "edge")[:-6], 1e-3)
    slopes = random.choice([-1, 1], count) * np.minimum(
        2 / reach, 30 / np.ptp(knots) + 1 / reach**0.5
    )
    return np.stack([slopes, -slopes * knots])


def _model(activation: str, x: np.ndarray, random: np.random.Generator) -> keras.Model:
    features = x.shape[1]
    model = keras.Sequential(
        [
            keras.Input((features,)),
            gs.layers.Dense(WIDTH, activation),
            gs.layers.Dense(WIDTH, activation),
            gs.layers.Dense(1),
        ]
    )
    share = WIDTH // features
    slopes, biases = np.hstack([_first_units(column, share, random) for column in x.T])
    model.layers[0].set_weights([np.eye(features).repeat(share, 1) * slopes, biases])
    return model


def _show_progress(activation: str, losses: list[float], epochs: int, steps: int) -> None:
    is_last = len(losses) == epochs
    if sys.stderr.isatty() or is_last or len(losses) % 10 == 0:
        line = (
            f"{activation}: step {len(losses) * steps} of {epochs * steps}, loss {losses[-1]:.3e}"
        )
        end = "\r" if sys.stderr.isatty() and not is_last else "\n"
        print(line, end=end, file=sys.stderr, flush=True)


def fit(curve: Curve, activation: str, steps: int, seed: int) -> Fit:
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    features, y_scale = Features(curve.x), Scale(curve.y)
    x, y = features(curve.x), y_scale.standardise(curve.y)

    epochs = min(EPOCHS, steps)
    steps_per_epoch = steps // epochs
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, 0.95 * steps, warmup_target=0.01, warmup_steps=0.05 * steps
    )
    model = gs.accelerate(_model(activation, x, random))
    model.compile(keras.optimizers.Adam(schedule), gs.losses.MeanSquaredError())

    losses: list[float] = []

    def note_epoch(_: int, logs: dict[str, float]) -> None:
        losses.append(logs["loss"])
        _show_progress(activation, losses, epochs, steps_per_epoch)

    # The rows come round in one order. A large curve takes many epochs to go through.
    order = random.permutation(len(x))
    size = min(len(x), max(len(x) // 8, LEAST_BATCH), MOST_BATCH)
    length = steps_per_epoch * size
    repeats = epochs if len(x) <= length else 1
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=note_epoch)]
    for start in range(0, epochs // repeats * length, length):
        rows = order.take(np.arange(start, start + length), mode="wrap")
        model.fit(x[rows], y[rows], size, repeats, verbose=0, callbacks=callbacks, shuffle=False)

    def predict(inputs: np.ndarray) -> np.ndarray:
        parts = np.array_split(inputs, 1 + len(inputs) // 65536)
        return np.concatenate([model(part).numpy() for part in parts])

    error = np.sqrt(np.mean(np.square(predict(x) - y, dtype=np.float64)))
    along = np.linspace(0, 1, 500)
    even = (1 - along) * curve.x.min() + along * curve.x.max()
    line = np.union1d(even, np.quantile(curve.x, along))
    return Fit(
        activation,
        rmse=float(error * y_scale.spread * y_scale.unit),
        x=line,
        y=y_scale.restore(predict(features(line))),
        steps=steps_per_epoch * np.arange(1, epochs + 1),
        losses=losses,
        least_x=features.least_x,
    )
