"""Finds how noisy some moving targets and their sensor are, by a Kalman filter's likelihood.

The filter is plain TensorFlow. `gs.accelerate` makes one kernel of it.
"""

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt

# A state is a position and a velocity in the plane, and the sensor sees the position.
MOTION = np.float32(np.eye(4) + 0.1 * np.eye(4, k=2))
SENSOR = np.eye(2, 4, dtype=np.float32)
# The standard deviations of a step's change in velocity, and of the sensor.
TRUTH = np.array([0.3, 0.8])


@gs.accelerate
def track(seen: tf.Tensor, noises: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """(T, N, 2), (2,) -> the states (T, N, 4), and the mean of the negative log-likelihoods."""
    drift = tf.linalg.diag([0.0, 0, 1, 1]) * noises[0] ** 2
    blur = tf.eye(2) * noises[1] ** 2

    def step(state: tuple[tf.Tensor, ...], z: tf.Tensor) -> tuple[tf.Tensor, ...]:
        mean = tf.linalg.matvec(MOTION, state[0])
        covariance = MOTION @ state[1] @ MOTION.T + drift
        residual = z - tf.linalg.matvec(SENSOR, mean)
        precision = tf.linalg.inv(SENSOR @ covariance @ SENSOR.T + blur)
        gain = covariance @ SENSOR.T @ precision
        distance = tf.reduce_sum(residual * tf.linalg.matvec(precision, residual), -1)
        surprise = (distance - tf.linalg.slogdet(precision)[1]) / 2
        mean += tf.linalg.matvec(gain, residual)
        return mean, covariance - gain @ (SENSOR @ covariance), surprise

    count = seen.shape[1]
    start = tf.zeros((count, 4)), tf.eye(4, batch_shape=[count]), tf.zeros(count)
    means, _, surprises = tf.scan(step, seen, start)
    return means, tf.reduce_mean(surprises)


def simulate(steps: int, count: int) -> tuple[np.ndarray, tf.Tensor]:
    """The true positions, and those that the sensor reports."""
    random = np.random.default_rng(0)
    states = [random.normal(size=(count, 4))]
    for _ in range(steps):
        kicks = random.normal(size=(count, 4)) * [0, 0, TRUTH[0], TRUTH[0]]
        states.append(states[-1] @ MOTION.T + kicks)
    positions = np.array(states[1:])[..., :2]
    return positions, tf.constant(random.normal(positions, TRUTH[1]), tf.float32)


def learn(seen: tf.Tensor, steps: int = 150) -> tuple[np.ndarray, list[float]]:
    logarithms = tf.Variable([0.5, -1.5])
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.2, steps))

    @tf.function
    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            _, loss = track(seen, tf.exp(logarithms))
        optimizer.apply(tape.gradient(loss, [logarithms]), [logarithms])
        return loss

    losses = [float(step()) for _ in range(steps)]
    return np.exp(logarithms), losses


if __name__ == "__main__":
    positions, seen = simulate(200, 256)
    noises, losses = learn(seen)
    print(
        f"noises {noises.round(4)}\nlargest error of a noise: {abs(noises / TRUTH - 1).max():.2%}"
    )

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    left.plot(*seen.numpy()[:, 0].T, ".", alpha=0.4, label="seen")
    left.plot(*positions[:, 0].T, label="true")
    left.plot(*track(seen, noises)[0].numpy()[:, 0, :2].T, label="filtered")
    left.set(title="One of 256 tracks")
    left.legend()
    right.plot(losses)
    right.set(title="Negative log-likelihood", xlabel="step")
    figure.savefig("kalman.png", dpi=70)
