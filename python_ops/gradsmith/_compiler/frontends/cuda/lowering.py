"""Lowers a whole kernel, and refuses what would give a wrong result or gradient."""

from collections.abc import Hashable, Mapping, Sequence

from gradsmith._compiler.frontends.cuda import libclang
from gradsmith._compiler.frontends.cuda.control import Control
from gradsmith._compiler.frontends.cuda.libclang import Cursor, name_of
from gradsmith._compiler.frontends.cuda.lowered import Choices, Lowered
from gradsmith._compiler.frontends.cuda.moves import Moves, has_bit_casts, lost_gradients
from gradsmith._compiler.frontends.cuda.parameters import Parameters
from gradsmith._compiler.frontends.cuda.reader import Frame
from gradsmith._compiler.frontends.cuda.refusals import Consequence, OverLimit
from gradsmith._compiler.frontends.cuda.source import Source
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Atomic,
    Body,
    Load,
    Program,
    Statement,
    loaded_by,
    read_anywhere,
    reads_of,
    rewritten,
    walk,
    written_by,
)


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
            needed = simplified(body, parameters)
            self._check(body, needed)
            changed = written_by(needed)
            if not (written := [i for i, x in enumerate(parameters) if x in changed]):
                raise Consequence("the kernel writes through none of its pointers")
            program = Program(parameters, _with_plain_sums(body, needed))
            return Lowered(name_of(function), declared, program, is_given, written)
        return None

    def _with_moves_followed(self, program: Program) -> Body:
        shared = (x.arrays for x in self.storage.buffers if x.space == "shared")
        views = {array: arrays for arrays in shared for array in arrays.values()}
        if not has_bit_casts(program.body) and all(len(x) == 1 for x in views.values()):
            return program.body
        locations = self.builder.locations
        body = Moves(program.body, views, locations).followed()
        integers = self.storage.integer_fields()
        overlaid = {x for x, others in views.items() if any(y.is_real for y in others)}
        for s in lost_gradients(Program(program.parameters, body), overlaid, integers):
            self.refusals.add(
                locations[s] or self.location,
                "arithmetic on the bits of a real has no gradient, and a result needs one here",
            )
        return simplified(body, program.parameters) if has_bit_casts(program.body) else body

    def _check(self, body: Body, needed: Body) -> None:
        for old_sum in self.old_sums.keys() & reads_of(needed):
            self.refusals.add(
                self.old_sums[old_sum],
                "what atomicAdd returns for a real depends on the order of threads",
            )
        loaded, written = loaded_by(needed), written_by(body)
        for buffer in self.storage.buffers:
            arrays = buffer.arrays.items()
            if buffer.is_recast and buffer.space in ("shared", "constant") and len(arrays) > 1:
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
