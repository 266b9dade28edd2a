"""Makes nodes safe to compute where their results are thrown away.

Both branches of a choice are computed, and so is the body of a loop for an item that has stopped.
There an index may be out of range, or a matrix singular. That must be no error, and must put no NaN
into a gradient. So such an operand is replaced by a harmless one.
"""

import functools
from collections.abc import Callable

from gradsmith._compiler.graph.ir import Node, Primitive
from gradsmith._compiler.graph.primitives.control import While
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterAdd
from gradsmith._compiler.graph.primitives.matrices import MatrixFunction, identity_like
from gradsmith._compiler.graph.primitives.movement import ALL, Index
from gradsmith._compiler.graph.primitives.pointwise import Cast, Where
from gradsmith._compiler.graph.primitives.reductions import ReduceMax
from gradsmith._compiler.graph.primitives.sources import scalar_like


def choose(condition: Node, yes: Node, no: Node) -> Node:
    """`where`, with a condition over the leading axes."""
    if new := (None,) * (yes.rank - condition.rank) * bool(condition.rank):
        condition = Index((*[ALL] * condition.rank, *new))(condition)
    return Where()(condition, yes, no)


def _anywhere(condition: Node) -> Node:
    most = ReduceMax(tuple(range(condition.rank)))(Cast("int32")(condition))
    return Cast("bool")(Index((0,) * condition.rank)(most))


def _risk(primitive: Primitive, operands: list[Node]) -> tuple[int, Callable[[Node], Node]] | None:
    """The number of the operand that could do harm, and what makes a harmless one."""
    zero = functools.partial(scalar_like, value=0)
    if isinstance(primitive, Gather) and len(operands) == 2:
        return 1, zero
    if isinstance(primitive, ScatterAdd) and not primitive.drop:
        return 1, zero
    if primitive.name in ("FloorDivide", "FloorModulo") and not operands[1].is_floating:
        return 1, functools.partial(scalar_like, value=1)
    if isinstance(primitive, MatrixFunction):
        return 0, identity_like
    return (-1, zero) if isinstance(primitive, While) else None


def guarded(counts: Node, step: Node | None = None) -> Callable[..., Node]:
    """Adds a node whose result `counts` only somewhere. What no `step` changes is taken as safe."""

    def add(primitive: Primitive, *given: Node) -> Node:
        operands = list(given)
        if (risk := _risk(primitive, operands)) and (not step or step in operands[risk[0]].steps):
            x, harmless = operands[risk[0]], risk[1]
            leading = [axis.root for axis in x.shape[: counts.rank]]
            has_items = leading == [axis.root for axis in counts.shape]
            operands[risk[0]] = choose(counts if has_items else _anywhere(counts), x, harmless(x))
        return primitive(*operands)

    return add
