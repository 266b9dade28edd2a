"""Whole networks: the fused op, and the training of the MNIST example."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import stock
from benchmarks.timing import (
    Call,
    Timing,
    calls_of,
    interleaved,
    print_header,
    print_row,
    time_agreeing,
)
from examples import mnist

# The rows, and the widths from the input to the output.
SIZES = [
    (4096, [64] * 5),
    (4001, [61, 67, 63, 59, 65]),
    (8192, [20] * 9),
    (8009, [19, 23] * 4 + [19]),
]
TYPES = (tf.float32, tf.float64)


def mlp_arrays(rows: int, widths: list[int]) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(rows, widths[0]))]
    for m, n in itertools.pairwise(widths):
        arrays += [random.normal(0, m**-0.5, (m, n)), random.normal(0, 0.1, n)]
    return arrays


def flat(mlp: Callable[..., tf.Tensor], activation: str) -> Callable[..., tf.Tensor]:
    return lambda x, *parts: mlp(x, parts[::2], parts[1::2], activation)


def mlp_calls(rows: int, widths: list[int], activation: str, dtype: tf.DType) -> list[Call]:
    inputs = [tf.constant(array, dtype) for array in mlp_arrays(rows, widths)]
    return calls_of(flat(gs.mlp, activation), flat(stock.mlp, activation), inputs)


def _time_mnist() -> Timing:
    """On noise of MNIST's size, which takes as long and needs no download."""
    random = np.random.default_rng(0)
    x, y = random.random((60_000, 784), np.float32), random.integers(10, size=60_000)

    def epoch(library: Any, loss: Any, jit_compile: bool) -> Callable[[], Any]:
        model = mnist.network(library)
        model.compile(mnist.optimizer(), loss, metrics=["accuracy"], jit_compile=jit_compile)
        return lambda: model.fit(x, y, batch_size=64, verbose=0)

    theirs = keras.losses.SparseCategoricalCrossentropy()
    ours = epoch(gs, gs.losses.SoftmaxCrossEntropy(), False)
    return Timing(interleaved([ours, epoch(keras, theirs, False), epoch(keras, theirs, True)]))


def run(only: list[str]) -> None:
    print_header("Networks", "work", "float32", "float64")
    if not only or "mlp" in only:
        for (rows, widths), activation in itertools.product(SIZES, ["tanh", "relu"]):
            name = f"mlp, {rows} rows, {len(widths) - 1} layers of {max(widths)}, {activation}"
            calls = (mlp_calls(rows, widths, activation, dtype) for dtype in TYPES)
            print_row(name, *map(time_agreeing, calls))
    if not only or "mnist" in only:
        print_row("an epoch of MNIST in model.fit, batch 64", _time_mnist(), "")
