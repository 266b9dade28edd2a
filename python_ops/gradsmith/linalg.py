"""Linear algebra on batches of small matrices, which lie in the last two axes.

Outside a kernel each function is a kernel of its own. There, matrices of more than 16 rows or
columns, or of an unknown size, are factored by `tf.linalg`.
"""

from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.formula.formula_kernel import form_as_kernel
from gradsmith._compiler.graph.primitives.matrices import MAX_SIZE
from gradsmith._convert import TensorLike, same_type
from gradsmith._public import public

__all__ = [
    "band_part",
    "cholesky",
    "cholesky_solve",
    "det",
    "diag",
    "diag_part",
    "eigh",
    "inv",
    "matvec",
    "slogdet",
    "solve",
    "svd",
    "trace",
    "triangular_solve",
]


def _factored(op: str, values: list[TensorLike], name: str | None, **options: bool) -> Any:
    a, *others = same_type(op, values, tf.float32)
    sizes = [None] if a.shape.rank is None else a.shape[-2:]
    is_small = all(size in range(1, MAX_SIZE + 1) for size in sizes)
    if is_small and not (options.get("full_matrices") and len(set(sizes)) > 1):
        return form_as_kernel(op)(a, *others, *options.values(), name=name)
    if op == "solve":  # The only one whose batches TensorFlow does not broadcast.
        batch = tf.zeros_like(a[..., :1, :1]) + tf.zeros_like(others[0][..., :1, :1])
        a, others = a + batch, [others[0] + batch]
    return getattr(tf.linalg, op)(a, *others, **options, name=name)


@public
def solve(
    matrix: TensorLike, rhs: TensorLike, adjoint: bool = False, *, name: str | None = None
) -> tf.Tensor:
    """The x for which `matrix @ x` is `rhs`. It pivots, and a singular matrix is an error."""
    return _factored("solve", [matrix, rhs], name, adjoint=adjoint)


@public
def inv(input: TensorLike, adjoint: bool = False, *, name: str | None = None) -> tf.Tensor:
    """The inverse. It pivots, and a singular matrix is an error."""
    return _factored("inv", [input], name, adjoint=adjoint)


@public
def det(input: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The determinant. Its gradient is right at a singular matrix too."""
    return _factored("det", [input], name)


@public
def slogdet(input: TensorLike, *, name: str | None = None) -> tuple[tf.Tensor, tf.Tensor]:
    """The sign of the determinant, and the logarithm of its size."""
    return _factored("slogdet", [input], name)


@public
def cholesky(input: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The lower triangle L for which `L @ transpose(L)` has the lower triangle of `input`.

    It is NaN for a matrix that is not positive definite.
    """
    return _factored("cholesky", [input], name)


@public
def cholesky_solve(chol: TensorLike, rhs: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """As `solve`, for the matrix whose `cholesky` is given."""
    return _factored("cholesky_solve", [chol, rhs], name)


@public
def triangular_solve(
    matrix: TensorLike,
    rhs: TensorLike,
    lower: bool = True,
    adjoint: bool = False,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """As `solve`, for just the lower or the upper triangle of `matrix`."""
    return _factored("triangular_solve", [matrix, rhs], name, lower=lower, adjoint=adjoint)


@public
def eigh(tensor: TensorLike, *, name: str | None = None) -> tuple[tf.Tensor, tf.Tensor]:
    """The eigenvalues from the smallest, and their vectors as columns, of the symmetric matrix
    that has this lower triangle."""
    return _factored("eigh", [tensor], name)


@public
def svd(
    tensor: TensorLike,
    full_matrices: bool = False,
    compute_uv: bool = True,
    *,
    name: str | None = None,
) -> Any:
    """`(s, u, v)` for which `tensor` is `u @ diag(s) @ transpose(v)`, with s from the largest."""
    return _factored("svd", [tensor], name, full_matrices=full_matrices, compute_uv=compute_uv)


@public
def trace(x: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The sum of the diagonal."""
    return form_as_kernel("trace")(x, name=name)


@public
def diag(diagonal: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """Square matrices with the last axis on their diagonal, and zeros elsewhere."""
    return form_as_kernel("diag")(diagonal, name=name)


@public
def diag_part(input: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The diagonal."""
    return form_as_kernel("diag_part")(input, name=name)


@public
def band_part(
    input: TensorLike, num_lower: int, num_upper: int, *, name: str | None = None
) -> tf.Tensor:
    """Keeps so many diagonals below and above the main one, or all for a negative number."""
    return form_as_kernel("band_part")(input, num_lower, num_upper, name=name)


@public
def matvec(
    a: TensorLike, b: TensorLike, transpose_a: bool = False, *, name: str | None = None
) -> tf.Tensor:
    """The product of matrices and the vectors in the last axis of `b`."""
    return form_as_kernel("matvec")(a, b, transpose_a, name=name)
