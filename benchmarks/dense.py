"""The fused dense layer."""

import functools
import itertools

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks.timing import Call, calls_of, print_header, print_row, time_agreeing

# Most sizes are followed by a neighbour that is no multiple of any tile.
SIZES = [
    *[(4096, 64, 64), (4001, 61, 67)],
    *[(8192, 20, 20), (8009, 19, 23)],
    *[(4096, 48, 48), (4096, 72, 72), (4096, 100, 100)],
    *[(256, 784, 32), (251, 787, 31)],
    *[(1024, 1024, 1024), (1021, 1031, 1019)],
]


def dense_calls(
    rows: int, inputs: int, outputs: int, activation: str, dtype: tf.DType
) -> list[Call]:
    # On a grid where the sums are exact, no two paths can disagree about a kink.
    random, shapes = np.random.default_rng(0), [(rows, inputs), (inputs, outputs), (outputs,)]
    x, w, b = (random.integers(-16, 17, shape) for shape in shapes)
    arrays = [x / 8, w / 2 ** np.ceil(np.log2(10 * inputs**0.5)), b / 16 + 2**-14]
    return calls_of(
        functools.partial(gs.dense, activation=activation),
        lambda x, w, b: getattr(tf.nn, activation)(tf.nn.bias_add(tf.matmul(x, w), b)),
        [tf.constant(array, dtype) for array in arrays],
    )


def run(only: list[str]) -> None:
    print_header("dense", "rows x in x out", "activation", "float32", "float64")
    for size, activation in itertools.product(SIZES, ["relu", "tanh"]):
        if not only or str(size[0]) in only:
            calls = (dense_calls(*size, activation, dtype) for dtype in (tf.float32, tf.float64))
            print_row(" x ".join(map(str, size)), activation, *map(time_agreeing, calls))
