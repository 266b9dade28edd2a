"""Our ops inside XLA's computations."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import gradsmith as gs
from benchmarks.kernels import clouds, field
from benchmarks.timing import print_header, print_row, time_agreeing, with_gradients

# The rows of a batch, the activation, and the widths from the input to the output.
MODELS = [
    (4096, "tanh", [64, 64, 64, 64, 1]),
    (8192, "gelu", [20, 20, 20, 20, 1]),
    (256, "relu", [784, 256, 256, 10]),
    (32, "relu", [16, 32, 32, 1]),
]


def _training_step(
    library: Any, rows: int, activation: str, widths: list[int]
) -> Callable[[], list[tf.Tensor]]:
    keras.utils.set_random_seed(0)
    hidden = [library.layers.Dense(width, activation) for width in widths[1:-1]]
    model = keras.Sequential([keras.Input(widths[:1]), *hidden, library.layers.Dense(widths[-1])])
    x, y = (tf.random.stateless_normal((rows, n), (0, n)) for n in (widths[0], widths[-1]))
    loss_of = library.losses.MeanSquaredError()

    @tf.function(jit_compile=True, autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x))
        return [loss, *tape.gradient(loss, model.trainable_weights)]

    return functools.partial(step, x, y)


def run(only: list[str]) -> None:
    print_header("Under XLA", "work, in float32", "beside", "speed (milliseconds: ours / that)")
    for rows, activation, widths in MODELS:
        steps = [_training_step(library, rows, activation, widths) for library in (gs, keras)]
        name = f"{rows} rows through {'-'.join(map(str, widths))}, {activation}"
        print_row(name, "Keras's layers under XLA", time_agreeing(steps))
    inputs = [tf.constant(array, tf.float32) for array in clouds(4096)]
    calls = [with_gradients(field, inputs, jit_compile) for jit_compile in (True, False)]
    print_row("field, 4096 x 4096", "itself in graph mode", time_agreeing(calls))
