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

_READ, _ASSIGN = "ReadVariableOp", "AssignVariableOp"
_UPDATES = {"AssignAddVariableOp": tf.add, "AssignSubVariableOp": tf.subtract}


def _handle_of(op: tf.Operation) -> tf.Tensor | None:
    """The variable that it reads or assigns as a whole, if the graph was given that."""
    if op.type not in (_READ, _ASSIGN, *_UPDATES):
        return None
    return op.inputs[0] if op.inputs[0].op.type == "Placeholder" else None


def _may_change_variables(op: tf.Operation) -> bool:
    is_harmless = op.type.startswith("Random") or op.type in ("Assert", "VariableShape")
    return graphs.has_effects(op) and not is_harmless


def forward_values(graph: tf.Graph, outputs: Sequence[tf.Tensor]) -> None:
    """Only values that the outputs give no gradient may come by another way."""
    ops = graphs.operations(graph)
    differentiated = sparsity.gradient_kinds(ops, outputs)
    for op in (op for op in ops if op.type == "IdentityN" and not op.control_inputs):
        if not any(y.ref() in differentiated for y in op.outputs):
            for y, x in zip(op.outputs, op.inputs, strict=True):
                graphs.replace_for_readers(y, x)
    _forward_assignments(ops, differentiated)


def _forward_assignments(ops: Sequence[tf.Operation], differentiated: Container[object]) -> None:
    # For each variable, its latest known value and the updates since.
    known: dict[object, tuple[tf.Tensor, list[tf.Operation]]] = {}
    for op in ops:
        if (handle := _handle_of(op)) is None:
            if _may_change_variables(op):
                known.clear()
        elif op.type == _ASSIGN:
            known[handle.ref()] = op.inputs[1], []
        elif op.type != _READ:
            if handle.ref() in known:
                known[handle.ref()][1].append(op)
        else:
            (read,), (value, updates) = op.outputs, known.get(handle.ref(), (op.outputs[0], []))
            operands = [value, *(update.inputs[1] for update in updates)]
            if (
                read.ref() in differentiated
                or not read.shape.is_fully_defined()
                or any(x.shape != read.shape for x in operands)
                or any(_handle_of(x) is not handle for x in op.control_inputs)
            ):
                value, updates = read, []
            with tf.device(op.device):
                for update in updates:
                    value = _UPDATES[update.type](value, update.inputs[1])
            graphs.replace_for_readers(read, value)
            known[handle.ref()] = value, []
