"""Has `tf.nn.convolution` dilate its filters in a kernel.

TensorFlow cuts the images into smaller ones, since its gradients cannot dilate on a CPU. Such a
batch has other rows than those of the layers around it, and could share no strips with them.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import gs
from gradsmith._compiler.graph.ir import FLOATS
from gradsmith._compiler.kernels import load
from gradsmith._tf import graphs
from gradsmith._tf.fallback import Net
from gradsmith._tf.inlining import is_inlining
from gradsmith._tf.internals import Convolution
from gradsmith._tf.patches import Patches, setting

_NET: contextvars.ContextVar[Net | None] = contextvars.ContextVar("net", default=None)


def _suits_a_kernel(convolution: Any, x: tf.Tensor, filters: tf.Tensor) -> bool:
    if tf.executing_eagerly() or tf.config.get_visible_devices("GPU"):
        return False
    return (
        is_inlining()
        and not graphs.is_under_xla(tf.compat.v1.get_default_graph())
        and convolution.num_batch_dims == 1
        and convolution.padding in ("SAME", "VALID")
        and x.dtype == filters.dtype
        and x.dtype.name in FLOATS
        and x.shape[1:].is_fully_defined()
        and filters.shape.is_fully_defined()
    )


def _in_a_kernel(call: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def convolved(self: Any, x: Any, filters: Any) -> tf.Tensor:
        if (net := _NET.get()) and _suits_a_kernel(self, x, filters):
            strides, rates = (list(map(int, y)) for y in (self.strides, self.dilation_rate))
            # Shapes that do not fit are for TensorFlow to report.
            with contextlib.suppress(ValueError):
                y = gs.conv(x, filters, strides, self.padding, self.data_format, rates)
                net.cover(load(y.op.get_attr("graph")))
                return y
        return call(self, x, filters)

    return convolved


_dilated = Patches((Convolution, "__call__", _in_a_kernel))


@contextlib.contextmanager
def in_kernels(net: Net) -> Iterator[None]:
    with setting(_NET, net), _dilated():
        yield
