"""Reductions, searches and products."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.arithmetic import (
    add,
    multiply,
    wrapped,
)
from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    Ints,
    Unsupported,
    decompose_all,
    decomposes,
    gs,
    same_batch,
    same_shape,
    with_gradient_of,
)
from gradsmith._compiler.frontends.tracing.array_forms import along, compiled_in
from gradsmith._compiler.frontends.tracing.forms import (
    full_like,
    is_searched_for_extrema,
    moved_last,
    position_of,
)
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.loop_forms import folded_before, running
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.primitives.pointwise import Cast, SparseWhere
from gradsmith._compiler.graph.primitives.reductions import Recurrence, ReduceProd

# One thread takes all the steps of a running total, where TensorFlow shares them out on a GPU.
_MAX_IN_ORDER = 1024


def _reduction(*op_types: str) -> Callable[[Any], Any]:
    """For a function of a tensor and its axes, which keeps those."""

    def enter(function: Callable[[Traced, list[int]], Traced]) -> Any:
        @decomposes(*op_types)
        def with_axes(x: Traced, axis: Ints, *, keep_dims: bool) -> Traced:
            axes = sorted({position_of(one, x) for one in tf.nest.flatten(axis)})
            result = function(x, axes)
            key = (0 if i in axes and not keep_dims else slice(None) for i in range(x.ndim))
            return result[tuple(key)]

        return function

    return enter


@_reduction("Sum")
def _sum(x: Traced, axes: list[int]) -> Traced:
    is_widened = isinstance(x.node.primitive, Cast) and x.node.operands[0].dtype in (
        "bool",
        "int32",
    )
    if x.dtype == tf.int64 and not is_widened:
        # Apart, the halves cannot overflow, and together they wrap around as TensorFlow's sum does.
        halves = gs.bitwise_and(x, 2**32 - 1), gs.right_shift(x, 32)
        low, high = (gs.reduce_sum(half, axes, True) for half in halves)
        return add(low, gs.left_shift(high, 32))
    return wrapped(gs.reduce_sum(x, axes, True))


def _extremum(name: str, x: Traced, axes: list[int]) -> Traced:
    result = getattr(gs, name)(x, axes, True)
    # The extremum of nothing is the end of the type's range.
    return gs.clip_by_value(result, x.dtype.min, x.dtype.max) if x.dtype == tf.int32 else result


def _any(x: Traced, axes: list[int]) -> Traced:
    return gs.reduce_max(gs.cast(x, "float32"), axes, True) > 0


_reduction("Max")(functools.partial(_extremum, "reduce_max"))
_reduction("Min")(functools.partial(_extremum, "reduce_min"))
_reduction("Mean")(lambda x, axes: gs.reduce_mean(x, axes, True))
_reduction("Any")(_any)
_reduction("All")(lambda x, axes: ~_any(~x, axes))


@_reduction("EuclideanNorm")
def _euclidean_norm(x: Traced, axes: list[int]) -> Traced:
    squares = gs.reduce_sum(gs.square(*_real(x)), axes, True)
    return gs.where(squares == 0, 0, gs.sqrt(squares))


def _unrolled(x: Traced, axis: int) -> list[Traced] | None:
    """Its slices of length 1, if the axis is short."""
    length = x.node.shape[axis].known
    if length is None or not 0 < length <= SHORT:
        return None
    x = compiled_in(x, axis)
    return [along(x, axis, (i, i + 1, None)) for i in range(length)]


@_reduction("Prod")
def _prod(x: Traced, axes: list[int]) -> Traced:
    for axis in axes:
        factors = _unrolled(x, axis)
        x = functools.reduce(multiply, factors) if factors else _long_product(x, axis)
    return x


def _long_product(x: Traced, axis: int) -> Traced:
    """Its gradient is that of a running product, which never divides."""
    if not x.dtype.is_floating:
        raise Unsupported(f"of integers needs an axis of at most {SHORT}")
    value = x.tracer.add(ReduceProd((axis,)), x)
    ended = gs.concat([x, full_like(value, 1)], axis)
    totals = running(multiply, 1, ended, axis, exclusive=True, reverse=False)
    return with_gradient_of(along(totals, axis, -1)[(*[slice(None)] * axis, None)], value)


def _running(combine: Callable[[Traced, Traced], Traced], identity: int) -> Callable[..., Traced]:
    def scan(x: Traced, axis: Ints, *, exclusive: bool, reverse: bool) -> Traced:
        axis = position_of(axis, x)
        if terms := _unrolled(x, axis):
            order = slice(None, None, -1 if reverse else 1)
            totals = list(itertools.accumulate(terms[order], combine))
            if exclusive:
                totals = [full_like(totals[0], identity), *totals[:-1]]
            return gs.concat(totals[order], axis)

        most, length = _MAX_IN_ORDER if x.dtype.is_floating else SHORT, x.node.shape[axis].known
        is_any = not tf.config.get_visible_devices("GPU")
        if length == 0 or not (is_any or (length and length <= most)):
            raise Unsupported(f"needs an axis whose length is known, and at most {most}")
        return running(combine, identity, x, axis, exclusive, reverse)

    return scan


decompose_all(Cumsum=_running(add, 0), Cumprod=_running(multiply, 1))


@decomposes("CumulativeLogsumexp")
def _running_logsumexp(x: Traced, axis: Ints, *, exclusive: bool, reverse: bool) -> Traced:
    """A running sum of exponentials, in units of the largest so far."""
    axis = position_of(axis, x)
    if x.node.shape[axis].known == 0 or tf.config.get_visible_devices("GPU"):
        raise Unsupported("is compiled for a CPU only, and an axis that is not empty")
    least = float(x.dtype.min)
    sizes = gs.stop_gradient(gs.where(x > least, x, least))
    earlier_peak = folded_before(gs.maximum, least, sizes, axis, reverse)
    peak = gs.maximum(earlier_peak, sizes)
    factor = gs.exp(gs.where(peak < math.inf, earlier_peak - peak, -math.inf))
    term = gs.exp(gs.where(peak < math.inf, gs.where(x == x, x - peak, -math.inf), 0))

    def sums(factor: Traced) -> Traced:
        earlier = x.tracer.add(Recurrence(axis, reverse, 0), factor, term)
        return earlier if exclusive else factor * earlier + term

    # In the place of a NaN, TensorFlow adds the sum to itself, which its gradient knows nothing of.
    total, plain = sums(gs.where(x == x, factor, 2)), sums(factor)
    model = gs.log(plain) * gs.stop_gradient(plain / total)
    return with_gradient_of(model, gs.log(total) + (earlier_peak if exclusive else peak))


def _with_nan_as(x: Traced, worst: float) -> Traced:
    """TensorFlow's searches pass over a NaN."""
    return gs.where(x == x, x, worst) if x.dtype.is_floating else x


def _search(name: str, worst: float) -> Callable[..., Traced]:
    def search(x: Traced, axis: Ints, *, output_type: tf.DType) -> Traced:
        t, find = x.tracer, functools.partial(getattr(gs, name), axis=-1, output_type=output_type)
        rows = moved_last(t, x, position_of(axis, x))
        if not is_searched_for_extrema(rows, -1):
            return find(_with_nan_as(rows, worst))
        # This search is the one that a minimum or maximum makes too. It stops at a NaN, and only
        # such a row is searched again.
        best, last = find(rows), x.ndim - 1
        value = gs.gather(rows, best[..., None], axis=last, batch_dims=last, fill_value=0)
        again = find(t.add(SparseWhere(), value != value, _with_nan_as(rows, worst)))
        return gs.where((value == value)[..., 0], best, again)

    return search


decompose_all(ArgMax=_search("argmax", -math.inf), ArgMin=_search("argmin", math.inf))


@decomposes("TopKV2")
def _top_k(x: Traced, k: Ints, *, sorted: bool, index_type: tf.DType) -> list[Traced]:
    if not sorted:
        raise Unsupported("has an order of its own unless it is sorted")
    indices = gs.top_k(_with_nan_as(x, -math.inf), k, True, index_type).indices
    return [gs.gather(x, indices, axis=x.ndim - 1, batch_dims=x.ndim - 1, fill_value=0), indices]


@decomposes("InTopKV2")
def _in_top_k(predictions: Traced, targets: Traced, k: Traced) -> Traced:
    """False for a target out of range, and in a row with a number that is not finite."""
    targets = same_shape(targets, frame(targets.tracer, predictions.shape[:1]))
    own = gs.gather(predictions, targets[:, None], axis=1, batch_dims=1, fill_value=math.nan)
    ahead = gs.reduce_sum(gs.cast(predictions > own, k.dtype), 1)
    is_unclear = (own != own) | _any(~(abs(predictions) < math.inf), [1])
    return (ahead < k) & ~is_unclear[:, 0]


def _real(*operands: Traced) -> tuple[Traced, ...]:
    if not operands[0].dtype.is_floating:
        raise Unsupported("is compiled for real numbers only")
    return operands


# `grad_a` and its like only tell XLA that a product is part of a gradient.
@decomposes("MatMul")
def _matmul(
    a: Traced, b: Traced, *, transpose_a: bool, transpose_b: bool, grad_a: bool, grad_b: bool
) -> Traced:
    return gs.matmul(*_real(a, b), transpose_a, transpose_b)


@decomposes("BatchMatMulV2", "BatchMatMulV3")
def _batch_matmul(
    a: Traced, b: Traced, *, adj_x: bool, adj_y: bool, grad_x: bool, grad_y: bool
) -> Traced:
    return gs.matmul(*_real(a, b), adj_x, adj_y)


@decomposes("BatchMatMul")
@functools.wraps(_batch_matmul)
def _batch_matmul_of_equal_batches(a: Traced, b: Traced, **attributes: bool) -> Traced:
    return _batch_matmul(same_batch(a, b), b, **attributes)


decompose_all(
    LowerBound=lambda x, values, *, out_type: gs.searchsorted(x, values, "left", out_type),
    UpperBound=lambda x, values, *, out_type: gs.searchsorted(x, values, "right", out_type),
    Einsum=lambda operands, *, equation: gs.einsum(equation, *_real(*operands)),
)
