"""Lowers the functions that the prelude declares without a body."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith._compiler.frontends.cuda import bits, c_types, libclang
from gradsmith._compiler.frontends.cuda.bits import Scalar
from gradsmith._compiler.frontends.cuda.c_types import type_of
from gradsmith._compiler.frontends.cuda.libclang import CType, Cursor, children, kind
from gradsmith._compiler.frontends.cuda.meetings import MaskedBallot, MaskedShuffle
from gradsmith._compiler.frontends.cuda.operations import Operations
from gradsmith._compiler.frontends.cuda.places import Value, address_of, as_address
from gradsmith._compiler.frontends.cuda.pointers import Address
from gradsmith._compiler.frontends.cuda.refusals import Unsupported
from gradsmith._compiler.frontends.cuda.source import is_users
from gradsmith._compiler.loops.expressions import Expression, Variable, apply, cast, constant
from gradsmith._compiler.loops.operators import BOOL, INT, LIBRARY, LONG, UNSIGNED, UNSIGNED_LONG
from gradsmith._compiler.loops.statements import Barrier, Require, Vote

_ATOMICS = {
    **{f"atomic{x.title()}": x for x in ("add", "max", "min", "and", "or", "xor")},
    "atomicExch": "exchange",
    "atomicCAS": "compare_exchange",
}


def _typed(pointer: Cursor) -> Cursor:
    """As it was before it became a `void*`."""
    while kind(pointer) in ("UNEXPOSED_EXPR", "CSTYLE_CAST_EXPR") and (inner := children(pointer)):
        is_void = kind(c_types.pointee(type_of(pointer))) == "VOID"
        if not is_void or kind(type_of(inner[-1])) != "POINTER":
            break
        pointer = inner[-1]
    return pointer


class BuiltIns(Operations):
    # What each atomicAdd of a real returns, and where it stands.
    old_sums: dict[Variable, Any]

    def built_in(self, function: Cursor, arguments: Sequence[Cursor]) -> Value:
        name = function.spelling
        if (op := name if name in LIBRARY else name.removesuffix("f")) in LIBRARY:
            return self.builder.apply(op, *map(self.value, arguments))
        if name in _ATOMICS:
            return self._atomic(name, *arguments)
        handlers: dict[str, Callable[..., Value]] = {
            "__builtin_expect": lambda value, _: self.value(value),
            "__builtin_assume": lambda _: None,
            "__builtin_unreachable": lambda: None,
            "__syncthreads": lambda: self.builder.emit(Barrier()),
            "__syncthreads_count": self._vote,
            "__gs_ballot": self._ballot,
            "__gs_shuffle": self._shuffle,
            "__gs_assert": self._assert,
            "__gs_same_bits": lambda x: self._same_bits(x, function.result_type.get_canonical()),
            "memcpy": self._memcpy,
            "memset": self._memset,
        }
        if name not in handlers:
            trouble = "has no body in this source" if is_users(function) else "is not supported"
            owner = f"{function.semantic_parent.spelling}::" * (kind(function) == "CXX_METHOD")
            raise Unsupported(f"{owner}{name} {trouble}")
        return handlers[name](*arguments)

    def _assert(self, condition: Cursor) -> None:
        self.builder.emit(Require(self.condition(condition), f"the assertion on {self.site} fails"))

    def _vote(self, condition: Cursor) -> Variable:
        self.builder.emit(Vote(count := Variable("count", INT), self.condition(condition)))
        return count

    def _ballot(self, mask: Cursor, condition: Cursor) -> Variable:
        result, expected = Variable("ballot", UNSIGNED), self.value(mask)
        holds = self.condition(condition)
        self.builder.emit(MaskedBallot(result, holds, expected=expected, site=self.site))
        return result

    def _shuffle(self, mask: Cursor, value: Cursor, lanes: Cursor) -> Value:
        expected, given, distance = map(self.value, (mask, value, lanes))
        shuffle = functools.partial(MaskedShuffle, expected=expected, site=self.site)

        def shuffled(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(shuffled, x))
            if not isinstance(x, Expression):
                raise Unsupported("a pointer cannot be shuffled; shuffle an offset")
            wide = cast(x, INT) if x.type.itemsize < 4 else x
            self.builder.emit(shuffle(result := Variable("shuffled", wide.type), wide, distance))
            return cast(result, x.type)

        return shuffled(given)

    def _same_bits(self, value: Cursor, type: CType) -> Expression:
        return bits.joined(
            [self.value(value)], c_types.stored(type_of(value)), c_types.stored(type)
        )

    def _atomic(self, name: str, pointer: Cursor, *operands: Cursor) -> Variable:
        address, scalar = (
            as_address(self.value(pointer)),
            c_types.stored(c_types.pointee(type_of(pointer))),
        )
        if scalar.is_real and name != "atomicAdd":
            raise Unsupported(f"{name} takes integers. Of reals it has no gradient")
        if scalar.size < 4 and not scalar.is_real:
            raise Unsupported(f"{name} takes integers of 32 or 64 bits")
        old = self.storage.update(
            address, scalar, _ATOMICS[name], self.site, *map(self.value, operands)
        )
        if scalar.is_real:
            self.old_sums[old] = self.location
        return old

    def _bytes_at(self, pointer: Cursor) -> tuple[Address, list[Scalar]]:
        """A `void*` argument, and the kinds of number in what it pointed to before that."""
        pointee = c_types.pointee(type_of(pointer := _typed(pointer)))
        if any(map(c_types.is_held_as_pointer, c_types.leaf_types(pointee))):
            raise Unsupported("memcpy and memset take no pointers; assign them")
        return as_address(self.places.held(self.value(pointer))), c_types.scalars_in(pointee)

    def _each_word(
        self,
        size: Cursor,
        scalars: Sequence[list[Scalar]],
        addresses: Sequence[Address],
        move: Callable[..., None],
    ) -> None:
        """Calls move(word, *addresses) along so many bytes, in the widest steps that suit."""
        alike = {x for group in scalars for x in group}
        unit = max(min((x.size for x in group), default=1) for group in scalars)
        word = alike.pop() if len(alike) == 1 else Scalar.of(np.dtype(f"u{unit}"))
        if alike or any(not group for group in scalars):
            addresses = [self.storage.recast(x, word.size, self.site) for x in addresses]
        count = self.builder.held(cast(self.value(size), LONG))
        is_whole = apply("not", cast(apply("bit_and", count, constant(word.size - 1, LONG)), BOOL))
        self.builder.emit(Require(is_whole, f"{self.site} takes only a part of an element"))
        words = bits.shifted(count, 1 - word.size.bit_length())
        self.builder.count(words, lambda i: move(word, *(x.moved(i, word.size) for x in addresses)))

    def _memcpy(self, to: Cursor, source: Cursor, size: Cursor) -> Value:
        def move(word: Scalar, to: Address, source: Address) -> None:
            self.storage.store(to, word, self.storage.load(source, word, self.site), self.site)

        new, old = (c_types.pointee(type_of(_typed(x))) for x in (to, source))
        is_one_struct = c_types.is_struct(new) and new.get_declaration() == old.get_declaration()
        if is_one_struct and libclang.evaluated(size) == new.get_size():
            target, original = (self.target_of(self.value(_typed(x))) for x in (to, source))
            self.places.assign(target, original, new)
            return address_of(target)
        addresses, scalars = zip(*map(self._bytes_at, (to, source)), strict=True)
        self._each_word(size, scalars, addresses, move)
        return addresses[0].in_units(1)

    def _memset(self, to: Cursor, byte: Cursor, size: Cursor) -> Value:
        def move(word: Scalar, to: Address) -> None:
            self.storage.store(to, word, bits.from_bits(pattern, word), self.site)

        address, scalars = self._bytes_at(to)
        once = cast(cast(self.builder.held(self.value(byte)), np.dtype("u1")), UNSIGNED_LONG)
        pattern = apply("multiply", once, constant(0x0101_0101_0101_0101, UNSIGNED_LONG))
        self._each_word(size, [scalars], [address], move)
        return address.in_units(1)
