"""Functions of small matrices, which lie in the last two axes.

Their values come from the routines of ops_cc/math/matrices.h. Their gradients come from identities
between matrices, and know nothing of pivots or iterations.
"""

import functools
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from gradsmith._compiler.graph.axes import SHORT, Shape, broadcast, lengths_of
from gradsmith._compiler.graph.ir import (
    FLOATS,
    Element,
    Node,
    Position,
    Primitive,
    Scope,
    TensorType,
)
from gradsmith._compiler.graph.primitives.checks import FAULTS
from gradsmith._compiler.graph.primitives.common import (
    Broadcasting,
    checked_flag,
    common_type,
    equal_shape,
)
from gradsmith._compiler.graph.primitives.movement import (
    ALL,
    BroadcastLike,
    Index,
    SumLike,
    Transpose,
)
from gradsmith._compiler.graph.primitives.pointwise import (
    Cast,
    Elementwise,
    StopGradient,
    StraightThrough,
    Where,
)
from gradsmith._compiler.graph.primitives.reductions import ReduceSum
from gradsmith._compiler.graph.primitives.sources import Iota, scalar_like
from gradsmith._compiler.graph.scalars import Expr

MAX_SIZE = SHORT


_add, _subtract, _times = map(Elementwise, ["Add", "Subtract", "Multiply"])


def _view(x: Node, rank: int, *key: Any) -> Node:
    """`x[..., key]`, where the key is for the last `rank` axes."""
    return Index((*[ALL] * (x.rank - rank), *key))(x)


def _as_row(vector: Node) -> Node:
    return _view(vector, 1, None, ALL)


def _as_column(vector: Node) -> Node:
    return _view(vector, 1, ALL, None)


def _as_factor(scalar: Node) -> Node:
    return _view(scalar, 0, None, None)


def _transposed(x: Node) -> Node:
    return Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))(x)


def _product(*factors: Node) -> Node:
    def pair(a: Node, b: Node) -> Node:
        terms = _times(_view(a, 2, ALL, ALL, None), _view(b, 2, None, ALL, ALL))
        return _view(ReduceSum((terms.rank - 2,))(terms), 3, ALL, 0, ALL)

    return functools.reduce(pair, factors)


def _scaled(x: Node, factor: float) -> Node:
    return _times(x, scalar_like(x, factor))


def _places(x: Node, comparison: str) -> Node:
    """Where the number of the row compares so with that of the column."""
    return Elementwise(comparison)(_as_column(Iota(x.rank - 2)(x)), Iota(x.rank - 1)(x))


def _only(x: Node, comparison: str) -> Node:
    return Where()(_places(x, comparison), x, scalar_like(x, 0))


def _lower_half(x: Node) -> Node:
    """The lower triangle, with half of the diagonal."""
    return Where()(_places(x, "Equal"), _scaled(x, 0.5), _only(x, "Greater"))


def identity_like(x: Node) -> Node:
    return BroadcastLike()(Cast(x.dtype)(_places(x, "Equal")), x)


def _reciprocal_above(x: Node, least: Node) -> Node:
    """0 where it would be too large to mean anything."""
    is_apart = Elementwise("Greater")(Elementwise("Abs")(x), least)
    return Where()(is_apart, Elementwise("Divide")(scalar_like(x, 1), x), scalar_like(x, 0))


def _reciprocal_gaps(values: Node, sign: int = -1) -> Node:
    """`1 / (values[j] + sign * values[i])`, or 0 where those cancel to within their rounding."""
    rounding, tiny = (2.0**-50, 2.0**-1000) if values.dtype == "float64" else (2.0**-21, 2.0**-120)
    row, column = _as_row(values), _as_column(values)
    size = _add(*map(Elementwise("Abs"), (row, column)))
    least = _add(_scaled(size, rounding), scalar_like(size, tiny))
    return _reciprocal_above((_subtract if sign < 0 else _add)(row, column), least)


def _settle(x: Node, square: bool = True) -> Shape:
    """Its shape, with the size of its matrices compiled in."""
    common_type([x], FLOATS)
    shape = lengths_of(x.shape)
    if x.rank < 2 or (square and not x.shape[-2].join(x.shape[-1])):
        raise ValueError(f"shape {shape} does not end in a {'square ' * square}matrix")
    if any(axis.fix() not in (None, *range(1, MAX_SIZE + 1)) for axis in x.shape[-2:]):
        raise ValueError(
            f"a matrix in a kernel must have from 1 to {MAX_SIZE} rows and columns, and not the "
            f"shape {shape}"
        )
    return x.shape


def _call(scope: Scope, routine: str, x: Node, batch: Position) -> Generator[Any, Expr, Expr]:
    """A routine's result for one matrix. All elements that need it share it."""
    b, elements = scope.builder, []
    rows, columns = (axis.root.length or 0 for axis in x.shape[-2:])
    for row in range(rows):
        for column in range(columns):
            elements.append((yield x, (*batch, b.constant(row), b.constant(column))))
    matrix = b.make("matrix", "other", *elements, data=(rows, columns))
    return b.make("routine", "other", matrix, data=routine) if routine else matrix


class MatrixFunction(Primitive, abstract=True):
    since = 2
    is_inexact = True

    # The routine, and the member of what that returns.
    routine: ClassVar[str]
    member: ClassVar[str]
    whole_axes: ClassVar[tuple[int, ...]] = (-2, -1)

    @property
    def iterates(self) -> bool:
        return self.routine in ("eigh", "svd")

    def factors(self, a: Node) -> list[Node]:
        """All that its routine gives, if that iterates and so is worth saving for the gradient."""
        return []

    def infer(self, a: Node) -> TensorType:
        return a.dtype, _settle(a)[: a.rank - 2 + len(self.whole_axes)]

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        split = len(position) - len(self.whole_axes)
        found = yield from _call(scope, self.routine, node.operands[0], position[:split])
        indices = "".join(f"[{entry.data}]" for entry in position[split:])
        return scope.builder.make("member", "real", found, data=self.member + indices)


@dataclass(frozen=True)
class Determinant(MatrixFunction):
    routine, member, whole_axes = "lu", "determinant()", ()

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return Elementwise("Up")(_as_factor(upstream), Cofactors()(*node.operands))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.det(a)


@dataclass(frozen=True)
class DeterminantSign(MatrixFunction):
    routine, member, whole_axes = "lu", "determinant_sign()", ()

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return []

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.stop_gradient(tf.linalg.slogdet(a)[0])


@dataclass(frozen=True)
class LogAbsDeterminant(MatrixFunction):
    routine, member, whole_axes = "lu", "log_abs_determinant()", ()

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        (a,) = node.operands
        return Solve(transposed=True)(a, _times(_as_factor(upstream), identity_like(a)))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.slogdet(a)[1]


@dataclass(frozen=True)
class Cofactors(MatrixFunction):
    """The gradient of the determinant. It takes no division, so a singular matrix has it too."""

    routine, member = "cofactors", "at"

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        (a,) = node.operands
        along = ReduceSum((a.rank - 2, a.rank - 1))(_times(upstream, node))
        change = _subtract(_times(along, identity_like(a)), _product(_transposed(upstream), node))
        return Solve(transposed=True)(a, change)

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.det(a)[..., None, None] * tf.linalg.inv(a, adjoint=True)


@dataclass(frozen=True)
class Cholesky(MatrixFunction):
    """Reads the lower triangle. As TensorFlow's, its gradient is symmetric."""

    routine, member = "cholesky", "at"

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        divide = TriangularSolve(transposed=True, lower=True)
        middle = _lower_half(_product(_transposed(node), upstream))
        half = divide(node, _transposed(divide(node, middle)))
        return _scaled(_add(half, _transposed(half)), 0.5)

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.cholesky(a)


@dataclass(frozen=True)
class System(Broadcasting, MatrixFunction, abstract=True):
    """The x for which `a @ x` is b. The axes before the matrices broadcast."""

    transposed: bool

    whole_axes = (-2,)

    def infer(self, a: Node, b: Node) -> TensorType:  # type: ignore[override]
        checked_flag(self.transposed, "transposed")
        demand = "must have matrices with equally many rows"
        rows = equal_shape(_settle(a)[-1:], b.shape[-2:-1], a, b, demand)
        return common_type([a, b]), (*broadcast(a.shape[:-2], b.shape[:-2]), *rows, b.shape[-1])

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [0, 1]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        a, b = node.operands
        by_b = type(self)(**self.attributes | {"transposed": not self.transposed})(a, upstream)
        if operand:
            return SumLike()(by_b, b)
        left, right = (node, by_b) if self.transposed else (by_b, node)
        outer = _product(left, _transposed(right))
        return SumLike()(self.read_part(Elementwise("Negative")(outer)), a)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, (a, sides), (*batch, row, column) = scope.builder, node.operands, position
        matrix, elements = (yield from self._prepared(scope, a, tuple(batch))), []
        for i in range(a.shape[-1].root.length or 0):
            elements.append((yield sides, (*batch, b.constant(i), column)))
        side = b.make("matrix", "other", *elements, data=(len(elements), 1))
        flags = ", ".join(str(flag).lower() for flag in self.attributes.values())
        found = b.make("routine", "other", matrix, side, data=f"{self.routine}<{flags}>")
        return b.make("member", "real", found, data=f"at[{row.data}][0]")

    def read_part(self, x: Node) -> Node:
        return x

    def _prepared(self, scope: Scope, a: Node, batch: Position) -> Generator[Any, Expr, Expr]:
        return (yield from _call(scope, "", a, batch))


@dataclass(frozen=True)
class Solve(System):
    """A singular matrix is an error."""

    routine = "solve"

    def _prepared(self, scope: Scope, a: Node, batch: Position) -> Generator[Any, Expr, Expr]:
        b = scope.builder

        def fault_if_singular(sign: Expr) -> Expr:
            is_singular = b.compare("Equal", sign, b.constant(0.0))
            return b.where(is_singular, b.constant(FAULTS["singular"]), b.constant(0))

        yield from scope.check(DeterminantSign()(a), b.constant(1), fault_if_singular)
        return (yield from _call(scope, "lu", a, batch))

    def in_stock_ops(self, tf: Any, a: Any, b: Any) -> Any:
        batch = tf.zeros_like(a[..., :1, :1]) + tf.zeros_like(b[..., :1, :1])
        return tf.linalg.solve(a + batch, b + batch, adjoint=self.transposed)


@dataclass(frozen=True)
class TriangularSolve(System):
    lower: bool

    routine = "triangular_solve"

    def infer(self, a: Node, b: Node) -> TensorType:  # type: ignore[override]
        checked_flag(self.lower, "lower")
        return super().infer(a, b)

    def read_part(self, x: Node) -> Node:
        return _only(x, "GreaterEqual" if self.lower else "LessEqual")

    def in_stock_ops(self, tf: Any, a: Any, b: Any) -> Any:
        return tf.linalg.triangular_solve(a, b, self.lower, self.transposed)


def _in_eigenbasis(a: Node, middle: Node) -> Node:
    """A gradient that is given between the eigenvectors, for the lower triangle that is read."""
    vectors = Eigenvectors()(a)
    whole = _product(vectors, middle, _transposed(vectors))
    return _lower_half(_add(whole, _transposed(whole)))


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
        rise, run = (_subtract(_as_row(x), _as_column(x)) for x in (moves, steps))
        slopes = Elementwise("DivideNoNan")(rise, run)
        change = _subtract(*values.operands, StopGradient()(*values.operands))
        return StraightThrough()(
            _add(gradient, values.primitive.at_ties(values, change, slopes)), gradient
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
        diagonal = _only(BroadcastLike()(_as_row(upstream), a), "Equal")
        return SpectralGradient()(_in_eigenbasis(a, diagonal), upstream, node)

    def at_ties(self, node: Node, change: Node, slopes: Node) -> Node:
        (a,), vectors = node.operands, Eigenvectors()(*node.operands)
        whole = _add(_only(change, "GreaterEqual"), _transposed(_only(change, "Greater")))
        turn = _product(_transposed(vectors), whole, vectors)
        return _in_eigenbasis(a, _times(turn, _where_tied(node, slopes)))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.eigh(a)[0]


@dataclass(frozen=True)
class Eigenvectors(Eigen):
    member = "vectors.at"

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        (a,) = node.operands
        values, vectors = self.factors(a)
        turn = _product(_transposed(vectors), upstream)
        return _in_eigenbasis(a, _times(turn, _reciprocal_gaps(values)))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.eigh(a)[1]


@dataclass(frozen=True)
class Singular(MatrixFunction, abstract=True):
    """One factor of `a = left @ diag(values) @ transpose(right)`, where a is not wide."""

    square: bool

    routine = "svd"

    def settled(self, a: Node) -> Shape:
        shape = _settle(a, checked_flag(self.square, "square"))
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
        turn = _product(_transposed(left if sign > 0 else right), upstream)
        fractions = _reciprocal_gaps(values), _reciprocal_gaps(values, sign=1)
        weights = _scaled((_subtract if sign < 0 else _add)(*fractions), 0.5)
        middle = _times(_subtract(turn, _transposed(turn)), weights)
        return _product(left, middle, _transposed(right))


@dataclass(frozen=True)
class SingularValues(Singular):
    member, whole_axes = "values", (-1,)

    def infer(self, a: Node) -> TensorType:
        return a.dtype, (*a.shape[:-2], self.settled(a)[-1])

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        left, _, right = self.factors(*node.operands)
        plain = _product(_times(left, _as_row(upstream)), _transposed(right))
        return SpectralGradient()(plain, upstream, node)

    def at_ties(self, node: Node, change: Node, slopes: Node) -> Node:
        left, _, right = self.factors(*node.operands)
        turn = _product(_transposed(left), change, right)
        parts = (
            _times(combine(turn, _transposed(turn)), _where_tied(node, slopes, sign))
            for combine, sign in ((_add, -1), (_subtract, 1))
        )
        return _product(left, _scaled(_add(*parts), 0.5), _transposed(right))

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
        across = _subtract(upstream, _product(left, _product(_transposed(left), upstream)))
        reciprocals = _reciprocal_above(values, scalar_like(values, 0))
        return _add(within, _product(_times(across, _as_row(reciprocals)), _transposed(right)))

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
