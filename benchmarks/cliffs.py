"""Small programs on which a compiler is apt to be far slower than the ops that it replaces."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import stock
from benchmarks.timing import (
    Timing,
    interleaved,
    print_header,
    print_row,
    time_agreeing,
    with_gradients,
)

Case = tuple[Callable[..., Any], list[Any]]

_random = np.random.default_rng(0)


def _normal(*shape: int) -> np.ndarray:
    return _random.normal(size=shape).astype("float32")


def _skipped_branch() -> Case:
    def choose(is_costly: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        def costly() -> tf.Tensor:
            return sum(tf.math.lgamma(x * x + i) for i in range(1, 7))

        return tf.cond(is_costly, costly, lambda: x)

    return choose, [False, _normal(2_000_000)]


def _sparse_update() -> Case:
    def update(x: tf.Tensor, places: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_add(x, places, 2 * values)

    return update, [_normal(2000, 2000), _random.integers(2000, size=(100, 2)), _normal(100)]


def _updates_in_a_loop() -> Case:
    def update(x: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        def step(i: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return i + 1, tf.tensor_scatter_nd_add(x, places[i][None, None], [1.0])

        return tf.while_loop(lambda i, _: i < places.shape[0], step, (0, x))[1]

    return update, [_normal(200_000), _random.integers(200_000, size=500)]


def _segment_sum() -> Case:
    def total(x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(2 * x, rows, 500_000)

    return total, [_normal(2000, 32), _random.integers(500_000, size=2000)]


def _ascending_top_k() -> Case:
    return lambda x: tf.math.top_k(2 * x, 50).values, [np.arange(10**6, dtype="float32")]


def _chains() -> Case:
    def energy(x: tf.Tensor, stiffness: tf.Tensor) -> tf.Tensor:
        def step(i: tf.Tensor, x: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
            tension = stiffness * (x[:, 1:] - x[:, :-1])
            v += 0.01 * (tf.pad(tension, [(0, 0), (0, 1)]) - tf.pad(tension, [(0, 0), (1, 0)]))
            return i + 1, x + 0.01 * v, v

        start = (0, x, tf.zeros_like(x))
        _, x, _ = tf.while_loop(lambda i, *_: i < 300, step, start, maximum_iterations=300)
        return tf.reduce_sum(tf.square(x))

    def slope(x: tf.Tensor, stiffness: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(stiffness)
            value = energy(x, stiffness)
        return tape.gradient(value, stiffness)

    return slope, [_normal(64, 101), 2 + _normal(100) / 4]


CASES = {
    "cond skips six lgammas of 2 million elements": _skipped_branch,
    "tensor_scatter_nd_add of 100 elements into 2000 x 2000": _sparse_update,
    "loop of 500 one-element updates of 200,000": _updates_in_a_loop,
    "segment sum of 2000 x 32 into 500,000 rows": _segment_sum,
    "top_k, 50 of a million ascending values": _ascending_top_k,
    "chains: 64 of 101 masses, 300 steps, gradient by the stiffnesses": _chains,
}


def _measure(function: Callable[..., Any], arrays: list[Any]) -> Timing:
    inputs = list(map(tf.constant, arrays))

    def listed(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return [function(*inputs)]

    paths = [tf.function(listed, autograph=False, jit_compile=jit) for jit in (False, True)]
    paths = [gs.accelerate(paths[0]), *(f.get_concrete_function(*inputs) for f in paths)]
    return time_agreeing([partial(f, *inputs) for f in paths])


def _padded_chamfer() -> Timing:
    """Held against the same work without padding."""
    x, y = _normal(2, 1, 16_384, 3)
    is_real = (np.arange(16_384) < 8192)[:, None]
    clouds = [(x * is_real, y * is_real), (x, y)]
    call = partial(with_gradients, stock.plain_chamfer, around=gs.accelerate)
    return Timing(interleaved([call(list(map(tf.constant, pair))) for pair in clouds]))


def run(only: Sequence[str] = ()) -> None:
    print_header("Cliffs", "Work", "float32")
    for name, case in CASES.items():
        if not only or name.split()[0].rstrip(",:") in only:
            print_row(name, _measure(*case()))
    if not only or "chamfer" in only:
        print_row("chamfer, 16,384 points, half of them zeros (over no padding)", _padded_chamfer())
