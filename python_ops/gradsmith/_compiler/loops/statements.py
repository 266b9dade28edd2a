"""What one thread does. There are no calls, no pointers and no jumps, only branches and loops."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, TypeAlias

from gradsmith._compiler.loops.expressions import (
    Expression,
    Named,
    Variable,
    apply,
    conjuncts,
    constant,
    operands_of,
)


@dataclasses.dataclass(eq=False)
class Array(Named):
    # "global" for a parameter, "shared", "local" or "constant". The middle two start as zeros.
    space: str
    # None where the call decides it.
    length: int | None = None
    # For `extern __shared__`: how many of the call's `shared_bytes` make one element.
    unit: int = 0
    values: tuple[Any, ...] = ()
    # For a gradient, or notes of races: the array whose length it has.
    primal: "Array | None" = None

    def like(self, name: str) -> "Array":
        return Array(name, self.type, self.space, self.length, self.unit)


@dataclasses.dataclass(eq=False)
class Slot(Named):
    """Pairs a Push with its Pop."""


Names: TypeAlias = frozenset[Named]
Body: TypeAlias = Sequence["Statement"]

_EXPRESSIONS = ("index", "value", "condition", "expected", "distance", "interval")


class Statement:
    """Its fields have the same names in every kind of statement that has them."""

    # Whether it must run even if nothing reads what it changes.
    is_essential = False

    def _named(self, *fields: str) -> Names:
        return frozenset(getattr(self, field) for field in fields if hasattr(self, field))

    @property
    def expressions(self) -> dict[str, Expression]:
        return {field: x for field in _EXPRESSIONS if (x := getattr(self, field, None))}

    @functools.cached_property
    def reads(self) -> Names:
        """The names whose earlier values it may use."""
        return self._named("source").union(*(x.variables for x in self.expressions.values()))

    @functools.cached_property
    def changes(self) -> Names:
        return self._named("target", "array", "slot")

    @functools.cached_property
    def replaces(self) -> Names:
        """The names whose earlier values are surely gone."""
        return self._named("target")

    def mapped(self, function: Callable[[Expression], Expression]) -> "Statement":
        changed = {field: function(x) for field, x in self.expressions.items()}
        return dataclasses.replace(self, **changed)  # type: ignore[type-var]

    def with_bodies(self, function: Callable[[Body], Body]) -> "Statement":
        """With each body that it holds mapped."""
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Assign(Statement):
    target: Variable
    value: Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Load(Statement):
    target: Variable
    source: Array
    index: Expression
    # Where it stands in the user's source, for messages.
    site: str


@dataclasses.dataclass(frozen=True, eq=False)
class Store(Statement):
    array: Array
    index: Expression
    value: Expression
    site: str


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulate(Statement):
    array: Array
    index: Expression
    value: Expression
    site: str
    atomic: bool = True


ATOMICS = ("add", "max", "min", "and", "or", "xor", "exchange", "compare_exchange")


@dataclasses.dataclass(frozen=True, eq=False)
class Atomic(Statement):
    """Changes an integer by one of ATOMICS, and gives what it was."""

    target: Variable
    operation: str
    array: Array
    index: Expression
    value: Expression
    # Only compare_exchange looks at this.
    expected: Expression
    site: str

    @property
    def operands(self) -> list[Expression]:
        return [self.expected, self.value] if self.operation == "compare_exchange" else [self.value]

    @functools.cached_property
    def reads(self) -> Names:
        return super().reads | {self.array}


@dataclasses.dataclass(frozen=True, eq=False)
class Take(Statement):
    """Loads an element and leaves 0 there. Of several threads that try, only one gets it."""

    target: Variable
    array: Array
    index: Expression
    site: str

    @functools.cached_property
    def reads(self) -> Names:
        return super().reads | {self.array}


@dataclasses.dataclass(frozen=True, eq=False)
class Claim(Statement):
    """Enters an access in the notes of an array, and fails if it races with one that is there."""

    array: Array
    index: Expression
    # "load", "store" or "atomic".
    way: str
    # Who can race: the threads of a block within one "interval", all "threads", or all "blocks".
    scope: str
    # How many barriers have been passed.
    interval: Expression
    # What a store stores, if another may store the same.
    value: Expression | None
    site: str

    is_essential = True


@dataclasses.dataclass(frozen=True, eq=False)
class Declare(Statement):
    """Stands where a local array is declared: nothing after it depends on what that held before."""

    array: Array

    @functools.cached_property
    def replaces(self) -> Names:
        return self.changes


@dataclasses.dataclass(frozen=True, eq=False)
class Require(Statement):
    condition: Expression
    complaint: str

    is_essential = True


@dataclasses.dataclass(frozen=True, eq=False)
class Barrier(Statement):
    is_essential = True


@dataclasses.dataclass(frozen=True, eq=False)
class Vote(Barrier):
    """Also counts the threads of the block in which the value is true."""

    target: Variable
    value: Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Exchange(Statement):
    """The threads of each warp meet, and show each other a value. It orders no memory."""

    target: Variable
    value: Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Ballot(Exchange):
    """Gives a bit for each lane in which the value is true."""


@dataclasses.dataclass(frozen=True, eq=False)
class Shuffle(Exchange):
    """Gives the value of lane `own ^ distance`, or 0 if there is no such thread."""

    distance: Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Unshuffle(Exchange):
    """Sends the value to lane `own ^ distance`, and gives the sum of those that arrive."""

    distance: Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Greatest(Statement):
    """Gives the greatest value among the threads that run in step with this one."""

    target: Variable
    value: Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Push(Statement):
    slot: Slot
    value: Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Pop(Statement):
    target: Variable
    source: Slot


@dataclasses.dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Expression
    then: Body
    otherwise: Body = ()

    @functools.cached_property
    def reads(self) -> Names:
        return self.condition.variables | reads_of(self.then) | reads_of(self.otherwise)

    @functools.cached_property
    def changes(self) -> Names:
        return changes_of([*self.then, *self.otherwise])

    @functools.cached_property
    def replaces(self) -> Names:
        return replaced_by(self.then) & replaced_by(self.otherwise)

    def with_bodies(self, function: Callable[[Body], Body]) -> "If":
        return If(self.condition, function(self.then), function(self.otherwise))


@dataclasses.dataclass(frozen=True, eq=False)
class Loop(Statement):
    condition: Expression
    body: Body

    @functools.cached_property
    def reads(self) -> Names:
        return self.condition.variables | reads_of(self.body)

    @functools.cached_property
    def changes(self) -> Names:
        return changes_of(self.body)

    def with_bodies(self, function: Callable[[Body], Body]) -> "Loop":
        return Loop(self.condition, function(self.body))

    @property
    def flags(self) -> list[Variable]:
        """The variables that are true whenever an iteration begins."""
        return [x for x, holds in conjuncts(self.condition) if holds and isinstance(x, Variable)]

    @functools.cached_property
    def steps(self) -> dict[Variable, Expression]:
        """The integers that grow by the same amount from each iteration to the next."""
        certain = list(self.body)
        last = certain[-1] if certain else None
        # An iteration that passes over this is the final one.
        if isinstance(last, If) and last.condition in self.flags and not last.otherwise:
            certain[-1:] = last.then
        steps: dict[Variable, Expression] = {}
        seen: set[Named] = set()
        for statement in certain:
            for again in statement.changes & seen:
                steps.pop(again, None)  # type: ignore[call-overload]
            if isinstance(statement, Assign) and statement.target not in seen:
                step = increment(statement)
                if step and step.type.kind in "iu" and not step.variables & self.changes:
                    steps[statement.target] = step
            seen |= statement.changes
        return steps


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    # Scalars, which no statement changes, and global arrays.
    parameters: Sequence[Variable | Array]
    body: Body


def increment(assign: Assign) -> Expression | None:
    """What it adds to its target, if that is all that it does."""
    for op in ("add", "subtract"):
        sides = operands_of(assign.value, op)
        if sides and sides[0] is assign.target and assign.target not in sides[1].variables:
            return sides[1] if op == "add" else apply("negative", sides[1])
    return None


def stepped(counter: Variable, amount: int) -> Assign:
    op = "add" if amount > 0 else "subtract"
    return Assign(counter, apply(op, counter, constant(abs(amount), counter.type)))


def counting(counter: Variable, end: Expression, body: Body) -> list[Statement]:
    """for counter in range(end)"""
    loop = Loop(apply("less", counter, end), [*body, stepped(counter, 1)])
    return [Assign(counter, constant(0, counter.type)), loop]


def live_before(statement: Statement, live: Set[Named]) -> Set[Named]:
    return (live - statement.replaces) | statement.reads


def live_after_each(body: Body, live: Set[Named]) -> list[Set[Named]]:
    """For each statement, what may yet be read. `live` is that for the last of them."""
    found = []
    for statement in reversed(body):
        found.append(live)
        live = live_before(statement, live)
    return found[::-1]


def reads_of(body: Body) -> Names:
    reads: set[Named] = set()
    for statement in reversed(body):
        reads -= statement.replaces
        reads |= statement.reads
    return frozenset(reads)


def changes_of(body: Body) -> Names:
    return frozenset().union(*(statement.changes for statement in body))


def replaced_by(body: Body) -> Names:
    return frozenset().union(*(statement.replaces for statement in body))


def variables_in(names: Iterable[Named]) -> set[Variable]:
    return {name for name in names if isinstance(name, Variable)}


def walk(body: Body) -> Iterator[Statement]:
    pending = list(reversed(body))
    while pending:
        yield (statement := pending.pop())
        if isinstance(statement, If):
            pending += reversed([*statement.then, *statement.otherwise])
        elif isinstance(statement, Loop):
            pending += reversed(statement.body)


def holds(body: Body, kind: type[Statement] | tuple[type[Statement], ...]) -> bool:
    return any(isinstance(statement, kind) for statement in walk(body))


def waits(statement: Statement) -> bool:
    """Whether other threads must come here too."""
    return holds([statement], (Barrier, Exchange))


Access: TypeAlias = Load | Store | Accumulate | Atomic | Take | Claim


def array_in(access: Access) -> Array:
    return access.source if isinstance(access, Load) else access.array


def loaded_by(body: Body) -> set[Array]:
    return {array_in(s) for s in walk(body) if isinstance(s, Load | Atomic | Take)}


def written_by(body: Body) -> set[Array]:
    return {s.array for s in walk(body) if isinstance(s, Access) and not isinstance(s, Load)}


def read_anywhere(body: Body) -> set[Named]:
    return {x for s in walk(body) for part in s.expressions.values() for x in part.variables}


def arrays_of(body: Body) -> set[Array]:
    return loaded_by(body) | written_by(body)


def uses_of_arrays(body: Body) -> collections.Counter[Named]:
    simple = (s for s in walk(body) if not isinstance(s, If | Loop))
    return collections.Counter(x for s in simple for x in s.reads | s.changes if type(x) is Array)


def rewritten(body: Body, rewrite: Callable[[Statement], Body]) -> list[Statement]:
    """With each statement that holds no others replaced by those that `rewrite` gives."""
    result: list[Statement] = []
    for s in body:
        if isinstance(s, If | Loop):
            result.append(s.with_bodies(lambda inner: rewritten(inner, rewrite)))
        else:
            result += rewrite(s)
    return result


def with_expressions(body: Body, function: Callable[[Expression], Expression]) -> list[Statement]:
    """With each expression mapped, at any depth."""
    return [s.with_bodies(lambda x: with_expressions(x, function)).mapped(function) for s in body]
