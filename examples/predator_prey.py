"""Learns the Lotka-Volterra equations' rates from noisy counts, through a Runge-Kutta solver."""

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt

TRUTH = np.array([1.1, 0.4, 0.1, 0.4], np.float32)
TIMES = np.linspace(0, 8, 161, dtype=np.float32)


@gs.kernel
def solve(starts: tf.Tensor, rates: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    """(N, 2), (4,), (T,) -> (T - 1, N, 2): prey and predators at each time after the first."""

    def slope(animals: tf.Tensor) -> tf.Tensor:
        prey, predators = animals[:, 0], animals[:, 1]
        growth = [rates[0] - rates[1] * predators, rates[2] * prey - rates[3]]
        return animals * gs.stack(growth, 1)

    def step(y: tf.Tensor, dt: tf.Tensor) -> tf.Tensor:
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + dt * k3))

    return gs.scan(step, times[1:] - times[:-1], starts)


def learn(starts: tf.Tensor, counts: tf.Tensor, steps: int = 600) -> tuple[np.ndarray, list[float]]:
    logarithms = tf.Variable(np.log([0.5, 0.3, 0.2, 0.5]), dtype=tf.float32)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, steps))

    @tf.function
    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = gs.mse(gs.log(counts), gs.log(solve(starts, gs.exp(logarithms), TIMES)))
        optimizer.apply(tape.gradient(loss, [logarithms]), [logarithms])
        return loss

    losses = [float(step()) for _ in range(steps)]
    return np.exp(logarithms), losses


if __name__ == "__main__":
    random = np.random.default_rng(0)
    starts = tf.constant(random.uniform(1, 6, (256, 2)), tf.float32)
    clean = solve(starts, TRUTH, TIMES)
    counts = clean * random.lognormal(0, 0.1, clean.shape)
    rates, losses = learn(starts, counts)
    print(f"rates {rates.round(4)}\nlargest error of a rate: {abs(rates / TRUTH - 1).max():.2%}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    for kind, label in enumerate(["prey", "predators"]):
        left.plot(TIMES[1:], counts[:, 0, kind], ".", color=f"C{kind}", alpha=0.4)
        left.plot(TIMES[1:], solve(starts, rates, TIMES)[:, 0, kind], label=label)
    left.set(title="One of 256 populations, and its fit", xlabel="time")
    left.legend()
    right.semilogy(losses)
    right.set(title="Mean squared error of the logarithms", xlabel="step")
    figure.savefig("predator_prey.png", dpi=70)
