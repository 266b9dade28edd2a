"""The assertions of a loop or a choice, as one more result of its kernel: whether all have held.

    while i < n:                   while i < n: has_held &= x > 0; ...
        assert x > 0; ...    ->    if not has_held: TensorFlow's own loop, from the start

So the error is TensorFlow's, with the values of the step that fails. A branch for NaN that no
kernel can hold counts as an assertion too, and TensorFlow's loop then gives the results.
"""

from collections.abc import Callable, Container, Sequence

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import TABLE
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.guards import made_since
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import While
from gradsmith._compiler.graph.primitives.pointwise import And
from gradsmith._tf.control_flow import ASSERTION, is_assertion, maker_of

_UNREPEATED = (
    "an assertion has failed in a compiled loop, and then held when TensorFlow took the loop again "
    "to tell which: it depends on random numbers or on rounding"
)


def condition_of(
    op: tf.Operation, importer: Importer, differentiated: Container[object]
) -> Traced | None:
    """What must hold, if the op is an assertion. CheckNumerics has one in its gradient too."""
    if is_assertion(op):
        return importer.lift(op.inputs[0])
    if op.type != "CheckNumerics" or op.outputs[0].ref() in differentiated:
        return None
    importer.bind(op.outputs[0], x := importer.lift(*op.inputs))
    return TABLE["All"].function(TABLE["IsFinite"].function(x), range(x.ndim), keep_dims=False)


def with_loops_cut_short(
    results: Sequence[Node], first: int, conditions: Sequence[Node], has_held: Node
) -> list[Node]:
    """The same, in which a While stops once an earlier assertion has failed. It might never end.

    Only the nodes from number `first` on are looked at.
    """
    nodes = made_since(first, results)
    if not any(isinstance(node.primitive, While) for node in nodes):
        return list(results)
    copies, pending = dict[Node, Node](), sorted(conditions, key=lambda x: -x.number)
    for node in nodes:
        while pending and pending[-1].number < node.number:
            has_held = And()(has_held, copies.get(earlier := pending.pop(), earlier))
        *operands, last = (copies.get(x, x) for x in node.operands)
        is_while = isinstance(node.primitive, While)
        copies[node] = node.primitive(*operands, And()(last, has_held) if is_while else last)
    return [copies.get(x, x) for x in results]


def tests_for_nan(predicate: tf.Tensor) -> bool:
    """Whether it holds if any element is NaN, which is rare."""
    op = maker_of(predicate)
    if op and op.type in ("Any", "LogicalOr", "Squeeze"):
        return any(map(tests_for_nan, op.inputs))
    return op is not None and op.type == "IsNan"


def if_they_have_held(
    has_held: tf.Tensor, results: list[tf.Tensor], stock: Callable[[], list[tf.Tensor]]
) -> list[tf.Tensor]:
    """The results of a kernel, or else the error of the `stock` op that it stands for."""

    def fail() -> tf.Operation:
        with tf.control_dependencies(stock()):
            return tf.raw_ops.Assert(condition=has_held, data=[_UNREPEATED])

    with tf.control_dependencies([tf.cond(has_held, tf.no_op, fail, name=ASSERTION)]):
        return list(map(tf.identity, results))
