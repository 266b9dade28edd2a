"""Stateless draws, with the bits that TensorFlow's own kernels give on a CPU and on a GPU.

A key and a counter stand for an endless stream of 32-bit words, in blocks of four. Each element
finds its own words from its place in the result, so a draw is a formula like any other. Where long
rows hold whole blocks, the four elements of each are computed together.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.arithmetic import wrapped
from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    TABLE,
    Bits,
    Ints,
    Lengths,
    Seed,
    Unsupported,
    decomposes,
    gs,
)
from gradsmith._compiler.frontends.tracing.array_forms import compiled_in
from gradsmith._compiler.frontends.tracing.index_forms import frame, iota
from gradsmith._compiler.frontends.tracing.traced import Length, Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.primitives.draws import Draw, GammaSlope
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, Reshape
from gradsmith._compiler.schedule.costs import LEAST_DRAWN_ROW, MAX_STORED_DRAW

# Of `tf.random.Algorithm`. Outside XLA, the automatic choice is Philox.
PHILOX = (1, 3)
_KEY_FOR_SEEDS = 0x02461E29_3EC8F720
# What a stateful draw sets aside, however few it needs.
_BLOCKS_FOR_AN_ELEMENT = 256
# The random bits of a uniform number, which are those of its mantissa.
_DIGITS = {"float16": 10, "bfloat16": 7, "float32": 23}
# Box and Muller's transform takes the logarithm of no less.
_LEAST_UNIFORM = 1e-7
# TensorFlow sums the weights of classes in float64. With more, a rounding of ours would often pick
# the neighbour of its class, or else would starve the rare ones.
_MAX_SEEDED_CLASSES, _MAX_CLASSES = 256, 4096
# In classes and steps of a search. TensorFlow shares out no less than twice this.
_WORK_OF_ONE_THREAD = 2000


def key_and_counter(seed: Traced) -> list[Traced]:
    """What StatelessRandomGetKeyCounter gives."""
    if [axis.known for axis in seed.node.shape] != [2]:
        raise Unsupported("needs a seed of two integers")
    low, high = (gs.cast(seed[i], "int64") for i in range(2))
    key, counter = (gs.philox(_KEY_FOR_SEEDS, low, high, 0, is_last) for is_last in (0, 1))
    return [key[None], gs.stack([seed.tracer.constant(0, "int64"), counter])]


def skipped(state: Traced, elements: Traced) -> Traced:
    """A generator's two words of counter and its key, after a draw of so many elements."""
    low = gs.wrapping_add(state[0], gs.wrapping_multiply(elements, _BLOCKS_FOR_AN_ELEMENT))
    carries = gs.bitwise_xor(low, -(2**63)) < gs.bitwise_xor(state[0], -(2**63))
    return gs.stack([low, gs.wrapping_add(state[1], _bit(carries)), state[2]])


def _bit(flag: Traced | bool) -> Traced | int:
    return int(flag) if isinstance(flag, bool) else gs.cast(flag, "int64")


def _places(t: Tracer, shape: Sequence[Any]) -> Traced:
    """The number of each element, in row-major order."""
    place = iota(t, shape[0]) if shape else t.constant(0, "int64")
    for length in shape[1:]:
        row = gs.wrapping_multiply(place, t.lift(length, "int64"))
        place = gs.wrapping_add(row[..., None], iota(t, length))
    return place


@dataclasses.dataclass
class _Stream:
    key: Traced
    counter: Traced
    # An element's place is four times `quad`, plus 2 if it `is_late`, plus 1 if it `is_odd`.
    quad: Traced
    is_late: Traced | bool
    is_odd: Traced | bool

    def _half(self, block: Traced, is_last: Traced | bool) -> Traced:
        return gs.philox(self.key[0], self.counter[0], self.counter[1], block, _bit(is_last))

    def _long_block(self) -> Traced:
        return gs.wrapping_add(gs.wrapping_add(self.quad, self.quad), _bit(self.is_late))

    def if_odd(self, odd: Traced, even: Traced) -> Traced:
        if isinstance(self.is_odd, bool):
            return odd if self.is_odd else even
        return gs.where(self.is_odd, odd, even)

    def pair(self) -> Traced:
        """The two words that an element shares with its neighbour, the first in the lower bits."""
        return self._half(self.quad, self.is_late)

    def word(self) -> Traced:
        """One word for each element, in the lower bits."""
        return self.if_odd(gs.right_shift(pair := self.pair(), 32), pair)

    def long_word(self) -> Traced:
        """Two words for each element."""
        return self._half(self._long_block(), self.is_odd)

    def long_pair(self) -> list[Traced]:
        """The two long words that an element shares with its neighbour."""
        return [self._half(self._long_block(), is_last) for is_last in (False, True)]


def _in_blocks(shape: Sequence[Any]) -> list[Any] | None:
    """The same elements in rows of whole blocks, if they are worth storing so."""
    known = [n.known if isinstance(n, Length) else n for n in shape]
    row, size = (known[-1] if known else None) or 0, math.prod(n or 1 for n in known)
    if row <= SHORT or not LEAST_DRAWN_ROW <= size <= MAX_STORED_DRAW:
        return None
    if row % 4 == 0 and row >= LEAST_DRAWN_ROW:
        return [*shape[:-1], row]
    return [size] if all(known) and size % 4 == 0 else None


def _drawn(
    shape: Any, key: Traced, counter: Traced, algorithm: int, draw: Callable[[_Stream], Traced]
) -> Traced:
    if algorithm not in PHILOX:
        raise Unsupported("is compiled for the algorithm Philox only")
    if [[axis.known for axis in x.node.shape] for x in (key, counter)] != [[1], [2]]:
        raise Unsupported("needs a key of one integer, and a counter of two")
    t = key.tracer
    if not (rows := _in_blocks(shape)):
        place = _places(t, shape)
        bits = (gs.bitwise_and(place, bit) != 0 for bit in (2, 1))
        return draw(_Stream(key, counter, gs.right_shift(place, 2), *bits))
    quads = _places(t, [*rows[:-1], rows[-1] // 4])
    streams = (_Stream(key, counter, quads, *x) for x in itertools.product([False, True], repeat=2))
    blocks = gs.stack(list(map(draw, streams)), -1)
    drawn = t.add(Reshape(quads.ndim - 1, 2, (rows[-1],)), blocks)
    return drawn if len(rows) == len(shape) else gs.reshape(drawn, list(map(int, shape)))


def _fraction(word: Traced, digits: int, dtype: str = "float32") -> Traced:
    return gs.cast(gs.bitwise_and(word, 2**digits - 1), dtype) * 2.0**-digits


def _long_fraction(words: Traced) -> Traced:
    """The first word gives 20 digits, and the second the next 32."""
    # With a sign, the second is quick to convert.
    centred = gs.right_shift(gs.bitwise_xor(words, -(2**63)), 32)
    return _fraction(words, 20, "float64") + (gs.cast(centred, "float64") + 2.0**31) * 2.0**-52


def _uniform(stream: _Stream, dtype: tf.DType) -> Traced:
    if dtype == tf.float64:
        return _long_fraction(stream.long_word())
    return gs.cast(_fraction(stream.word(), _DIGITS[dtype.name]), dtype)


def _normal(stream: _Stream, dtype: tf.DType) -> Traced:
    if dtype == tf.float64:
        first, second = map(_long_fraction, stream.long_pair())
    else:
        words = (pair := stream.pair()), gs.right_shift(pair, 32)
        first, second = (_fraction(word, _DIGITS["float32"]) for word in words)
    radius = gs.sqrt(-2 * gs.log(gs.maximum(first, _LEAST_UNIFORM)))
    angle = math.tau * second
    return gs.cast(stream.if_odd(gs.cos(angle), gs.sin(angle)) * radius, dtype)


def _any_integer(stream: _Stream, dtype: tf.DType) -> Traced:
    return stream.long_word() if dtype == tf.int64 else wrapped(gs.cast(stream.word(), dtype))


def _draws(op_type: str, draw: Callable[[_Stream, tf.DType], Traced]) -> None:
    @decomposes(op_type)
    def drawn(shape: Lengths, key: Bits, counter: Bits, alg: Ints, *, dtype: tf.DType) -> Traced:
        return _drawn(shape, key, counter, alg, lambda stream: draw(stream, dtype))


_draws("StatelessRandomUniformV2", _uniform)
_draws("StatelessRandomNormalV2", _normal)
_draws("StatelessRandomUniformFullIntV2", _any_integer)


@decomposes("StatelessRandomUniformIntV2")
def _integer_between(
    shape: Lengths, key: Bits, counter: Bits, alg: Ints, low: Ints, high: Ints, *, dtype: tf.DType
) -> Traced:
    """The remainder of an integer without a sign."""
    if not 0 < (count := high - low) <= 2**62:
        raise Unsupported("needs bounds that are in order, and at most 2**62 apart")

    def draw(stream: _Stream) -> Traced:
        if dtype == tf.int32:
            return gs.cast(gs.bitwise_and(stream.word(), 2**32 - 1) % count + low, dtype)
        words = stream.long_word()
        return (words % count + gs.cast(words < 0, dtype) * (2**64 % count)) % count + low

    return _drawn(shape, key, counter, alg, draw)


def _broadcast(*tensors: Traced) -> list[Traced]:
    t = tensors[0].tracer
    like = functools.reduce(functools.partial(t.add, BroadcastLike()), tensors)
    return [t.add(BroadcastLike(), x, like) for x in tensors]


def by_tries(name: str, shape: Any, seed: Traced, *given: Traced, dtype: tf.DType) -> Traced:
    t, seed = seed.tracer, gs.cast(compiled_in(seed, 0), "int64")
    draw = Draw(name, given[0].node.dtype, dtype.name)
    return t.add(draw, frame(t, shape), seed, *_broadcast(*given))


@decomposes("StatelessRandomGammaV3")
def _gamma(shape: Lengths, key: Seed, counter: Seed, alg: Ints, alpha: Traced) -> Traced:
    if alg not in PHILOX or key.node is not counter.node:
        raise Unsupported("is compiled for the algorithm Philox and one seed only")
    return by_tries("gamma", shape, key, alpha, dtype=alpha.dtype)


@decomposes("RandomGammaGrad")
def _gamma_slope(alpha: Traced, sample: Traced) -> Traced:
    return alpha.tracer.add(GammaSlope(), *_broadcast(alpha, sample))


@decomposes("StatelessRandomPoisson")
def _poisson(shape: Lengths, seed: Traced, rate: Traced, *, dtype: tf.DType) -> Traced:
    return by_tries("poisson", shape, seed, rate, dtype=dtype)


@decomposes("StatelessRandomBinomial")
def _binomial(
    shape: Lengths, seed: Traced, trials: Traced, p: Traced, *, dtype: tf.DType
) -> Traced:
    return by_tries("binomial", shape, seed, trials, p, dtype=dtype)


def truncated_normal(uniform: Traced) -> Traced:
    """By the inverse of its distribution. TensorFlow draws again instead, and has other numbers."""
    return math.sqrt(2) * gs.erfinv((2 * uniform - 1) * math.erf(math.sqrt(2)))


def require_one_stream(logits: Traced, count: int) -> None:
    """TensorFlow starts anew for each thread that shares a categorical draw, and on a GPU."""
    rows, classes = (axis.known or math.inf for axis in logits.node.shape)
    is_shared = rows > 1 and rows * (count * math.log2(classes) + classes) > _WORK_OF_ONE_THREAD
    if is_shared or classes > _MAX_SEEDED_CLASSES or tf.config.get_visible_devices("GPU"):
        raise Unsupported("has a seed, and is compiled for a few rows and classes on a CPU only")


def categorical(logits: Traced, count: int, key: Traced, counter: Traced) -> Traced:
    """Where a uniform number lies among the running sums. A logit that is not finite is out."""
    logits = gs.stop_gradient(
        gs.cast(logits, "float64" if logits.dtype == tf.float64 else "float32")
    )
    if not 0 < (classes := logits.node.shape[1].known or 0) <= _MAX_CLASSES:
        raise Unsupported(f"is compiled for a known number of classes, up to {_MAX_CLASSES}")
    is_in = abs(logits) < math.inf
    peak = gs.reduce_max(gs.where(is_in, logits, -math.inf), 1, True)
    weights = gs.where(is_in, gs.exp(logits - peak), 0)
    sums = TABLE["Cumsum"].function(weights, 1, exclusive=False, reverse=False)

    def fraction(stream: _Stream) -> Traced:
        words = stream.long_word()
        if logits.dtype == tf.float64:
            return _long_fraction(words)
        return _fraction(words, 20) + _fraction(gs.right_shift(words, 61), 3) * 2.0**-20

    picks = _drawn([logits.shape[0], count], key, counter, PHILOX[0], fraction) * sums[:, -1:]
    if classes > SHORT:
        return gs.searchsorted(sums, picks, "right", tf.int64)
    return gs.reduce_sum(gs.cast(sums[:, None] <= picks[..., None], "int64"), -1)


@decomposes("StatelessMultinomial")
def _stateless_categorical(
    logits: Traced, count: Ints, seed: Traced, *, output_dtype: tf.DType
) -> Traced:
    require_one_stream(logits, count)
    return gs.cast(categorical(logits, count, *key_and_counter(seed)), output_dtype)
