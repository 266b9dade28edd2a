"""The stateful draws of a loop or a choice, as stateless ones whose streams are set aside ahead.

    while i < n:                        state = reserve(n * size)
        x += random_normal(shape)  ->   while i < n: x += stateless_normal(shape, state + i * size)

With a seed or a generator, the numbers are those that TensorFlow would give, call after call, and
no other thread gets them too. Without one any will do, so each call takes a random state, and the
number of steps need not be known.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions import random
from gradsmith._compiler.frontends.tensorflow.decompositions.table import TABLE, Unsupported, gs
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tensorflow.partition import Left
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import copy_nodes
from gradsmith._compiler.graph.primitives.pointwise import rounded
from gradsmith._compiler.graph.primitives.sources import Constant, Length
from gradsmith._compiler.graph.scalars import reachable
from gradsmith._tf.control_flow import note_refusal
from gradsmith._tf.library import PREFIX, raw_op
from gradsmith._tf.replay import replay

_CATEGORICAL, _TRUNCATED = "Multinomial", "TruncatedNormal"
_STATELESS = {
    _TRUNCATED: "StatelessRandomUniformV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
}
_BY_TRIES = {"RandomGamma": "gamma", "RandomPoissonV2": "poisson"}
# What an inner loop has left in the body of this one, and what a `tf.random.Generator` does.
_RESERVE, _SKIP = PREFIX + "RandomReserve", "RngReadAndSkip"


@dataclasses.dataclass
class _Stream:
    # Gives the state of an op or a generator, and moves that on by so many elements.
    reserve: Callable[[tf.Tensor], tf.Tensor]
    # The kernel's input for that state and then `size`, until those have been made.
    stand_in: tf.Tensor
    # The number of elements that each step draws.
    size: Traced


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


def _seeds_of(op: tf.Operation) -> dict[str, int] | None:
    seeds = {name: op.get_attr(name) for name in ("seed", "seed2")}
    return seeds if any(seeds.values()) else None


def _any_state() -> tf.Tensor:
    """By the raw op, because a global seed that was set later is not for this draw."""
    low, high = (tf.constant(bound, tf.int64) for bound in (0, 2**62))
    state = tf.raw_ops.RandomUniformInt(shape=[3], minval=low, maxval=high)
    note_refusal(state.op, Left("seeds the draws of a kernel"))
    return state


def _skip(handle: tf.Tensor, elements: tf.Tensor) -> tf.Tensor:
    delta = tf.cast(elements, tf.uint64)
    return tf.raw_ops.RngReadAndSkip(resource=handle, alg=random.PHILOX[0], delta=delta)


class Draws:
    """`taken` is the number of steps that a loop has taken. A choice has none."""

    def __init__(self, importer: Importer, taken: Node | None = None) -> None:
        self._importer = importer
        self._taken = taken and gs.cast(Traced(importer.tracer, taken), "int64")
        # By the op with the seeds, or the `ref()` of a generator's variable.
        self._streams: dict[object, _Stream] = {}
        self._unseeded: list[tf.Tensor] = []
        # For the `ref()` of each stand-in, what `reserve` has made.
        self.states: dict[object, tf.Tensor] = {}

    @property
    def are_none(self) -> bool:
        return not (self._streams or self._unseeded)

    @property
    def have_seeds(self) -> bool:
        return bool(self._streams)

    def take(self, op: tf.Operation) -> bool:
        """Tells whether the op is a stateful draw."""
        importer, (result, *_) = self._importer, op.outputs or [None]
        if op.type == _SKIP:
            importer.bind(result, self._of_generator(*op.inputs))
        elif op.type == _RESERVE:
            importer.bind(result, self._of_op(op, importer.lift(*op.inputs)))
        elif op.type in (*_STATELESS, *_BY_TRIES, _CATEGORICAL):
            value = self._categorical(op) if op.type == _CATEGORICAL else self._drawn(op)
            importer.bind(result, Traced(importer.tracer, rounded(value.node)))
        return op.type in (_SKIP, _RESERVE, _CATEGORICAL, *_STATELESS, *_BY_TRIES)

    def _drawn(self, op: tf.Operation) -> Traced:
        if op.type in (_TRUNCATED, *_BY_TRIES) and _seeds_of(op):
            raise Unsupported("has a seed, and takes any number of tries")
        t, shape = self._importer.tracer, self._importer.in_form(op.inputs[0], "lengths")
        lengths, dtype = (t.lift(length, "int64") for length in shape), op.outputs[0].dtype
        state = self._of_op(op, functools.reduce(gs.multiply, lengths, t.constant(1, "int64")))
        if name := _BY_TRIES.get(op.type):
            given = self._importer.lift(op.inputs[1])
            return random.by_tries(name, [*shape, *given.shape], state[:2], given, dtype=dtype)
        bounds = (self._importer.in_form(x, "ints") for x in op.inputs[1:])
        draw = TABLE[_STATELESS[op.type]].function
        value = draw(shape, state[2:], state[:2], random.PHILOX[0], *bounds, dtype=dtype)
        return random.truncated_normal(value) if op.type == _TRUNCATED else value

    def _categorical(self, op: tf.Operation) -> Traced:
        logits, count = (
            self._importer.lift(op.inputs[0]),
            self._importer.in_form(op.inputs[1], "ints"),
        )
        if _seeds_of(op):
            random.require_one_stream(logits, count)
        # What TensorFlow sets aside for each row.
        elements = 8 * math.ceil(count / 4)
        state = self._of_op(op, logits.tracer.lift(logits.shape[0], "int64") * elements)
        return gs.cast(random.categorical(logits, count, state[2:], state[:2]), op.outputs[0].dtype)

    def _of_generator(self, handle: tf.Tensor, algorithm: tf.Tensor, size: tf.Tensor) -> Traced:
        importer, outer = self._importer, self._importer.original(handle)
        if importer.in_form(algorithm, "ints") not in random.PHILOX:
            raise Unsupported("is compiled for the algorithm Philox only")
        if outer is handle or any(op.type != _SKIP for op in handle.consumers()):
            raise Unsupported("has a generator whose state is used in other ways too")
        skip = functools.partial(_skip, outer)
        return self._next(outer.ref(), skip, importer.in_form(size, "bits"))

    def _of_op(self, op: tf.Operation, size: Traced) -> Traced:
        if seeds := _seeds_of(op):
            return self._next(op, functools.partial(raw_op("RandomReserve"), **seeds), size)
        self._unseeded.append(stand_in := tf.constant([0] * 3, tf.int64))
        state = self._importer.input(stand_in)
        if self._taken is None:
            return state
        return gs.stack([state[0], gs.wrapping_add(state[1], self._taken), state[2]])

    def _next(self, key: object, reserve: Callable[[tf.Tensor], tf.Tensor], size: Traced) -> Traced:
        """The state of a stream for one more draw in each step."""
        if self._taken is None:
            raise Unsupported("has a seed, so that its numbers depend on the branches taken")
        if key not in self._streams:
            none = size.tracer.constant(0, "int64")
            self._streams[key] = _Stream(reserve, tf.constant([0] * 4, tf.int64), none)
        stream = self._streams[key]
        given, before = self._importer.input(stream.stand_in), stream.size
        stream.size = before + Traced(size.tracer, _before_the_loop(size.node))
        return random.skipped(given, self._taken * given[3] + before)

    def reserve(self, inputs: Callable[[], Sequence[tf.Tensor]], steps: Node | None) -> None:
        """Adds the ops that give the states, for a kernel of so many steps on these inputs."""
        if streams := list(self._streams.values()):
            if not steps:
                raise Unsupported("has a seeded draw, and its steps are not counted at its start")
            steps.graph.outputs = [steps, *(stream.size.node for stream in streams)]
            count, *sizes = replay(steps.graph, inputs())
            for stream, size in zip(streams, sizes, strict=True):
                state = stream.reserve(tf.maximum(count, 0) * size)
                self.states[stream.stand_in.ref()] = tf.concat([state, [size]], 0)
        new = [x.ref() for x in self._unseeded if x.ref() not in self.states]
        self.states.update((stand_in, _any_state()) for stand_in in new)
