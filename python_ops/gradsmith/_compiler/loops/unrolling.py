"""Unrolls short loops over a thread's own arrays, and then makes variables of their elements.

    for j in range(2):              v_0 = x[i]
        v[j] = x[i + j]     ->      v_1 = x[i + 1]
    y[i] = v[0] * v[1]              y[i] = v_0 * v_1

A gradient can compute a variable again, where it would have to undo a store. Loops of shuffles are
unrolled too, so that their distances are constants.
"""

import collections
from collections.abc import Callable

from gradsmith._compiler.loops.expressions import (
    FALSE,
    TRUE,
    Constant,
    Expression,
    Variable,
    apply,
    constant,
    substituted,
)
from gradsmith._compiler.loops.statements import (
    Access,
    Accumulate,
    Array,
    Assign,
    Body,
    Declare,
    Exchange,
    If,
    Load,
    Loop,
    Statement,
    Store,
    array_in,
    arrays_of,
    changes_of,
    holds,
    rewritten,
    walk,
)

_MAX_ITERATIONS, _MAX_ELEMENTS, _MAX_STATEMENTS = 16, 16, 256
# A loop may get its count from one around it that was unrolled.
_ROUNDS = 3


def in_registers(body: Body, simplify: Callable[[Body], Body]) -> Body:
    """The result is simplified."""
    body = simplify(body)
    for _ in range(_ROUNDS):
        if (longer := _unrolled(body)) is None:
            break
        body = simplify(longer)
    return body if (promoted := _promoted(body)) is None else simplify(promoted)


def iteration_count(loop: Loop, before: Body, most: int) -> int | None:
    """If the statements before it settle that, and it is no more than `most`."""
    if len(loop.condition.variables) != 1:
        return None
    (counter,) = loop.condition.variables
    start = next((s for s in reversed(before) if counter in s.changes), None)
    steps = [s for s in loop.body if counter in s.changes]
    if not (isinstance(start, Assign) and len(steps) == 1 and isinstance(steps[0], Assign)):
        return None

    def given(value: Expression, x: Expression) -> Expression:
        return substituted(x, lambda part: value if part is counter else part)

    value = start.value
    for count in range(most + 1):
        if not isinstance(value, Constant) or (goes_on := given(value, loop.condition)) != TRUE:
            return count if isinstance(value, Constant) and goes_on == FALSE else None
        value = given(value, steps[0].value)
    return None


def _is_small(array: Array) -> bool:
    return array.space == "local" and (array.length or 0) <= _MAX_ELEMENTS


def _unrolled(body: Body) -> list[Statement] | None:
    """None if there is no loop to unroll."""
    result: list[Statement] = []
    for s in body:
        if isinstance(s, If):
            then, otherwise = _unrolled(s.then), _unrolled(s.otherwise)
            if then is not None or otherwise is not None:
                s = If(s.condition, then or s.then, otherwise or s.otherwise)
        elif isinstance(s, Loop):
            if (inner := _unrolled(s.body)) is not None:
                s = Loop(s.condition, inner)
            count = iteration_count(s, result, _MAX_ITERATIONS) if _gains(s) else None
            if count and count * len(list(walk(s.body))) <= _MAX_STATEMENTS:
                result += list(s.body) * count
                continue
        result.append(s)
    return None if result == list(body) else result


def _gains(loop: Loop) -> bool:
    changed = changes_of(loop.body)
    accesses = (s for s in walk(loop.body) if isinstance(s, Access) and s.index.variables & changed)
    return holds(loop.body, Exchange) or any(_is_small(array_in(s)) for s in accesses)


def _promoted(body: Body) -> list[Statement] | None:
    """None if every array has an index that is not a constant within its range."""
    elements: dict[Array, dict[int, Variable]] = collections.defaultdict(dict)
    staying = {x for x in arrays_of(body) if x.space != "local"}
    for s in walk(body):
        if isinstance(s, Access) and (array := array_in(s)) not in staying:
            i = s.index.value if isinstance(s.index, Constant) else -1
            if 0 <= i < (array.length or 0) and isinstance(s, Load | Store | Accumulate):
                elements[array].setdefault(i, Variable(f"{array.name}_{i}", array.type))
            else:
                staying.add(array)
    promoted = {array: variables for array, variables in elements.items() if array not in staying}

    def with_variables(s: Statement) -> Body:
        if isinstance(s, Declare) and s.array in promoted:
            return [Assign(x, constant(0, x.type)) for x in promoted[s.array].values()]
        if not isinstance(s, Load | Store | Accumulate) or array_in(s) not in promoted:
            return [s]
        assert isinstance(s.index, Constant)
        element = promoted[array_in(s)][s.index.value]
        if isinstance(s, Load):
            return [Assign(s.target, element)]
        return [
            Assign(element, s.value if isinstance(s, Store) else apply("add", element, s.value))
        ]

    return rewritten(body, with_variables) if promoted else None
