"""What can be proved of unknown lengths, and the test for what cannot.

A loop of ours keeps the shapes of its states, and its body must suit its inputs even if it takes no
step. TensorFlow asks neither. So the kernel for a While or an If holds only if the lengths that
meet in it are equal. Mostly they come from one tensor, which `Prover` finds out. Otherwise
`doubts` has what TensorFlow must test before it picks the kernel.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import folding
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.frontends.tensorflow.importer import Folds, Importer
from gradsmith._compiler.graph.axes import Axis, Relation, Shape
from gradsmith._compiler.graph.ir import Graph
from gradsmith._tf import graphs
from gradsmith._tf.control_flow import producer

# Takes the inputs of a kernel, and gives a boolean tensor.
Test = Callable[[Sequence[tf.Tensor]], tf.Tensor]


class Prover:
    """Reads the ops before a tensor into a graph that is of use for its shapes alone."""

    def __init__(self) -> None:
        self._importer = Importer(Folds())
        self._seen: set[tf.Operation] = set()

    def shape_of(self, tensor: tf.Tensor) -> Shape:
        for op in graphs.in_order([tensor.op], self._sources):
            if op not in self._seen:
                self._seen.add(op)
                with contextlib.suppress(Unsupported):
                    self._read(op)
        with self._importer.tracer.active():
            return self._importer.lift(tensor).node.shape[: tensor.shape.rank]

    def may_compare_shapes(self, op: tf.Operation) -> bool:
        """As `x == y` does, which is one False if the two do not broadcast."""
        if op.type not in ("Equal", "NotEqual") or op.get_attr("incompatible_shape_error"):
            return False
        if all(x.shape.is_fully_defined() for x in op.inputs):
            return False
        pairs = zip(*(self.shape_of(x)[::-1] for x in op.inputs), strict=False)
        return not all(a.stretches_surely_to(b) or b.stretches_surely_to(a) for a, b in pairs)

    def _sources(self, op: tf.Operation) -> Iterator[tf.Operation]:
        if op not in self._seen:
            given = map(producer, op.outputs) if op.type == "Placeholder" else op.inputs
            yield from (x.op for x in given if _tells_of_lengths(x) and x.op is not op)

    def _read(self, op: tf.Operation) -> None:
        if op.type != "Placeholder":
            self._importer.fold(op)
        elif (outer := producer(*op.outputs)).op is not op and outer.shape == op.outputs[0].shape:
            self._importer.alias(op.outputs[0], outer)


def _tells_of_lengths(x: tf.Tensor) -> bool:
    return not x.shape.is_fully_defined() or folding.is_small_integer(x)


def _is_whole(relation: Relation) -> bool:
    """Whether its division leaves nothing over, whatever the unknown lengths are."""
    terms, divisors = (
        collections.Counter(axis.identity for axis in shape)
        for shape in (relation.terms, relation.divisors)
    )
    rest = list((divisors - terms).elements())
    if not all(isinstance(n, int) for n in rest):
        return False
    known = (n for n in (terms - divisors).elements() if isinstance(n, int))
    return math.prod(known) % math.prod(rest) == 0  # type: ignore[operator]


def doubts(graph: Graph) -> Test | None:
    """Whether the inputs have lengths that the graph is sure to take. None if they always do."""
    given = {axis: (i, j) for i, x in enumerate(graph.inputs) for j, axis in enumerate(x.shape)}
    relations = {relation.result: relation for relation in graph.relations}
    # By root, an axis for each length that has been taken to be equal to the others.
    joined: dict[Axis, dict[Any, Axis]] = collections.defaultdict(dict)
    numbers = (x for node in graph.nodes for x in node.shape if x.length is not None)
    for axis in [*given, *relations, *numbers]:
        joined[axis.root].setdefault(axis.symbol if axis.length is None else axis.length, axis)
    groups = [list(found.values()) for found in joined.values() if len(found) > 1]
    # A guessed length holds once each axis is as long as the slices of it reach.
    is_guessed = any(axis.is_guessed for node in graph.nodes for axis in node.shape)
    bounds = [(axis, axis.root.least) for axis in [*given, *relations] if is_guessed]
    bounds = [(x, least) for x, least in bounds + graph.demands if x.known is None and least]
    uneven = [x for x in graph.relations if x.kind == "product" and not _is_whole(x)]
    if not (groups or bounds or uneven):
        return None

    def test(inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        def dividend(relation: Relation) -> Any:
            combine = sum if relation.kind == "sum" else math.prod
            return combine(map(length, relation.terms)) + relation.offset

        def divisor(relation: Relation) -> Any:
            return tf.maximum(tf.constant(1, tf.int64), math.prod(map(length, relation.divisors)))

        @functools.cache
        def length(axis: Axis) -> Any:
            if axis.length is not None:
                return tf.constant(axis.length, tf.int64)
            if axis in given:
                return tf.shape(inputs[given[axis][0]], tf.int64)[given[axis][1]]
            if axis in relations:
                return dividend(relations[axis]) // divisor(relations[axis])
            return length(next(iter(joined[axis.root].values())))

        facts = [length(first) == length(other) for first, *others in groups for other in others]
        facts += [length(axis) >= least for axis, least in dict.fromkeys(bounds)]
        facts += [dividend(relation) % divisor(relation) == 0 for relation in uneven]
        return functools.reduce(tf.logical_and, facts)

    return test
