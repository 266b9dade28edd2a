"""Each op that a kernel may use, in terms of primitives.

A form takes the tracer, and then the op's own arguments in order.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._compiler.elementwise import FORMULAS
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.frontends.tracing.tracer import FORMS, Tracer
from gradsmith._compiler.graph.axes import SHORT, is_short, lengths_of
from gradsmith._compiler.graph.ir import Node, Primitive
from gradsmith._compiler.graph.primitives.contraction import Contraction
from gradsmith._compiler.graph.primitives.indexing import Gather
from gradsmith._compiler.graph.primitives.movement import (
    ALL,
    BroadcastLike,
    Index,
    Stack,
    Transpose,
)
from gradsmith._compiler.graph.primitives.pointwise import (
    And,
    Elementwise,
    EnsureShape,
    Not,
    Or,
    StopGradient,
    Where,
    rounded,
)
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.primitives.reductions import (
    ArgTopK,
    Extremum,
    ReduceMax,
    ReduceMin,
    ReduceSum,
)
from gradsmith._compiler.graph.primitives.sources import Iota, Range
from gradsmith._compiler.schedule import costs
from gradsmith._convert import static_axes, static_int
from gradsmith.ops import _einsum

# Integer powers up to this one are products.
_MAX_PRODUCT_POWER = 16


def form(*ops: str) -> Callable[[Any], Any]:
    def register(function: Callable[..., Any]) -> Any:
        FORMS.update(dict.fromkeys(ops, function))
        return function

    return register


def position_of(axis: Any, x: Traced, new: bool = False) -> int:
    axis, rank = static_int("axis", "it", axis), x.ndim + new
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for shape {lengths_of(x.node.shape)}")
    return axis % rank


def indexed(t: Tracer, x: Traced, key: list[Any]) -> Traced:
    if all(entry == ALL for entry in key):
        return x
    result = t.add(Index(tuple(key)), x)
    result.weak = x.weak
    return result


def moved_last(t: Tracer, x: Traced, axis: int) -> Traced:
    order = (*(i for i in range(x.ndim) if i != axis), axis)
    return x if axis == x.ndim - 1 else t.add(Transpose(order), x)


def full_like(x: Traced, value: float) -> Traced:
    return x.tracer.add(BroadcastLike(), x.tracer.constant(value, x.dtype.name), x)


def reals(t: Tracer, *values: Any) -> list[Traced]:
    lifted = t.lift_all(values, floating=True)
    if not lifted[0].node.is_floating:
        raise TypeError(f"it takes real numbers, not {lifted[0].node.dtype}; convert with gs.cast")
    return lifted


def elementwise(op_type: str, t: Tracer, *values: Any) -> Traced:
    operands = t.lift_all(values) if FORMULAS[op_type].integers else reals(t, *values)
    if op_type in ("Equal", "NotEqual") and operands[0].node.dtype == "bool":
        operands = [t.cast(operand, "int32") for operand in operands]
    return t.add(Elementwise(op_type), *operands)


# The ops with arguments of their own are replaced below.
FORMS.update({x.name: functools.partial(elementwise, x.op_type) for x in FORMULAS.values()})


@form("silu")
def _silu(t: Tracer, x: Any, beta: Any) -> Traced:
    plain = isinstance(beta, int | float) and beta == 1
    return elementwise("Silu", t, x) if plain else elementwise("Swish", t, x, beta)


@form("gelu")
def _gelu(t: Tracer, x: Any, approximate: bool) -> Traced:
    return elementwise("GeluTanh" if approximate else "Gelu", t, x)


@form("gaussian")
def _gaussian(t: Tracer, x: Any, mu: Any, sigma: Any) -> Traced:
    if isinstance(mu, int | float) and isinstance(sigma, int | float) and (mu, sigma) == (0, 1):
        return elementwise("StandardGaussian", t, x)
    return elementwise("Gaussian", t, x, mu, sigma)


@form("divide")
def _divide(t: Tracer, x: Any, y: Any) -> Traced:
    x, y = t.lift_all([x, y], floating=True)
    if x.dtype.is_integer and y.dtype == x.dtype:  # As TensorFlow's `/`.
        x, y = t.cast(x, "float64"), t.cast(y, "float64")
    return elementwise("Divide", t, x, y)


@form("pow")
def _pow(t: Tracer, x: Any, y: Any) -> Traced:
    if not isinstance(y, int | float | np.number):
        return elementwise("Pow", t, x, y)
    (x,) = t.lift_all([x], floating=True)
    if abs(y) == 0.5:
        return elementwise("Sqrt" if y > 0 else "Rsqrt", t, x)
    if y not in range(-_MAX_PRODUCT_POWER, _MAX_PRODUCT_POWER + 1) or y == 0:
        return elementwise("Pow", t, x, y)
    if y < 0:
        return _pow(t, _divide(t, 1, x), -y)
    if y == 1:
        return x
    square = t.add(Elementwise("Square"), _pow(t, x, int(y) // 2))
    return t.add(Elementwise("Multiply"), square, x) if int(y) % 2 else square


FORMS["//"], FORMS["%"] = FORMS.pop("floor_divide"), FORMS.pop("floor_modulo")


def _logical(primitive: Primitive | None, t: Tracer, *values: Any) -> Traced:
    operands = [t.lift(value, "bool") for value in values]
    if any(operand.node.dtype != "bool" for operand in operands):
        raise TypeError("it takes boolean values; comparisons beside it need parentheses")
    return t.add(primitive, *operands) if primitive else elementwise("NotEqual", t, *operands)


for _symbol, _primitive in {"&": And(), "|": Or(), "~": Not(), "^": None}.items():
    FORMS[_symbol] = functools.partial(_logical, _primitive)


@form("where")
def _where(t: Tracer, condition: Any, x: Any, y: Any) -> Traced:
    if x is None or y is None:
        raise TypeError("inside a kernel it needs both x and y")
    result = t.add(Where(), t.lift(condition, "bool"), *t.lift_all([x, y]))
    result.weak = isinstance(x, int) and isinstance(y, int)
    return result


@form("cast")
def _cast(t: Tracer, x: Any, dtype: Any) -> Traced:
    dtype = tf.as_dtype(dtype)
    x = t.lift(x, dtype.name if dtype.is_floating else None)
    return Traced(t, rounded(t.cast(x, dtype.name).node))


@form("stop_gradient")
def _stop_gradient(t: Tracer, x: Any) -> Traced:
    return t.add(StopGradient(), t.lift(x))


def _reduction(*ops: str) -> Callable[[Any], Any]:
    """For a function of a tensor and its axes, which keeps those."""

    def register(function: Callable[[Tracer, Traced, tuple[int, ...]], Traced]) -> Any:
        def with_axes(t: Tracer, x: Any, axis: Any, keepdims: bool) -> Traced:
            x = t.lift(x)
            given = range(x.ndim) if axis is None else static_axes(ops[0], axis)
            axes = tuple(sorted({position_of(one, x) for one in given}))
            if len(axes) < len(given):
                raise ValueError(f"an axis is given twice for shape {lengths_of(x.node.shape)}")
            result = function(t, x, axes)
            return indexed(
                t, result, [0 if i in axes and not keepdims else ALL for i in range(x.ndim)]
            )

        form(*ops)(with_axes)
        return function

    return register


@_reduction("reduce_sum")
def _sum(t: Tracer, x: Traced, axes: tuple[int, ...]) -> Traced:
    return t.add(ReduceSum(axes), x)


@_reduction("reduce_mean")
def _mean(t: Tracer, x: Traced, axes: tuple[int, ...]) -> Traced:
    (x,) = reals(t, x)
    return _sum(t, x, axes) / math.prod(x.shape[axis] for axis in axes)


def is_searched_for_extrema(x: Traced, axis: int) -> bool:
    """Whether their gradient would go over a whole broadcast again, unless told where to look."""
    shape = x.node.shape
    return x.node.is_floating and not is_short(shape[axis]) and x.tracer.graph.is_broadcast(shape)


def _extremum(largest: bool, t: Tracer, x: Traced, axes: tuple[int, ...]) -> Traced:
    if len(axes) != 1 or not is_searched_for_extrema(x, axes[0]):
        return t.add(ReduceMax(axes) if largest else ReduceMin(axes), x)
    rows = moved_last(t, x, axes[0])
    best = t.add(ArgTopK(k=2, largest=largest, min_length=0), rows)
    value = t.add(Extremum(largest), rows, best)[..., 0]
    return indexed(t, value, [None if axis in axes else ALL for axis in range(x.ndim)])


_reduction("reduce_max")(functools.partial(_extremum, True))
_reduction("reduce_min")(functools.partial(_extremum, False))


def _peak(t: Tracer, x: Traced, axes: tuple[int, ...]) -> Traced:
    """The largest value, for a shift or a scale that drops out of the result."""
    return t.add(ReduceMax(axes), t.add(StopGradient(), x))


@_reduction("reduce_logsumexp")
def _logsumexp(t: Tracer, x: Traced, axes: tuple[int, ...]) -> Traced:
    (x,) = reals(t, x)
    peak = _peak(t, x, axes)
    total = _sum(t, t.add(Elementwise("Exp"), x - t.add(Elementwise("FiniteOrZero"), peak)), axes)
    # An infinite peak is the result as it stands, and no gradient goes to its row.
    return t.add(Elementwise("Log"), _where(t, abs(peak) == math.inf, 1, total)) + peak


@_reduction("norm")
def _norm(t: Tracer, x: Traced, axes: tuple[int, ...]) -> Traced:
    (x,) = reals(t, x)
    scale = t.add(Elementwise("NormScale"), _peak(t, abs(x), axes))
    squares = _sum(t, t.add(Elementwise("Square"), x * scale), axes)
    # The root's infinite slope at 0 gets no upstream gradient.
    return _where(t, squares == 0, 0, t.add(Elementwise("Sqrt"), squares)) / scale


def _shifted(t: Tracer, logits: Any, axis: Any) -> tuple[Traced, tuple[int]]:
    (x,) = reals(t, logits)
    axes = (position_of(-1 if axis is None else axis, x),)
    return x - _peak(t, x, axes), axes


@form("softmax")
def _softmax(t: Tracer, logits: Any, axis: Any) -> Traced:
    x, axes = _shifted(t, logits, axis)
    return t.add(Elementwise("Exp"), x) / _sum(t, t.add(Elementwise("Exp"), x), axes)


@form("log_softmax")
def _log_softmax(t: Tracer, logits: Any, axis: Any) -> Traced:
    x, axes = _shifted(t, logits, axis)
    return x - t.add(Elementwise("Log"), _sum(t, t.add(Elementwise("Exp"), x), axes))


@form("softmax_cross_entropy")
def _cross_entropy(t: Tracer, labels: Any, logits: Any) -> Traced:
    surprise, labels = -_log_softmax(t, logits, -1), t.lift(labels)
    last = surprise.ndim - 1
    if labels.dtype.is_integer and labels.ndim == last:
        return t.add(Gather(axis=last, batch_dims=last), surprise, labels)
    weights = labels if labels.node.is_floating else t.cast(labels, surprise.node.dtype)
    weighted = t.add(Elementwise("Up"), t.add(EnsureShape(), weights, surprise), surprise)
    return _sum(t, weighted, (last,))[..., 0]


@form("mse")
def _mse(t: Tracer, y_true: Any, y_pred: Any, axis: Any) -> Traced:
    y_true, y_pred = reals(t, y_true, y_pred)
    errors = t.add(EnsureShape(), y_true, y_pred) - y_pred
    return FORMS["reduce_mean"](t, t.add(Elementwise("Square"), errors), axis, False)


def _vectors(t: Tracer, a: Any, b: Any, rank: int = 1) -> list[Traced]:
    a, b = t.lift_all([a, b])
    if min(a.ndim, b.ndim) < rank:
        shapes = f"{lengths_of(a.node.shape)} and {lengths_of(b.node.shape)}"
        raise ValueError(f"shapes {shapes} must both have a rank of {rank} or more")
    return [a, b]


@form("dot")
def _dot(t: Tracer, a: Any, b: Any) -> Traced:
    a, b = _vectors(t, a, b)
    products = t.add(EnsureShape(last_only=True), a, b) * b
    return _sum(t, products, (products.ndim - 1,))[..., 0]


@form("outer")
def _outer(t: Tracer, a: Any, b: Any) -> Traced:
    a, b = _vectors(t, a, b)
    return a[..., :, None] * b[..., None, :]


@form("cross")
def _cross(t: Tracer, a: Any, b: Any) -> Traced:
    three = t.add(Range(3))
    a, b = (t.add(EnsureShape(last_only=True), vector, three) for vector in _vectors(t, a, b))
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return t.add(Stack(parts[0].ndim), *parts)


def transposed(a: Traced) -> Traced:
    return moved_last(a.tracer, a, a.ndim - 2)


def _is_layer(t: Tracer, product: MatrixProduct, a: Node, b: Node) -> bool:
    """Whether it applies weights to rows, or gives their gradient."""
    if (a.rank, b.rank) != (2, 2):
        return False
    inputs, outputs = a.shape[1].length or 0, b.shape[not product.transpose_b].length or 0
    rows = a.shape[0].length or 0
    if t.is_in_loop or a.steps or b.steps:
        return costs.is_layer_in_loop(rows, inputs, outputs)
    if not 0 < min(inputs, outputs) <= max(inputs, outputs) <= costs.WIDEST_LAYER:
        is_of_pairs = min(rows or math.inf, outputs) > max(inputs, costs.WIDEST_CELL)
        is_large = min(rows or math.inf, inputs, outputs) > costs.FEW_TERMS
        return t.stores_products and is_large and not is_of_pairs
    # The first and the last layer of a network are narrow, and go the way of the others.
    widens = outputs > SHORT and not (product.transpose_a or product.transpose_b)
    return bool(a.graph.matrices) or widens or costs.is_layer(inputs, outputs)


def labelled_product(
    a: _einsum.Labelled, b: _einsum.Labelled, kept: Collection[_einsum.Label]
) -> _einsum.Labelled:
    """A contraction if it is large and may be stored, and else a sum that is fused."""
    t, (left, right) = (
        a.tensor.tracer,
        (dict(zip(x.labels, x.tensor.node.shape, strict=True)) for x in (a, b)),
    )
    axes, shared = left | right, left.keys() & right.keys()
    groups = left.keys() - shared, shared - set(kept), right.keys() - shared
    sizes = [math.prod(axes[label].known or math.inf for label in x) for x in groups]
    is_small = t.is_in_loop or a.tensor.node.steps or b.tensor.node.steps
    is_small = is_small and math.prod(sizes) <= costs.SMALL_PRODUCT
    if not t.stores_products or is_small or not costs.is_large_product(*sizes):
        return _einsum.broadcast_product(a, b, kept)
    for label in (x for x in a.labels if isinstance(x, int) and x in shared):
        a, b = _stretched(a, b, label), _stretched(b, a, label)
    labels = list(dict.fromkeys(a.labels + b.labels))
    result = sorted((x for x in labels if x in kept), key=list(kept).index)
    numbers = (tuple(map(labels.index, x)) for x in (a.labels, b.labels, result))
    return _einsum.Labelled(t.add(Contraction(*numbers), a.tensor, b.tensor), result)


def _stretched(x: _einsum.Labelled, other: _einsum.Labelled, label: int) -> _einsum.Labelled:
    """Broadcast along an axis of the other's, unless it is sure to have that length."""
    t, axis, source = x.tensor.tracer, x.labels.index(label), other.labels.index(label)
    if other.tensor.node.shape[source].stretches_surely_to(x.tensor.node.shape[axis]):
        return x
    steps = t.add(Iota(source), other.tensor)[(..., *[None] * (x.tensor.ndim - 1 - axis))]
    return x._replace(tensor=t.add(BroadcastLike(), x.tensor, steps))


@form("matmul")
def _matmul(t: Tracer, a: Any, b: Any, *options: Any) -> Traced:
    a, b = _vectors(t, a, b, rank=2)
    transpose_a, transpose_b, adjoint_a, adjoint_b, _, _, output_type, *_ = options or [None] * 7
    if output_type is not None:
        a, b = _cast(t, a, output_type), _cast(t, b, output_type)
    product = MatrixProduct(bool(transpose_a or adjoint_a), bool(transpose_b or adjoint_b))
    if _is_layer(t, product, a.node, b.node):
        return t.add(product, a, b)
    if t.stores_products:
        left, right = "ki" if product.transpose_a else "ik", "jk" if product.transpose_b else "kj"
        terms, result = _einsum.parse(f"...{left},...{right}->...ij", [a.ndim, b.ndim])
        first, second = map(_einsum.Labelled, (a, b), terms)
        found = labelled_product(first, second, result)
        if isinstance(found.tensor.node.primitive, Contraction):
            return found.tensor
    rows = transposed(a) if product.transpose_a else a
    columns = b if product.transpose_b else transposed(b)
    try:
        return _dot(t, rows[..., :, None, :], columns[..., None, :, :])
    except ValueError:
        shapes = f"{lengths_of(a.node.shape)} and {lengths_of(b.node.shape)}"
        raise ValueError(f"cannot multiply shapes {shapes}") from None
