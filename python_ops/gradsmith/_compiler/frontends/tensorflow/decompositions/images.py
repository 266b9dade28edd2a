"""Convolutions, poolings and resizing, and the ops that TensorFlow has for their gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    Ints,
    Lengths,
    Unsupported,
    decomposes,
    gs,
)
from gradsmith._compiler.frontends.tracing.array_forms import compiled_in
from gradsmith._compiler.frontends.tracing.index_forms import frame, iota
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.autodiff import partial_gradient
from gradsmith._compiler.graph.primitives.movement import Reshape, Transpose
from gradsmith._compiler.graph.primitives.windows import Windows, WindowsAdjoint


def _images(x: Traced) -> Traced:
    if any(not axis.known for axis in x.node.shape[1:]) or not x.dtype.is_floating:
        raise Unsupported("is compiled for real images of a size that is known")
    return x


def _adjoint(function: Callable[[Traced], Traced], x: Traced, upstream: Traced) -> Traced:
    """The gradient of a function at `x`."""
    t = x.tracer
    found = partial_gradient(lambda y: [function(Traced(t, y)).node], x.node, {0: upstream.node})
    return Traced(t, found)


def _zeros(shape: Sequence[Any], like: Traced) -> Traced:
    return gs.cast(frame(like.tracer, shape), like.dtype)


def _zeros_beside(shape: Sequence[Any], upstream: Traced) -> Traced:
    """With the batch of the upstream gradient, which is then not compiled in."""
    is_known = isinstance(shape[0], int) and shape[0] == upstream.node.shape[0].known
    return _zeros([upstream.shape[0] if is_known else shape[0], *shape[1:]], upstream)


def _padding(padding: str, explicit: Sequence[int]) -> Any:
    return (
        list(zip(explicit[::2], explicit[1::2], strict=True)) if padding == "EXPLICIT" else padding
    )


def _conv2d(
    x: Traced,
    filters: Traced,
    *,
    strides: list[int],
    use_cudnn_on_gpu: bool,
    padding: str,
    explicit_paddings: list[int],
    data_format: str,
    dilations: list[int],
) -> Traced:
    pairs = _padding(padding, explicit_paddings)
    return gs.conv(_images(x), filters, strides, pairs, data_format, dilations)


def _conv3d(
    x: Traced,
    filters: Traced,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
) -> Traced:
    return gs.conv(_images(x), filters, strides, padding, data_format, dilations)


def _depthwise(
    x: Traced,
    filters: Traced,
    *,
    strides: list[int],
    padding: str,
    explicit_paddings: list[int],
    data_format: str,
) -> Traced:
    """`tf.nn` never dilates this op, and on a CPU its gradients would pay no heed to that."""
    *_, channels, multiplier = map(int, filters.shape)
    if channels != _images(x).shape[1 if data_format == "NCHW" else -1]:
        raise Unsupported("has filters for another number of channels")
    filters = x.tracer.add(Reshape(2, 2, (1, channels * multiplier)), filters)
    return gs.conv(x, filters, strides, _padding(padding, explicit_paddings), data_format)


def _enter_convolution(
    forward: Callable[..., Traced], op: str, of_input: str, of_filter: str
) -> None:
    def by_input(shape: Lengths, filters: Traced, d: Traced, **attributes: Any) -> Traced:
        if len(shape) != d.ndim:
            raise Unsupported("needs the whole shape of its result")
        return _adjoint(lambda x: forward(x, filters, **attributes), _zeros_beside(shape, d), d)

    def by_filter(x: Traced, shape: Lengths, d: Traced, **attributes: Any) -> Traced:
        return _adjoint(lambda filters: forward(x, filters, **attributes), _zeros(shape, d), d)

    decomposes(op)(forward)
    decomposes(of_input, attributes_of=op)(by_input)
    decomposes(of_filter, attributes_of=op)(by_filter)


_enter_convolution(_conv2d, "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
_enter_convolution(_conv3d, "Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2")
_enter_convolution(
    _depthwise, *(f"DepthwiseConv2dNative{x}" for x in ("", "BackpropInput", "BackpropFilter"))
)


@decomposes("MaxPool")
def _max_pool(
    x: Traced,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    explicit_paddings: list[int],
    data_format: str,
) -> Traced:
    pairs = _padding(padding, explicit_paddings)
    return gs.max_pool(_images(x), ksize, strides, pairs, data_format)


@decomposes("MaxPoolGrad", attributes_of="MaxPool")
def _max_pool_gradient(x: Traced, y: Traced, d: Traced, **attributes: Any) -> Traced:
    return _adjoint(functools.partial(_max_pool, **attributes), x, d)


@decomposes("AvgPool", "AvgPool3D")
def _avg_pool(
    x: Traced, *, ksize: list[int], strides: list[int], padding: str, data_format: str
) -> Traced:
    return gs.avg_pool(_images(x), ksize, strides, padding, data_format)


@decomposes("AvgPoolGrad", "AvgPool3DGrad", attributes_of="AvgPool")
def _avg_pool_gradient(shape: Lengths, d: Traced, **attributes: Any) -> Traced:
    return _adjoint(functools.partial(_avg_pool, **attributes), _zeros_beside(shape, d), d)


def _source_places(x: Traced, axis: int, size: int, corners: bool, centers: bool) -> Traced:
    """Where the centre of each new pixel lies, with TensorFlow's rounding. It has no shift back."""
    ends = corners and size > 1
    scale = np.float32(int(x.shape[axis]) - ends) / np.float32(size - ends)
    steps = gs.cast(iota(x.tracer, size), "float32")
    return (steps + 0.5 if centers else steps) * float(scale)


def _pixels(x: Traced, axis: int, places: Traced) -> Traced:
    indices = gs.cast(gs.clip_by_value(places, 0, int(x.shape[axis]) - 1), "int64")
    return gs.gather(compiled_in(x, axis), indices, axis=axis, fill_value=0)


@decomposes("ResizeNearestNeighbor")
def _nearest(x: Traced, size: Ints, *, align_corners: bool, half_pixel_centers: bool) -> Traced:
    for axis in (2, 1):
        places = _source_places(_images(x), axis, size[axis - 1], align_corners, half_pixel_centers)
        x = _pixels(x, axis, gs.floor(places + 0.5 if align_corners else places))
    return x


@decomposes("ResizeNearestNeighborGrad", attributes_of="ResizeNearestNeighbor")
def _nearest_gradient(d: Traced, size: Ints, **attributes: bool) -> Traced:
    resize = functools.partial(_nearest, size=list(map(int, d.shape[1:3])), **attributes)
    return _adjoint(resize, _zeros([d.shape[0], *size, d.shape[3]], d), d)


@decomposes("ResizeBilinear")
def _bilinear(x: Traced, size: Ints, *, align_corners: bool, half_pixel_centers: bool) -> Traced:
    x = gs.cast(_images(x), "float32")
    for axis in (2, 1):
        places = _source_places(x, axis, size[axis - 1], align_corners, half_pixel_centers)
        places = places - 0.5 if half_pixel_centers else places
        low, high = (_pixels(x, axis, rounded(places)) for rounded in (gs.floor, gs.ceil))
        share = (places - gs.floor(places))[(..., *[None] * (3 - axis))]
        x = low + (high - low) * share
    return x


@decomposes("ResizeBilinearGrad", attributes_of="ResizeBilinear")
def _bilinear_gradient(d: Traced, x: Traced, **attributes: bool) -> Traced:
    resize = functools.partial(_bilinear, size=list(map(int, d.shape[1:3])), **attributes)
    # The images tell only their size and type.
    return _adjoint(resize, _zeros([d.shape[0], *x.shape[1:3], d.shape[3]], x), d)


# `tf.nn.convolution` dilates by these two. Each place in a block becomes an image of its own.


@decomposes("SpaceToBatchND")
def _space_to_batch(x: Traced, blocks: Ints, paddings: Ints) -> Traced:
    t, rank = _images(x).tracer, len(blocks)
    for i, (block, (before, after)) in enumerate(zip(blocks, paddings, strict=True)):
        count, rest = divmod(int(x.shape[1 + 2 * i]) + before + after, block)
        if rest or min(before, after) < 0:
            raise Unsupported("has blocks that do not fit")
        x = t.add(Windows(1 + 2 * i, block, block, 1, before), x, iota(t, count))
    places, others = range(2, 2 * rank + 1, 2), range(2 * rank + 1, x.ndim)
    x = t.add(Transpose((*places, 0, *(i - 1 for i in places), *others)), x)
    return t.add(Reshape(0, rank + 1, (-1,)), x)


@decomposes("BatchToSpaceND")
def _batch_to_space(x: Traced, blocks: Ints, crops: Ints) -> Traced:
    t, rank = _images(x).tracer, len(blocks)
    x = t.add(Reshape(0, 1, (*blocks, -1)), x)
    pairs = (axis for i in range(rank) for axis in (rank + 1 + i, i))
    x = t.add(Transpose((rank, *pairs, *range(2 * rank + 1, x.ndim))), x)
    for axis, (block, (before, after)) in enumerate(zip(blocks, crops, strict=True), 1):
        length = int(x.shape[axis]) * block - before - after
        if min(before, after, length) < 0:
            raise Unsupported("has crops that do not fit")
        x = t.add(WindowsAdjoint(axis, block, block, 1, before), x, iota(t, length))
    return x
