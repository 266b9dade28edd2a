"""What a call costs, for functions that do next to nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

import gradsmith as gs
from benchmarks.timing import Timing, interleaved, print_header, print_row


def _functions() -> dict[str, Callable[[tf.Tensor], Any]]:
    variables = [tf.Variable(tf.ones((8, 8))) for _ in range(30)]

    def adds(x: tf.Tensor) -> None:
        for variable in variables:
            variable.assign_add(x)

    def averages(x: tf.Tensor) -> None:
        for variable in variables:
            variable.assign(0.9 * variable + 0.1 * x)

    return {
        "does no work": lambda x: x,
        "reads 30 variables": lambda x: tf.add_n([variable * x for variable in variables]),
        "adds to 30 variables": adds,
        "keeps 30 moving averages": averages,
    }


def run(_: Sequence[str] = ()) -> None:
    print_header("Calls", "A function that", "Beside `tf.function`")
    for name, function in _functions().items():
        paths = gs.accelerate(function, autograph=False), tf.function(function, autograph=False)
        print_row(name, Timing(interleaved([partial(f, tf.ones((8, 8))) for f in paths])))
