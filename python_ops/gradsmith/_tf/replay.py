"""Runs a kernel's graph in stock ops, for `gradsmith.portable`. TensorFlow differentiates it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.elementwise import FORMULAS
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.common import stock_length
from gradsmith._compiler.graph.primitives.custom import CustomGradient, steps_after
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterAdd
from gradsmith._compiler.graph.primitives.pointwise import ElementwiseGradient
from gradsmith._tf.records import RECORDS


def replay(graph: Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    compute_type = graph.compute_type

    def held_as(node: Node) -> str:
        return compute_type if node.is_floating else node.dtype

    def run(nodes: Sequence[Node], values: dict[Node, tf.Tensor]) -> None:
        for node in (node for node in nodes if node not in values):
            primitive: Any = node.primitive
            if "dtype" in primitive.attributes:
                primitive = dataclasses.replace(primitive, dtype=held_as(node))
            if isinstance(primitive, CustomGradient):
                values[node] = with_own_gradient(node, values)
            else:
                value = _in_stock_ops(primitive, *(values[x] for x in node.operands))
                values[node] = tf.cast(value, held_as(node))

    def with_own_gradient(node: Node, values: dict[Node, tf.Tensor]) -> tf.Tensor:
        value, placeholder, *pairs = node.operands

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            steps = steps_after(placeholder, pairs[1::2])
            again = {x: values[x] for x in values.keys() - set(steps)} | {placeholder: upstream}
            run(steps, again)
            return [again[x] for x in pairs[1::2]]

        attach = tf.custom_gradient(lambda *_: (tf.identity(values[value]), backward))
        return attach(*(values[x] for x in pairs[::2]))

    values = {node: tf.cast(x, held_as(node)) for node, x in zip(graph.inputs, inputs, strict=True)}
    run(graph.needed(graph.outputs), values)
    return [tf.cast(values[node], node.dtype) for node in graph.outputs]


def _in_stock_ops(primitive: Any, *operands: tf.Tensor) -> tf.Tensor:
    """Some primitives are ops outside kernels too, and share their stock forms."""
    if isinstance(primitive, ElementwiseGradient):
        derivative = FORMULAS[primitive.op_type].derivatives[primitive.operand]
        zeros = sum(map(tf.zeros_like, operands))
        return zeros + derivative(*operands) if derivative else zeros
    if isinstance(primitive, Gather):
        params, indices, *fill = operands
        options = {**primitive.attributes, "fill": bool(fill), "sparse_gradient": False}
        return RECORDS["Gather"].stock(params, indices, *fill or [None], **options)
    if isinstance(primitive, ScatterAdd):
        updates, indices, like = operands
        size = stock_length(tf, like, 0)
        return RECORDS["ScatterAdd"].stock(updates, indices, size, **primitive.attributes)
    return primitive.in_stock_ops(tf, *operands)
