"""The ops that a `GradientTape` emits. Most take the forward op's result, `y`."""

from gradsmith._compiler.frontends.tensorflow.decompositions.arrays import strided_key
from gradsmith._compiler.frontends.tensorflow.decompositions.networks import (
    SELU_ALPHA,
    SELU_SCALE,
    channel_axis,
)
from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    Ints,
    Lengths,
    decompose_all,
    decomposes,
    gs,
)
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.movement import Index, IndexAdjoint

decompose_all(
    TanhGrad=lambda y, d: gs.up(d, 1 - y * y),
    SigmoidGrad=lambda y, d: gs.up(d, y * (1 - y)),
    SqrtGrad=lambda y, d: gs.up(d, 0.5 / y),
    RsqrtGrad=lambda y, d: gs.up(d, -0.5 * y * y * y),
    ReciprocalGrad=lambda y, d: gs.up(d, -y * y),
    InvGrad=lambda y, d: gs.up(d, -y * y),
    ReluGrad=lambda d, x: gs.where(x > 0, d, 0),
    Relu6Grad=lambda d, x: gs.where((x > 0) & (x < 6), d, 0),
    LeakyReluGrad=lambda d, x, *, alpha: gs.where(x > 0, d, alpha * d),
    EluGrad=lambda d, y: gs.where(y < 0, d * (y + 1), d),
    SeluGrad=lambda d, y: d * gs.where(y < 0, y + SELU_SCALE * SELU_ALPHA, SELU_SCALE),
    SoftplusGrad=lambda d, x: gs.up(d, gs.sigmoid(x)),
    SoftsignGrad=lambda d, x: d / gs.square(1 + abs(x)),
    BiasAddGrad=lambda d, *, data_format: gs.reduce_sum(
        d, [axis for axis in range(d.ndim) if axis != channel_axis(d, data_format)]
    ),
)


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
        return d
    assert isinstance(picked.node.primitive, Index)
    return d.tracer.add(IndexAdjoint(picked.node.primitive.key), d, like)
