"""A Python function as a `tf.function` whose graph is rewritten at the end of each trace."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import control_flow, report
from gradsmith._compiler.frontends.tensorflow.rewriting import Plan
from gradsmith._compiler.kernels import load
from gradsmith._tf import inlining
from gradsmith._tf.internals import skip_autograph
from gradsmith._tf.library import PREFIX
from gradsmith._tf.portable import is_portable
from gradsmith._tf.splicing import spliced_function


class NotSupported(ValueError):
    """Under `strict`, an op that the compiler lacks."""


def label_of(function: Any) -> str:
    return getattr(function, "__name__", None) or getattr(function, "name", type(function).__name__)


def _traced(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Any], Plan]:
    """What it returns, the leaves of that, and the plan for the current graph."""
    with inlining.inlined(), control_flow.converted():
        result = function(*args, **kwargs)
    leaves = inlining.leaves_of(result)
    graph = tf.compat.v1.get_default_graph()
    return result, leaves, Plan(graph, [x for x in leaves if _belongs(x, graph)])


def _belongs(leaf: Any, graph: tf.Graph) -> bool:
    return tf.is_symbolic_tensor(leaf) and leaf.graph is graph


def _converted(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """AutoGraph is for the user's code, and not for what we put around it."""
    return inlining.with_autograph(function) if options.pop("autograph", True) else function


def accelerated(
    function: Callable[..., Any], label: str, verbose: bool, strict: bool, **options: Any
) -> Any:
    """`options` are those of `tf.function`."""
    converted = _converted(function, options)

    @skip_autograph
    @functools.wraps(function, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        # Inside another accelerated function, that one's rewriting takes this along.
        if tf.executing_eagerly() or is_portable() or inlining.is_inlining():
            return converted(*args, **kwargs)
        result, leaves, plan = _traced(converted, args, kwargs)
        if verbose:
            print(report.describe(plan, label))
        if strict and plan.is_too_large:
            raise NotSupported(report.describe(plan, label))
        if strict and (lacks := report.left_ops(plan, only_lacks=True)):
            raise NotSupported("\n  ".join([f"{label} has ops that cannot be compiled:", *lacks]))
        graph, outputs = tf.compat.v1.get_default_graph(), iter(plan.apply(label))
        leaves = [next(outputs) if _belongs(x, graph) else x for x in leaves]
        return tf.nest.pack_sequence_as(result, leaves, expand_composites=True)

    return spliced_function(rewritten, autograph=False, **options)


def has_kernels(function: Any, *args: Any) -> bool:
    """Whether the trace of an accelerated function for these arguments has any region."""
    ops = function.get_concrete_function(*args).graph.get_operations()
    return any(op.type == PREFIX + "Kernel" and load(op.get_attr("graph")).is_region for op in ops)


def explanation(
    function: Callable[..., Any], label: str, args: Any, kwargs: Any, **options: Any
) -> str:
    converted, plans = _converted(function, options), []

    @functools.partial(tf.function, autograph=False, **options)
    @functools.wraps(function, updated=())
    def planned(*args: Any, **kwargs: Any) -> None:
        plans.append(_traced(converted, args, kwargs)[2])

    planned.get_concrete_function(*args, **kwargs)
    return report.describe(plans[-1], label)
