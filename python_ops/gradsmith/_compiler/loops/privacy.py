"""Finds the accesses that a thread has to itself, so that their gradients need no atomics.

    a = x[blockIdx.x * blockDim.x + threadIdx.x]      ->      private
    b = w[threadIdx.x]                                ->      shared with other blocks

An index is a polynomial in the thread's coordinates, in values that all threads share, and in
unknowns. If it is `high * radix + low`, where low is known to lie in [0, radix), it tells both high
and low. Taking an index apart like this may end in every coordinate, and then the index tells its
thread. Two loads of one array, or two stores, keep apart only if their indices are taken apart in
the same way.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

from gradsmith._compiler.loops.expressions import (
    BUILT_IN,
    Apply,
    Constant,
    Expression,
    Named,
    Variable,
    conjuncts,
    operands_of,
)
from gradsmith._compiler.loops.statements import (
    Access,
    Array,
    Assign,
    Barrier,
    Body,
    If,
    Load,
    Loop,
    Program,
    Store,
    array_in,
    holds,
    uses_of_arrays,
    variables_in,
    written_by,
)

_MAX_TERMS, _MAX_DEGREE = 32, 16
# The most elements that a thread takes as one vector.
_MAX_PACKED = 16


@dataclasses.dataclass(frozen=True, order=True)
class _Atom:
    number: int
    # The same in all threads, at all times.
    is_shared: bool
    is_natural: bool


_Product: TypeAlias = tuple[_Atom, ...]
# Products, in order, with their coefficients.
_Sum: TypeAlias = tuple[tuple[_Product, int], ...]
# A value that lies in [0, radix), and that radix.
_Digit: TypeAlias = tuple[_Sum, tuple[_Product, int]]
# How an index is taken apart, and which atoms that gives.
_Reading: TypeAlias = tuple[Hashable, frozenset[_Atom]]


def _collected(terms: Iterable[tuple[_Product, int]]) -> _Sum:
    totals: collections.Counter[_Product] = collections.Counter()
    for product, coefficient in terms:
        totals[tuple(sorted(product))] += coefficient
    return tuple(sorted(term for term in totals.items() if term[1]))


def _times(a: _Sum, b: _Sum) -> _Sum:
    return _collected((p + q, c * d) for p, c in a for q, d in b)


def _minus(a: _Sum, b: _Sum) -> _Sum:
    return _collected([*a, *((product, -coefficient) for product, coefficient in b)])


def _divided(a: _Sum, radix: tuple[_Product, int]) -> _Sum | None:
    factors, size = collections.Counter(radix[0]), radix[1]
    if any(c % size or not factors <= collections.Counter(p) for p, c in a):
        return None
    return _collected(
        (tuple((collections.Counter(p) - factors).elements()), c // size) for p, c in a
    )


def _shared_part(a: _Sum) -> _Sum:
    return tuple(term for term in a if all(atom.is_shared for atom in term[0]))


def _digit(low: _Sum, end: _Sum) -> list[_Digit]:
    """What follows from low < end, if anything."""
    # What is below n - 1 is also below n.
    end = tuple(term for term in end if term[0] or term[1] > 0)
    is_natural = all(c > 0 and all(atom.is_natural for atom in p) for p, c in low)
    is_digit = low and is_natural and len(end) == 1 and end == _shared_part(end)
    return [(low, end[0])] if is_digit else []


def privacy_of(
    program: Program, flat: Sequence[bool], in_gangs: bool = False
) -> tuple[set[Load | Store], set[Array]]:
    """The private loads and stores, and the arrays that are stored once.

    `flat` tells for x, y and z of the grid and then of the block whether its size is 1. Gangs of
    one block take turns, so `in_gangs` it will do that no other block loads an element.
    """
    analysis = _Analysis(program, flat)
    return _private(analysis, in_gangs), _stored_once(analysis, program.body)


def owners_of(program: Program, flat: Sequence[bool]) -> dict[Access, Hashable]:
    """How accesses tell their thread. Two that do so in one way leave each thread its elements."""
    return _Analysis(program, flat).owners


def _private(analysis: "_Analysis", in_gangs: bool) -> set[Load | Store]:
    private, blocks = set(analysis.owned), analysis.coordinates - analysis.thread_atoms
    for (array, kind), accesses in analysis.readings.items():
        wanted = analysis.thread_atoms if array.space == "shared" else analysis.coordinates
        # What a whole block adds to one element had better be summed in double, as atomics are.
        if in_gangs and blocks and array.space == "global" and kind is Load:
            wanted = blocks if analysis.spread_out.issuperset(accesses) else wanted
        readings = {reading for s, reading in accesses.items() if s not in analysis.owned}
        if not wanted or (len(readings) == 1 and wanted <= readings.pop()[1]):
            private.update(accesses)
    return private


def _stored_once(analysis: "_Analysis", body: Body) -> set[Array]:
    """The global arrays that one statement alone touches, and that stores no element twice."""
    uses = uses_of_arrays(body)
    return {x for x in analysis.told_apart if x.space == "global" and uses[x] == 1}


class _Analysis:
    def __init__(self, program: Program, flat: Sequence[bool]) -> None:
        self._numbers = itertools.count()
        self._by_origin: dict[Hashable, _Sum] = {}
        self._written = written_by(program.body)
        self.values: dict[Named, _Sum] = {x: self._new(True) for x in program.parameters}
        self.digits: list[_Digit] = []
        places = BUILT_IN["blockIdx"] + BUILT_IN["threadIdx"]
        sizes = BUILT_IN["gridDim"] + BUILT_IN["blockDim"]
        for place, size, is_flat in zip(places, sizes, flat, strict=True):
            self.values[place] = () if is_flat else self._new(is_natural=True)
            self.values[size] = (((), 1),) if is_flat else self._new(True, is_natural=True)
            if not is_flat:
                self.digits.append((self.values[place], self.values[size][0]))
        self.coordinates, self.thread_atoms = (
            frozenset(atom for x in group for product, _ in self.values[x] for atom in product)
            for group in (places, places[3:])
        )
        # A thread that loads an element and stores to it has it to itself, or there is a race.
        self.owned: set[Load | Store] = set()
        # By an array, and whether they are loads or stores.
        self.readings: dict[tuple[Array, type], dict[Load | Store, _Reading]] = {}
        # The accesses whose indices differ within a block.
        self.spread_out: set[Load | Store] = set()
        # For a whole quotient by a constant: its two operands.
        self._quotients: dict[_Sum, tuple[_Sum, int]] = {}
        # The arrays of stores whose index tells the thread, and each enclosing loop's iteration.
        self.told_apart: set[Array] = set()
        self._iterations: list[_Atom] = []
        self.owners: dict[Access, Hashable] = {}
        # What the branches around have fixed, as `if (threadIdx.x == 0)` does: each sum is 0.
        self._zeros: list[_Sum] = []
        self.run(program.body, self.values, self.digits)

    def _new(self, is_shared: bool = False, is_natural: bool = False) -> _Sum:
        return (((_Atom(next(self._numbers), is_shared, is_natural),), 1),)

    def _unknown(self, origin: Hashable, operands: Sequence[_Sum]) -> _Sum:
        key = (origin, *operands)
        if key not in self._by_origin:
            self._by_origin[key] = self._new(all(x == _shared_part(x) for x in operands))
        return self._by_origin[key]

    def _value(self, x: Expression, values: dict[Named, _Sum]) -> _Sum:
        if isinstance(x, Variable):
            return values[x] if x in values else self._new()
        if isinstance(x, Constant):
            return self._unknown(x, []) if x.type.kind == "f" else _collected([((), int(x.value))])
        operands = [self._value(operand, values) for operand in x.operands]
        # As in C, an index is taken not to overflow.
        if all(y.type.kind in "iu" and y.type.itemsize >= 4 for y in (x, *x.operands)):
            exact = {
                "cast": lambda a: a,
                "add": lambda a, b: _collected(a + b),
                "subtract": _minus,
                "multiply": _times,
            }
            if x.op in exact:
                total = exact[x.op](*operands)  # type: ignore[operator]
                if len(total) <= _MAX_TERMS and all(
                    len(product) <= _MAX_DEGREE and abs(size) < 2**31 for product, size in total
                ):
                    return total
        unknown = self._unknown((x.op, x.type), operands)
        if x.op in ("divide", "shift_right") and x.type.kind in "iu":
            by = x.operands[1].value if isinstance(x.operands[1], Constant) else 0
            if (
                0 < by <= _MAX_PACKED
                and (divisor := by if x.op == "divide" else 2**by) <= _MAX_PACKED
            ):
                self._quotients[unknown] = operands[0], divisor
        return unknown

    def _bounds(
        self, condition: Expression, truth: bool, values: dict[Named, _Sum]
    ) -> list[_Digit]:
        digits = []
        for part, is_true in conjuncts(condition, truth):
            order = (
                {"less": 1, "greater": -1} if is_true else {"greater_equal": 1, "less_equal": -1}
            )
            if isinstance(part, Apply) and part.op in order and part.operands[0].type.kind in "iu":
                low, end = (self._value(x, values) for x in part.operands[:: order[part.op]])
                digits += _digit(low, end)
                # If i < n / 4, each of the four elements of vector i lies below n.
                whole, count = self._quotients.get(end, ((), 0))
                for k in range(count):
                    digits += _digit(_collected([*_times(low, (((), count),)), ((), k)]), whole)
        return digits

    def _equations(
        self, condition: Expression, truth: bool, values: dict[Named, _Sum]
    ) -> list[_Sum]:
        return [
            _minus(*(self._value(x, values) for x in sides))
            for part, is_true in conjuncts(condition, truth)
            if (sides := operands_of(part, "equal" if is_true else "not_equal"))
            and sides[0].type.kind in "iu"
        ]

    def _find_owner(self, s: Load | Store, index: _Sum, digits: list[_Digit]) -> None:
        untold = self.thread_atoms if array_in(s).space == "shared" else self.coordinates
        ways = []
        for place, value in enumerate([index, *self._zeros]):
            way, told = _reading(value, digits, self.coordinates)
            if told & untold:
                ways.append((place == 0, way))
                untold -= told
        if not untold:
            self.owners[s] = tuple(ways)

    def _note(self, s: Load | Store, index: _Sum, digits: list[_Digit]) -> None:
        self._find_owner(s, index, digits)
        accesses = self.readings.setdefault((array_in(s), type(s)), {})
        accesses[s] = _reading(index, digits, self.coordinates)
        if any(self.thread_atoms.intersection(product) for product, _ in index):
            self.spread_out.add(s)
        # The index has been checked, so from here on it is known to be below the length.
        if length := array_in(s).length:
            is_coordinate = len(index) == 1 and self.thread_atoms.issuperset(index[0][0])
            if (
                is_coordinate
                and (digit := _digit(index, (((), length),)))
                and digit[0] not in digits
            ):
                digits += digit

    def run(self, body: Body, values: dict[Named, _Sum], digits: list[_Digit]) -> None:
        loads: dict[tuple[Array, _Sum], list[Load]] = collections.defaultdict(list)
        digits = list(digits)
        for s in body:
            if isinstance(s, If):
                for branch, truth in ((s.then, True), (s.otherwise, False)):
                    around = self._zeros
                    self._zeros = around + self._equations(s.condition, truth, values)
                    self.run(
                        branch, dict(values), digits + self._bounds(s.condition, truth, values)
                    )
                    self._zeros = around
            elif isinstance(s, Loop):
                inner, iteration = dict(values), self._new(is_natural=True)
                inner.update({x: self._new() for x in variables_in(s.changes)})
                for x, step in s.steps.items():
                    inner[x] = _collected(
                        self._value(x, values) + _times(iteration, self._value(step, values))
                    )
                self._iterations.append(iteration[0][0][0])
                self.run(s.body, inner, digits + self._bounds(s.condition, True, inner))
                self._iterations.pop()
            elif isinstance(s, Assign):
                values[s.target] = self._value(s.value, values)
                continue
            elif isinstance(s, Store):
                index, sought = (
                    self._value(s.index, values),
                    self.coordinates.union(self._iterations),
                )
                self._note(s, index, digits)
                if earlier := loads[s.array, index]:
                    self.owned.update([*earlier, s])
                if sought <= _reading(index, digits, sought)[1]:
                    self.told_apart.add(s.array)
            elif isinstance(s, Load):
                index = self._value(s.index, values)
                loads[s.source, index].append(s)
                self._note(s, index, digits)
                if s.source not in self._written:
                    values[s.target] = self._unknown(s.source, [index])
                    continue
            if holds([s], Barrier):
                loads.clear()
            values.update({x: self._new() for x in variables_in(s.changes)})


def _reading(index: _Sum, digits: list[_Digit], sought: frozenset[_Atom]) -> _Reading:
    if not any(sought.intersection(product) for product, _ in index):
        return None, frozenset()
    (product, coefficient), *others = index
    if not others and len(product) == coefficient == 1:
        return product, frozenset(product)

    stride = math.gcd(*(c for p, c in index if p))
    remainder = _collected([((), dict(index).get((), 0) % stride)])
    splits: list[_Digit] = [(remainder, ((), stride))] if stride > 1 else []
    splits += sorted(digits, key=lambda digit: -len(digit[0]))
    for low, radix in splits:
        if low != index and (low is remainder or set(low) <= set(index)):
            high = _divided(_minus(index, low), radix)
            if high is not None:
                (upper, found), (lower, more) = (_reading(x, digits, sought) for x in (high, low))
                return (radix, upper, lower), found | more
    if offset := _shared_part(index):
        way, found = _reading(_minus(index, offset), digits, sought)
        return (offset, way), found
    return None, frozenset()
