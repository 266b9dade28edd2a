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
from gradsmith._compiler.graph.axes import SHORT, known_lengths
from gradsmith._compiler.graph.ir import DTYPES, Node
from gradsmith._compiler.graph.primitives.pointwise import StraightThrough, rounded
from gradsmith._compiler.schedule.costs import COPIED_IN_A_STEP
from gradsmith._tf import control_flow, graphs
from gradsmith._tf.control_flow import Function, Refusal

# For each sparse write, the op that does the same to a tensor.
_SCATTERS = {
    f"ResourceScatter{nd}{name}": f"TensorScatter{name}"
    for nd in ("", "Nd")
    for name in ("Add", "Sub", "Update")
}
_ASSIGN_SLICE = "ResourceStridedSliceAssign"
_ADDITIONS = (*UPDATES, *(name for name in _SCATTERS if not name.endswith("Update")))
_GATHERS = "ResourceGather", "ResourceGatherNd"
_WRITES = (ASSIGN, _ASSIGN_SLICE, *UPDATES, *_SCATTERS)


def _handles(function: Function) -> dict[Any, tf.Tensor]:
    """For the `ref()` of each input that is a variable, its handle outside."""
    pairs = zip(function.graph.inputs, function.arguments, strict=True)
    return {inner.ref(): outer for inner, outer in pairs if inner.dtype == tf.resource}


def _is_unused_read(op: tf.Operation) -> bool:
    return op.type == READ and not op.outputs[0].consumers()


def _sees_values(op: tf.Operation) -> bool:
    return op.type not in (*_ADDITIONS, "Identity") and not _is_unused_read(op)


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
        # Those that have had one at so many places that a later read would need a copy.
        self._unreadable: set[Any] = set()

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
        key = op.type in (READ, *_GATHERS, *_WRITES) and self._keys.get(op.inputs[0].ref())
        if key not in self._values:
            return False
        if key in self._unreadable and op.type not in _WRITES and not _is_unused_read(op):
            raise Refusal(Left("uses a large variable after a sparse update, and would copy it"))
        if graphs.attributes_off_default(op).get("bad_indices_policy"):
            raise Unsupported("has a policy for bad indices")
        if op.type in _WRITES:
            self._values[key] = rounded(self._written(op, key).node)
            return True
        importer, value = self._importer, self._values[key]
        if value.is_floating:  # As in TensorFlow, the gradient of any read is the variable's.
            value = StraightThrough()(importer.lift(self._reads[key]).node, value)
        read = Traced(importer.tracer, value)
        if op.type == "ResourceGatherNd":
            read = gs.gather_nd(read, importer.lift(op.inputs[1]))
        elif op.type == "ResourceGather":
            axis = op.get_attr("batch_dims")
            read = gs.gather(read, importer.lift(op.inputs[1]), axis=axis, batch_dims=axis)
        importer.bind(op.outputs[0], read)
        return True

    def _written(self, op: tf.Operation, key: Any) -> Traced:
        """What the variable holds after the op."""
        held = Traced(self._importer.tracer, self._values[key])
        given = self._importer.lift(op.inputs[-1])
        if op.type in (*_SCATTERS, _ASSIGN_SLICE):
            points = self._points(op, held)
            size = self._scattered[key] = math.prod(self._reads[key].shape)
            count = math.prod(axis.known or math.inf for axis in points.node.shape[:-1])
            self._unreadable.update([key] * (count > SHORT and size > COPIED_IN_A_STEP))
            if not given.ndim or op.type == _ASSIGN_SLICE:
                depth = points.node.shape[-1].known
                given = gs.broadcast_to(given, [*points.shape[:-1], *held.shape[depth:]])
            return TABLE[_SCATTERS.get(op.type, "TensorScatterUpdate")].function(
                held, points, given
            )
        if op.inputs[1].shape != self._reads[key].shape:
            raise Unsupported("assigns a value whose shape may not be the variable's")
        return given if op.type == ASSIGN else TABLE[UPDATES[op.type]].function(held, given)

    def _points(self, op: tf.Operation, held: Traced) -> Traced:
        """Where a sparse write goes, with the coordinates of each place along the last axis."""
        indices = self._importer.lift(op.inputs[1])
        if op.type != _ASSIGN_SLICE:
            return indices if "Nd" in op.type else indices[..., None]
        depth = op.inputs[1].shape[0]
        others = (op.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis"))
        if any(others) or op.get_attr("shrink_axis_mask") != 2**depth - 1:
            raise Unsupported("assigns a slice other than at integers along the first axes")
        pairs = ((indices[i], n) for i, n in enumerate(known_lengths(held.node.shape)[:depth]))
        return gs.stack([gs.where(x < 0, x + n, x) for x, n in pairs])[None]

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
