"""Monte Carlo in plain TensorFlow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.programs import Decorator, Job


def greeks(function: Decorator) -> Job:
    """An Asian call under Heston's model, and 5 Greeks: 50,000 paths of 100 steps in float64."""
    paths, steps, dt, rho = 50_000, 100, 0.01, -0.7

    @function
    def price(p: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        def step(i: Any, log_s: Any, v: Any, total: Any) -> tuple[Any, ...]:
            z = tf.random.stateless_normal((2, paths), [seed, i], dtype=tf.float64)
            volatility = tf.sqrt(tf.maximum(v, 1e-8) * dt)
            w = rho * z[0] + (1 - rho**2) ** 0.5 * z[1]
            log_s = log_s + (r - v / 2) * dt + volatility * z[0]
            v = v + kappa * (0.04 - v) * dt + xi * volatility * w
            return i + 1, log_s, v, total + tf.exp(log_s)

        with tf.GradientTape() as tape:
            tape.watch(p)
            (s0, v0, r, kappa, xi), ones = tf.unstack(p), tf.ones(paths, tf.float64)
            start = 0, tf.math.log(s0) * ones, v0 * ones, 0 * ones
            *_, total = tf.while_loop(
                lambda i, *_: i < steps, step, start, maximum_iterations=steps
            )
            value = tf.exp(-r) * tf.reduce_mean(tf.nn.relu(total / steps - 100))
        return tf.concat([[value], tape.gradient(value, p)], 0)

    parameters = tf.constant([100, 0.04, 0.03, 2.0, 0.3], tf.float64)
    return lambda: price(parameters, tf.constant(7)).numpy()


def _complex_normal(shape: Sequence[int], seed: Any, variance: float) -> tf.Tensor:
    z = tf.random.stateless_normal([2, *shape], seed, stddev=(variance / 2) ** 0.5)
    return tf.complex(z[0], z[1])


def radio(function: Decorator) -> Job:
    """The bit errors of 64-QAM over OFDM and Rayleigh taps, in complex64: 10 batches."""
    batch, carriers, bits, noise_power = 64, 1024, 6, 0.02
    numbers = np.arange(64)
    labels = (numbers[:, None] >> np.arange(bits)) & 1
    levels = 2 * np.argsort(numbers[:8] ^ (numbers[:8] >> 1)) - 7
    points = tf.constant((levels[numbers % 8] + 1j * levels[numbers // 8]) / 42**0.5, tf.complex64)
    ones, zeros = (
        np.stack([np.flatnonzero(labels[:, bit] == value) for bit in range(bits)], 1)
        for value in (1, 0)
    )

    @function
    def link(seed: tf.Tensor) -> tf.Tensor:
        symbols = tf.random.stateless_uniform((batch, carriers), [seed, 0], 0, 64, tf.int32)
        taps = _complex_normal((batch, 8), [seed, 1], 1 / 8)
        h = tf.signal.fft(tf.pad(taps, [[0, 0], [0, carriers - 8]]))
        sent = tf.signal.ifft(tf.gather(points, symbols) * h) * carriers**0.5
        received = sent + _complex_normal((batch, carriers), [seed, 2], noise_power)
        y = tf.signal.fft(received) / carriers**0.5
        x = y * tf.math.conj(h) / tf.complex(tf.abs(h) ** 2, 0.0)
        exponents = (
            -(tf.abs(x[..., None] - points) ** 2) / (noise_power / tf.abs(h) ** 2)[..., None]
        )
        for_one, for_zero = (
            tf.reduce_logsumexp(tf.gather(exponents, some, axis=-1), -2) for some in (ones, zeros)
        )
        is_wrong = (for_one - for_zero > 0) != tf.gather(labels > 0, symbols)
        return tf.reduce_mean(tf.cast(is_wrong, tf.float32))

    return lambda: [np.mean([link(tf.constant(i)) for i in range(10)])]


def ising(function: Decorator) -> Job:
    """Metropolis on a checkerboard of 256 x 256 spins, with a generator: 200 sweeps."""
    side, generator = 256, tf.random.Generator.from_seed(1)
    spins = tf.Variable(tf.ones((side, side)))
    is_black = tf.constant(np.indices((side, side)).sum(0) % 2 == 0)

    @function
    def sweep(coupling: tf.Tensor) -> tf.Tensor:
        for may_flip in (is_black, ~is_black):
            field = sum(tf.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
            is_taken = generator.uniform((side, side)) < tf.exp(-2 * coupling * spins * field)
            spins.assign(tf.where(may_flip & is_taken, -spins, spins))
        return tf.reduce_mean(spins)

    return lambda: [np.mean([sweep(tf.constant(0.46)) for _ in range(200)])]
