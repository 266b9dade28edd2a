"""Writes statements for a gang: threads that run in step, one in each lane of a vector.

    if i < n:                     if (const Mask active = outer && i < n; any(active)) {
        a = a * 2.0       ->        a = select(active, a * 2.0f, a);
                                  }

A variable that is the same for all of them stays a scalar. Where they part, a mask tells which are
active, and both sides of a branch are run in turn. The support is in ops_cc/loops/gangs.
"""

import contextlib
import itertools
from collections.abc import Iterator, Set

from gradsmith._compiler.codegen.threads.checked import Checked
from gradsmith._compiler.codegen.threads.writer import ATOM, Printed
from gradsmith._compiler.loops.expressions import (
    BUILT_IN,
    Apply,
    Expression,
    Named,
    Variable,
    apply,
    cast,
    constant,
    operands_of,
)
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.operators import BOOL, C_TYPES, INT, LONG, OPERATORS, Type
from gradsmith._compiler.loops.statements import (
    Access,
    Accumulate,
    Array,
    Assign,
    Atomic,
    Claim,
    Greatest,
    If,
    Load,
    Loop,
    Pop,
    Push,
    Require,
    Statement,
    Store,
    Take,
    array_in,
)
from gradsmith._compiler.loops.varying import needed_by_others, varying_variables


class GangWriter(Checked):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        pairs = list(zip(BUILT_IN["threadIdx"], launch.call.flat[3:], strict=True))
        self._zeros = {x for x, is_flat in pairs if is_flat}
        self._varying = varying_variables(launch.body, {x for x, is_flat in pairs if not is_flat})
        self.active = "active"
        # What stands for the array in some accesses.
        self.stand_ins: dict[Statement, str] = {}
        # What threads that are not active now will need again.
        self._protected: Set[Named] = frozenset()

    def varies(self, x: Expression) -> bool:
        return not self._varying.isdisjoint(x.variables)

    def type_of(self, x: Named) -> str:
        return f"Gang<{C_TYPES[x.type]}>" if x in self._varying else C_TYPES[x.type]

    def name(self, x: Named) -> str:
        return "0u" if x in self._zeros else super().name(x)

    def spread(self, x: Expression) -> str:
        """As a Gang, even if it is the same for all."""
        return self.text(x) if self.varies(x) else f"Gang<{C_TYPES[x.type]}>({self.text(x)})"

    def implicit(self, x: Expression) -> str:
        return self.text(x)

    def printed(self, x: Expression) -> Printed:
        if not isinstance(x, Apply):
            return super().printed(x)
        if x.op != "cast" and not OPERATORS[x.op].symbol:
            return self.call(x.op, x)
        if not self.varies(x):
            return super().printed(x)
        first = x.operands[0]
        if x.op == "where":
            return self.call("select", x)
        if x.op == "cast" and not (first.type.kind == "f" and x.type.kind in "iu"):
            return self.call(f"converted<{C_TYPES[x.type]}>", x)
        if x.op != "cast" and OPERATORS[x.op].compares and first.type == BOOL:
            return self.printed(apply(x.op, *(cast(y, INT) for y in x.operands)))
        return super().printed(x)

    def call(self, function: str, x: Apply) -> Printed:
        text = self.spread if self.varies(x) else self.text
        return f"{function}({', '.join(map(text, x.operands))})", ATOM

    @contextlib.contextmanager
    def _masked(self, protected: Set[Named]) -> Iterator[str]:
        """Gives the mask from before."""
        outer = self.active, self._protected
        self.active, self._protected = f"active{self.depth}", self._protected | protected
        yield outer[0]
        self.active, self._protected = outer

    def branches(self, branch: If, live: Set[Named], declared: set[Named]) -> None:
        if not self.varies(branch.condition):
            return super().branches(branch, live, declared)
        with self._masked(needed_by_others(branch, live)) as outer, self.braces(""):
            self.line(f"Mask {self.active} = {outer} && {self.text(branch.condition, ATOM)};")
            with self.braces(f"if (any({self.active}))"):
                self.body(branch.then, live, set(declared))
            if branch.otherwise:
                with self.braces(f"if (any({self.active} = {outer} && !{self.active}))"):
                    self.body(branch.otherwise, live, set(declared))

    def loop(
        self, loop: Loop, start: Assign | None, live: Set[Named], declared: set[Named]
    ) -> None:
        if not self.varies(loop.condition):
            return super().loop(loop, start, live, declared)
        if start:
            self.simple(start, declared)
        self.declare(loop.changes & (live | loop.reads), declared)
        with self._masked(needed_by_others(loop, live)) as outer:
            test = f"any({self.active} = {self.active} && {self.text(loop.condition, ATOM)})"
            with self.looping(f"for (Mask {self.active} = {outer}; {test};)"):
                self.body(loop.body, live | loop.reads, set(declared))

    @contextlib.contextmanager
    def looping(self, header: str) -> Iterator[None]:
        with self.braces(header):
            self.line("poll.tick();")
            yield

    def _setting(self, x: Variable, value: str, declared: set[Named]) -> str:
        if x in self._protected and x in declared:
            value = f"select({self.active}, {self.type_of(x)}({value}), {self.name(x)})"
        return f"{self.target(x, declared)} = {value}"

    def assignment(self, s: Assign, declared: set[Named]) -> str:
        return self._setting(s.target, self.text(s.value), declared)

    def simple(self, s: Statement, declared: set[Named]) -> None:
        if not isinstance(s, Load | Atomic | Take | Pop | Greatest):
            return super().simple(s, declared)
        self.line(f"{self._setting(s.target, self.result_of(s), declared)};")

    def result_of(self, s: Statement) -> str:
        if isinstance(s, Load):
            is_gang = self.varies(s.index) or s.source.space == "local"
            value = self._access(s, "load")
            return self._retyped(value, self.element_type(s.source), s.target.type, is_gang)
        if isinstance(s, Take):
            is_global = str(s.array.space == "global").lower()
            return f"take({self._place(s)}, {is_global}, {self._visit(s)})"
        if isinstance(s, Atomic):
            operation = f"Update::k{s.operation.title().replace('_', '')}"
            operands = f"{self.spread(s.value)}, {self.spread(s.expected)}"
            return f"update({self._place(s)}, {operation}, {operands}, {self._visit(s)})"
        if isinstance(s, Pop):
            return f"tape.pop<{self.type_of(s.source)}>()"
        assert isinstance(s, Greatest)
        return f"greatest({self.spread(s.value)}, {self.active})"

    def _place(self, s: Atomic | Take | Claim) -> str:
        base, offsets = self._split(s.index)
        spread = self.spread(offsets or constant(0, INT))
        return f"{self.name(s.array)}, {self.text(base)}, {spread}"

    def element_type(self, array: Array) -> Type:
        return self.buffer_type(array) if array.space == "global" else array.type

    @staticmethod
    def _retyped(value: str, old: Type, new: Type, is_gang: bool = True) -> str:
        if old == new:
            return value
        return f"{'converted' if is_gang else 'static_cast'}<{C_TYPES[new]}>({value})"

    def _visit(self, s: Access) -> str:
        # Lanes without a thread may as well change their own arrays, which spares a blend.
        is_own = array_in(s).space == "local" and not self.varies(s.index)
        active = "true" if is_own and self.active == "active" else self.active
        return f"{{{active}, {self.site_of(s)}}}"

    def _split(self, index: Expression) -> tuple[Expression, Expression | None]:
        """What all lanes share, and the offsets from that in as narrow a type as they came in."""
        if not self.varies(index):
            return index, None
        if index.type == LONG:
            for shared, own in itertools.permutations(operands_of(index, "add"), 2):
                if not self.varies(shared):
                    base, offsets = self._split(own)
                    return apply("add", cast(base, LONG), shared), offsets
            index = next((x for x in operands_of(index, "cast") if x.type.kind != "f"), index)
        return constant(0, INT), cast(index, INT) if index.type.itemsize < 4 else index

    def _access(self, s: Load | Store | Accumulate, method: str) -> str:
        array, (base, offsets) = array_in(s), self._split(s.index)
        arguments = [self.text(x) for x in (base, offsets) if x]
        if not isinstance(s, Load):
            value = self._retyped(self.spread(s.value), s.value.type, self.element_type(array))
            arguments.append(value)
        arguments.append(self._visit(s))
        return f"{self.stand_ins.get(s) or self.name(array)}.{method}({', '.join(arguments)})"

    def store(self, s: Store) -> None:
        self.line(f"{self._access(s, 'store')};")

    def accumulate(self, s: Accumulate) -> None:
        self.line(f"{self._access(s, 'add')};")

    def claim(self, s: Claim, circumstances: str) -> None:
        way = self.spread(s.value) if s.value else f"Way::k{s.way.title()}"
        self.line(
            f"claim(launch, {circumstances}, gang, {self._place(s)}, {way}, {self._visit(s)});"
        )

    def require(self, s: Require) -> None:
        holds = f"!any({self.active} && !{self.spread(s.condition).join('()')})"
        self.line(f"GS_REQUIRE({holds}, {self.site(s.complaint)}, 0);")

    def push(self, s: Push) -> None:
        self.line(f"tape.push<{self.type_of(s.slot)}>({self.text(s.value)});")
