"""Makes scalar expressions. Equal ones are one object, so what is computed twice is shared."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradsmith._compiler.graph.scalars import (
    LOOPS,
    Dynamic,
    Expr,
    Extent,
    Kind,
    LoopInfo,
    VariableInfo,
    reachable,
    split_constant,
)

MAX_EXPRESSIONS = 1_000_000

_COMPARISONS = {"Less": operator.lt, "LessEqual": operator.le, "Equal": operator.eq}
_COMPARISONS |= {"Greater": operator.gt, "GreaterEqual": operator.ge, "NotEqual": operator.ne}
_ON_WHOLE_NUMBERS: dict[str, Any] = {"Add": operator.add, "Multiply": operator.mul, "Minimum": min}


def _is_plain_number(expr: Expr) -> bool:
    return expr.op == "constant" and 0 < abs(float.fromhex(expr.data)) < 2.0**127


def _whole_numbers(*exprs: Expr) -> list[float]:
    """Their values, if all are constants from 0 to 256, on which float32 is exact."""
    values = [float.fromhex(x.data) for x in exprs if (x.op, x.kind) == ("constant", "real")]
    are_whole = all(x.is_integer() and x <= 256 and math.copysign(1, x) > 0 for x in values)
    return values if are_whole and len(values) == len(exprs) else []


class TooLong(ValueError):
    """A builder's budget of expressions is spent."""


class Builder:
    """Makes expressions, and simplifies them as it goes.

    Gradients are mostly zeros, and the op "terms" keeps track of those. It is a sum of values that
    each count only where a condition holds. Operations that keep 0 at 0 are applied term by term,
    so that a sum can in the end visit just the places where a term counts.
    """

    def __init__(self) -> None:
        # How many expressions it may make.
        self.budget = MAX_EXPRESSIONS
        self._known: dict[tuple[Any, ...], Expr] = {}
        # The run-time extents that cannot be 0.
        self.positive: set[Extent] = set()
        self.true, self.false = self.constant(True), self.constant(False)
        self.nothing = self._intern("terms", "real", ())

    def _intern(self, op: str, kind: Kind, args: tuple[Expr, ...], data: Any = None) -> Expr:
        key = (op, kind, args, data)
        if key not in self._known:
            if len(self._known) >= self.budget:
                raise TooLong(f"the kernel unrolls to more than {self.budget:,} operations")
            free = frozenset().union(*(arg.free for arg in args))
            expr = self._known[key] = Expr(len(self._known), op, kind, args, data, free)
            if op == "variable":
                expr.free = frozenset([expr])
            elif op in LOOPS:
                expr.free -= {args[0]}
        return self._known[key]

    def make(self, op: str, kind: Kind, *args: Expr, data: Any = None) -> Expr:
        return self._intern(op, kind, tuple(map(self.dense, args)), data)

    def constant(self, value: bool | int | float) -> Expr:
        if isinstance(value, float):
            return self._intern("constant", "real", (), value.hex())
        return self._intern("constant", "bool" if isinstance(value, bool) else "int", (), value)

    def variable(self, extents: tuple[Extent, ...], role: str, taken: Iterable[Expr] = ()) -> Expr:
        """The first variable of its kind that is not taken, so that like loops share theirs."""
        taken = set(taken)
        infos = (VariableInfo(extents, role, number) for number in range(len(taken) + 1))
        candidates = (self._intern("variable", "int", (), info) for info in infos)
        return next(candidate for candidate in candidates if candidate not in taken)

    def loop(
        self, op: str, kind: Kind, variable: Expr, body: Expr, *more: Expr, **info: Any
    ) -> Expr:
        """`more` is the guard, and then any variables whose loops this must stay inside."""
        return self.make(op, kind, variable, body, *more or [self.true], data=LoopInfo(**info))

    def fold(
        self,
        formula: str,
        variable: Expr,
        term: tuple[Expr, Expr],
        *context: Expr,
        **info: Any,
    ) -> Expr:
        """A loop that folds a value where a condition holds."""
        (condition, value), zero = term, self.constant(0.0)
        inside = self.all_of(*(c for c in self.conjuncts(condition) if variable in c.free))
        outside = self.all_of(*(c for c in self.conjuncts(condition) if variable not in c.free))
        body = self.where(inside, value, zero)
        loop = self.loop(
            "fold", value.kind, variable, body, outside, *context, combiner=formula, **info
        )
        return self.where(outside, loop, zero)

    # Arithmetic on positions, which cannot overflow.

    def length(self, *extents: Extent) -> Expr:
        dynamic = sorted(
            (extent for extent in extents if isinstance(extent, Dynamic)), reverse=True
        )
        symbols = [self._intern("length", "int", (), extent) for extent in dynamic]
        fixed = self.constant(math.prod(extent for extent in extents if isinstance(extent, int)))
        return functools.reduce(self.times, [*symbols, fixed])

    def plus(self, a: Expr, b: Expr) -> Expr:
        """Keeps a constant last, where it becomes part of an address."""
        (a, first), (b, second) = split_constant(a), split_constant(b)
        rest = self._intern("plus", "int", (a, b)) if a and b else a or b
        offset = self.constant(first + second)
        return (
            self._intern("plus", "int", (rest, offset)) if rest and offset.data else rest or offset
        )

    def times(self, a: Expr, b: Expr) -> Expr:
        if a.op == "constant":
            a, b = b, a
        if b.op != "constant":
            return self._intern("times", "int", (a, b))
        rest, offset = split_constant(a)
        if not rest or b.data == 0:
            return self.constant(offset * b.data)
        scaled = rest if b.data == 1 else self._intern("times", "int", (rest, b))
        return self.plus(scaled, self.constant(offset * b.data))

    def minus(self, a: Expr, b: Expr) -> Expr:
        return self.plus(a, self.times(b, self.constant(-1)))

    def shifted(self, index: Expr, by: int) -> Expr:
        return self.plus(index, self.constant(by))

    def divided(self, position: Expr, by: Expr) -> tuple[Expr, Expr]:
        """The quotient and remainder of a position that is not negative."""
        if by.op == "constant" and by.data <= 1:
            return position, self.constant(0)
        if by.op == position.op == "constant":
            return self.constant(position.data // by.data), self.constant(position.data % by.data)
        if position.op == "plus":  # Undoes `ravel`.
            whole, rest = position.args
            if whole.op == "times" and whole.args[1] is by and self.is_index(rest, by) is self.true:
                return whole.args[0], rest
        quotient = self.make("quotient", "int", position, by)
        return quotient, self.make("remainder", "int", position, by)

    def unravel(self, position: Expr, extents: Sequence[Extent]) -> tuple[Expr, ...]:
        index: list[Expr] = []
        for extent in reversed(extents[1:]):
            position, last = self.divided(position, self.length(extent))
            index.insert(0, last)
        return (position, *index)[: len(extents)]

    def ravel(self, index: Sequence[Expr], extents: Sequence[Extent]) -> Expr:
        position = self.constant(0)
        pending: list[tuple[Expr, tuple[Extent, ...]]] = []
        for entry, extent in zip(index, extents, strict=True):
            covered: tuple[Extent, ...] = (extent,)
            if extent == 1:
                continue
            # Undoes `unravel`.
            is_rest = entry.op == "remainder" and entry.args[1] is self.length(extent)
            before = pending[-1][0] if pending else None
            if is_rest and before and (before.op, before.args) == ("quotient", entry.args):
                entry, covered = entry.args[0], (*pending.pop()[1], extent)
            pending.append((entry, covered))
        for entry, covered in pending:
            position = self.plus(self.times(position, self.length(*covered)), entry)
        return position

    def index(self, position: Sequence[Expr], extents: Sequence[Extent]) -> Expr:
        pairs = zip(position, extents, strict=True)
        return self.make("index", "index", *(self.constant(0) if n == 1 else i for i, n in pairs))

    def is_index(self, index: Expr, size: Expr) -> Expr:
        if size.op == "constant" and (index.op == "constant" or size.data == 0):
            return self.constant(size.data > 0 and 0 <= index.data < size.data)
        step, first = split_constant(index)
        if (
            index.op == "variable"
            and index.data.role in ("outer", "inner")
            and size is self.length(*index.extents)
        ):
            return self.true
        if size.op == "constant" and step.op == "variable" and step.data.role in ("outer", "inner"):
            steps = self.length(*step.extents)
            if steps.op == "constant" and 0 <= first <= size.data - steps.data:
                return self.true
            if steps.op == "constant" and not -steps.data < first < size.data:
                return self.false
        return self.make("is_index", "bool", index, size)

    def clamp(self, index: Expr, size: Expr) -> Expr:
        valid = self.is_index(index, size)
        if valid.op == "constant" or size is self.constant(1):
            return index if valid is self.true else self.constant(0)
        return self.make("clamp", "int", index, size)

    def unclamped(self, index: Expr) -> Expr | None:
        """An affine index without its clamps. None for any other."""
        if index.op in ("constant", "length", "variable"):
            return index
        if index.op not in ("plus", "times", "clamp"):
            return None
        a, b = map(self.unclamped, index.args)
        return a if index.op == "clamp" else a and b and getattr(self, index.op)(a, b)

    def equal(self, a: Expr, b: Expr) -> Expr:
        if a is b or a.op == b.op == "constant":
            return self.constant(a is b)
        return self.make("integer", "bool", a, b, data="Equal")

    # Conditions.

    def compare(self, name: str, a: Expr, b: Expr) -> Expr:
        if a.kind == "int" and a.op == b.op == "constant":
            return self.constant(_COMPARISONS[name](a.data, b.data))
        if numbers := _whole_numbers(a, b):
            return self.constant(_COMPARISONS[name](*numbers))
        return self.make("integer" if a.kind == "int" else "compare", "bool", a, b, data=name)

    def all_of(self, *conditions: Expr) -> Expr:
        if self.false in conditions:
            return self.false
        rest = list(dict.fromkeys(c for one in conditions for c in self.conjuncts(one)))
        return functools.reduce(lambda a, b: self.make("and", "bool", a, b), rest or [self.true])

    def either(self, a: Expr, b: Expr) -> Expr:
        if self.true in (a, b):
            return self.true
        return b if a is self.false else a if b is self.false else self.make("or", "bool", a, b)

    def negation(self, condition: Expr) -> Expr:
        if condition.op == "constant":
            return self.constant(not condition.data)
        return self.make("not", "bool", condition)

    def conjuncts(self, condition: Expr) -> list[Expr]:
        found = []
        while condition.op == "and":
            condition, last = condition.args
            found.append(last)
        return [one for one in (condition, *reversed(found)) if one is not self.true]

    def where(self, condition: Expr, yes: Expr, no: Expr) -> Expr:
        if condition.op == "constant" or yes is no:
            return no if condition is self.false else yes
        if yes.kind == "bool":
            otherwise = self.all_of(self.negation(condition), no)
            return self.either(self.all_of(condition, yes), otherwise)
        zero = self.constant(0.0)
        if yes.op == "terms" and no in (zero, self.nothing):
            return self.each_term(yes, lambda value: self.where(condition, value, zero))
        if no.op == "terms" and yes in (zero, self.nothing):
            return self.each_term(no, lambda value: self.where(condition, zero, value))
        return self.make("where", yes.kind, condition, yes, no)

    # Real numbers.

    def formula(self, name: str, *args: Expr) -> Expr:
        """`name` is a formula's type in C++."""
        if name in _ON_WHOLE_NUMBERS and (numbers := _whole_numbers(*args)):
            return self.constant(_ON_WHOLE_NUMBERS[name](*numbers))
        sparse = [i for i, arg in enumerate(args) if arg.op == "terms"]
        if sparse and name in ("Add", "Subtract"):
            second = args[1] if name == "Add" else self.formula("Negative", args[1])
            return self.sum_of([*self.terms(args[0]), *self.terms(second)])
        keeps_zero = name in ("Negative", "Up") or name.startswith("Gradient<")
        if sparse and (name == "Both" or (keeps_zero and sparse[0] == 0)):
            before, after = args[: sparse[0]], args[sparse[0] + 1 :]
            return self.each_term(args[sparse[0]], lambda v: self.formula(name, *before, v, *after))
        if name in ("Multiply", "Up") and not sparse and (one := self.constant(1.0)) in args:
            return args[args[0] is one]
        # A plain number has no NaN to hide or to pass on.
        if name == "Up" and _is_plain_number(args[1]):
            return self.formula("Multiply", *args)
        if name in ("Maximum", "Minimum") and _is_plain_number(args[0]):
            args = args[::-1]
        # The gradient of a squared distance, with the work on the upstream gradient done once.
        if name == "Gradient<Square, 0>":
            return self.formula("Up", self.formula("Add", args[0], args[0]), args[1])
        if name in ("Softplus", "Gradient<Softplus, 0>"):
            return self._softplus(*args[::-1])
        if name == "Abs" and (args[0].op, args[0].data) == ("formula", "Negative"):
            return self.formula("Abs", args[0].args[0])
        if name == "Negative" and args[0].op == "formula":
            if args[0].data == "Negative":
                return args[0].args[0]
            if args[0].data == "Up" and args[0].args[0].data != "Up":
                return self.formula(
                    "Up", self.formula("Negative", args[0].args[0]), args[0].args[1]
                )
        return self.make("formula", "real", *args, data=name)

    def _softplus(self, x: Expr, upstream: Expr | None = None) -> Expr:
        """Its value or its gradient. At x and at -x, as a Bernoulli has it, all share one tail."""
        zero, one = self.constant(0.0), self.constant(1.0)
        tail = self.formula("ExpOfNonpositive", self.formula("Negative", self.formula("Abs", x)))
        if not upstream:
            return self.formula(
                "Add", self.formula("Maximum", x, zero), self.formula("Log1p", tail)
            )
        above = self.where(self.compare("Less", x, zero), tail, one)
        sigmoid = self.formula("Divide", above, self.formula("Add", one, tail))
        return self.formula("Up", upstream, sigmoid)

    def terms(self, expr: Expr) -> list[tuple[Expr, Expr]]:
        """Pairs of a condition and a value."""
        if expr.op != "terms":
            return [(self.true, expr)]
        return list(zip(expr.args[::2], expr.args[1::2], strict=True))

    def sum_of(self, terms: Iterable[tuple[Expr, Expr]]) -> Expr:
        merged: dict[Expr, Expr] = {}
        for outer, term in terms:
            for inner, value in self.terms(term):
                condition = self.all_of(outer, inner)
                earlier = merged.get(condition)
                merged[condition] = self.formula("Add", earlier, value) if earlier else value
        merged.pop(self.false, None)
        if list(merged) == [self.true]:
            return merged[self.true]
        return self._intern("terms", "real", tuple(one for pair in merged.items() for one in pair))

    def each_term(self, expr: Expr, function: Callable[[Expr], Expr]) -> Expr:
        return self.sum_of((condition, function(value)) for condition, value in self.terms(expr))

    def dense(self, expr: Expr) -> Expr:
        if expr.op != "terms":
            return expr
        zero = self.constant(0.0)
        values = [self.where(condition, value, zero) for condition, value in self.terms(expr)]
        return functools.reduce(functools.partial(self.formula, "Add"), values or [zero])

    def solve(
        self, condition: Expr, variable: Expr, values: Sequence[Expr]
    ) -> tuple[Expr, list[Expr]] | None:
        """If the condition holds at one step of `variable` at most: it and the values, there."""
        conjuncts = self.conjuncts(condition)
        for conjunct in conjuncts:
            is_equation = (conjunct.op, conjunct.data) == ("integer", "Equal")
            if not is_equation or conjunct.args[0] is not variable:
                continue
            index, size = conjunct.args[1], self.length(*variable.extents)
            rest = self.all_of(*(c for c in conjuncts if c is not conjunct))
            below = reachable([rest, *values], lambda e: e.args if variable in e.free else ())
            affected = [expr for expr in below if variable in expr.free and expr is not variable]
            captures = any(expr.op in LOOPS and expr.args[0] in index.free for expr in affected)
            if variable in index.free or captures or not self._has_steps(variable):
                continue
            rest, *there = self.replace([rest, *values], {variable: self.clamp(index, size)})
            return self.all_of(self.is_index(index, size), rest), there
        return None

    def replace(self, roots: Sequence[Expr], changes: dict[Expr, Expr]) -> list[Expr]:
        """All changes are made at once, so two variables may swap. Each must depend on one."""
        new, variables = dict(changes), frozenset().union(*(x.free for x in changes))
        for expr in reachable(
            roots, lambda e: e.args if e.free & variables and e not in new else ()
        ):
            if expr not in new and expr.free & variables:
                new[expr] = self.with_args(expr, [new.get(arg, arg) for arg in expr.args])
        return [new.get(root, root) for root in roots]

    def with_args(self, expr: Expr, args: Iterable[Expr]) -> Expr:
        new = self._intern(expr.op, expr.kind, tuple(args), expr.data)
        new.is_pinned |= expr.is_pinned
        return new

    def _has_steps(self, variable: Expr) -> bool:
        return all(e in self.positive if isinstance(e, Dynamic) else e for e in variable.extents)
