"""Notes which op each gradient that a tape builds is the gradient of.

TensorFlow's gradient ops are built as usual, and each result goes through an Identity that carries
a `Pullback`. A kernel derives its own gradient from that. Anywhere else the Identity is just one.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import ops

from gradsmith._tf import graphs
from gradsmith._tf.control_flow import is_within
from gradsmith._tf.patches import Patches, setting

# Each pullback reads all inputs of its op, so the work would grow with the square of their number.
_MAX_INPUTS = 32

_GRAPH: contextvars.ContextVar[tf.Graph | None] = contextvars.ContextVar("graph", default=None)


@dataclasses.dataclass
class Pullback:
    """The gradient of one input of an op, for the upstream gradients of its outputs."""

    op: tf.Operation
    position: int
    upstreams: dict[int, tf.Tensor]


def pullback_of(op: tf.Operation) -> Pullback | None:
    return getattr(op, "_gradsmith_pullback", None)


def _recorded_op(given: Any) -> tf.Operation | None:
    """A tape hands over a stand-in for the op, with only the tensors that its gradient reads."""
    for y in filter(tf.is_symbolic_tensor, given.outputs or ()):
        return y.op
    kept = {i: x for i, x in enumerate(given.inputs or ()) if tf.is_symbolic_tensor(x)}
    readers = {
        op
        for x in list(kept.values())[:1]
        for op in x.consumers()
        if op.type == given.type and len(op.inputs) == len(given.inputs)
        if all(op.inputs[i] is x for i, x in kept.items())
    }
    return readers.pop() if len(readers) == 1 else None


def _marked(function: Callable[..., Any], given: Any, *upstreams: Any) -> Any:
    op, gradients = _recorded_op(given), function(given, *upstreams)
    if not op or op.type != given.type or op.graph is not tf.compat.v1.get_default_graph():
        return gradients
    if graphs.calls_functions(op) or graphs.has_custom_gradient(op) or len(op.inputs) > _MAX_INPUTS:
        return gradients
    results = list(gradients) if isinstance(gradients, list | tuple) else [gradients]
    skipped = getattr(given, "skip_input_indices", None) or ()
    for i, (x, gradient) in enumerate(zip(op.inputs, results, strict=False)):
        is_dense = (
            tf.is_symbolic_tensor(gradient) and x.dtype.real_dtype.is_floating and i not in skipped
        )
        # A tape around this one differentiates TensorFlow's ops, and so needs those anyway.
        if is_dense and not record.should_record_backprop([gradient]):
            seeds = {
                k: tf.convert_to_tensor(d)
                for k, (y, d) in enumerate(zip(op.outputs, upstreams, strict=True))
                if d is not None and y.dtype.real_dtype.is_floating
            }
            results[i] = tf.identity(gradient)
            results[i].op._gradsmith_pullback = Pullback(op, i, seeds)
    return results


def _marking(lookup: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(registry: Any, name: str) -> Any:
        function = lookup(registry, name)
        is_gradient = function and registry is ops._gradient_registry
        if not is_gradient or not is_within(tf.compat.v1.get_default_graph(), _GRAPH.get()):
            return function
        return functools.partial(_marked, function)

    return look_up


_gradients_marked = Patches((type(ops._gradient_registry), "lookup", _marking))


@contextlib.contextmanager
def marked() -> Iterator[None]:
    """For the gradients that are built in the current graph, and in its bodies and branches."""
    with setting(_GRAPH, tf.compat.v1.get_default_graph()), _gradients_marked():
        yield
