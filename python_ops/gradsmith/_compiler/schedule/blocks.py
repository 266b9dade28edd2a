"""Gives each expression its place in a block of code, and each loop a block of its own."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradsmith._compiler.graph.scalars import LOOPS, Expr, operands, reachable


class Bound(NamedTuple):
    """In the interior, the loop's variable plus these terms is an index below `size`, or is not."""

    terms: list[Expr]
    size: Expr
    holds: bool


@dataclasses.dataclass(eq=False)
class Loop:
    """One loop in the code, which serves all its members: folds, effects and the like."""

    members: list[Expr]
    body: "Block"
    # If its interior is peeled, how each test and each speculative load comes out there.
    interior: dict[Expr, Bound] = dataclasses.field(default_factory=dict)
    # If it is memoized, the values that it reads of its row, and for each whether -0 counts as 0.
    memo_key: dict[Expr, bool] = dataclasses.field(default_factory=dict)

    @property
    def variable(self) -> Expr:
        return self.members[0].args[0]

    @property
    def guard(self) -> Expr:
        return self.members[0].args[2]

    @property
    def is_rare(self) -> bool:
        """An index is mostly valid. Any other guard looks for ties or for NaN."""
        tests = reachable([self.guard], lambda x: x.args if x.op == "and" else ())
        return any(x.op not in ("and", "constant", "is_index") for x in tests)

    @property
    def is_ordered(self) -> bool:
        return self.members[0].data.is_ordered

    @staticmethod
    def is_sum(member: Expr) -> bool:
        """Whether it adds real numbers, whose order matters."""
        return (member.op, member.kind, member.data.combiner) == ("fold", "real", "Add")


@dataclasses.dataclass(eq=False)
class Interleaved:
    """Accesses to the neighbouring fields of a record for each lane, which are made together."""

    width: int
    fields: dict[int, Expr]

    @property
    def members(self) -> list[Expr]:
        return list(self.fields.values())


@dataclasses.dataclass(eq=False)
class Prefetch:
    """Fetches the places that a later scatter adds to."""

    scatter: Expr


Item = Expr | Loop | Interleaved | Prefetch
Block = list[Item]


def members_of(item: Item) -> list[Expr]:
    """The expressions that it computes."""
    return [item] if isinstance(item, Expr) else [] if isinstance(item, Prefetch) else item.members


class Placer:
    """Puts each expression in the outermost block that has its variables."""

    def __init__(self) -> None:
        self._needs: dict[Expr, Sequence[Expr]] = {}

    def needs(self, expr: Expr) -> Sequence[Expr]:
        """What must be computed before it. For a loop, that is what does not vary inside."""
        if expr.op not in LOOPS:
            return operands(expr)
        if expr not in self._needs:
            variable, body, *others = expr.args
            self._needs[expr] = [*self.invariants([body], {variable}), *others]
        return self._needs[expr]

    def _reach(self, roots: Sequence[Expr], variables: set[Expr]) -> list[Expr]:
        return reachable(roots, lambda e: self.needs(e) if e.free & variables else ())

    def invariants(self, roots: Sequence[Expr], variables: set[Expr]) -> list[Expr]:
        return [expr for expr in self._reach(roots, variables) if not expr.free & variables]

    def _is_innermost(self, loop: Expr) -> bool:
        variables = {loop.args[0]}
        inside = self._reach([loop.args[1]], variables)
        return not any(e.op in LOOPS and e.free & variables for e in inside)

    def block(self, roots: Sequence[Expr], variables: set[Expr] | None) -> Block:
        if variables is None:
            local = reachable(roots, self.needs)
        else:
            local = [expr for expr in self._reach(roots, variables) if expr.free & variables]
        # Loops that wait for equally many others, one after another, can run as one.
        waits: dict[Expr, int] = {}
        for expr in local:
            before = (waits[e] + (e.op in LOOPS) for e in self.needs(expr) if e in waits)
            waits[expr] = max(before, default=0)
        block: Block = []
        for wait in sorted(set(waits.values())):
            groups: dict[object, list[Expr]] = {}
            for expr in (expr for expr in local if waits[expr] == wait):
                if expr.op not in LOOPS:
                    block.append(expr)
                    continue
                alone = expr.op in ("select", "search") or expr.kind == "int"
                kind = (expr.args[0], expr.args[2], expr.data.is_ordered)
                key = expr if alone else (*kind, self._is_innermost(expr))
                groups.setdefault(key, []).append(expr)
            for members in groups.values():
                bodies = [member.args[1] for member in members]
                block.append(Loop(members, self.block(bodies, {members[0].args[0]})))
        return block


def walk(block: Block, around: tuple[Expr, ...] = ()) -> Iterator[tuple[Item, tuple[Expr, ...]]]:
    """Every item in a block and below it, with the variables of the loops around it."""
    for item in block:
        yield item, around
        if isinstance(item, Loop):
            yield from walk(item.body, (*around, item.variable))
