"""Ops that only move data. They call TensorFlow's kernels, and take tensors of any type."""

import math
from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from gradsmith._convert import TensorLike, same_type
from gradsmith._public import public, publish
from gradsmith.ops._dimensions import (
    count_of,
    dimension,
    dimensions,
    require,
    reshape_to,
    resolve_axis,
)


@public
def reshape(tensor: TensorLike, shape: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The same elements in another shape, in which one length may be -1."""
    return tf.reshape(tensor, shape, name=name)


@public
def transpose(
    a: TensorLike, perm: TensorLike = None, conjugate: bool = False, *, name: str | None = None
) -> tf.Tensor:
    """Orders the axes as `perm` says, or in reverse."""
    return tf.transpose(a, perm, conjugate, name=name or "transpose")


@public
def stop_gradient(input: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """`input`, which no gradient passes through."""
    return tf.stop_gradient(input, name)


def _parts(op: str, values: Sequence[TensorLike]) -> list[tf.Tensor]:
    parts = list(values) if isinstance(values, list | tuple) else [values]
    if not parts:
        raise ValueError(f"{op} needs at least one tensor")
    return same_type(op, parts)


@public
def concat(values: Sequence[TensorLike], axis: int, *, name: str | None = None) -> tf.Tensor:
    """Joins tensors along an existing axis."""
    return tf.concat(_parts("concat", values), axis, name=name or "concat")


@public
def stack(values: Sequence[TensorLike], axis: int = 0, *, name: str | None = None) -> tf.Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = _parts("stack", values if isinstance(values, list | tuple) else tf.unstack(values))
    return tf.stack(parts, axis, name=name or "stack")


class Cut(Protocol):
    def __call__(
        self, x: TensorLike, n: TensorLike, axis: int, *, name: str | None = None
    ) -> tf.Tensor: ...


def _cut(op: str, doc: str, *, count_from_end: bool, keep_end: bool) -> Cut:
    def function(x: TensorLike, n: TensorLike, axis: int, *, name: str | None = None) -> tf.Tensor:
        (x,) = same_type(op, [x])
        axis, n = resolve_axis(op, axis, x), count_of(op, "n", n)
        length = dimension(x, axis)
        message = op + ": n = {} does not fit axis {} of shape {}"
        with require([n >= 0, n <= length], message, n, axis, x):
            edge = length - n if count_from_end else n
            start, stop = (edge, length) if keep_end else (0, edge)
            # TensorFlow's slices stop at rank 8, so the axes on either side are merged.
            dims = dimensions(x)
            before, after = dims[:axis], dims[axis + 1 :]
            merged = reshape_to(x, [math.prod(before), length, math.prod(after)])
            begin, end = (tf.cast(bound, tf.int64) for bound in (start, stop))
            return reshape_to(merged[:, begin:end], [*before, stop - start, *after], name)

    return publish(function, op, doc)


slice_left = _cut(
    "slice_left", "Keeps the first `n` along `axis`.", count_from_end=False, keep_end=False
)
slice_right = _cut(
    "slice_right", "Keeps the last `n` along `axis`.", count_from_end=True, keep_end=True
)
ltrim = _cut("ltrim", "Drops the first `n` along `axis`.", count_from_end=False, keep_end=True)
rtrim = _cut("rtrim", "Drops the last `n` along `axis`.", count_from_end=True, keep_end=False)
