"""Matrices that are too large for a lane's registers, as loops that eliminate a column a step.

Each step goes over a whole matrix, which takes two or three times the work that is needed. That
repays in the body of a loop, which would otherwise stay TensorFlow's.
"""

import math

from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    checked,
    gs,
    with_gradient_of,
)
from gradsmith._compiler.frontends.tracing.forms import transposed
from gradsmith._compiler.frontends.tracing.index_forms import iota
from gradsmith._compiler.frontends.tracing.matrix_forms import offsets
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.movement import BroadcastLike

# Past this, the needless work would outweigh the ops that it spares.
MAX_ELIMINATED = 32


def _row(a: Traced, i: Traced) -> Traced:
    """Of each matrix, as a matrix. There may be one `i` for each."""
    return gs.gather(a, i[..., None], axis=a.ndim - 2, batch_dims=i.ndim, fill_value=0)


def _column(a: Traced, j: Traced) -> Traced:
    return gs.gather(a, j[None], axis=a.ndim - 1, fill_value=0)


def cholesky(a: Traced) -> Traced:
    """It reads the lower triangle, and its gradient is symmetric."""
    places, is_lower = iota(a.tracer, a.shape[-1]), offsets(a) <= 0

    def step(rest: Traced, j: Traced) -> Traced:
        row = _row(rest, j)
        factor = gs.where(places >= j, row / gs.sqrt(_column(row, j)), 0)
        return gs.where(places[:, None] == j, factor, rest - transposed(factor) * factor)

    whole = with_gradient_of((a + transposed(a)) / 2, gs.where(is_lower, a, transposed(a)))
    upper = gs.foldl(step, places, whole)
    is_definite = upper[..., -1:, -1:] > 0  # A NaN spreads from any pivot to the last.
    return gs.where(is_lower, gs.where(is_definite, transposed(upper), math.nan), 0)


def triangular_solve(a: Traced, b: Traced, lower: bool) -> Traced:
    rows = iota(a.tracer, a.shape[-1])

    def step(rest: Traced, j: Traced) -> Traced:
        column, is_ahead = _column(a, j), (rows > j if lower else rows < j)[:, None]
        solved = _row(rest, j) / _row(column, j)
        return gs.where(
            is_ahead, rest - column * solved, gs.where(rows[:, None] == j, solved, rest)
        )

    return gs.foldl(
        step, rows if lower else rows[::-1], a.tracer.add(BroadcastLike(), b, a[..., :1])
    )


def solve(a: Traced, b: Traced) -> Traced:
    """By Gauss and Jordan, with the largest of each column for its pivot."""
    rows = iota(a.tracer, a.shape[-1])

    def step(both: Traced, j: Traced) -> Traced:
        best = gs.argmax(gs.where(rows >= j, abs(_column(both, j))[..., 0], -1), -1)
        pivot = _column(row := _row(both, best), j)
        row = row / checked(pivot, pivot != 0, "singular")
        both = gs.where((rows == best[..., None])[..., None], _row(both, j), both)
        return gs.where(rows[:, None] == j, row, both - _column(both, j) * row)

    return gs.foldl(step, rows, gs.concat([a, b], -1))[..., a.node.shape[-1].known :]
