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

from gradsmith._compiler.graph.ir import Graph, Input, Node, Position
from gradsmith._compiler.graph.primitives.movement import Regroup
from gradsmith._compiler.graph.scalars import MAX_EXPRESSIONS, Expr, TooLong
from gradsmith._compiler.schedule.reductions import element
from gradsmith._compiler.schedule.reuse import worth_storing
from gradsmith._compiler.schedule.statements import Buffer, Lowered, Statement
from gradsmith._compiler.schedule.storage import Steps, Storage

# Short axes multiply when they are unrolled, and the compiler's time with them. So ever fewer
# elements of a tensor are, until the expressions stay within a budget.
_UNROLLED_ELEMENTS = (256, 16, 4)
_BUDGET, _BUDGET_FOR_EACH_NODE = 1000, 8


def lower(
    graph: Graph, wanted: Sequence[bool], stored: set[int], keeps_halves: bool = False
) -> Lowered:
    """`wanted` tells which of its outputs and saved values to compute."""
    *generous, least = _UNROLLED_ELEMENTS
    for max_unrolled in generous:
        lowering = _Lowering(graph, stored, keeps_halves, max_unrolled)
        lowering.builder.budget = _BUDGET + _BUDGET_FOR_EACH_NODE * len(graph.needed())
        with contextlib.suppress(TooLong):
            lowered = lowering.run(wanted)
            lowered.builder.budget = MAX_EXPRESSIONS
            return lowered
    return _Lowering(graph, stored, keeps_halves, least).run(wanted)


class _Lowering(Storage):
    def __init__(
        self, graph: Graph, stored: set[int], keeps_halves: bool, max_unrolled: int
    ) -> None:
        super().__init__(graph, stored, keeps_halves, max_unrolled)
        self._elements: dict[tuple[Node, Position], Expr] = {}
        self._reused: set[Node] = set()

    def run(self, wanted: Sequence[bool]) -> Lowered:
        inputs = [self.buffers[node][0] for node in self.graph.inputs]
        outputs = [
            *map(self.buffer_as, self.graph.outputs),
            *map(self.temporary, self.graph.saved),
        ]
        results = self.graph.outputs + self.graph.saved
        self._reused = worth_storing(
            self.graph, self.space, list(itertools.compress(results, wanted))
        )
        for node, buffer, is_wanted in zip(results, outputs, wanted, strict=True):
            if is_wanted:
                self._drive(self._fill_output(node, buffer, inputs))
            else:
                buffer.extents = (0,)
        lengths = self.space.bounds, self.space.rules
        return Lowered(self.builder, self.compute_type, *lengths, inputs, outputs, self.statements)

    def _drive(self, steps: Steps) -> None:
        """Answers each request for an element, with a stack in place of recursion."""
        stack: list[tuple[Any, Steps]] = [(None, steps)]
        answer: Any = None
        while stack:
            try:
                node, index = stack[-1][1].send(answer)
            except StopIteration as done:
                answer = self._elements[stack.pop()[0]] = done.value
                continue
            # Broadcasting: an operand takes the last entries of the index, where it is not 1 long.
            entries = zip(index[len(index) - len(node.shape) :], node.shape, strict=True)
            zero = self.builder.constant(0)
            index = tuple(zero if self.space.extent(axis) == 1 else i for i, axis in entries)
            answer = self._elements.get((node, index))
            if answer is None and isinstance(node.primitive, Input):
                answer = self.read(node, index)
            elif answer is None:
                stack.append(((node, index), self._element(node, index)))

    def _element(self, node: Node, index: Position) -> Steps:
        if node not in self._reused:
            return (yield from element(self, node, index))
        if node not in self.buffers:
            yield from self.store(node, functools.partial(element, self, node))
        return self.read(node, index)

    def _fill_output(self, node: Node, buffer: Buffer, inputs: list[Buffer]) -> Steps:
        b = self.builder
        while isinstance(node.primitive, Regroup):  # Which leaves each element in its place.
            node = node.operands[0]
        flat, shaped = (yield from self.flat(node)), self.temporary(node)
        loops, indices = ((flat[0],), [flat[1]]) if flat else self.space.cover(shaped.extents)
        entries = []
        for index in indices:
            value = yield node, index
            if buffer.dtype == "int32":
                value = b.make("integer", "int", value, data="Narrow")
            entries.append(self.entry(shaped, index, value))

        # An output that only copies a temporary takes the place of that.
        sources = {
            e.value.data if e.value.op == "load" and e.value.args[0] is e.offset else None
            for e in entries
        }
        source = sources.pop() if len(sources) == 1 else None
        if (
            source
            and not source.alias
            and source not in inputs
            and source.dtype == buffer.dtype
            and b.length(*source.extents) is b.length(*buffer.extents)
        ):
            source.alias = buffer
        elif entries:
            self.statements.append(Statement("store", buffer, loops, entries))
