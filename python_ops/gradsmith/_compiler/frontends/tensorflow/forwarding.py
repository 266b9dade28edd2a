"""Computes what a variable holds after an assignment, so that a read of it need not wait.

    a = read(m)                          a = read(m)
    assign_add(m, d)            ->       assign_add(m, d)
    assign_sub(w, f(read(m)))            assign_sub(w, f(a + d))

An optimizer's whole update is then one formula of the old values, which fuses with the gradients.
The assignments stay as they are, in TensorFlow's order, and after the kernel. A custom gradient
that nothing differentiates, such as an optimizer puts around its gradients, is passed by too.
"""

from collections.abc import Container, Sequence

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import sparsity
from gradsmith._tf import graphs
from gradsmith._tf.library import DRAWS
from gradsmith._tf.swaps import SWAP

READ, ASSIGN = "ReadVariableOp", "AssignVariableOp"
UPDATES = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}


def _captured_variables(graph: tf.Graph) -> set[object]:
    """The `ref()`s of its handles that surely differ. An argument may be any of those."""
    captures = [pair for pair in getattr(graph, "captures", ()) if pair[1].dtype == tf.resource]
    outside = _captured_variables(graph.outer_graph) if captures else set()
    return {
        inner.ref()
        for outer, inner in captures
        if not tf.is_symbolic_tensor(outer) or outer.ref() in outside
    }


def _may_change_variables(op: tf.Operation) -> bool:
    is_draw = op.type.startswith(DRAWS)
    return graphs.has_effects(op) and not is_draw and op.type not in ("Assert", "VariableShape")


def is_undifferentiated_identity(op: tf.Operation, differentiated: Container[object]) -> bool:
    return op.type == "IdentityN" and not any(y.ref() in differentiated for y in op.outputs)


def forward_values(graph: tf.Graph, outputs: Sequence[tf.Tensor]) -> None:
    """Only values that the outputs give no gradient may come by another way."""
    ops = graphs.operations(graph)
    differentiated = sparsity.gradient_kinds(ops, outputs)
    for op in ops:
        if is_undifferentiated_identity(op, differentiated) and not op.control_inputs:
            for y, x in zip(op.outputs, op.inputs, strict=True):
                _hand_over(y, x)
    _forward_assignments(ops, _captured_variables(graph), differentiated)


def _forward_assignments(
    ops: Sequence[tf.Operation], variables: Container[object], differentiated: Container[object]
) -> None:
    def variable_of(op: tf.Operation) -> object:
        """The one that it reads or assigns as a whole, if any."""
        is_plain = op.type in (READ, ASSIGN, SWAP, *UPDATES) and op.inputs[0].ref() in variables
        return op.inputs[0].ref() if is_plain else None

    # For each variable, its latest known value and the updates since.
    known: dict[object, tuple[tf.Tensor, list[tf.Operation]]] = {}
    for op in ops:
        if (variable := variable_of(op)) is None:
            if _may_change_variables(op):
                known.clear()
        elif any(variable_of(x) != variable for x in op.control_inputs):
            known.pop(variable, None)  # What follows must wait too, as for an assertion.
        elif op.type in (ASSIGN, SWAP):
            known[variable] = op.inputs[-1], []
        elif op.type != READ:
            if variable in known:
                known[variable][1].append(op)
        elif variable in known and op.outputs[0].ref() not in differentiated:
            known[variable] = _forwarded(op.outputs[0], *known[variable]), []
        else:
            known[variable] = op.outputs[0], []


def _forwarded(read: tf.Tensor, value: tf.Tensor, updates: Sequence[tf.Operation]) -> tf.Tensor:
    """What the readers of `read` now get."""
    operands = [value, *(update.inputs[1] for update in updates)]
    if not read.shape.is_fully_defined() or any(x.shape != read.shape for x in operands):
        return read
    with tf.device(read.device):
        for update in updates:
            value = getattr(tf.raw_ops, UPDATES[update.type])(x=value, y=update.inputs[1])
    _hand_over(read, value)
    return value


def _hand_over(old: tf.Tensor, new: tf.Tensor) -> None:
    # The gradient of an If fails if that has one tensor for two of its inputs.
    with tf.device(old.device):
        own = tf.identity(new)
    for op in old.consumers():
        given = new if op.type == SWAP else own  # A swap must not be handed a kernel's copy.
        graphs.rewire(op, [given if x is old else x for x in op.inputs], op.control_inputs)
