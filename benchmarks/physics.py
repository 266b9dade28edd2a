"""Physics-informed networks: a loss on a Laplacian, and its gradients by all weights."""

import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import stock
from benchmarks.timing import Call, Function, Timing, print_header, print_row, time_agreeing
from examples import burgers

POINTS = 4096
NETWORKS = {"8 layers of 20": [20] * 8, "4 layers of 64": [64] * 4}
ACTIVATIONS = {"tanh": "tanh", "sine": keras.ops.sin, "swish": "swish", "residual": "tanh"}


def network(kind: str, widths: list[int], dtype: tf.DType) -> keras.Model:
    keras.utils.set_random_seed(0)
    y = x = keras.Input((2,), dtype=dtype.name)
    for width in widths:
        step = keras.layers.Dense(width, ACTIVATIONS[kind], dtype=dtype.name)(y)
        skips = kind == "residual" and y is not x
        y = keras.layers.Add(dtype=dtype.name)([y, step]) if skips else step
    return keras.Model(x, keras.layers.Dense(1, use_bias=False, dtype=dtype.name)(y))


def by_tapes(f: Function, x: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape(persistent=True) as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            u = f(x)
        slopes = tf.unstack(inner.gradient(u, x), axis=1)
    return tf.add_n([outer.gradient(slope, x)[:, i] for i, slope in enumerate(slopes)])


def by_derivatives(f: Function, x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(gs.derivatives(f, x)[2][:, 0], 1)


def _step(laplacian: Function, model: keras.Model) -> Function:
    def step(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(laplacian(model, x) - 1))
        return [loss, *tape.gradient(loss, model.trainable_variables)]

    return step


def _calls(ours: list[Any], theirs: Function, *inputs: tf.Tensor) -> list[Call]:
    paths = [
        *ours,
        *(tf.function(theirs, jit_compile=jit, autograph=False) for jit in (False, True)),
    ]
    return [functools.partial(path.get_concrete_function(*inputs), *inputs) for path in paths]


WAYS: dict[str, Callable[[keras.Model], Any]] = {
    "derivatives": lambda model: tf.function(_step(by_derivatives, model)),
    "derivatives, step accelerated": lambda model: gs.accelerate(_step(by_derivatives, model)),
    "tapes, step accelerated": lambda model: gs.accelerate(_step(by_tapes, model)),
    "tapes, model accelerated": lambda model: tf.function(_step(by_tapes, gs.accelerate(model))),
}


def laplacian_calls(model: keras.Model, points: int, ways: list[str]) -> list[Call]:
    """One for each way, and then the two stock paths."""
    x = tf.constant(np.random.default_rng(0).uniform(-1, 1, (points, 2)), model.input.dtype)
    return _calls([WAYS[way](model) for way in ways], _step(by_tapes, model), x)


def _time_ways(model: keras.Model) -> list[Timing]:
    rounds = time_agreeing(laplacian_calls(model, POINTS, list(WAYS))).rounds
    return [Timing(rounds[:, [i, -2, -1]]) for i in range(len(WAYS))]


def _stock_burgers(parameters: tf.Tensor, points: tf.Tensor) -> list[tf.Tensor]:
    with tf.GradientTape() as training:
        training.watch(parameters)
        with tf.GradientTape() as second:
            second.watch(points)
            with tf.GradientTape() as first:
                first.watch(points)
                u = burgers.solution(parameters, points, stock.mlp)
            u_x, u_t = tf.unstack(first.gradient(u, points), axis=1)
        u_xx = second.gradient(u_x, points)[:, 0]
        loss = tf.reduce_mean(tf.square(u_t + u * u_x - burgers.NU * u_xx))
    return [loss, training.gradient(loss, parameters)]


def _time_burgers(dtype: tf.DType) -> Timing:
    inputs = burgers.first_parameters(dtype), burgers.draw_points(10_000, dtype)
    return time_agreeing(
        _calls([gs.accelerate(burgers.loss_and_gradient)], _stock_burgers, *inputs)
    )


def run(only: list[str]) -> None:
    dtype = tf.float64 if "float64" in only else tf.float32
    print_header(
        f"A Laplacian's loss, {POINTS} points in 2 dimensions, {dtype.name}", "network", *WAYS
    )
    found = []
    for (size, widths), kind in itertools.product(NETWORKS.items(), ACTIVATIONS):
        if kind in only or set(only) <= {"float64"}:
            found.append(_time_ways(network(kind, widths, dtype)))
            print_row(f"{size}, {kind}", *found[-1])
    means = (statistics.geometric_mean(x.speedup for x in way) for way in zip(*found, strict=True))
    print_row("**geometric mean**", *(f"{mean:.2f}x" for mean in means))
    if not only or "burgers" in only:
        print_header("The example", "work", "float32", "float64")
        print_row("a step of Burgers, 10,000 points", *map(_time_burgers, (tf.float32, tf.float64)))
