"""A layer of cubic B-splines on an even grid of knots, as in KANs, trained in Keras."""

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt


@gs.kernel
def spline(x: tf.Tensor, control: tf.Tensor) -> tf.Tensor:
    """(B, I), (I, cells + 3, O) -> (B, O): sums of splines on [-1, 1], flat beyond it."""
    cells = control.shape[1] - 3
    position = (gs.clip_by_value(gs.transpose(x), -1, 1) + 1) * (cells / 2)
    start = gs.minimum(gs.floor(position), cells - 1)
    t, cell = (position - start)[..., None], gs.cast(start, tf.int32)
    s = 1 - t
    basis = [s**3, 4 - 3 * t**2 * (1 + s), 4 - 3 * s**2 * (1 + t), t**3]
    terms = [b * gs.gather(control, cell + k, batch_dims=1) for k, b in enumerate(basis)]
    return gs.reduce_sum(sum(terms), axis=0) / 6


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    x = np.linspace(-1, 1, 256)[:, None]
    y = np.sin(9 * x) * np.exp(-2 * x * x)
    model = keras.Sequential([gs.layers.Kernel(spline, weights={"control": (1, 24, 1)})])
    model.compile(keras.optimizers.Adam(0.03), gs.losses.MeanSquaredError())
    loss = model.fit(x, y, epochs=40, verbose=0).history["loss"][-1]
    plt.plot(x[::4], y[::4], ".", x, model(x))
    plt.title(f"24 control points; the squared error is {loss:.1e}")
    plt.savefig("spline_layer.png", dpi=60)
