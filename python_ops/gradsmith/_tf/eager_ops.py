"""Runs a graph that is little more than one kernel op by op, on the caller's thread.

TensorFlow hands every function to another thread, and waking that takes as long as several ops do.
"""

import tensorflow as tf

from gradsmith._tf import graphs
from gradsmith._tf.library import PREFIX

# The first kind needs no work at a call, and the second moves no data.
_PASSIVE = ("Placeholder", "Const", "Identity", "NoOp")
_VIEWS = ("ReadVariableOp", "Reshape", "ExpandDims", "Squeeze", "StopGradient")
_MAX_OPS = 4


class EagerOps:
    """Values are numbered: the graph's inputs, its constants, and then each op's outputs."""

    def __init__(
        self, graph: tf.Graph, constants: list[tf.Tensor], ops: list[tf.Operation]
    ) -> None:
        given = [*graph.inputs, *constants]
        values = [*given, *(y for op in ops for y in op.outputs)]
        numbers = {x.ref(): number for number, x in enumerate(values)}

        def number_of(x: tf.Tensor) -> int:
            return numbers[x.ref()] if x.ref() in numbers else number_of(*x.op.inputs)

        self._constants = [tf.constant(tf.get_static_value(x), x.dtype) for x in constants]
        operands = [list(map(number_of, op.inputs)) for op in ops]
        outputs = list(map(number_of, graph.outputs))
        read = set(outputs).union(*operands)
        self._steps = []
        for op, own in zip(ops, operands, strict=True):
            # So that a kernel runs the very code that it runs in the function.
            unread = [y.value_index for y in op.outputs if number_of(y) not in read]
            self._steps.append((graphs.eager_form(op, unread=unread), own))
        # Each result is a tensor of its own, or a later tape would take it for another.
        self._outputs = [(n, n < len(given) or outputs.count(n) > 1) for n in outputs]

    @staticmethod
    def suits(graph: tf.Graph) -> bool:
        if len(graph.control_outputs) > _MAX_OPS:  # Which spares a walk through a large graph.
            return False
        types = [op.type for op in graphs.live_operations(graph) if op.type not in _PASSIVE]
        work = [name for name in types if name not in _VIEWS]
        return len(types) <= _MAX_OPS and work in ([], [PREFIX + "Kernel"])

    @staticmethod
    def of(graph: tf.Graph) -> "EagerOps | None":
        """None for a graph that is better run as a function."""
        if not EagerOps.suits(graph):
            return None
        live = graphs.live_operations(graph)
        ops = [op for op in live if op.type not in _PASSIVE]
        return EagerOps(graph, [op.outputs[0] for op in live if op.type == "Const"], ops)

    def __call__(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        values = inputs + self._constants
        for run, operands in self._steps:
            values += run([values[number] for number in operands])
        return [
            values[n]._copy_nograd() if is_shared else values[n] for n, is_shared in self._outputs
        ]
