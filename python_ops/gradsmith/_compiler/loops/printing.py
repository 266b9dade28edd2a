"""What one thread does, as a short program."""

from collections.abc import Iterator, Sequence

from gradsmith._compiler.loops.expressions import Constant, Expression, Variable, ordered
from gradsmith._compiler.loops.names import Names
from gradsmith._compiler.loops.operators import OPERATORS
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Atomic,
    Barrier,
    Body,
    Claim,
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
    arrays_of,
)


def show(parameters: Sequence[Variable | Array], body: Body) -> str:
    printer = _Printer()
    header = f"def kernel({', '.join(map(printer.declaration, parameters))}):"
    own = (x for x in ordered(arrays_of(body)) if x not in parameters)
    declarations = [f"    {x.space} {printer.declaration(x)}" for x in own]
    return "\n".join([header, *declarations, *printer.body(body, "    "), ""])


class _Printer:
    def __init__(self) -> None:
        self._names = Names()

    def declaration(self, x: Variable | Array) -> str:
        length = f"[{x.length or ''}]" if isinstance(x, Array) else ""
        return f"{self._names[x]}: {x.type.name}{length}"

    def text(self, x: Expression, precedence: int = 0) -> str:
        if isinstance(x, Variable):
            return self._names[x]
        if isinstance(x, Constant):
            return x.text
        if x.op in ("cast", "where") or not (operator := OPERATORS[x.op]).symbol:
            function = x.type.name if x.op == "cast" else x.op
            return f"{function}({', '.join(map(self.text, x.operands))})"
        own, (*left, right) = operator.precedence, x.operands
        before = "".join(f"{self.text(y, own)} " for y in left)
        text = f"{before}{operator.symbol}{' ' * len(left)}{self.text(right, own + 1)}"
        return text if own >= precedence else f"({text})"

    def body(self, body: Body, indent: str) -> Iterator[str]:
        for s in body:
            if isinstance(s, If):
                yield f"{indent}if {self.text(s.condition)}:"
                yield from self.body(s.then, indent + "    ")
                if s.otherwise:
                    yield f"{indent}else:"
                    yield from self.body(s.otherwise, indent + "    ")
            elif isinstance(s, Loop):
                yield f"{indent}while {self.text(s.condition)}:"
                yield from self.body(s.body, indent + "    ")
            else:
                yield indent + self._simple(s)
        if not body:
            yield f"{indent}pass"

    def _simple(self, s: Statement) -> str:
        names, text = self._names, self.text
        match s:
            case Assign():
                return f"{names[s.target]} = {text(s.value)}"
            case Load():
                return f"{names[s.target]} = {names[s.source]}[{text(s.index)}]"
            case Store():
                return f"{names[s.array]}[{text(s.index)}] = {text(s.value)}"
            case Accumulate():
                return f"{'atomic ' * s.atomic}{names[s.array]}[{text(s.index)}] += {text(s.value)}"
            case Declare():
                return f"declare {names[s.array]}"
            case Require():
                return f"assert {text(s.condition)}"
            case Vote():
                return f"{names[s.target]} = barrier_count({text(s.value)})"
            case Exchange() | Greatest():
                operands = ", ".join(map(text, s.expressions.values()))
                return f"{names[s.target]} = {type(s).__name__.lower()}({operands})"
            case Atomic():
                operands = ", ".join(map(text, s.operands))
                element = f"{names[s.array]}[{text(s.index)}]"
                return f"{names[s.target]} = atomic_{s.operation}({element}, {operands})"
            case Take():
                return f"{names[s.target]} = take({names[s.array]}[{text(s.index)}])"
            case Claim():
                operands = ", ".join([s.way, s.scope, *map(text, filter(None, [s.value]))])
                return f"claim({names[s.array.primal or s.array]}[{text(s.index)}], {operands})"
            case Push():
                return f"push({text(s.value)})"
            case Pop():
                return f"{names[s.target]} = pop()"
        assert isinstance(s, Barrier)
        return "barrier()"
