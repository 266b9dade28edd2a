"""`einsum`, as products of two tensors at a time. It serves inside kernels too."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from gradsmith._convert import TensorLike, floats
from gradsmith._public import public
from gradsmith.ops import _searching
from gradsmith.ops._dimensions import dimension, dimensions, reshape_to
from gradsmith.ops._elementwise import PLAIN_OPS, where
from gradsmith.ops._products import matmul
from gradsmith.ops._reductions import reduce_sum
from gradsmith.ops._shape import transpose

# A letter, or for an axis under "..." how far it is from the end of those.
Label = str | int


class Labelled(NamedTuple):
    tensor: Any
    labels: list[Label]


def parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and of the result's."""
    term = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
    match = re.fullmatch(f"({term}(?:,{term})*)(?:->({term}))?", re.sub(r"\s", "", equation))
    if not match or len(terms := match[1].split(",")) != len(ranks):
        raise ValueError(f"einsum: {equation!r:.80} is no equation for {len(ranks)} operands")

    def labels_of(term: str, unnamed: int) -> list[Label]:
        before, dots, after = term.partition("...")
        return [*before, *range(-unnamed * bool(dots), 0), *after]

    unnamed = [rank - len(x.replace("...", "")) for x, rank in zip(terms, ranks, strict=True)]
    operands = list(map(labels_of, terms, unnamed))
    if list(map(len, operands)) != list(ranks):
        raise ValueError(f"einsum: {equation!r} does not fit operands of ranks {list(ranks)}")
    once = sorted(x for x in match[1] if x.isalpha() and match[1].count(x) == 1)
    result = labels_of("..." + "".join(once) if match[2] is None else match[2], max(unnamed))
    given = {label for labels in operands for label in labels}
    if not given.issuperset(result) or len(set(result)) < len(result):
        raise ValueError(f"einsum: the result of {equation!r} must name its operands' axes, once")
    return operands, result


def _arranged(x: Labelled, order: Sequence[Label]) -> Any:
    """With an axis of length 1 for each label that it lacks."""
    perm = [x.labels.index(label) for label in order if label in x.labels]
    tensor = x.tensor if perm == sorted(perm) else transpose(x.tensor, perm)
    key = tuple(slice(None) if label in x.labels else None for label in order)
    return tensor[key] if None in key else tensor


def _summed(x: Labelled, kept: Collection[Label]) -> Labelled:
    axes = [axis for axis, label in enumerate(x.labels) if label not in kept]
    tensor = reduce_sum(x.tensor, axes) if axes else x.tensor
    return Labelled(tensor, [label for label in x.labels if label in kept])


def _diagonal(x: Labelled) -> Labelled:
    """Where a label comes twice, only the elements with equal indices count."""
    tensor, labels = x.tensor, list(x.labels)
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            shape = tuple(tensor.shape)
            if None not in shape and shape[first] != shape[axis]:
                raise ValueError(f"einsum: the axes {labels[axis]!r} of shape {shape} differ")
            length = dimension(tensor, axis) if tf.is_tensor(tensor) else shape[axis]
            steps, order = _searching.range(length), range(len(labels))
            rows, columns = (_arranged(Labelled(steps, [i]), order) for i in (first, axis))
            tensor = reduce_sum(where(rows == columns, tensor, 0), axis)
            del labels[axis]
    return Labelled(tensor, labels)


def broadcast_product(a: Labelled, b: Labelled, kept: Collection[Label]) -> Labelled:
    labels = sorted(dict.fromkeys(a.labels + b.labels), key=lambda label: label not in kept)
    product = PLAIN_OPS["multiply"](_arranged(a, labels), _arranged(b, labels))
    return _summed(Labelled(product, labels), kept)


def _matrix_product(a: Labelled, b: Labelled, kept: Collection[Label]) -> Labelled:
    inner = [label for label in a.labels if label not in kept]
    if not inner:
        return broadcast_product(a, b, kept)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    rows, columns = ([x for x in one.labels if x not in batch + inner] for one in (a, b))

    def as_matrices(x: Labelled, outer: list[Label]) -> tuple[tf.Tensor, list[TensorLike]]:
        tensor = _arranged(x, batch + outer + inner)
        dims, start, stop = dimensions(tensor), len(batch), len(batch + outer)
        merged = [*dims[:start], math.prod(dims[start:stop]), math.prod(dims[stop:])]
        return reshape_to(tensor, merged), dims[start:stop]

    (left, row_dims), (right, column_dims) = as_matrices(a, rows), as_matrices(b, columns)
    product = matmul(left, right, transpose_b=True)
    dims = [*dimensions(product)[:-2], *row_dims, *column_dims]
    return Labelled(reshape_to(product, dims), batch + rows + columns)


def _check_lengths(operands: Sequence[Labelled]) -> None:
    lengths: dict[Label, int] = {}
    for x in operands:
        for label, length in zip(x.labels, x.tensor.shape, strict=True):
            is_named = isinstance(label, str) and isinstance(length, int)
            if is_named and lengths.setdefault(label, length) != length:
                raise ValueError(f"einsum: {label!r} has the lengths {lengths[label]} and {length}")


def contract(equation: str, tensors: Sequence[Any], product: Callable[..., Labelled]) -> Any:
    """Multiplies from left to right, and sums over each label as soon as nothing else needs it."""
    terms, result = parse(equation, [tensor.shape.rank for tensor in tensors])
    operands = list(map(Labelled, tensors, terms))
    _check_lengths(operands)

    def needed_by(others: Sequence[Labelled]) -> list[Label]:
        return [*result, *(label for other in others for label in other.labels)]

    total, *rest = map(_diagonal, operands)
    total = _summed(total, needed_by(rest))
    while rest:
        factor = _summed(rest.pop(0), needed_by([total, *rest]))
        total = product(total, factor, needed_by(rest))
    return _arranged(total, result)


@public
def einsum(equation: str, *inputs: TensorLike, name: str | None = None) -> tf.Tensor:
    """Sums of products, in Einstein's notation. Operands are multiplied from left to right."""
    tensors = floats("einsum", *inputs) if inputs else []
    if any(tensor.shape.rank is None for tensor in tensors):
        raise ValueError("einsum: the ranks must be known when the function is traced")
    return tf.identity(contract(equation, tensors, _matrix_product), name)
