"""Recovers the homography between two images, by gradient descent through a CUDA kernel."""

import pathlib

import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt

SIDE = 128
TRUTH = np.array([[0.92, -0.2, 0.08], [0.17, 0.95, -0.05], [0.12, -0.08, 1]], np.float32)

kernel = gs.cuda_kernel(pathlib.Path(__file__).with_name("warp.cu"))


def warp(images: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """Images (B, H, W, C) at the points (B, h, w, 2) -> (B, h, w, C)."""
    batch, height, width, channels = images.shape
    rows, columns = points.shape[1:3]
    out = tf.zeros([batch, rows, columns, channels], images.dtype)
    grid = ((columns + 31) // 32, (rows + 7) // 8, batch)
    return kernel(images, points, out, height, width, channels, rows, columns, grid, (32, 8))


def view(image: tf.Tensor, homography: tf.Tensor) -> tf.Tensor:
    """The homography acts on coordinates from -1 to 1."""
    side = image.shape[0]
    x, y = tf.meshgrid(*[tf.linspace(-1.0, 1.0, side)] * 2)
    moved = tf.stack([x, y, tf.ones_like(x)], -1) @ tf.transpose(homography)
    points = (moved[..., :2] / moved[..., 2:] + 1) * (side - 1) / 2
    return warp(image[None], points[None])[0]


def picture() -> tf.Tensor:
    """Soft spots of colour on a chessboard, which fades out toward its edge."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    spots = [np.exp(-8 * ((x - a) ** 2 + (y - b) ** 2)) for a, b in random.uniform(-1, 1, (20, 2))]
    colours = np.stack(spots, -1) @ random.uniform(0, 0.8, (20, 3)) ** 2
    board = 0.15 * (np.tanh(4 * np.sin(9 * x) * np.sin(9 * y)) + 1)
    fade = (1 - x**8) * (1 - y**8)
    return tf.constant(((colours + board[..., None]) * fade[..., None]).clip(0, 1), tf.float32)


def recover(
    image: tf.Tensor, target: tf.Tensor, steps: int = 400
) -> tuple[np.ndarray, list[float]]:
    entries = tf.Variable([1.0, 0, 0, 0, 1, 0, 0, 0])
    optimizer = tf.keras.optimizers.Adam(tf.keras.optimizers.schedules.CosineDecay(0.02, steps))

    def homography() -> tf.Tensor:
        return tf.reshape(tf.concat([entries, [1.0]], 0), [3, 3])

    @tf.function
    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = gs.mse(target, view(image, homography()))
        optimizer.apply(tape.gradient(loss, [entries]), [entries])
        return loss

    losses = [float(step()) for _ in range(steps)]
    return homography().numpy(), losses


if __name__ == "__main__":
    image = picture()
    target = view(image, TRUTH)
    found, losses = recover(image, target)
    print(f"{found.round(4)}\nlargest error of an entry: {np.abs(found - TRUTH).max():.1e}")

    figure, axes = plt.subplots(1, 4, figsize=(13, 3.2), layout="constrained")
    panels = {"Image": image, "Target": target, "Image, as recovered": view(image, found)}
    for axis, (title, pixels) in zip(axes, panels.items(), strict=False):
        axis.imshow(np.clip(pixels, 0, 1))
        axis.set(title=title, xticks=[], yticks=[])
    axes[3].semilogy(losses)
    axes[3].set(title="Mean squared error", xlabel="step")
    figure.savefig("homography.png", dpi=70)
