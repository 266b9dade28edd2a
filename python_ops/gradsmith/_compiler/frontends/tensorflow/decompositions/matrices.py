"""`tf.linalg`, for small matrices."""

from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    Folded,
    Ints,
    Unsupported,
    decompose_all,
    decomposes,
    gs,
)
from gradsmith._compiler.frontends.tracing import matrix_forms
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.matrices import MAX_SIZE

# The ops that factor a matrix. TensorFlow takes one at a time, so a kernel gains on them alone.
FACTORING = {"MatrixSolve", "MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant"}
FACTORING |= {"Cholesky", "MatrixTriangularSolve", "SelfAdjointEigV2", "Svd"}


def _small(a: Traced) -> Traced:
    if any(axis.length not in range(1, MAX_SIZE + 1) for axis in a.node.shape[-2:]):
        raise Unsupported(f"is compiled for matrices known to be at most {MAX_SIZE} by {MAX_SIZE}")
    return a


def _unused(x: Traced) -> Traced:
    """An output that the op was told not to compute."""
    return x.tracer.constant(0, x.node.dtype)[None][:0]


@decomposes("SelfAdjointEigV2")
def _eigh(a: Traced, *, compute_v: bool) -> list[Traced]:
    values, vectors = gs.eigh(_small(a))
    return [values, vectors if compute_v else _unused(a)]


@decomposes("Svd")
def _svd(a: Traced, *, compute_uv: bool, full_matrices: bool) -> list[Traced]:
    found = gs.svd(_small(a), full_matrices, compute_uv)
    return list(found) if compute_uv else [found, _unused(a), _unused(a)]


def _require_main_diagonal(k: Any) -> None:
    if set(tf.nest.flatten(k)) != {0}:
        raise Unsupported("is compiled for the main diagonal only")


def _require_square(x: Traced) -> None:
    rows, columns = (axis.length for axis in x.node.shape[-2:])
    if rows is None or rows != columns:
        raise Unsupported("is compiled for matrices that are known to be square")


@decomposes("MatrixBandPart")
def _band_part(x: Traced, below: Ints, above: Ints) -> Traced:
    return gs.band_part(x, below, above)


@decomposes("MatrixDiagPartV3")
def _diag_part(x: Traced, k: Ints, padding: Folded) -> Traced:
    _require_main_diagonal(k)
    _require_square(x)
    return gs.diag_part(x)


@decomposes("MatrixDiagV3")
def _diag(diagonal: Traced, k: Ints, rows: Ints, columns: Ints, padding: Traced) -> Traced:
    _require_main_diagonal(k)
    if (rows, columns) != (-1, -1):
        raise Unsupported("is compiled for square matrices only")
    return matrix_forms.diag(diagonal.tracer, diagonal, gs.stop_gradient(padding))


@decomposes("MatrixSetDiagV3")
def _set_diag(x: Traced, diagonal: Traced, k: Ints) -> Traced:
    _require_main_diagonal(k)
    _require_square(x)
    return gs.where(matrix_forms.offsets(x) == 0, diagonal[..., None], x)


decompose_all(
    MatrixSolve=lambda a, b, *, adjoint: gs.solve(_small(a), b, adjoint),
    MatrixInverse=lambda a, *, adjoint: gs.inv(_small(a), adjoint),
    MatrixDeterminant=lambda a: gs.det(_small(a)),
    LogMatrixDeterminant=lambda a: list(gs.slogdet(_small(a))),
    Cholesky=lambda a: gs.cholesky(_small(a)),
    MatrixTriangularSolve=lambda a, b, *, lower, adjoint: gs.triangular_solve(
        _small(a), b, lower, adjoint
    ),
)
