"""Reductions, searches and products."""

import functools
import itertools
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
)
from gradsmith._compiler.frontends.tracing.array_forms import along, compiled_in
from gradsmith._compiler.frontends.tracing.forms import full_like, position_of
from gradsmith._compiler.frontends.tracing.loop_forms import running
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.primitives.reductions import ReduceProd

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
    if x.dtype == tf.int64:
        raise Unsupported("of int64 could overflow, where TensorFlow wraps around")
    return wrapped(gs.reduce_sum(x, axes, True))


def _extremum(name: str, x: Traced, axes: list[int]) -> Traced:
    result = getattr(gs, name)(x, axes, True)
    # That of nothing is the end of the type's range.
    return gs.clip_by_value(result, x.dtype.min, x.dtype.max) if x.dtype == tf.int32 else result


def _any(x: Traced, axes: list[int]) -> Traced:
    return gs.reduce_max(gs.cast(x, "float32"), axes, True) > 0


_reduction("Max")(functools.partial(_extremum, "reduce_max"))
_reduction("Min")(functools.partial(_extremum, "reduce_min"))
_reduction("Mean")(lambda x, axes: gs.reduce_mean(x, axes, True))
_reduction("EuclideanNorm")(lambda x, axes: gs.sqrt(gs.reduce_sum(gs.square(x), axes, True)))
_reduction("Any")(_any)
_reduction("All")(lambda x, axes: ~_any(~x, axes))


def _unrolled(x: Traced, axis: int) -> list[Traced] | None:
    """Its slices of length 1, if the axis is short."""
    length = x.node.shape[axis].length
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
    """The zeros are set apart. Newton's identities give the product of up to three of them, so that
    as many orders of gradient are right."""
    if not x.dtype.is_floating:
        raise Unsupported(f"of integers needs an axis of at most {SHORT}")
    is_zero = x == 0
    zeros = gs.where(is_zero, x, 0)
    terms = gs.cast(is_zero, x.dtype), zeros, zeros**2, zeros**3
    count, p1, p2, p3 = (gs.reduce_sum(term, axis, True) for term in terms)
    product = full_like(p1, 0)
    for how_many, value in enumerate([1, p1, (p1**2 - p2) / 2, (p1**3 - 3 * p1 * p2 + 2 * p3) / 6]):
        product = gs.where(count == how_many, value, product)
    return product * x.tracer.add(ReduceProd((axis,)), gs.where(is_zero, 1, x))


def _running(combine: Callable[[Traced, Traced], Traced], identity: int) -> Callable[..., Traced]:
    def scan(x: Traced, axis: Ints, *, exclusive: bool, reverse: bool) -> Traced:
        axis = position_of(axis, x)
        if terms := _unrolled(x, axis):
            order = slice(None, None, -1 if reverse else 1)
            totals = list(itertools.accumulate(terms[order], combine))
            if exclusive:
                totals = [full_like(totals[0], identity), *totals[:-1]]
            return gs.concat(totals[order], axis)

        most, length = _MAX_IN_ORDER if x.dtype.is_floating else SHORT, x.node.shape[axis].length
        if not length or length > most:
            raise Unsupported(f"needs an axis whose length is known, and at most {most}")
        return running(combine, identity, x, axis, exclusive, reverse)

    return scan


decompose_all(Cumsum=_running(add, 0), Cumprod=_running(multiply, 1))


@decomposes("ArgMax")
def _argmax(x: Traced, axis: Ints, *, output_type: tf.DType) -> Traced:
    return gs.argmax(x, axis, output_type)


@decomposes("ArgMin")
def _argmin(x: Traced, axis: Ints, *, output_type: tf.DType) -> Traced:
    return gs.argmin(x, axis, output_type)


@decomposes("TopKV2")
def _top_k(x: Traced, k: Ints, *, sorted: bool, index_type: tf.DType) -> list[Traced]:
    if not sorted:
        raise Unsupported("has an order of its own unless it is sorted")
    return list(gs.top_k(x, k, True, index_type))


def _real(*operands: Traced) -> tuple[Traced, ...]:
    if not operands[0].dtype.is_floating:
        raise Unsupported("is compiled for real numbers only")
    return operands


def _batch_matmul(a: Traced, b: Traced, *, adj_x: bool, adj_y: bool) -> Traced:
    return gs.matmul(*_real(a, b), adj_x, adj_y)


decompose_all(
    LowerBound=lambda x, values, *, out_type: gs.searchsorted(x, values, "left", out_type),
    UpperBound=lambda x, values, *, out_type: gs.searchsorted(x, values, "right", out_type),
    MatMul=lambda a, b, *, transpose_a, transpose_b: gs.matmul(
        *_real(a, b), transpose_a, transpose_b
    ),
    BatchMatMul=_batch_matmul,
    BatchMatMulV2=_batch_matmul,
    BatchMatMulV3=_batch_matmul,
    Einsum=lambda operands, *, equation: gs.einsum(equation, *_real(*operands)),
)
