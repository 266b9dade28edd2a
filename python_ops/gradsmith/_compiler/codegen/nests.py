"""Writes nests as C++ or CUDA, on top of the headers in ops_cc/loops.

    parallel for i0 in n0:              for (int64_t item = begin, ...) {
        out0[i0] = Exp(in0[i0])   ->      const Real v1 = load<Real>(in0, Run<T>{i0, 1, count});
                                          const Real v2 = Exp::value(v1);
                                          store(out0, Run<T>{i0, 1, count}, v2);
                                        }

`Real`, `Int` and `Bool` are vectors on the CPU and scalars on a GPU. A `Run` is an index that moves
evenly from lane to lane.
"""

import contextlib
import math
from collections.abc import Iterator

from gradsmith._compiler.elementwise import op_type_of
from gradsmith._compiler.graph.scalars import Expr, Extent
from gradsmith._compiler.schedule.lanes import SAME, Lanes, Stride, is_costly, stride_of
from gradsmith._compiler.schedule.nests import Block, Loop, walk
from gradsmith._compiler.schedule.reductions import identity_of
from gradsmith._compiler.schedule.statements import Buffer, Lowered

_C_TYPES = {
    "bool": "uint8_t",
    "int32": "int32_t",
    "int64": "int64_t",
    "float32": "float",
    "float64": "double",
}
_OPERATORS = {
    **{"Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">="},
    **{"Equal": "==", "NotEqual": "!=", "and": "&&", "or": "||"},
}
# A nest with more costly formulas than this calls them, or it would take minutes to compile.
_MAX_INLINED = 48


def emit(lowered: Lowered, choices: list[Lanes], names: dict[Buffer, str], cuda: bool) -> str:
    writer = _CudaWriter if cuda else _CpuWriter
    lines = [
        f'#include "loops/{"cuda" if cuda else "cpu"}.h"',
        "",
        "namespace gs::GS_TARGET {",
        "",
        f"using T = {_C_TYPES[lowered.compute_type]};",
        "using Real = Types<T>::Real;",
        "using Int = Types<T>::Int;",
        "using Bool = Types<T>::Bool;",
    ]
    for number, lanes in enumerate(choices):
        lines += ["", *writer(lowered, lanes, names).write(number)]
    return "\n".join([*lines, "", "}  // namespace gs::GS_TARGET", ""])


def _length(*extents: Extent) -> str:
    factors = [str(extent) for extent in extents if extent != 1]
    return factors[0] if len(factors) == 1 else f"({' * '.join(factors)})" if factors else "1"


def _literal(expr: Expr) -> str:
    if expr.kind == "real":
        value = float.fromhex(expr.data)
        special = "GS_NAN" if math.isnan(value) else "-GS_INFINITY" if value < 0 else "GS_INFINITY"
        return f"Real({repr(value) if math.isfinite(value) else special})"
    if expr.kind == "bool":
        return f"(Real({expr.data:d}) != 0)"
    if expr.data == -(2**63):
        return "kInvalid"
    return f"int64_t{{{expr.data}}}" if abs(expr.data) >= 2**31 else str(expr.data)


class _Writer:
    """What both devices share. Its subclasses write the loops that they share out."""

    def __init__(self, lowered: Lowered, lanes: Lanes, names: dict[Buffer, str]) -> None:
        self._lowered, self._lanes, self._nest, self._buffers = lowered, lanes, lanes.nest, names
        self._lines: list[str] = []
        self._depth = 0
        self._names: dict[Expr, str] = {}
        self._strides: dict[Expr, Stride] = {}
        self._count = "1"  # Of the live lanes.
        items = [item for item, _ in walk(self._nest.prologue + self._nest.body)]
        self._outlines = sum(isinstance(i, Expr) and is_costly(i) for i in items) > _MAX_INLINED

    def write(self, number: int) -> list[str]:
        nest = self._nest
        with self._braces(f"GS_NEST(nest{number})"):
            for symbol in range(len(self._lowered.bounds)):
                self._line(f"[[maybe_unused]] const int64_t n{symbol} = frame.lengths[{symbol}];")
            actions = {s.buffer.actual: s.action for s in nest.statements if s.buffer}
            for slot, buffer in enumerate(nest.buffers):
                element = "double" if actions.get(buffer) == "scatter" else _C_TYPES[buffer.dtype]
                pointer = f"{'' if buffer in actions else 'const '}{element}*"
                name = self._buffers[buffer]
                self._line(
                    f"auto* __restrict__ {name} = static_cast<{pointer}>(frame.buffers[{slot}]);"
                )
            self._declare_poll()
            self._block(nest.prologue)
            with self._items():
                self._block(nest.body)
        return self._lines

    def _items(self) -> contextlib.AbstractContextManager:
        """The loop over the items of the grid."""
        raise NotImplementedError

    def _range(self, loop: Loop) -> tuple[str, str, str]:
        """The first step of a loop, its end, and the distance between steps."""
        raise NotImplementedError

    def _varies(self, expr: Expr) -> bool:
        """Whether an integer is held as one value for each lane."""
        raise NotImplementedError

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def _grid(self) -> list[Expr]:
        """Its variables, from the one that changes fastest."""
        return sorted(self._nest.grid, key=lambda v: v is self._lanes.variable)[::-1]

    def _unravel_item(self) -> None:
        rest, grid = "item", self._grid()
        for variable in grid:
            length = _length(*variable.extents)
            value = rest if variable is grid[-1] else f"{rest} % {length}"
            self._line(f"const int64_t {self._name(variable)} = {value};")
            rest += f" / {length}"

    def _name(self, expr: Expr) -> str:
        if expr.op in ("constant", "length"):
            return _literal(expr) if expr.op == "constant" else str(expr.data)
        if expr.op == "variable" and not expr.extents:
            return "segment"
        return self._names.setdefault(
            expr, f"{'i' if expr.op == 'variable' else 'v'}{len(self._names)}"
        )

    def _value(self, expr: Expr) -> str:
        """As `_name`, but an integer that moves evenly is named by its first lane alone."""
        return self._name(expr)

    def _block(self, block: Block) -> None:
        for item in block:
            if isinstance(item, Loop):
                self._loop(item)
                continue
            self._strides[item] = stride_of(item, self._strides)
            if item.op in ("store", "accumulate", "check"):
                self._line(self._effect(item) + ";")
            elif item.op not in ("constant", "length", "variable"):
                self._line(f"const {self._type(item)} {self._name(item)} = {self._compute(item)};")

    def _type(self, expr: Expr) -> str:
        if expr.kind == "int":
            return "Int" if self._varies(expr) else "int64_t"
        return "Real" if expr.kind == "real" else "Bool"

    def _address(self, access: Expr) -> str:
        rest, shift = self._lowered.builder.split_constant(access.args[0])
        pointer = self._buffers[access.data.actual] + (f" + {shift}" if shift else "")
        return f"{pointer}, {self._value(rest) if rest else 0}"

    def _effect(self, expr: Expr) -> str:
        first, second = map(self._value, expr.args[:2])
        if expr.op == "check":
            return f"check<T>(frame.fault, {first}, {second}, {self._count})"
        count = f", {self._count}" if expr.op == "accumulate" else ""
        return f"{expr.op}({self._address(expr)}, {second}{count})"

    def _compute(self, expr: Expr) -> str:
        op, args = expr.op, [self._value(arg) for arg in expr.args]
        if op == "load":
            return f"load<{self._type(expr)}>({self._address(expr)})"
        if op == "formula":
            call = (
                f"call<{expr.data}>"
                if self._outlines and is_costly(expr)
                else f"{expr.data}::value"
            )
            return f"{call}({', '.join(args)})"
        if op in ("compare", "and", "or"):
            return f" {_OPERATORS[expr.data or op]} ".join(args)
        if op == "not":
            return f"!{args[0]}"
        if op == "convert":
            return f"to_real<T>({args[0]})"
        if op == "truncate":
            return f"truncate({args[0]})"
        if op == "place":
            return f"index_of({args[0]}.places[{expr.data}])"
        if op == "where" and expr.kind == "real":
            return f"select({', '.join(args)})"
        if op in ("plus", "times") and not self._varies(expr):
            return f" {'+' if op == 'plus' else '*'} ".join(map(self._name, expr.args))
        function = (
            f"integer::{expr.data or 'Where'}" if op in ("integer", "where") else op_type_of(op)
        )
        return self._apply(function, self._type(expr), args)

    def _apply(self, function: str, result: str, args: list[str]) -> str:
        """A function of plain integers."""
        return f"{function}::value<int64_t>({', '.join(args)})"

    def _loop(self, loop: Loop) -> None:
        outside, count = self._strides, self._count
        self._strides = self._lanes.enter(loop, outside)
        for member in loop.members:
            self._start(member)
        guarded = loop.guard.op != "constant"
        with (
            self._braces(f"if (any({self._name(loop.guard)}))")
            if guarded
            else contextlib.nullcontext()
        ):
            self._search(loop) if loop.members[0].op == "search" else self._steps(loop)
        along_lanes = self._count != count
        self._strides, self._count = outside, count
        for member in (m for m in loop.members if (m.op, m.kind) == ("fold", "real")):
            name, formula = self._name(member), member.data.combiner
            total = f"{name}_sum.high" if formula == "Add" else name
            total = f"across_lanes<{formula}>({total})" if along_lanes else total
            if total != name:
                self._line(f"{name} = {total};")

    def _identity(self, fold: Expr) -> str:
        return _literal(identity_of(self._lowered.builder, fold.data.combiner, fold.kind))

    def _start(self, member: Expr) -> None:
        name = self._name(member) if member.op != "for" else ""
        if member.op == "select":
            k, largest = member.data.top_k
            values = "Real" if member.args[1].kind == "real" else "Int"
            self._line(f"Selection<{values}, {k}, {str(largest).lower()}> {name};")
        elif member.op == "search":
            self._line(f"Int {name} = 0;")
        elif member.op == "fold":
            self._line(
                f"{'Real' if member.kind == 'real' else 'Int'} {name} = {self._identity(member)};"
            )
            if (member.kind, member.data.combiner) == ("real", "Add"):
                self._line(f"LongSum<Real> {name}_sum;")

    def _steps(self, loop: Loop) -> None:
        i, (first, end, step) = self._name(loop.variable), self._range(loop)
        sums = [self._name(m) for m in loop.members if (m.kind, m.data.combiner) == ("real", "Add")]
        with contextlib.ExitStack() as stack:
            if sums:
                block, span = f"{i}_block", f"kBlockSteps * {step}"
                head = f"for (int64_t {block} = {first}; {block} < {end}; {block} += {span})"
                stack.enter_context(self._braces(head))
                self._line(f"const int64_t {i}_end = lesser({end}, {block} + {span});")
                self._poll_interrupts()
                first, end = block, f"{i}_end"
            with self._braces(f"for (int64_t {i} = {first}; {i} < {end}; {i} += {step})"):
                # A flat sweep is short enough for the check between tasks, and a poll slows it.
                is_flat = not any(isinstance(item, Loop) for item in loop.body)
                if not sums and not (is_flat and loop.variable is self._nest.sweep):
                    self._poll_interrupts()
                along_lanes = self._count_lanes(loop, end)
                self._block(loop.body)
                for member in loop.members:
                    self._update(member, along_lanes)
            for name in sums:
                self._line(f"{name}_sum.take({name});")

    def _count_lanes(self, loop: Loop, end: str) -> bool:
        return False

    def _declare_poll(self) -> None:
        """Only the CPU can be interrupted."""

    def _poll_interrupts(self) -> None:
        pass

    def _update(self, member: Expr, along_lanes: bool) -> None:
        if member.op == "for":
            return
        name, value = self._name(member), self._value(member.args[1])
        if member.op == "select":
            self._line(f"{name}.offer({value}, {self._name(member.args[0])});")
        elif member.kind == "int":
            self._line(
                f"{name} = {self._apply(f'integer::{member.data.combiner}', 'Int', [name, value])};"
            )
        else:
            value = (
                f"live({value}, {self._count}, {self._identity(member)})" if along_lanes else value
            )
            self._line(f"{name} = {member.data.combiner}::value({name}, {value});")

    def _search(self, loop: Loop) -> None:
        """Counts the leading elements that come before a value, by halves."""
        (member,) = loop.members
        name, probe, size = (
            self._name(member),
            self._name(loop.variable),
            _length(*loop.variable.extents),
        )
        with self._braces(f"for (int64_t step = first_step({size}); step > 0; step /= 2)"):
            self._line(f"const Int {probe} = {self._apply('Probe', 'Int', [name, 'step', size])};")
            self._block(loop.body)
            found = self._apply("Advance", "Int", [self._name(member.args[1]), probe, name])
            self._line(f"{name} = {found};")


class _CpuWriter(_Writer):
    @contextlib.contextmanager
    def _items(self) -> Iterator[None]:
        if self._nest.sweep:
            length = _length(*self._nest.sweep.extents)
            self._line("const int64_t first = segment * frame.segment_length;")
            self._line(f"const int64_t last = lesser({length}, first + frame.segment_length);")
        along_lanes = self._lanes.outermost()
        self._strides |= along_lanes
        with self._braces("for (int64_t item = begin, taken = 1; item < end; item += taken)"):
            self._unravel_item()
            for variable in along_lanes:
                left = f"lesser(end - item, {_length(*variable.extents)} - {self._name(variable)})"
                self._line(f"const int count = taken = lesser(kLanes<T>, {left});")
                self._count = "count"
            yield

    def _range(self, loop: Loop) -> tuple[str, str, str]:
        step = "kLanes<T>" if self._lanes.runs_along(loop) else "1"
        if loop.variable is self._nest.sweep:
            return "first", "last", step
        return "0", _length(*loop.variable.extents), step

    def _count_lanes(self, loop: Loop, end: str) -> bool:
        if self._lanes.runs_along(loop):
            self._line(f"const int count = lesser(kLanes<T>, {end} - {self._name(loop.variable)});")
            self._count = "count"
        return self._lanes.runs_along(loop)

    def _declare_poll(self) -> None:
        self._line("[[maybe_unused]] InterruptPoll poll(frame.watch);")

    def _poll_interrupts(self) -> None:
        self._line("poll.tick();")

    def _varies(self, expr: Expr) -> bool:
        return self._strides.get(expr, SAME) is None

    def _value(self, expr: Expr) -> str:
        stride = self._strides.get(expr, SAME) if expr.kind == "int" else None
        if stride is None or stride == SAME:
            return self._name(expr)
        factor = _length(abs(stride[0]), *stride[1])
        return f"Run<T>{{{self._name(expr)}, {'-' * (stride[0] < 0)}{factor}, count}}"

    def _apply(self, function: str, result: str, args: list[str]) -> str:
        if result == "int64_t":
            return super()._apply(function, result, args)
        return f"{result.lower()}_lanes<{function}, T>({', '.join(args)})"


class _CudaWriter(_Writer):
    @contextlib.contextmanager
    def _items(self) -> Iterator[None]:
        with self._braces("GS_THREADS(thread, frame.items * frame.segments)"):
            # Neighbouring threads take what would be neighbouring lanes.
            fast, slow = ("item", "segment") if self._lanes.outermost() else ("segment", "item")
            self._line(f"[[maybe_unused]] const int64_t {fast} = thread % frame.{fast}s;")
            self._line(f"[[maybe_unused]] const int64_t {slow} = thread / frame.{fast}s;")
            self._unravel_item()
            yield

    def _range(self, loop: Loop) -> tuple[str, str, str]:
        length = _length(*loop.variable.extents)
        return (
            ("segment", length, "frame.segments")
            if loop.variable is self._nest.sweep
            else ("0", length, "1")
        )

    def _varies(self, expr: Expr) -> bool:
        return False
