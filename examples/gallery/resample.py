"""Bilinear resampling, zero outside the image, in place of TensorFlow Addons' `resampler`."""

import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt


@gs.kernel
def resample(images: tf.Tensor, warp: tf.Tensor) -> tf.Tensor:
    """Images (B, H, W, C) at the points (B, h, w, 2), each an x and a y -> (B, h, w, C)."""
    batch, height, width, channels = images.shape
    pixels = gs.reshape(images, [batch, height * width, channels])
    corner = gs.floor(warp)
    fraction, corner = warp - corner, gs.cast(corner, tf.int32)
    total = 0
    for dy, share_y in enumerate([1 - fraction[..., 1], fraction[..., 1]]):
        for dx, share_x in enumerate([1 - fraction[..., 0], fraction[..., 0]]):
            x, y = corner[..., 0] + dx, corner[..., 1] + dy
            place = gs.where((x >= 0) & (x < width), y * width + x, -1)
            colour = gs.gather(pixels, place, batch_dims=1, fill_value=0)
            total += (share_x * share_y)[..., None] * colour
    return total


if __name__ == "__main__":
    y, x = np.mgrid[:128, :128]
    image = np.stack([(x // 16 + y // 16) % 2, x / 128, y / 128], -1)
    place = (x - 64) + 1j * (y - 64)
    place *= 1.2 * np.exp(2j * np.exp(-(np.abs(place / 45) ** 2)))
    swirled = resample(image[None], np.stack([place.real, place.imag], -1)[None] + 64)
    plt.imshow(np.hstack([image, swirled[0]]).clip(0, 1))
    plt.title("An image, and a swirl of it")
    plt.savefig("resample.png", dpi=60, bbox_inches="tight")
