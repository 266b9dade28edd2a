"""Writes statements as C++. Subclasses say how memory is reached, and what stands around them."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Set

from gradsmith._compiler.codegen.threads.helpers import definitions
from gradsmith._compiler.loops.expressions import (
    BUILT_INS,
    SHARED_BYTES,
    Apply,
    Constant,
    Expression,
    Named,
    Variable,
    as_single,
    constant,
    operands_of,
    ordered,
)
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.names import Names
from gradsmith._compiler.loops.operators import (
    BOOL,
    C_TYPES,
    FLOAT,
    LIBRARY,
    LONG,
    OPERATORS,
    PREFIX_PRECEDENCE,
    UNSIGNED_LONG,
)
from gradsmith._compiler.loops.statements import (
    Access,
    Accumulate,
    Array,
    Assign,
    Atomic,
    Barrier,
    Body,
    Declare,
    Exchange,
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
    Vote,
    array_in,
    live_after_each,
    reads_of,
    variables_in,
)

# Text, and the precedence of its outermost operator.
Printed = tuple[str, int]

ATOM = 20
_SUFFIXES = {"uint32": "u", "int64": "LL", "uint64": "ULL"}
_UPDATES = ("add", "subtract", "multiply", "shift_left", "shift_right")
# Readers like brackets in these, whether C needs them or not.
_BITWISE = ("shift_left", "shift_right", "bit_and", "bit_xor", "bit_or")

_ATOMICS = {"exchange": "atomicExch", "compare_exchange": "atomicCAS"}


def in_ascii(name: str) -> str:
    return "".join(c if c.isascii() else f"u{ord(c):04x}" for c in name)


class Writer:
    def __init__(self, launch: Launch, names: Names) -> None:
        self.launch, self.names = launch, names
        self.lines: list[str] = []
        self.depth = 0
        self._helpers: set[str] = set()
        self.given: set[Named] = {
            *BUILT_INS,
            SHARED_BYTES,
            *(binding.value for binding in launch.bindings),
        }
        for binding in launch.bindings:
            names[binding.value]  # Parameters have the first choice.

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextlib.contextmanager
    def braces(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line(closing)

    def helpers(self) -> list[str]:
        """Definitions of those that the lines so far call."""
        return definitions(self._helpers)

    def helper(self, name: str, *arguments: str) -> str:
        self._helpers.add(name)
        return f"{name}({', '.join(arguments)})"

    def name(self, x: Named) -> str:
        return x.name if x in BUILT_INS or x is SHARED_BYTES else self.names[x]

    def text(self, x: Expression, precedence: int = 0) -> str:
        text, own = self.printed(x)
        return text if own >= precedence else f"({text})"

    def printed(self, x: Expression) -> Printed:
        if isinstance(x, Variable):
            return self.name(x), ATOM
        if isinstance(x, Constant):
            text = literal(x)
            return text, PREFIX_PRECEDENCE if text[0] in "-(" else ATOM
        if x.op == "cast":
            operand = self.text(x.operands[0], PREFIX_PRECEDENCE)
            return f"({C_TYPES[x.type]}){operand}", PREFIX_PRECEDENCE
        operator = OPERATORS[x.op]
        if not operator.symbol:
            self._helpers.add(x.op)
            return self.call(x.op + "f" * (x.op in LIBRARY and x.type == FLOAT), x)
        symbol, level = operator.symbol, operator.precedence
        if operator.arity == 1:
            return symbol + self.text(x.operands[0], ATOM), level
        if x.op == "where":
            return "{} ? {} : {}".format(*(self.text(y, level + 1) for y in x.operands)), level
        levels = (PREFIX_PRECEDENCE,) * 2 if x.op in _BITWISE else (level, level + 1)
        left, right = map(self.text, x.operands, levels)
        if not isinstance(x.operands[0], Constant):
            right = _unsuffixed(x.operands[1]) or right
        return f"{left} {symbol} {right}", level

    def call(self, function: str, x: Apply) -> Printed:
        return f"{function}({', '.join(map(self.text, x.operands))})", ATOM

    def declare(self, variables: Iterable[Named], declared: set[Named]) -> None:
        for x in ordered(variables_in(variables) - declared):
            self.line(f"{self.type_of(x)} {self.name(x)} = {literal(constant(0, x.type))};")
            declared.add(x)

    def declare_table(self, name: str, array: Array) -> None:
        values = ", ".join(literal(constant(value, array.type)) for value in array.values)
        self.line(f"static const {C_TYPES[array.type]} {name}[] = {{{values or 0}}};")

    def array_declaration(self, array: Array) -> str:
        return f"{C_TYPES[array.type]} {self.name(array)}[{array.length or 1}]"

    def declare_local(self, array: Array) -> None:
        self.line(f"{self.array_declaration(array)} = {{}};")

    def thread(self) -> None:
        """All that one thread does, with its own arrays."""
        for array in self.launch.arrays_in("local"):
            self.declare_local(array)
        declared = set(self.given)
        self.declare(reads_of(self.launch.body), declared)
        self.body(self.launch.body, set(), declared)

    def body(self, body: Body, live: Set[Named], declared: set[Named]) -> None:
        """Each variable is declared in the innermost braces that its value stays within."""
        start = None
        for place, (s, after) in enumerate(zip(body, live_after_each(body, live), strict=True)):
            step = _step_of(body[place + 1]) if place + 1 < len(body) else None
            if isinstance(s, If):
                self.declare(s.changes & after, declared)
                self.branches(s, after, declared)
            elif isinstance(s, Loop):
                self.loop(s, start, after, declared)
            elif isinstance(s, Assign) and step and step.target is s.target:
                start = s
                continue
            else:
                self.simple(s, declared)
            start = None

    def branches(self, branch: If, live: Set[Named], declared: set[Named]) -> None:
        with self.braces(f"if ({self.text(branch.condition)})"):
            self.body(branch.then, live, set(declared))
        if branch.otherwise:
            self.lines.pop()
            with self.braces("} else"):
                self.body(branch.otherwise, live, set(declared))

    def loop(
        self, loop: Loop, start: Assign | None, live: Set[Named], declared: set[Named]
    ) -> None:
        if start and start.target in live:
            self.simple(start, declared)
            start = None
        carried = loop.changes & (live | loop.reads)
        self.declare(carried - {start and start.target}, declared)
        declared, body, live = set(declared), loop.body, live | loop.reads
        header = f"while ({self.text(loop.condition)})"
        if step := _step_of(loop):
            first = self.assignment(start, declared) if start else ""
            last = self.assignment(step, declared)
            header, body = f"for ({first}; {self.text(loop.condition)}; {last})", body[:-1]
        with self.looping(header):
            self.body(body, live, declared)

    def looping(self, header: str) -> contextlib.AbstractContextManager:
        return self.braces(header)

    def target(self, x: Variable, declared: set[Named]) -> str:
        if x in declared:
            return self.name(x)
        declared.add(x)
        return f"{self.type_of(x)} {self.name(x)}"

    def type_of(self, x: Variable) -> str:
        return C_TYPES[x.type]

    def assignment(self, s: Assign, declared: set[Named]) -> str:
        x = s.value
        if isinstance(x, Apply) and x.op in _UPDATES and x.operands[0] is s.target:
            amount = _unsuffixed(x.operands[1]) or self.text(x.operands[1])
            return f"{self.name(s.target)} {OPERATORS[x.op].symbol}= {amount}"
        return f"{self.target(s.target, declared)} = {self.implicit(x)}"

    def simple(self, s: Statement, declared: set[Named]) -> None:
        if isinstance(s, Assign):
            self.line(f"{self.assignment(s, declared)};")
        elif isinstance(s, Load | Atomic | Take | Pop | Vote | Exchange | Greatest):
            value = self.result_of(s)
            self.line(f"{self.target(s.target, declared)} = {value};")
        elif isinstance(s, Store):
            self.store(s)
        elif isinstance(s, Accumulate):
            self.accumulate(s)
        elif isinstance(s, Require):
            self.require(s)
        elif isinstance(s, Push):
            self.push(s)
        elif isinstance(s, Barrier):
            self.line("__syncthreads();")
        else:
            assert isinstance(s, Declare)

    def result_of(self, s: Statement) -> str:
        if isinstance(s, Load):
            return self.checked_element(s)
        if isinstance(s, Atomic):
            return self._atomic(s)
        if isinstance(s, Take):
            return self.helper("take", f"&{self.checked_element(s)}")
        if isinstance(s, Pop):
            return f"tape.pop<{C_TYPES[s.target.type]}>()"
        if isinstance(s, Vote):
            return f"__syncthreads_count({self.text(s.value)})"
        assert isinstance(s, Exchange)
        return self.helper(
            f"warp_{type(s).__name__.lower()}", *map(self.text, s.expressions.values())
        )

    def _atomic(self, s: Atomic) -> str:
        # CUDA has only two of them for long long.
        is_lacking = s.array.type == LONG and s.operation not in ("max", "min")
        type = C_TYPES[UNSIGNED_LONG if is_lacking else s.array.type]
        operands = ", ".join(f"({type}){self.text(x, PREFIX_PRECEDENCE)}" for x in s.operands)
        function = _ATOMICS.get(s.operation, f"atomic{s.operation.title()}")
        return f"{function}(({type}*)&{self.checked_element(s)}, {operands})"

    def checked_element(self, s: Access) -> str:
        """Where accesses are checked, this first writes the check."""
        return f"{self.name(array_in(s))}[{self.index(s.index)}]"

    def implicit(self, x: Expression) -> str:
        """Without what C does untold, where the type is given: turn one integer into another."""
        if (inner := operands_of(x, "cast")) and inner[0].type.kind in "iu" and x.type.kind in "iu":
            return self.text(inner[0])
        return _unsuffixed(x) or self.text(x)

    def index(self, x: Expression) -> str:
        return self.implicit(x) if x.type == LONG else self.text(x)

    def store(self, s: Store) -> None:
        self.line(f"{self.checked_element(s)} = {self.text(s.value)};")

    def accumulate(self, s: Accumulate) -> None:
        self.line(f"{self.checked_element(s)} += {self.text(s.value)};")

    def require(self, s: Require) -> None:
        raise NotImplementedError

    def push(self, s: Push) -> None:
        raise NotImplementedError


def _step_of(loop: Statement | None) -> Assign | None:
    """The last statement of a loop, if that can stand in the header of a `for`."""
    if not isinstance(loop, Loop) or not loop.body or not isinstance(last := loop.body[-1], Assign):
        return None
    is_step = last.target in loop.condition.variables and last.reads & loop.changes <= {last.target}
    return last if is_step else None


def _unsuffixed(x: Expression) -> str | None:
    """A small whole number, for a place where C gives it its type."""
    is_small = isinstance(x, Constant) and x.type.kind in "iu" and 0 <= x.value < 2**31
    return x.text if isinstance(x, Constant) and is_small else None


def literal(x: Constant) -> str:
    if x.type == BOOL:
        return x.text.lower()
    if x.type.kind == "f":
        value = as_single(x.value) if x.type == FLOAT else x.value
        if math.isfinite(value):
            return str(value) + "f" * (x.type == FLOAT)
        word = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return f"({C_TYPES[x.type]}){word}"
    suffix = _SUFFIXES.get(x.type.name, "")
    if x.value in (-(2**31), -(2**63)):  # Without its sign, it would have a wider type.
        return f"({x.value + 1}{suffix} - 1)"
    return f"{x.value}{suffix}"
