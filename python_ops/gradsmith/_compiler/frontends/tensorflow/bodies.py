"""Reads the graphs that a While or an If calls into one graph of ours."""

import contextlib
import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import (
    assertions,
    costs,
    folding,
    list_tables,
    sparsity,
)
from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.frontends.tensorflow.draws import Draws
from gradsmith._compiler.frontends.tensorflow.forwarding import is_undifferentiated_identity
from gradsmith._compiler.frontends.tensorflow.importer import Folds, Importer
from gradsmith._compiler.frontends.tensorflow.lengths import Prover
from gradsmith._compiler.frontends.tensorflow.partition import Left, most_ops_in_a_body
from gradsmith._compiler.frontends.tensorflow.tensor_lists import Write
from gradsmith._compiler.frontends.tensorflow.variables import Variables
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.ir import DTYPES, Node
from gradsmith._compiler.graph.primitives.indexing import Gather
from gradsmith._compiler.graph.primitives.pointwise import And
from gradsmith._tf import complex_tensors, control_flow, graphs
from gradsmith._tf.control_flow import Function, Refusal, producer
from gradsmith._tf.pullbacks import Pullback, pullback_of

_NARROW = (tf.uint8, tf.int8, tf.uint16, tf.int16)
_KEEPS_VALUES = ("Cast", "GatherV2", "Identity", "Reshape", "ExpandDims", "Squeeze", "StridedSlice")


def _is_taken_in_by_readers(op: tf.Operation) -> bool:
    gives_bits = not graphs.has_effects(op) and any(y.dtype == tf.uint64 for y in op.outputs)
    return gives_bits or op.type in ("ReadVariableOp", "NoOp")


def _needed_pullback(op: tf.Operation) -> Pullback | None:
    """A gradient op that has no form is derived from the op that it is the gradient of."""
    if not (pullback := pullback_of(op)) or costs.has_own_gradient(pullback.op):
        return None
    return None if op.inputs[0].op.type in TABLE else pullback


def _sources(op: tf.Operation) -> Iterator[tf.Operation]:
    inputs = op.inputs
    if usual := control_flow.usual_case_of(op):
        inputs = [*usual.inputs, usual.unless, *(inputs if usual.changed else ())]
    elif control_flow.is_assertion(op):
        inputs = inputs[:1]
    elif pullback := _needed_pullback(op):
        inputs = [*pullback.op.inputs, *pullback.upstreams.values()]
    return (x.op for x in inputs if tf.is_symbolic_tensor(x) and x.graph is op.graph)


@contextlib.contextmanager
def _blaming(op: tf.Operation) -> Iterator[None]:
    try:
        yield
    except Unsupported as lack:
        raise Refusal(Left(f"holds a {op.type} that {lack}", is_lack=True)) from None


class Inliner:
    def __init__(self, prover: Prover, in_loop: bool) -> None:
        self._folds, self._in_loop = Folds(), in_loop
        self.importer = Importer(self._folds, shape_of=prover.shape_of)
        self.graph = self.importer.tracer.graph
        # The graphs that have been read, and the ops outside them that have been tried.
        self._graphs: list[tf.Graph] = []
        self._tried: set[tf.Operation] = set()
        # For each list that a graph is given, the tensor that it was made of, if any.
        self._lists: dict[Any, tf.Tensor | None] = {}
        # The lists that the importer holds as tensors.
        self._tables: set[Any] = set()
        # Each list that is written, by the `ref()` of the list before that.
        self.writes: dict[Any, Write] = {}
        # What those lists give to the ops that ask for a length or an element.
        self.list_answers: dict[tf.Operation, Node] = {}
        # The narrow integers that a loop only reads, such as labels and pixels, as int32.
        self._widened: dict[Any, Traced] = {}
        self.variables = Variables(self.importer)
        # Once it has these, it takes in stateful draws and assertions too.
        self.draws: Draws | None = None
        self._conditions: list[Node] = []
        # Whether one of those is that no rare branch has been taken.
        self.speculates = False

    def hold_variables_of(self, *functions: Function) -> Variables:
        self.variables = Variables(self.importer, functions)
        return self.variables

    def outer(self, tensor: tf.Tensor) -> tf.Tensor:
        """The same, with the arithmetic on shapes and bounds that has led to it taken in."""
        if not folding.is_small_integer(tensor):
            return tensor
        tensor = producer(tensor)

        def sources(op: tf.Operation) -> Iterator[tf.Operation]:
            inputs = (
                ()
                if op.type in folding.READ_SHAPES
                else filter(folding.is_small_integer, op.inputs)
            )
            return (x.op for x in inputs if x.op not in self._tried)

        for op in graphs.in_order([tensor.op], sources):
            is_plain = op.type in folding.READ_SHAPES or all(
                map(folding.is_small_integer, op.inputs)
            )
            if is_plain and op not in self._tried and not graphs.has_effects(op):
                self._tried.add(op)
                with contextlib.suppress(Unsupported):
                    self.importer.fold(op)
        return tensor

    def node(self, tensor: tf.Tensor) -> Node:
        return self.importer.lift(tensor).node

    def outer_node(self, tensor: tf.Tensor) -> Node:
        return self.node(self.outer(tensor))

    def inline(
        self, function: Function, given: dict[int, Node], results: Sequence[tf.Tensor]
    ) -> None:
        """Its inputs are its arguments, but for those that are `given` by their numbers."""
        graph, importer = function.graph, self.importer
        self._graphs.append(graph)
        ops = graph.get_operations()
        if len(ops) > (limit := most_ops_in_a_body(ops)):
            raise Refusal(Left(f"has {len(ops):,} ops, and the limit is {limit:,}", True))
        for i, (inner, outer) in enumerate(zip(graph.inputs, function.arguments, strict=True)):
            if inner.dtype == tf.variant != outer.dtype:
                self._tables.add(inner.ref())
            if i in given:
                importer.bind(inner, Traced(importer.tracer, given[i]))
            elif outer.dtype == tf.variant:
                self._lists[inner.ref()] = control_flow.rows_of(outer)
            elif inner.dtype in _NARROW and self._in_loop and inner.consumers():
                wide = tf.cast(outer, tf.int32)
                control_flow.note_refusal(wide.op, Left("widens integers for a kernel"))
                self._widened[inner.ref()] = importer.lift(wide)
            else:
                importer.alias(inner, self.outer(outer))

        roots = [x.op for x in results] + [op for op in ops if graphs.has_effects(op)]
        needed = set(graphs.in_order(roots, _sources)) - {x.op for x in graph.inputs}
        ordered = [op for op in graphs.operations(graph) if op in needed]
        differentiated = sparsity.gradient_kinds(ordered, results)
        for op in ordered:
            if is_undifferentiated_identity(op, differentiated):
                for y, x in zip(op.outputs, op.inputs, strict=True):
                    importer.alias(y, x)
            elif not (self._take_effect(op, differentiated) or _is_taken_in_by_readers(op)):
                self._take(op)

    def _take_effect(self, op: tf.Operation, differentiated: Container[object]) -> bool:
        """Tells whether the op has an effect that the kernel can stand for."""
        with _blaming(op):
            if self.variables.take(op):
                return True
            if not self.draws:
                return False
            if self.draws.take(op):
                return True
            holds = assertions.condition_of(op, self.importer, differentiated)
        self._conditions += [] if holds is None else [holds.node]
        return holds is not None

    def with_assertions(
        self, results: Sequence[Node], first: int, had_held: Node
    ) -> tuple[list[Node], Node | None]:
        """Those results, and whether the assertions hold that it has met since the last call."""
        conditions, self._conditions = self._conditions, []
        if not conditions:
            return list(results), None
        results = [*results, functools.reduce(And(), conditions)]
        *results, holds = assertions.with_loops_cut_short(results, first, conditions, had_held)
        return results, holds

    def _take(self, op: tf.Operation) -> None:
        # The test of its lengths becomes part of that for the whole.
        if (usual := control_flow.usual_case_of(op)) and (usual.unless is None or self.draws):
            lift, source = self.importer.lift, usual.kernel.any_graph()
            if usual.unless is not None:
                self._conditions.append((~lift(usual.unless)).node)
                self.speculates = True
            values = self.importer.tracer.inline(source, list(map(lift, usual.inputs)))
            for y, x in zip(op.outputs, op.inputs, strict=True) if usual.changed else ():
                if y.value_index not in usual.changed:
                    self.importer.alias(y, x)
            for i, node in zip(
                usual.changed or range(len(op.outputs)), source.outputs, strict=False
            ):
                self.importer.bind(op.outputs[i], values[node])
            self._tables.update(y.ref() for y in op.outputs if y.dtype == tf.variant)
            return
        if left := control_flow.refusal_of(op):
            raise Refusal(dataclasses.replace(left, reason=f"holds a {op.type} that {left.reason}"))
        if reason := costs.reason_to_leave(op, self._in_loop, control_flow.is_in_loop(op.graph)):
            raise Refusal(Left(f"holds a {op.type} that {reason}"))
        if pullback := _needed_pullback(op):
            self._folds.pullbacks[op] = pullback
        with _blaming(op):
            if list_tables.is_maker(op) or any(x.dtype == tf.variant for x in op.inputs):
                self._on_list(op)
            elif op.inputs and op.inputs[0].ref() in self._widened:
                self._on_widened(op)
            elif op.type != "Const" or folding.is_small(op.outputs[0].shape):
                self.importer.fold(op)

    def _on_widened(self, op: tf.Operation) -> None:
        """Such a value may only be picked from, reshaped and cast, where no width matters."""
        is_to_narrow = op.type == "Cast" and op.outputs[0].dtype.name not in DTYPES
        if op.type not in _KEEPS_VALUES or is_to_narrow:
            raise Unsupported(f"meets the type {op.inputs[0].dtype.name}, which kernels lack")
        (value,) = self.importer.decomposed(op, self._widened[op.inputs[0].ref()])
        if op.type == "Cast":
            self.importer.bind(op.outputs[0], value)
        else:
            self._widened[op.outputs[0].ref()] = value

    def _on_list(self, op: tf.Operation) -> None:
        source = graphs.before_identities(op.inputs[0])
        rows = self._lists.get(source.ref())
        if source.ref() in self._tables or list_tables.is_maker(op):
            self.importer.bind(op.outputs[0], list_tables.result_of(op, self.importer))
            self._tables.add(op.outputs[0].ref())
        elif op.type in ("TensorListGetItem", "TensorListGather") and rows is not None:
            item = Gather(axis=0, batch_dims=0)(self.node(rows), self.node(op.inputs[1]))
            self.importer.bind(op.outputs[0], Traced(self.importer.tracer, item))
        elif op.type == "TensorListSetItem" and self._lists.get(source.ref(), op) is None:
            self.writes[source.ref()] = Write(op, self.node(op.inputs[1]), self.node(op.inputs[2]))
        elif op in self.list_answers:
            self.importer.bind(op.outputs[0], Traced(self.importer.tracer, self.list_answers[op]))
        elif op.type != "Identity":
            raise Unsupported(list_tables.UNFIT)

    def operations(self) -> list[tf.Operation]:
        return [op for graph in self._graphs for op in graph.get_operations()]

    def inputs(self) -> list[tf.Tensor]:
        """What the graph of ours takes, as tensors of the graph around the op."""
        states = self.draws.states if self.draws else {}
        return complex_tensors.split(
            graphs.outer_value(x, self._folds.static.get(x.ref()))
            if tf.is_symbolic_tensor(x) and x.graph in self._graphs
            else states.get(x.ref(), x)
            for x in self.importer.inputs
        )


@contextlib.contextmanager
def inlining(prover: Prover, in_loop: bool) -> Iterator[Inliner]:
    """What cannot be compiled inside it is a Refusal."""
    inliner = Inliner(prover, in_loop)
    try:
        with inliner.importer.tracer.active():
            yield inliner
    except Unsupported as lack:
        raise Refusal(Left(str(lack), is_lack=True)) from None
    except (TypeError, ValueError) as error:
        raise Refusal(Left(f"cannot be compiled here ({error})", is_lack=True)) from None
