"""Primitives whose element at a position needs only their operands' elements there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.elementwise import FORMULAS, Formula, Operand, op_type_of
from gradsmith._compiler.graph.axes import ones
from gradsmith._compiler.graph.ir import (
    DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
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
    broadcast_shape,
    checked_flag,
    checked_integer,
    common_type,
    equal_shape,
    kind_of,
    number,
    one_of,
    operands_at,
)
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, SumLike
from gradsmith._compiler.graph.primitives.sources import scalar_like
from gradsmith._compiler.graph.scalars import Expr, reachable

# The lower bits of their results need only those of their operands.
_MODULAR = ("WrappingAdd", "WrappingSubtract", "WrappingMultiply")


def _formula_named(op_type: str) -> Formula:
    if op_type not in FORMULAS or op_type == "Where":
        raise ValueError(f"there is no formula {op_type!r:.40}")
    return FORMULAS[op_type]


def _unbroadcast(gradient: Node, node: Node, operand: int) -> Node:
    """Summed to the shape of that operand, unless all the others are scalars."""
    is_alone = not any(x.rank for i, x in enumerate(node.operands) if i != operand)
    return gradient if is_alone else SumLike()(gradient, node.operands[operand])


@dataclass(frozen=True)
class Elementwise(Broadcasting, abstract=True):
    """Any op of the table in `elementwise.py`. A stored graph has it under the name of that op."""

    op_type: str
    is_inexact = True

    @property
    def formula(self) -> Formula:
        return _formula_named(self.op_type)

    @property
    def name(self) -> str:
        return self.op_type

    @property
    def attributes(self) -> dict[str, Any]:
        return {}

    @property
    def is_linear(self) -> bool:  # type: ignore[override]
        return self.op_type in ("Add", "Subtract", "Negative")

    def infer(self, *operands: Node) -> TensorType:
        dtype = common_type(
            operands, FLOATS * self.formula.reals + INTEGERS * self.formula.integers
        )
        shape = broadcast_shape(operands, self.formula.arity)
        return "bool" if self.formula.compares else dtype, shape

    def decides_on(self, node: Node) -> Iterable[Node]:
        return node.operands if self.formula.jumps else ()

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [i for i, derivative in enumerate(self.formula.derivatives) if derivative]

    def derivative(self, node: Node, factor: Node, operand: int) -> Node:
        """That by one operand, times a factor, in the formulas of the table."""
        return _evaluate(self.formula.derivatives[operand], factor, *node.operands)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        if self.formula.inline:
            gradient = self.derivative(node, upstream, operand)
        else:
            # An input that it does not depend on would only make it wait, as for a sum in a mean.
            read = self.formula.inputs_of_derivative(operand)
            inputs = (x if i in read else scalar_like(x, 1) for i, x in enumerate(node.operands))
            gradient = ElementwiseGradient(self.op_type, operand)(upstream, *inputs)
        return _unbroadcast(gradient, node, operand)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, args = scope.builder, (yield from operands_at(node, position))
        if self.formula.compares:
            return b.compare(self.op_type, *args)
        if node.is_floating:
            return b.formula(self.op_type, *args)
        if self.op_type == "Add" and args[1] is b.constant(0):
            return args[0]
        if self.op_type == "WrapToInt32" and args[0].data in _MODULAR:
            unwrapped = (x.args[0] if x.data == self.op_type else x for x in args[0].args)
            args = [b.with_args(args[0], unwrapped)]
        if self.op_type == "Square":
            return b.make("integer", "int", *args, *args, data="Multiply")
        if self.op_type in ("FloorDivide", "FloorModulo"):

            def fault_if_zero(divisor: Expr) -> Expr:
                zero = b.constant(0)
                return b.where(b.equal(divisor, zero), b.constant(FAULTS["zero_divisor"]), zero)

            yield from scope.check(node.operands[1], b.constant(1), fault_if_zero)
        return b.make("integer", "int", *args, data=self.op_type)

    def in_stock_ops(self, tf: Any, *operands: Any) -> Any:
        return self.formula.stock(tf)(*operands)


@dataclass(frozen=True)
class ElementwiseGradient(Broadcasting):
    """The gradient formula of ops_cc/math, on an upstream gradient and the inputs of the op."""

    op_type: str
    operand: int
    is_inexact = True

    def infer(self, *operands: Node) -> TensorType:
        formula = _formula_named(self.op_type)
        if formula.compares or not formula.native:
            raise ValueError(f"{self.op_type} has no gradient formula")
        checked_integer(self.operand, "the input", 0, formula.arity - 1)
        return common_type(operands, FLOATS), broadcast_shape(operands, formula.arity + 1)

    def decides_on(self, node: Node) -> Iterable[Node]:
        return node.operands[1:] if FORMULAS[self.op_type].jumps else ()

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return []

    def for_differentiation(self, node: Node) -> Node:
        """The formula gives the value, and the table's derivative gives the next order."""
        derivative = FORMULAS[self.op_type].derivatives[self.operand]
        if derivative is None:
            return node
        return StraightThrough()(BroadcastLike()(_evaluate(derivative, *node.operands), node), node)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        name = f"Gradient<{self.op_type}, {self.operand:d}>"
        return scope.builder.formula(name, *(yield from operands_at(node, position)))


class Logical(Broadcasting, abstract=True):
    arity = 2

    def infer(self, *operands: Node) -> TensorType:
        return common_type(operands, ("bool",)), broadcast_shape(operands, self.arity)

    def in_stock_ops(self, tf: Any, *operands: Any) -> Any:
        return getattr(tf, f"logical_{self.name.lower()}")(*operands)


@dataclass(frozen=True)
class And(Logical):
    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return scope.builder.all_of(*(yield from operands_at(node, position)))


@dataclass(frozen=True)
class Or(Logical):
    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return scope.builder.either(*(yield from operands_at(node, position)))


@dataclass(frozen=True)
class Not(Logical):
    arity = 1

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return scope.builder.negation(*(yield from operands_at(node, position)))


@dataclass(frozen=True)
class Where(Broadcasting):
    def infer(self, condition: Node, x: Node, y: Node) -> TensorType:
        one_of(condition.dtype, "the type of a condition", ["bool"])
        return common_type([x, y]), broadcast_shape([condition, x, y], 3)

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [1, 2]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        derivative = FORMULAS["Where"].derivatives[operand - 1]
        return _unbroadcast(_evaluate(derivative, upstream, *node.operands), node, operand)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return scope.builder.where(*(yield from operands_at(node, position)))

    def in_stock_ops(self, tf: Any, *operands: Any) -> Any:
        return tf.where(*operands)


@dataclass(frozen=True)
class SparseWhere(Broadcasting):
    """`where(condition, x, 0)`, for a condition so rare that loops should test it first."""

    def infer(self, condition: Node, x: Node) -> TensorType:
        common_type([x], FLOATS)
        return Where().infer(condition, x, x)

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [1]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        condition, x = node.operands
        return SumLike()(self(condition, upstream), x)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        condition, value = yield from operands_at(node, position)
        return scope.builder.sum_of([(condition, value)])

    def in_stock_ops(self, tf: Any, condition: Any, x: Any) -> Any:
        return tf.where(condition, x, tf.zeros_like(x))


@dataclass(frozen=True)
class Cast(Broadcasting):
    """To a 16-bit type it keeps the digits of a float32, unless a RoundToType follows."""

    dtype: str

    is_linear = is_inexact = True

    def infer(self, x: Node) -> TensorType:
        return one_of(self.dtype, "the type", DTYPES), x.shape

    def decides_on(self, node: Node) -> Iterable[Node]:
        return () if node.is_floating else node.operands

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return Cast(node.operands[0].dtype)(upstream)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, kind = scope.builder, kind_of(self.dtype)
        value = yield node.operands[0], position
        if value.kind == kind:
            return value
        if value.kind == "bool":
            return b.where(value, number(b, kind, 1), number(b, kind, 0))
        if kind == "bool":
            return b.compare("NotEqual", value, number(b, value.kind, 0))
        if kind == "real" and value.op == "constant" and abs(value.data) <= 2**24:
            return b.constant(float(value.data))
        return b.make("convert" if kind == "real" else "truncate", kind, value)

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.cast(x, self.dtype)


@dataclass(frozen=True)
class RoundToType(Broadcasting):
    """Rounds a 16-bit value, which is computed as a float32, to one that its type holds."""

    since = 4
    is_linear = True

    def infer(self, x: Node) -> TensorType:
        return common_type([x], HALVES), x.shape

    def decides_on(self, node: Node) -> Iterable[Node]:
        return node.operands

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return rounded(upstream)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        b, name = scope.builder, "RoundToFloat16" if node.dtype == "float16" else "RoundToBFloat16"
        return b.each_term((yield node.operands[0], position), lambda term: b.formula(name, term))


def rounded(x: Node) -> Node:
    """`x` under a RoundToType, if it has a 16-bit type and may hold more digits than that."""

    def sources(node: Node) -> Iterable[Node]:
        is_settled = node.primitive.is_inexact or isinstance(node.primitive, RoundToType)
        return (
            () if is_settled else (y for y in node.operands[node.primitive.reads] if y.is_floating)
        )

    is_inexact = x.dtype in HALVES and any(y.primitive.is_inexact for y in reachable([x], sources))
    return RoundToType()(x) if is_inexact else x


@dataclass(frozen=True)
class StopGradient(Broadcasting):
    def infer(self, x: Node) -> TensorType:
        return x.dtype, x.shape

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return []

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield node.operands[0], position)

    def in_stock_ops(self, tf: Any, x: Any) -> Any:
        return tf.stop_gradient(x)


@dataclass(frozen=True)
class StraightThrough(Primitive):
    """Has the value of its second operand, and hands its gradient to the first."""

    is_linear = True
    reads = slice(1, 2)

    def infer(self, x: Node, copy: Node) -> TensorType:
        common_type([copy], next(kind for kind in (FLOATS, INTEGERS, ("bool",)) if x.dtype in kind))
        x.graph.copies.add(copy)
        return x.dtype, equal_shape(x.shape, copy.shape, x, copy)

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return upstream

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield node.operands[1], position)

    def in_stock_ops(self, tf: Any, x: Any, copy: Any) -> Any:
        copy = tf.cast(copy, x.dtype)
        if not x.dtype.is_floating:
            return copy
        finite = tf.where(tf.math.is_finite(x), x, tf.zeros_like(x))
        return tf.where(x == copy, x, tf.stop_gradient(copy) - (tf.stop_gradient(finite) - finite))


@dataclass(frozen=True)
class EnsureShape(Primitive):
    """The first operand, whose shape or last axis must be that of the second."""

    last_only: bool = False

    reads = slice(1)

    def infer(self, x: Node, like: Node) -> TensorType:
        if not checked_flag(self.last_only, "last_only"):
            return x.dtype, equal_shape(x.shape, like.shape, x, like)
        demand = "must have the same last axis"
        last = equal_shape(x.shape[-1:], like.shape[-1:] or ones(2), x, like, demand)
        return x.dtype, x.shape[:-1] + last

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return upstream

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        return (yield node.operands[0], position)

    def in_stock_ops(self, tf: Any, x: Any, like: Any) -> Any:
        return x

    def show(self, operands: Sequence[str]) -> str:
        return f"{self.name}({', '.join([*operands, *['last_only=True'] * self.last_only])})"


class _NodeOperand(Operand):
    _OTHERS = (("where", Where()), ("and", And()), ("or", Or()), ("stop_gradient", StopGradient()))

    def __init__(self, node: Node) -> None:
        self.node = node

    def apply(self, function: str, *operands: Any) -> "_NodeOperand":
        nodes = [x.node for x in operands if isinstance(x, _NodeOperand)]
        real = next((node for node in nodes if node.is_floating), nodes[0])
        lifted = (x.node if isinstance(x, _NodeOperand) else scalar_like(real, x) for x in operands)
        primitive = dict(self._OTHERS).get(function) or Elementwise(op_type_of(function))
        return _NodeOperand(primitive(*lifted))


def _evaluate(derivative: Any, *nodes: Node) -> Node:
    return derivative(*map(_NodeOperand, nodes)).node
