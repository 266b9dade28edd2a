"""Runs a kernel's graph in stock ops, for `gradsmith.portable` and for `fallback`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.elementwise import FORMULAS
from gradsmith._compiler.graph.axes import lengths_of
from gradsmith._compiler.graph.ir import HALVES, Graph, Node
from gradsmith._compiler.graph.primitives.common import Broadcasting, stock_length
from gradsmith._compiler.graph.primitives.control import (
    Final,
    Loop,
    PartialSumLike,
    Parts,
    Result,
    Stacked,
    body_of,
)
from gradsmith._compiler.graph.primitives.custom import CustomGradient, steps_after
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterAdd
from gradsmith._compiler.graph.primitives.pointwise import (
    ElementwiseGradient,
    RoundToType,
    StraightThrough,
)
from gradsmith._tf.records import RECORDS

# TensorFlow broadcasts along at most so many axes at once.
_MAX_BROADCAST_RANK = 5


def held_as(node: Node) -> str:
    return "float32" if node.dtype in HALVES else node.dtype


def replay(graph: Graph, inputs: Sequence[tf.Tensor], as_the_op: bool = False) -> list[tf.Tensor]:
    """Its outputs. `as_the_op` adds its saved values, and spares what only a gradient needs."""

    results = [(x, x.dtype) for x in graph.outputs]
    results += zip(graph.saved, graph.saved_types(), strict=True) if as_the_op else ()
    read = graph.readers(x for x, _ in results)

    def run(nodes: Sequence[Node], values: dict[Node, Any]) -> None:
        """The nodes in the body of a loop are left to that loop."""
        for node in (x for x in nodes if x not in values and all(s in values for s in x.steps)):
            primitive: Any = node.primitive
            if "dtype" in primitive.attributes:
                primitive = dataclasses.replace(primitive, dtype=held_as(node))
            if as_the_op and node not in read:
                values[node] = tf.zeros(
                    [n or 0 for n in lengths_of(node.shape)], held_as(node)
                )  # Only its shape is of use.
            elif as_the_op and isinstance(primitive, CustomGradient | StraightThrough):
                values[node] = tf.cast(values[node.operands[primitive.reads][0]], held_as(node))
            elif isinstance(primitive, RoundToType):
                values[node] = tf.cast(tf.cast(values[node.operands[0]], node.dtype), held_as(node))
            elif isinstance(primitive, CustomGradient):
                values[node] = with_own_gradient(node, values)
            elif isinstance(primitive, PartialSumLike):
                summed = [i for i, n in enumerate(lengths_of(node.shape)) if n == 1]
                values[node] = tf.reduce_sum(values[node.operands[0]], summed, keepdims=True)
            elif isinstance(primitive, Loop):
                values[node] = _loop(node, values, run)
            elif isinstance(primitive, Result):
                values[node] = values[node.operands[0]](primitive)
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
    run(graph.needed(x for x, _ in results), values)
    return [tf.cast(values[x], dtype) for x, dtype in results]


def _loop(
    node: Node, outside: dict[Node, Any], run: Callable[..., None]
) -> Callable[[Result], tf.Tensor]:
    """What gives each of its results."""
    loop = Parts.of(node)
    body, initials = (
        body_of(loop.step, node.operands),
        [outside[x.operands[1]] for x in loop.states],
    )

    def take(position: Any, states: Sequence[tf.Tensor]) -> tuple[list[Any], list[Any]]:
        values = outside | {loop.step: position} | dict(zip(loop.states, states, strict=True))
        run(body, values)
        pairs = zip(loop.nexts, states, strict=True)
        return [tf.ensure_shape(values[x], y.shape) for x, y in pairs], [
            values[x] for x in loop.slots
        ]

    if not loop.step.operands:

        def until_idle(_: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            nexts, slots = take(None, states)
            return tf.reduce_any(slots[-1]), nexts

        _, finals = tf.while_loop(lambda goes_on, _: goes_on, until_idle, (True, initials))
        return lambda result: tf.stop_gradient(finals[result.slot])

    count = tf.shape(outside[loop.step.operands[0]])[0]

    def counted(taken: tf.Tensor, states: list[tf.Tensor], arrays: list[Any]) -> Any:
        position = count - 1 - taken if loop.is_reversed else taken
        nexts, slots = take(tf.cast(position, tf.int64), states)
        return taken + 1, nexts, [x.write(position, y) for x, y in zip(arrays, slots, strict=True)]

    arrays = [
        tf.TensorArray(held_as(x), count, element_shape=lengths_of(x.shape)) for x in loop.slots
    ]
    _, finals, arrays = tf.while_loop(
        lambda taken, *_: taken < count, counted, (0, initials, arrays)
    )

    def result_of(result: Result) -> tf.Tensor:
        if isinstance(result, Final):
            return finals[result.slot]
        rows = arrays[result.slot].stack()
        return rows if isinstance(result, Stacked) else tf.reduce_sum(rows, 0)

    return result_of


def _with_leading_axes_alike(operands: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """TensorFlow then takes those axes as one."""
    rank = max(x.shape.rank or 0 for x in operands)
    if rank <= _MAX_BROADCAST_RANK:
        return operands
    whole = functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, operands))

    def widened(x: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(x, tf.pad(tf.shape(x), [(rank - x.shape.rank, 0)], constant_values=1))
        for end in range(1, rank - _MAX_BROADCAST_RANK + 2):
            x = tf.broadcast_to(x, tf.concat([whole[:end], tf.shape(x)[end:]], 0))
        return x

    return [x if x.shape.rank == 0 else widened(x) for x in operands]


def _in_stock_ops(primitive: Any, *operands: tf.Tensor) -> tf.Tensor:
    """Some primitives are ops outside kernels too, and share their stock forms."""
    if isinstance(primitive, Broadcasting) and len(operands) > 1:
        operands = tuple(_with_leading_axes_alike(operands))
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
