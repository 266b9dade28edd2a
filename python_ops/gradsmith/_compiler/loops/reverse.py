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
- A loop that changes no memory is not taped until the body around it is run again, so that the
  tapes of nested loops add up and do not multiply.
- On the CPU, a loop that has a tape anyway keeps its costly functions too (see `costly.py`).
- A long loop is taped a chunk at a time, from checkpoints (see `checkpoints.py`).

Several threads may store the same value to one element. The first of them to come back takes the
element's gradient, and those that saw the old value put that back.

All this is written whether it is needed or not. Simplifying then leaves what some gradient reads.
"""

from collections.abc import Iterator, Sequence, Set
from typing import Any

from gradsmith._compiler.loops.adjoints import Adjoints
from gradsmith._compiler.loops.checkpoints import FIRST_CHUNK, long_loops, snapshot
from gradsmith._compiler.loops.costly import computes_costly
from gradsmith._compiler.loops.derivatives import is_active
from gradsmith._compiler.loops.expressions import (
    BUILT_IN,
    TRUE,
    Constant,
    Expression,
    Named,
    Variable,
    apply,
    cast,
    constant,
    operands_of,
    ordered,
    substituted,
)
from gradsmith._compiler.loops.operators import BOOL, INT, LONG
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Atomic,
    Barrier,
    Body,
    Declare,
    Greatest,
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
    live_after_each,
    loaded_by,
    reads_of,
    stepped,
    uses_of_arrays,
    variables_in,
    waits,
    walk,
    written_by,
)
from gradsmith._compiler.loops.varying import varying_variables

Passes = tuple[list[Statement], list[Statement]]


def reverse(
    program: Program, private: Set[Load | Store], wanted: Set[Named], in_gangs: bool
) -> tuple[list[Statement], dict[Any, Array]]:
    """The gradient's body, and for each real parameter the array that holds its gradient.

    That of an array must begin as the gradient of its final value, and that of a scalar as 0.

    Args:
        program: All threads of a block must reach each of its barriers.
        private: The loads of elements that no other thread loads, and likewise the stores.
        wanted: The parameters whose gradients the body must give.
        in_gangs: Whether threads that took an iteration in step must take its adjoint in step.
    """
    varying = varying_variables(program.body, {*BUILT_IN["threadIdx"]}) if in_gangs else set()
    # Only the simplified gradient tells which loops need a tape.
    draft = _Reverser(program.body, private, varying)
    body, gradients = _gradient(program, draft, wanted)
    taped = draft.taped_in(body)
    long = draft.long_loops(program.body, taped)
    keeping = {x for x in taped if in_gangs and any(map(computes_costly, x.body))}
    if long or keeping:
        return _gradient(program, _Reverser(program.body, private, varying, long, keeping), wanted)
    return body, gradients


def _gradient(
    program: Program, reverser: "_Reverser", wanted: Set[Named]
) -> tuple[list[Statement], dict[Any, Array]]:
    adjoints, reals = reverser.adjoints, [x for x in program.parameters if x.type.kind == "f"]
    scalars = [x for x in reals if isinstance(x, Variable)]
    gradients: dict[Any, Array] = {x: adjoints.adjoint(x) for x in reals if isinstance(x, Array)}
    for x in scalars:
        gradients[x] = Array(f"d_{x.name}", x.type, "global", 1)
        adjoints.adjoint(x).name += "_part"
    body = [*map(adjoints.cleared, scalars), *reverser.both_passes(program.body, set())]
    body += [Accumulate(gradients[x], constant(0, INT), adjoints.adjoint(x), "") for x in scalars]
    return simplified(body, [gradients[x] for x in reals if x in wanted]), gradients


def _copies(names: Set[Named], suffix: str) -> list[tuple[Variable, Variable]]:
    return [(x, Variable(f"{x.name}_{suffix}", x.type)) for x in ordered(variables_in(names))]


def _saved(copies: Sequence[tuple[Variable, Variable]]) -> list[Statement]:
    return [Assign(copy, original) for original, copy in copies]


def _restored(copies: Sequence[tuple[Variable, Variable]]) -> list[Statement]:
    return [Assign(original, copy) for original, copy in copies]


def _taped(pairs: Sequence[tuple[Variable, Variable]]) -> Passes:
    """What pushes the second of each pair, and what pops that into the first."""
    slots = [(Slot(x.name, x.type), x, copy) for x, copy in pairs]
    pushes: list[Statement] = [Push(slot, copy) for slot, _, copy in slots]
    return pushes, [Pop(x, slot) for slot, x, _ in reversed(slots)]


def _replaced(body: Body, old: Expression, new: Expression) -> list[Statement]:
    return [s.mapped(lambda x: substituted(x, lambda y: new if y == old else y)) for s in body]


def _outside_loops(body: Body) -> Iterator[Statement]:
    for s in body:
        yield s
        yield from _outside_loops([*s.then, *s.otherwise] if isinstance(s, If) else [])


def _long(value: int) -> Expression:
    return constant(value, LONG)


def _counted_iterations(loop: Loop) -> Expression | None:
    """From the variables before the loop, if it counts up by a constant. It may be negative."""
    for op, extra in (("less", 0), ("less_equal", 1)):
        if sides := operands_of(loop.condition, op):
            counter, end = sides
            step = loop.steps.get(counter) if isinstance(counter, Variable) else None
            size = step.value if isinstance(step, Constant) else 0
            if 0 < size < 2**31 and not end.variables & loop.changes:
                span = apply("subtract", cast(end, LONG), cast(counter, LONG))
                rounded_up = apply("add", span, _long(extra + size - 1))
                return apply("divide", rounded_up, _long(size))
    return None


class _Reverser:
    """The `long` loops get checkpoints, and the `keeping` ones tape their costly functions."""

    def __init__(
        self,
        body: Body,
        private: Set[Load | Store],
        varying: Set[Named],
        long: Set[Loop] = frozenset(),
        keeping: Set[Loop] = frozenset(),
    ) -> None:
        self.adjoints, self._varying, self._long = Adjoints(private), varying, long
        self._kept = {
            s for loop in keeping for s in _outside_loops(loop.body) if computes_costly(s)
        }
        self._uses = uses_of_arrays(body)
        # The arrays whose changes the kernel itself can see.
        self._state = loaded_by(body) & written_by(body)
        # An atomic cannot be undone, so what is loaded from these is always kept.
        atomics = (s.array for s in walk(body) if isinstance(s, Accumulate | Atomic))
        self._summed = self._state.intersection(atomics)
        self._loops_by_slot: dict[Named, Loop] = {}

    def taped_in(self, gradient: Body) -> set[Loop]:
        return {self._loops_by_slot[s.slot] for s in walk(gradient) if isinstance(s, Push)}

    def long_loops(self, body: Body, taped: Set[Loop]) -> set[Loop]:
        loops = [s for s in walk(body) if isinstance(s, Loop)]
        rerun = {loop for loop in loops if self._can_rerun([loop])}
        return set(long_loops(body, taped, rerun, set(filter(self._can_rewind, loops))))

    def _can_rerun(self, body: Body) -> bool:
        """Whether running it again leaves no trace, apart from its variables."""
        if holds(body, Barrier) or loaded_by(body) & self._summed:
            return False
        uses = uses_of_arrays(body)
        declared = {s.array for s in walk(body) if isinstance(s, Declare)}
        own = {array for array in declared if uses[array] == self._uses[array]}
        return changes_of(body) & self._state <= own

    def _can_rewind(self, loop: Loop) -> bool:
        """Whether a checkpoint can hold all the memory that it changes and reads."""
        spaces = {"local", "shared"} if holds(loop.body, Barrier) else {"local"}
        changed = written_by(loop.body) & self._state
        is_lost = loaded_by(loop.body) & self._summed - changed
        return not is_lost and all(array.space in spaces for array in changed)

    def both_passes(self, body: Body, live: Set[Named]) -> list[Statement]:
        """The body and then its adjoints, which so find its values still in variables."""
        passes = list(map(self._statement, body, live_after_each(body, live)))
        return self._backward(body, live, passes)

    def _body(self, body: Body, live: Set[Named]) -> Passes:
        """What to run in its place, and what to run in reverse."""
        if self._can_rerun(body) and self._kept.isdisjoint(body):
            return list(body), self.both_passes(body, live)
        # Past a barrier, another thread may be putting back what it stored after this body.
        unsettled = self._state if holds(body, Barrier) else self._state & changes_of(body)
        # The adjoints of an earlier iteration need what a later one would forget.
        body = [statement for statement in body if not isinstance(statement, Declare)]
        record: list[Statement] = []
        passes = []
        for statement, after in zip(body, live_after_each(body, live), strict=True):
            forward, backward = self._statement(statement, after)
            is_lost = loaded_by([statement]) & unsettled or not self._can_rerun([statement])
            if is_lost or statement in self._kept:
                kept = _copies(statement.changes, "kept")
                if isinstance(statement, Assign):
                    backward = _replaced(backward, statement.value, kept[0][1])
                record += forward + _saved(kept)
                forward = _restored(kept)
            else:
                record.append(statement)
                # What it tapes must not come to lie on what later statements have recorded.
                if holds(forward, Push):
                    backward = self._backward([statement], after, [(forward, backward)])
                    forward = [statement]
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
        rerun += map(self.adjoints.cleared, local)
        return [*rerun, *(s for part in adjoints[::-1] for s in part)]

    def _statement(self, s: Statement, live: Set[Named]) -> Passes:
        if isinstance(s, Loop):
            return self._checkpointed(s, live) if s in self._long else self._loop(s, live)
        if isinstance(s, If):
            return self._branch(s, live)
        if isinstance(s, Store) and s.array in self._state - self._summed:
            return self._undone(s)
        return [s], self.adjoints.of(s)

    def _branch(self, branch: If, live: Set[Named]) -> Passes:
        yes, yes_back = self._body(branch.then, live)
        no, no_back = self._body(branch.otherwise, live)
        backward = If(branch.condition, yes_back, no_back)
        # A gang runs both sides, and has one tape.
        if holds(yes, Push) and holds(no, Push):
            backward = If(apply("not", branch.condition), no_back, yes_back)
        return [If(branch.condition, yes, no)], [backward]

    def _undone(self, s: Store) -> Passes:
        old = Variable(f"{s.array.name}_old", s.array.type)
        forward: list[Statement] = [Load(old, s.array, s.index, s.site), s]
        undo: Statement = Store(s.array, s.index, old, s.site)
        if self.adjoints.is_shared(s):
            is_new = Variable(f"{s.array.name}_changed", BOOL)
            forward.insert(1, Assign(is_new, apply("not_equal", old, s.value)))
            undo = If(is_new, [undo])
        return forward, [undo, *self.adjoints.of(s)]

    def _loop(self, loop: Loop, live: Set[Named]) -> Passes:
        record, backward = self._body(loop.body, live | loop.reads)
        needed = variables_in(reads_of(backward)) & changes_of(record)
        flags = [flag for flag in loop.flags if flag in needed]
        firsts = _copies(needed & loop.steps.keys(), "first")
        entries = _copies((needed & loop.changes) - {*flags, *loop.steps}, "entry")
        pushes, pops = _taped(entries + [(x, x) for x in ordered(needed - loop.changes)])
        self._loops_by_slot |= dict.fromkeys(changes_of(pushes), loop)

        iterations, iteration = Variable("iterations", LONG), Variable("iteration", LONG)
        taping, start = [*_saved(entries), *record, *pushes], _saved(firsts)
        forward: list[Statement]
        if counted := _counted_iterations(loop):
            forward = [Loop(loop.condition, taping)]
            start.append(Assign(iterations, counted))
        else:
            taping.append(stepped(iterations, 1))
            forward = [Assign(iterations, _long(0)), Loop(loop.condition, taping)]

        counters = [
            Assign(
                x, apply("add", first, apply("multiply", cast(iteration, x.type), loop.steps[x]))
            )
            for x, first in firsts
        ]
        body = [*pops, *counters, *(Assign(x, TRUE) for x in flags), *backward]
        return forward, start + self._counting_down(loop, iteration, iterations, body)

    def _counting_down(
        self, loop: Loop, iteration: Variable, count: Variable, body: list[Statement]
    ) -> list[Statement]:
        start: list[Statement] = []
        if loop.condition.variables & self._varying and not waits(loop):
            body = [If(apply("less", iteration, count), body)]
            start = [Greatest(most := Variable(f"most_{count.name}", LONG), count)]
            count = most
        start.append(Assign(iteration, apply("subtract", count, _long(1))))
        goes_on = apply("greater_equal", iteration, _long(0))
        return [*start, Loop(goes_on, [*body, stepped(iteration, -1)])]

    def _checkpointed(self, loop: Loop, live: Set[Named]) -> Passes:
        chunks, chunk = Variable("chunks", LONG), Variable("chunk", LONG)
        room = Variable("room", INT)
        has_room = apply("and", loop.condition, apply("greater", room, constant(0, INT)))
        inner = Loop(has_room, [stepped(room, -1), *loop.body])

        def taking(number: Variable) -> Body:
            return [Assign(room, cast(apply("add", number, _long(FIRST_CHUNK)), INT)), inner]

        pushes, pops = _taped([(x, x) for x in ordered(variables_in(loop.changes & loop.reads))])
        arrays = ordered(written_by(loop.body) & self._state)
        for more_pushes, more_pops in map(snapshot, arrays):
            pushes, pops = pushes + more_pushes, more_pops + pops
        if holds(loop.body, Barrier):
            pushes, pops = ([Barrier(), *part, Barrier()] for part in (pushes, pops))
        each_chunk = [*pushes, *taking(chunks), stepped(chunks, 1)]
        forward = [Assign(chunks, _long(0)), Loop(loop.condition, each_chunk)]
        body = pops + self.both_passes(taking(chunk), live | loop.reads)
        return forward, self._counting_down(loop, chunk, chunks, body)
