"""The Chamfer distance between batches of point clouds, in place of a CUDA `nn_distance`."""

import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt


@gs.kernel
def chamfer(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """(B, N, 3), (B, M, 3) -> the distances (B,), and the nearest indices (B, N) and (B, M)."""
    d2 = gs.reduce_sum(gs.square(x[:, :, None, :] - y[:, None, :, :]), axis=-1)
    forth, back = gs.reduce_min(d2, axis=2), gs.reduce_min(d2, axis=1)
    distance = gs.reduce_mean(forth, axis=1) + gs.reduce_mean(back, axis=1)
    return distance, gs.argmin(d2, axis=2), gs.argmin(d2, axis=1)


if __name__ == "__main__":
    angle = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    circle = np.stack([np.cos(angle), np.sin(angle)], -1)
    star = circle[::2] * (0.6 + 0.25 * np.cos(5 * angle[::2, None]))
    distance, nearest, _ = chamfer(circle[None], star[None])
    plt.plot(*np.stack([circle, star[nearest[0]]]).transpose(2, 0, 1), color="lightgray")
    plt.plot(*circle.T, "o", *star.T, "s")
    plt.gca().set(aspect="equal", title=f"Nearest points; the distance is {distance[0]:.3f}")
    plt.savefig("chamfer.png", dpi=60)
