"""Runs a kernel's graph in stock ops, for `gradsmith.portable`. TensorFlow differentiates it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.common import stock_length
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterAdd
from gradsmith._tf.records import RECORDS


def replay(graph: Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    compute_type = graph.compute_type

    def held_as(node: Node) -> str:
        return compute_type if node.is_floating else node.dtype

    values = {node: tf.cast(x, held_as(node)) for node, x in zip(graph.inputs, inputs, strict=True)}
    for node in graph.needed(graph.outputs):
        if node not in values:
            primitive: Any = node.primitive
            if "dtype" in primitive.attributes:
                primitive = dataclasses.replace(primitive, dtype=held_as(node))
            value = _in_stock_ops(primitive, *(values[x] for x in node.operands))
            values[node] = tf.cast(value, held_as(node))
    return [tf.cast(values[node], node.dtype) for node in graph.outputs]


def _in_stock_ops(primitive: Any, *operands: tf.Tensor) -> tf.Tensor:
    """Two primitives are ops outside kernels too, and share their stock forms."""
    if isinstance(primitive, Gather):
        params, indices, *fill = operands
        options = {**primitive.attributes, "fill": bool(fill), "sparse_gradient": False}
        return RECORDS["Gather"].stock(params, indices, *fill or [None], **options)
    if isinstance(primitive, ScatterAdd):
        updates, indices, like = operands
        size = stock_length(tf, like, 0)
        return RECORDS["ScatterAdd"].stock(updates, indices, size, **primitive.attributes)
    return primitive.in_stock_ops(tf, *operands)
