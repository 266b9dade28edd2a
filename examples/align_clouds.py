"""Finds the rotation and shift that lay one point cloud on another, without matching any points."""

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt


def moved(points: tf.Tensor, pose: tf.Tensor) -> tf.Tensor:
    angle, dx, dy = pose[0], pose[1], pose[2]
    x, y, cosine, sine = points[:, 0], points[:, 1], gs.cos(angle), gs.sin(angle)
    return gs.stack([cosine * x - sine * y + dx, sine * x + cosine * y + dy], axis=-1)


@gs.kernel
def misfit(source: tf.Tensor, target: tf.Tensor, pose: tf.Tensor, blur: float) -> tf.Tensor:
    """A soft distance from each moved point to the nearest of the target."""
    d2 = gs.reduce_sum(gs.square(moved(source, pose)[:, None, :] - target), axis=-1)
    return -blur * gs.reduce_mean(gs.reduce_logsumexp(-d2 / blur, axis=1))


def leaf(count: int, seed: int) -> tf.Tensor:
    t = np.random.default_rng(seed).uniform(0, 2 * np.pi, count)
    radius = 1 + 0.3 * np.cos(t) + 0.25 * np.sin(2 * t)
    return tf.constant(np.c_[1.4 * radius * np.cos(t), 0.7 * radius * np.sin(t)], tf.float32)


if __name__ == "__main__":
    source, target = leaf(600, 0), moved(leaf(900, 1), tf.constant([0.6, 0.5, -0.3]))
    pose, optimizer = tf.Variable(tf.zeros(3)), keras.optimizers.Adam(0.03)
    for blur in np.geomspace(0.3, 0.001, 200):  # A float, so that no step compiles anything.
        with tf.GradientTape() as tape:
            loss = misfit(source, target, pose, blur)
        optimizer.apply([tape.gradient(loss, pose)], [pose])
    print("angle and shift:", pose.numpy().round(3), "(truly 0.6, 0.5, -0.3)")
    for label, cloud in [("source", source), ("target", target), ("aligned", moved(source, pose))]:
        plt.plot(*cloud.numpy().T, ".", markersize=3, label=label)
    plt.gca().set_aspect("equal")
    plt.legend()
    plt.savefig("align_clouds.png", dpi=80)
