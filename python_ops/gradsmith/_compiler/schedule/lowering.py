"""Lowers a graph to statements, which fill buffers with scalar expressions.

    v0 = x0[:, None]
    v1 = Multiply(v0, x1)              ->      for i0 in n0, i1 in n1:
    v2 = ReduceSum(v1, axes=(1,))                  out0[i0] += Multiply(in0[i0], in1[i1])
    return v2[:, 0]

Each output asks its primitive for one element, which asks its operands, and so on down to the
inputs. So all between two reductions is fused, and `v1` is never stored.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from gradsmith._compiler.graph.builder import MAX_EXPRESSIONS, TooLong
from gradsmith._compiler.graph.decisions import is_summed_once
from gradsmith._compiler.graph.ir import Graph, Input, Node, Position
from gradsmith._compiler.graph.primitives.common import ByRoutine
from gradsmith._compiler.graph.primitives.control import Result
from gradsmith._compiler.graph.primitives.matrices import is_in_registers, is_on_large_matrices
from gradsmith._compiler.graph.primitives.movement import Regroup
from gradsmith._compiler.graph.scalars import pin
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.contractions import Contractions
from gradsmith._compiler.schedule.control import Loops
from gradsmith._compiler.schedule.precision import in_own_type
from gradsmith._compiler.schedule.products import Products
from gradsmith._compiler.schedule.reductions import element, simpler_searches
from gradsmith._compiler.schedule.reuse import worth_storing
from gradsmith._compiler.schedule.statements import Buffer, Entry, Lowered, Routine, Statement
from gradsmith._compiler.schedule.storage import Body, Steps, Storage


def lower(
    graph: Graph, wanted: Sequence[bool], stored: set[int], gpu: bool = False, unrolls: bool = True
) -> Lowered:
    """`wanted` tells which of its outputs and saved values to compute."""
    nodes = graph.needed()
    budget = costs.BUDGET + costs.BUDGET_FOR_EACH_NODE * len(nodes)
    if any(isinstance(node.primitive, Result) or is_in_registers(node) for node in nodes):
        budget += costs.BUDGET_FOR_ITEMS
    for max_unrolled in costs.UNROLLED_ELEMENTS if unrolls else ():
        lowering = _Lowering(graph, stored, gpu, max_unrolled)
        lowering.builder.budget = budget
        with contextlib.suppress(TooLong):
            lowered = lowering.run(wanted)
            lowered.builder.budget = MAX_EXPRESSIONS
            return lowered
    return _Lowering(graph, stored, gpu, costs.ALWAYS_UNROLLED).run(wanted)


class _Lowering(Storage):
    def run(self, wanted: Sequence[bool]) -> Lowered:
        inputs = [self.buffers[node][0] for node in self.graph.inputs]
        outputs = [
            *map(self.buffer_as, self.graph.outputs),
            *map(
                Buffer, self.graph.saved_types(), (self.extents(x.shape) for x in self.graph.saved)
            ),
        ]
        results = self.graph.outputs + self.graph.saved
        roots = list(itertools.compress(results, wanted))
        readers, self._size = self.graph.readers(roots), len(self.graph.nodes)
        self._products = Products(self, readers, roots)
        self._contractions = Contractions(self, readers, roots, self._products)
        factors = self._products.factors | self._contractions.factors
        solved = (x for node in filter(is_on_large_matrices, readers) for x in node.operands)
        factors |= {self._products.copied(x)[-1] for x in solved}
        self._loops = Loops(self, readers, roots, self._products)
        self._reused = worth_storing(self, roots, factors)
        self._simpler = simpler_searches(readers, roots)
        for node, buffer, is_wanted in zip(results, outputs, wanted, strict=True):
            if is_wanted:
                self._drive(self._fill_output(node, buffer, inputs))
            else:
                buffer.extents = (0,)
        return Lowered(
            self.builder,
            self.space,
            self.compute_type,
            self.gpu,
            inputs,
            outputs,
            [*self.statements],
            self.pairs,
        )

    def _drive(self, steps: Steps) -> None:
        """Answers each request for an element, with a stack in place of recursion."""
        stack: list[tuple[Any, Steps, Body]] = [(None, steps, self.body)]
        answer: Any = None
        while stack:
            key, steps, self.body = stack.pop()
            try:
                node, index = steps.send(answer)
            except StopIteration as done:
                answer = self.body.elements[key] = done.value
                continue
            stack.append((key, steps, self.body))
            # Some primitives are lowered as others, which are added to the graph on the way.
            if (
                node.number >= self._size
                and key
                and key[0] in self.pinned
                and not is_summed_once(key[0])
            ):
                self.pinned.add(node)
            self.body = self.home(node)
            # Broadcasting: an operand takes the last entries of the index, where it is not 1 long.
            entries = zip(index[len(index) - len(node.shape) :], node.shape, strict=True)
            zero = self.builder.constant(0)
            index = tuple(zero if self.space.extent(axis) == 1 else i for i, axis in entries)
            if answer := self.body.elements.get((node, index)):
                continue
            if isinstance(node.primitive, Input):
                answer = self.body.elements[node, index] = self.read(node, index)
            elif node in self.body.given:
                answer = self.body.elements[node, index] = self.body.given[node](index)
            else:
                stack.append(((node, index), self._element(node, index), self.body))

    def _element(self, node: Node, index: Position) -> Steps:
        if self.space.measured:
            yield from self._loops.measure(node.shape)
        has_own_buffer = (
            isinstance(node.primitive, Result)
            or node in self._products.sums
            or node in self._contractions.nodes
            or is_on_large_matrices(node)
        )
        if has_own_buffer or node not in self._reused:
            return (yield from self._computed(node, index))
        if node not in self.buffers:
            store = (
                self.store_flat if self._products.sums or self._contractions.nodes else self.store
            )
            yield from store(node, functools.partial(self._computed, node))
        return self.read(node, index)

    def _computed(self, node: Node, index: Position) -> Steps:
        if isinstance(node.primitive, Result):
            value = yield from self._loops.result(node, index)
        elif node in self._products.sums:
            value = yield from self._products.element(node, index)
        elif node in self._contractions.nodes:
            value = yield from self._contractions.element(node, index)
        elif node in self._simpler:
            value = yield self._simpler[node], index
        elif isinstance(node.primitive, ByRoutine):
            value = yield from self._by_routine(node.primitive, node, index)
        else:
            value = yield from element(self, node, index)
        value = in_own_type(self.builder, node, value, self.compute_type)
        if node in self.pinned:
            pin(value)
        return value

    def _by_routine(self, routine: ByRoutine, node: Node, index: Position) -> Steps:
        if node not in self.buffers:
            result, read, operands = self.temporary(node), node.operands[routine.reads], []
            for x in read:
                operands.append((yield from self._products.buffer_of(x)))
            shapes = [self.extents(x.shape) or (1,) for x in (node, *read)]
            self.statements.append(
                Routine(routine.routine, routine.transposed, result, operands, shapes)
            )
            self.buffers[node] = [result]
        return self.read(node, index)

    def _fill_output(self, node: Node, buffer: Buffer, inputs: list[Buffer]) -> Steps:
        b = self.builder
        while isinstance(node.primitive, Regroup):  # Which leaves each element in its place.
            node = node.operands[0]
        flat, view = (yield from self.flat(node)), self.temporary(node)
        view.dtype, view.alias = buffer.dtype, buffer
        cover = self.space.cover(view.extents, by_parts=node in self.space.joined)
        loops, indices = ((flat[0],), [flat[1]]) if flat else cover
        entries = []
        for index in indices:
            value = yield node, index
            if buffer.dtype == "int32":
                value = b.make("integer", "int", value, data="Narrow")
            entries.append(self.entry(view, index, value))

        def copied(entry: Entry) -> Buffer | None:
            index, value, _ = entry
            if value.op != "load":
                return None
            offset = b.ravel(value.args[0].args, value.data.extents)
            return value.data if offset is b.ravel(index.args, view.extents) else None

        # An output that only copies a temporary takes the place of that.
        sources = set(map(copied, entries))
        source = sources.pop() if len(sources) == 1 else None
        if (
            source
            and not source.alias
            and source not in inputs
            and source.dtype == buffer.dtype
            and b.length(*source.extents) is b.length(*view.extents)
        ):
            source.alias = buffer
        elif entries:
            self.statements.append(Statement("store", view, loops, entries))
