"""Bias, activation, gain and clamp in one pass, in place of StyleGAN2's `fused_bias_act`."""

import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt


@gs.kernel
def bias_act(
    x: tf.Tensor,
    bias: tf.Tensor,
    act: str = "leaky_relu",
    gain: float = 2**0.5,
    clamp: float | None = None,
) -> tf.Tensor:
    """(..., C), (C,) -> (..., C). Each name is compiled once; the numbers are free to change."""
    y = x + bias
    y = gain * (y if act == "linear" else getattr(gs, act)(y))
    return y if clamp is None else gs.clip_by_value(y, -clamp, clamp)


if __name__ == "__main__":
    x = np.linspace(-4, 3, 200)
    for name in ["leaky_relu", "silu", "tanh"]:
        plt.plot(x, bias_act(x[:, None], [0.5], name, clamp=2.5), label=name)
    plt.legend(title="bias 0.5, gain √2, clamp 2.5")
    plt.savefig("bias_act.png", dpi=60)
