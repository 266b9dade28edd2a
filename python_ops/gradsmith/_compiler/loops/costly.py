"""Gives a name to each costly function in a loop, so that a gradient can tape its value.

    while j < n:                        while j < n:
        a = a * exp(b)          ->          exp_value = exp(b)
                                            a = a * exp_value

On the CPU a gang's tape takes a whole vector at once, which is much quicker than such a function.
"""

from gradsmith._compiler.loops.expressions import Apply, Expression, Variable, substituted
from gradsmith._compiler.loops.operators import LIBRARY
from gradsmith._compiler.loops.statements import Assign, Body, If, Loop, Statement, rewritten

_CHEAP = {
    "fabs",
    "floor",
    "ceil",
    "trunc",
    "rint",
    "copysign",
    "fmax",
    "fmin",
    "fma",
    "sqrt",
    "rsqrt",
}


def _is_costly(x: Expression) -> bool:
    return isinstance(x, Apply) and x.op in LIBRARY and x.op not in _CHEAP


def computes_costly(s: Statement) -> bool:
    """Outside any loop in it."""
    if isinstance(s, If):
        return any(map(computes_costly, [*s.then, *s.otherwise]))
    return isinstance(s, Assign) and _is_costly(s.value)


def with_costly_named(body: Body) -> Body:
    def in_loops(s: Statement) -> Statement:
        if isinstance(s, If):
            return If(s.condition, with_costly_named(s.then), with_costly_named(s.otherwise))
        return Loop(s.condition, rewritten(s.body, _named)) if isinstance(s, Loop) else s

    return list(map(in_loops, body))


def _named(s: Statement) -> Body:
    names: dict[Expression, Variable] = {}

    def name(x: Expression) -> Expression:
        if isinstance(x, Apply) and _is_costly(x):
            return names.setdefault(x, Variable(f"{x.op}_value", x.type))
        return x

    rest = s.mapped(lambda x: substituted(x, name))
    return [*(Assign(variable, x) for x, variable in names.items()), rest]
