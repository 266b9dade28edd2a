"""The variables that a loop or a choice assigns, as values that its kernel takes and gives.

    while i < n:                          s = read(v)
        assign_add(v, f(read(v)))   ->    while i < n: s = s + f(s)
                                          assign(v, s)

So a loop that fails, or is interrupted, leaves its variables as they were before it. One that is
only added to gets its sum by one `assign_add`, so that other threads may add to it meanwhile.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported, gs
from gradsmith._compiler.frontends.tensorflow.forwarding import ASSIGN, READ, UPDATES
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tensorflow.partition import Left
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.ir import DTYPES, Node
from gradsmith._compiler.graph.primitives.pointwise import StraightThrough, rounded
from gradsmith._compiler.schedule.costs import COPIED_IN_A_STEP
from gradsmith._tf import control_flow, graphs
from gradsmith._tf.control_flow import Function, Refusal

_SCATTERS = {"ResourceScatterAdd": 1, "ResourceScatterSub": -1}
_GATHER, _WRITES = "ResourceGather", (ASSIGN, *UPDATES, *_SCATTERS)


def _handles(function: Function) -> dict[Any, tf.Tensor]:
    """For the `ref()` of each input that is a variable, its handle outside."""
    pairs = zip(function.graph.inputs, function.arguments, strict=True)
    return {inner.ref(): outer for inner, outer in pairs if inner.dtype == tf.resource}


def _is_unused_read(op: tf.Operation) -> bool:
    return op.type == READ and not op.outputs[0].consumers()


def _sees_values(op: tf.Operation) -> bool:
    return op.type not in (*UPDATES, *_SCATTERS, "Identity") and not _is_unused_read(op)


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
                key = op.type in _WRITES and self._keys.get(op.inputs[0].ref())
                if key and key not in self._handles and op.inputs[-1].dtype.name in DTYPES:
                    handle = self._handles[key] = given[op.inputs[0].ref()]
                    self._reads[key] = graphs.read_variable(
                        handle, op.inputs[-1].dtype, function.graph
                    )
        if not all(x.shape.is_fully_defined() for x in self._reads.values()):
            raise Unsupported("assigns a variable whose shape may change")
        ops = (op for function in functions for op in function.graph.get_operations())
        used = (graphs.before_identities(x) for op in ops if _sees_values(op) for x in op.inputs)
        # The variables that are only added to.
        self._tallies = self._handles.keys() - {self._keys.get(x.ref()) for x in used}
        self.initials = [importer.lift(x).node for x in self._starts()]
        self.values = self.initials
        # The sizes of those that have had a sparse update.
        self._scattered: dict[Any, int] = {}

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

    def require_worth_copying(self, steps: int) -> None:
        """A kernel copies a variable once a call, where TensorFlow's sparse update never does."""
        if sum(self._scattered.values()) > steps * COPIED_IN_A_STEP:
            raise Refusal(Left("updates a few rows of a variable that is too large to copy"))

    def take(self, op: tf.Operation) -> bool:
        """Tells whether the op reads or assigns one of them."""
        key = op.type in (READ, _GATHER, *_WRITES) and self._keys.get(op.inputs[0].ref())
        if key not in self._values:
            return False
        if self._scattered.get(key, 0) > COPIED_IN_A_STEP and not _is_unused_read(op):
            raise Refusal(Left("uses a large variable after a sparse update, and would copy it"))
        if op.type in _WRITES:
            self._values[key] = rounded(self._written(op, key).node)
            return True
        importer, value = self._importer, self._values[key]
        if value.is_floating:  # As in TensorFlow, the gradient of any read is the variable's.
            value = StraightThrough()(importer.lift(self._reads[key]).node, value)
        read = Traced(importer.tracer, value)
        if op.type == _GATHER:
            axis = op.get_attr("batch_dims")
            read = gs.gather(read, importer.lift(op.inputs[1]), axis=axis, batch_dims=axis)
        importer.bind(op.outputs[0], read)
        return True

    def _written(self, op: tf.Operation, key: Any) -> Traced:
        """What the variable holds after the op."""
        held = Traced(self._importer.tracer, self._values[key])
        *rows, given = map(self._importer.lift, op.inputs[1:])
        if op.type in _SCATTERS:
            self._scattered[key] = math.prod(self._reads[key].shape)
            if not given.ndim:
                given = gs.broadcast_to(given, [*rows[0].shape, *held.shape[1:]])
            return TABLE["TensorScatterAdd"].function(
                held, rows[0][..., None], _SCATTERS[op.type] * given
            )
        if op.inputs[1].shape != self._reads[key].shape:
            raise Unsupported("assigns a value whose shape may not be the variable's")
        return given if op.type == ASSIGN else TABLE[UPDATES[op.type]].function(held, given)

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
