"""The forms of the ops that arrange elements, or compute where they lie. See `forms`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.tracing.forms import (
    form,
    indexed,
    moved_last,
    position_of,
    reals,
)
from gradsmith._compiler.frontends.tracing.traced import Length, Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._compiler.graph.axes import known_lengths, lengths_of
from gradsmith._compiler.graph.ir import FLOATS
from gradsmith._compiler.graph.primitives.checks import Check
from gradsmith._compiler.graph.primitives.indexing import (
    Gather,
    ScatterAdd,
    SearchSorted,
    gather_at,
)
from gradsmith._compiler.graph.primitives.movement import (
    ALL,
    BroadcastLike,
    Concat,
    Reshape,
    ReshapeLike,
    Stack,
    Transpose,
)
from gradsmith._compiler.graph.primitives.pointwise import Where
from gradsmith._compiler.graph.primitives.reductions import MAX_K, ArgSort, ArgTopK
from gradsmith._compiler.graph.primitives.sources import Iota, Range
from gradsmith._convert import static_int
from gradsmith.ops._searching import TopK


def fixed(value: Any, what: str) -> int:
    """A number that is compiled in."""
    if type(value) is int:
        return value
    if isinstance(value, Traced) or (tf.is_tensor(value) and not isinstance(value, Length)):
        raise TypeError(f"{what} must be an int or come from `.shape`, and not be a tensor")
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "ndim", 0) > 0:
        raise TypeError(f"{what} must be an integer, not {value!r:.60}")
    return operator.index(value)


def _is_tensor_index(entry: Any) -> bool:
    is_tensor = tf.is_tensor(entry) and not isinstance(entry, Length)
    return is_tensor or isinstance(entry, Traced | list) or getattr(entry, "ndim", 0) > 0


@form("indexing")
def _index(t: Tracer, x: Traced, key: Any) -> Traced:
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            entry = tuple(None if b is None else fixed(b, "a bound of a slice") for b in bounds)
        elif _is_tensor_index(entry):
            entry = t.lift(entry)
        elif entry is not None and entry is not ...:
            entry = fixed(entry, "an index")
        entries.append(entry)
    gaps = [i for i, entry in enumerate(entries) if entry is ...]
    left = x.ndim - sum(entry is not None for entry in entries) + len(gaps)
    if left < 0 or len(gaps) > 1:
        raise ValueError(f"the index does not fit shape {lengths_of(x.node.shape)}")
    at = gaps[0] if gaps else len(entries)
    entries[at : at + 1] = [ALL] * left
    if any(isinstance(entry, Traced) for entry in entries):
        return _index_by_tensors(t, x, entries)
    return indexed(t, x, entries)


def _index_by_tensors(t: Tracer, x: Traced, entries: list[Any]) -> Traced:
    """As in NumPy, the tensors broadcast against each other, and a negative index counts back."""
    places = [i for i, entry in enumerate(entries) if isinstance(entry, Traced | int)]
    start, picks = places[0], [t.lift(entries[i]) for i in places]
    if places[-1] - start >= len(places):
        raise ValueError("tensors and ints in one index must stand side by side")
    if not all(pick.dtype.is_integer for pick in picks):
        raise TypeError("only integers can be an index; for a mask, use gs.where")
    x = indexed(t, x, [ALL if i in places else entry for i, entry in enumerate(entries)])
    coordinates = [
        t.add(Where(), pick < 0, pick + x.shape[axis], pick)
        for axis, pick in enumerate((t.cast(pick, "int64") for pick in picks), start)
    ]
    return gather_points(t, x, coordinates, start, batch_dims=0)


def gather_points(
    t: Tracer, x: Traced, coordinates: list[Traced], axis: int, batch_dims: int
) -> Traced:
    return Traced(t, gather_at(t.own(x), list(map(t.own, coordinates)), axis, batch_dims))


def _parts(t: Tracer, values: Any) -> list[Traced]:
    parts = t.lift_all(list(values))
    if not parts:
        raise ValueError("it needs at least one tensor")
    return parts


@form("stack")
def _stack(t: Tracer, values: Any, axis: Any) -> Traced:
    parts = _parts(t, values)
    return t.add(Stack(position_of(axis, parts[0], new=True)), *parts)


@form("concat")
def _concat(t: Tracer, values: Any, axis: Any) -> Traced:
    parts = _parts(t, [values] if isinstance(values, Traced) else values)
    return t.add(Concat(position_of(axis, parts[0])), *parts)


@form("transpose")
def _transpose(t: Tracer, x: Any, perm: Any, conjugate: bool) -> Traced:
    x = t.lift(x)
    order = reversed(range(x.ndim)) if perm is None else (position_of(axis, x) for axis in perm)
    return t.add(Transpose(tuple(order)), x)


@form("reshape")
def _reshape(t: Tracer, x: Any, shape: Any) -> Traced:
    """Axes that stay as they are, at either end, keep their run-time lengths, as do those that -1
    or a length from `.shape` is made of."""
    x = t.lift(x)
    if isinstance(shape, Traced):
        raise TypeError("the shape must be a list of ints and lengths from `.shape`")
    axes = list(x.node.shape)
    wanted: list[Any] = [n if isinstance(n, Length) else fixed(n, "a length") for n in shape]

    def stays(end: int) -> bool:
        entry, axis = wanted[end], axes[end]
        if isinstance(entry, Length) and entry.axis and entry.axis.is_surely(axis):
            return True
        if isinstance(entry, Length) or entry != -1:
            return axis.known is not None and _known(entry) == axis.known
        others = slice(1, None) if end == 0 else slice(-1)
        before = [axis.known for axis in axes[others]]
        known = None not in before and not any(isinstance(n, Length) for n in wanted[others])
        return known and math.prod(before) == math.prod(wanted[others])

    start = 0
    for end in (0, -1, 0):
        while axes and wanted and stays(end):
            del axes[end], wanted[end]
            start += end == 0
    return _regrouped(t, x, start, len(axes), wanted)


def _known(length: int | Length) -> Any:
    return length.known if isinstance(length, Length) else length


def _regrouped(t: Tracer, x: Traced, start: int, count: int, wanted: list[Any]) -> Traced:
    before: Any = known_lengths(x.node.shape[start : start + count])
    after = tuple(map(_known, wanted))
    open_ = [n for n in wanted if isinstance(n, Length)]
    if -1 not in after and None not in before + after and math.prod(before) != math.prod(after):
        raise ValueError(f"cannot reshape axes of lengths {before} to {after}")
    if open_ and -1 not in after and 0 not in after:
        if all(length.source for length in open_):
            like = frame(t, [*x.shape[:start], *wanted, *x.shape[start + count :]])
            return t.add(ReshapeLike(start, count), x, like)
        if len(open_) == 1:
            lengths = [-1 if isinstance(n, Length) else n for n in wanted]
            result = _regrouped(t, x, start, count, lengths)
            if None not in before + after:
                return result
            found, given = result.shape[start + lengths.index(-1)], t.lift(open_[0], "int64")
            return t.add(Check("misfit"), result, (given == found) | (given == -1))
    if not (count or wanted):
        return x
    return t.add(Reshape(start, count, tuple(fixed(n, "a length") for n in wanted)), x)


def iota(t: Tracer, size: Any) -> Traced:
    """0, 1, and so on up to `size`."""
    if isinstance(size, Length) and size.source:
        return t.add(Iota(size.source[1]), size.source[0])
    return t.add(Range(fixed(size, "a size")))


def frame(t: Tracer, lengths: Sequence[Any]) -> Traced:
    """A tensor that is of use for its shape alone."""
    result = t.constant(0, "int64")
    for length in lengths:
        result = t.add(
            BroadcastLike(), indexed(t, result, [*[ALL] * result.ndim, None]), iota(t, length)
        )
    return result


def _count_steps(start: float, limit: float, delta: float, dtype: str) -> int:
    if dtype not in FLOATS:
        return int(-((start - limit) // delta))
    # With the rounding of the range's own type, as TensorFlow counts.
    start, limit, delta = np.array([start, limit, delta], tf.as_dtype(dtype).as_numpy_dtype)
    if not math.isfinite(count := (limit - start) / delta):
        raise ValueError(f"steps of {delta} never lead from {start} to {limit}")
    return math.ceil(count)


@form("range")
def _range(t: Tracer, start: Any, limit: Any, delta: Any, dtype: Any) -> Traced:
    start, limit = (0, start) if limit is None else (start, limit)
    bounds = (start, limit, delta)
    is_real = any(isinstance(bound, float) for bound in bounds)
    usual = t.float_type if is_real else "int32"
    dtype = tf.as_dtype(usual if dtype is None else dtype).name
    if isinstance(limit, Length) and [(type(n), n) for n in (start, delta)] == [(int, 0), (int, 1)]:
        return t.cast(iota(t, limit), dtype)
    start, limit, delta = (b if isinstance(b, float) else fixed(b, "a bound") for b in bounds)
    if delta == 0 or (limit - start) * delta < 0:
        raise ValueError(f"steps of {delta} do not lead from {start} to {limit}")
    steps = t.cast(iota(t, _count_steps(start, limit, delta, dtype)), dtype)
    steps = steps if delta == 1 else steps * delta
    return steps if start == 0 else steps + start


def _indexing(t: Tracer, indices: Any, axis: Any, batch_dims: Any) -> tuple[Traced, int, int]:
    indices = t.lift(indices)
    if not indices.dtype.is_integer:
        raise TypeError(f"indices must be integers, not {indices.node.dtype}")
    batch_dims = static_int("batch_dims", "it", batch_dims)
    batch_dims += indices.ndim * (batch_dims < 0)
    return indices, batch_dims if axis is None else static_int("axis", "it", axis), batch_dims


@form("gather")
def _gather(t: Tracer, params: Any, indices: Any, axis: Any, batch_dims: Any, fill: Any) -> Traced:
    params, *fill = t.lift_all(
        [params] if fill is None else [params, fill], floating=not isinstance(params, Traced)
    )
    indices, axis, batch_dims = _indexing(t, indices, axis, batch_dims)
    return t.add(
        Gather(axis=position_of(axis, params), batch_dims=batch_dims), params, indices, *fill
    )


@form("scatter_add")
def _scatter_add(
    t: Tracer, updates: Any, indices: Any, size: Any, axis: Any, batch_dims: Any, drop: bool
) -> Traced:
    (updates,) = reals(t, updates)
    indices, axis, batch_dims = _indexing(t, indices, axis, batch_dims)
    axis += (updates.ndim - indices.ndim + batch_dims + 1) * (axis < 0)
    return t.add(ScatterAdd(axis, batch_dims, bool(drop)), updates, indices, iota(t, size))


def _top_k_indices(t: Tracer, x: Traced, k: int, largest: bool) -> Traced:
    values = t.cast(x, "int32") if x.dtype.is_bool else x
    # Asking for two lets `argmin` share its search with `reduce_min`.
    best = t.add(ArgTopK(k=max(k, 2), largest=largest, min_length=k), values)
    return best if k > 1 else best[..., :k]


def _arg_extremum(largest: bool, t: Tracer, x: Any, axis: Any, output_type: Any) -> Traced:
    x = t.lift(x)
    best = _top_k_indices(
        t, moved_last(t, x, position_of(0 if axis is None else axis, x)), 1, largest
    )
    return t.cast(best[..., 0], tf.as_dtype(output_type).name)


form("argmax")(functools.partial(_arg_extremum, True))
form("argmin")(functools.partial(_arg_extremum, False))


@form("top_k")
def _top_k(t: Tracer, x: Any, k: Any, sorted: bool, index_type: Any) -> Any:
    x = t.lift(x)
    last = position_of(-1, x)
    if (k := fixed(k, "k")) < 0:
        raise ValueError(f"k must not be negative, as {k} is")
    if k <= MAX_K:
        best = _top_k_indices(t, x, k, largest=True)
    elif k <= int(x.shape[last]):
        best = t.add(ArgSort(), x)[..., :k]
    else:
        raise ValueError(f"an axis of length {int(x.shape[last])} does not hold {k} values")
    # The fill is never used, and spares a check.
    values = t.add(Gather(axis=last, batch_dims=last), x, best, t.constant(0, x.node.dtype))
    return TopK(values, t.cast(best, tf.as_dtype(index_type).name))


@form("searchsorted")
def _searchsorted(t: Tracer, sequence: Any, values: Any, side: str, out_type: Any) -> Traced:
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    found = t.add(SearchSorted(right=side == "right"), *t.lift_all([sequence, values]))
    return t.cast(found, tf.as_dtype(out_type).name)
