"""Finds the convolutions whose equal windows need not give equal bits.

Winograd's method multiplies less than half as much as the direct sum, and is as precise. But it
rounds a window by where that lies, so a search or a comparison would break a tie in another way.
Only a step of a Keras model shows all that becomes of a value: no tape is around it, and nothing
goes on from its results.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import costs, folding
from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._tf import graphs
from gradsmith._tf.pullbacks import pullback_of

_CONVOLUTIONS = {"Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"}
_READ_NO_VALUES = {*folding.READ_SHAPES, "ZerosLike", "OnesLike"}
_JUMP = "Angle Atan2 Ceil Floor FloorDiv FloorMod Qr Rint Round SelfAdjointEigV2 Sign Svd"
_JUMP += " TruncateDiv TruncateMod"
_JUMP_BY_THE_SECOND = "DivNoNan LeakyReluGrad MulNoNan Relu6Grad ReluGrad SeluGrad"
# The ops of the table whose real results jump, with the inputs by which they do.
_JUMPS = dict.fromkeys(_JUMP.split(), slice(None))
_JUMPS |= dict.fromkeys(_JUMP_BY_THE_SECOND.split(), slice(1, 2))
_JUMPS |= {"MaxPoolGrad": slice(2), "Xdivy": slice(1)}

_untied: weakref.WeakSet[tf.Operation] = weakref.WeakSet()


def _decides_on(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The inputs whose last bit may change its result by a whole step."""
    if graphs.changes_a_variable(op) or op.type in ("IdentityN", "ReadVariableOp"):
        return ()
    is_known = op.type in TABLE and not costs.is_ours(op)
    if is_known and all(y.dtype.is_floating for y in op.outputs):
        return op.inputs[_JUMPS.get(op.type, slice(0))]
    return op.inputs


def _mark_untied(ops: Sequence[tf.Operation]) -> None:
    # The tensors that reach a decision, and the variables that are read for one later on.
    decided: set[object] = set()
    for op in (op for op in reversed(ops) if op.type not in _READ_NO_VALUES):
        written = op.inputs[:1] if graphs.changes_a_variable(op) else op.outputs
        is_decided = any(y.ref() in decided for y in written)
        decided.update(x.ref() for x in (op.inputs if is_decided else _decides_on(op)))
        subject = pullback.op if (pullback := pullback_of(op)) else op
        if subject.type in _CONVOLUTIONS:
            (_untied.discard if is_decided else _untied.add)(op)


def is_untied(op: tf.Operation) -> bool:
    """Whether it is a convolution, or the gradient of one, that reaches no decision."""
    return op in _untied


def as_whole_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, for results that are never differentiated, searched or compared."""

    def marked(*args: Any, **kwargs: Any) -> Any:
        results, graph = step(*args, **kwargs), tf.compat.v1.get_default_graph()
        if tf.inside_function() and any(op.type in _CONVOLUTIONS for op in graph.get_operations()):
            _mark_untied(graphs.operations(graph))
        return results

    return marked
