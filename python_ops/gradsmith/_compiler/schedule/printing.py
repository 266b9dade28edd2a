"""Scheduled nests as a short program."""

import collections
from collections.abc import Iterator

from gradsmith._compiler.graph.scalars import ACCESSES, LOOPS, Expr, reachable
from gradsmith._compiler.schedule.blocks import Block, Interleaved, Loop, Prefetch, members_of
from gradsmith._compiler.schedule.program import Nest, Program, Tiling
from gradsmith._compiler.schedule.statements import (
    Buffer,
    Lowered,
    Measure,
    Product,
    Repeat,
    Routine,
    Statement,
    Strips,
)
from gradsmith._compiler.schedule.teams import Teams

# With how tightly each binds.
_INFIX = {"plus": ("+", 1), "times": ("*", 2), "quotient": ("//", 2), "remainder": ("%", 2)}
_EFFECTS = {"store": "=", "accumulate": "+=", "update": "+="}
_COMBINERS = {"Add": "sum", "Multiply": "product", "Maximum": "max", "Minimum": "min", "": "bisect"}
# A longer expression gets a line of its own.
_MAX_INLINED = 50


def show(lowered: Lowered, program: Program) -> str:
    names, lines = lowered.buffer_names(), []
    for buffer, name in names.items():
        slot = f"  # slot {buffer.slot}" * (buffer.slot is not None) + ", padded" * buffer.is_padded
        lines.append(f"{name}: {buffer.dtype}[{', '.join(map(str, buffer.extents))}]{slot}")

    def lines_of(
        item: Nest | Product | Statement | Strips | Repeat | Measure | Routine,
    ) -> Iterator[str]:
        if isinstance(item, Product):
            yield _product(item, names)
        elif isinstance(item, Statement) and item.buffer:
            printer, ((at, term, _),) = Printer(names), item.entries
            remark = "" if item.keeps_ties else "  # tie-free"
            yield f"contract {', '.join(map(printer.span, item.loops))}:{remark}"
            yield f"    {printer.element(item.buffer, at)} += {printer.text(term)}"
        elif isinstance(item, Routine):
            arguments = [names[x.actual] for x in item.operands] + ["transposed"] * item.transposed
            yield f"{names[item.buffer.actual]} = {item.name}({', '.join(arguments)})"
        elif isinstance(item, Measure):
            yield f"{item.length} = max({names[item.buffer]}[0], 0)"
        elif isinstance(item, Repeat | Strips):
            yield _head(item)
            yield from ("    " + line for inner in item.body for line in lines_of(inner))
        elif isinstance(item, Nest):
            yield from ["# cold"] * item.is_cold
            if item.quick:
                yield from _NestPrinter(item.quick, names).lines()
                yield "if that has stored a NaN:"
            yield from ("    " * bool(item.quick) + x for x in _NestPrinter(item, names).lines())
            yield from ("    " + line for line in (lines_of(item.repeat) if item.repeat else ()))

    for item in program:
        lines += ["", *lines_of(item)]
    return "\n".join(lines) + "\n"


def _product(product: Product, names: dict[Buffer, str]) -> str:
    operands = [names[x.actual] for x in product.operands]
    terms = [
        f"{a}{'.T' * product.transpose_a} @ {b}{'.T' * product.transpose_b}"
        for a, b in zip(operands[::2], operands[1::2], strict=False)
    ]
    total = " + ".join(terms + operands[2 * len(terms) :])
    return f"{names[product.buffer.actual]} {'+' * product.accumulates}= {total}"


def _head(repeat: Repeat | Strips) -> str:
    if isinstance(repeat, Strips):
        return f"parallel for {repeat.counter} rows from {repeat.first} of {repeat.rows}:"
    if repeat.is_while:
        return f"repeat {repeat.counter} while signalled:"
    start, length, limit = repeat.span
    span = f"{start} to min({start} + {length}, {limit})" if start != 0 else str(limit)
    span += f" by {repeat.stride}" * (repeat.stride != 1) + ", backward" * repeat.reverse
    span += ", unless that is the last chunk" * repeat.skips_last_chunk
    return f"repeat {repeat.counter} in {span}:"


class Printer:
    """Writes an expression out, down to the parts that have a name."""

    def __init__(self, buffers: dict[Buffer, str]) -> None:
        self._buffers = buffers
        self._variables: dict[Expr, str] = {}
        self.names: dict[Expr, str] = {}

    def span(self, variable: Expr) -> str:
        return f"{self.text(variable)} in {' * '.join(map(str, variable.extents))}"

    def element(self, buffer: Buffer, index: Expr) -> str:
        return f"{self._buffers[buffer.actual]}[{self.text(index)}]"

    def text(self, x: Expr, precedence: int = 0) -> str:
        if x in self.names:
            return self.names[x]
        if x.op == "variable":
            name = f"i{len(self._variables)}"
            return self._variables.setdefault(x, name) if x.extents else "segment"
        if x.op in ("constant", "length"):
            return str(float.fromhex(x.data) if x.kind == "real" else x.data)
        if x.op == "index":
            return ", ".join(map(self.text, x.args))
        if x.op in (*ACCESSES, "address"):
            is_speculative = x.op == "load" and len(x.args) > 1
            return "speculative " * is_speculative + self.element(x.data, x.args[0])
        if x.op in _INFIX:
            symbol, own = _INFIX[x.op]
            text = f"{self.text(x.args[0], own)} {symbol} {self.text(x.args[1], own + 1)}"
            return text if own >= precedence else f"({text})"
        if x.op in LOOPS:
            return f"{_combiner(x)}({self.text(x.args[1])} for {self.span(x.args[0])})"
        if x.op == "place":
            return f"{self.text(x.args[0])}[{x.data}]"
        if x.op == "member":
            return f"{self.text(x.args[0])}.{x.data}"
        if x.op == "matrix":
            return f"[{', '.join(map(self.text, x.args))}]"
        return f"{self._function(x)}({', '.join(map(self.text, x.args))})"

    def _function(self, x: Expr) -> str:
        return x.data or x.op


def _combiner(loop: Expr) -> str:
    if loop.op == "select":
        k, largest = loop.data.top_k
        return f"{'arg_largest' if largest else 'arg_smallest'}_{k}"
    return _COMBINERS[loop.data.combiner]


def _tiles(tiling: Tiling) -> str:
    first = tiling.quick or tiling.exact
    words = [f"in {'unrolled ' * first.unrolls}tiles of {tiling.columns} columns"]
    words += [
        f"{Printer({}).text(tiling.sizes[0])} packed",
        *["ungated first"] * bool(tiling.quick),
    ]
    words += (f"a product along {x.axis.extents[0]}" for x in tiling.products)
    return ", ".join(words)


class _NestPrinter(Printer):
    def __init__(self, nest: Nest, buffers: dict[Buffer, str]) -> None:
        super().__init__(buffers)
        self._nest, self._lanes, self._count = nest, nest.lanes, 0
        roots = [x for item in nest.body for x in members_of(item)]
        self._users = collections.defaultdict(list)
        for user in reachable(roots):
            for argument in user.args:
                self._users[argument].append(user)

    def lines(self) -> Iterator[str]:
        nest = self._nest
        yield from self._block(nest.prologue, "")
        spans = [*map(self.span, nest.grid), *["segment"] * nest.is_segmented]
        along = "".join(f"  # {self.text(v)} along the lanes" for v in self._lanes.outermost())
        head = "for" if nest.is_part else "parallel for"
        yield f"{head} {', '.join(spans)}:{along * (not nest.repeat)}" if spans else "once:"
        yield from self._block(nest.body, "    ")

    def _function(self, x: Expr) -> str:
        is_called = x.data in (*self._nest.outlined_routines, *self._nest.outlined_formulas)
        return "call " * is_called + super()._function(x)

    def _interleaved(self, group: Interleaved) -> str:
        first, fields = group.fields[0], dict(sorted(group.fields.items())).values()
        records = f"{group.width} fields at {self.text(first)}"
        if first.op == "load":
            return f"{', '.join(map(self._new_name, fields))} = {records}"
        return f"{records} {_EFFECTS[first.op]} {', '.join(self.text(x.args[1]) for x in fields)}"

    def _new_name(self, x: Expr) -> str:
        self.names[x] = f"v{self._count}"
        self._count += 1
        return self.names[x]

    def _block(self, block: Block, indent: str) -> Iterator[str]:
        for item in block:
            if isinstance(item, Loop):
                yield from self._loop(item, indent)
            elif isinstance(item, Interleaved):
                yield indent + self._interleaved(item)
            elif isinstance(item, Prefetch):
                yield f"{indent}prefetch {self.text(item.scatter)}"
            elif item.op in _EFFECTS:
                yield f"{indent}{self.text(item)} {self._operator(item)} {self.text(item.args[1])}"
            elif item.op == "check":
                yield f"{indent}assert 0 <= {self.text(item.args[0])} < {self.text(item.args[1])}"
            elif item.op == "signal":
                yield f"{indent}signal if {self.text(item.args[1])}"
            elif item.args and item.op not in ("plus", "times"):
                text, (user, *others) = self.text(item), self._users[item]
                is_hoisted = user.free > item.free and user.op not in (*LOOPS, *_EFFECTS)
                if others or is_hoisted or len(text) > _MAX_INLINED:
                    yield f"{indent}{self._new_name(item)} = {text}"

    def _operator(self, effect: Expr) -> str:
        formula = self._nest.statements[0].formula
        is_extreme = effect.op == "accumulate" and self._nest.tile_rows and formula != "Add"
        return f"{_COMBINERS[formula]}=" if is_extreme else _EFFECTS[effect.op]

    def _remark(self, loop: Loop) -> str:
        nest, lanes = self._nest, self._lanes
        if loop.variable is nest.tile_rows and nest.tiling:
            return f"  # along the lanes, {_tiles(nest.tiling)}"
        if loop.members[0].data.shortlist:
            return "  # in the best chunks"
        if nest.statements[0].action == "chunks" and loop.variable in nest.inner:
            return "  # both ways, for each chunk"
        if not isinstance(lanes, Teams):
            words = ["along the lanes"] * lanes.runs_along(loop) + ["peeled"] * bool(loop.interior)
            words += ["memoized"] * bool(loop.memo_key)
            return f"  # {', '.join(words)}" * bool(words)
        tiles = f", with {len(lanes.tiles[loop])} from a tile" if loop in lanes.tiles else ""
        return f"  # shared by a team{tiles}" * (loop in lanes.shared)

    def _loop(self, loop: Loop, indent: str) -> Iterator[str]:
        span = self.span(loop.variable)
        least, most = self._nest.min_segment, self._nest.max_segment
        bounds = f" of at least {least}" * bool(least) + f" of at most {most}" * bool(most)
        if loop.variable is self._nest.sweep and self._nest.is_segmented:
            span += f"[segment{bounds}]"
        guard = "" if loop.guard.op == "constant" else f" if {self.text(loop.guard)}"
        yield f"{indent}for {span}{guard}:{self._remark(loop)}"
        outside = dict(self.names)
        yield from self._block(loop.body, indent + "    ")
        values = {x: self.text(x.args[1]) for x in loop.members if x.op != "for"}
        self.names = outside
        for member, value in values.items():
            name = self._new_name(member)
            yield f"{indent}    {name} = {_combiner(member)}({name}, {value})"
