"""`fit` from a dataset or with a callback on each batch, and `predict`, beside stock Keras."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks.fit import models
from benchmarks.fit.timing import MODELS
from benchmarks.timing import Timing, in_turn, print_header, print_row

_ROUNDS, _MAX_STEPS = 3, 100
# Whether it is ours, and whether it is under XLA.
_PATHS = [(True, False), (False, False), (False, True)]


def _timed(jobs: Sequence[Callable[[], Any]], steps: int = 1) -> Timing:
    # The first round compiles.
    return Timing(in_turn(jobs, 1 + _ROUNDS)[1:] / steps)


def _compiled(name: str) -> list[keras.Model]:
    found = []
    for is_ours, jit_compile in _PATHS:
        problem = getattr(models, name)(1)
        found.append(gs.accelerate(problem.model) if is_ours else problem.model)
        found[-1].compile("adam", problem.loss, jit_compile=jit_compile)
    return found


def _epochs(name: str) -> list[Timing]:
    problem, paths = getattr(models, name)(1), _compiled(name)
    x, y = (part[: _MAX_STEPS * problem.batch] for part in (problem.x, problem.y))
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: logs["loss"])
    ways = [
        {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(problem.batch), "shuffle": False},
        {"x": x, "y": y, "batch_size": problem.batch, "callbacks": [watcher]},
    ]
    jobs = ([functools.partial(one.fit, verbose=0, **way) for one in paths] for way in ways)
    return list(map(_timed, jobs, itertools.repeat(len(x) // problem.batch)))


def run(only: Sequence[str] = ()) -> None:
    print_header("A step of model.fit", "Model", "From a dataset", "With a callback")
    for name in only or MODELS:
        print_row(name, *_epochs(name))
    print_header("model.predict of the curve's network", "Rows", "A call")
    paths = _compiled("curve")
    for rows in 1, 100_000:
        x = np.ones((rows, 1), "float32")
        print_row(
            str(rows), _timed([functools.partial(one.predict, x, verbose=0) for one in paths])
        )
