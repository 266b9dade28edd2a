"""Complex numbers, which a kernel holds as reals with one more axis, of the two parts.

The gradient of such a pair is what TensorFlow calls the gradient of the number, so no op needs a
rule of its own. The ops that only complex numbers have are in the table. Those that reals have too
come through `decomposed`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    TABLE,
    Ints,
    Unsupported,
    decomposes,
    gs,
)
from gradsmith._compiler.frontends.tracing.forms import full_like
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.movement import Stack

# Each of these does to both parts what it does to a real.
_LINEAR = """
    Add AddN AddV2 BiasAdd BroadcastTo ConcatV2 Cumsum EnsureShape ExpandDims Fill GatherNd GatherV2
    Identity MatrixBandPart MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3 Mean MirrorPad Neg OneHot
    Pack Pad PadV2 Reshape ReverseV2 Roll ScatterNd Select SelectV2 Slice Snapshot Split SplitV
    Squeeze StopGradient StridedSlice StridedSliceGrad Sub Sum TensorScatterAdd TensorScatterSub
    TensorScatterUpdate Tile Transpose Unpack UnsortedSegmentSum ZerosLike
"""
_OF_COMPLEX_NUMBERS = "Complex", "Real", "Imag", "ComplexAbs", "Angle", "Conj", "ConjugateTranspose"
_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
_MAX_POWER = 16
# A part past this, or below its inverse, is scaled by a power of two before it is squared.
_LARGE_PARTS = {tf.float32: 2.0**50, tf.float64: 2.0**450}


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Traced
    imag: Traced

    @staticmethod
    def of(pairs: Traced) -> "Complex":
        if pairs.node.primitive == Stack(pairs.ndim - 1):
            return Complex(*(Traced(pairs.tracer, x) for x in pairs.node.operands))
        return Complex(pairs[..., 0], pairs[..., 1])

    @property
    def pairs(self) -> Traced:
        return self.real.tracer.add(Stack(self.real.ndim), self.real, self.imag)

    def each(self, function: Callable[[Traced], Traced]) -> "Complex":
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        return _product(operator.mul, self, other)

    def __truediv__(self, other: "Complex") -> "Complex":
        size = gs.stop_gradient(other.larger_part())
        unit = other.each(lambda x: x / size)
        return (self * unit.conjugate()).each(lambda x: x / unit.squares() / size)

    def __abs__(self) -> Traced:
        """It neither overflows nor underflows. At 0 its gradient is 0."""
        size = gs.stop_gradient(self.larger_part())
        is_regular = (size > 0) & (size < math.inf)
        large = _LARGE_PARTS[size.dtype]

        def by_size(if_large: float, if_small: float) -> Traced:
            usual = gs.where(size < 1 / large, if_small, full_like(size, 1))
            return gs.where(size > large, if_large, usual)

        scale = by_size(large**-1.5, large**1.5)
        total = gs.where(is_regular, self.each(lambda x: x * scale).squares(), 1)
        return gs.sqrt(total) * gs.where(is_regular, by_size(large**1.5, large**-1.5), size)

    def larger_part(self) -> Traced:
        return gs.maximum(abs(self.real), abs(self.imag))

    def squares(self) -> Traced:
        return gs.square(self.real) + gs.square(self.imag)


def parts_of(x: Traced, like: tf.Tensor) -> list[Traced]:
    """Just itself, if it stands for a real tensor."""
    return [(z := Complex.of(x)).real, z.imag] if like.dtype.is_complex else [x]


def of_parts(parts: list[Traced]) -> Traced:
    return Complex(*parts).pairs if len(parts) > 1 else parts[0]


def _product(times: Callable[[Traced, Traced], Traced], z: Complex, w: Complex) -> Complex:
    return Complex(
        times(z.real, w.real) - times(z.imag, w.imag), times(z.real, w.imag) + times(z.imag, w.real)
    )


def _from_real(x: Traced) -> Complex:
    return Complex(x, full_like(x, 0))


def _one_like(z: Complex) -> Complex:
    return _from_real(full_like(z.real, 1))


def _is_equal(z: Complex, w: Complex) -> Traced:
    return (z.real == w.real) & (z.imag == w.imag)


def _sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum without cancellation, and the other from that."""
    is_right, sign = z.real >= 0, gs.stop_gradient(gs.copysign(1, z.imag))
    larger = gs.sqrt(abs(z) / 2 + gs.where(is_right, z.real, -z.real) / 2)
    lesser = z.imag / gs.where(larger == 0, 1, 2 * larger)
    return Complex(
        gs.where(is_right, larger, sign * lesser), gs.where(is_right, lesser, sign * larger)
    )


def _power(z: Complex, exponent: Any) -> Complex:
    if exponent is None or exponent.ndim or exponent.item() not in range(1, _MAX_POWER + 1):
        raise Unsupported(f"of complex numbers needs a whole exponent from 1 to {_MAX_POWER}")
    return functools.reduce(operator.mul, [z] * int(exponent.real))


_FUNCTIONS: dict[str, Callable[..., Complex | Traced]] = {
    "Mul": operator.mul,
    "Div": operator.truediv,
    "RealDiv": operator.truediv,
    "Reciprocal": lambda z: _one_like(z) / z,
    "Square": lambda z: z * z,
    "Sqrt": _sqrt,
    "Exp": lambda z: Complex(gs.cos(z.imag), gs.sin(z.imag)).each(lambda x: x * gs.exp(z.real)),
    "Log": lambda z: Complex(gs.log(abs(z)), gs.atan2(z.imag, z.real)),
    "Sin": lambda z: Complex(gs.sin(z.real) * gs.cosh(z.imag), gs.cos(z.real) * gs.sinh(z.imag)),
    "Cos": lambda z: Complex(gs.cos(z.real) * gs.cosh(z.imag), -gs.sin(z.real) * gs.sinh(z.imag)),
    "OnesLike": _one_like,
    "Equal": _is_equal,
    "NotEqual": lambda z, w: ~_is_equal(z, w),
}


@decomposes("Complex")
def _complex(real: Traced, imag: Traced, *, Tout: tf.DType) -> Traced:
    # Each takes the shape of both.
    return Complex(gs.where(True, real, imag), gs.where(True, imag, real)).pairs


@decomposes("Real")
def _real(z: Traced, *, Tout: tf.DType) -> Traced:
    return Complex.of(z).real


@decomposes("Imag")
def _imag(z: Traced, *, Tout: tf.DType) -> Traced:
    return Complex.of(z).imag


@decomposes("ComplexAbs")
def _abs(z: Traced, *, Tout: tf.DType) -> Traced:
    modulus = abs(Complex.of(z))
    z.tracer.squares[modulus.node] = Complex.of(z).squares
    return modulus


@decomposes("Angle")
def _angle(z: Traced, *, Tout: tf.DType) -> Traced:
    return gs.atan2(Complex.of(z).imag, Complex.of(z).real)


@decomposes("Conj")
def _conjugate(z: Traced) -> Traced:
    return Complex.of(z).conjugate().pairs


@decomposes("ConjugateTranspose")
def _conjugate_transpose(z: Traced, order: Ints) -> Traced:
    if z.ndim == len(order):  # It is real.
        return TABLE["Transpose"].function(z, order)
    return Complex.of(z).conjugate().each(lambda x: TABLE["Transpose"].function(x, order)).pairs


def is_for_reals_too(op: tf.Operation) -> bool:
    """Whether it meets complex numbers, and its entry in the table knows nothing of those."""
    return has_any([*op.inputs, *op.outputs]) and op.type not in _OF_COMPLEX_NUMBERS


def has_any(tensors: Iterable[tf.Tensor]) -> bool:
    return any(x.dtype.is_complex for x in tensors)


def decomposed(
    op: tf.Operation,
    lift: Callable[[int], Traced],
    on_reals: Callable[[dict[int, Traced]], list[Traced]],
) -> list[Traced]:
    """The op's results. `on_reals` gives those for reals in the place of some inputs."""
    if op.type == "Cast":
        return [_cast(lift(0), op.inputs[0].dtype, op.outputs[0].dtype)]
    given = {i: Complex.of(lift(i)) for i, x in enumerate(op.inputs) if x.dtype.is_complex}
    results: list[Complex | Traced]
    if op.type in _LINEAR.split():
        parts = ({i: getattr(z, part) for i, z in given.items()} for part in ("real", "imag"))
        results = list(map(Complex, *map(on_reals, parts)))
    elif op.type in _PRODUCTS and len(given) == 2:
        z, w = (
            given[i].conjugate() if op.type.startswith("Batch") and op.get_attr(name) else given[i]
            for i, name in enumerate(["adj_x", "adj_y"])
        )
        results = [_product(lambda x, y: on_reals({0: x, 1: y})[0], z, w)]
    elif op.type == "Pow":
        results = [_power(given[0], tf.get_static_value(op.inputs[1]))]
    elif op.type in _FUNCTIONS:
        results = [_FUNCTIONS[op.type](*given.values())]
    else:
        raise Unsupported("is compiled for real numbers only")
    return [x.pairs if isinstance(x, Complex) else x for x in results]


def _cast(x: Traced, old: tf.DType, new: tf.DType) -> Traced:
    cast = functools.partial(TABLE["Cast"].function, DstT=new.real_dtype)
    if new.is_complex:
        return cast(x) if old.is_complex else _from_real(cast(x)).pairs
    if new.is_bool:
        raise Unsupported("of complex numbers is compiled for results that are numbers")
    return cast(Complex.of(x).real)
