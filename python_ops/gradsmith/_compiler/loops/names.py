"""Gives variables and arrays names that tell them apart."""

import itertools
from collections.abc import Callable, Iterable

from gradsmith._compiler.loops.expressions import Named


class Names:
    """The first to ask for a name gets it, and later ones get a number after it."""

    def __init__(self, reserved: Iterable[str] = (), spell: Callable[[str], str] = str) -> None:
        self._spell = spell
        self._given: dict[Named, str] = {}
        self._taken = set(reserved)
        self._numbers: dict[str, itertools.count[int]] = {}

    def fresh(self, wish: str) -> str:
        name = self._spell(wish)
        while name in self._taken:
            name = self._spell(f"{wish}_{next(self._numbers.setdefault(wish, itertools.count(2)))}")
        self._taken.add(name)
        return name

    def __getitem__(self, thing: Named) -> str:
        if thing not in self._given:
            self._given[thing] = self.fresh(thing.name)
        return self._given[thing]
