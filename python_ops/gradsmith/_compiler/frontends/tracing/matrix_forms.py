"""The forms of `gradsmith.linalg`. See `forms`."""

from typing import Any, NamedTuple

from gradsmith._compiler.frontends.tracing.forms import form, reals, transposed
from gradsmith._compiler.frontends.tracing.index_forms import fixed, iota
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._compiler.graph.axes import lengths_of
from gradsmith._compiler.graph.primitives import matrices, matrix_algebra, spectra


class LogDeterminant(NamedTuple):
    sign: Any
    log_abs_determinant: Any


def _matrix(t: Tracer, value: Any) -> Traced:
    if (x := t.lift(value)).ndim < 2:
        raise ValueError(f"shape {lengths_of(x.node.shape)} does not end in a matrix")
    return x


@form("det")
def _det(t: Tracer, a: Any) -> Traced:
    return t.add(matrices.Determinant(), *reals(t, a))


@form("slogdet")
def _slogdet(t: Tracer, a: Any) -> LogDeterminant:
    kinds = matrices.DeterminantSign, matrices.LogAbsDeterminant
    return LogDeterminant(*(t.add(kind(), *reals(t, a)) for kind in kinds))


@form("cholesky")
def _cholesky(t: Tracer, a: Any) -> Traced:
    return t.add(matrices.Cholesky(), *reals(t, a))


@form("solve")
def _solve(t: Tracer, a: Any, b: Any, adjoint: bool) -> Traced:
    return t.add(matrices.Solve(transposed=bool(adjoint)), *reals(t, a, b))


@form("inv")
def _inv(t: Tracer, a: Any, adjoint: bool) -> Traced:
    a = _matrix(t, *reals(t, a))
    return _solve(t, a, Traced(t, matrix_algebra.identity_like(a.node)), adjoint)


@form("triangular_solve")
def _triangular_solve(t: Tracer, a: Any, b: Any, lower: bool, adjoint: bool) -> Traced:
    solve = matrices.TriangularSolve(transposed=bool(adjoint), lower=bool(lower))
    return t.add(solve, *reals(t, a, b))


@form("cholesky_solve")
def _cholesky_solve(t: Tracer, factor: Any, b: Any) -> Traced:
    half = _triangular_solve(t, factor, b, lower=True, adjoint=False)
    return _triangular_solve(t, factor, half, lower=True, adjoint=True)


@form("eigh")
def _eigh(t: Tracer, a: Any) -> tuple[Traced, Traced]:
    (a,) = reals(t, a)
    return t.add(spectra.Eigenvalues(), a), t.add(spectra.Eigenvectors(), a)


@form("svd")
def _svd(t: Tracer, a: Any, full_matrices: bool, compute_uv: bool) -> Any:
    a = _matrix(t, *reals(t, a))
    rows, columns = (int(length) for length in a.shape[-2:])
    if full_matrices and compute_uv and rows != columns:
        raise ValueError("inside a kernel, full_matrices needs square matrices")
    kinds = spectra.SingularValues, spectra.LeftSingularVectors, spectra.RightSingularVectors
    tall = transposed(a) if rows < columns else a
    values, *vectors = (t.add(kind(square=rows == columns), tall) for kind in kinds)
    return (values, *vectors[:: -1 if rows < columns else 1]) if compute_uv else values


def offsets(x: Traced) -> Traced:
    """How far each element of a matrix lies above its diagonal."""
    return iota(x.tracer, x.shape[-1]) - iota(x.tracer, x.shape[-2])[:, None]


@form("band_part")
def _band_part(t: Tracer, x: Any, below: Any, above: Any) -> Traced:
    x, below, above = _matrix(t, x), fixed(below, "num_lower"), fixed(above, "num_upper")
    inside = ((offsets(x) >= -below) | (below < 0)) & ((offsets(x) <= above) | (above < 0))
    return t.call("where", inside, x, t.constant(0, x.node.dtype))


@form("diag")
def diag(t: Tracer, diagonal: Any, padding: Traced | None = None) -> Traced:
    if not (diagonal := t.lift(diagonal)).ndim:
        raise ValueError("a scalar is no diagonal")
    steps = iota(t, diagonal.shape[-1])
    padding = t.constant(0, diagonal.node.dtype) if padding is None else padding
    return t.call("where", steps == steps[:, None], diagonal[..., None], padding)


@form("diag_part")
def _diag_part(t: Tracer, x: Any) -> Traced:
    x = _matrix(t, x)
    rows, columns = x.node.shape[-2:]
    is_square = None in (rows.known, columns.known) or rows.known == columns.known
    if is_square:
        rows.join(columns)
    size = x.shape[-1] if is_square else min(x.shape[-2:])
    if isinstance(size, int) and size <= matrices.MAX_SIZE:
        return t.call("stack", [x[..., i, i] for i in range(size)], -1)
    return x[..., iota(t, size), iota(t, size)]


@form("trace")
def _trace(t: Tracer, x: Any) -> Traced:
    return t.call("reduce_sum", _diag_part(t, x), -1, False)


@form("matvec")
def _matvec(t: Tracer, a: Any, b: Any, transpose_a: bool) -> Traced:
    a, b = t.lift_all([a, b])
    if not b.ndim:
        raise ValueError("a scalar is no vector")
    rows = transposed(_matrix(t, a)) if transpose_a else _matrix(t, a)
    return t.call("dot", rows, b[..., None, :])
