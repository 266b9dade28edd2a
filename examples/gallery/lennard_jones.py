"""A pair potential over a neighbour list, trained on forces, in place of DeePMD-kit's force ops."""

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt, scipy


@gs.kernel
def energy(
    x: tf.Tensor, neighbours: tf.Tensor, box: tf.Tensor, epsilon: float, sigma: float
) -> tf.Tensor:
    """Atoms (N, 3) in a periodic box (3,), and their neighbours (N, K) padded with -1 -> ()."""
    offset = gs.gather(x, neighbours, fill_value=0) - x[:, None, :]
    offset -= box * gs.round(offset / box)
    inverse6 = gs.cube(gs.square(sigma) / gs.reduce_sum(gs.square(offset), axis=-1))
    pair = gs.where(neighbours >= 0, gs.multiply(inverse6, inverse6 - 1), 0)
    return 2 * epsilon * gs.reduce_sum(pair)  # Each pair is listed twice.


def crystal(side: int, count: int, cutoff: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A shaken cubic lattice, its neighbours within the cutoff, and its box."""
    sites, box = np.indices([side] * 3).reshape(3, -1).T * 1.15 + 0.5, np.full(3, side * 1.15)
    x = sites + np.random.default_rng(0).uniform(-0.08, 0.08, sites.shape)
    _, found = scipy.spatial.KDTree(x, boxsize=box).query(x, count + 1, distance_upper_bound=cutoff)
    return x, np.where(found < len(x), found, -1)[:, 1:].astype(np.int32), box


if __name__ == "__main__":
    positions, neighbours, box = map(tf.constant, crystal(6, 40, 2.2))

    def forces(parameters: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(positions)
            total = energy(positions, neighbours, box, parameters[0], parameters[1])
        return -tape.gradient(total, positions)

    measured = forces(tf.constant([1.0, 1.0], tf.float64))
    parameters, history = tf.Variable([0.5, 0.9], dtype=tf.float64), []
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 500), 0.9, 0.9)
    for _ in range(500):
        with tf.GradientTape() as tape:
            loss = gs.mse(measured, forces(parameters))
        optimizer.apply([tape.gradient(loss, parameters)], [parameters])
        history.append(parameters.numpy())
    plt.plot(history, label=["epsilon", "sigma"])
    plt.gca().set(xlabel="step", title="Both are 1 in the forces that are fitted")
    plt.legend()
    plt.savefig("lennard_jones.png", dpi=60)
