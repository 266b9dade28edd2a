"""Gradsmith's own ops, so that code which mixes them with TensorFlow's is fused as a whole."""

import functools
from collections.abc import Callable
from typing import Any

from gradsmith._compiler.elementwise import FORMULAS, Formula
from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    Unsupported,
    decompose_all,
    decomposes,
    gs,
    same_shape,
    tracer,
)
from gradsmith._compiler.frontends.tracing.forms import elementwise
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, SumLike
from gradsmith._compiler.graph.primitives.pointwise import Elementwise, ElementwiseGradient
from gradsmith._compiler.graph.saving import is_cut
from gradsmith._compiler.kernels import load
from gradsmith._tf.kernel_op import GRADIENT_LABEL
from gradsmith._tf.library import PREFIX


def _like_result(upstream: Traced, *operands: Traced) -> Traced:
    """An upstream gradient has the whole shape of the result, and is not broadcast."""
    return same_shape(
        upstream, functools.reduce(functools.partial(tracer().add, BroadcastLike()), operands)
    )


def _enter_formula(formula: Formula) -> None:
    @decomposes(PREFIX + formula.op_type)
    def value(*operands: Traced) -> Traced:
        if formula.op_type == "Where":
            return gs.where(*operands)
        return elementwise(formula.op_type, tracer(), *operands)

    def gradients(upstream: Traced, *operands: Traced, skip: list[int]) -> list[Traced]:
        t, upstream = tracer(), _like_result(upstream, *operands)

        def slope(i: int) -> Traced:
            if not (formula.inline and formula.derivatives[i]):
                return t.add(ElementwiseGradient(formula.op_type, i), upstream, *operands)
            op = Elementwise(formula.op_type)
            return Traced(t, op.derivative(t.add(op, *operands).node, upstream.node, i))

        return [t.add(SumLike(), slope(i), x) for i, x in enumerate(operands)]

    if any(formula.derivatives) and formula.op_type != "Where":
        decomposes(f"{PREFIX}{formula.op_type}Grad")(gradients)


for _formula in FORMULAS.values():
    if _formula.native:
        _enter_formula(_formula)


def _reduction(name: str) -> Callable[..., Traced]:
    def reduce(x: Traced, *, axes: list[int], all_axes: bool, keepdims: bool) -> Traced:
        return getattr(gs, name)(x, axis=None if all_axes else axes, keepdims=keepdims)

    return reduce


def _mse(a: Traced, b: Traced, *, axes: list[int], all_axes: bool, keepdims: bool) -> Traced:
    squares = gs.square(same_shape(a, b) - b)
    return gs.reduce_mean(squares, axis=None if all_axes else axes, keepdims=keepdims)


_OTHERS: dict[str, Callable[..., Any]] = {
    "ReduceSum": _reduction("reduce_sum"),
    "ReduceMean": _reduction("reduce_mean"),
    "ReduceMax": _reduction("reduce_max"),
    "ReduceMin": _reduction("reduce_min"),
    "ReduceLogsumexp": _reduction("reduce_logsumexp"),
    "Norm": _reduction("norm"),
    "Mse": _mse,
    "SoftmaxCrossEntropy": lambda labels, logits: gs.softmax_cross_entropy(labels, logits),
    "SparseSoftmaxCrossEntropy": lambda labels, logits: gs.softmax_cross_entropy(
        same_shape(labels, logits[..., 0]), logits
    ),
    "Softmax": lambda x, *, axis: gs.softmax(x, axis),
    "LogSoftmax": lambda x, *, axis: gs.log_softmax(x, axis),
    "Matmul": lambda a, b, *, transpose_a, transpose_b: gs.matmul(a, b, transpose_a, transpose_b),
    "Dot": lambda a, b: gs.dot(a, b),
    "Outer": lambda a, b: gs.outer(a, b),
    "BroadcastLike": lambda x, like: tracer().add(BroadcastLike(), x, like),
    "SumLike": lambda x, like: tracer().add(SumLike(), x, like),
}
decompose_all(**{PREFIX + op_type: function for op_type, function in _OTHERS.items()})


@decomposes(PREFIX + "WhereGrad")
def _where_gradients(
    d: Traced, mask: Traced, x: Traced, y: Traced, *, skip: list[int]
) -> list[Traced]:
    t, d = tracer(), _like_result(d, mask, x, y)
    return [t.add(SumLike(), gs.where(mask, d, 0), x), t.add(SumLike(), gs.where(mask, 0, d), y)]


@decomposes(PREFIX + "Kernel")
def _kernel(inputs: list[Traced], *, graph: str, label: str) -> list[Traced]:
    t, kernel = tracer(), load(graph.encode())
    try:
        source = kernel.any_graph()
    except NotImplementedError as reason:
        raise Unsupported(str(reason)) from None
    values = t.inline(source, inputs, is_gradient=label.startswith(GRADIENT_LABEL))
    saved = map(t.cast, (values[x] for x in source.saved), source.saved_types())
    copies = (
        y if is_cut(x) else gs.stop_gradient(y) for x, y in zip(source.saved, saved, strict=True)
    )
    return [*(values[node] for node in source.outputs), *copies]
