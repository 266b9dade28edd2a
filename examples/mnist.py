"""Trains a 784-32-10 network of Gradsmith's ops, or a convolutional one, on MNIST's digits."""

import argparse
import pathlib
import sys
import time
from typing import Any

import keras
import numpy as np

import gradsmith as gs
from gradsmith_extras import plt

VALIDATION_SHARE = 1 / 12


def network(library: Any = gs) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((784,)),
            keras.layers.GaussianNoise(0.05),
            library.layers.Dense(32, "leaky_relu", kernel_initializer="he_normal"),
            library.layers.Dense(10, "softmax", kernel_initializer="he_normal"),
        ]
    )


def convolutional_network() -> keras.Model:
    model = keras.Sequential([keras.Input((784,)), keras.layers.Reshape((28, 28, 1))])
    for width in 16, 32:
        model.add(keras.layers.Conv2D(width, 3, activation="relu"))
        model.add(keras.layers.MaxPooling2D())
    for layer in (
        keras.layers.Flatten(),
        keras.layers.Dropout(0.25),
        keras.layers.Dense(10, "softmax"),
    ):
        model.add(layer)
    return model


def optimizer(learning_rate: Any = 0.005) -> keras.Optimizer:
    return keras.optimizers.Adam(learning_rate, global_clipnorm=1.0, gradient_accumulation_steps=2)


def load(path: pathlib.Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training set and the test set, with pixels from 0 to 1."""
    if path is None:
        sets = keras.datasets.mnist.load_data()
    else:
        file = np.load(path)
        sets = [(file[f"x_{part}"], file[f"y_{part}"]) for part in ("train", "test")]
    if not all(x.size == 784 * len(y) > 0 for x, y in sets):
        raise ValueError("each label needs an image of 28 x 28 pixels")
    brightest = np.float32(255 if sets[0][0].max() > 1 else 1)
    return [(x.reshape(-1, 784).astype(np.float32) / brightest, y.ravel()) for x, y in sets]


def plot(history: dict[str, list[float]], path: pathlib.Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for panel, name in zip(panels, ["loss", "accuracy"], strict=True):
        epochs = range(1, len(history[name]) + 1)
        panel.plot(epochs, history[name], ".-", label="training")
        panel.plot(epochs, history[f"val_{name}"], ".-", label="validation")
        panel.set(xlabel="epoch", ylabel=name)
    panels[0].legend()
    figure.savefig(path, dpi=80)


def train(model: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int, loss: Any) -> Any:
    """Returns its history."""
    updates = epochs * len(x) * (1 - VALIDATION_SHARE) / 128
    schedule = keras.optimizers.schedules.CosineDecay(0.01, max(updates, 1))
    model.compile(optimizer(schedule), loss, metrics=["accuracy"])
    verbose, start = 1 if sys.stdout.isatty() else 2, time.perf_counter()
    fit = model.fit(x, y, 64, epochs, verbose, validation_split=VALIDATION_SHARE)
    print(f"training took {time.perf_counter() - start:.1f} s")
    return fit.history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE.npz", type=pathlib.Path, help="default: download")
    parser.add_argument("--convolutional", action="store_true", help="and time stock Keras too")
    parser.add_argument("--epochs", type=int, default=12, help="default: 12")
    parser.add_argument("--plot", type=pathlib.Path, default="mnist.png", help="default: mnist.png")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or not arguments.plot.parent.is_dir():
        parser.error("--epochs must be 1 or more, and --plot must be in a folder that exists")
    try:
        (x, y), test = load(arguments.data)
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        source = arguments.data or "Keras's download (try --data FILE.npz)"
        sys.exit(f"cannot read x_train, y_train, x_test and y_test from {source}: {error}")

    make: Any
    make, loss = network, gs.losses.SoftmaxCrossEntropy()
    if arguments.convolutional:
        make, loss = convolutional_network, keras.losses.SparseCategoricalCrossentropy()
        print("In stock Keras:")
        keras.utils.set_random_seed(0)
        train(make(), x, y, arguments.epochs, loss)
        print("With gs.accelerate:")
    keras.utils.set_random_seed(0)
    model = gs.accelerate(make())
    plot(train(model, x, y, arguments.epochs, loss), arguments.plot)
    print(f"test accuracy: {model.evaluate(*test, batch_size=1000, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
