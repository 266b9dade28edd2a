"""Gradients of the linear ops that come in pairs, where each is the other's gradient kernel."""

import tensorflow as tf

from gradsmith._compiler.elementwise import up
from gradsmith._tf.library import PREFIX
from gradsmith._tf.operations import attributes_of, is_wanted
from gradsmith._tf.records import RECORDS, broadcast_like, sum_like
from gradsmith.ops._indexing import gather, scatter_add
from gradsmith.ops._reductions import reduce_sum

tf.RegisterGradient(PREFIX + "BroadcastLike")(lambda op, d: (sum_like(d, op.inputs[0]), None))
tf.RegisterGradient(PREFIX + "SumLike")(lambda op, d: (broadcast_like(d, op.inputs[0]), None))


@tf.RegisterGradient(PREFIX + "Gather")
def _gather_gradient(op: tf.Operation, d: tf.Tensor) -> tuple[tf.Tensor, None, tf.Tensor]:
    params, indices, _ = op.inputs
    axes = attributes_of(op, RECORDS["Gather"])
    fill, sparse = axes.pop("fill"), axes.pop("sparse_gradient")
    d_params = d_fill = None
    if is_wanted(op, 0):
        shape = tf.shape(params, tf.int64)
        if sparse:
            rows = tf.reshape(d, tf.concat([[tf.size(indices, tf.int64)], shape[1:]], 0))
            d_params = tf.IndexedSlices(
                rows, tf.reshape(indices, [-1]), tf.cast(shape, indices.dtype)
            )
        else:
            known = None if params.shape.rank is None else params.shape[axes["axis"]]
            size = shape[axes["axis"]] if known is None else known
            d_params = scatter_add(d, indices, size, **axes, drop=fill)
    if fill and is_wanted(op, 2):
        filled = gather(tf.zeros_like(params), indices, **axes, fill_value=1)
        d_fill = reduce_sum(up(filled, d))
    return d_params, None, d_fill


@tf.RegisterGradient(PREFIX + "ScatterAdd")
def _scatter_add_gradient(op: tf.Operation, d: tf.Tensor) -> tuple[tf.Tensor, None, None]:
    axes = attributes_of(op, RECORDS["ScatterAdd"])
    fill_value = 0 if axes.pop("drop") else None
    return gather(d, op.inputs[1], **axes, fill_value=fill_value), None, None
