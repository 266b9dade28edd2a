"""The forms of the ops that repeat elements, or pick them by coordinates. See `forms`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith._compiler.frontends.tracing.forms import form, indexed, labelled_product
from gradsmith._compiler.frontends.tracing.index_forms import fixed, frame, gather_points
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._compiler.graph.axes import known_lengths, lengths_of
from gradsmith._compiler.graph.primitives.common import replaced
from gradsmith._compiler.graph.primitives.movement import ALL, BroadcastLike, Concat, Reshape
from gradsmith._compiler.graph.primitives.pointwise import EnsureShape
from gradsmith._compiler.graph.slices import Slice
from gradsmith.ops import _einsum
from gradsmith.ops._arrays import mirror_overlap


def along(x: Traced, axis: int, entry: int | Slice) -> Traced:
    """`x[..., entry, ...]`."""
    return indexed(x.tracer, x, [entry if i == axis else ALL for i in range(x.ndim)])


def compiled_in(x: Traced, axis: int) -> Traced:
    """The same, in code that holds only for the length that this axis has now."""
    return x.tracer.add(Reshape(axis, count=1, lengths=(int(x.shape[axis]),)), x)


@form("broadcast_to")
def _broadcast_to(t: Tracer, x: Any, shape: Sequence[Any]) -> Traced:
    x, lengths = t.lift(x), list(shape)
    given = known_lengths(x.node.shape)
    # An axis that already has its length keeps it as a run-time one.
    for axis in range(-min(x.ndim, len(lengths)), 0):
        if isinstance(lengths[axis], int) and lengths[axis] == given[axis] != 1:
            lengths[axis] = x.shape[axis]
    like = frame(t, lengths)
    try:
        return t.add(EnsureShape(), t.add(BroadcastLike(), x, like), like)
    except ValueError:
        wanted = " ".join(map(str, shape))
        raise ValueError(f"shape {given} does not broadcast to the lengths {wanted}") from None


@form("tile")
def _tile(t: Tracer, x: Any, multiples: Sequence[Any]) -> Traced:
    x = t.lift(x)
    if len(multiples) != x.ndim or any(isinstance(n, int) and n < 0 for n in multiples):
        shape = lengths_of(x.node.shape)
        raise ValueError(f"shape {shape} needs a multiple of 0 or more for each axis")
    for axis, count in enumerate(multiples):
        if isinstance(count, int) and count == 1:
            continue
        copies = frame(t, [count, *[1] * (x.ndim - axis)])
        spaced = indexed(t, x, [*[ALL] * axis, None, *[ALL] * (x.ndim - axis)])
        repeated = t.add(BroadcastLike(), spaced, copies)
        if x.node.shape[axis].known == 1:
            x = along(repeated, axis + 1, 0)
        else:
            x = t.add(Reshape(axis, count=2, lengths=(-1,)), repeated)
    return x


@form("pad")
def _pad(t: Tracer, x: Any, paddings: Any, mode: Any, value: Any) -> Traced:
    (x, value), overlap = t.lift_all([x, value]), mirror_overlap(mode)
    widths = [[fixed(width, "a width") for width in pair] for pair in paddings]
    if np.shape(widths) != (x.ndim, 2) and (widths or x.ndim):
        raise ValueError(f"shape {lengths_of(x.node.shape)} needs a pair of widths for each axis")
    if value.ndim:
        raise ValueError("constant_values must be a scalar")
    for axis, (before, after) in enumerate(widths):
        length = x.node.shape[axis].known
        is_too_wide = None not in (overlap, length) and max(before, after) > length - overlap
        if min(before, after) < 0 or (is_too_wide and (before or after)):
            shape = lengths_of(x.node.shape)
            raise ValueError(
                f"the widths {before} and {after} do not fit axis {axis} of shape {shape}"
            )
        head, tail = (
            [_margin(x, axis, width, is_head, overlap, value)] if width else []
            for width, is_head in ((before, True), (after, False))
        )
        x = t.add(Concat(axis), *head, x, *tail) if before or after else x
    return x


def _margin(
    x: Traced, axis: int, width: int, is_head: bool, overlap: int | None, value: Traced
) -> Traced:
    t = x.tracer
    like = frame(t, replaced(tuple(x.shape), axis, (width,)))
    if overlap is None:
        return t.add(BroadcastLike(), value, like)
    edge = (overlap, overlap + width) if is_head else (-overlap - width, -overlap or None)
    # The check is for an axis that turns out to be too short.
    return t.add(EnsureShape(), along(along(x, axis, (*edge, None)), axis, (None, None, -1)), like)


@form("gather_nd")
def _gather_nd(t: Tracer, params: Any, indices: Any, batch_dims: Any) -> Traced:
    (params,) = t.lift_all([params], floating=not isinstance(params, Traced))
    indices, start = t.lift(indices), fixed(batch_dims, "batch_dims")
    if not indices.dtype.is_integer:
        raise TypeError(f"indices must be integers, not {indices.node.dtype}")
    depth = indices.node.shape[-1].fix() if indices.ndim else None
    if not depth or not 0 <= start < indices.ndim or start + depth > params.ndim:
        raise ValueError(
            f"indices of shape {lengths_of(indices.node.shape)} do not fit params of shape "
            f"{lengths_of(params.node.shape)} with batch_dims={start}"
        )
    return gather_points(t, params, [indices[..., i] for i in range(depth)], start, start)


@form("einsum")
def _contract(t: Tracer, equation: str, inputs: Sequence[Any]) -> Traced:
    operands, lengths = t.lift_all(inputs), dict[str, Any]()
    terms, _ = _einsum.parse(equation, [x.ndim for x in operands])
    # Axes with one name must be equal, where a product would broadcast them.
    for i, (x, labels) in enumerate(zip(operands, terms, strict=True)):
        named = zip(labels, x.shape, strict=True)
        shape = [lengths.setdefault(name, n) if isinstance(name, str) else n for name, n in named]
        if not all(isinstance(n, int) for n in [*shape, *x.shape]):
            operands[i] = t.add(EnsureShape(), x, frame(t, shape))
    return _einsum.contract(equation, operands, labelled_product)
