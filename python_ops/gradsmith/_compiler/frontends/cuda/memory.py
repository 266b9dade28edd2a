"""Makes buffers, and turns the accesses to them into loads and stores of arrays.

The source may reach a buffer as any type, and an array of the loops has one. So this waits until
all accesses are known.

- A tensor has its own type, and other types go through its bits.
- So does a local or shared buffer that is reached as several types. It holds the narrowest.
- Any other buffer gets an array for each type. So does shared memory that people cut up by type,
  as they do with `extern __shared__` and with bytes, and `overlays.py` ties those together.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradsmith._compiler.frontends.cuda import bits
from gradsmith._compiler.frontends.cuda.bits import Scalar
from gradsmith._compiler.frontends.cuda.builder import Builder
from gradsmith._compiler.frontends.cuda.c_types import POINTER_SIZE
from gradsmith._compiler.frontends.cuda.overlays import Overlay
from gradsmith._compiler.frontends.cuda.pointers import Address, Buffer, Targets
from gradsmith._compiler.frontends.cuda.refusals import OverLimit, Unsupported
from gradsmith._compiler.loops.expressions import (
    FALSE,
    Expression,
    Variable,
    apply,
    cast,
    constant,
)
from gradsmith._compiler.loops.operators import BOOL, INT, LONG
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Atomic,
    Barrier,
    Body,
    Declare,
    If,
    Load,
    Require,
    Store,
)

# For all buffers of one kind together.
MAX_ELEMENTS = {"local": 16_384, "shared": 65_536, "constant": 16_384}

# The two halves of a pointer that lies in memory.
_POINTER = _WHICH, _OFFSET = (
    Scalar("array", INT, POINTER_SIZE),
    Scalar("offset", LONG, POINTER_SIZE),
)

# Gives the statements for one array, and the type that it holds.
_Maker: TypeAlias = Callable[[Array, Scalar], Body]


class Storage:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.buffers: list[Buffer] = []
        self._elements: collections.Counter[str] = collections.Counter()
        self._accesses: list[tuple[Targets, Scalar]] = []
        self._recast: list[Targets] = []
        self._loaded: list[tuple[Variable, Scalar, Targets]] = []
        self._stored: list[tuple[Targets, Scalar]] = []
        self._updated: list[tuple[Targets, Scalar]] = []
        self.overlays: dict[Buffer, Overlay] = {}
        # Where pointers were stored to or loaded from, and what those point into.
        self._stored_pointers: list[tuple[Targets, Targets]] = []
        self._loaded_pointers: list[tuple[Targets, Targets]] = []
        self._dynamic_shared: Buffer | None = None

    def new(self, name: str, space: str, size: int | None, unit: int) -> Address:
        """The start of a new buffer."""
        self._elements[space] += (size or 0) // unit
        if self._elements[space] > MAX_ELEMENTS.get(space, 0):
            raise OverLimit(f"{space} arrays may have {MAX_ELEMENTS[space]:,} elements in all")
        self.buffers.append(buffer := Buffer(name, space, len(self.buffers), size))
        if space == "local":
            self._builder.emit(lambda: list(map(Declare, buffer.arrays.values())))
        return _start_of(buffer, unit)

    def dynamic_shared(self, name: str, unit: int) -> Address:
        """All `extern __shared__` arrays are the same buffer."""
        if not self._dynamic_shared:
            (self._dynamic_shared,) = self.new(name, "shared", None, unit).targets.buffers()
            self._dynamic_shared.is_recast = True
        return _start_of(self._dynamic_shared, unit)

    def recast(self, address: Address, unit: int, site: str) -> Address:
        """As a pointer to another type."""
        self._recast.append(address.targets)
        if unit > address.unit:
            is_aligned = apply("not", cast(address.past(unit), BOOL))
            complaint = f"{site} casts {address.name} to a type that it is not aligned for"
            self._builder.emit(Require(is_aligned, complaint))
        return address.in_units(unit)

    def load(self, address: Address, scalar: Scalar, site: str) -> Variable:
        target = self._builder.temporary(f"{address.name}_value", scalar.type)

        def make(array: Array, held: Scalar) -> Body:
            indices = address.indices(scalar, held)
            if held == scalar:
                return [Load(target, array, indices[0], site)]
            parts: Any = [Variable(f"{array.name}_value", array.type) for _ in indices]
            loads = [Load(x, array, i, site) for x, i in zip(parts, indices, strict=True)]
            if held.size <= scalar.size:
                return [*loads, Assign(target, bits.joined(parts, held, scalar))]
            value, *others = bits.split(parts[0], held, scalar)
            place = address.in_units(scalar.size).past(held.size)
            for i, other in enumerate(others, 1):
                is_this = apply("equal", place, constant(i, place.type))
                value = apply("where", is_this, other, value)
            return [*loads, Assign(target, value)]

        def overlaid(buffer: Buffer, held: Scalar) -> Body:
            return self.overlays[buffer].load(
                address, held, site, lambda x: make(buffer.arrays[x], x)
            )

        self._access(address, scalar, site, make, overlaid)
        self._loaded.append((target, scalar, address.targets))
        return target

    def integer_fields(self) -> set[Variable]:
        """What was loaded as an integer from a struct that has one, beside its reals."""

        def is_field(scalar: Scalar, buffer: Buffer) -> bool:
            return len(buffer.declared) > 1 and scalar in buffer.declared and not scalar.is_real

        return {
            x for x, scalar, at in self._loaded if any(is_field(scalar, b) for b in at.buffers())
        }

    def store(self, address: Address, scalar: Scalar, value: Expression, site: str) -> None:
        def make(array: Array, held: Scalar) -> Body:
            if array.space == "constant":
                raise Unsupported(f"{array.name} is constant, and cannot be written to")
            if held.size > scalar.size:
                raise Unsupported(f"{array.name} holds {held.name}, and takes no {scalar.name}")
            parts = [value] if held == scalar else bits.split(value, scalar, held)
            indices = address.indices(scalar, held)
            return [Store(array, i, part, site) for i, part in zip(indices, parts, strict=True)]

        def overlaid(buffer: Buffer, held: Scalar) -> Body:
            marking = self.overlays[buffer].store(address, held, value, site)
            return [*make(buffer.arrays[held], held), *marking]

        self._access(address, scalar, site, make, overlaid)
        self._stored.append((address.targets, scalar))

    def update(
        self, address: Address, scalar: Scalar, operation: str, site: str, *operands: Expression
    ) -> Variable:
        """An atomic, which gives the old value. A comparing one has the expected value first."""
        old = self._builder.temporary("old", scalar.type)
        self._updated.append((address.targets, scalar))

        def make(array: Array, held: Scalar) -> Body:
            if held.is_real and not scalar.is_real:
                raise Unsupported(
                    f"{array.name} holds reals, and arithmetic on the bits of a real has no "
                    "gradient, in an atomic either"
                )
            is_alike = _kind_of(held) == _kind_of(scalar) and operation not in ("max", "min")
            if held != scalar and not is_alike:
                raise Unsupported(
                    f"{array.name} holds {held.name}, and takes no atomic on {scalar.name}"
                )
            (index,) = address.indices(scalar, held)
            expected, value = cast(operands[0], held.type), cast(operands[-1], held.type)
            if held.is_real or array.space == "local":
                if operation != "add":
                    raise Unsupported("an atomic takes global or shared memory")
                return [Accumulate(array, index, value, site)]
            found = Variable("old", held.type)
            return [
                Atomic(found, operation, array, index, value, expected, site),
                Assign(old, cast(found, old.type)),
            ]

        def overlaid(buffer: Buffer, held: Scalar) -> Body:
            marking = self.overlays[buffer].update(address, held, site)
            return [*marking, *make(buffer.arrays[held], held)]

        self._access(address, scalar, site, make, overlaid)
        return old

    def keep_in_step(self, address: Address) -> None:
        """Stands on both sides of a volatile store, since such code relies on a warp's lockstep."""
        self._builder.emit(
            lambda: [Barrier()] * any(x.space != "local" for x in address.targets.buffers())
        )

    def load_pointer(self, address: Address, unit: int, site: str) -> Address:
        self._loaded_pointers.append((address.targets, targets := Targets([])))
        which, offset = (self.load(address, half, site) for half in _POINTER)
        return Address(targets, which, offset, unit, address.name)

    def store_pointer(self, address: Address, pointer: Address, site: str) -> None:
        self._stored_pointers.append((address.targets, pointer.targets))
        self.store(address, _WHICH, pointer.which, site)
        self.store(address, _OFFSET, cast(pointer.offset, LONG), site)

    def settle(self) -> None:
        """Gives each buffer its arrays, once all accesses are known."""
        is_settled = False
        while not is_settled:
            is_settled = True
            pairs = itertools.product(self._loaded_pointers, self._stored_pointers)
            for (source, loaded), (place, stored) in pairs:
                if stored not in loaded.members and source.known() & place.known() - {None}:
                    loaded.members.append(stored)
                    is_settled = False
        for buffer in Targets([*self._recast]).buffers():
            buffer.is_recast = True
        used, written = _by_buffer(self._accesses), _by_buffer(self._stored + self._updated)
        updated = _by_buffer(self._updated)
        for buffer in self.buffers:
            kinds = [_kinds(x[buffer]) for x in (written, updated)]
            buffer.takes_atomics = bool(updated[buffer])
            _give_arrays(buffer, used[buffer], kinds[0])
            if buffer.space == "shared" and buffer.is_recast and not buffer.home and kinds[0]:
                views: Any = ([_view_for(buffer, x) for x in scalars] for scalars in kinds)
                self.overlays[buffer] = Overlay(buffer, *views)

    def _access(
        self,
        address: Address,
        scalar: Scalar,
        site: str,
        make: _Maker,
        overlaid: Callable[[Buffer, Scalar], Body],
    ) -> None:
        def within(buffer: Buffer) -> Body:
            held = _view_for(buffer, scalar) or buffer.home
            if not held or (held != scalar and scalar in _POINTER):
                raise Unsupported(f"{buffer.name} is a tensor, which cannot hold pointers")
            if buffer in self.overlays and scalar not in _POINTER:
                return overlaid(buffer, held)
            return make(buffer.arrays[held], held)

        self._accesses.append((address.targets, scalar))
        self._builder.emit(functools.partial(_chain, address, site, within))


def _by_buffer(accesses: list[tuple[Targets, Scalar]]) -> dict[Buffer, list[Scalar]]:
    found: dict[Buffer, list[Scalar]] = collections.defaultdict(list)
    for targets, scalar in dict.fromkeys(accesses):
        for buffer in targets.buffers():
            found[buffer] += [scalar] * (scalar not in found[buffer])
    return found


def _kinds(scalars: list[Scalar]) -> list[Scalar]:
    """One number of each kind that needs an array."""
    return list({_kind_of(x): x for x in scalars if x not in _POINTER}.values())


def _start_of(buffer: Buffer, unit: int) -> Address:
    which, is_near = constant(buffer.number, INT), buffer.space != "global"
    return Address(Targets([buffer]), which, constant(0, INT), unit, buffer.name, is_near)


def usual_scalar(scalars: Sequence[Scalar]) -> Scalar | None:
    """What holds all of these, so that none is only a part of an element."""
    return min(scalars, key=lambda x: (x.size, not x.is_real), default=None)


def _is_cut_up(shared: Buffer, used: list[Scalar]) -> bool:
    """Whether its parts each serve for another type, and would suffer from going through bits."""
    if shared.size and len(shared.declared) == 1 and shared.declared[0].size > 1:
        return False
    is_even = len(shared.declared) > 1 and len({x.size for x in used}) == 1
    return shared.takes_atomics or (any(x.is_real for x in used) and not is_even)


def _give_arrays(buffer: Buffer, used: list[Scalar], written: list[Scalar]) -> None:
    numbers = [x for x in used if x not in _POINTER]
    if buffer.space == "global" and not buffer.home:
        buffer.home = usual_scalar(numbers) or Scalar.of(INT)
    elif buffer.space == "local" and buffer.is_recast and numbers:
        # Integers first: reals keep their gradients in those, and integers lose nothing.
        buffer.home = min(numbers, key=lambda x: (x.size, x.is_real))
    elif buffer.space == "shared" and buffer.is_recast and not _is_cut_up(buffer, numbers):
        buffer.home = usual_scalar(numbers)
    elif buffer.space == "shared" and buffer.is_recast and len(written) == 1:
        (buffer.home,) = written
    held = [buffer.home] if buffer.home else numbers
    for scalar in held + [x for x in used if x not in numbers and buffer.space != "global"]:
        if _view_for(buffer, scalar):
            continue
        array = buffer.arrays[scalar] = buffer.array_of(scalar, buffer.name)
        if buffer.space == "constant":
            given = (buffer.values.get(i * scalar.size) for i in range(array.length or 0))
            array.values = tuple(
                constant(x.value if x and x.type == scalar.type else 0, scalar.type).value
                for x in given
            )


def _kind_of(x: Scalar) -> Scalar | int:
    """Integers of one size share an array, whatever their signs."""
    return x.size if x.type.kind in "iu" and x not in _POINTER else x


def _view_for(buffer: Buffer, scalar: Scalar) -> Scalar | None:
    return next((x for x in buffer.arrays if _kind_of(x) == _kind_of(scalar)), None)


def _chain(address: Address, site: str, within: Callable[[Buffer], Body]) -> Body:
    buffers = address.targets.buffers()
    if len(buffers) == len(address.targets.known()) == 1:
        return within(buffers[0])
    chain: Body = [Require(FALSE, f"{site} uses {address.name}, which is a null pointer")]
    for buffer in reversed(buffers):
        is_this = apply("equal", address.which, constant(buffer.number, INT))
        chain = [If(is_this, within(buffer), chain)]
    return chain
