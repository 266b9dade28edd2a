"""Functions of matrices, which lie in the last two axes.

The values for small ones come from the routines of ops_cc/math/matrices.h, and for large ones from
an engine. Their gradients come from identities between matrices, and know nothing of pivots or
iterations.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from gradsmith._compiler.graph.axes import SHORT, Axis, Shape, broadcast, lengths_of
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
    ByRoutine,
    checked_flag,
    common_type,
    equal_shape,
)
from gradsmith._compiler.graph.primitives.matrix_algebra import (
    add,
    as_factor,
    identity_like,
    lower_half,
    only,
    product,
    scaled,
    subtract,
    times,
    transposed,
)
from gradsmith._compiler.graph.primitives.movement import (
    SumLike,
)
from gradsmith._compiler.graph.primitives.pointwise import (
    Elementwise,
)
from gradsmith._compiler.graph.primitives.reductions import ReduceSum
from gradsmith._compiler.graph.scalars import Expr

MAX_SIZE = SHORT


def _is_large(a: Node) -> bool:
    return (a.shape[-1].length or 0) > MAX_SIZE


def is_on_large_matrices(node: Node) -> bool:
    return isinstance(node.primitive, MatrixFunction) and _is_large(node.operands[0])


def is_in_registers(node: Node) -> bool:
    return isinstance(node.primitive, MatrixFunction) and not _is_large(node.operands[0])


def settled(x: Node, square: bool = True, may_be_large: bool = False) -> Shape:
    """Its shape, with the size of small matrices compiled in."""
    common_type([x], FLOATS)
    shape = lengths_of(x.shape)
    if x.rank < 2 or (square and not x.shape[-2].join(x.shape[-1])):
        raise ValueError(f"shape {shape} does not end in a {'square ' * square}matrix")
    if may_be_large and _is_large(x):
        x.shape[-1].require(MAX_SIZE + 1)
        x.graph.note_stored(x.shape)
    elif any(axis.fix() not in (None, *range(1, MAX_SIZE + 1)) for axis in x.shape[-2:]):
        raise ValueError(
            f"a matrix in a kernel must have from 1 to {MAX_SIZE} rows and columns, and not the "
            f"shape {shape}"
        )
    return x.shape


@dataclass(frozen=True)
class _Factors(ByRoutine, abstract=True):
    """Those of "lu" have two more rows: see LuFactors in ops_cc/core/device.h."""

    routine: str

    def infer(self, a: Node) -> TensorType:
        *batch, rows, columns = a.shape
        if self.routine == "lu":
            rows = Axis((rows.length or 0) + 2, fixed=True)
        return a.dtype, (*batch, rows, columns)


@dataclass(frozen=True)
class _Solution(ByRoutine, abstract=True):
    routine: str
    transposed: bool

    def infer(self, a: Node, b: Node) -> TensorType:
        return b.dtype, (*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])


def _of_determinant(scope: Scope, a: Node, batch: Position, entry: int) -> Element:
    return (yield _Factors("lu")(a), (*batch, *map(scope.builder.constant, (0, entry))))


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
    # Whether it has a form for large matrices, which is `large_element`.
    may_be_large: ClassVar[bool] = False

    @property
    def iterates(self) -> bool:
        return self.routine in ("eigh", "svd")

    def factors(self, a: Node) -> list[Node]:
        """All that its routine gives, if that iterates and so is worth saving for the gradient."""
        return []

    def infer(self, a: Node) -> TensorType:
        return a.dtype, self._settled(a)[: a.rank - 2 + len(self.whole_axes)]

    def _settled(self, a: Node) -> Shape:
        shape = settled(a, may_be_large=self.may_be_large)
        if self.routine in ("lu", "solve"):  # The shape of its factors follows from its size.
            shape[-1].fix()
        return shape

    def large_element(self, scope: Scope, node: Node, position: Position) -> Element:
        raise NotImplementedError

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        split = len(position) - len(self.whole_axes)
        found = yield from _call(scope, self.routine, node.operands[0], position[:split])
        indices = "".join(f"[{entry.data}]" for entry in position[split:])
        return scope.builder.make("member", "real", found, data=self.member + indices)


@dataclass(frozen=True)
class Determinant(MatrixFunction):
    routine, member, whole_axes = "lu", "determinant()", ()

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return Elementwise("Up")(as_factor(upstream), Cofactors()(*node.operands))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.det(a)


@dataclass(frozen=True)
class DeterminantSign(MatrixFunction):
    routine, member, whole_axes = "lu", "determinant_sign()", ()
    may_be_large = True

    def large_element(self, scope: Scope, node: Node, position: Position) -> Element:
        return _of_determinant(scope, node.operands[0], position, 0)

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return []

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.stop_gradient(tf.linalg.slogdet(a)[0])


@dataclass(frozen=True)
class LogAbsDeterminant(MatrixFunction):
    routine, member, whole_axes = "lu", "log_abs_determinant()", ()
    may_be_large = True

    def large_element(self, scope: Scope, node: Node, position: Position) -> Element:
        return _of_determinant(scope, node.operands[0], position, 1)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        (a,) = node.operands
        return Solve(transposed=True)(a, times(as_factor(upstream), identity_like(a)))

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.slogdet(a)[1]


@dataclass(frozen=True)
class Cofactors(MatrixFunction):
    """The gradient of the determinant. It takes no division, so a singular matrix has it too."""

    routine, member = "cofactors", "at"

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        (a,) = node.operands
        along = ReduceSum((a.rank - 2, a.rank - 1))(times(upstream, node))
        change = subtract(
            times(along, identity_like(a)),
            product(transposed(upstream), node),
        )
        return Solve(transposed=True)(a, change)

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.det(a)[..., None, None] * tf.linalg.inv(a, adjoint=True)


@dataclass(frozen=True)
class Cholesky(MatrixFunction):
    """Reads the lower triangle. As TensorFlow's, its gradient is symmetric."""

    routine, member = "cholesky", "at"
    may_be_large = True

    def large_element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield _Factors("cholesky")(*node.operands), position)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        divide = TriangularSolve(transposed=True, lower=True)
        middle = lower_half(product(transposed(node), upstream))
        half = divide(node, transposed(divide(node, middle)))
        return scaled(add(half, transposed(half)), 0.5)

    def in_stock_ops(self, tf: Any, a: Any) -> Any:
        return tf.linalg.cholesky(a)


@dataclass(frozen=True)
class System(Broadcasting, MatrixFunction, abstract=True):
    """The x for which `a @ x` is b. The axes before the matrices broadcast."""

    transposed: bool

    whole_axes, may_be_large = (-2,), True

    def infer(self, a: Node, b: Node) -> TensorType:  # type: ignore[override]
        checked_flag(self.transposed, "transposed")
        demand = "must have matrices with equally many rows"
        rows = equal_shape(self._settled(a)[-1:], b.shape[-2:-1], a, b, demand)
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), *rows, b.shape[-1])
        if _is_large(a):
            a.graph.note_stored(b.shape, shape)
        return common_type([a, b]), shape

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [0, 1]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        a, b = node.operands
        by_b = type(self)(**self.attributes | {"transposed": not self.transposed})(a, upstream)
        if operand:
            return SumLike()(by_b, b)
        left, right = (node, by_b) if self.transposed else (by_b, node)
        outer = product(left, transposed(right))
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


def _require_regular(scope: Scope, a: Node) -> Generator[Any, Expr, None]:
    b = scope.builder

    def fault_if_singular(sign: Expr) -> Expr:
        is_singular = b.compare("Equal", sign, b.constant(0.0))
        return b.where(is_singular, b.constant(FAULTS["singular"]), b.constant(0))

    yield from scope.check(DeterminantSign()(a), b.constant(1), fault_if_singular)


@dataclass(frozen=True)
class Solve(System):
    """A singular matrix is an error."""

    routine = "solve"

    def large_element(self, scope: Scope, node: Node, position: Position) -> Element:
        a, b = node.operands
        yield from _require_regular(scope, a)
        return (yield _Solution("solve_lu", self.transposed)(_Factors("lu")(a), b), position)

    def _prepared(self, scope: Scope, a: Node, batch: Position) -> Generator[Any, Expr, Expr]:
        yield from _require_regular(scope, a)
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

    def large_element(self, scope: Scope, node: Node, position: Position) -> Element:
        routine = "solve_lower" if self.lower else "solve_upper"
        return (yield _Solution(routine, self.transposed)(*node.operands), position)

    def read_part(self, x: Node) -> Node:
        return only(x, "GreaterEqual" if self.lower else "LessEqual")

    def in_stock_ops(self, tf: Any, a: Any, b: Any) -> Any:
        return tf.linalg.triangular_solve(a, b, self.lower, self.transposed)
