"""Guesses at the work of each part of a plan, in elements, so that a report can rank them."""

import math
from collections.abc import Iterable

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import costs
from gradsmith._compiler.frontends.tensorflow.decompositions.matrices import FACTORING
from gradsmith._compiler.frontends.tensorflow.rewriting import Region
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.contraction import Contraction
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.schedule.costs import LANES

# For a length, or a number of steps, that is not known.
GUESSED_LENGTH = 100


def _elements(lengths: Iterable[float | None]) -> float:
    return math.prod(GUESSED_LENGTH if n is None or n == math.inf else n for n in lengths)


def _work_of_node(node: Node) -> float:
    steps = _elements(x.operands[0].shape[0].length if x.operands else None for x in node.steps)
    if not isinstance(node.primitive, MatrixProduct | Contraction):
        return steps * _elements(axis.length for axis in node.shape)
    axes = {axis.root for x in (node, *node.operands) for axis in x.shape}
    return steps * _elements(axis.length for axis in axes) / LANES


def work_of_region(region: Region) -> float:
    results = (region.importer.value(y).node for y in region.outputs.values())
    return sum(map(_work_of_node, region.importer.tracer.graph.needed(results)))


def work_of_op(op: tf.Operation) -> float:
    sizes = [_elements(x.shape if x.shape.rank else ()) for x in (*op.inputs, *op.outputs)]
    if product := costs.product_sizes(op):
        return sum(sizes) + sizes[-1] * _elements(product[1:2]) / LANES
    if op.type in FACTORING and op.inputs[0].shape.rank:
        return sizes[0] * _elements(op.inputs[0].shape[-1:])
    if op.type == "TopKV2" and op.outputs[0].shape.rank:  # It sorts, one element at a time.
        return sizes[0] * LANES * math.log2(2 + _elements(op.outputs[0].shape[-1:]))
    if "Conv" in op.type and len(op.inputs) > 1 and op.inputs[1].shape.rank:
        return sum(sizes) + sizes[-1] * _elements(op.inputs[1].shape[:-1]) / LANES
    return sum(sizes)
