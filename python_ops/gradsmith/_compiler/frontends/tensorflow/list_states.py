"""What a step asks of a TensorArray that it writes, as more states of the loop.

    while i < n:                                   while i < n:
        rows[i + 1] = f(rows[i], len(rows))   ->       rows[i + 1] = last = f(last, length)

That serves its length if each step appends to it, and the last few elements that were written.
"""

import itertools
from collections.abc import Callable, Iterator

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.frontends.tensorflow.tensor_lists import contents_of
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.linear import Linear
from gradsmith._compiler.graph.primitives.control import State
from gradsmith._compiler.graph.primitives.pointwise import Elementwise
from gradsmith._compiler.graph.primitives.sources import Constant, scalar_like
from gradsmith._tf import graphs
from gradsmith._tf.control_flow import Function

_MAX_LAG = 8


def _shifted(index: tf.Tensor) -> tuple[tf.Tensor, int]:
    """The tensor that it adds a constant to, and that constant."""
    op = (index := graphs.before_identities(index)).op
    if op.type not in ("AddV2", "Sub") or (shift := tf.get_static_value(op.inputs[1])) is None:
        return index, 0
    base, earlier = _shifted(op.inputs[0])
    return base, earlier + int(shift if op.type == "AddV2" else -shift)


class ListStates:
    """For the input of a body with this `number`. The states take their slots from `slots`."""

    def __init__(
        self,
        body: Function,
        number: int,
        step: Node,
        slots: Iterator[int],
        lift: Callable[[tf.Tensor], Node],
    ) -> None:
        # By the op that asks.
        self.answers: dict[tf.Operation, Node] = {}
        self._length: Node | None = None
        # The latest first.
        self.latest: list[Node] = []
        ops = body.graph.inputs[number].consumers()
        writes, reads, lengths = (
            [op for op in ops if op.type == f"TensorList{name}"]
            for name in ("SetItem", "GetItem", "Length")
        )
        if len(writes) != 1 or not (reads or lengths):
            return
        size, elements = contents_of(body.arguments[number], lift)
        known = {index.value: x for index, x in elements}
        if size.value is None or None in known:
            raise Unsupported("asks for a part of a TensorArray whose start is not known")
        counter, shift = _shifted(writes[0].inputs[1])
        if counter.op in lengths and not shift:
            first = max([size.value, *(i + 1 for i in known if i is not None)])
            self._length = State(next(slots))(step, step.graph.add(Constant("int32", first)))
            self.answers = dict.fromkeys(lengths, self._length)
            counters = [op.outputs[0].ref() for op in lengths]
        else:
            pairs = zip(body.graph.inputs, body.arguments, strict=True)
            starts = [Linear.of(lift(outer)) + shift for inner, outer in pairs if inner is counter]
            if not starts or (start := starts[0].value) is None:
                return
            first, counters = start, [counter.ref()]
        places = ((op, *_shifted(op.inputs[1])) for op in reads)
        lags = {op: shift - at for op, base, at in places if base.ref() in counters}
        for lag in itertools.takewhile(lambda lag: first - lag in known, range(1, _MAX_LAG + 1)):
            if lag <= max(lags.values(), default=0):
                self.latest.append(State(next(slots))(step, known[first - lag]))
                self.answers.update((op, self.latest[-1]) for op in lags if lags[op] == lag)

    def nexts(self, written: Node) -> dict[Node, Node]:
        found = dict(zip(self.latest, [written, *self.latest], strict=False))
        if self._length:
            found[self._length] = Elementwise("Add")(self._length, scalar_like(self._length, 1))
        return found
