"""Elementwise ops. Ties, kinks and integers are as TensorFlow has them, and not as `gs` does."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._compiler.elementwise import op_type_of
from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    Number,
    Unsupported,
    decompose_all,
    decomposes,
    gs,
    same_shape,
    with_gradient_of,
)
from gradsmith._compiler.frontends.tracing.forms import full_like
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.autodiff import sum_of
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, Index

_SAME_AS_OURS = """
    acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e ceil cos cosh erf
    erfc erfinv exp expm1 floor greater greater_equal less less_equal log log1p
    polygamma rsqrt sin sinh softplus sqrt tan
"""
_MAX_INTEGER_POWER = 16


def _ours(name: str) -> Callable[..., Traced]:
    return lambda *operands: getattr(gs, name)(*operands)


decompose_all(**{op_type_of(name): _ours(name) for name in _SAME_AS_OURS.split()})


def wrapped(x: Traced) -> Traced:
    """Integers are computed in 64 bits, so one of 32 is cut back to its width."""
    return gs.wrap_to_int32(x) if x.dtype == tf.int32 else x


def _arithmetic(name: str) -> Callable[[Traced, Any], Traced]:
    def apply(x: Traced, y: Any) -> Traced:
        if x.dtype.is_floating:
            return getattr(gs, name)(x, y)
        return wrapped(getattr(gs, f"wrapping_{name}")(x, y))

    return apply


add, subtract, multiply = map(_arithmetic, ["add", "subtract", "multiply"])


def square(x: Traced) -> Traced:
    if without_root := x.tracer.squares.get(x.node):
        return without_root()
    return gs.square(x) if x.dtype.is_floating else multiply(x, x)


def _choice(name: str, is_first: Callable[..., Traced]) -> Callable[[Traced, Traced], Traced]:
    """A tie gives its whole gradient to the first, and the sign of a zero to the second."""

    def choose(x: Traced, y: Traced) -> Traced:
        value = getattr(gs, name)(y, x)
        if not x.dtype.is_floating:
            return value
        return with_gradient_of(gs.where(is_first(x, y), x, y), value)

    return choose


def _with_zero_gradient(value: Traced, x: Traced) -> Traced:
    """Where TensorFlow gives zeros, and not None."""
    return gs.where(True, value, x)


def _quotient(x: Traced, y: Traced) -> Traced:
    """Divides by a scalar before any broadcast, which the gradient of a mean has first."""
    t, below = x.tracer, x.node
    while isinstance(below.primitive, Index):
        below = below.operands[0]
    if y.ndim or not isinstance(below.primitive, BroadcastLike):
        return x / y
    value, *like = (Traced(t, node) for node in x.node.operands)
    return t.add(x.node.primitive, _quotient(value, y), *like)


def _truncated_quotient(x: Traced, y: Traced) -> Traced:
    if x.dtype.is_floating:
        return gs.sign(x / y) * gs.floor(abs(x / y))
    return wrapped(x // y + gs.cast((x % y != 0) & ((x < 0) ^ (y < 0)), x.dtype))


def _truncated_remainder(x: Traced, y: Traced) -> Traced:
    rest = x % y
    return gs.where((rest != 0) & ((x < 0) ^ (y < 0)), rest - y, rest)


def _floor_remainder(x: Traced, y: Traced) -> Traced:
    if not x.dtype.is_floating:
        return x % y
    value = gs.where((rest := x % y) == 0, gs.copysign(0, x), rest)
    return with_gradient_of(x - gs.both(y, gs.floor(x / y)), value)


def _unless_zero(x: Traced, value: Traced) -> Traced:
    """A zero keeps its sign."""
    return with_gradient_of(value, gs.where(x == 0, x, value))


def _shift(name: str) -> Callable[[Traced, Traced], Traced]:
    """A count is held within the width of the type."""
    return lambda x, y: wrapped(getattr(gs, name)(x, gs.clip_by_value(y, 0, 8 * x.dtype.size - 1)))


def _equality(name: str) -> Callable[..., Traced]:
    """See `Prover.may_compare_shapes` for the op that takes shapes which do not broadcast."""
    return lambda x, y, *, incompatible_shape_error: getattr(gs, name)(x, y)


def _only(kind: str, function: Callable[..., Traced]) -> Callable[..., Traced]:
    def checked(*operands: Traced) -> Traced:
        if operands[0].dtype.is_floating != (kind == "real numbers"):
            raise Unsupported(f"is compiled for {kind} only")
        return function(*operands)

    return checked


decompose_all(
    Add=add,
    AddV2=add,
    Sub=subtract,
    Mul=multiply,
    Square=square,
    Sigmoid=_ours("stock_sigmoid"),
    Tanh=_ours("stock_tanh"),
    Maximum=_choice("maximum", operator.ge),
    Minimum=_choice("minimum", operator.le),
    Equal=_equality("equal"),
    NotEqual=_equality("not_equal"),
    Neg=lambda x: -x if x.dtype.is_floating else multiply(x, -1),
    Abs=lambda x: wrapped(abs(x)),
    Sign=lambda x: _with_zero_gradient(gs.sign(x) + 0, x),
    Rint=lambda x: gs.round(x),
    Round=lambda x: gs.round(x) if x.dtype.is_floating else x,
    SquaredDifference=lambda x, y: square(subtract(x, y)),
    RealDiv=_only("real numbers", _quotient),
    Div=lambda x, y: x / y if x.dtype.is_floating else _truncated_quotient(x, y),
    Reciprocal=_only("real numbers", lambda x: 1 / x),
    Inv=_only("real numbers", lambda x: 1 / x),
    FloorDiv=lambda x, y: gs.floor(x / y) if x.dtype.is_floating else wrapped(x // y),
    FloorMod=_floor_remainder,
    TruncateDiv=_truncated_quotient,
    TruncateMod=_only("integers", _truncated_remainder),
    DivNoNan=lambda x, y: gs.divide_no_nan(x, y),
    MulNoNan=lambda x, y: gs.multiply_no_nan(x, y),
    Xlogy=lambda x, y: _unless_zero(x, gs.up(x, gs.log(y))),
    Xlog1py=lambda x, y: _unless_zero(x, gs.up(x, gs.log1p(y))),
    Xdivy=lambda x, y: _unless_zero(x, gs.where(x == 0, 0, x / y)),
    Digamma=lambda x: with_gradient_of(gs.digamma(x), gs.where(x == 0, -math.inf, gs.digamma(x))),
    Lgamma=lambda x: with_gradient_of(gs.where(x == 0, x * -math.inf, gs.lgamma(x)), gs.lgamma(x)),
    BitwiseAnd=_ours("bitwise_and"),
    BitwiseOr=_ours("bitwise_or"),
    BitwiseXor=_ours("bitwise_xor"),
    Invert=lambda x: gs.bitwise_xor(x, -1),
    LeftShift=_shift("left_shift"),
    RightShift=_shift("right_shift"),
    LogicalAnd=lambda x, y: x & y,
    LogicalOr=lambda x, y: x | y,
    LogicalNot=lambda x: ~x,
    IsNan=lambda x: x != x,
    IsInf=lambda x: abs(x) == math.inf,
    IsFinite=lambda x: abs(x) < math.inf,
    ApproximateEqual=lambda x, y, *, tolerance: abs(same_shape(x, y) - y) < tolerance,
    SelectV2=lambda condition, x, y: gs.where(condition, x, y),
    Identity=lambda x: x,
    Snapshot=lambda x: x,
    StopGradient=lambda x: gs.stop_gradient(x),
    ZerosLike=lambda x: full_like(x, 0),
    OnesLike=lambda x: full_like(x, 1),
    Cross=_only("real numbers", lambda a, b: gs.cross(same_shape(a, b), b)),
)


@decomposes("ClipByValue")
def _clip(x: Traced, low: Traced, high: Traced) -> Traced:
    """A bound that is NaN does nothing, and each bound that `x` passes gets the whole gradient."""
    x = same_shape(x, *(bound for bound in (low, high) if bound.ndim))
    capped = gs.where(x > high, high, x)
    value = gs.where(capped < low, low, capped)
    if not x.dtype.is_floating:
        return value
    model = gs.where(x < low, low + gs.where(x > high, high, 0), capped)
    return with_gradient_of(model, value)


@decomposes("NextAfter")
def _next_after(x: Traced, target: Traced) -> Traced:
    """By a step of just over half a unit in the last place, which the sum rounds up to a whole."""
    limits = np.finfo(x.dtype.as_numpy_dtype)
    way = gs.cast(target > x, x.dtype) - gs.cast(target < x, x.dtype)
    # The step from a tiny number would be flushed to zero.
    scale = gs.where(abs(x) < 1, 1 / limits.eps**2, full_like(x, 1))
    step = abs(x * scale) * (limits.eps / 2 * (1 + limits.eps))
    moved = gs.where(abs(x) < math.inf, (x * scale + way * step) / scale, -way * limits.max)
    least = gs.where(
        target > x, limits.smallest_subnormal, full_like(x, -limits.smallest_subnormal)
    )
    value = gs.where(way == 0, gs.where(x == x, target, x), gs.where(x == 0, least, moved))
    return with_gradient_of(_with_zero_gradient(x, target), value)


@decomposes("Select")
def _select(condition: Traced, x: Traced, y: Traced) -> Traced:
    """A vector of conditions goes along the first axis."""
    condition = same_shape(condition, frame(x.tracer, x.shape[: condition.ndim]))
    return gs.where(condition[(..., *[None] * (x.ndim - condition.ndim))], same_shape(x, y), y)


@decomposes("Pow")
def _pow(x: Traced, y: Number) -> Traced:
    is_number = not isinstance(y, Traced)
    if not x.dtype.is_floating:
        if not (is_number and 0 <= y <= _MAX_INTEGER_POWER):
            raise Unsupported(f"of integers needs a known exponent, up to {_MAX_INTEGER_POWER}")
        return functools.reduce(multiply, [x] * int(y), full_like(x, 1))
    if is_number:
        return square(x) if y == 2 and x.node in x.tracer.squares else gs.pow(x, float(y))
    # The exponent gets no gradient where the base has no logarithm.
    return gs.pow(x, gs.where(x > 0, y, gs.stop_gradient(y)))


@decomposes("Cast")
def _cast(x: Traced, *, DstT: tf.DType) -> Traced:
    if DstT != tf.int32 or x.dtype.is_bool:
        return gs.cast(x, DstT)
    if x.dtype.is_integer:
        return wrapped(gs.cast(x, DstT))
    return gs.where(abs(x) < 2.0**31, gs.cast(x, DstT), -(2**31))


@decomposes("EnsureShape")
def _ensure_shape(x: Traced, *, shape: Any) -> Traced:
    if not tf.TensorShape([axis.known for axis in x.node.shape]).is_subtype_of(
        tf.TensorShape(shape)
    ):
        raise Unsupported("checks a length that is only known at run time")
    return x


@decomposes("AddN")
def _add_n(terms: list[Traced]) -> Traced:
    if terms[0].node.is_floating:
        return same_shape(Traced(terms[0].tracer, sum_of([x.node for x in terms])), *terms)
    return functools.reduce(add, terms[1:], same_shape(*terms))


@decomposes("Bitcast")
def _sign_bit(x: Traced, *, type: tf.DType) -> Traced:
    """The other bits are 0, so it is only for an op that `is_read_for_its_sign`."""
    zero = x.tracer.constant(0, type.name)
    return gs.where(gs.copysign(1, x) < 0, x.tracer.constant(type.min, type.name), zero)


def is_read_for_its_sign(bitcast: tf.Operation) -> bool:
    """As by Keras's `signbit`, and so by its `argmax` and its metrics of accuracy."""
    (x,), (bits,) = bitcast.inputs, bitcast.outputs

    def masks_the_sign(reader: tf.Operation) -> bool:
        mask = tf.get_static_value(reader.inputs[1]) if reader.type == "BitwiseAnd" else None
        return mask is not None and bool((mask == bits.dtype.min).all())

    is_alike = (x.dtype, bits.dtype) in ((tf.float32, tf.int32), (tf.float64, tf.int64))
    return is_alike and all(map(masks_the_sign, bits.consumers() or [bitcast]))
