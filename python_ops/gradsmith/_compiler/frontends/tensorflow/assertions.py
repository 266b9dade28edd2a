"""The assertions of a loop or a choice, as one more result of its kernel: whether all have held.

    while i < n:                   while i < n: has_held &= x > 0; ...
        assert x > 0; ...    ->    if not has_held: TensorFlow's own loop, from the start

So the error is TensorFlow's, with the values of the step that fails. A branch for NaN that no
kernel can hold counts as an assertion too, and TensorFlow's loop then gives the results.
"""

from collections.abc import Callable, Container

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import TABLE
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tracing.traced import Traced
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
