"""Lowers a whole kernel, and refuses what would give a wrong result or gradient."""

from collections.abc import Hashable, Mapping, Sequence

from gradsmith._compiler.frontends.cuda import libclang
from gradsmith._compiler.frontends.cuda.control import Control
from gradsmith._compiler.frontends.cuda.libclang import Cursor, name_of
from gradsmith._compiler.frontends.cuda.lowered import Choices, Lowered
from gradsmith._compiler.frontends.cuda.meetings import with_meetings
from gradsmith._compiler.frontends.cuda.moves import (
    Moves,
    has_bit_casts,
    losing_gradients,
    lost_gradients,
)
from gradsmith._compiler.frontends.cuda.parameters import Parameters
from gradsmith._compiler.frontends.cuda.reader import Frame
from gradsmith._compiler.frontends.cuda.refusals import Consequence, OverLimit
from gradsmith._compiler.frontends.cuda.source import Source
from gradsmith._compiler.loops.expressions import apply, cast, constant
from gradsmith._compiler.loops.operators import BOOL
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Atomic,
    Body,
    Load,
    Program,
    Require,
    Statement,
    loaded_by,
    read_anywhere,
    reads_of,
    rewritten,
    walk,
    written_by,
)

_NO_GRADIENT = "arithmetic on the bits of a real has no gradient, and a result needs one here"


def read(
    file: str,
    text: bytes,
    defines: Mapping[str, str],
    entry: str | None,
    template_args: Sequence[str],
    choices: Choices = (),
) -> Lowered:
    """Raises a ValueError that names the line and column of all that is not supported."""
    source, kernel = Source(file, text, defines).kernel(entry, template_args)
    in_memory: set[Hashable] = set()
    while True:
        lowering = _Lowering(source, frozenset(in_memory))
        try:
            with lowering.at(kernel):
                lowered = lowering.kernel(kernel, choices)
        except OverLimit as reason:
            raise source.error(lowering.location, str(reason)) from None
        if lowering.needing_memory:
            in_memory |= lowering.needing_memory
        elif lowered and not lowering.refusals:
            return lowered
        else:
            raise lowering.refusals.error(source.quoted)


class _Lowering(Control):
    def kernel(self, function: Cursor, choices: Choices) -> Lowered | None:
        frame, maker, declared = Frame(function), Parameters(self, choices), []
        for cursor in function.get_arguments():
            with self.going_on(), self.at(cursor):
                parameter, frame.places[libclang.identity(cursor)] = maker.declare(cursor)
                declared.append(parameter)
        with self.going_on():
            self.run(frame, self.body_of(function))
            if self.needing_memory:
                return None
            self.storage.settle()
            parameters, is_given = maker.settled()
            body = self._with_moves_followed(Program(parameters, self.builder.finished()))
            body = with_meetings(Program(parameters, body))
            needed = simplified(body, parameters)
            self._check(body, needed)
            changed = written_by(needed)
            if not (written := [i for i, x in enumerate(parameters) if x in changed]):
                raise Consequence("the kernel writes through none of its pointers")
            program = Program(parameters, _with_plain_sums(body, needed))
            return Lowered(name_of(function), declared, program, is_given, written)
        return None

    def _with_moves_followed(self, program: Program) -> Body:
        if not has_bit_casts(program.body):
            return program.body
        storage, locations = self.storage, self.builder.locations
        program = Program(program.parameters, Moves(program.body, locations).followed())
        integers = storage.integer_fields()
        beside_reals = (x for x in storage.overlays if any(y.is_real for y in x.arrays))
        overlaid = {array for buffer in beside_reals for array in buffer.arrays.values()}
        # Only the run tells whether these are ever loaded, so it is the run that refuses them.
        doubtful = set().union(*(x.reinterpreted for x in storage.overlays.values()))
        for s in lost_gradients(program, overlaid, integers | doubtful):
            self.refusals.add(locations[s] or self.location, _NO_GRADIENT)
        refused = doubtful and doubtful & losing_gradients(program, integers)

        def refusing(s: Statement) -> Body:
            if not isinstance(s, Load) or s.target not in refused:
                return [s]
            complaint = (
                f"{s.site} reads {s.source.name} as another type than it wrote: {_NO_GRADIENT}"
            )
            is_zero = apply("not", cast(s.target, BOOL))  # As when any type was used to clear it.
            return [s, Require(is_zero, complaint), Assign(s.target, constant(0, s.target.type))]

        return simplified(rewritten(program.body, refusing), program.parameters)

    def _check(self, body: Body, needed: Body) -> None:
        for old_sum in self.old_sums.keys() & reads_of(needed):
            self.refusals.add(
                self.old_sums[old_sum],
                "what atomicAdd returns for a real depends on the order of threads",
            )
        loaded, written = loaded_by(needed), written_by(body)
        for buffer in self.storage.buffers:
            arrays = buffer.arrays.items()
            if buffer.is_recast and buffer.space == "constant" and len(arrays) > 1:
                for scalar, array in arrays:
                    if array in loaded and array not in written:
                        self.refusals.add(
                            self._first_load_of(array),
                            f"{buffer.name} is read as {scalar.name}, but only other types are "
                            "written to it",
                        )

    def _first_load_of(self, array: Array) -> object:
        loads = (s for s in self.builder.locations if isinstance(s, Load) and s.source is array)
        return self.builder.locations.get(next(loads, None), self.location)


def _with_plain_sums(body: Body, needed: Body) -> Body:
    """Atomics that only add, and whose results nothing reads, can be collected in any order."""
    read = read_anywhere(needed)
    atomics = (s for s in walk(body) if isinstance(s, Atomic))
    others = {s.array for s in atomics if s.operation != "add" or s.target in read}

    def plain(s: Statement) -> Body:
        if isinstance(s, Atomic) and s.array not in others:
            return [Accumulate(s.array, s.index, s.value, s.site)]
        return [s]

    return rewritten(body, plain)
