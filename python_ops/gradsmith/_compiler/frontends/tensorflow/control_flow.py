"""Turns TensorFlow's While and If into kernels, which regions then take in as any other op."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import costs, folding
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.frontends.tensorflow.importer import Folds, Importer
from gradsmith._compiler.frontends.tensorflow.partition import MAX_BODY_OPS, Left
from gradsmith._compiler.frontends.tensorflow.tensor_lists import Write, written_lists
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph import saving, whiles
from gradsmith._compiler.graph.guards import guarded
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.common import equal_shape
from gradsmith._compiler.graph.primitives.control import Loop, copy_nodes, new_step
from gradsmith._compiler.graph.primitives.indexing import Gather
from gradsmith._compiler.graph.primitives.pointwise import Not, Where
from gradsmith._compiler.kernels import GraphKernel
from gradsmith._tf import control_flow, graphs, kernel_op
from gradsmith._tf.control_flow import Function, Refusal, producer


def _is_small_integer(x: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(x) and x.dtype.is_integer and folding.is_small(x.shape)


class _Inliner:
    """Reads the graphs of one While or If into one graph of ours."""

    def __init__(self, in_loop: bool) -> None:
        self._folds, self._in_loop = Folds(), in_loop
        self.importer = Importer(self._folds)
        self.graph = self.importer.tracer.graph
        # The graphs that have been read, and the ops outside them that have been tried.
        self._graphs: list[tf.Graph] = []
        self._tried: set[tf.Operation] = set()
        # For each list that a graph is given, the tensor that it was made of, if any.
        self._lists: dict[Any, tf.Tensor | None] = {}
        # Each list that is written, by the `ref()` of the list before that.
        self.writes: dict[Any, Write] = {}

    def outer(self, tensor: tf.Tensor) -> tf.Tensor:
        """The same, with the arithmetic on shapes and bounds that has led to it taken in."""
        if not _is_small_integer(tensor):
            return tensor
        tensor = producer(tensor)

        def sources(op: tf.Operation) -> Iterator[tf.Operation]:
            inputs = () if op.type in folding.READ_SHAPES else filter(_is_small_integer, op.inputs)
            return (x.op for x in inputs if x.op not in self._tried)

        for op in graphs.in_order([tensor.op], sources):
            is_plain = op.type in folding.READ_SHAPES or all(map(_is_small_integer, op.inputs))
            if is_plain and op not in self._tried and not graphs.has_effects(op):
                self._tried.add(op)
                with contextlib.suppress(Unsupported):
                    self._run(op)
        return tensor

    def node(self, tensor: tf.Tensor) -> Node:
        return self.importer.lift(tensor).node

    def inline(
        self, function: Function, given: dict[int, Node], results: Sequence[tf.Tensor]
    ) -> None:
        """Its inputs are its arguments, but for those that are `given` by their numbers."""
        graph, importer = function.graph, self.importer
        self._graphs.append(graph)
        ops = graph.get_operations()
        if len(ops) > MAX_BODY_OPS:
            raise Refusal(Left(f"has {len(ops):,} ops, and the limit is {MAX_BODY_OPS:,}", True))
        for i, (inner, outer) in enumerate(zip(graph.inputs, function.arguments, strict=True)):
            if i in given:
                importer.bind(inner, Traced(importer.tracer, given[i]))
            elif inner.dtype == tf.variant:
                self._lists[inner.ref()] = control_flow.rows_of(outer)
            else:
                importer.alias(inner, self.outer(outer))

        roots = [x.op for x in results] + [op for op in ops if graphs.has_effects(op)]
        inputs = {x.op for x in graph.inputs}
        for op in graphs.in_order(roots, lambda op: (x.op for x in op.inputs)):
            if op not in inputs and op.type not in ("ReadVariableOp", "NoOp"):
                self._take(op)

    def _take(self, op: tf.Operation) -> None:
        if left := control_flow.refusal_of(op):
            raise Refusal(dataclasses.replace(left, reason=f"holds a {op.type} that {left.reason}"))
        if reason := costs.reason_to_leave(op, self._in_loop):
            raise Refusal(Left(f"holds a {op.type} that {reason}"))
        try:
            if any(x.dtype == tf.variant for x in op.inputs):
                self._on_list(op)
            elif op.type != "Const" or folding.is_small(op.outputs[0].shape):
                self._run(op)
        except Unsupported as lack:
            raise Refusal(Left(f"holds a {op.type} that {lack}", is_lack=True)) from None

    def _run(self, op: tf.Operation) -> None:
        results = self.importer.run(op)
        if all(map(folding.is_static, results)):
            self._folds.static.update(zip((y.ref() for y in op.outputs), results, strict=True))

    def _on_list(self, op: tf.Operation) -> None:
        source = graphs.before_identities(op.inputs[0])
        rows = self._lists.get(source.ref())
        if op.type == "TensorListGetItem" and rows is not None:
            item = Gather(axis=0, batch_dims=0)(self.node(rows), self.node(op.inputs[1]))
            self.importer.bind(op.outputs[0], Traced(self.importer.tracer, item))
        elif op.type == "TensorListSetItem" and self._lists.get(source.ref(), op) is None:
            self.writes[source.ref()] = Write(op, *map(self.node, op.inputs[1:]))
        elif op.type != "Identity":
            raise Unsupported(
                "is compiled for a TensorArray that a step only reads, or writes once"
            )

    def run(self, outputs: Sequence[Node], label: str) -> list[tf.Tensor]:
        if not all(map(self.graph.can_return, outputs)):
            raise Unsupported("has a result whose length depends on values")
        self.graph.outputs = list(outputs)
        self.graph.saved = saving.worth_saving(self.graph)
        inputs = [
            graphs.outer_value(x, self._folds.static.get(x.ref()))
            if tf.is_symbolic_tensor(x) and x.graph in self._graphs
            else x
            for x in self.importer.inputs
        ]
        return kernel_op.run(GraphKernel.of(self.graph), inputs, label)


@contextlib.contextmanager
def _inlining(in_loop: bool) -> Iterator[_Inliner]:
    inliner = _Inliner(in_loop)
    try:
        with inliner.importer.tracer.active():
            yield inliner
    except Unsupported as lack:
        raise Refusal(Left(str(lack), is_lack=True)) from None
    except (TypeError, ValueError) as error:
        raise Refusal(Left(f"cannot be compiled here ({error})", is_lack=True)) from None


def _require_same_shape(first: Node, second: Node, what: str) -> None:
    """A length that is derived could turn out to differ, which TensorFlow allows."""
    for a, b in zip(first.shape, second.shape, strict=False):
        is_open = None in (a.root.length, b.root.length) and a.root is not b.root
        if is_open and (a.root.origin or b.root.origin or (a.length, b.length) != (None, None)):
            raise Unsupported(f"has {what} whose shape may vary")
    equal_shape(first.shape, second.shape, first, second)


def _loop(cond: Function, body: Function) -> list[tf.Tensor]:
    before, after = body.graph.inputs, body.graph.outputs
    changing = [i for i, x in enumerate(before) if graphs.before_identities(after[i]) is not x]
    tensors = [i for i in changing if before[i].dtype != tf.variant]
    lists = [i for i in changing if i not in tensors]
    with _inlining(in_loop=True) as inliner:
        step = new_step(inliner.graph, None)
        initials = [inliner.node(inliner.outer(body.arguments[i])) for i in tensors]
        states = dict(zip(tensors, whiles.new_states(step, initials), strict=True))
        inliner.inline(cond, states, cond.graph.outputs)
        inliner.inline(body, states, [after[i] for i in changing])
        nexts = {state: inliner.node(after[i]) for i, state in states.items()}
        for state, value in nexts.items():
            _require_same_shape(state, value, "a state")
        draft = whiles.Draft(step, nexts, inliner.node(*cond.graph.outputs))

        if lists:
            writes = [inliner.writes.get(before[i].ref()) for i in lists]
            ends = [graphs.before_identities(after[i]).op for i in lists]
            if [write and write.op for write in writes] != ends:
                raise Unsupported("hands on a TensorArray other than by writing to it")
            given = [body.arguments[i] for i in lists]
            finals, rows = written_lists(
                draft, writes, given, lambda x: inliner.node(inliner.outer(x))
            )
        else:
            finals, rows = whiles.finals_of(draft), []
        # The first is a counter of TensorFlow's own, which nothing reads.
        results = inliner.run([*finals[1:], *rows], costs.LOOP)

    outputs = list(body.arguments)
    for i, result in zip([*tensors[1:], *lists], results, strict=True):
        outputs[i] = control_flow.list_of(result) if i in lists else result
    return outputs


def _choice(predicate: tf.Tensor, yes: Function, no: Function) -> list[tf.Tensor]:
    with _inlining(in_loop=False) as inliner:
        graph, is_yes = inliner.graph, inliner.node(predicate)
        first_new = len(graph.nodes)
        for branch in (yes, no):
            inliner.inline(branch, {}, branch.graph.outputs)
        sides = [list(map(inliner.node, branch.graph.outputs)) for branch in (yes, no)]
        is_large = not control_flow.is_in_loop() and any(
            graph.is_product(x.shape) for x in graph.nodes
        )
        if is_large or any(isinstance(node.primitive, Loop) for node in graph.nodes):
            raise Refusal(Left("has a branch that takes too long to run in vain"))
        if _may_guard_a_shape(predicate, graph.inputs):
            raise Refusal(Left("may keep a branch from shapes that it cannot take"))

        for side, counts in zip(sides, (is_yes, Not()(is_yes)), strict=True):
            own = [x for x in graph.needed(side) if x.number >= first_new and x.operands]
            copies = copy_nodes(own, {}, guarded(counts))
            side[:] = [copies.get(x, x) for x in side]
        for a, b in zip(*sides, strict=True):
            _require_same_shape(a, b, "a result")
        return inliner.run(
            [Where()(is_yes, a, b) for a, b in zip(*sides, strict=True)], costs.CHOICE
        )


def _may_guard_a_shape(predicate: tf.Tensor, inputs: Sequence[Node]) -> bool:
    """As `tf.cond(tf.size(x) > 0, lambda: x[0], ...)` does."""
    unknown = [axis.root for x in inputs for axis in x.shape if axis.length is None]

    def scalar_sources(op: tf.Operation) -> Iterator[tf.Operation]:
        return (x.op for x in op.inputs if not x.dtype.is_floating)

    ops = (
        graphs.in_order([predicate.op], scalar_sources) if tf.is_symbolic_tensor(predicate) else []
    )
    reads_shapes = any(op.type in folding.READ_SHAPES for op in ops)
    # In a loop, a branch that reads a row is not there to keep from an empty tensor.
    least = int(control_flow.is_in_loop())
    return any(reads_shapes or axis.least > least for axis in unknown)


converted = control_flow.replacing(_loop, _choice)
