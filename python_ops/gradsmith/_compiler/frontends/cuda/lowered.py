"""What reading CUDA source gives. It holds nothing of libclang, so the worker can send it."""

import dataclasses
from typing import Any

from gradsmith._compiler.formats import loops_v1
from gradsmith._compiler.loops.expressions import Variable
from gradsmith._compiler.loops.statements import Array, Program


@dataclasses.dataclass
class Lowered:
    name: str
    program: Program
    # For each pointer: a variable that the body reads, and that must tell whether it is not null.
    is_given: dict[Array, Variable]
    written: list[Array]

    def __reduce__(self) -> tuple[Any, ...]:
        """By way of the stored format, since `threadIdx` and the like are known by identity."""
        parameters = list(self.program.parameters)
        with_flags = Program([*parameters, *self.is_given.values()], self.program.body)
        written = list(map(parameters.index, self.written))
        return _received, (
            self.name,
            loops_v1.to_document(with_flags, {}, keep_names=True),
            len(parameters),
            written,
        )


def _received(name: str, document: Any, count: int, written: list[int]) -> Lowered:
    with_flags = loops_v1.from_document(document)
    parameters: Any = with_flags.parameters[:count]
    pointers = [x for x in parameters if isinstance(x, Array)]
    is_given: Any = dict(zip(pointers, with_flags.parameters[count:], strict=True))
    program = Program(parameters, with_flags.body)
    return Lowered(name, program, is_given, [parameters[i] for i in written])
