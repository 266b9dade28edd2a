"""Has a kernel give a large variable its new value, which spares the passes of an `assign_add`.

    d = f(x)                         before = read(v)
    assign_add(v, d)       ->        after = before + f(x)
                                     swap(v, before, after)

That op is for a CPU and keeps what other threads add (ops_cc/tf/swap_variable.cc). It stands only
in traces for eager calls, so no SavedModel holds it, and neither XLA nor a GPU meets it.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_resource_variable_ops as variable_ops

from gradsmith._tf import graphs
from gradsmith._tf.library import PREFIX, raw_op
from gradsmith._tf.patches import Patches, setting

SWAP = PREFIX + "SwapVariable"
# With fewer, an update takes no longer than it does to start an op.
_LEAST_ELEMENTS = 4096
# What an update ends in if a kernel is likely to compute it.
_FUSED = {"Mul", "RealDiv", "AddV2", "Sub", "Neg"}

_ARE_ALLOWED = contextvars.ContextVar("are_allowed", default=False)
_GRAPH: contextvars.ContextVar[Any] = contextvars.ContextVar("graph", default=None)


def _gains(handle: tf.Tensor, change: Any) -> bool:
    graph = tf.compat.v1.get_default_graph()
    if graph is not _GRAPH.get() or tf.distribute.has_strategy():
        return False
    if not tf.is_symbolic_tensor(change) or change.dtype not in (tf.float32, tf.float64):
        return False
    if change.op.type not in _FUSED or (change.shape.num_elements() or 0) < _LEAST_ELEMENTS:
        return False
    # TensorFlow copies a variable at each read once it has had a sparse access.
    return not any(op.type.startswith("Resource") for op in graph.capture(handle).consumers())


def _swapping(combine: Callable[..., tf.Tensor], update: Callable[..., Any]) -> Callable[..., Any]:
    def updated(resource: tf.Tensor, value: Any, name: str | None = None) -> Any:
        before = graphs.read_variable(resource, value.dtype) if _gains(resource, value) else None
        if before is None or before.shape != value.shape:
            return update(resource, value, name=name)
        return raw_op("SwapVariable")(resource, before, combine(before, value), name=name)

    return updated


_updates_swapped = Patches(
    (variable_ops, "assign_add_variable_op", functools.partial(_swapping, tf.add)),
    (variable_ops, "assign_sub_variable_op", functools.partial(_swapping, tf.subtract)),
)


def allowed(are_allowed: bool) -> contextlib.AbstractContextManager[None]:
    """Says whether a trace that is made meanwhile is for an eager call."""
    return setting(_ARE_ALLOWED, are_allowed)


@contextlib.contextmanager
def in_this_graph() -> Iterator[None]:
    """Where they are allowed, and not in its bodies and branches."""
    graph = tf.compat.v1.get_default_graph()
    suits = not (graphs.is_under_xla(graph) or tf.config.get_visible_devices("GPU"))
    with (
        setting(_GRAPH, graph if _ARE_ALLOWED.get() and suits else None),
        allowed(False),
        _updates_swapped(),
    ):
        yield
