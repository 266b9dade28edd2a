"""Finds the lengths of a cloth's threads for which it hangs in a given shape.

The cloth is a grid of masses and springs, held at its edge. The gradient goes through its fall.
"""

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt

SIDE, STEPS = 24, 300
STIFFNESS, WEIGHT, DAMPING = 0.3, 0.0004, 0.93


@gs.kernel
def hang(flat: tf.Tensor, is_free: tf.Tensor, warp: tf.Tensor, weft: tf.Tensor) -> tf.Tensor:
    """Where the masses (3, S, S) come to rest, for the lengths (S - 1, S) and (S, S - 1)."""

    def tension(thread: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        return STIFFNESS * thread * (1 - length * gs.rsqrt(gs.reduce_sum(thread * thread, 0)))

    def step(i: tf.Tensor, x: tf.Tensor, velocity: tf.Tensor) -> tuple[tf.Tensor, ...]:
        down = gs.pad(tension(x[:, 1:] - x[:, :-1], warp), [[0, 0], [1, 1], [0, 0]])
        across = gs.pad(tension(x[:, :, 1:] - x[:, :, :-1], weft), [[0, 0], [0, 0], [1, 1]])
        force = down[:, 1:] - down[:, :-1] + across[:, :, 1:] - across[:, :, :-1]
        velocity = is_free * (DAMPING * velocity + force - [[[0]], [[0]], [[WEIGHT]]])
        return i + 1, x + velocity, velocity

    return gs.while_loop(lambda i, *_: i < STEPS, step, (0, flat, 0 * flat))[1]


def tailor(flat: tf.Tensor, target: tf.Tensor, steps: int = 300) -> list[tf.Tensor]:
    """The cloth before and after its threads are fitted."""
    is_free = np.pad(np.ones((SIDE - 2, SIDE - 2), np.float32), 1)
    shares = [tf.Variable(tf.fill(shape, 0.8)) for shape in [(SIDE - 1, SIDE), (SIDE, SIDE - 1)]]
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps))

    @tf.function
    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            shape = hang(flat, is_free, *(share * 2 / (SIDE - 1) for share in shares))
            loss = gs.mse(target[2], shape[2])
        optimizer.apply(tape.gradient(loss, shares), shares)
        return shape

    shapes = [step() for _ in range(steps)]
    return [shapes[0], shapes[-1]]


if __name__ == "__main__":
    x, y = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    lopsided = -0.16 * (1 - x**2) ** 0.9 * (1 - y**2) ** 0.9 * (1 + 0.5 * x + 0.3 * x * y)
    flat, target = (tf.constant([x, y, z], tf.float32) for z in (0 * x, lopsided))
    before, after = tailor(flat, target)
    errors = [
        np.linalg.norm(shape[2] - lopsided) / np.linalg.norm(lopsided) for shape in (before, after)
    ]
    print(f"error of the heights at first: {errors[0]:.1%}\nerror of the heights: {errors[1]:.1%}")

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), subplot_kw={"projection": "3d"})
    for axis, title, shape in zip(
        axes, ["At first", "Fitted", "Target"], [before, after, target], strict=True
    ):
        axis.plot_wireframe(*shape.numpy(), linewidth=0.6)
        axis.set(title=title, zlim=(-0.2, 0.05))
    figure.savefig("cloth.png", dpi=70)
