"""What the code for a nest is on both devices: its expressions, and its loops."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gradsmith._compiler.elementwise import op_type_of
from gradsmith._compiler.graph.scalars import Dynamic, Expr, Extent, split_constant
from gradsmith._compiler.schedule.blocks import Block, Interleaved, Loop, Prefetch
from gradsmith._compiler.schedule.fma import may_be_unrolled, term_of
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.reductions import identity_of
from gradsmith._compiler.schedule.space import MAX_LENGTHS
from gradsmith._compiler.schedule.statements import Buffer, Lowered, Repeat
from gradsmith._compiler.schedule.strides import Stride, stride_of

C_TYPES = {
    "bool": "uint8_t",
    "int32": "int32_t",
    "int64": "int64_t",
    "float16": "Half<Float16>",
    "bfloat16": "Half<BFloat16>",
    "float32": "float",
    "float64": "double",
}
# The ops whose second argument is an offset or a size.
_POSITIONAL = ("plus", "times", "is_index", "clamp")
# Frame::kMaxLengths has room for so many, beside those of the call.
_MAX_PASSED = 96 - MAX_LENGTHS
_OPERATORS = {
    **{"Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">="},
    **{"Equal": "==", "NotEqual": "!=", "and": "&&", "or": "||"},
}


class Function(NamedTuple):
    """The code of a nest. Its buffers and lengths go by their slots in the frame."""

    # All of it but the names of those, so that it is the same for any nest of the same form.
    key: str
    body: str
    lengths: list[Extent]
    buffers: list[Buffer]


def length_of(*extents: Extent | str) -> str:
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


class Writer:
    """Its subclasses write the loops that they share out among lanes or threads."""

    header: str

    def __init__(self, lowered: Lowered, nest: Nest, names: dict[Buffer, str]) -> None:
        self._lowered, self._buffers = lowered, names
        self.is_cold, self._least_passed = nest.is_cold, nest.least_passed
        self._passed: set[int] = set()
        self._turn_to(nest)
        self._lines: list[str] = []
        self._depth = 0
        self._names: dict[Expr, str] = {}
        # The flag that a signal sets.
        self._flag = "frame.fault->goes_on"

    def _turn_to(self, nest: Nest) -> None:
        self._nest, self._lanes = nest, nest.lanes
        self._strides: dict[Expr, Stride] = {}
        # The number of a vector's live lanes.
        self._count: str | None = None

    def function(self) -> Function:
        """`n3` is a length of the call, and `k96` a known one that the frame holds all the same.

        The slots are in the order of first use, which is alike in nests of the same form.
        """
        nest = self._nest
        self._write()
        own = {self._buffers[x]: x for x in nest.buffers}
        used = re.findall(r"\b(?:in|out|tmp)\d+\b", "\n".join(self._lines))
        buffers = {name: own[name] for name in [*used, *own]}
        self._lines[1:1] = self._pointers(nest, buffers.values())
        lengths = dict.fromkeys(re.findall(r"\b[nk]\d+\b", "\n".join(self._lines)))
        self._lines[1:1] = (
            f"  [[maybe_unused]] const int64_t {name} = frame.lengths[{slot}];"
            for slot, name in enumerate(lengths)
        )
        body, slots = "\n".join(self._lines), {x: f"#{i}" for i, x in enumerate(lengths | buffers)}
        key = re.sub(r"\b(n|k|in|out|tmp)\d+\b", lambda name: slots[name[0]], body)
        extents = [(Dynamic if x[0] == "n" else int)(int(x[1:])) for x in lengths]
        return Function(key, body, extents, list(buffers.values()))

    def _pointers(self, nest: Nest, buffers: Iterable[Buffer]) -> Iterator[str]:
        actions = {s.buffer.actual: s.action for x in nest.parts for s in x.statements if s.buffer}
        for slot, buffer in enumerate(buffers):
            pointer = f"{'' if buffer in actions else 'const '}{C_TYPES[buffer.dtype]}*"
            start = f"static_cast<{pointer}>(frame.buffers[{slot}])"
            if actions.get(buffer) == "scatter":
                start = self._scatter_target(buffer, slot)
            yield f"  auto* __restrict__ {self._buffers[buffer]} = {start};"

    def _write(self) -> None:
        nest = self._nest
        with self._braces(""):
            for i, routine in enumerate(nest.outlined_routines):
                self._line(f"const auto routine{i} = [](auto&... x) {{ return {routine}(x...); }};")
            self._declare_poll()
            self._take_steps(nest.repeat) if nest.repeat else self._once()

    def _once(self) -> None:
        self._block(self._nest.prologue)
        with self._items():
            self._block(self._nest.body)

    def _take_steps(self, repeat: Repeat) -> None:
        """Writes the steps of all items of the call."""
        raise NotImplementedError

    def _repeat(self, repeat: Repeat, write_part: Callable[[], None]) -> None:
        fields = map(str, (*repeat.span, repeat.stride, repeat.reverse, repeat.skips_last_chunk))
        steps, outer_flag = f"Steps{{{', '.join(fields).lower()}}}", self._flag
        with self._braces(f"for ([[maybe_unused]] const int64_t {repeat.counter} : {steps})"):
            self._poll_interrupts()
            if repeat.is_while:
                self._flag = f"{repeat.counter}_goes_on"
                self._line(f"int {self._flag} = 0;")
            for item in repeat.body:
                if isinstance(item, Repeat):
                    self._repeat(item, write_part)
                    continue
                self._turn_to(item)
                with self._braces(""):
                    write_part()
            if repeat.is_while:
                self._line(f"if (!{self._flag} || frame.fault->is_found()) break;")
        self._flag = outer_flag

    def _scatter_target(self, buffer: Buffer, slot: int) -> str:
        """The address at which a scatter adds up."""
        raise NotImplementedError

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
    def _braces(self, head: str, closing: str = "}") -> Iterator[None]:
        self._line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._line(closing)

    def _extent(self, n: Extent) -> str:
        """A length or an offset."""
        if isinstance(n, Dynamic) or abs(n) < self._least_passed:
            return str(n)
        if len(self._passed) < _MAX_PASSED:
            self._passed.add(abs(n))
        return f"{'-' * (n < 0)}{'k' * (abs(n) in self._passed)}{abs(n)}"

    def _length(self, *extents: Extent) -> str:
        return length_of(*(self._extent(x) for x in extents if x != 1))

    def _grid(self) -> list[Expr]:
        """Its variables, from the one that changes fastest."""
        return sorted(self._nest.grid, key=lambda v: v is self._lanes.variable)[::-1]

    def _unravel_item(self) -> None:
        rest, grid = "item", self._grid()
        for variable in grid:
            # A division by a known length is a multiplication.
            length = (self._length if self.is_cold else length_of)(*variable.extents)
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

    def _position(self, expr: Expr) -> str:
        """As `_name`, for an offset or a size."""
        is_known = expr.op == "constant" and abs(expr.data) < 2**31
        return self._extent(expr.data) if is_known else self._name(expr)

    def _value(self, expr: Expr) -> str:
        """As `_name`, but an integer that moves evenly is named by its first lane alone."""
        return self._name(expr)

    def _block(self, block: Block) -> None:
        for item in block:
            if isinstance(item, Loop):
                self._loop(item)
            elif isinstance(item, Expr):
                self._strides[item] = stride_of(item, self._strides)
                self._step(item)
            else:
                self._records(item)

    def _records(self, item: Interleaved | Prefetch) -> None:
        raise NotImplementedError

    def _step(self, expr: Expr) -> None:
        if expr.op in ("store", "accumulate", "update", "check", "signal"):
            self._line(self._effect(expr) + ";")
        elif expr.op == "carry":
            name, factor, term = map(self._name, (expr, *expr.args[:2]))
            self._line(f"const Real {name} = {name}_next;")
            self._line(f"{name}_next = {factor} * {name} + {term};")
        elif expr.op not in ("constant", "length", "variable"):
            self._line(f"const {self._type(expr)} {self._name(expr)} = {self._compute(expr)};")

    def _type(self, expr: Expr) -> str:
        if expr.kind == "int":
            return "Int" if self._varies(expr) else "int64_t"
        return {"real": "Real", "bool": "Bool", "other": "auto"}[expr.kind]

    def _address(self, access: Expr) -> str:
        rest, shift = split_constant(access.args[0])
        pointer = self._buffers[access.data.actual] + f" + {self._extent(shift)}" * bool(shift)
        return f"{pointer}, {self._offset(access.data, rest) if rest else 0}"

    def _offset(self, buffer: Buffer, offset: Expr) -> str:
        return self._value(offset)

    def _term(self, effect: Expr) -> str:
        """The value that an effect stores or adds."""
        return self._value(effect.args[1])

    def _effect(self, expr: Expr) -> str:
        first, second = self._value(expr.args[0]), self._term(expr)
        count = f", {self._count}" if self._count and expr.op != "store" else ""
        if expr.op == "check":
            return f"check<T>(frame.fault, {first}, {second}{count})"
        if expr.op == "signal":
            return f"signal({self._flag}, {second}{count})"
        return f"{expr.op}({self._address(expr)}, {second}{count})"

    def _compute(self, expr: Expr) -> str:
        op, args = expr.op, [self._value(arg) for arg in expr.args]
        if op in _POSITIONAL and expr.args[1].op == "constant":
            args[1] = self._position(expr.args[1])
        if op == "load":
            return f"load<{self._type(expr)}>({self._address(expr)})"
        if op == "address":
            return f"{self._buffers[expr.data]} + {args[0]}"
        if op == "formula":
            is_called = expr.data in self._nest.outlined_formulas
            call = f"call<{expr.data}>" if is_called else f"{expr.data}::value"
            return f"{call}({', '.join(args)})"
        if op in ("compare", "and", "or"):
            return f" {_OPERATORS[expr.data or op]} ".join(args)
        if op == "not":
            return f"!{args[0]}"
        if op == "convert":
            return f"to_real<T>({args[0]})"
        if op == "truncate":
            return f"truncate({args[0]})"
        if op == "matrix":
            return f"Matrix<Real, {expr.data[0]}, {expr.data[1]}>{{{', '.join(args)}}}"
        if op == "routine":
            if expr.data in (outlined := self._nest.outlined_routines):
                return f"outlined(routine{outlined.index(expr.data)}, {', '.join(args)})"
            return f"{expr.data}({', '.join(args)})"
        if op == "member":
            return f"{args[0]}.{expr.data}"
        if op == "place":
            return f"index_of({args[0]}.places[{expr.data}])"
        if op == "where" and expr.kind == "real":
            return f"select({', '.join(args)})"
        if op in ("plus", "times") and not self._varies(expr):
            return f" {'+' if op == 'plus' else '*'} ".join(map(self._position, expr.args))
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
        for carry in (x for x in loop.body if isinstance(x, Expr) and x.op == "carry"):
            self._line(f"Real {self._name(carry)}_next = {self._name(carry.args[2])};")
        guarded = loop.guard.op != "constant"
        with (
            self._braces(f"if (any({self._name(loop.guard)}))")
            if guarded
            else contextlib.nullcontext()
        ):
            self._search(loop) if loop.members[0].op == "search" else self._steps(loop)
        self._strides, self._count = outside, count
        for member in (m for m in loop.members if m.op in ("fold", "select")):
            if Loop.is_sum(member):
                self._line(f"{self._name(member)} = {self._name(member)}_sum.high;")
            if not loop.is_ordered:
                self._merge(loop, member)

    def _merge(self, loop: Loop, member: Expr) -> None:
        """Brings together what the lanes or threads that shared a loop have found."""
        raise NotImplementedError

    def _identity(self, fold: Expr) -> str:
        return _literal(identity_of(self._lowered.builder, fold.data.combiner, fold.kind))

    def _selection_type(self, selection: Expr) -> str:
        k, largest = selection.data.top_k
        values = "Real" if selection.args[1].kind == "real" else "Int"
        return f"Selection<{values}, {k}, {str(largest).lower()}>"

    def _start(self, member: Expr) -> None:
        name = self._name(member) if member.op != "for" else ""
        if member.op == "select":
            self._line(f"{self._selection_type(member)} {name};")
        elif member.op == "search":
            self._line(f"Int {name} = 0;")
        elif member.op == "fold":
            self._line(
                f"{'Real' if member.kind == 'real' else 'Int'} {name} = {self._identity(member)};"
            )
            if Loop.is_sum(member):
                kind = "OrderedSum" if member.data.is_ordered else "LongSum"
                self._line(f"{kind}<Real> {name}_sum;")

    def _blocks(
        self, loop: Loop, first: str, end: str, step: str, steps: str
    ) -> tuple[str, str, str]:
        """How a sum is cut: the head of the loop over its blocks, a block's end, and its stride."""
        block = f"{self._name(loop.variable)}_block"
        after, stop = f"{block} += {steps} * {step}", f"lesser({end}, {block} + {steps} * {step})"
        if loop.is_ordered:
            is_in_turn, is_along_lanes = may_be_unrolled(loop.members[0]), step != "1"
            step = "1" if is_in_turn and not is_along_lanes else "kStrands<Real>"
            strands = f"Strands<{step}, {1 if is_in_turn and is_along_lanes else 'kDepth'}>"
            after = f"{block} = {strands}::next{'_round' * is_along_lanes}({block})"
            stop = f"{strands}::end({block}, {end})"
        return f"for (int64_t {block} = {first}; {block} < {end}; {after})", stop, step

    def _steps(self, loop: Loop) -> None:
        i, (first, end, step) = self._name(loop.variable), self._range(loop)
        sums = any(map(Loop.is_sum, loop.members))
        with contextlib.ExitStack() as stack:
            if sums:
                head, stop, step = self._blocks(loop, first, end, step, "kBlockSteps")
                stack.enter_context(self._braces(head))
                self._line(f"const int64_t {i}_end = {stop};")
                self._poll_interrupts()
                first, end = f"{i}_block", f"{i}_end"
            with self._braces(f"for (int64_t {i} = {first}; {i} < {end}; {i} += {step})"):
                # A flat sweep is short enough for the check between tasks, and a poll slows it.
                is_flat = not any(isinstance(item, Loop) for item in loop.body)
                if not sums and not (is_flat and loop.variable is self._nest.sweep):
                    self._poll_interrupts()
                self._one_step(loop, end)
            self._cascade_sums(loop)

    def _one_step(self, loop: Loop, end: str, has_dead_lanes: bool = False) -> None:
        self._block(loop.body)
        for member in loop.members:
            if loop.is_ordered:
                total = self._name(member)
                added = self._added(member, total)
                added = f"live({added}, {self._count}, {total})" if has_dead_lanes else added
                self._line(f"{total} = {added};")
                continue
            value = self._value(member.args[1]) if member.op != "for" else ""
            if has_dead_lanes and (member.op, member.kind) == ("fold", "real"):
                value = f"live({value}, {self._count}, {self._identity(member)})"
            self._update(member, value)

    def _added(self, fold: Expr, total: str) -> str:
        """A sum's total after one more step."""
        term = list(map(self._name, term_of(fold)))
        return f"{'fma' if len(term) == 2 else 'Add::value'}({', '.join(term)}, {total})"

    def _cascade_sums(self, loop: Loop) -> None:
        take = "take_lanes" if loop.is_ordered and self._lanes.runs_along(loop) else "take"
        for name in map(self._name, filter(Loop.is_sum, loop.members)):
            self._line(f"{name}_sum.{take}({name});")

    def _declare_poll(self) -> None:
        """Only the CPU can be interrupted."""

    def _poll_interrupts(self) -> None:
        pass

    def _update(self, member: Expr, value: str) -> None:
        if member.op == "for":
            return
        name, combiner = self._name(member), member.data.combiner
        if member.op == "select":
            self._line(f"{name}.offer({value}, {self._name(member.args[0])});")
        elif member.kind == "int":
            self._line(f"{name} = {self._apply(f'integer::{combiner}', 'Int', [name, value])};")
        else:
            self._line(f"{name} = {combiner}::value({name}, {value});")

    def _search(self, loop: Loop) -> None:
        """Counts the leading elements that come before a value, by halves."""
        (member,) = loop.members
        name, probe, size = (
            self._name(member),
            self._name(loop.variable),
            length_of(*loop.variable.extents),
        )
        with self._braces(f"for (int64_t step = first_step({size}); step > 0; step /= 2)"):
            self._line(f"const Int {probe} = {self._apply('Probe', 'Int', [name, 'step', size])};")
            self._block(loop.body)
            found = self._apply("Advance", "Int", [self._name(member.args[1]), probe, name])
            self._line(f"{name} = {found};")
