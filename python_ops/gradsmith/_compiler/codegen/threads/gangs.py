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
    Accumulate,
    Array,
    Assign,
    If,
    Load,
    Loop,
    Pop,
    Push,
    Require,
    Statement,
    Store,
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
        self.windows: dict[Statement, str] = {}
        # What threads that are not active now will need again.
        self._protected: Set[Named] = frozenset()

    def varies(self, x: Expression) -> bool:
        return not self._varying.isdisjoint(x.variables)

    def type_of(self, x: Variable) -> str:
        return f"Gang<{C_TYPES[x.type]}>" if self.varies(x) else C_TYPES[x.type]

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
        if isinstance(s, Load):
            value = self._access(s, s.source, "load")
            is_gang = self.varies(s.index) or s.source.space == "local"
            value = self._retyped(value, self.element_type(s.source), s.target.type, is_gang)
        elif isinstance(s, Pop):
            value = f"tape.pop<{C_TYPES[s.target.type]}>({self.active})"
        else:
            return super().simple(s, declared)
        self.line(f"{self._setting(s.target, value, declared)};")

    def element_type(self, array: Array) -> Type:
        return self.buffer_type(array) if array.space == "global" else array.type

    @staticmethod
    def _retyped(value: str, old: Type, new: Type, is_gang: bool = True) -> str:
        if old == new:
            return value
        return f"{'converted' if is_gang else 'static_cast'}<{C_TYPES[new]}>({value})"

    def visit(self, s: Load | Store | Accumulate, array: Array) -> str:
        return f"{{{self.active}, {self.site_of(s, array)}}}"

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

    def _access(self, s: Load | Store | Accumulate, array: Array, method: str) -> str:
        base, offsets = self._split(s.index)
        arguments = [self.text(x) for x in (base, offsets) if x]
        if not isinstance(s, Load):
            value = self._retyped(self.spread(s.value), s.value.type, self.element_type(array))
            arguments.append(value)
        arguments.append(self.visit(s, array))
        return f"{self.windows.get(s) or self.name(array)}.{method}({', '.join(arguments)})"

    def store(self, s: Store) -> None:
        self.line(f"{self._access(s, s.array, 'store')};")

    def accumulate(self, s: Accumulate) -> None:
        self.line(f"{self._access(s, s.array, 'add')};")

    def require(self, s: Require) -> None:
        holds = f"!any({self.active} && !{self.spread(s.condition).join('()')})"
        self.line(f"GS_REQUIRE({holds}, {self.site(s.complaint)}, 0);")

    def push(self, s: Push) -> None:
        self.line(f"tape.push({self.spread(s.value)}, {self.active});")
