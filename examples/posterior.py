"""Samples the posterior of the eight schools by Hamiltonian Monte Carlo, in plain TensorFlow.

The data are the effects of coaching on test scores, from Rubin (1981), "Estimation in parallel
randomized experiments". Each call below is one kernel, which takes all chains through 100 draws.
"""

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt

EFFECTS = tf.constant([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = tf.constant([15.0, 10, 16, 11, 9, 11, 10, 18])
CHAINS, DRAWS_A_CALL, CALLS, WARMUP_CALLS = 64, 100, 50, 5
STEP, LEAPS = 0.25, 12

# A place, its momentum, its energy, and the gradient of that.
Point = tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]


def parameters(state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The mean effect, its spread among schools, and each school's own."""
    mean, spread = 5 * state[..., :1], tf.exp(state[..., 1:2])
    return mean, spread, mean + spread * state[..., 2:]


def energy(state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Minus the log posterior, and its gradient. The priors are N(0, 5) and half-Cauchy(5)."""
    with tf.GradientTape() as tape:
        tape.watch(state)
        _, spread, effects = parameters(state)
        squares = state[:, 0] ** 2 + tf.reduce_sum(state[:, 2:] ** 2, 1)
        misfit = tf.reduce_sum(((effects - EFFECTS) / ERRORS) ** 2, 1)
        value = (squares + misfit) / 2 + tf.math.log1p((spread[:, 0] / 5) ** 2) - state[:, 1]
    return value, tape.gradient(value, state)


def draw(state: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    momentum = tf.random.stateless_normal(state.shape, [number, 0])
    step = STEP * tf.random.stateless_uniform((CHAINS, 1), [number, 1], 0.5, 1.0)

    def leap(point: Point, _: tf.Tensor) -> Point:
        place, momentum, _, slope = point
        momentum -= step / 2 * slope
        potential, slope = energy(place := place + step * momentum)
        return place, momentum - step / 2 * slope, potential, slope

    start = state, momentum, *energy(state)
    before = start[2] + tf.reduce_sum(momentum**2, 1) / 2
    place, momentum, potential, _ = tf.foldl(leap, tf.range(LEAPS), start)
    after = potential + tf.reduce_sum(momentum**2, 1) / 2
    is_accepted = tf.random.stateless_uniform([CHAINS], [number, 2]) < tf.exp(before - after)
    return tf.where(is_accepted[:, None], place, state)


@gs.accelerate
def advance(state: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    return tf.scan(draw, first + tf.range(DRAWS_A_CALL), state)


def sample() -> tf.Tensor:
    runs, progress = [tf.zeros((1, CHAINS, 10))], keras.utils.Progbar(CALLS * DRAWS_A_CALL)
    for first in range(0, progress.target, DRAWS_A_CALL):
        runs.append(advance(runs[-1][-1], tf.constant(first)))
        progress.add(DRAWS_A_CALL)
    return tf.reshape(runs[1 + WARMUP_CALLS :], (-1, 10))


if __name__ == "__main__":
    mean, spread, effects = (x.numpy() for x in parameters(sample()))
    print(f"mean effect: {mean.mean():.2f}\nspread: {spread.mean():.2f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    for values, label in (mean, "mean effect"), (spread, "spread among schools"):
        left.hist(values[:, 0], 100, range=(-10, 20), density=True, alpha=0.6, label=label)
    left.set(title="Posterior", xlabel="points")
    left.legend()
    schools, (low, middle, high) = np.arange(1, 9), np.quantile(effects, [0.16, 0.5, 0.84], 0)
    right.errorbar(schools - 0.1, EFFECTS, ERRORS, fmt="o", label="measured")
    right.errorbar(schools + 0.1, middle, [middle - low, high - middle], fmt="o", label="posterior")
    right.set(title="Effects, with 68% intervals", xlabel="school")
    right.legend()
    figure.savefig("posterior.png", dpi=70)
