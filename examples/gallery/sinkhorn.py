"""Entropic optimal transport in linear memory, as with KeOps."""

import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt


@gs.kernel
def sinkhorn_step(
    x: tf.Tensor, y: tf.Tensor, g: tf.Tensor, blur: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Points (N, D) and (M, D) of equal weights, and y's potential (M,) -> both new potentials."""
    cost = gs.reduce_sum(gs.square(x[:, None, :] - y[None, :, :]), axis=-1) / 2
    n, m = (gs.cast(points.shape[0], x.dtype) for points in (x, y))
    f = blur * (gs.log(m) - gs.reduce_logsumexp((g - cost) / blur, axis=1))
    g = blur * (gs.log(n) - gs.reduce_logsumexp((f[:, None] - cost) / blur, axis=0))
    return f, g


if __name__ == "__main__":
    random = np.random.default_rng(0)
    angle = random.uniform(0, 2 * np.pi, 400)
    x, y = tf.constant(random.normal(0, 0.25, (150, 2))), np.c_[np.cos(angle), np.sin(angle)]
    g = np.zeros(len(y))
    for _ in range(100):
        _, g = sinkhorn_step(x, y, g, 0.01)
    with tf.GradientTape() as tape:
        tape.watch(x)
        f, _ = sinkhorn_step(x, y, g, 0.01)
    moved = x - tape.gradient(f, x)  # The gradient of the potential is the transport.
    plt.plot(*np.stack([x, moved]).transpose(2, 0, 1), color="lightgray", linewidth=0.7)
    plt.plot(*x.numpy().T, ".", *y.T, ".")
    plt.gca().set(aspect="equal", title="A cloud, carried to a ring")
    plt.savefig("sinkhorn.png", dpi=60)
