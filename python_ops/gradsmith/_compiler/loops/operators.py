"""The types and the operators of expressions."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Type: TypeAlias = np.dtype[Any]

BOOL, INT, UNSIGNED, LONG, UNSIGNED_LONG, FLOAT, DOUBLE = map(
    np.dtype, ["bool", "int32", "uint32", "int64", "uint64", "float32", "float64"]
)
C_TYPES: dict[Type, str] = {
    BOOL: "bool",
    np.dtype("int8"): "signed char",
    np.dtype("uint8"): "unsigned char",
    np.dtype("int16"): "short",
    np.dtype("uint16"): "unsigned short",
    INT: "int",
    UNSIGNED: "unsigned",
    LONG: "long long",
    UNSIGNED_LONG: "unsigned long long",
    FLOAT: "float",
    DOUBLE: "double",
}


def storage_type(type: Type, is_scalar: bool) -> Type:
    """The type of the tensor behind a parameter. The op takes only two kinds of integer."""
    if type.kind not in "iu":
        return type
    return LONG if is_scalar or type.itemsize == 8 else INT


@dataclasses.dataclass(frozen=True)
class Operator:
    arity: int
    # The kinds of the operands, as NumPy names them.
    kinds: str
    # A function has no symbol. Of two operators, that with the higher precedence binds tighter.
    symbol: str = ""
    precedence: int = 20
    # Its value on whole numbers, or None where that must be left to run time.
    fold: Callable[..., Any] | None = None
    # Its type, where that is not the operands' own.
    result: Type | None = None

    @property
    def compares(self) -> bool:
        return self.result is BOOL


def _quotient(a: int, b: int) -> int | None:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else None


def _remainder(a: int, b: int) -> int | None:
    return abs(a) % abs(b) * (-1 if a < 0 else 1) if b else None


def _shift(move: Callable[[int, int], int]) -> Callable[[int, int], int | None]:
    return lambda a, b: move(a, b) if 0 <= b < 64 else None


def _comparison(symbol: str, precedence: int, fold: Callable[..., bool]) -> Operator:
    return Operator(2, "biuf", symbol, precedence, fold, BOOL)


# C has each as `name` for double, and as `namef` for float.
LIBRARY = {
    **dict.fromkeys(["sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "erf", "erfc"], 1),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos"], 1),
    **dict.fromkeys(["atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "fabs"], 1),
    **dict.fromkeys(["floor", "ceil", "trunc", "round", "rint", "y0", "y1"], 1),
    **dict.fromkeys(["pow", "atan2", "copysign", "fmax", "fmin", "fmod", "hypot"], 2),
    "fma": 3,
}
# Only derivatives use these. Generated code defines them.
HELPERS = {"up": 2, "both": 2, "sign": 1, "tanh_slope": 1}
# To the nearest 16-bit real, by its dtype. The result stays a float, and the slope is 1.
ROUNDINGS = {"float16": "to_half", "bfloat16": "to_bfloat"}
# From a real to its bits, and back. Generated code defines these too.
BIT_CASTS = {
    "float_bits": Operator(1, "f", result=UNSIGNED),
    "double_bits": Operator(1, "f", result=UNSIGNED_LONG),
    "as_float": Operator(1, "u", result=FLOAT),
    "as_double": Operator(1, "u", result=DOUBLE),
}

PREFIX_PRECEDENCE = 14

OPERATORS: dict[str, Operator] = {
    **{name: Operator(arity, "f") for name, arity in (LIBRARY | HELPERS).items()},
    **dict.fromkeys(ROUNDINGS.values(), Operator(1, "f")),
    **BIT_CASTS,
    "negative": Operator(1, "iuf", "-", PREFIX_PRECEDENCE, operator.neg),
    "bit_not": Operator(1, "iu", "~", PREFIX_PRECEDENCE, operator.invert),
    "not": Operator(1, "b", "!", PREFIX_PRECEDENCE, operator.not_),
    "multiply": Operator(2, "iuf", "*", 13, operator.mul),
    "divide": Operator(2, "iuf", "/", 13, _quotient),
    "remainder": Operator(2, "iu", "%", 13, _remainder),
    "add": Operator(2, "iuf", "+", 12, operator.add),
    "subtract": Operator(2, "iuf", "-", 12, operator.sub),
    "shift_left": Operator(2, "iu", "<<", 11, _shift(operator.lshift)),
    "shift_right": Operator(2, "iu", ">>", 11, _shift(operator.rshift)),
    "less": _comparison("<", 10, operator.lt),
    "less_equal": _comparison("<=", 10, operator.le),
    "greater": _comparison(">", 10, operator.gt),
    "greater_equal": _comparison(">=", 10, operator.ge),
    "equal": _comparison("==", 9, operator.eq),
    "not_equal": _comparison("!=", 9, operator.ne),
    "bit_and": Operator(2, "iu", "&", 8, operator.and_),
    "bit_xor": Operator(2, "iu", "^", 7, operator.xor),
    "bit_or": Operator(2, "iu", "|", 6, operator.or_),
    "and": Operator(2, "b", "&&", 5, operator.and_),
    "or": Operator(2, "b", "||", 4, operator.or_),
    # Its first operand is a condition.
    "where": Operator(3, "biuf", "?", 3),
}
