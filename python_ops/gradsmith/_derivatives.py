"""`gradsmith.derivatives`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.formula import in_tensorflow
from gradsmith._compiler.graph import saving
from gradsmith._compiler.graph.axes import lengths_of
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.movement import ALL, BroadcastLike, Index
from gradsmith._compiler.graph.primitives.pointwise import EnsureShape
from gradsmith._compiler.graph.tangents import Direction
from gradsmith._compiler.kernels import GraphKernel
from gradsmith._convert import TensorLike, floats, static_int
from gradsmith._frames import naming_errors
from gradsmith._tf.internals import skip_autograph
from gradsmith._tf.kernel_op import run

MAX_ORDER = 4
# The most derivatives in the result, for each output.
MAX_ENTRIES = 4096
# One kernel carries so many derivatives through the function. Any more take further calls of it.
_MAX_PARTS = 16

# The inputs by which a derivative is taken, in rising order.
_By: TypeAlias = tuple[int, ...]


@skip_autograph
def derivatives(
    f: Callable[[tf.Tensor], tf.Tensor], x: TensorLike, order: int = 2, *, mixed: bool = False
) -> tuple[tf.Tensor, ...]:
    """The value of `f` at each row of `x`, and its derivatives by that row, from one forward pass.

    Args:
        f: A model or a function that treats each row alone, and that a `gs.kernel` could hold.
        x: Of shape (N, D).
        order: The highest, from 0 to 4.
        mixed: Whether order k gets k axes of length D, with every mixed derivative.

    Returns:
        The value, say of shape (N, K), and then each order, of shape (N, K, D). The last axis says
        by which input. All have gradients, by `x` and by whatever `f` reads.
    """
    (x,) = floats("derivatives", x)
    order = static_int("derivatives", "order", order)
    with naming_errors("derivatives"):
        _check(f, x, order, mixed)
        if isinstance(f, keras.Layer) and not f.built:
            with tf.init_scope():
                f(tf.zeros([1, x.shape[1]], x.dtype))
        source, result, captures = in_tensorflow.trace(
            lambda inputs: f(*inputs), [(x.dtype.name, x.shape.as_list())], x.dtype.name
        )
        _check_result(source, result)
        count = x.shape[1]
        parts, calls = _plan(count, order, mixed)
        graph = _with_tangents(source, parts, (len(calls[0]), count))
    kernel, found = GraphKernel.of(graph), dict[_By, tf.Tensor]()
    unit_vectors = np.eye(count)
    for inputs in calls:
        seeds = tf.constant(unit_vectors[list(inputs)], x.dtype)
        for part, y in zip(parts, run(kernel, [x, *captures, seeds], "derivatives"), strict=True):
            found.setdefault(tuple(inputs[i] for i in part), y)

    def stacked(k: int, by: _By = ()) -> tf.Tensor:
        if len(by) == k:
            return found[tuple(sorted(by))]
        more = (stacked(k, (*by, i) if mixed else (i,) * k) for i in range(count))
        return tf.stack(list(more), found[()].shape.rank)

    return tuple(map(stacked, range(order + 1)))


def _check(f: Any, x: tf.Tensor, order: int, mixed: bool) -> None:
    if not callable(f):
        raise TypeError(f"f must be a model or a function, not {f!r:.60}")
    if x.shape.rank != 2 or not x.shape[1]:
        raise ValueError(
            f"x must have the shape (N, D), with a known D of 1 or more, not {x.shape}"
        )
    if not 0 <= order <= MAX_ORDER:
        raise ValueError(f"the order must be from 0 to {MAX_ORDER}, not {order}")
    if (entries := x.shape[1] ** (order if mixed else 1)) > MAX_ENTRIES:
        raise ValueError(
            f"an order may have at most {MAX_ENTRIES:,} derivatives, and this one has {entries:,}"
        )


def _check_result(graph: Graph, result: Any) -> None:
    if tf.nest.is_nested(result) or not graph.outputs[0].is_floating:
        raise TypeError(f"f must return one tensor of real numbers, not {result!r:.60}")
    x, y = (lengths_of(node.shape) for node in (graph.inputs[0], graph.outputs[0]))
    if not y or (None not in (x[0], y[0]) and x[0] != y[0]):
        raise ValueError(f"f must give a row for each row of x, but makes shape {y} of {x}")


def _plan(count: int, order: int, mixed: bool) -> tuple[list[_By], list[_By]]:
    """The derivatives that a kernel gives, by its directions, and the inputs that those stand for
    in each call."""
    orders = range(order + 1)
    if not mixed:
        size = math.ceil(count / math.ceil(count / ((_MAX_PARTS // 2) // max(order, 1))))
        parts = dict.fromkeys((i,) * k for k in orders for i in range(size))
        starts = (min(first, count - size) for first in range(0, count if order else 1, size))
        return list(parts), [tuple(range(first, first + size)) for first in starts]
    choices = functools.partial(itertools.combinations_with_replacement, range(count))
    if math.comb(count + order, order) <= _MAX_PARTS:
        return [by for k in orders for by in choices(k)], [tuple(range(count))]
    subsets = [by for k in orders for by in itertools.combinations(range(order), k)]
    return subsets, list(choices(order))


def _with_tangents(source: Graph, parts: Sequence[_By], seeds_shape: tuple[int, int]) -> Graph:
    """It takes one more input, with a direction in each row."""
    graph = Graph()
    values = {node: graph.input(node.dtype, lengths_of(node.shape)) for node in source.inputs}
    for node in (node for node in source.needed(source.outputs) if node not in values):
        again = graph.add(node.primitive, *(values[x] for x in node.operands))
        values[node] = node.primitive.for_differentiation(again)
    x, seeds = graph.inputs[0], graph.input(source.inputs[0].dtype, seeds_shape)
    rows = (EnsureShape(last_only=True)(Index((i, ALL))(seeds), x) for i in range(seeds_shape[0]))
    directions = [Direction(x, BroadcastLike()(row, x)) for row in rows]
    found: dict[_By, Node] = {(): values[source.outputs[0]]}
    for by in parts[1:]:
        found[by] = directions[by[-1]].derivative(found[by[:-1]])
    graph.outputs = list(found.values())
    graph.saved = saving.worth_saving(graph)
    return graph
