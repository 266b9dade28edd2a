"""Scalar expressions, which have no effects and touch no memory."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gradsmith._compiler.loops.operators import BOOL, DOUBLE, FLOAT, LONG, OPERATORS, UNSIGNED, Type

_ages = itertools.count()


@dataclasses.dataclass(eq=False)
class Named:
    """Something that a statement can read or change. Names need not be unique."""

    name: str
    type: Type
    age: int = dataclasses.field(default_factory=lambda: next(_ages), init=False, repr=False)


AnyNamed = TypeVar("AnyNamed", bound=Named)


def ordered(things: Iterable[AnyNamed]) -> list[AnyNamed]:
    """A set's own order differs between runs, and would give other code for the same kernel."""
    return sorted(things, key=lambda thing: thing.age)


@dataclasses.dataclass(eq=False)
class Variable(Named):
    size = 1

    @property
    def variables(self) -> frozenset["Variable"]:
        return frozenset([self])


@dataclasses.dataclass(frozen=True)
class Constant:
    # A float is not rounded to its type, so that it keeps its digits when a kernel is widened.
    value: Any
    type: Type
    # Tells -0.0 from 0.0.
    text: str

    size = 1

    @property
    def variables(self) -> frozenset[Variable]:
        return frozenset()


@dataclasses.dataclass(frozen=True)
class Apply:
    """An operator, or "cast"."""

    op: str
    operands: tuple["Expression", ...]
    type: Type

    @functools.cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*(operand.variables for operand in self.operands))

    @functools.cached_property
    def size(self) -> int:
        return 1 + sum(operand.size for operand in self.operands)


Expression: TypeAlias = Variable | Constant | Apply

BUILT_IN = {
    name: tuple(Variable(f"{name}.{axis}", UNSIGNED) for axis in "xyz")
    for name in ("threadIdx", "blockIdx", "blockDim", "gridDim")
}
BUILT_INS = tuple(itertools.chain(*BUILT_IN.values()))
# What the launch gives for `extern __shared__` arrays. Only gradients read it.
SHARED_BYTES = Variable("shared_bytes", LONG)


def constant(value: Any, type: Type) -> Constant:
    """Whole numbers wrap, as they do in C."""
    if type.kind in "iu":
        least = int(np.iinfo(type).min)
        value = (int(value) - least) % 2 ** (8 * type.itemsize) + least
    else:
        value = float(value) if type.kind == "f" else bool(value)
    return Constant(value, type, repr(value))


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


def is_constant(expression: Expression, value: Any) -> bool:
    return isinstance(expression, Constant) and expression.value == value


def operands_of(expression: Expression, op: str) -> tuple[Expression, ...]:
    """None at all, unless it applies this operator."""
    return expression.operands if isinstance(expression, Apply) and expression.op == op else ()


def as_single(value: float) -> np.float32:
    with np.errstate(over="ignore"):
        return np.float32(value)


def cast(x: Expression, type: Type) -> Expression:
    if x.type == type:
        return x
    if type == BOOL:
        return apply("not_equal", x, constant(0, x.type))
    if isinstance(x, Constant):
        is_exact = x.type == FLOAT and float(as_single(x.value)) == x.value
        if x.type.kind != "f" or type == FLOAT or (type == DOUBLE and is_exact):
            return constant(x.value, type)
    if x.type.kind in "iu" and type.kind in "iu" and 4 <= type.itemsize <= x.type.itemsize:
        # `i += blockDim.x` leaves the type of i and comes back. Here it becomes a plain step.
        for op in ("add", "subtract"):
            if sides := operands_of(x, op):
                inner = operands_of(sides[0], "cast")
                if inner and inner[0].type == type:
                    return apply(op, inner[0], cast(sides[1], type))
    return Apply("cast", (x,), type)


def apply(op: str, *operands: Expression) -> Expression:
    """Raises TypeError unless the operands suit the operator."""
    operator = OPERATORS[op]
    values = operands[1:] if op == "where" else operands
    if (
        len(operands) != operator.arity
        or any(x.type != values[0].type or x.type.kind not in operator.kinds for x in values)
        or (op == "where" and operands[0].type != BOOL)
        or ("b" not in operator.kinds and values[0].type.itemsize < 4)
    ):
        raise TypeError(f"{op} does not take ({', '.join(x.type.name for x in operands)})")
    type = values[0].type if operator.result is None else operator.result
    known = [x.value for x in operands if isinstance(x, Constant)]
    is_exact = values[0].type.kind != "f" or op == "negative"
    if operator.fold and is_exact and len(known) == len(operands):
        value = operator.fold(*known)
        if value is not None:
            return constant(value, type)
    return _simpler(op, *operands) or Apply(op, operands, type)


_OPPOSITES = {"less": "greater_equal", "less_equal": "greater", "equal": "not_equal"}
_OPPOSITES |= {opposite: op for op, opposite in _OPPOSITES.items()}


def _simpler(op: str, a: Expression, *rest: Expression) -> Expression | None:
    if (
        op == "not"
        and isinstance(a, Apply)
        and a.op in _OPPOSITES
        and a.operands[0].type.kind != "f"
    ):
        return apply(_OPPOSITES[a.op], *a.operands)
    if not rest:
        return next(iter(operands_of(a, op)), None) if op in ("not", "negative") else None
    b = rest[0]
    if op == "where":
        if isinstance(a, Constant) or b == rest[1]:
            return rest[1] if a == FALSE else b
    elif op in ("and", "or"):
        for one, other in ((a, b), (b, a)):
            if isinstance(one, Constant):
                return other if one.value == (op == "and") else one
    elif op in ("add", "subtract"):
        if is_constant(b, 0):
            return a
        if is_constant(a, 0):
            return b if op == "add" else apply("negative", b)
        if negated := operands_of(b, "negative"):
            return apply("subtract" if op == "add" else "add", a, *negated)
    elif op in ("multiply", "up", "both"):
        return _simpler_product(op, a, b)
    elif op == "divide" and is_constant(b, 1):
        return a
    return None


def _simpler_product(op: str, a: Expression, b: Expression) -> Expression | None:
    for one, other in ((a, b), (b, a)):
        if is_constant(one, 1):
            return other
        vanishes = op == "both" or (op == "up" and one is a) or one.type.kind != "f"
        if vanishes and is_constant(one, 0):
            return one
    if op != "multiply" and any(
        isinstance(x, Constant) and x.value != 0 and math.isfinite(x.value)
        for x in ((a, b) if op == "up" else (b,))
    ):
        return apply("multiply", a, b)
    return None


def substituted(x: Expression, replace: Callable[[Expression], Expression]) -> Expression:
    """With each of its parts replaced, from the innermost out."""
    if isinstance(x, Apply):
        operands = [substituted(operand, replace) for operand in x.operands]
        if any(new is not old for new, old in zip(operands, x.operands, strict=True)):
            x = cast(operands[0], x.type) if x.op == "cast" else apply(x.op, *operands)
    return replace(x)


def conjuncts(condition: Expression, holds: bool = True) -> Iterator[tuple[Expression, bool]]:
    """The parts of a condition whose truth follows from its own."""
    if negated := operands_of(condition, "not"):
        yield from conjuncts(negated[0], not holds)
    elif parts := operands_of(condition, "and" if holds else "or"):
        for part in parts:
            yield from conjuncts(part, holds)
    else:
        yield condition, holds


def _thread_and_count() -> tuple[Expression, Expression]:
    number: Expression = constant(0, UNSIGNED)
    count: Expression = constant(1, UNSIGNED)
    for place, side in zip(BUILT_IN["threadIdx"], BUILT_IN["blockDim"], strict=True):
        number = apply("add", number, apply("multiply", place, count))
        count = apply("multiply", count, side)
    return cast(number, LONG), cast(count, LONG)


# A thread's number in its block, and how many threads that has.
THREAD, THREADS = _thread_and_count()
