"""Finds the convolutions whose equal windows need not give equal bits.

Winograd's method multiplies less than half as much as the direct sum. But it
rounds a window by where that lies, so a search or a comparison would break a tie in another way.
Only a step of a Keras model shows all that becomes of a value: no tape is around it, and nothing
goes on from its results.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Sequence, Set
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import costs, folding
from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._tf import graphs
from gradsmith._tf.patches import setting
from gradsmith._tf.pullbacks import pullback_of

_CONVOLUTIONS = {"Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"}
_READ_NO_VALUES = {*folding.READ_SHAPES, "ZerosLike", "OnesLike"}
_JUMP_BY_ANY = "Angle Atan2 Ceil Floor FloorDiv FloorMod Qr Rint Round SelfAdjointEigV2 Sign Svd"
_JUMP_BY_ANY += " TruncateDiv TruncateMod"
_JUMP_BY_THE_SECOND = "DivNoNan LeakyReluGrad MulNoNan Relu6Grad ReluGrad SeluGrad"
# For each op of the table whose real result jumps, the slice of its inputs that make it jump.
_DECIDING_INPUTS = dict.fromkeys(_JUMP_BY_ANY.split(), slice(None))
_DECIDING_INPUTS |= dict.fromkeys(_JUMP_BY_THE_SECOND.split(), slice(1, 2))
_DECIDING_INPUTS |= {"MaxPoolGrad": slice(2), "Xdivy": slice(1)}

_IS_OUTERMOST_A_STEP = contextvars.ContextVar("is_outermost_a_step", default=False)
_tie_free: weakref.WeakSet[tf.Operation] = weakref.WeakSet()


def _decides_on(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The inputs whose last bit may change its result by a whole step."""
    if graphs.changes_a_variable(op) or op.type in ("IdentityN", "ReadVariableOp"):
        return ()
    is_known = op.type in TABLE and not costs.is_ours(op)
    if is_known and all(y.dtype.is_floating for y in op.outputs):
        return op.inputs[_DECIDING_INPUTS.get(op.type, slice(0))]
    return op.inputs


def _reaching_decisions(ops: Sequence[tf.Operation], weights: Set[object]) -> set[tf.Operation]:
    """A variable carries a value on to the next step. Weights are the same for all windows."""
    found: set[tf.Operation] = set()
    states: set[object] = set()
    carried = {op.inputs[0].ref() for op in ops if graphs.changes_a_variable(op)} - weights
    while True:
        decided = set(states)
        for op in (op for op in reversed(ops) if op.type not in _READ_NO_VALUES):
            written = op.inputs[:1] if graphs.changes_a_variable(op) else op.outputs
            if any(y.ref() in decided for y in written):
                found.add(op)
            decided.update(x.ref() for x in (op.inputs if op in found else _decides_on(op)))
        if decided & carried <= states:
            return found
        states = decided & carried


def _mark(graph: tf.Graph) -> None:
    weights = {x.ref() for x in graphs.trainable_handles(graph)}
    tied = _reaching_decisions(ops := graphs.operations(graph), weights)
    for op in ops:
        subject = pullback.op if (pullback := pullback_of(op)) else op
        if subject.type in _CONVOLUTIONS:
            (_tie_free.discard if op in tied else _tie_free.add)(op)


def is_tie_free(op: tf.Operation) -> bool:
    """Whether it is a convolution, or the gradient of one, that reaches no decision."""
    return op in _tie_free


def outermost(is_whole_step: bool) -> contextlib.AbstractContextManager[None]:
    """Around a trace. A step that some other function takes in is no longer the whole."""
    return setting(_IS_OUTERMOST_A_STEP, is_whole_step)


def as_whole_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, for results that are never differentiated, searched or compared."""

    def marked(*args: Any, **kwargs: Any) -> Any:
        results, graph = step(*args, **kwargs), tf.compat.v1.get_default_graph()
        ops = graph.get_operations() if _IS_OUTERMOST_A_STEP.get() else ()
        if any(op.type in _CONVOLUTIONS for op in ops):
            _mark(graph)
        return results

    return marked
