"""Follows the reals that travel as bits, so that they keep their gradients.

    raw = float_bits(x[i])              raw_float32 = x[i]
    y[i] = as_float(raw)        ->      y[i] = raw_float32

Each variable or array that carries a real gets a *shadow* that holds it as a real. The bits stay
too, until simplifying finds that nothing reads them. A real that cannot be followed is made from
its bits, and has no gradient; `lost_gradients` finds where that matters.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

from gradsmith._compiler.frontends.cuda.bits import (
    FROM_BITS,
    TO_BITS,
    Scalar,
    bits_of,
    from_bits,
    real_of,
    spelled_out,
)
from gradsmith._compiler.loops.expressions import (
    Apply,
    Constant,
    Expression,
    Named,
    Variable,
    apply,
    cast,
    constant,
)
from gradsmith._compiler.loops.operators import BOOL, LONG
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Atomic,
    Body,
    Declare,
    If,
    Load,
    Loop,
    Program,
    Shuffle,
    Statement,
    Store,
    walk,
)

_Giving = Assign | Shuffle | Store | Accumulate
_MOVING = ("cast", "where", "shift_left", "shift_right", "bit_and", "bit_or")


def _parts(x: Expression) -> Iterator[Expression]:
    yield x
    for operand in x.operands if isinstance(x, Apply) else ():
        yield from _parts(operand)


def has_bit_casts(body: Body) -> bool:
    parts = (part for s in walk(body) for x in s.expressions.values() for part in _parts(x))
    return any(isinstance(x, Apply) and (x.op in TO_BITS or x.op in FROM_BITS) for x in parts)


def _reached(starts: Iterable[Any], edges: Iterable[tuple[Any, Any]]) -> set[Any]:
    following = collections.defaultdict(list)
    for start, end in edges:
        following[start].append(end)
    found = set(pending := list(starts))
    while pending:
        fresh = set(following[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def _flows(body: Body, sources: Callable[[Expression], Iterable[Any]]) -> Iterator[tuple[Any, Any]]:
    """Pairs of where a value comes from, and where it goes."""
    for s in walk(body):
        if isinstance(s, Load):
            yield s.source, s.target
        elif isinstance(s, _Giving):
            yield from ((source, end) for source in sources(s.value) for end in s.changes)
        elif isinstance(s, Atomic):
            yield from ((source, s.array) for source in sources(s.value))
            yield s.array, s.target


def _carried(x: Expression, real: Scalar) -> Iterator[Named | Scalar]:
    """What may have brought such a real into its bits: variables, or the real itself."""
    if isinstance(x, Variable):
        yield x
    elif isinstance(x, Apply) and TO_BITS.get(x.op) == real:
        yield real
    elif isinstance(x, Apply):
        wrapper = TO_BITS.get(x.op) or FROM_BITS.get(x.op)
        is_whole = x.op == "where" or all(y.type.kind in "iu" for y in (x, *x.operands))
        if wrapper.size > real.size if wrapper else x.op in _MOVING and is_whole:
            for operand in x.operands:
                yield from _carried(operand, real)


def _settable(x: Expression) -> int:
    """A mask of the bits that may be set in a whole number."""
    every = 2 ** (8 * x.type.itemsize) - 1
    if isinstance(x, Constant):
        return int(x.value) & every
    if not isinstance(x, Apply) or x.type.kind == "f":
        return every
    first, last = x.operands[0], x.operands[-1]
    if x.op in TO_BITS:
        return 2 ** TO_BITS[x.op].width - 1
    if x.op == "cast" and first.type.kind in "iu":
        mask = _settable(first)
        is_extended = first.type.kind == "i" and mask >> 8 * first.type.itemsize - 1
        return every if is_extended else mask & every
    if x.op == "shift_left" and isinstance(last, Constant) and 0 <= last.value < 64:
        return _settable(first) << last.value & every
    if x.op in ("bit_and", "bit_or"):
        a, b = map(_settable, x.operands)
        return a & b if x.op == "bit_and" else a | b
    return every


class Moves:
    """Rewrites a body.

    Args:
        body: It may hold the operators of `bits.py`.
        locations: Where each statement stands in the source. New statements are added to it.
    """

    def __init__(self, body: Body, locations: dict[Statement, Any]) -> None:
        self._body, self._locations = body, locations
        # By what carries a real: its shadows, by the first bit of the real and its kind.
        self._shadows: dict[Any, dict[tuple[int, Scalar], Variable]] = collections.defaultdict(dict)
        self._arrays: dict[Array, dict[Scalar, Array]] = collections.defaultdict(dict)
        atomics = {s.array for s in walk(body) if isinstance(s, Accumulate | Atomic)}
        self._carriers: dict[Scalar, set[Any]] = {}
        for real in TO_BITS.values():
            edges = _flows(body, lambda x, real=real: _carried(x, real))  # type: ignore[misc]
            kept = ((a, b) for a, b in edges if b not in atomics and not _is_global(b))
            self._carriers[real] = _reached([real], kept)

    def followed(self) -> Body:
        """A shadow may call for others, of what was assigned before."""
        count = -1
        while count != (count := self._shadow_count()):
            body = self._rewritten(self._body)
        return body

    def _shadow_count(self) -> int:
        return sum(map(len, self._shadows.values())) + sum(map(len, self._arrays.values()))

    def _rewritten(self, body: Body) -> list[Statement]:
        result: list[Statement] = []
        for s in body:
            if isinstance(s, If | Loop):
                result.append(s.mapped(self._plain).with_bodies(self._rewritten))
            else:
                statements = self._with_shadows(s)
                self._locations.update(dict.fromkeys(statements, self._locations.get(s)))
                result += statements
        return result

    def _with_shadows(self, s: Statement) -> list[Statement]:
        plain = s.mapped(self._plain)
        if isinstance(plain, Store) and isinstance(s, Store):
            return [*self._shadow_stores(s, plain.index), plain]
        if isinstance(s, Declare):
            return [*map(Declare, self._arrays[s.array].values()), s]
        before: list[Statement] = []
        after: list[Statement] = []
        target = getattr(s, "target", None)
        for (at, real), shadow in list(self._shadows[target].items()):
            if isinstance(s, Assign | Shuffle):
                # The shadows of one variable may be about to trade places.
                fresh = Variable(shadow.name, shadow.type)
                value = self._real_in(s.value, at, real)
                before.append(dataclasses.replace(plain, target=fresh, value=value))  # type: ignore[type-var]
                after.append(Assign(shadow, fresh))
            elif (
                isinstance(plain, Load)
                and plain.source in self._carriers[real]
                and not at % real.width
            ):
                index = self._shadow_index(plain.source, plain.index, at, real)
                before.append(
                    Load(shadow, self._shadow_array(plain.source, real), index, plain.site)
                )
            else:
                after.append(Assign(shadow, self._decoded(target, at, real)))  # type: ignore[arg-type]
        return [*before, plain, *after]

    def _shadow_stores(self, s: Store, index: Expression) -> Iterator[Store]:
        for real, shadow in list(self._arrays[s.array].items()):
            for at in range(0, 8 * s.array.type.itemsize, real.width):
                value = self._real_in(s.value, at, real)
                yield Store(shadow, self._shadow_index(s.array, index, at, real), value, s.site)

    def _shadow_array(self, array: Array, real: Scalar) -> Array:
        if real not in self._arrays[array]:
            ratio = array.type.itemsize // real.size
            length = None if array.length is None else array.length * ratio
            unit = real.size if array.unit else 0
            self._arrays[array][real] = Array(array.name, real.type, array.space, length, unit)
        return self._arrays[array][real]

    def _shadow_index(self, array: Array, index: Expression, at: int, real: Scalar) -> Expression:
        ratio = constant(array.type.itemsize // real.size, LONG)
        return apply(
            "add", apply("multiply", cast(index, LONG), ratio), constant(at // real.width, LONG)
        )

    def _plain(self, x: Expression) -> Expression:
        """With each real that is made from bits followed back, as far as that goes."""
        if not isinstance(x, Apply):
            return x
        if x.op in FROM_BITS:
            return self._real_in(x.operands[0], 0, FROM_BITS[x.op])
        operands = list(map(self._plain, x.operands))
        if x.op in TO_BITS:
            return spelled_out(x.op, operands[0])
        return cast(operands[0], x.type) if x.op == "cast" else apply(x.op, *operands)

    def _decoded(self, x: Expression, at: int, real: Scalar) -> Expression:
        word = self._plain(bits_of(x, Scalar.of(x.type)))
        made = from_bits(word, real, at)
        assert isinstance(made, Apply)
        if isinstance(bits := made.operands[0], Constant):
            return constant(real_of(bits.value, real), real.type)
        return spelled_out(made.op, bits)

    def _real_in(self, x: Expression, at: int, real: Scalar) -> Expression:
        """The real whose lowest bit is bit `at` of x."""
        if x == constant(0, x.type):
            return constant(0, real.type)
        fits = 0 <= at <= 8 * x.type.itemsize - real.width
        if fits and isinstance(x, Variable) and x in self._carriers[real]:
            shadow = Variable(f"{x.name}_{real.name}", real.type)
            return self._shadows[x].setdefault((at, real), shadow)
        if fits and isinstance(x, Apply):
            if TO_BITS.get(x.op) == real and at == 0:
                return self._plain(x.operands[0])
            if x.op == "where":
                sides = (self._real_in(side, at, real) for side in x.operands[1:])
                return apply("where", self._plain(x.operands[0]), *sides)
            inner, start = _moved_from(x, at, real)
            if inner and 0 <= start <= 8 * inner.type.itemsize - real.width:
                return self._real_in(inner, start, real)
        return self._decoded(x, at, real)


def _is_global(x: Named) -> bool:
    return isinstance(x, Array) and x.space == "global"


def _moved_from(x: Apply, at: int, real: Scalar) -> tuple[Expression | None, int]:
    """The operand that holds these bits of x unchanged, and where they begin in it."""
    first, last = x.operands[0], x.operands[-1]
    mask = (2**real.width - 1) << at
    if wrapper := TO_BITS.get(x.op) or FROM_BITS.get(x.op):
        return first if wrapper.size > real.size else None, at
    if x.type.kind == "f" or first.type.kind not in "iu":
        return None, at
    if x.op in ("shift_left", "shift_right") and isinstance(last, Constant):
        return first, at - last.value if x.op == "shift_left" else at + last.value
    for one, other in ((first, last), (last, first)):
        keeps = isinstance(other, Constant) and other.value & mask == mask
        if (x.op == "bit_and" and keeps) or (x.op == "bit_or" and not _settable(other) & mask):
            return one, at
    return first if x.op == "cast" else None, at


def _sources(x: Expression) -> Set[Variable]:
    """The variables whose values flow into it, other than by deciding or by being rounded."""
    if not isinstance(x, Apply):
        return x.variables
    is_rounded = x.op == "cast" and x.type.kind != "f" and x.operands[0].type.kind == "f"
    return set() if x.type == BOOL or is_rounded else set().union(*map(_sources, x.operands))


def _varied(program: Program, edges: list[tuple[Any, Any]], excepted: Set[Variable]) -> set[Any]:
    reals = [x for x in program.parameters if x.type.kind == "f"]
    return _reached(reals, ((start, end) for start, end in edges if end not in excepted))


def _made_of_bits(
    program: Program, edges: list[tuple[Any, Any]]
) -> Iterator[tuple[Statement, Set[Variable]]]:
    """The statements on the way to a real result, and what they take as bits or whole numbers."""
    reals = [x for x in program.parameters if x.type.kind == "f"]
    useful = _reached(reals, ((end, start) for start, end in edges if start.type.kind == "f"))
    for s in walk(program.body):
        if isinstance(s, _Giving) and s.changes & useful:
            yield s, set().union(*map(_sources, _wholes_behind(s.value)))


def lost_gradients(
    program: Program, overlaid: Set[Array], integers: Set[Variable]
) -> Iterator[Statement]:
    """The statements that make a real of a real argument's bits, on the way to a result.

    An atomic on such bits counts too, in an `overlaid` array, which lies where reals do. The
    `integers` are known to hold no such bits.
    """
    varied = _varied(program, edges := list(_flows(program.body, _sources)), integers)
    for s in walk(program.body):
        if isinstance(s, Atomic) and s.array in overlaid and _sources(s.value) & varied:
            yield s
    yield from (s for s, sources in _made_of_bits(program, edges) if sources & varied)


def losing_gradients(program: Program, integers: Set[Variable]) -> set[Variable]:
    """The variables through which those statements get the bits."""
    edges = list(_flows(program.body, _sources))
    taken = (x for _, sources in _made_of_bits(program, edges) for x in sources)
    return _varied(program, edges, integers) & _reached(taken, ((b, a) for a, b in edges))


def _wholes_behind(x: Expression) -> Iterator[Expression]:
    """The whole numbers from which a real is made."""
    if x.type.kind in "iu":
        yield x
    elif x.type.kind == "f" and isinstance(x, Apply):
        for operand in x.operands:
            yield from _wholes_behind(operand)
