"""Eigenvalues and singular values of small matrices, with their vectors. See `matrices`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.graph.axes import Shape, lengths_of
from gradsmith._compiler.graph.ir import (
    FLOATS,
    Element,
    Node,
    Position,
    Primitive,
    Scope,
    TensorType,
)
from gradsmith._compiler.graph.primitives.common import (
    checked_flag,
    common_type,
    equal_shape,
)
from gradsmith._compiler.graph.primitives.matrices import MAX_SIZE, MatrixFunction, settled
from gradsmith._compiler.graph.primitives.matrix_algebra import (
    add,
    as_column,
    as_row,
    lower_half,
    only,
    product,
    scaled,
    subtract,
    times,
    transposed,
)
from gradsmith._compiler.graph.primitives.movement import (
    BroadcastLike,
)
from gradsmith._compiler.graph.primitives.pointwise import (
    Cast,
    Elementwise,
    StopGradient,
    StraightThrough,
    Where,
)
from gradsmith._compiler.graph.primitives.sources import Iota, scalar_like


def _reciprocal_above(x: Node, least: Node) -> Node:
    """0 where it would be too large to mean anything."""
    is_apart = Elementwise("Greater")(Elementwise("Abs")(x), least)
    return Where()(is_apart, Elementwise("Divide")(scalar_like(x, 1), x), scalar_like(x, 0))


def _reciprocal_gaps(values: Node, sign: int = -1) -> Node:
    """`1 / (values[j] + sign * values[i])`, or 0 where those cancel to within their rounding."""
    rounding, tiny = (2.0**-50, 2.0**-1000) if values.dtype == "float64" else (2.0**-21, 2.0**-120)
    row, column = as_row(values), as_column(values)
    size = add(*map(Elementwise("Abs"), (row, column)))
    least = add(scaled(size, rounding), scalar_like(size, tiny))
    return _reciprocal_above((subtract if sign < 0 else add)(row, column), least)


def _in_eigenbasis(a: Node, middle: Node) -> Node:
    """A gradient that is given between the eigenvectors, for the lower triangle that is read."""
    vectors = Eigenvectors()(a)
    whole = product(vectors, middle, transposed(vectors))
    return lower_half(add(whole, transposed(whole)))


def _where_tied(values: Node, slopes: Node, sign: int = -1) -> Node:
    """The slopes for the pairs of values that `_reciprocal_gaps` leaves out, and 0 for the rest."""
    zero = scalar_like(values, 0)
    return Where()(Elementwise("Equal")(_reciprocal_gaps(values, sign), zero), slopes, zero)


@dataclass(frozen=True)
class SpectralGradient(Primitive):
    """The first operand: a matrix's gradient, from that of its eigenvalues or singular values.

    Its own derivative holds `(upstream[j] - upstream[i]) / (values[j] - values[i])`. For equal
    values that is 0 / 0, and the limit takes the upstream's derivative by the values.
    """

    since = 4
    reads = slice(1)

    def infer(self, gradient: Node, upstream: Node, values: Node) -> TensorType:
        equal_shape(upstream.shape, values.shape, upstream, values)
        return common_type([gradient, upstream, values], FLOATS), gradient.shape

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return upstream

    def with_limits(self, node: Node, pull_back: Callable[[Node, Node, Node], Node | None]) -> Node:
        """The same value, with a term that is 0 and has the derivative which ties would lose."""
        gradient, upstream, values = node.operands
        if not isinstance(values.primitive, Eigenvalues | SingularValues):
            return gradient
        # Moving the values apart along these steps moves the upstream by `moves`.
        steps = Cast(values.dtype)(Iota(values.rank - 1)(values))
        if not (moves := pull_back(values, upstream, BroadcastLike()(steps, values))):
            return gradient
        rise, run = (subtract(as_row(x), as_column(x)) for x in (moves, steps))
        slopes = Elementwise("DivideNoNan")(rise, run)
        change = subtract(*values.operands, StopGradient()(*values.operands))
        return StraightThrough()(
            add(gradient, values.primitive.at_ties(values, change, slopes)), gradient
        )

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield node.operands[0], position)

    def in_stock_ops(self, tf: Any, gradient: Any, *others: Any) -> Any:
        return gradient


class Eigen(MatrixFunction, abstract=True):
    """The spectrum of the symmetric matrix with this lower triangle, from the smallest value."""

    routine = "eigh"

    def factors(self, a: Node) -> list[Node]:
        return [Eigenvalues()(a), Eigenvectors()(a)]


@dataclass(frozen=True)
class Eigenvalues(Eigen):
    member, whole_axes = "values", (-1,)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        (a,) = node.operands
        diagonal = only(BroadcastLike()(as_row(upstream), a), "Equal")
        return SpectralGradient()(_in_eigenbasis(a, diagonal), upstream, node)

    def at_ties(self, node: Node, change: Node, slopes: Node) -> Node:
        (a,), vectors = node.operands, Eigenvectors()(*node.operands)
        whole = add(
            only(change, "GreaterEqual"),
            transposed(only(change, "Greater")),
        )
        turn = product(transposed(vectors), whole, vectors)
        return _in_eigenbasis(a, times(turn, _where_tied(node, slopes)))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.eigh(a)[0]


@dataclass(frozen=True)
class Eigenvectors(Eigen):
    member = "vectors.at"

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        (a,) = node.operands
        values, vectors = self.factors(a)
        turn = product(transposed(vectors), upstream)
        return _in_eigenbasis(a, times(turn, _reciprocal_gaps(values)))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.eigh(a)[1]


@dataclass(frozen=True)
class Singular(MatrixFunction, abstract=True):
    """One factor of `a = left @ diag(values) @ transpose(right)`, where a is not wide."""

    square: bool

    routine = "svd"

    def settled(self, a: Node) -> Shape:
        shape = settled(a, checked_flag(self.square, "square"))
        if (shape[-2].length or MAX_SIZE) < (shape[-1].length or 0):
            raise ValueError(f"shape {lengths_of(shape)} has more columns than rows")
        return shape

    def factors(self, a: Node) -> list[Node]:
        kinds = (LeftSingularVectors, SingularValues, RightSingularVectors)
        return [kind(self.square)(a) for kind in kinds]

    def turned(self, node: Node, upstream: Node, sign: int) -> Node:
        """The part of a gradient that comes from turning the vectors among themselves.

        The two fractions stay apart, since the second still holds where values are repeated.
        """
        left, values, right = self.factors(*node.operands)
        turn = product(transposed(left if sign > 0 else right), upstream)
        fractions = _reciprocal_gaps(values), _reciprocal_gaps(values, sign=1)
        weights = scaled((subtract if sign < 0 else add)(*fractions), 0.5)
        middle = times(subtract(turn, transposed(turn)), weights)
        return product(left, middle, transposed(right))


@dataclass(frozen=True)
class SingularValues(Singular):
    member, whole_axes = "values", (-1,)

    def infer(self, a: Node) -> TensorType:
        return a.dtype, (*a.shape[:-2], self.settled(a)[-1])

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        left, _, right = self.factors(*node.operands)
        plain = product(times(left, as_row(upstream)), transposed(right))
        return SpectralGradient()(plain, upstream, node)

    def at_ties(self, node: Node, change: Node, slopes: Node) -> Node:
        left, _, right = self.factors(*node.operands)
        turn = product(transposed(left), change, right)
        parts = (
            times(combine(turn, transposed(turn)), _where_tied(node, slopes, sign))
            for combine, sign in ((add, -1), (subtract, 1))
        )
        return product(left, scaled(add(*parts), 0.5), transposed(right))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.svd(a)[0]


@dataclass(frozen=True)
class LeftSingularVectors(Singular):
    member = "left.at"

    def infer(self, a: Node) -> TensorType:
        return a.dtype, self.settled(a)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        within = self.turned(node, upstream, sign=1)
        if self.square:
            return within
        left, values, right = self.factors(*node.operands)
        across = subtract(upstream, product(left, product(transposed(left), upstream)))
        reciprocals = _reciprocal_above(values, scalar_like(values, 0))
        return add(
            within,
            product(times(across, as_row(reciprocals)), transposed(right)),
        )

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.svd(a)[1]


@dataclass(frozen=True)
class RightSingularVectors(Singular):
    member = "right.at"

    def infer(self, a: Node) -> TensorType:
        columns = self.settled(a)[-1]
        return a.dtype, (*a.shape[:-2], columns, columns)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return self.turned(node, upstream, sign=-1)

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.svd(a)[2]
