"""Lets us put other ops in the place of a While or an If, just as TensorFlow is about to make it.

A tape then never sees that op, and so builds none of the stacks that its gradient takes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import cond_v2, list_ops, while_v2
from tensorflow.python.ops import control_flow_util_v2 as util
from tensorflow.python.ops.control_flow_v2_func_graphs import ControlFlowFuncGraph

from gradsmith._compiler.kernels import Kernel
from gradsmith._tf import graphs
from gradsmith._tf.inlining import is_inlining, leaves_of
from gradsmith._tf.patches import Patches

_EITHER = "gradsmith_either"
# The name of the If that `tf.Assert` puts around its op.
ASSERTION = "AssertGuard"
_MAX_BRANCHES = 8


@dataclasses.dataclass
class Function:
    """A graph, and the tensor outside it that each of its inputs is given."""

    graph: Any
    arguments: Sequence[tf.Tensor]


@dataclasses.dataclass
class UsualCase:
    """The kernel that gives the results of an If or a While in the usual case, with its inputs."""

    kernel: Kernel
    inputs: Sequence[tf.Tensor]
    # What tells of the other case. Without it, that is a matter of the inputs' lengths, if any.
    unless: tf.Tensor | None = None
    # Of a While, the numbers of the outputs that it gives. The others are the op's inputs.
    changed: Sequence[int] = ()


class Refusal(Exception):
    """Says why the op stays TensorFlow's."""

    usual: UsualCase | None = None


def is_assertion(op: tf.Operation) -> bool:
    """Its first input is then the condition."""
    return op.type == "Assert" or (op.type == "If" and _is_named(op.name, ASSERTION))


def _is_named(path: str, *names: str) -> bool:
    return path.rstrip("/").rpartition("/")[2].startswith(names)


def note_refusal(op: tf.Operation, reason: Any) -> None:
    op._gradsmith_refusal = reason


def refusal_of(op: tf.Operation) -> Any:
    return getattr(op, "_gradsmith_refusal", None)


def usual_case_of(op: tf.Operation) -> UsualCase | None:
    return getattr(op, "_gradsmith_usual_case", None)


def note_originals(op: tf.Operation, originals: list[tf.Operation]) -> None:
    op._gradsmith_originals = originals


def originals_of(op: tf.Operation) -> list[tf.Operation]:
    """The op itself, or for the kernel of a loop or a choice the ops that it does."""
    inner = getattr(op, "_gradsmith_originals", None)
    return [y for x in inner for y in originals_of(x)] if inner else [op]


def _with_reason(reason: Any, build: Callable[[], Any], usual: UsualCase | None = None) -> Any:
    graph = tf.compat.v1.get_default_graph()
    count, result = len(graph.get_operations()), build()
    for op in graph.get_operations()[count:]:
        if op.type.removeprefix("Stateless") in ("While", "If"):
            op._gradsmith_refusal, op._gradsmith_usual_case = reason, usual
    return result


def either(
    is_usual: tf.Tensor,
    ours: Callable[[], list[tf.Tensor]],
    stock: Callable[[], list[tf.Tensor]],
    usual: UsualCase | None,
    reason: Any,
) -> list[tf.Tensor]:
    """An If that stays TensorFlow's."""
    build = functools.partial(cond_v2.cond_v2, is_usual, ours, stock, name=_EITHER)
    return tf.nest.flatten(_with_reason(reason, build, usual))


def _moved_here(*called: Any) -> None:
    """Graphs that were traced for an op which is now made in a branch of `either`."""
    for graph in called:
        graph.outer_graph = tf.compat.v1.get_default_graph()


def producer(tensor: tf.Tensor) -> tf.Tensor:
    """The same value where it was made, before any Identity or capture."""
    while tf.is_symbolic_tensor(tensor):
        tensor = graphs.before_identities(tensor)
        captures = getattr(tensor.graph, "captures", ()) if tensor.op.type == "Placeholder" else ()
        outer = next((outer for outer, inner in captures if inner is tensor), None)
        if not tf.is_symbolic_tensor(outer):
            break
        tensor = outer
    return tensor


def eager_source(tensor: tf.Tensor) -> tf.Tensor | None:
    """The eager tensor that it is a capture of. An argument of a function has none."""
    if tf.is_symbolic_tensor(source := producer(tensor)):
        captures = getattr(source.graph, "captures", ())
        source = next((x for x, inner in captures if inner is source), None)
    is_argument = source is not None and graphs.is_argument(
        source, tf.compat.v1.get_default_graph()
    )
    return None if is_argument else source


def maker_of(tensor: tf.Tensor) -> tf.Operation | None:
    """The op of its `producer`. An eager tensor has none."""
    return source.op if tf.is_symbolic_tensor(source := producer(tensor)) else None


def rows_of(tensor_list: tf.Tensor) -> tf.Tensor | None:
    """The tensor that a list was made of."""
    op = maker_of(tensor_list)
    return op.inputs[0] if op and op.type == "TensorListFromTensor" else None


def list_of(rows: tf.Tensor) -> tf.Tensor:
    return list_ops.tensor_list_from_tensor(rows, rows.shape[1:])


def stacked(tensor_list: tf.Tensor, dtype: str, rank: int) -> tf.Tensor:
    return tf.ensure_shape(list_ops.tensor_list_stack(tensor_list, dtype), [None] * rank)


def _sparing_lists(stack: Callable[..., Any]) -> Callable[..., Any]:
    def rows_or_stack(input_handle: tf.Tensor, *args: Any, **kwargs: Any) -> Any:
        rows = rows_of(input_handle) if is_inlining() else None
        return stack(input_handle, *args, **kwargs) if rows is None else tf.identity(rows)

    return rows_or_stack


def _sparing_reads(get_item: Callable[..., Any]) -> Callable[..., Any]:
    def item(input_handle: tf.Tensor, index: Any, *args: Any, **kwargs: Any) -> Any:
        rows = rows_of(input_handle) if is_inlining() else None
        # In a loop that stays TensorFlow's, a list has the cheaper gradient.
        if rows is None or rows.graph is not tf.compat.v1.get_default_graph():
            return get_item(input_handle, index, *args, **kwargs)
        known = tf.get_static_value(index)
        if known is not None and known >= 0:
            return rows[int(known)]
        # By counting the axis from the end, its gradient is dense, as that of a list is.
        return tf.gather(rows, index, axis=-(rows.shape.rank or 0))

    return item


def _as_choices(case: Callable[..., Any]) -> Callable[..., Any]:
    """A loop can take in a chain of Ifs. An index out of range picks the last branch."""

    def chosen(index: Any, branches: Sequence[Callable[[], Any]], *args: Any, **kwargs: Any) -> Any:
        is_taken_in = is_inlining() and is_in_loop(tf.compat.v1.get_default_graph())
        if not (is_taken_in and tf.is_tensor(index) and 1 < len(branches) <= _MAX_BRANCHES):
            return case(index, branches, *args, **kwargs)

        def from_branch(i: int) -> Any:
            rest = functools.partial(from_branch, i + 1) if branches[i + 2 :] else branches[-1]
            return cond_v2.cond_v2(tf.equal(index, i), branches[i], rest)

        return from_branch(0)

    return chosen


def is_in_loop(graph: Any) -> bool:
    while graph and not isinstance(graph, util.WhileBodyFuncGraph):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def is_within(graph: tf.Graph, root: tf.Graph | None) -> bool:
    """Whether it is the root, or a body or a branch in that at any depth."""
    while graph is not root and isinstance(graph, ControlFlowFuncGraph):
        graph = graph.outer_graph
    return graph is root


def _keeps_shapes(body: Any) -> bool:
    """A gradient's body is traced with the shapes of its first step, which may not last."""
    pairs = zip(body.inputs, body.outputs, strict=True)
    return all(x.dtype == tf.variant or y.shape.is_subtype_of(x.shape) for x, y in pairs)


def replacing(
    loop: Callable[..., Sequence[tf.Tensor]],
    choice: Callable[..., Sequence[tf.Tensor]],
    leave: Callable[[Any, Sequence[tf.Graph]], Any],
) -> Patches:
    """`loop` takes the condition and the body, and `choice` the predicate and the two branches.

    Each also takes a function that makes the op itself. It gives the outputs of the op, or raises
    a Refusal. `leave` then gets the reason and the graphs, which it may change, and gives the
    reason back. For the gradient of an op that was left it gets None.
    """

    def replacing_while(build: Callable[..., Any]) -> Callable[..., Any]:
        def built(loop_vars: Any, cond_graph: Any, body_graph: Any, **options: Any) -> Any:
            def as_usual() -> Any:
                _moved_here(cond_graph, body_graph)
                return build(loop_vars, cond_graph, body_graph, **options)

            if not is_inlining():
                return build(loop_vars, cond_graph, body_graph, **options)
            if isinstance(body_graph, while_v2._WhileBodyGradFuncGraph):
                return _with_reason(leave(None, [body_graph] * _keeps_shapes(body_graph)), as_usual)
            try:
                return loop(
                    Function(cond_graph, loop_vars), Function(body_graph, loop_vars), as_usual
                )
            except Refusal as refusal:
                reason, usual = refusal.args[0], refusal.usual
            return _with_reason(leave(reason, [cond_graph, body_graph]), as_usual, usual)

        return built

    def replacing_if(build: Callable[..., Any]) -> Callable[..., Any]:
        def built(pred: Any, yes: Any, no: Any, *inputs: Any, **options: Any) -> Any:
            def as_usual() -> Any:
                _moved_here(yes, no)
                return build(pred, yes, no, *inputs, **options)

            if not is_inlining() or _is_named(options.get("name") or "", _EITHER, ASSERTION):
                return build(pred, yes, no, *inputs, **options)
            cond_v2._make_indexed_slices_indices_types_match(cond_v2._COND, [yes, no])
            cond_v2._check_same_outputs(cond_v2._COND, [yes, no])
            if options.get("building_gradient", True):
                return _with_reason(leave(None, [yes, no]), as_usual)
            try:
                outputs = choice(
                    pred,
                    Function(yes, inputs[0]),
                    Function(no, inputs[1]),
                    lambda: leaves_of(as_usual()),
                )
            except Refusal as refusal:
                reason, usual = refusal.args[0], refusal.usual
            else:
                structure = cond_v2._get_compatible_structured_output_specs(yes, no)
                return cond_v2._pack_sequence_as(structure, outputs)
            return _with_reason(leave(reason, [yes, no]), as_usual, usual)

        return built

    return Patches(
        (while_v2, "_build_while_op", replacing_while),
        (cond_v2, "_build_cond", replacing_if),
        (cond_v2, "indexed_case", _as_choices),
        (list_ops, "tensor_list_stack", _sparing_lists),
        (list_ops, "tensor_list_get_item", _sparing_reads),
    )
