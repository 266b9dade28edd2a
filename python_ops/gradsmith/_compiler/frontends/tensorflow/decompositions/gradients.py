"""The ops that a `GradientTape` emits. Most take the forward op's result, `y`."""

import functools
from collections.abc import Callable

from gradsmith._compiler.frontends.tensorflow.decompositions.arrays import strided_key
from gradsmith._compiler.frontends.tensorflow.decompositions.networks import (
    SELU_ALPHA,
    SELU_SCALE,
    channel_axis,
)
from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    TABLE,
    Ints,
    Lengths,
    decompose_all,
    decomposes,
    gs,
    same_shape,
)
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.movement import Index, IndexAdjoint


def _unbroadcast(function: Callable[..., Traced]) -> Callable[..., Traced]:
    return functools.wraps(function)(lambda a, b, **named: function(same_shape(a, b), b, **named))


_OF_EQUAL_SHAPES: dict[str, Callable[..., Traced]] = {
    "TanhGrad": lambda y, d: gs.up(d, 1 - y * y),
    "SigmoidGrad": lambda y, d: gs.up(d, y * (1 - y)),
    "SqrtGrad": lambda y, d: gs.up(d, 0.5 / y),
    "RsqrtGrad": lambda y, d: gs.up(d, -0.5 * y * y * y),
    "ReciprocalGrad": lambda y, d: gs.up(d, -y * y),
    "InvGrad": lambda y, d: gs.up(d, -y * y),
    "ReluGrad": lambda d, x: gs.where(x > 0, d, 0),
    "Relu6Grad": lambda d, x: gs.where((x > 0) & (x < 6), d, 0),
    "LeakyReluGrad": lambda d, x, *, alpha: gs.where(x > 0, d, alpha * d),
    "EluGrad": lambda d, y: gs.where(y < 0, d * (y + 1), d),
    "SeluGrad": lambda d, y: d * gs.where(y < 0, y + SELU_SCALE * SELU_ALPHA, SELU_SCALE),
    "SoftplusGrad": lambda d, x: gs.up(d, gs.sigmoid(x)),
    "SoftsignGrad": lambda d, x: d / gs.square(1 + abs(x)),
}
decompose_all(**{name: _unbroadcast(function) for name, function in _OF_EQUAL_SHAPES.items()})


@decomposes("BiasAddGrad")
def _bias_add_grad(d: Traced, *, data_format: str) -> Traced:
    axes = [i for i in range(d.ndim) if i != channel_axis(d, data_format)]
    return TABLE["Sum"].function(d, axes, keep_dims=False)


@decomposes("StridedSliceGrad")
def _strided_slice_grad(
    shape: Lengths,
    begin: Ints,
    end: Ints,
    strides: Ints,
    d: Traced,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Traced:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    like = frame(d.tracer, shape)
    picked = like[strided_key(begin, end, strides, *masks)]
    if picked is like:
        return same_shape(d, like)
    assert isinstance(picked.node.primitive, Index)
    return d.tracer.add(IndexAdjoint(picked.node.primitive.key), d, like)
