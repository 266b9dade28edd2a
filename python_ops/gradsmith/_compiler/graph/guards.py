"""Makes nodes safe to compute where their results are thrown away.

Those are a cheap branch that is not taken, the body of a loop for an item that has stopped, and
what is computed ahead of a loop that takes no step. There an index may be out of range, or a matrix
singular. That must be no error, and must put nothing into a gradient. So such an operand is
replaced. Any other stays, since a sum over the items may still read its result.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from gradsmith._compiler.graph.ir import Node, Primitive
from gradsmith._compiler.graph.primitives.checks import Check
from gradsmith._compiler.graph.primitives.control import While, copy_nodes
from gradsmith._compiler.graph.primitives.custom import CustomGradient, Upstream
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterAdd, ScatterInto
from gradsmith._compiler.graph.primitives.matrices import (
    Cholesky,
    LogAbsDeterminant,
    MatrixFunction,
    System,
)
from gradsmith._compiler.graph.primitives.matrix_algebra import identity_like
from gradsmith._compiler.graph.primitives.movement import ALL, Index
from gradsmith._compiler.graph.primitives.pointwise import (
    And,
    Cast,
    Elementwise,
    Or,
    StopGradient,
    Where,
)
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.primitives.reductions import Recurrence, ReduceMax, ReduceSum
from gradsmith._compiler.graph.primitives.sources import Constant, Length, scalar_like
from gradsmith._compiler.graph.scalars import reachable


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
    return _is_finite(probe)


def _is_finite(x: Node) -> Node:
    return Elementwise("Less")(Elementwise("Abs")(x), scalar_like(x, math.inf))


def _risks(primitive: Primitive, operands: list[Node]) -> Iterator[tuple[int, Node, Node]]:
    """The number of each operand that could do harm, where it would not, and one that cannot."""
    x, y = (*operands, *operands)[:2]
    if isinstance(primitive, Gather) and len(operands) == 2:
        yield 1, _is_index(y, Length(primitive.axis)(x)), scalar_like(y, 0)
    elif isinstance(primitive, ScatterAdd) and not primitive.drop:
        yield 1, _is_index(y, Length(0)(operands[2])), scalar_like(y, 0)
    elif isinstance(primitive, ScatterInto):
        for axis, index in enumerate(operands[2:]):
            yield axis + 2, _is_index(index, Length(axis)(x)), scalar_like(index, 0)
    elif primitive.name in ("FloorDivide", "FloorModulo") and not y.is_floating:
        if not (isinstance(y.primitive, Constant) and y.primitive.number):
            yield 1, Elementwise("NotEqual")(y, scalar_like(y, 0)), scalar_like(y, 1)
    elif isinstance(primitive, Check):
        yield 1, y, scalar_like(y, True)
    elif isinstance(primitive, While):  # Which might never end.
        yield -1, scalar_like(operands[-1], False), scalar_like(operands[-1], False)
    elif isinstance(primitive, CustomGradient):  # Which may make anything of an upstream 0.
        never = x.graph.add(Constant("bool", 0))
        yield from ((i, never, StopGradient()(operands[i])) for i in range(2, len(operands), 2))
    elif isinstance(primitive, MatrixFunction | MatrixProduct | Recurrence):
        # Their gradients are plain products, in which an upstream 0 does not hide a NaN.
        for i, operand in enumerate(operands):
            if i == 0 and isinstance(primitive, MatrixFunction):
                yield 0, _is_sound(primitive, x), identity_like(x)
            else:
                yield i, _is_finite(operand), scalar_like(operand, 0)


def guarded(counts: Node, is_at_risk: Callable[[Node], bool] = bool) -> Callable[..., Node]:
    """Adds a node whose result `counts` only somewhere. Other operands are taken as safe."""

    def add(primitive: Primitive, *given: Node) -> Node:
        operands = list(given)
        for number, is_harmless, harmless in _risks(primitive, list(given)):
            if is_at_risk(x := given[number]):
                pairs = zip(x.shape, counts.shape, strict=False)
                has_items = x.rank >= counts.rank and all(a.root is b.root for a, b in pairs)
                is_needed = _over_leading_axes(counts, x) if has_items else _anywhere(counts)
                operands[number] = Where()(Or()(is_needed, is_harmless), x, harmless)
        return primitive(*operands)

    return add


def made_since(first: int, results: Sequence[Node]) -> list[Node]:
    """The nodes from this number on that the results need, but for inputs and constants."""
    nodes = reachable(results, lambda x: x.operands if x.number >= first else ())
    return [x for x in nodes if x.number >= first and x.operands]


def in_body(step: Node, first: int, results: Sequence[Node], runs: Node | None) -> list[Node]:
    """The results of a body that has made the nodes from number `first` on, fit for a loop.

    What no step changes is computed ahead of the loop, even if that never `runs`. But a custom
    gradient is called in each step.
    """
    add = guarded(runs, lambda x: step not in x.steps) if runs else Primitive.__call__

    def kept(primitive: Primitive, *operands: Node) -> Node:
        return add(primitive, *operands, *[step] * isinstance(primitive, Upstream))

    copies = copy_nodes(made_since(first, results), {}, kept)
    return [copies.get(x, x) for x in results]
