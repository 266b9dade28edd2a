"""The adjoint of each simple statement. `reverse.py` sees to it that it finds the values it reads.

a = b * c       ->      d_b = d_b + up(d_a, c)
                        d_c = d_c + up(d_a, b)
                        d_a = 0.0
"""

import dataclasses
from collections.abc import Set
from typing import Any

from gradsmith._compiler.loops.derivatives import is_active, partials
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
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Barrier,
    Load,
    Shuffle,
    Statement,
    Store,
    Take,
    Unshuffle,
    array_in,
    increment,
)


class Adjoints:
    """`private` has the loads of elements that no other thread loads, and likewise the stores."""

    def __init__(self, private: Set[Load | Store]) -> None:
        self._private = private
        self._adjoints: dict[Named, Any] = {}

    def adjoint(self, x: Variable | Array) -> Any:
        if x not in self._adjoints:
            name = f"d_{x.name}"
            self._adjoints[x] = (
                dataclasses.replace(x.like(name), primal=x)
                if isinstance(x, Array)
                else Variable(name, x.type)
            )
        return self._adjoints[x]

    def cleared(self, x: Variable) -> Assign:
        return Assign(self.adjoint(x), constant(0, x.type))

    def is_shared(self, s: Load | Store) -> bool:
        return array_in(s).space != "local" and s not in self._private

    def of(self, s: Statement) -> list[Statement]:
        if isinstance(s, Store | Accumulate):
            return self._of_write(s)
        if isinstance(s, Load) and is_active(s.target):
            return self._of_load(s)
        if isinstance(s, Assign) and is_active(s.target):
            return self._of_assignment(s)
        if isinstance(s, Shuffle) and is_active(s.target):
            return self._of_shuffle(s)
        return [Barrier()] if isinstance(s, Barrier) else []

    def _of_load(self, load: Load) -> list[Statement]:
        if load.source.space == "constant":
            return [self.cleared(load.target)]
        array, share = self.adjoint(load.source), self.adjoint(load.target)
        added = Accumulate(array, load.index, share, load.site, atomic=self.is_shared(load))
        return [added, self.cleared(load.target)]

    def _of_write(self, s: Store | Accumulate) -> list[Statement]:
        if s.array.type.kind != "f":
            return []
        array = self.adjoint(s.array)
        upstream = Variable(f"{array.name}_value", array.type)
        taken: list[Statement] = [Load(upstream, array, s.index, s.site)]
        if isinstance(s, Store) and self.is_shared(s):
            taken = [Take(upstream, array, s.index, s.site)]
        elif isinstance(s, Store):
            taken.append(Store(array, s.index, constant(0, array.type), s.site))
        return taken + self._spread(s.value, upstream)

    def _of_shuffle(self, s: Shuffle) -> list[Statement]:
        adjoint = self.adjoint(s.target)
        returned = Variable(f"{adjoint.name}_returned", adjoint.type)
        # At one distance for all, lanes swap in pairs.
        back = Shuffle if isinstance(s.distance, Constant) else Unshuffle
        sent = back(returned, adjoint, s.distance)
        return [sent, self.cleared(s.target), *self._spread(s.value, returned)]

    def _of_assignment(self, s: Assign) -> list[Statement]:
        adjoint = self.adjoint(s.target)
        if added := increment(s):
            return self._spread(added, adjoint)
        if s.target not in s.value.variables:
            return [*self._spread(s.value, adjoint), self.cleared(s.target)]
        upstream = Variable(f"{adjoint.name}_new", adjoint.type)
        return [Assign(upstream, adjoint), self.cleared(s.target), *self._spread(s.value, upstream)]

    def _spread(self, x: Expression, upstream: Expression) -> list[Statement]:
        """Adds to the adjoint of each variable in x."""
        if not is_active(x):
            return []
        if isinstance(x, Variable):
            return [Assign(self.adjoint(x), apply("add", self.adjoint(x), upstream))]
        assert isinstance(x, Apply)
        result: list[Statement] = []
        operands = partials(x)
        if len(operands) > 1 and upstream.size > 2:
            shared = Variable("d", x.type)
            result, upstream = [Assign(shared, upstream)], shared
        for operand, times_derivative in operands:
            result += self._spread(operand, cast(times_derivative(upstream), operand.type))
        return result
