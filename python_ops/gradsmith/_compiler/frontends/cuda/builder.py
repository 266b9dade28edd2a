"""Collects statements, and makes branches of `return`, `break` and `continue`.

Each construct that can be left has a flag. A jump clears the flags of all that it leaves, and what
follows is guarded by the flag of its own construct.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from gradsmith._compiler.frontends.cuda.refusals import OverLimit, Refusals, Unsupported
from gradsmith._compiler.loops.expressions import (
    FALSE,
    TRUE,
    Apply,
    Expression,
    Variable,
    apply,
    constant,
)
from gradsmith._compiler.loops.operators import BOOL
from gradsmith._compiler.loops.statements import Assign, Body, If, Loop, Statement, stepped, walk

MAX_STATEMENTS, MAX_NESTING = 20_000, 48
# Past this depth, what follows an early exit gets a guard, and no longer moves into its `else`.
_MAX_CHAIN = 16
# A derivative repeats the operands of each operator, so larger expressions are cut up.
_MAX_EXPRESSION = 24

Result = TypeVar("Result")
# A statement, whose bodies may still grow, or a function that gives statements once all is known.
Draft: TypeAlias = Statement | Callable[[], Body]


def check_statement_count(count: int) -> None:
    if count > MAX_STATEMENTS:
        raise OverLimit(
            f"a kernel may have at most {MAX_STATEMENTS:,} statements, counting each call of a "
            "function anew"
        )


@dataclasses.dataclass(eq=False)
class _Construct:
    kind: str
    flag: Variable


class Block:
    def __init__(self, depth: int) -> None:
        self.body: list[Any] = []
        # Where the next statement goes.
        self.tail, self.depth, self.tail_depth = self.body, depth, depth
        self.left: set[_Construct] = set()
        self.needs_guard = False
        # Every way to its end has jumped.
        self.is_dead = False


class Builder:
    def __init__(self, locate: Callable[[], Any], refusals: Refusals) -> None:
        self._locate, self._refusals = locate, refusals
        # Where in the source each statement that holds no others comes from.
        self.locations: dict[Any, Any] = {}
        self._block = Block(0)
        self._constructs: list[_Construct] = []
        self._count = 0
        # Variables of our own, which take the name of the first of the user's that copies them.
        self._nameless: set[Variable] = set()

    def finished(self, drafts: Any = None) -> list[Statement]:
        body: list[Statement] = []
        for s in self._block.body if drafts is None else drafts:
            body += (
                [s.with_bodies(self.finished)] if isinstance(s, Statement) else self._written_out(s)
            )
        return body

    def _written_out(self, draft: Callable[[], Body]) -> Body:
        try:
            statements = draft()
        except Unsupported as reason:
            self._refusals.add(self.locations[draft], reason)
            return []
        self.locations.update(dict.fromkeys(walk(statements), self.locations[draft]))
        return statements

    @property
    def state(self) -> tuple[Block, list[_Construct]]:
        """Where it stands. Setting this leaves whatever was begun since."""
        return self._block, list(self._constructs)

    @state.setter
    def state(self, state: tuple[Block, list[_Construct]]) -> None:
        self._block, self._constructs = state

    def emit(self, draft: Draft) -> None:
        self._count += 1
        check_statement_count(self._count)
        self._block.tail.append(draft)
        self.locations[draft] = self._locate()

    def temporary(self, name: str, type: Any) -> Variable:
        self._nameless.add(variable := Variable(name, type))
        return variable

    def assign(self, target: Variable, value: Expression) -> None:
        if isinstance(value, Variable) and value in self._nameless and target not in self._nameless:
            self._nameless.remove(value)
            value.name = target.name
        self.emit(Assign(target, value))

    def held(self, value: Expression, name: str = "value") -> Expression:
        """Its value now, whatever is assigned later."""
        if not value.variables:
            return value
        self.assign(variable := self.temporary(name, value.type), value)
        return variable

    def apply(self, op: str, *operands: Expression) -> Expression:
        return self.bounded(apply(op, *operands))

    def bounded(self, value: Any) -> Any:
        if isinstance(value, Apply) and value.size > _MAX_EXPRESSION:
            self.assign(part := self.temporary("part", value.type), value)
            return part
        return value

    def reaches_next(self) -> bool:
        """Whether any thread can get to another statement here. This opens its guard."""
        block = self._block
        if block.needs_guard and not block.is_dead:
            block.tail, block.tail_depth, block.needs_guard = [], block.depth + 1, False
            block.body.append(If(self._constructs[-1].flag, block.tail))
        return not block.is_dead

    def apart(self, build: Callable[[], Result], deeper: int = 1) -> tuple[Block, Result]:
        """What `build` emits, in a block that is no part of the kernel yet, and what it returns."""
        with self._inner_block(deeper) as block:
            return block, build()

    @contextlib.contextmanager
    def _inner_block(self, deeper: int) -> Iterator[Block]:
        outer = self._block
        if outer.tail_depth + deeper > MAX_NESTING:
            raise OverLimit(f"branches and loops may be nested at most {MAX_NESTING} deep")
        self._block = Block(outer.tail_depth + deeper)
        yield self._block
        self._block = outer

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer

    def splice(self, block: Block) -> None:
        self._block.tail += block.body
        self._note_jumps(block)

    def _note_jumps(self, *blocks: Block) -> None:
        left = {x for block in blocks for x in block.left if x in self._constructs}
        self._block.left |= left
        self._block.needs_guard |= bool(left)

    def branch(self, condition: Expression, then: Block, otherwise: Block) -> None:
        self.emit(If(condition, then.body, otherwise.body))
        self._note_jumps(then, otherwise)
        block, open_ends = self._block, [x for x in (then, otherwise) if not x.is_dead]
        block.is_dead = not open_ends
        if len(open_ends) == 1 and (end := open_ends[0]).tail_depth <= _MAX_CHAIN:
            block.tail, block.tail_depth, block.needs_guard = (
                end.tail,
                end.tail_depth,
                end.needs_guard,
            )

    def branch_to(self, condition: Expression, *sides: Callable[[], Result]) -> list[Result]:
        """A branch to what each of the two sides emits."""
        blocks, results = zip(*map(self.apart, sides), strict=True)
        self.branch(condition, *blocks)
        return list(results)

    @contextlib.contextmanager
    def _construct(self, kind: str, flag: Variable, deeper: int) -> Iterator[Block]:
        self.assign(flag, TRUE)
        self._constructs.append(_Construct(kind, flag))
        with self._inner_block(deeper) as block:
            yield block
        self._constructs.pop()

    @contextlib.contextmanager
    def leavable(self, kind: str) -> Iterator[None]:
        """A "function", a "switch" or one "iteration" of a loop."""
        with self._construct(kind, Variable(f"in_{kind}", BOOL), 0) as block:
            yield
        self.splice(block)

    def loop(
        self,
        before: Callable[[], Expression],
        iteration: Callable[[], None],
        after: Callable[[], Expression],
    ) -> None:
        """Each iteration has a test before it and one after it."""
        looping = Variable("looping", BOOL)
        with self._construct("loop", looping, 1) as block:
            condition = before()
            if block.body:
                self.assign(looping, condition)
                condition, block.needs_guard = TRUE, True
            self.reaches_next()
            with self.leavable("iteration"):
                iteration()
            again = after() if self.reaches_next() else FALSE
            if again != TRUE:
                self.assign(looping, again)
        if again == FALSE and condition == TRUE:  # As macros are wrapped: do { ... } while (0).
            return self.splice(block)
        self.emit(Loop(apply("and", looping, condition), block.body))
        self._note_jumps(block)

    def count(self, end: Expression, iteration: Callable[[Expression], None]) -> None:
        """for i in range(end)"""
        i = Variable("i", end.type)

        def step() -> Expression:
            self.emit(stepped(i, 1))
            return TRUE

        self.assign(i, constant(0, i.type))
        self.loop(lambda: apply("less", i, end), lambda: iteration(i), step)

    def jump(self, *kinds: str) -> None:
        """Leaves the innermost construct of one of these kinds."""
        for construct in reversed(self._constructs):
            self.assign(construct.flag, FALSE)
            self._block.left.add(construct)
            if construct.kind in kinds:
                break
        self._block.is_dead = True
