"""Features from the three nearest known points: PointNet++'s `three_nn` and `three_interpolate`."""

import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt


@gs.kernel
def three_interpolate(points: tf.Tensor, known: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
    """(B, N, 3), (B, M, 3), (B, M, C) -> (B, N, C), weighted by inverse distance."""
    d2 = gs.reduce_sum(gs.square(points[:, :, None, :] - known[:, None, :, :]), axis=-1)
    _, nearest = gs.top_k(-d2, 3)
    offsets = gs.gather(known, nearest, batch_dims=1) - points[:, :, None, :]
    weights = 1 / (gs.norm(offsets, axis=-1) + 1e-8)
    weights /= gs.reduce_sum(weights, axis=-1, keepdims=True)
    return gs.reduce_sum(weights[..., None] * gs.gather(features, nearest, batch_dims=1), axis=2)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    known, colours = random.random((1, 40, 2)), random.random((1, 40, 3))
    pixels = np.stack(np.meshgrid(*[np.linspace(0, 1, 200)] * 2), -1).reshape(1, -1, 2)
    image = three_interpolate(pixels, known, colours).numpy().reshape(200, 200, 3)
    plt.imshow(image, extent=(0, 1, 0, 1), origin="lower")
    plt.scatter(known[0, :, 0], known[0, :, 1], c=colours[0], edgecolors="black")
    plt.title("Colours spread from 40 points")
    plt.savefig("three_interpolate.png", dpi=60)
