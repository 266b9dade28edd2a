"""Makes one array of bytes of shared memory that is written as several types.

    s[t] = x                    floats[t] = x;  marks[t] = FLOAT
    k = ((int*)s)[u]    ->      k = float_bits(floats[u]) if marks[u] == FLOAT else ints[u]

People cut such memory up by type, and a real that lay in it as bits would lose its gradient. So
each type has an array of its own, and a *mark* tells which of them holds each part just now.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from gradsmith._compiler.frontends.cuda.bits import Scalar
from gradsmith._compiler.frontends.cuda.pointers import Address, Buffer
from gradsmith._compiler.loops.expressions import Expression, Variable, apply, cast, constant
from gradsmith._compiler.loops.operators import BOOL, INT
from gradsmith._compiler.loops.statements import Array, Body, If, Load, Require, Store, walk

_UNMARKED: Expression = constant(0, INT)
# Part of a store's mark if its value was not 0. Atomics of any type may go on from zeros.
_NONZERO = constant(1, INT)
_TYPES = constant(~1, INT)


class Overlay:
    """`written` are the types that are stored or updated, and `updated` those that take atomics."""

    def __init__(
        self, buffer: Buffer, written: Sequence[Scalar], updated: Sequence[Scalar]
    ) -> None:
        self._buffer = buffer
        self._mark_of: dict[Scalar, Expression] = {
            x: constant(2 << i, INT) for i, x in enumerate(written)
        }
        self._part = Scalar(
            "part", np.min_scalar_type(1 << len(written)), min(x.size for x in written)
        )
        self._stores = buffer.array_of(self._part, f"{buffer.name}_marks")
        # Apart from the others, since many threads set them while they read those.
        self._updates = {x: self._stores.like(f"{buffer.name}_updated") for x in updated}
        # What is loaded as another type than it was written as.
        self.reinterpreted: set[Variable] = set()

    def load(
        self, address: Address, own: Scalar, site: str, read: Callable[[Scalar], Body]
    ) -> Body:
        """`read` gives the statements that take the number from the array of that type."""
        body, marks = self._latest(address, own, site)
        chain = read(own)
        for held, mark in self._mark_of.items():
            if held != own:
                statements = read(held)
                self.reinterpreted |= {s.target for s in walk(statements) if isinstance(s, Load)}
                # A narrower store of 0 clears all of such an element.
                is_fragile = held in self._updates and held.size > own.size
                whole = self._latest(address, held, site)[0] if is_fragile else []
                chain = [If(apply("equal", marks, mark), [*whole, *statements], chain)]
        return [*body, *chain]

    def store(self, address: Address, own: Scalar, value: Expression, site: str) -> Body:
        """What goes with a store to the array of its own type."""
        is_nonzero, mark = cast(value, BOOL), self._mark_of[own]
        if self._updates:
            mark = apply("bit_or", mark, cast(is_nonzero, INT))
        body = [*self._marked(self._stores, address, own, mark, site)]
        for other, marks in self._updates.items():
            body += self._marked(marks, address, own, _UNMARKED, site)
            if other != own:
                array, zero = self._buffer.arrays[other], constant(0, other.type)
                clear = [Store(array, i, zero, site) for i in address.indices(own, other)]
                body.append(If(apply("not", is_nonzero), clear))
        return body

    def update(self, address: Address, own: Scalar, site: str) -> Body:
        """What goes before an atomic on the array of its own type."""
        loads, marks = self._marks_in([self._stores], address, own, site)
        is_zero = apply("not", cast(apply("bit_and", marks, _NONZERO), BOOL))
        is_own = apply("equal", apply("bit_and", marks, _TYPES), self._mark_of[own])
        complaint = (
            f"{site} has an atomic on {own.name} where {address.name} holds another type; "
            f"first store a {own.name} there, or zeros"
        )
        marking = self._marked(self._updates[own], address, own, self._mark_of[own], site)
        return [*loads, Require(apply("or", is_zero, is_own), complaint), *marking]

    def _marked(
        self, marks: Array, address: Address, scalar: Scalar, mark: Expression, site: str
    ) -> Body:
        indices = address.indices(scalar, self._part)
        return [Store(marks, i, cast(mark, marks.type), site) for i in indices]

    def _marks_in(
        self, arrays: Sequence[Array], address: Address, scalar: Scalar, site: str
    ) -> tuple[Body, Expression]:
        indices = address.indices(scalar, self._part)
        loads = [Load(Variable("mark", x.type), x, i, site) for x in arrays for i in indices]
        found = (cast(s.target, INT) for s in loads)
        return loads, functools.reduce(functools.partial(apply, "bit_or"), found, _UNMARKED)

    def _latest(self, address: Address, scalar: Scalar, site: str) -> tuple[Body, Expression]:
        """The mark of the one type that holds a number there, if any does."""
        stores, stored = self._marks_in([self._stores], address, scalar, site)
        updates, updated = self._marks_in(list(self._updates.values()), address, scalar, site)
        marks = apply("where", cast(updated, BOOL), updated, apply("bit_and", stored, _TYPES))
        others = apply("bit_and", marks, apply("subtract", marks, constant(1, INT)))
        complaint = (
            f"{site} reads one {scalar.name} of {address.name}, whose bytes were written as "
            "several types; write or read them as one"
        )
        return [*stores, *updates, Require(apply("not", cast(others, BOOL)), complaint)], marks
