"""The variables that a loop or a choice assigns, as values that its kernel takes and gives.

    while i < n:                          s = read(v)
        assign_add(v, f(read(v)))   ->    while i < n: s = s + f(s)
                                          assign(v, s)

So a loop that fails, or is interrupted, leaves its variables as they were before it. One that is
only added to gets its sum by one `assign_add`, so that other threads may add to it meanwhile.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.frontends.tensorflow.forwarding import ASSIGN, READ, UPDATES
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.ir import DTYPES, Node
from gradsmith._compiler.graph.primitives.pointwise import StraightThrough, rounded
from gradsmith._tf import control_flow, graphs
from gradsmith._tf.control_flow import Function


def _handles(function: Function) -> dict[Any, tf.Tensor]:
    """For the `ref()` of each input that is a variable, its handle outside."""
    pairs = zip(function.graph.inputs, function.arguments, strict=True)
    return {inner.ref(): outer for inner, outer in pairs if inner.dtype == tf.resource}


def _sees_values(op: tf.Operation) -> bool:
    is_unused = op.type == READ and not op.outputs[0].consumers()
    return op.type not in (*UPDATES, "Identity") and not is_unused


class Variables:
    """With no `functions`, or if two of their variables might be the same one, it holds none."""

    def __init__(self, importer: Importer, functions: Sequence[Function] = ()) -> None:
        self._importer = importer
        given = {ref: x for function in functions for ref, x in _handles(function).items()}
        found = {ref: control_flow.eager_source(x) for ref, x in given.items()}
        # By the `ref()` of a handle in any of the functions, that of the variable's own.
        self._keys = {ref: x.ref() for ref, x in found.items() if x is not None}
        self._handles: dict[Any, tf.Tensor] = {}
        self._reads: dict[Any, tf.Tensor] = {}
        for function in functions if len(self._keys) == len(given) else ():
            for op in function.graph.get_operations():
                key = op.type in (ASSIGN, *UPDATES) and self._keys.get(op.inputs[0].ref())
                if key and key not in self._handles and op.inputs[1].dtype.name in DTYPES:
                    handle = self._handles[key] = given[op.inputs[0].ref()]
                    self._reads[key] = graphs.read_variable(
                        handle, op.inputs[1].dtype, function.graph
                    )
        if not all(x.shape.is_fully_defined() for x in self._reads.values()):
            raise Unsupported("assigns a variable whose shape may change")
        ops = (op for function in functions for op in function.graph.get_operations())
        used = (graphs.before_identities(x) for op in ops if _sees_values(op) for x in op.inputs)
        # The variables that are only added to.
        self._tallies = self._handles.keys() - {self._keys.get(x.ref()) for x in used}
        self.initials = [importer.lift(x).node for x in self._starts()]
        self.values = self.initials

    def _starts(self) -> list[tf.Tensor]:
        return [tf.zeros_like(x) if key in self._tallies else x for key, x in self._reads.items()]

    @property
    def size(self) -> int:
        return sum(math.prod(x.shape) for x in self._reads.values())

    @property
    def values(self) -> list[Node]:
        """What each holds after the ops that have been taken."""
        return list(self._values.values())

    @values.setter
    def values(self, nodes: Sequence[Node]) -> None:
        self._values = dict(zip(self._handles, nodes, strict=True))

    def take(self, op: tf.Operation) -> bool:
        """Tells whether the op reads or assigns one of them."""
        key = op.type in (READ, ASSIGN, *UPDATES) and self._keys.get(op.inputs[0].ref())
        if key not in self._values:
            return False
        importer, value = self._importer, self._values[key]
        if op.type == READ:
            # As in TensorFlow, the gradient of any read is the variable's.
            read = StraightThrough()(importer.lift(self._reads[key]).node, value)
            importer.bind(
                op.outputs[0], Traced(importer.tracer, read if value.is_floating else value)
            )
        elif op.inputs[1].shape != self._reads[key].shape:
            raise Unsupported("assigns a value whose shape may not be the variable's")
        elif op.type == ASSIGN:
            self._values[key] = importer.lift(op.inputs[1]).node
        else:
            update: Callable[..., Traced] = TABLE[UPDATES[op.type]].function
            changed = update(Traced(importer.tracer, value), importer.lift(op.inputs[1]))
            self._values[key] = rounded(changed.node)
        return True

    def read(self) -> list[tf.Tensor]:
        """What to `assign` so that they stay as they are at this point of the current graph."""
        return [
            start if key in self._tallies else graphs.read_variable(handle, start.dtype)
            for (key, handle), start in zip(self._handles.items(), self._starts(), strict=True)
        ]

    def assign(self, results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Assigns the last results, and gives the others."""
        count = len(results) - len(self._handles)
        for (key, handle), value in zip(self._handles.items(), results[count:], strict=True):
            write = "AssignAddVariableOp" if key in self._tallies else ASSIGN
            getattr(tf.raw_ops, write)(resource=handle, value=value)
        return list(results[:count])
