"""Numbers as they lie in memory, and the way from one to its bits and back."""

import dataclasses

import numpy as np

from gradsmith._compiler.loops.expressions import (
    Apply,
    Expression,
    apply,
    cast,
    constant,
    is_constant,
    operands_of,
)
from gradsmith._compiler.loops.operators import (
    BOOL,
    C_TYPES,
    DOUBLE,
    FLOAT,
    INT,
    ROUNDINGS,
    UNSIGNED,
    UNSIGNED_LONG,
    Type,
)


@dataclasses.dataclass(frozen=True)
class Scalar:
    # The name of its dtype.
    name: str
    # What holds it in the loops. The 16-bit reals are floats there.
    type: Type
    size: int

    @staticmethod
    def of(type: Type) -> "Scalar":
        return Scalar(type.name, type, type.itemsize)

    @property
    def is_real(self) -> bool:
        return self.type.kind == "f"

    @property
    def width(self) -> int:
        return 8 * self.size


HALF, BFLOAT = Scalar("float16", FLOAT, 2), Scalar("bfloat16", FLOAT, 2)
SCALARS = {x.name: x for x in [HALF, BFLOAT, *map(Scalar.of, C_TYPES)]}

# The operators for the 16-bit reals never leave the front end: `spelled_out` replaces them.
_REALS = {"half": HALF, "bfloat": BFLOAT, "float": Scalar.of(FLOAT), "double": Scalar.of(DOUBLE)}
TO_BITS = {f"{name}_bits": scalar for name, scalar in _REALS.items()}
FROM_BITS = {f"as_{name}": scalar for name, scalar in _REALS.items()}
_NAMES = {scalar: name for name, scalar in _REALS.items()}


def rounded(value: Expression, scalar: Scalar) -> Expression:
    """Converted to that type. A float holds more digits than a 16-bit real may have."""
    value, op = cast(value, scalar.type), ROUNDINGS.get(scalar.name)
    return apply(op, value) if op and not is_constant(value, 0) else value


def word_type(size: int) -> Type:
    return UNSIGNED_LONG if size == 8 else UNSIGNED


def bits_of(value: Expression, scalar: Scalar) -> Expression:
    """In the low end of an unsigned word."""
    if scalar.is_real:
        return Apply(f"{_NAMES[scalar]}_bits", (value,), word_type(scalar.size))
    return cast(cast(value, np.dtype(f"u{scalar.size}")), word_type(scalar.size))


def from_bits(word: Expression, scalar: Scalar, at: int = 0) -> Expression:
    """The number whose lowest bit is bit `at` of the word."""
    word = cast(shifted(word, -at), word_type(scalar.size))
    if scalar.is_real:
        return Apply(f"as_{_NAMES[scalar]}", (word,), scalar.type)
    return cast(cast(word, np.dtype("u1")) if scalar.type == BOOL else word, scalar.type)


def shifted(word: Expression, bits: int) -> Expression:
    op = "shift_left" if bits > 0 else "shift_right"
    return apply(op, word, constant(abs(bits), word.type)) if bits else word


def joined(values: list[Expression], part: Scalar, whole: Scalar) -> Expression:
    """The number that lies where these do."""
    words = (cast(bits_of(x, part), word_type(whole.size)) for x in values)
    first, *others = (shifted(word, i * part.width) for i, word in enumerate(words))
    for other in others:
        first = apply("bit_or", first, other)
    return from_bits(first, whole)


def split(value: Expression, whole: Scalar, part: Scalar) -> list[Expression]:
    return [from_bits(bits_of(value, whole), part, at) for at in range(0, whole.width, part.width)]


def real_of(bits: int, scalar: Scalar) -> float:
    if scalar == BFLOAT:
        return real_of(bits << 16, Scalar.of(FLOAT))
    return float(np.array(bits % 2**scalar.width, f"u{scalar.size}").view(scalar.name))


def spelled_out(op: str, x: Expression) -> Expression:
    """One of TO_BITS or FROM_BITS, in operators that the loops have."""
    forms = {
        "half_bits": _half_bits,
        "as_half": _as_half,
        "bfloat_bits": lambda x: _rounded(apply("float_bits", x), 16),
        "as_bfloat": lambda word: apply("as_float", shifted(word, 16)),
    }
    return forms[op](x) if op in forms else apply(op, x)


def for_doubles(x: Expression) -> Expression:
    """A float's bits, where floats are to be doubles.

    A small integer is a subnormal float, which TensorFlow's threads would convert to 0.
    """
    if word := next(iter(operands_of(x, "as_float")), None):
        tiny = _with("multiply", cast(cast(_with("bit_and", word, 0x7FFFFF), INT), FLOAT), 2**-149)
        is_normal = cast(_with("bit_and", word, 0x7F800000), BOOL)
        return apply("where", is_normal, x, apply("copysign", tiny, x))
    if real := next(iter(operands_of(x, "float_bits")), None):
        size = apply("fabs", real)
        tiny = cast(apply("rint", _with("multiply", size, 2.0**149)), UNSIGNED)
        signed = apply("bit_or", tiny, _with("bit_and", x, 1 << 31))
        return apply("where", _with("less", size, 2**-126), signed, x)
    return x


def _with(op: str, x: Expression, number: float) -> Expression:
    return apply(op, x, constant(number, x.type))


def _rounded(word: Expression, dropped: int) -> Expression:
    """Without its lowest bits: to the nearest, and at a tie to the even one."""
    is_odd = _with("bit_and", shifted(word, -dropped), 1)
    return shifted(apply("add", _with("add", word, 2 ** (dropped - 1) - 1), is_odd), -dropped)


# What the exponents of a float and a half differ by, in a float's bits.
_BIAS = (127 - 15) << 23


def _half_bits(x: Expression) -> Expression:
    size = apply("fabs", x)
    normal = _rounded(_with("subtract", apply("float_bits", size), _BIAS), 13)
    # A NaN keeps its payload, since it may be any two bytes that were only moved.
    payload = _with("bit_and", shifted(apply("float_bits", x), -13), 0x3FF)
    payload = apply("where", cast(payload, BOOL), payload, constant(0x200, UNSIGNED))
    bits = _with(
        "bit_or", apply("where", apply("equal", x, x), constant(0, UNSIGNED), payload), 0x7C00
    )
    bits = apply("where", _with("less", size, 2**16), normal, bits)
    tiny = cast(apply("rint", _with("multiply", size, 2**24)), UNSIGNED)
    bits = apply("where", _with("less", size, 2**-14), tiny, bits)
    return apply("bit_or", bits, _with("bit_and", shifted(apply("float_bits", x), -16), 0x8000))


def _as_half(word: Expression) -> Expression:
    bits = _with("bit_and", word, 0x7FFF)
    biases = (constant(n * _BIAS, UNSIGNED) for n in (1, 2))
    bias = apply("where", _with("less", bits, 0x7C00), *biases)
    normal = apply("as_float", apply("add", shifted(bits, 13), bias))
    tiny = _with("multiply", cast(cast(bits, INT), FLOAT), 2**-24)
    size = apply("where", _with("less", bits, 0x400), tiny, normal)
    return apply("copysign", size, apply("as_float", shifted(word, 16)))
