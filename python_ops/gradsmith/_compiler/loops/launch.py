"""Runs the passes on a call. That gives the statements that finally run, and their memory.

A value is simplified, and its barriers are converged. A gradient is then reversed, and simplified
once more.
"""

import dataclasses
import functools
from collections.abc import Sequence

from gradsmith._compiler.loops.barriers import converged
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import Variable, ordered
from gradsmith._compiler.loops.privacy import privacy_of
from gradsmith._compiler.loops.reverse import reverse
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Body,
    Program,
    Require,
    Store,
    arrays_of,
    loaded_by,
    rewritten,
    walk,
    written_by,
)


@dataclasses.dataclass(frozen=True)
class Binding:
    """Ties a parameter, or its gradient, to the inputs and outputs of the op."""

    value: Variable | Array
    # The input whose shape it has, and that whose values it starts with, if not with zeros.
    like: int
    source: int | None
    output: int | None


@dataclasses.dataclass(frozen=True)
class Launch:
    call: Call
    body: Body
    bindings: Sequence[Binding]

    @staticmethod
    def of(call: Call, wanted: Sequence[bool]) -> "Launch":
        outputs = {position: i for i, position in enumerate(call.outputs) if wanted[i]}
        parameters, body = call.program.parameters, call.program.body
        if not call.sources:
            bindings = [Binding(x, i, i, outputs.get(i)) for i, x in enumerate(parameters)]
            return Launch(call, converged(simplified(body, [], keep_accesses=True)), bindings)

        # What a kernel requires was checked when its value was computed.
        body = rewritten(body, lambda s: [] if isinstance(s, Require) else [s])
        program = Program(
            parameters, converged(simplified(body, [parameters[i] for i in call.results]))
        )
        private_loads, stored_once = privacy_of(program, call.flat)
        body, gradients = reverse(program, private_loads)
        # Nothing would see the zeros that these get, and without them they need no copy.
        unseen = stored_once - {parameters[i] for i in outputs}
        body = rewritten(
            body, lambda s: [] if type(s) is Store and s.array.primal in unseen else [s]
        )
        upstreams = {position: len(parameters) + 1 + i for i, position in enumerate(call.results)}
        bindings = []
        for i, x in enumerate(parameters):
            bindings.append(Binding(x, i, i, None))
            if x in gradients:
                bindings.append(Binding(gradients[x], i, upstreams.get(i), outputs.get(i)))
        return Launch(call, simplified(body, [gradients[parameters[i]] for i in outputs]), bindings)

    @functools.cached_property
    def arrays(self) -> list[Array]:
        return ordered(arrays_of(self.body))

    def arrays_in(self, space: str) -> list[Array]:
        return [array for array in self.arrays if array.space == space]

    @functools.cached_property
    def written(self) -> set[Array]:
        return written_by(self.body)

    @functools.cached_property
    def summed(self) -> set[Array]:
        """The global arrays to which several blocks may add."""
        sums = (s for s in walk(self.body) if isinstance(s, Accumulate) and s.atomic)
        return {s.array for s in sums if s.array.space == "global"}

    @functools.cached_property
    def only_summed(self) -> set[Array]:
        """Those of them that nothing loads from, or stores to."""
        stored = {s.array for s in walk(self.body) if isinstance(s, Store)}
        return self.summed - stored - loaded_by(self.body)
