"""Forward mode, from which all orders above the first come (see `call.py`).

a = x[i]                    a_dot = x_dot[i]
y[i] = sin(a)       ->      a = x[i]
                            y_dot[i] = up(a_dot, cos(a))
                            y[i] = sin(a)
"""

from collections.abc import Sequence
from typing import Any

from gradsmith._compiler.loops.derivatives import is_active, partials
from gradsmith._compiler.loops.expressions import (
    Apply,
    Expression,
    Variable,
    apply,
    cast,
    constant,
)
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Body,
    Declare,
    Load,
    Program,
    Shuffle,
    Statement,
    Store,
    rewritten,
)


def tangent(program: Program, moved: Sequence[int]) -> Program:
    """With one more parameter for each that is moved, which holds its tangent.

    Every real array that the program writes must be among them.
    """
    given = [program.parameters[position] for position in moved]
    tangents: dict[Any, Any] = {x: _twin(x) for x in given}
    still = {x for x in program.parameters if x not in tangents}

    def of(x: Variable | Array) -> Any:
        if x.type.kind != "f" or x in still or (isinstance(x, Array) and x.space == "constant"):
            return None
        return tangents[x] if x in tangents else tangents.setdefault(x, _twin(x))

    def slope(x: Expression) -> Expression:
        total: Expression = constant(0, x.type)
        if isinstance(x, Variable):
            return of(x) or total
        if isinstance(x, Apply) and is_active(x):
            for operand, times_derivative in partials(x):
                total = apply("add", total, times_derivative(cast(slope(operand), x.type)))
        return total

    # A tangent goes first, because it needs the values that its statement may overwrite.
    def before(s: Statement) -> Body:
        if isinstance(s, Assign) and (target := of(s.target)):
            return [Assign(target, slope(s.value))]
        if isinstance(s, Load) and (target := of(s.target)):
            if source := of(s.source):
                return [Load(target, source, s.index, s.site)]
            return [Assign(target, constant(0, target.type))]
        if isinstance(s, Store | Accumulate) and (array := of(s.array)):
            return [type(s)(array, s.index, slope(s.value), s.site)]
        if isinstance(s, Shuffle) and (target := of(s.target)):
            return [Shuffle(target, slope(s.value), s.distance)]
        if isinstance(s, Declare) and (array := of(s.array)):
            return [Declare(array)]
        return []

    body = rewritten(program.body, lambda statement: [*before(statement), statement])
    return Program([*program.parameters, *(tangents[x] for x in given)], body)


def _twin(x: Variable | Array) -> Variable | Array:
    return x.like(f"{x.name}_dot") if isinstance(x, Array) else Variable(f"{x.name}_dot", x.type)
