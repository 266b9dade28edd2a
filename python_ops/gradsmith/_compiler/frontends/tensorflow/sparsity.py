"""Finds the gathers whose gradients TensorFlow hands back as `IndexedSlices`.

A kernel would give a dense gradient in their place. That costs a pass over the whole table, and an
optimizer may treat it differently. So these stay TensorFlow's, with the ops between them and the
table. Where any other gradient joins such a one, TensorFlow's sum is dense too.
"""

from collections.abc import Sequence

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.folding import READ_SHAPES
from gradsmith._tf import graphs

_HAND_ON = {"Identity", "ReadVariableOp", "Cast", "EnsureShape", "AddN", "ConcatV2"}
_NO_GRADIENT = {"StopGradient", "ZerosLike", "OnesLike", *READ_SHAPES}


def _takes_rows(op: tf.Operation) -> bool:
    if op.type == "GatherV2":
        return tf.get_static_value(op.inputs[2]) == 0 == op.get_attr("batch_dims")
    if op.type == "GatherNd":
        return op.inputs[1].shape.rank == 2 and op.inputs[1].shape[1] == 1
    return op.type in ("ResourceGather", "Gather")


def _hands_on(op: tf.Operation, position: int) -> bool:
    """Whether that input gets the output's gradient as it is."""
    if op.type in ("Add", "AddV2") or (op.type, position) == ("Sub", 0):
        own, other = op.inputs[position].shape, op.inputs[1 - position].shape
        if None in (own.rank, other.rank) or own.rank < other.rank:
            return False
        # An operand that may have been broadcast gets a sum.
        pairs = zip(own.as_list()[::-1], other.as_list()[::-1], strict=False)
        return all(b == 1 or (a == b and a is not None) for a, b in pairs)
    return op.type in _HAND_ON and not graphs.has_custom_gradient(op)


def gradient_kinds(ops: Sequence[tf.Operation], outputs: Sequence[tf.Tensor]) -> dict[object, bool]:
    """By the `ref()` of each tensor that the outputs give a gradient, whether that is sparse."""
    is_sparse = {y.ref(): False for y in outputs if graphs.is_differentiable(y)}
    for op in reversed(ops):
        arriving = [is_sparse[y.ref()] for y in op.outputs if y.ref() in is_sparse]
        if arriving and op.type not in _NO_GRADIENT:
            for i, x in enumerate(op.inputs):
                if graphs.is_differentiable(x):
                    kind = _takes_rows(op) or (all(arriving) and _hands_on(op, i))
                    is_sparse[x.ref()] = kind and is_sparse.get(x.ref(), True)
    return is_sparse


def on_sparse_paths(
    ops: Sequence[tf.Operation], sources: set[tf.Operation], outputs: Sequence[tf.Tensor]
) -> list[tf.Operation]:
    """The ops that make, or hand on, a sparse gradient that reaches a source."""
    is_sparse, found = gradient_kinds(ops, outputs), set(sources)
    for op in ops:
        if any(y.ref() in is_sparse for y in op.outputs) and any(
            x.op in found and is_sparse.get(x.ref()) for x in op.inputs
        ):
            found.add(op)
    return [op for op in ops if op in found and op not in sources]
