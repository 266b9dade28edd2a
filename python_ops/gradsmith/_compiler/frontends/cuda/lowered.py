"""What reading CUDA source gives. It holds nothing of libclang, so the worker can send it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias

from gradsmith._compiler.formats import loops_v1
from gradsmith._compiler.loops.expressions import Variable
from gradsmith._compiler.loops.statements import Array, Program

# What only a call can tell, by the name of a parameter: the length of a list, or a tensor's type.
Choices: TypeAlias = tuple[tuple[str, int | str], ...]


@dataclasses.dataclass
class Parameter:
    """One of the kernel's own, or a part of one."""

    name: str
    # "number" and "pointer" have no parts. An array is a "struct" too, and a "list" is a pointer to
    # pointers. An "accessor" is PyTorch's: a pointer and its sizes.
    form: str
    parts: dict[str, "Parameter"] = dataclasses.field(default_factory=dict)
    # Among the parameters of the loops.
    position: int = -1
    # The name of the dtype that the source declares, and of others for which it can be read anew.
    holds: str = ""
    also_takes: tuple[str, ...] = ()

    def leaves(self) -> Iterator["Parameter"]:
        if self.position >= 0:
            yield self
        for part in self.parts.values():
            yield from part.leaves()

    def pointers(self) -> Iterator["Parameter"]:
        """A list counts as one."""
        if self.form in ("pointer", "list"):
            yield self
        else:
            yield from (x for part in self.parts.values() for x in part.pointers())


@dataclasses.dataclass
class Lowered:
    name: str
    declared: list[Parameter]
    program: Program
    # For each pointer: a variable that the body reads, and that must tell whether it is not null.
    is_given: dict[Array, Variable]
    # The positions of the arrays that it writes.
    written: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        """By way of the stored format, since `threadIdx` and the like are known by identity."""
        parameters = self.program.parameters
        with_flags = Program([*parameters, *self.is_given.values()], self.program.body)
        document = loops_v1.to_document(with_flags, {}, keep_names=True)
        return _received, (self.name, self.declared, document, len(parameters), self.written)


def _received(name: str, declared: Any, document: Any, count: int, written: list[int]) -> Lowered:
    with_flags = loops_v1.from_document(document)
    parameters: Any = with_flags.parameters[:count]
    pointers = [x for x in parameters if isinstance(x, Array)]
    is_given: Any = dict(zip(pointers, with_flags.parameters[count:], strict=True))
    return Lowered(name, declared, Program(parameters, with_flags.body), is_given, written)
