"""Runs a kernel's graph step by step, for `gradsmith.portable`. TensorFlow differentiates it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith.compiler._graph import Graph, Node
from gradsmith.compiler._primitives import COMPARISONS, FORMULAS, Key
from gradsmith.ops._dimensions import dimension, dimensions, reshape_to
from gradsmith.ops._record import RECORDS
from gradsmith.ops._searching import searchsorted


def replay(graph: Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    compute_type = graph.compute_type

    def held_as(node: Node) -> str:
        return compute_type if node.is_floating else node.dtype

    values = {node: tf.cast(x, held_as(node)) for node, x in zip(graph.inputs, inputs, strict=True)}
    for node in graph.needed(graph.outputs):
        if node not in values:
            attributes = {**node.attributes}
            if "dtype" in attributes:
                attributes["dtype"] = held_as(node)
            value = _form_of(node.op)(*(values[x] for x in node.operands), **attributes)
            values[node] = tf.cast(value, held_as(node))
    return [tf.cast(values[node], node.dtype) for node in graph.outputs]


def _form_of(op: str) -> Callable[..., Any]:
    if op in _FORMS:
        return _FORMS[op]
    if op in (*FORMULAS, *COMPARISONS, "Where"):
        return RECORDS[op].stock
    raise ValueError(f"portable: {op} belongs to a gradient's graph, and has no stock form")


def _index(x: tf.Tensor, key: Key) -> tf.Tensor:
    return x[tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in key)]


def _reshape(x: tf.Tensor, start: int, count: int, lengths: tuple[int, ...]) -> tf.Tensor:
    whole = dimensions(x)
    return reshape_to(x, [*whole[:start], *lengths, *whole[start + count :]])


def _best(x: tf.Tensor, k: int, largest: bool, needs: int) -> tf.Tensor:
    """The places after the first `needs` serve only the native gradient."""
    reverse = tf.negative if x.dtype.is_floating else tf.bitwise.invert
    best = tf.math.top_k(x if largest else reverse(x), needs).indices
    return tf.pad(best, [(0, 0)] * (x.shape.rank - 1) + [(0, k - needs)])


def _gather(params: tf.Tensor, indices: tf.Tensor, *fill: tf.Tensor, **axes: int) -> tf.Tensor:
    flags = {"fill": bool(fill), "sparse_gradient": False}
    return RECORDS["Gather"].stock(params, indices, *fill or [None], **axes, **flags)


def _scatter_add(
    updates: tf.Tensor, indices: tf.Tensor, ruler: tf.Tensor, **kept: Any
) -> tf.Tensor:
    return RECORDS["ScatterAdd"].stock(updates, indices, dimension(ruler, 0), **kept)


def _floor_divide(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own takes the floor of a rounded quotient, so that 1.0 // 0.1 is 10."""
    if not x.dtype.is_floating:
        return x // y
    quotient = tf.where(tf.abs(y) < math.inf, (x - x % y) / y, -tf.cast(x * y < 0, x.dtype))
    return tf.stop_gradient(tf.where(y == 0, x / y, tf.round(quotient)))


def _finite_or(x: tf.Tensor, other: float) -> tf.Tensor:
    return tf.where(tf.abs(x) < math.inf, x, tf.cast(other, x.dtype))


def _fold(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda x, axes: function(x, axes, keepdims=True)


_FORMS: dict[str, Callable[..., Any]] = {
    "Constant": lambda dtype, value: tf.constant(
        float.fromhex(value) if isinstance(value, str) else value, dtype
    ),
    "Length": lambda x, axis: tf.convert_to_tensor(dimension(x, axis), tf.int64),
    "Range": lambda length: tf.range(length),
    "Positions": lambda x, axis: tf.range(dimension(x, axis)),
    "FloorDivide": _floor_divide,
    "FloorModulo": tf.math.floormod,
    "FiniteOrZero": lambda peak: _finite_or(peak, 0),
    "NormScale": lambda peak: 1 / tf.where(peak > 0, _finite_or(peak, 1), tf.ones_like(peak)),
    "And": tf.logical_and,
    "Or": tf.logical_or,
    "Not": tf.logical_not,
    "Cast": tf.cast,
    "StopGradient": tf.stop_gradient,
    "Match": lambda x, like, last_only: x,
    "ReduceSum": _fold(tf.reduce_sum),
    "ReduceMax": _fold(tf.reduce_max),
    "ReduceMin": _fold(tf.reduce_min),
    "Best": _best,
    "Extremum": lambda x, best, largest: _FORMS["ReduceMax" if largest else "ReduceMin"](x, -1),
    "Search": lambda sequence, x, right: searchsorted(sequence, x, "right" if right else "left"),
    "Index": _index,
    "Transpose": lambda x, order: tf.transpose(x, order),
    "Reshape": _reshape,
    "Stack": lambda *parts, axis: tf.stack(parts, axis),
    "Concat": lambda *parts, axis: tf.concat(parts, axis),
    "Gather": _gather,
    "ScatterAdd": _scatter_add,
}
