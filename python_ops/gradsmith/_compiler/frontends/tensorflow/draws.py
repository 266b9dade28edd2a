"""The stateful draws of a loop or a choice, as stateless ones whose streams are set aside ahead.

    while i < n:                        state = reserve(n * size)
        x += random_normal(shape)  ->   while i < n: x += stateless_normal(shape, state + i * size)

With a seed, the numbers are those that TensorFlow's op would give, call after call. Without one
any will do, so each call takes a random state, and the number of steps need not be known.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions import random
from gradsmith._compiler.frontends.tensorflow.decompositions.table import TABLE, Unsupported, gs
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import copy_nodes
from gradsmith._compiler.graph.primitives.pointwise import Elementwise, rounded
from gradsmith._compiler.graph.primitives.sources import Constant, Length
from gradsmith._compiler.graph.scalars import reachable
from gradsmith._tf.library import PREFIX, raw_op
from gradsmith._tf.replay import replay

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
}
# What an inner loop has left in the body of this one.
_RESERVE = PREFIX + "RandomReserve"


@dataclasses.dataclass
class _Stream:
    seeds: dict[str, int]
    # The kernel's input for its state, until that has been made.
    stand_in: tf.Tensor
    # The number of elements that each step draws, if it has seeds.
    size: Node | None


def _before_the_loop(size: Node) -> Node:
    """The same number, from the lengths of inputs and not of states."""
    graph, given = size.graph, {}
    nodes = reachable([size], lambda x: () if isinstance(x.primitive, Length) else x.operands)
    for node in (x for x in nodes if isinstance(x.primitive, Length)):
        axis = node.operands[0].shape[node.primitive.attributes["axis"]]
        if axis.known is not None:
            given[node] = graph.add(Constant("int64", axis.known))
            continue
        places = ((x, i) for x in graph.inputs for i in range(x.rank))
        given[node] = next((Length(i)(x) for x, i in places if x.shape[i].is_surely(axis)), node)
    if (size := copy_nodes((x for x in nodes if x.operands), given).get(size, size)).steps:
        raise Unsupported("has a seed, and draws a number of elements that may vary")
    return size


def _any_state() -> tf.Tensor:
    """By the raw op, since a global seed that has been set since is not for this draw."""
    low, high = (tf.constant(bound, tf.int64) for bound in (0, 2**62))
    return tf.raw_ops.RandomUniformInt(shape=[3], minval=low, maxval=high)


class Draws:
    """`taken` is the number of steps that a loop has taken. A choice has none."""

    def __init__(self, importer: Importer, taken: Node | None = None) -> None:
        self._importer, self._streams = importer, list[_Stream]()
        self._taken = taken and gs.cast(Traced(importer.tracer, taken), "int64")
        # For the `ref()` of each stand-in, the state that `reserve` has made.
        self.states: dict[object, tf.Tensor] = {}

    @property
    def have_seeds(self) -> bool:
        return any(stream.size for stream in self._streams)

    def take(self, op: tf.Operation) -> bool:
        """Tells whether the op is a stateful draw."""
        importer, (result, *_) = self._importer, op.outputs or [None]
        if op.type == _RESERVE:
            importer.bind(result, self._state(op, importer.lift(*op.inputs)))
        elif op.type in _STATELESS:
            t, shape = importer.tracer, importer.in_form(op.inputs[0], "lengths")
            lengths = (t.lift(length, "int64") for length in shape)
            state = self._state(op, functools.reduce(gs.multiply, lengths, t.constant(1, "int64")))
            bounds = (importer.in_form(x, "ints") for x in op.inputs[1:])
            draw = TABLE[_STATELESS[op.type]].function
            value = draw(shape, state[2:], state[:2], random.PHILOX[0], *bounds, dtype=result.dtype)
            importer.bind(result, Traced(t, rounded(value.node)))
        return op.type in (_RESERVE, *_STATELESS)

    def _state(self, op: tf.Operation, size: Traced) -> Traced:
        """That of the op's stream in the current step."""
        seeds = {name: op.get_attr(name) for name in ("seed", "seed2")}
        if (has_seed := any(seeds.values())) and self._taken is None:
            raise Unsupported("has a seed, so that its numbers depend on the branches taken")
        ahead = _before_the_loop(size.node) if has_seed else None
        self._streams.append(stream := _Stream(seeds, tf.constant([0] * 3, tf.int64), ahead))
        state = self._importer.input(stream.stand_in)
        if self._taken is None:
            return state
        if ahead:
            return random.skipped(state, self._taken * Traced(size.tracer, ahead))
        return gs.stack([state[0], gs.wrapping_add(state[1], self._taken), state[2]])

    def reserve(self, inputs: Callable[[], Sequence[tf.Tensor]], steps: Node | None) -> None:
        """Adds the ops that give the states, for a kernel of so many steps on these inputs."""
        graph = self._importer.tracer.graph
        sizes = [stream.size for stream in self._streams if stream.size]
        if sizes and not steps:
            raise Unsupported("has a draw with a seed, and its steps are not counted at its start")
        graph.outputs = [Elementwise("Multiply")(steps, size) for size in sizes if steps]
        totals = iter(replay(graph, inputs()) if sizes else ())
        for stream in self._streams:
            self.states[stream.stand_in.ref()] = (
                raw_op("RandomReserve")(next(totals), **stream.seeds)
                if stream.size
                else _any_state()
            )
