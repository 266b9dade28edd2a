"""`tf.linalg`."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    Folded,
    Ints,
    Unsupported,
    at_least,
    checked,
    decompose_all,
    decomposes,
    gs,
    same_batch,
    same_shape,
    with_gradient_of,
)
from gradsmith._compiler.frontends.tracing import matrix_forms
from gradsmith._compiler.frontends.tracing.array_forms import compiled_in
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.matrices import MAX_SIZE

# The ops that factor a matrix. TensorFlow takes one at a time, so a kernel gains on them alone.
ELIMINATING = {"MatrixSolve", "MatrixInverse", "Cholesky", "MatrixTriangularSolve"}
FACTORING = ELIMINATING | {"MatrixDeterminant", "LogMatrixDeterminant", "SelfAdjointEigV2", "Svd"}
# QR is unrolled.
_MAX_REFLECTED = 8


def _small(a: Traced) -> Traced:
    if any(axis.known not in range(1, MAX_SIZE + 1) for axis in a.node.shape[-2:]):
        raise Unsupported(f"is compiled for matrices known to be at most {MAX_SIZE} by {MAX_SIZE}")
    return a


def _sized(a: Traced) -> Traced:
    if not all(axis.known for axis in a.node.shape[-2:]):
        raise Unsupported("is compiled for matrices of a known size")
    return a


def _unused(x: Traced) -> Traced:
    """An output that the op was told not to compute."""
    return x.tracer.constant(0, x.node.dtype)[None][:0]


@decomposes("SelfAdjointEigV2")
def _eigh(a: Traced, *, compute_v: bool) -> list[Traced]:
    is_read = matrix_forms.offsets(_small(a)) <= 0
    # TensorFlow's iteration fails where it has something to turn, and meets a NaN.
    if a.shape[-1] > 1:
        a = checked(a, ~is_read | (abs(a) < math.inf), "not_finite")
    values, vectors = gs.eigh(a)
    return [values, vectors if compute_v else _unused(a)]


@decomposes("Svd")
def _svd(a: Traced, *, compute_uv: bool, full_matrices: bool) -> list[Traced]:
    found = gs.svd(_small(a), full_matrices, compute_uv)
    return list(found) if compute_uv else [found, _unused(a), _unused(a)]


@decomposes("Qr")
def _qr(a: Traced, *, full_matrices: bool) -> list[Traced]:
    """By Householder's reflections, with TensorFlow's signs."""
    rows, columns = (axis.known or math.inf for axis in a.node.shape[-2:])
    if not 0 < columns <= rows <= _MAX_REFLECTED or (full_matrices and rows > columns):
        raise Unsupported(f"is compiled for thin factors of up to {_MAX_REFLECTED} rows")
    r = compiled_in(compiled_in(a, a.ndim - 2), a.ndim - 1)
    places = gs.range(rows)[:, None]
    identity = gs.cast(places == gs.range(rows), a.dtype)
    both = gs.concat([r, gs.broadcast_to(identity, [*r.shape[:-1], rows])], -1)
    for k in range(int(min(columns, rows - 1))):
        head, tail = both[..., k : k + 1, k : k + 1], gs.where(places > k, both[..., k : k + 1], 0)
        rest = gs.reduce_sum(tail * tail, -2, True)
        length = gs.sqrt(gs.where(head * head + rest == 0, 1, head * head + rest))
        lead = head + gs.where(head < 0, -length, length)
        normal = gs.where(places == k, lead, tail)
        both -= normal * (gs.reduce_sum(normal * both, -2, True) * 2 / (lead * lead + rest))
        # TensorFlow skips a column with nothing to clear, whose gradient needs the reflection.
        both = gs.where((places == k) & (rest == 0), -both, both)
    q, r = both[..., :columns, columns:], both[..., :columns, :columns]
    return [gs.transpose(q, [*range(q.ndim - 2), q.ndim - 1, q.ndim - 2]), gs.band_part(r, 0, -1)]


@decomposes("LogMatrixDeterminant")
def _slogdet(a: Traced) -> list[Traced]:
    """At a singular matrix, TensorFlow's gradient is the transposed pseudoinverse."""
    sign, value = gs.slogdet(_small(a))
    size, identity = a.shape[-1], gs.cast(matrix_forms.offsets(a) == 0, a.dtype)
    cutoff = size * float(np.finfo("float64" if a.dtype == tf.float64 else "float32").eps)
    # This shows most matrices to be regular. Only the others need their singular values.
    is_regular = value > math.log(cutoff) + size * gs.log(gs.norm(a, axis=(-2, -1)))
    regular = gs.slogdet(gs.where(is_regular[..., None, None], a, identity))[1]
    values = gs.svd(gs.where(is_regular[..., None, None], identity, a), False, False)
    kept = gs.where(values <= cutoff * values[..., :1], 1, values)
    model = gs.where(is_regular, regular, gs.reduce_sum(gs.log(kept), -1))
    return [sign, with_gradient_of(model, value)]


def _offset(k: Any) -> int:
    if len(offsets := set(tf.nest.flatten(k))) != 1:
        raise Unsupported("is compiled for one diagonal only")
    return offsets.pop()


def _around_diagonal(x: Traced, k: int) -> Traced:
    """The square whose main diagonal it is."""
    _require_square(x)
    if abs(k) >= (size := x.shape[-1]) and k:
        raise Unsupported("has a diagonal outside its matrix")
    return x if not k else x[..., max(-k, 0) : size - max(k, 0), max(k, 0) : size - max(-k, 0)]


def _require_square(x: Traced) -> None:
    rows, columns = (axis.known for axis in x.node.shape[-2:])
    if rows is None or rows != columns:
        raise Unsupported("is compiled for matrices that are known to be square")


@decomposes("MatrixBandPart")
def _band_part(x: Traced, below: Ints, above: Ints) -> Traced:
    x = at_least(x, -2, below) if below > 0 else x
    return gs.band_part(at_least(x, -1, above) if above > 0 else x, below, above)


@decomposes("MatrixDiagPartV2", "MatrixDiagPartV3")
def _diag_part(x: Traced, k: Ints, padding: Folded) -> Traced:
    return gs.diag_part(_around_diagonal(x, _offset(k)))


@decomposes("MatrixDiagV2", "MatrixDiagV3")
def _diag(diagonal: Traced, k: Ints, rows: Ints, columns: Ints, padding: Traced) -> Traced:
    if (rows, columns) != (-1, -1):
        raise Unsupported("is compiled for square matrices only")
    padding = gs.stop_gradient(padding)
    square = matrix_forms.diag(diagonal.tracer, diagonal, padding)
    if not (k := _offset(k)):
        return square
    margins = [max(-k, 0), max(k, 0)]
    paddings = [*[[0, 0]] * (square.ndim - 2), margins, margins[::-1]]
    return gs.pad(square, paddings, "CONSTANT", padding)


@decomposes("MatrixSetDiagV2", "MatrixSetDiagV3")
def _set_diag(x: Traced, diagonal: Traced, k: Ints) -> Traced:
    diagonal = same_shape(diagonal, _around_diagonal(x, k := _offset(k))[..., 0])
    if k:
        diagonal = gs.pad(diagonal, [*[[0, 0]] * (x.ndim - 2), [max(-k, 0), max(k, 0)]])
    return gs.where(matrix_forms.offsets(x) == k, diagonal[..., None], x)


@decomposes("MatrixSolve")
def _solve(a: Traced, b: Traced, *, adjoint: bool) -> Traced:
    return gs.solve(same_batch(_sized(a), b), b, adjoint)


@decomposes("MatrixInverse")
def _inverse(a: Traced, *, adjoint: bool) -> Traced:
    return gs.inv(_sized(a), adjoint)


@decomposes("MatrixTriangularSolve")
def _triangular_solve(a: Traced, b: Traced, *, lower: bool, adjoint: bool) -> Traced:
    return gs.triangular_solve(_sized(a), b, lower, adjoint)


decompose_all(
    Cholesky=lambda a: gs.cholesky(_sized(a)), MatrixDeterminant=lambda a: gs.det(_small(a))
)
