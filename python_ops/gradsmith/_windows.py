"""Convolutions and poolings. Outside a kernel, each is a kernel of its own."""

from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.formula.formula_kernel import form_as_kernel
from gradsmith._convert import TensorLike
from gradsmith._public import public


def _settings(*values: Any) -> list[Any]:
    """A kernel would take a list of numbers for a tensor."""
    return [tuple(_settings(*x)) if isinstance(x, list | tuple) else x for x in values]


@public
def conv(
    input: TensorLike,
    filters: TensorLike,
    strides: Any = None,
    padding: Any = "VALID",
    data_format: str | None = None,
    dilations: Any = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """`tf.nn.convolution` along 1, 2 or 3 axes, with filters of shape `[*sizes, inputs, outputs]`.

    With fewer `inputs` than channels it is grouped, and with one it is depthwise. `padding` may
    also be "CAUSAL", or a pair for each axis. It is compiled for each size of image.
    """
    settings = _settings(strides, padding, data_format, dilations)
    return form_as_kernel("conv")(input, filters, *settings, name=name)


@public
def max_pool(
    input: TensorLike,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """The largest value of each window. Of equal ones, the first gets the gradient."""
    settings = _settings(ksize, strides, padding, data_format)
    return form_as_kernel("max_pool")(input, *settings, name=name)


@public
def avg_pool(
    input: TensorLike,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """The mean of each window, in which the padding does not count."""
    settings = _settings(ksize, strides, padding, data_format)
    return form_as_kernel("avg_pool")(input, *settings, name=name)
