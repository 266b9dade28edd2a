"""Loops and small matrices, as people write them in plain TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.corpus import Case

Tensor = Any


def recurrence(a: Tensor, b: Tensor, h: Tensor) -> Tensor:
    return tf.scan(lambda h, row: row[0] * h + row[1], (a, b), h)


def lorenz(points: Tensor, parameters: Tensor, steps: int, dt: float = 0.002) -> Tensor:
    """By the midpoint rule."""
    sigma, rho, beta = tf.unstack(parameters)

    def velocity(p: Tensor) -> Tensor:
        x, y, z = tf.unstack(p, axis=1)
        return tf.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], axis=1)

    def step(i: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
        return i + 1, p + dt * velocity(p + dt / 2 * velocity(p))

    return tf.while_loop(lambda i, _: i < steps, step, (0, points), maximum_iterations=steps)[1]


def lorenz_apart(
    x: Tensor, y: Tensor, z: Tensor, parameters: Tensor, steps: int, dt: float = 0.002
) -> Tensor:
    """With a tensor for each coordinate, which suits the stock paths far better."""
    sigma, rho, beta = tf.unstack(parameters)

    def velocity(x: Tensor, y: Tensor, z: Tensor) -> list[Tensor]:
        return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]

    def moved(point: Sequence[Tensor], velocity: list[Tensor], time: float) -> list[Tensor]:
        return [p + time * v for p, v in zip(point, velocity, strict=True)]

    def step(i: Tensor, *point: Tensor) -> list[Tensor]:
        return [i + 1, *moved(point, velocity(*moved(point, velocity(*point), dt / 2)), dt)]

    _, *point = tf.while_loop(lambda i, *_: i < steps, step, [0, x, y, z], maximum_iterations=steps)
    return tf.stack(point)


def kalman(seen: Tensor, motion: Tensor, sensor: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """The log-likelihood of each track, less a constant. `q` and `r` are the noises' variances."""
    tracks, size = seen.shape[1], motion.shape[0]

    def step(state: Any, z: Tensor) -> Any:
        mean, covariance, total = state
        mean = tf.linalg.matvec(motion, mean)
        covariance = motion @ tf.matmul(covariance, motion, transpose_b=True) + tf.linalg.diag(q)
        residual = z - tf.linalg.matvec(sensor, mean)
        mixed = tf.matmul(covariance, sensor, transpose_b=True)
        innovation = sensor @ mixed + tf.linalg.diag(r)
        inverse = tf.linalg.inv(innovation)
        gain = mixed @ inverse
        distance = tf.reduce_sum(residual * tf.linalg.matvec(inverse, residual), -1)
        total -= (distance + tf.math.log(tf.linalg.det(innovation))) / 2
        covariance -= gain @ (sensor @ covariance)
        return mean + tf.linalg.matvec(gain, residual), covariance, total

    dtype = seen.dtype
    start = tf.zeros((tracks, size), dtype), tf.eye(size, batch_shape=[tracks], dtype=dtype)
    return tf.foldl(step, seen, (*start, tf.zeros(tracks, dtype)))[2]


def wave(height: Tensor, speed: Tensor, steps: int) -> Tensor:
    """By leapfrog steps, between fixed edges."""

    def step(i: Tensor, now: Tensor, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        p = tf.pad(now, [[1, 1], [1, 1]])
        laplacian = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * now
        return i + 1, 2 * now - before + speed**2 * laplacian, now

    return tf.while_loop(
        lambda i, *_: i < steps, step, (0, height, height), maximum_iterations=steps
    )[1]


def periodic_wave(height: Tensor, speed: Tensor, steps: int) -> Tensor:
    def step(i: Tensor, now: Tensor, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        around = sum(tf.roll(now, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return i + 1, 2 * now - before + speed**2 * (around - 4 * now), now

    return tf.while_loop(
        lambda i, *_: i < steps, step, (0, height, height), maximum_iterations=steps
    )[1]


def newton(a: Tensor) -> Tensor:
    """Cube roots, until all are done."""

    def is_far(x: Tensor) -> Tensor:
        return tf.reduce_max(tf.abs(x**3 / a - 1)) > 1e-5

    return tf.while_loop(is_far, lambda x: [(2 * x + a / x**2) / 3], [a], maximum_iterations=50)[0]


def _whole_eigh(a: Tensor) -> Tensor:
    """A function of the matrix, since the sign of a vector is anybody's choice."""
    values, vectors = tf.linalg.eigh(a)
    return tf.matmul(vectors * tf.sqrt(values)[:, None], vectors, transpose_b=True)


def _whole_svd(a: Tensor) -> Tensor:
    values, left, right = tf.linalg.svd(a)
    return tf.matmul(left * tf.sqrt(values)[:, None], right, transpose_b=True)


def _recurrent(layer: Callable[..., Any], dtype: str, units: int) -> Callable[[Tensor], Tensor]:
    keras.utils.set_random_seed(0)
    made = layer(units, return_sequences=True, dtype=dtype)
    made.build((None, None, 4))
    return lambda x: made(x)


def cases(dtype: str, shrink: int = 1) -> dict[str, Case]:
    """`shrink` divides the numbers of items and of steps."""
    random = np.random.default_rng(0)
    systems, tracks, grid, count = (n // shrink for n in (4096, 1024, 128, 100_000 // shrink))

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return tf.constant(random.uniform(low, high, shape), dtype)

    def given(values: Any) -> Tensor:
        return tf.constant(values, dtype)

    def with_spectrum(size: int, is_symmetric: bool = False) -> Tensor:
        """Its values lie well apart, where TensorFlow's gradients are accurate."""
        left, right = np.linalg.qr(random.normal(size=(2, count, size, size)))[0]
        values = np.arange(1, size + 1) + random.uniform(0, 0.5, (count, 1, size))
        return given(left * values @ (left if is_symmetric else right).swapaxes(1, 2))

    rows = (1024 // shrink, 2048 // shrink)
    motion = np.eye(4) + 0.1 * np.eye(4, k=2)
    noises = given([0.01, 0.01, 0.1, 0.1]), given([0.5, 0.5])
    surface = [uniform(-1, 1, grid, grid), uniform(0.3, 0.5, grid, grid)]
    return {
        "recurrence": Case(
            recurrence, [uniform(0, 1, *rows), uniform(-1, 1, *rows), uniform(-1, 1, rows[1])]
        ),
        "lorenz": Case(
            functools.partial(lorenz, steps=500 // shrink),
            [uniform(-10, 10, systems, 3), given([10, 28, 8 / 3])],
        ),
        "lorenz_apart": Case(
            functools.partial(lorenz_apart, steps=500 // shrink),
            [*(uniform(-10, 10, systems) for _ in "xyz"), given([10, 28, 8 / 3])],
        ),
        "kalman": Case(
            kalman,
            [uniform(-1, 1, 300 // shrink, tracks, 2), given(motion), given(np.eye(2, 4)), *noises],
        ),
        "wave": Case(functools.partial(wave, steps=200 // shrink), surface),
        "periodic_wave": Case(functools.partial(periodic_wave, steps=200 // shrink), surface),
        "newton": Case(newton, [uniform(0.5, 100, count)]),
        "gru": Case(_recurrent(keras.layers.GRU, dtype, 8), [uniform(-1, 1, 64, 200 // shrink, 4)]),
        "lstm": Case(
            _recurrent(keras.layers.LSTM, dtype, 8), [uniform(-1, 1, 64, 200 // shrink, 4)]
        ),
        "solve_3": Case(tf.linalg.solve, [with_spectrum(3), uniform(-1, 1, count, 3, 1)]),
        "solve_6": Case(tf.linalg.solve, [with_spectrum(6), uniform(-1, 1, count, 6, 1)]),
        "det": Case(tf.linalg.det, [with_spectrum(3)]),
        "cholesky": Case(tf.linalg.cholesky, [with_spectrum(3, is_symmetric=True)]),
        "eigh": Case(_whole_eigh, [with_spectrum(3, is_symmetric=True)]),
        "svd": Case(_whole_svd, [with_spectrum(3)]),
    }
