"""Makes nodes safe to compute where their results are thrown away.

Both branches of a choice are computed, and so is the body of a loop for an item that has stopped.
There an index may be out of range, or a matrix singular. That must be no error, and must put no NaN
into a gradient. So such an operand is replaced. Any other stays, since a sum over the items may
still read its result.
"""

import math
from collections.abc import Callable

from gradsmith._compiler.graph.ir import Node, Primitive
from gradsmith._compiler.graph.primitives.control import While
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterAdd
from gradsmith._compiler.graph.primitives.matrices import (
    Cholesky,
    LogAbsDeterminant,
    MatrixFunction,
    System,
    identity_like,
)
from gradsmith._compiler.graph.primitives.movement import ALL, Index
from gradsmith._compiler.graph.primitives.pointwise import And, Cast, Elementwise, Or, Where
from gradsmith._compiler.graph.primitives.reductions import ReduceMax, ReduceSum
from gradsmith._compiler.graph.primitives.sources import Length, scalar_like


def _over_leading_axes(condition: Node, x: Node) -> Node:
    new = (None,) * (x.rank - condition.rank) * bool(condition.rank)
    return Index((*[ALL] * condition.rank, *new))(condition) if new else condition


def choose(condition: Node, yes: Node, no: Node) -> Node:
    """`where`, with a condition over the leading axes."""
    return Where()(_over_leading_axes(condition, yes), yes, no)


def _anywhere(condition: Node) -> Node:
    most = ReduceMax(tuple(range(condition.rank)))(Cast("int32")(condition))
    return Cast("bool")(Index((0,) * condition.rank)(most))


def _is_index(index: Node, size: Node) -> Node:
    index = Cast("int64")(index)
    is_from_start = Elementwise("GreaterEqual")(index, scalar_like(index, 0))
    return And()(is_from_start, Elementwise("Less")(index, size))


def _is_sound(function: MatrixFunction, a: Node) -> Node:
    """For each matrix, whether it is finite, and definite or regular where it must be."""
    total = ReduceSum((a.rank - 2, a.rank - 1))
    if isinstance(function, System | LogAbsDeterminant):
        read = function.read_part(a) if isinstance(function, System) else a
        probe = Index((*[ALL] * (a.rank - 2), None, None))(LogAbsDeterminant()(read))
    else:
        probe = total(function(a) if isinstance(function, Cholesky) else a)
    return Elementwise("Less")(Elementwise("Abs")(probe), scalar_like(probe, math.inf))


def _risk(primitive: Primitive, operands: list[Node]) -> tuple[int, Node, Node] | None:
    """The number of the operand that could do harm, where it would not, and one that cannot."""
    x, y = (*operands, *operands)[:2]
    if isinstance(primitive, Gather) and len(operands) == 2:
        return 1, _is_index(y, Length(primitive.axis)(x)), scalar_like(y, 0)
    if isinstance(primitive, ScatterAdd) and not primitive.drop:
        return 1, _is_index(y, Length(0)(operands[2])), scalar_like(y, 0)
    if primitive.name in ("FloorDivide", "FloorModulo") and not y.is_floating:
        return 1, Elementwise("NotEqual")(y, scalar_like(y, 0)), scalar_like(y, 1)
    if isinstance(primitive, MatrixFunction):
        return 0, _is_sound(primitive, x), identity_like(x)
    if isinstance(primitive, While):  # Which might never end.
        return -1, scalar_like(operands[-1], False), scalar_like(operands[-1], False)
    return None


def guarded(counts: Node, step: Node | None = None) -> Callable[..., Node]:
    """Adds a node whose result `counts` only somewhere. What no `step` changes is taken as safe."""

    def add(primitive: Primitive, *given: Node) -> Node:
        operands = list(given)
        if (risk := _risk(primitive, operands)) and (not step or step in operands[risk[0]].steps):
            number, is_harmless, harmless = risk
            x = operands[number]
            leading = [axis.root for axis in x.shape[: counts.rank]]
            has_items = leading == [axis.root for axis in counts.shape]
            is_needed = _over_leading_axes(counts, x) if has_items else _anywhere(counts)
            operands[number] = Where()(Or()(is_needed, is_harmless), x, harmless)
        return primitive(*operands)

    return add
