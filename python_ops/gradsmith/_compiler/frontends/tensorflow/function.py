"""A Python function as a `tf.function` whose graph is rewritten at the end of each trace."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import control_flow, dilation, report, ties
from gradsmith._compiler.frontends.tensorflow.rewriting import Plan
from gradsmith._compiler.kernels import load
from gradsmith._runtime import jit, progress
from gradsmith._runtime.collector import few_collections
from gradsmith._tf import graphs, inlining, pullbacks, swaps
from gradsmith._tf.fallback import Net
from gradsmith._tf.internals import skip_autograph
from gradsmith._tf.library import PREFIX
from gradsmith._tf.portable import is_portable
from gradsmith._tf.splicing import spliced_function

# It is shown the plan of each trace.
Observer: TypeAlias = Callable[[Plan], object] | None


class NotSupported(ValueError):
    """Under `strict`, an op that the compiler lacks, or a function of which nothing is compiled."""


def label_of(function: Any) -> str:
    return getattr(function, "__name__", None) or getattr(function, "name", type(function).__name__)


def printer(label: str) -> Observer:
    return lambda plan: print(report.describe(plan, label))


def _traced(function: Callable[..., Any], args: Any, kwargs: Any, net: Net) -> Any:
    with (
        inlining.inlined(),
        control_flow.converted(net),
        dilation.in_kernels(net),
        pullbacks.marked(),
        swaps.in_this_graph(),
    ):
        return function(*args, **kwargs)


def _plan(result: Any) -> Plan:
    """The plan for the current graph."""
    graph = tf.compat.v1.get_default_graph()
    leaves = inlining.leaves_of(result)
    leaves += [x.flow for x in leaves if isinstance(x, tf.TensorArray)]
    return Plan(graph, [x for x in leaves if _belongs(x, graph)])


def _belongs(leaf: Any, graph: tf.Graph) -> bool:
    return tf.is_symbolic_tensor(leaf) and leaf.graph is graph


def _converted(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """AutoGraph is for the user's code, and not for what we put around it."""
    return inlining.with_autograph(function) if options.pop("autograph", True) else function


def _can_build(net: Net) -> bool:
    with net.catching():
        if not tf.config.get_visible_devices("GPU"):
            jit.require_a_way_to_build()
        return True
    return False


def _require_compiled(plan: Plan, label: str) -> None:
    if lacks := report.lacks(plan):
        raise NotSupported("\n  ".join([f"{label} has ops that cannot be compiled:", *lacks]))
    if not plan.compiles_anything:
        raise NotSupported(f"nothing was compiled. {report.describe(plan, label)}")


def _rewritten(result: Any, net: Net, observer: Observer) -> Any:
    plan = _plan(result)
    if observer:
        observer(plan)
    if net.strict:
        _require_compiled(plan, net.label)
    graph, outputs = tf.compat.v1.get_default_graph(), iter(plan.apply(net))
    leaves = [next(outputs) if _belongs(x, graph) else x for x in inlining.leaves_of(result)]
    return tf.nest.pack_sequence_as(result, leaves, expand_composites=True)


def accelerated(
    function: Callable[..., Any],
    net: Net,
    observer: Observer,
    is_whole_step: bool = False,
    **options: Any,
) -> Any:
    """`options` are those of `tf.function`. For a whole step, see `ties`."""
    converted = _converted(function, options)
    converted = ties.as_whole_step(converted) if is_whole_step else converted

    @skip_autograph
    @functools.wraps(function, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        # Inside another accelerated function, that one's rewriting takes this along.
        if tf.executing_eagerly() or is_portable() or inlining.is_inlining() or not _can_build(net):
            return converted(*args, **kwargs)
        with few_collections():
            with graphs.noting_variables() as created, ties.outermost(is_whole_step):
                result = _traced(converted, args, kwargs, net)
            # TensorFlow runs a trace that has made variables once at most, and takes another.
            if not created:
                with net.catching(), progress.working():
                    result = _rewritten(result, net, observer)
        return result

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
        plans.append(_plan(_traced(converted, args, kwargs, Net(label))))

    planned.get_concrete_function(*args, **kwargs)
    return report.describe(plans[-1], label)
