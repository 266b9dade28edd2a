"""The primitives of a kernel's graph, each as the rule that checks it and gives its type and shape.

Their names, operands and attributes are stored in users' models. A graph from a file meets no other
check than these, so each rule rejects whatever the later stages could not compile safely.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from gradsmith.compiler._axes import (
    MAX_LENGTH,
    Axis,
    Shape,
    broadcast,
    join,
    lengths_of,
    ones,
)
from gradsmith.ops._record import RECORDS

if TYPE_CHECKING:
    from gradsmith.compiler._graph import Node

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int32", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)
MAX_K = 64

Type: TypeAlias = tuple[str, Shape]
# For each axis: None makes a new one, an int picks, and (start, stop, step) slices.
Key: TypeAlias = tuple[int | tuple[int | None, int | None, int | None] | None, ...]
WHOLE = (None, None, None)

RULES: dict[str, Callable[..., Type]] = {}

# The formulas of ops_cc/math that a graph may apply, with their numbers of operands.
FORMULAS: dict[str, int] = {
    **{name: len(r.rules) for name, r in RECORDS.items() if r.elementwise and r.rules},
    "FiniteOrZero": 1,
    "NormScale": 1,
    "FloorDivide": 2,
    "FloorModulo": 2,
}
del FORMULAS["Where"]
COMPARISONS: tuple[str, ...] = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")
# The functions of loops/integers.h.
INTEGER_FORMULAS: dict[str, int] = {
    **dict.fromkeys(["Negative", "Abs", "Sign", "Square"], 1),
    **dict.fromkeys(["Add", "Subtract", "Multiply", "Maximum", "Minimum"], 2),
    **dict.fromkeys(["FloorDivide", "FloorModulo"], 2),
    "ClipByValue": 3,
}
FOLDS = {"ReduceSum": "Add", "ReduceMax": "Maximum", "ReduceMin": "Minimum"}


def _rule(*names: str) -> Callable[[Callable[..., Type]], Callable[..., Type]]:
    def register(rule: Callable[..., Type]) -> Callable[..., Type]:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _whole(value: Any, what: str, least: int = 0, most: int = MAX_LENGTH) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{what} must be an integer from {least} to {most}, not {value!r:.40}")
    return value


def _axis(x: "Node", axis: Any) -> Axis:
    return x.shape[_whole(axis, "the axis", 0, len(x.shape) - 1)]


def _one_of(value: Any, what: str, choices: Any) -> Any:
    if value not in choices:
        raise TypeError(f"{what} must be one of {', '.join(map(str, choices))}, not {value!s:.40}")
    return value


def _same_type(operands: tuple["Node", ...], allowed: tuple[str, ...] = DTYPES) -> str:
    if not operands:
        raise ValueError("at least one operand is needed")
    first, *others = (operand.dtype for operand in operands)
    for other in others:
        if other != first:
            raise TypeError(f"the types {first} and {other} meet; bring them to one with gs.cast")
    return _one_of(first, "the type", allowed)


def _joint_shape(operands: tuple["Node", ...], count: int) -> Shape:
    if len(operands) != count:
        raise ValueError(f"{count} operands are needed, not {len(operands)}")
    return functools.reduce(broadcast, (operand.shape for operand in operands))


def _equal(first: Shape, second: Shape, a: "Node", b: "Node", rule: str = "must be equal") -> Shape:
    joint = join(first, second)
    if joint is None:
        raise ValueError(f"shapes {lengths_of(a.shape)} and {lengths_of(b.shape)} {rule}")
    return joint


def _replaced(shape: Shape, axis: int, new: Shape, count: int = 1) -> Shape:
    return shape[:axis] + new + shape[axis + count :]


@_rule("Constant")
def _constant(*, dtype: str, value: str | int) -> Type:
    if _one_of(dtype, "the type", DTYPES) in FLOATS:
        if type(value) is not str or float.fromhex(value).hex() != value:
            raise ValueError("a real constant must be in Python's hexadecimal form")
    elif dtype == "bool":
        _whole(value, "a truth value", 0, 1)
    else:
        limit = 2**31 if dtype == "int32" else 2**63
        _whole(value, f"a constant of type {dtype}", -limit, limit - 1)
    return dtype, ()


@_rule("Length")
def _length(x: "Node", *, axis: int) -> Type:
    _axis(x, axis)
    return "int64", ()


@_rule("Range")
def _range(*, length: int) -> Type:
    return "int64", (Axis(_whole(length, "the length"), fixed=True),)


@_rule("Positions")
def _positions(x: "Node", *, axis: int) -> Type:
    """The range as long as an axis of `x`."""
    return "int64", (_axis(x, axis),)


def _formula(name: str, *operands: "Node") -> Type:
    allowed = FLOATS * (name in FORMULAS) + INTEGERS * (name in INTEGER_FORMULAS)
    count = FORMULAS.get(name) or INTEGER_FORMULAS[name]
    return _same_type(operands, allowed), _joint_shape(operands, count)


RULES.update({name: functools.partial(_formula, name) for name in FORMULAS | INTEGER_FORMULAS})


@_rule("Gradient")
def _gradient(*operands: "Node", of: str, input: int) -> Type:
    """The gradient formula of an elementwise op, on its upstream gradient and its inputs."""
    if of not in FORMULAS or of not in RECORDS:
        raise ValueError(f"there is no formula {of!r:.40}")
    _whole(input, "the input", 0, FORMULAS[of] - 1)
    return _same_type(operands, FLOATS), _joint_shape(operands, FORMULAS[of] + 1)


@_rule(*COMPARISONS)
def _comparison(a: "Node", b: "Node") -> Type:
    _same_type((a, b), INTEGERS + FLOATS)
    return "bool", broadcast(a.shape, b.shape)


@_rule("And", "Or")
def _connective(a: "Node", b: "Node") -> Type:
    return _same_type((a, b), ("bool",)), broadcast(a.shape, b.shape)


@_rule("Not")
def _not(x: "Node") -> Type:
    return _same_type((x,), ("bool",)), x.shape


@_rule("Where")
def _where(condition: "Node", x: "Node", y: "Node") -> Type:
    _one_of(condition.dtype, "the type of a condition", ["bool"])
    return _same_type((x, y)), _joint_shape((condition, x, y), 3)


@_rule("Rarely")
def _rarely(condition: "Node", x: "Node") -> Type:
    """`where(condition, x, 0)`, for a condition so rare that loops should test it first."""
    _same_type((x,), FLOATS)
    return _where(condition, x, x)


@_rule("Cast")
def _cast(x: "Node", *, dtype: str) -> Type:
    return _one_of(dtype, "the type", DTYPES), x.shape


@_rule("StopGradient")
def _stop_gradient(x: "Node") -> Type:
    return x.dtype, x.shape


@_rule("Saved")
def _saved(x: "Node", copy: "Node") -> Type:
    """`x`, whose value is read from a copy, and whose gradient still goes to `x`."""
    _same_type((copy,), next(kind for kind in (FLOATS, INTEGERS, ("bool",)) if x.dtype in kind))
    return x.dtype, _equal(x.shape, copy.shape, x, copy)


@_rule("Match")
def _match(x: "Node", like: "Node", *, last_only: bool) -> Type:
    """`x`, whose shape or last axis must be that of `like`."""
    if not _one_of(last_only, "last_only", [False, True]):
        return x.dtype, _equal(x.shape, like.shape, x, like)
    rule = "must have the same last axis"
    return x.dtype, x.shape[:-1] + _equal(x.shape[-1:], like.shape[-1:] or ones(2), x, like, rule)


@_rule("BroadcastLike")
def _broadcast_like(x: "Node", like: "Node") -> Type:
    return x.dtype, broadcast(x.shape, like.shape)


@_rule("SumLike")
def _sum_like(x: "Node", like: "Node") -> Type:
    pairs = zip(reversed(like.shape), reversed(x.shape), strict=False)
    if len(like.shape) > len(x.shape) or not all(a.stretches_to(b) or a.join(b) for a, b in pairs):
        raise ValueError(f"cannot sum shape {lengths_of(x.shape)} to {lengths_of(like.shape)}")
    return _same_type((x,), FLOATS), like.shape


@_rule(*FOLDS)
def _fold(x: "Node", *, axes: tuple[int, ...]) -> Type:
    """The reduced axes stay, with length 1."""
    shape = x.shape
    for axis in axes:
        _axis(x, axis)
        shape = _replaced(shape, axis, ones(1))
    return _same_type((x,), INTEGERS + FLOATS), shape


@_rule("Best")
def _best(x: "Node", *, k: int, largest: bool, needs: int) -> Type:
    """Where the k best values lie along the last axis, which `needs` so many. NaN is best of all.

    Ties go to the lower index. On an axis shorter than k, the places past its end are 0.
    """
    _one_of(largest, "largest", [False, True])
    axis = _axis(x, len(x.shape) - 1)
    if axis.length is not None and axis.length < _whole(needs, "needs", 0, MAX_K):
        raise ValueError(f"an axis of length {axis.length} does not hold {needs} values")
    # On the CPU an index rides in a lane as wide as a float32.
    if axis.length is not None and axis.length >= 2**32:
        raise ValueError(f"cannot choose among {axis.length} values; the limit is 2**32 - 1")
    axis.require(_whole(needs, "needs", 0, MAX_K), 2**32 - 1)
    axis.expect_data()
    _same_type((x,), INTEGERS + FLOATS)
    return "int64", (*x.shape[:-1], Axis(_whole(k, "k", 1, MAX_K), fixed=True))


@_rule("Extremum")
def _extremum(x: "Node", best: "Node", *, largest: bool) -> Type:
    """The largest or smallest value along the last axis, given where the best two lie."""
    _one_of(largest, "largest", [False, True])
    _same_type((best,), ("int64",))
    _axis(x, len(x.shape) - 1).expect_data()
    rows = _equal((*x.shape[:-1], Axis(2, fixed=True)), best.shape, x, best)[:-1]
    return _same_type((x,), FLOATS), rows + ones(1)


@_rule("Search")
def _search(sequence: "Node", values: "Node", *, right: bool) -> Type:
    _one_of(right, "right", [False, True])
    _same_type((sequence, values), INTEGERS + FLOATS)
    _axis(sequence, len(sequence.shape) - 1).expect_data()
    if len(sequence.shape) > 1:
        rule = "may differ in their last axis only"
        _equal(sequence.shape[:-1], values.shape[:-1], sequence, values, rule)
    return "int64", values.shape


def _indexed(shape: Shape, key: Key) -> Shape:
    if sum(entry is not None for entry in key) != len(shape):
        raise ValueError(f"the index does not fit shape {lengths_of(shape)}")
    axes, result = iter(shape), []
    for entry in key:
        if entry is None or entry == WHOLE:
            result.append(Axis(1, fixed=True) if entry is None else next(axes))
            continue
        length = next(axes).fix()
        if isinstance(entry, tuple) and len(entry) == 3:
            for bound in entry:
                _whole(bound or 0, "a bound of a slice", -MAX_LENGTH)
            steps = range(length or 0)[slice(*entry)]
            result.append(Axis(None if length is None else len(steps), fixed=True))
            continue
        index = _whole(entry, "an index", -MAX_LENGTH)
        if length is not None and not -length <= index < length:
            raise ValueError(f"index {index} is out of range for an axis of length {length}")
    return tuple(result)


@_rule("Index")
def _index(x: "Node", *, key: Key) -> Type:
    return x.dtype, _indexed(x.shape, key)


@_rule("Embed")
def _embed(x: "Node", like: "Node", *, key: Key) -> Type:
    """The adjoint of Index: zeros shaped as `like`, with `x` at the key."""
    _equal(_indexed(like.shape, key), x.shape, x, like, "do not fit the index")
    return _same_type((x,), FLOATS), like.shape


@_rule("Transpose")
def _transpose(x: "Node", *, order: tuple[int, ...]) -> Type:
    shape = tuple(_axis(x, axis) for axis in order)
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{list(order)} is no order of the axes of shape {lengths_of(x.shape)}")
    return x.dtype, shape


def _regrouped(x: "Node", start: int, count: int, new: Shape) -> Shape:
    _whole(count, "the count", 0, len(x.shape) - _whole(start, "the start", 0, len(x.shape)))
    before = [axis.fix() for axis in x.shape[start : start + count]]
    after = [axis.fix() for axis in new]
    if None not in before + after and math.prod(before) != math.prod(after):  # type: ignore[arg-type]
        raise ValueError(f"cannot reshape axes of lengths {tuple(before)} to {tuple(after)}")
    return _replaced(x.shape, start, new, count)


@_rule("Reshape")
def _reshape(x: "Node", *, start: int, count: int, lengths: tuple[int, ...]) -> Type:
    """Replaces `count` axes from `start` on."""
    new = tuple(Axis(_whole(length, "a length")) for length in lengths)
    return x.dtype, _regrouped(x, start, count, new)


@_rule("ReshapeLike")
def _reshape_like(x: "Node", like: "Node", *, start: int, count: int) -> Type:
    """Replaces them so as to give the shape of `like`."""
    end = len(like.shape) - len(x.shape) + _whole(start, "the start") + _whole(count, "the count")
    return x.dtype, _equal(_regrouped(x, start, count, like.shape[start:end]), like.shape, x, like)


@_rule("Stack")
def _stack(*parts: "Node", axis: int) -> Type:
    dtype, shape = _same_type(parts), parts[0].shape
    for part in parts:
        shape = _equal(shape, part.shape, parts[0], part)
    new = Axis(len(parts), fixed=True)
    return dtype, _replaced(shape, _whole(axis, "the axis", 0, len(shape)), (new,), count=0)


@_rule("Concat")
def _concat(*parts: "Node", axis: int) -> Type:
    dtype, lengths = _same_type(parts), [_axis(part, axis).fix() for part in parts]
    others = _replaced(parts[0].shape, axis, ())
    for part in parts:
        rule = f"may differ along axis {axis} only"
        others = _equal(others, _replaced(part.shape, axis, ()), parts[0], part, rule)
    total = None if None in lengths else _whole(sum(filter(None, lengths)), "the length")
    return dtype, _replaced(others, axis, (Axis(total, fixed=True),), count=0)


@_rule("Part")
def _part(x: "Node", *parts: "Node", axis: int, which: int) -> Type:
    """The adjoint of Concat: the stretch of `x` where one of the parts lay."""
    _equal(_concat(*parts, axis=axis)[1], x.shape, x, parts[0], "do not fit")
    return x.dtype, parts[_whole(which, "the part", 0, len(parts) - 1)].shape


def _picks(table: Shape, indices: "Node", axis: int, batch_dims: int) -> Shape | None:
    _same_type((indices,), INTEGERS)
    _whole(batch_dims, "batch_dims", 0, min(len(indices.shape), len(table) - 1))
    table[_whole(axis, "the axis", batch_dims, len(table) - 1)].expect_data()
    batches = join(table[:batch_dims], indices.shape[:batch_dims])
    if batches is None:
        return None
    return batches + _replaced(table, axis, indices.shape[batch_dims:])[batch_dims:]


@_rule("Gather")
def _gather(
    params: "Node", indices: "Node", fill: "Node | None" = None, /, *, axis: int, batch_dims: int
) -> Type:
    """Without `fill`, an index out of range is an error."""
    shape = _picks(params.shape, indices, axis, batch_dims)
    if shape is None:
        raise ValueError(
            f"params of shape {lengths_of(params.shape)} and indices of shape "
            f"{lengths_of(indices.shape)} differ in their {batch_dims} batch axes"
        )
    if fill and fill.shape:
        raise ValueError(f"fill_value must be a scalar, not of shape {lengths_of(fill.shape)}")
    return _same_type((params, fill or params)), shape


@_rule("ScatterAdd")
def _scatter_add(
    updates: "Node", indices: "Node", ruler: "Node", *, axis: int, batch_dims: int, drop: bool
) -> Type:
    """The new axis is as long as the first of `ruler`."""
    _one_of(drop, "drop", [False, True])
    count = len(indices.shape) - _whole(batch_dims, "batch_dims", 0, len(indices.shape))
    table = _replaced(updates.shape, _whole(axis, "the axis"), (_axis(ruler, 0),), count)
    picks = _picks(table, indices, axis, batch_dims) if axis < len(table) else None
    if picks is None or join(picks, updates.shape) is None:
        raise ValueError(
            f"updates of shape {lengths_of(updates.shape)} do not fit indices of shape "
            f"{lengths_of(indices.shape)} at axis {axis}"
        )
    return _same_type((updates,), FLOATS), table
