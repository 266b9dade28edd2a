"""Runs the passes on a call. That gives the statements that finally run, and their memory.

A value is simplified, its short loops are unrolled, and its barriers are converged. A gradient is
then reversed, and simplified once more.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from gradsmith._compiler.loops.atomics import deciding_reals, in_turns, order_dependent
from gradsmith._compiler.loops.barriers import converged
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.costly import with_costly_named
from gradsmith._compiler.loops.expressions import FALSE, Variable, ordered
from gradsmith._compiler.loops.privacy import owners_of, privacy_of
from gradsmith._compiler.loops.races import race_check
from gradsmith._compiler.loops.reverse import reverse
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.sinking import with_loads_sunk
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Body,
    If,
    Program,
    Require,
    Statement,
    Store,
    arrays_of,
    loaded_by,
    reads_of,
    rewritten,
    walk,
    written_by,
)
from gradsmith._compiler.loops.sums import with_sums
from gradsmith._compiler.loops.unrolling import in_registers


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
    # Whether its blocks must run one after another.
    is_serial: bool = False
    # For a call that has `check_races`: what runs first, unless there can be no race.
    check: "Launch | None" = None

    @staticmethod
    def of(call: Call, wanted: Sequence[bool], in_gangs: bool = False) -> "Launch":
        """`in_gangs` is for the CPU, where neighbouring threads run in step."""
        outputs = {position: i for i, position in enumerate(call.outputs) if wanted[i]}
        plain, in_order = _plain(call, in_gangs), deciding_reals(call.program)
        body = converged(in_turns(plain, in_order, in_gangs))
        # On the CPU no result may depend on how many cores there are.
        ordering = order_dependent(body) if in_gangs else in_order
        parameters = enumerate(call.program.parameters)
        bindings = [
            Binding(x, i, i, None if call.sources else outputs.get(i)) for i, x in parameters
        ]
        value = Launch(call, body, bindings, any(x.space == "global" for x in ordering))
        launch = _gradient(value, plain, outputs, in_gangs) if call.sources else value
        return (
            dataclasses.replace(launch, check=_check(value, plain)) if call.check_races else launch
        )

    @functools.cached_property
    def arrays(self) -> list[Array]:
        return ordered(arrays_of(self.body))

    @functools.cached_property
    def used_bindings(self) -> list[Binding]:
        used = arrays_of(self.body) | reads_of(self.body)
        return [x for x in self.bindings if x.value in used or x.output is not None]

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
        """The summed arrays that nothing loads from, or stores to."""
        stored = {s.array for s in walk(self.body) if isinstance(s, Store)}
        return self.summed - stored - loaded_by(self.body)


def _plain(call: Call, in_gangs: bool) -> Body:
    """What one thread does, before anything makes it wait for others."""
    body = call.program.body
    if not call.sources:
        return in_registers(body, functools.partial(simplified, results=[], keep_accesses=True))
    results = [call.program.parameters[i] for i in call.results]
    body = in_registers(_trusting(body), functools.partial(simplified, results=results))
    return with_loads_sunk(with_costly_named(body)) if in_gangs else body


def _gradient(value: Launch, plain: Body, outputs: Mapping[int, int], in_gangs: bool) -> Launch:
    call, parameters = value.call, value.call.program.parameters
    sought = {parameters[i] for i in outputs}
    private, stored_once = privacy_of(Program(parameters, plain), call.flat, in_gangs)
    body, adjoints = reverse(Program(parameters, with_sums(value.body)), private, sought, in_gangs)
    # Nothing would see the zeros that these get, and without them they need no copy.
    unseen = stored_once - sought
    body = rewritten(body, lambda s: [] if type(s) is Store and s.array.primal in unseen else [s])

    upstreams = {position: len(parameters) + 1 + i for i, position in enumerate(call.results)}
    bindings = []
    for i, binding in enumerate(value.bindings):
        bindings.append(binding)
        if binding.value in adjoints:
            bindings.append(Binding(adjoints[binding.value], i, upstreams.get(i), outputs.get(i)))
    return Launch(call, with_loads_sunk(body) if in_gangs else body, bindings, value.is_serial)


def _check(value: Launch, plain: Body) -> Launch | None:
    call, parameters = value.call, value.call.program.parameters
    if not (body := race_check(value.body, owners_of(Program(parameters, plain), call.flat))):
        return None
    bindings = [dataclasses.replace(x, output=None) for x in value.bindings]
    for notes in ordered(x for x in arrays_of(body) if x.primal and x.space == "global"):
        bindings.append(Binding(notes, parameters.index(notes.primal), None, None))
    return Launch(call, body, bindings, value.is_serial)


def _trusting(body: Body) -> list[Statement]:
    """Without what the kernel requires, which was checked when its value was computed."""
    result: list[Statement] = []
    for s in body:
        if isinstance(s, If) and any(
            isinstance(x, Require) and x.condition == FALSE for x in s.otherwise
        ):
            result += _trusting(s.then)
        elif not isinstance(s, Require):
            result.append(s.with_bodies(_trusting))
    return result
