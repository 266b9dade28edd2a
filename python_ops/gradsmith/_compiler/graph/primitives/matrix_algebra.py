"""Arithmetic on nodes that have matrices in their last two axes, for gradients."""

import functools
from typing import Any

from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.ir import (
    Node,
)
from gradsmith._compiler.graph.primitives.contraction import Contraction
from gradsmith._compiler.graph.primitives.movement import (
    ALL,
    BroadcastLike,
    Index,
    Transpose,
)
from gradsmith._compiler.graph.primitives.pointwise import (
    Cast,
    Elementwise,
    Where,
)
from gradsmith._compiler.graph.primitives.reductions import ReduceSum
from gradsmith._compiler.graph.primitives.sources import Iota, scalar_like

add, subtract, times = map(Elementwise, ["Add", "Subtract", "Multiply"])


def _view(x: Node, rank: int, *key: Any) -> Node:
    """`x[..., key]`, where the key is for the last `rank` axes."""
    return Index((*[ALL] * (x.rank - rank), *key))(x)


def as_row(vector: Node) -> Node:
    return _view(vector, 1, None, ALL)


def as_column(vector: Node) -> Node:
    return _view(vector, 1, ALL, None)


def as_factor(scalar: Node) -> Node:
    return _view(scalar, 0, None, None)


def transposed(x: Node) -> Node:
    return Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))(x)


def _stored_product(a: Node, b: Node) -> Node:
    """Of two batches of one shape."""
    *batch, row, term, column = range(a.rank + 1)
    return Contraction((*batch, row, term), (*batch, term, column), (*batch, row, column))(a, b)


def product(*factors: Node) -> Node:
    def pair(a: Node, b: Node) -> Node:
        lengths = a.shape[-2].length, a.shape[-1].length, b.shape[-1].length
        if (lengths[0] or 0) > SHORT and all(n is None or n > SHORT for n in lengths):
            return _stored_product(a, b)
        terms = times(_view(a, 2, ALL, ALL, None), _view(b, 2, None, ALL, ALL))
        return _view(ReduceSum((terms.rank - 2,))(terms), 3, ALL, 0, ALL)

    return functools.reduce(pair, factors)


def scaled(x: Node, factor: float) -> Node:
    return times(x, scalar_like(x, factor))


def _places(x: Node, comparison: str) -> Node:
    """Where the number of the row compares so with that of the column."""
    return Elementwise(comparison)(as_column(Iota(x.rank - 2)(x)), Iota(x.rank - 1)(x))


def only(x: Node, comparison: str) -> Node:
    return Where()(_places(x, comparison), x, scalar_like(x, 0))


def lower_half(x: Node) -> Node:
    """The lower triangle, with half of the diagonal."""
    return Where()(_places(x, "Equal"), scaled(x, 0.5), only(x, "Greater"))


def identity_like(x: Node) -> Node:
    return BroadcastLike()(Cast(x.dtype)(_places(x, "Equal")), x)
