"""The fused dense layer."""

import functools

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks.timing import compare, print_header, print_row

# Each size is followed by a neighbour that is no multiple of any tile.
SIZES = [
    *[(4096, 64, 64), (4001, 61, 67)],
    *[(8192, 20, 20), (8009, 19, 23)],
    *[(256, 784, 32), (251, 787, 31)],
    *[(1024, 1024, 1024), (1021, 1031, 1019)],
]
ACTIVATIONS = {"relu": tf.nn.relu, "tanh": tf.tanh}


def run(only: list[str]) -> None:
    print_header("dense", "rows x in x out", "activation", "float32", "float64")
    random = np.random.default_rng(0)
    for rows, inputs, outputs in SIZES:
        if only and str(rows) not in only:
            continue
        # On a grid where the sums are exact, no two paths can disagree about a kink.
        x, w, b = (
            random.integers(-16, 17, shape)
            for shape in [(rows, inputs), (inputs, outputs), (outputs,)]
        )
        arrays = [x / 8, w / 2 ** np.ceil(np.log2(10 * inputs**0.5)), b / 16 + 2**-14]
        for name, activation in ACTIVATIONS.items():
            timings = [
                compare(
                    functools.partial(gs.dense, activation=name),
                    lambda x, w, b, f=activation: f(tf.nn.bias_add(tf.matmul(x, w), b)),
                    [tf.constant(array, dtype) for array in arrays],
                )
                for dtype in (tf.float32, tf.float64)
            ]
            print_row(f"{rows} x {inputs} x {outputs}", name, *timings)
