"""Reverse mode: one kernel that runs the statements, and then their adjoints in reverse.

    a = x[i]                    a = x[i]
    y[i] = sin(a)       ->      d = d_y[i]
                                d_y[i] = 0.0
                                d_x[i] += up(d, cos(a))

The adjoint of a statement finds variables as they were before that statement, and memory as it was
after it, and leaves memory as it was before. Values get there in the cheapest way that is right:

- A body is run again just before its adjoints, as far as it reads nothing that has changed since.
  What it computed from memory that has changed is *kept* in a variable of its own.
- A store keeps the value that it overwrites, and its adjoint puts that back.
- Only loops use the tape. Each iteration pushes what it kept and the variables that it began with,
  except counters, which follow from the number of the iteration.
- A loop that changes no memory is not taped until its adjoint needs it, so that the tapes of nested
  loops add up and do not multiply.

All this is written whether it is needed or not. Simplifying then leaves what some gradient reads.
"""

import dataclasses
from collections.abc import Sequence, Set
from typing import Any

from gradsmith._compiler.loops.derivatives import is_active, partials
from gradsmith._compiler.loops.expressions import (
    TRUE,
    Apply,
    Expression,
    Named,
    Variable,
    apply,
    cast,
    constant,
    is_constant,
    operands_of,
    ordered,
)
from gradsmith._compiler.loops.operators import INT, LONG
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Barrier,
    Body,
    Declare,
    If,
    Load,
    Loop,
    Pop,
    Program,
    Push,
    Slot,
    Statement,
    Store,
    changes_of,
    holds,
    increment,
    live_after_each,
    loaded_by,
    reads_of,
    uses_of_arrays,
    variables_in,
    walk,
    written_by,
)

Passes = tuple[list[Statement], list[Statement]]


def reverse(program: Program, private: Set[Load]) -> tuple[list[Statement], dict[Any, Array]]:
    """The gradient's body, and for each real parameter the array that holds its gradient.

    That of an array must begin as the gradient of its final value, and that of a scalar as 0.

    Args:
        program: All threads of a block must reach each of its barriers.
        private: The loads whose elements no other thread loads.
    """
    reverser = _Reverser(program.body, private)
    reals = [x for x in program.parameters if x.type.kind == "f"]
    gradients = {
        x: reverser.adjoint(x)
        if isinstance(x, Array)
        else Array(f"d_{x.name}", x.type, "global", 1)
        for x in reals
    }
    scalars = [x for x in reals if isinstance(x, Variable)]
    for x in scalars:
        reverser.adjoint(x).name += "_part"
    body = [*map(reverser.cleared, scalars), *reverser.both_passes(program.body, set())]
    body += [Accumulate(gradients[x], constant(0, INT), reverser.adjoint(x), "") for x in scalars]
    return body, gradients


def _copies(names: Set[Named], suffix: str) -> list[tuple[Variable, Variable]]:
    return [(x, Variable(f"{x.name}_{suffix}", x.type)) for x in ordered(variables_in(names))]


def _saved(copies: Sequence[tuple[Variable, Variable]]) -> list[Statement]:
    return [Assign(copy, original) for original, copy in copies]


def _restored(copies: Sequence[tuple[Variable, Variable]]) -> list[Statement]:
    return [Assign(original, copy) for original, copy in copies]


def _plus(variable: Variable, amount: int) -> Assign:
    return Assign(
        variable, apply("add" if amount > 0 else "subtract", variable, _long(abs(amount)))
    )


def _long(value: int) -> Expression:
    return constant(value, LONG)


def _counted_iterations(loop: Loop) -> Expression | None:
    """From the variables before the loop, if it counts up by 1. It may be negative."""
    for op, extra in (("less", 0), ("less_equal", 1)):
        if sides := operands_of(loop.condition, op):
            counter, end = sides
            step = loop.steps.get(counter) if isinstance(counter, Variable) else None
            if step and is_constant(step, 1) and not end.variables & loop.changes:
                span = apply("subtract", cast(end, LONG), cast(counter, LONG))
                return apply("add", span, _long(extra))
    return None


class _Reverser:
    def __init__(self, body: Body, private: Set[Load]) -> None:
        self._private = private
        self._adjoints: dict[Named, Any] = {}
        self._uses = uses_of_arrays(body)
        # The arrays whose changes the kernel itself can see.
        self._state = loaded_by(body) & written_by(body)
        # An atomic sum cannot be undone, so what is loaded from these is always kept.
        self._summed = self._state & {s.array for s in walk(body) if isinstance(s, Accumulate)}

    def adjoint(self, x: Variable | Array) -> Any:
        if x not in self._adjoints:
            name = f"d_{x.name}"
            self._adjoints[x] = (
                dataclasses.replace(x.like(name), primal=x)
                if isinstance(x, Array)
                else Variable(name, x.type)
            )
        return self._adjoints[x]

    def cleared(self, x: Variable) -> Assign:
        return Assign(self.adjoint(x), constant(0, x.type))

    def _can_rerun(self, body: Body) -> bool:
        """Whether running it again leaves no trace, apart from its variables."""
        if holds(body, Barrier) or loaded_by(body) & self._summed:
            return False
        uses = uses_of_arrays(body)
        declared = {s.array for s in walk(body) if isinstance(s, Declare)}
        own = {array for array in declared if uses[array] == self._uses[array]}
        return changes_of(body) & self._state <= own

    def both_passes(self, body: Body, live: Set[Named]) -> list[Statement]:
        """The body and then its adjoints, which so find its values still in variables."""
        passes = list(map(self._statement, body, live_after_each(body, live)))
        return self._backward(body, live, passes)

    def _body(self, body: Body, live: Set[Named]) -> Passes:
        """What to run in its place, and what to run in reverse."""
        if self._can_rerun(body):
            return list(body), self.both_passes(body, live)
        # Past a barrier, another thread may be putting back what it stored after this body.
        unsettled = self._state if holds(body, Barrier) else self._state & changes_of(body)
        # The adjoints of an earlier iteration need what a later one would forget.
        body = [statement for statement in body if not isinstance(statement, Declare)]
        record: list[Statement] = []
        passes = []
        for statement, after in zip(body, live_after_each(body, live), strict=True):
            forward, backward = self._statement(statement, after)
            record += forward
            if loaded_by([statement]) & unsettled or not self._can_rerun([statement]):
                kept = _copies(statement.changes, "kept")
                record += _saved(kept)
                forward = _restored(kept)
            passes.append((forward, backward))
        return record, self._backward(body, live, passes)

    def _backward(self, body: Body, live: Set[Named], passes: list[Passes]) -> list[Statement]:
        last_change = {x: place for place, s in enumerate(body) for x in s.changes}
        rerun: list[Statement] = []
        adjoints = []
        for place, (forward, backward) in enumerate(passes):
            lost = {x for x in reads_of(backward) if last_change.get(x, -1) >= place}
            copies = _copies(lost, "old")
            rerun += _saved(copies) + forward
            adjoints.append(_restored(copies) + backward)
        # These are 0 already. Saying so frees them from the loop around this body.
        local = (x for x in ordered(variables_in(last_change.keys() - live)) if is_active(x))
        return [*rerun, *map(self.cleared, local), *(s for part in adjoints[::-1] for s in part)]

    def _statement(self, s: Statement, live: Set[Named]) -> Passes:
        if isinstance(s, Loop):
            return self._loop(s, live)
        if isinstance(s, If):
            then, otherwise = self._body(s.then, live), self._body(s.otherwise, live)
            return [If(s.condition, then[0], otherwise[0])], [
                If(s.condition, then[1], otherwise[1])
            ]
        if isinstance(s, Store) and s.array in self._state:
            old = Variable(f"{s.array.name}_old", s.array.type)
            undo = Store(s.array, s.index, old, s.site)
            return [Load(old, s.array, s.index, s.site), s], [undo, *self._of_write(s)]
        if isinstance(s, Store | Accumulate):
            return [s], self._of_write(s)
        if isinstance(s, Load) and is_active(s.target):
            return [s], self._of_load(s)
        if isinstance(s, Assign) and is_active(s.target):
            return [s], self._of_assignment(s)
        return [s], [Barrier()] if isinstance(s, Barrier) else []

    def _loop(self, loop: Loop, live: Set[Named]) -> Passes:
        record, backward = self._body(loop.body, live | loop.reads)
        needed = variables_in(reads_of(backward)) & changes_of(record)
        flags = [flag for flag in loop.flags if flag in needed]
        firsts = _copies(needed & loop.steps.keys(), "first")
        entries = _copies((needed & loop.changes) - {*flags, *loop.steps}, "entry")
        taped = entries + [(x, x) for x in ordered(needed - loop.changes)]
        slots = [Slot(x.name, x.type) for x, _ in taped]
        pushes = [Push(slot, copy) for slot, (_, copy) in zip(slots, taped, strict=True)]
        pops = [Pop(x, slot) for slot, (x, _) in zip(slots, taped, strict=True)][::-1]

        iterations, iteration = Variable("iterations", LONG), Variable("iteration", LONG)
        counted = _counted_iterations(loop)
        taping = Loop(loop.condition, [*_saved(entries), *record, *pushes, _plus(iterations, 1)])
        forward: list[Statement] = [Assign(iterations, _long(0)), taping]
        start = _saved(firsts) + ([Assign(iterations, counted)] if counted else [])
        if counted:
            forward = [Loop(loop.condition, taping.body[:-1])]
        if self._can_rerun([loop]):
            forward, start = [loop], start + forward

        counters = [
            Assign(
                x, apply("add", first, apply("multiply", cast(iteration, x.type), loop.steps[x]))
            )
            for x, first in firsts
        ]
        body = [
            *pops,
            *counters,
            *(Assign(x, TRUE) for x in flags),
            *backward,
            _plus(iteration, -1),
        ]
        last = Assign(iteration, apply("subtract", iterations, _long(1)))
        return forward, [*start, last, Loop(apply("greater_equal", iteration, _long(0)), body)]

    def _of_load(self, load: Load) -> list[Statement]:
        if load.source.space == "constant":
            return [self.cleared(load.target)]
        atomic = load.source.space != "local" and load not in self._private
        array, share = self.adjoint(load.source), self.adjoint(load.target)
        return [Accumulate(array, load.index, share, load.site, atomic), self.cleared(load.target)]

    def _of_write(self, s: Store | Accumulate) -> list[Statement]:
        if s.array.type.kind != "f":
            return []
        array = self.adjoint(s.array)
        upstream = Variable(f"{array.name}_value", array.type)
        taken: list[Statement] = [Load(upstream, array, s.index, s.site)]
        if isinstance(s, Store):
            taken.append(Store(array, s.index, constant(0, array.type), s.site))
        return taken + self._spread(s.value, upstream)

    def _of_assignment(self, s: Assign) -> list[Statement]:
        adjoint = self.adjoint(s.target)
        if added := increment(s):
            return self._spread(added, adjoint)
        if s.target not in s.value.variables:
            return [*self._spread(s.value, adjoint), self.cleared(s.target)]
        upstream = Variable(f"{adjoint.name}_new", adjoint.type)
        return [Assign(upstream, adjoint), self.cleared(s.target), *self._spread(s.value, upstream)]

    def _spread(self, x: Expression, upstream: Expression) -> list[Statement]:
        """Adds to the adjoint of each variable in x."""
        if not is_active(x):
            return []
        if isinstance(x, Variable):
            return [Assign(self.adjoint(x), apply("add", self.adjoint(x), upstream))]
        assert isinstance(x, Apply)
        result: list[Statement] = []
        operands = partials(x)
        if len(operands) > 1 and upstream.size > 2:
            shared = Variable("d", x.type)
            result, upstream = [Assign(shared, upstream)], shared
        for operand, times_derivative in operands:
            result += self._spread(operand, cast(times_derivative(upstream), operand.type))
        return result
