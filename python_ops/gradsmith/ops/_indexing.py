"""Gather and scatter, and the ops that are built on them."""

import keras
import tensorflow as tf

from gradsmith._convert import TensorLike, as_indices, as_mask, floats, static_int
from gradsmith._integers import with_filler
from gradsmith._public import public
from gradsmith._tf.internals import has_tangent
from gradsmith._tf.records import Record
from gradsmith.ops._dimensions import (
    count_of,
    dimension,
    dimensions,
    require,
    reshape_to,
    resolve_axis,
)
from gradsmith.ops._reductions import reduce_sum


def _stock_gather(
    params: tf.Tensor,
    indices: tf.Tensor,
    fill_value: tf.Tensor,
    *,
    axis: int,
    batch_dims: int,
    fill: bool,
    sparse_gradient: bool,
) -> tf.Tensor:
    if fill:
        params, indices = with_filler(params, indices, fill_value, axis)
    return tf.gather(params, indices, axis=axis, batch_dims=batch_dims)


def _stock_scatter_add(
    updates: tf.Tensor,
    indices: tf.Tensor,
    size: tf.Tensor,
    *,
    axis: int,
    batch_dims: int,
    drop: bool,
) -> tf.Tensor:
    """The transpose of a gather from a table of the result's shape."""
    index_axes = indices.shape.rank - batch_dims
    axis %= updates.shape.rank - index_axes + 1
    shape = tf.shape(updates, tf.int64)
    table = tf.zeros(
        tf.concat([shape[:axis], [size], shape[axis + index_axes :]], 0), updates.dtype
    )
    with tf.GradientTape() as tape:
        tape.watch(table)
        picks = _stock_gather(
            table, indices, 0, axis=axis, batch_dims=batch_dims, fill=drop, sparse_gradient=False
        )
    return tf.convert_to_tensor(tape.gradient(picks, table, updates))


_GATHER = Record(
    "Gather", _stock_gather, attributes=["axis", "batch_dims", "fill", "sparse_gradient"]
)
_SCATTER_ADD = Record("ScatterAdd", _stock_scatter_add, attributes=["axis", "batch_dims", "drop"])


def _axes(op: str, axis: int | None, batch_dims: int, indices: tf.Tensor) -> dict[str, int]:
    batch_dims = static_int(op, "batch_dims", batch_dims)
    if indices.shape.rank is not None and -indices.shape.rank <= batch_dims < 0:
        batch_dims += indices.shape.rank
    axis = batch_dims if axis is None else static_int(op, "axis", axis)
    return {"axis": axis, "batch_dims": batch_dims}


@public
def gather(
    params: TensorLike,
    indices: TensorLike,
    *,
    axis: int | None = None,
    batch_dims: int = 0,
    fill_value: TensorLike = None,
    name: str | None = None,
) -> tf.Tensor:
    """The slices of `params` along `axis` at `indices`, as `tf.gather` arranges them.

    An index out of range, a negative one too, is an error unless `fill_value` is given. A plain
    gather along the first axis of a variable has a sparse gradient.
    """
    is_variable = isinstance(params, tf.Variable | keras.Variable)
    fill = fill_value is not None
    params, fill_value = floats("gather", params, fill_value if fill else 0)
    indices = as_indices("gather", "indices", indices)
    axes = _axes("gather", axis, batch_dims, indices)
    first_axis = axes["axis"] in (0, -(params.shape.rank or 0))
    sparse = is_variable and first_axis and not fill
    # TensorFlow gets forward mode by transposing the gradient, which it cannot do to a sparse one.
    sparse = sparse and not has_tangent(params)
    return _GATHER.kernel(
        params, indices, fill_value, **axes, fill=fill, sparse_gradient=sparse, name=name
    )


@public
def scatter_add(
    updates: TensorLike,
    indices: TensorLike,
    size: TensorLike,
    *,
    axis: int | None = None,
    batch_dims: int = 0,
    drop: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """The adjoint of `gather`: adds `updates` into zeros whose `axis` has the length `size`.

    An index out of range is an error, unless `drop` says to leave its update out.
    """
    op = "scatter_add"
    indices = as_indices(op, "indices", indices)
    size = tf.cast(as_indices(op, "size", size), tf.int64)
    axes = _axes(op, axis, batch_dims, indices)
    return _SCATTER_ADD.kernel(
        *floats(op, updates), indices, size, **axes, drop=bool(drop), name=name
    )


def _mask_rank(op: str, mask: tf.Tensor) -> int:
    if not mask.shape.rank:
        raise ValueError(f"{op}: the mask needs a known rank of 1 or more, not shape {mask.shape}")
    return mask.shape.rank


def _replace_axes(x: tf.Tensor, start: int, stop: int, dims: list[TensorLike]) -> tf.Tensor:
    whole = dimensions(x)
    return reshape_to(x, whole[:start] + dims + whole[stop:])


@public
def pack(x: TensorLike, mask: TensorLike, axis: int = 0, *, name: str | None = None) -> tf.Tensor:
    """Keeps the slices of `x` where `mask` holds. The mask covers the axes from `axis` on."""
    (x,), mask = floats("pack", x), as_mask("pack", "mask", mask)
    rank = _mask_rank("pack", mask)
    axis = resolve_axis("pack", axis, x)
    fits = [axis + rank <= x.shape.rank]
    if fits[0]:
        fits = [dimension(x, axis + i) == dimension(mask, i) for i in range(rank)]
    with require(fits, "pack: a mask of shape {} does not fit shape {} at axis {}", mask, x, axis):
        if rank > 1:
            x = _replace_axes(x, axis, axis + rank, [tf.size(mask, tf.int64)])
        return gather(x, tf.where(tf.reshape(mask, [-1]))[:, 0], axis=axis, name=name)


@public
def unpack(x: TensorLike, mask: TensorLike, axis: int = 0, *, name: str | None = None) -> tf.Tensor:
    """The adjoint of `pack`: puts the slices of `x` where `mask` holds, and zeros elsewhere."""
    (x,), mask = floats("unpack", x), as_mask("unpack", "mask", mask)
    dims = [dimension(mask, i) for i in range(_mask_rank("unpack", mask))]
    axis = resolve_axis("unpack", axis, x)
    chosen = tf.cast(tf.reshape(mask, [-1]), tf.int64)
    known, slices, size = tf.get_static_value(mask), dimension(x, axis), tf.size(mask, tf.int64)
    count = tf.reduce_sum(chosen) if known is None else int(known.sum())
    message = "unpack: the mask selects {} slices, which does not fit shape {} at axis {}"
    with require([count == slices], message, count, x, axis):
        # No shape here depends on the mask, so XLA takes it. That drops the check above, and
        # leaves the refusal to the scatter.
        ranks = tf.cumsum(chosen) * chosen - 1
        positions = tf.math.unsorted_segment_sum(tf.range(size), ranks, slices)
        positions = tf.where(count == slices, positions, -1)
        flat = scatter_add(x, positions, size, axis=axis, name=name)
    return _replace_axes(flat, axis, axis + 1, dims)


def _repeated(op: str, index: TensorLike, size: TensorLike, copies: TensorLike) -> tf.Tensor:
    """`copies` times the position of `index`, which counts from the end if it is negative."""
    index = tf.cast(as_indices(op, "index", index), tf.int64)
    position = tf.where((index < 0) & (index >= -size), index + size, index)
    return tf.fill([copies], position)


@public
def spread(
    x: TensorLike,
    axis: int,
    copies: TensorLike,
    index: TensorLike = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Copies `x` along a new axis or, with `index`, that one slice along an existing axis."""
    (x,) = floats("spread", x)
    axis = resolve_axis("spread", axis, x, new=index is None)
    if index is None:
        x, index = tf.expand_dims(x, axis), 0
    copies = count_of("spread", "copies", copies)
    with require([copies >= 0], "spread: copies must not be negative, but is {}", copies):
        return gather(
            x, _repeated("spread", index, dimension(x, axis), copies), axis=axis, name=name
        )


@public
def unspread(
    x: TensorLike,
    axis: int,
    index: TensorLike = None,
    size: TensorLike = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """The adjoint of `spread`: the sum along `axis`.

    With `index`, the sum is that slice of an axis of zeros whose length is `size`, which defaults
    to the length that the axis has in `x`.
    """
    (x,) = floats("unspread", x)
    axis = resolve_axis("unspread", axis, x)
    if index is None:
        if size is not None:
            raise ValueError("unspread: size has a meaning only with index")
        return reduce_sum(x, axis, name=name)
    size = dimension(x, axis) if size is None else count_of("unspread", "size", size)
    total = reduce_sum(x, axis, keepdims=True)
    return scatter_add(total, _repeated("unspread", index, size, 1), size, axis=axis, name=name)
