"""Inputs that are too large to store and are not random. This needs NumPy alone."""

import numpy as np


def turned_points() -> np.ndarray:
    """Where to sample 8 images of 512 x 512: each is turned, and a little larger than its frame."""
    y, x = np.mgrid[-256:256, -256:256]
    turned = (x + 1j * y) * 1.05 * np.exp(1j * np.linspace(-0.5, 0.5, 8))[:, None, None]
    return np.stack([turned.real, turned.imag], -1) + 256.3
