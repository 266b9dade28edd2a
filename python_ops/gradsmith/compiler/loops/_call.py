"""What the op is asked to run: a program, or its gradient.

The gradient is derived anew wherever it runs, so models hold only the program. It has no gradient
kernel of its own either. If T(x, v) is the program's tangent along v, then for the upstream u,
<v, gradient(x, u)> = <u, T(x, v)>. So T and the gradient of T give the next order, and T is a
program like any other.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.compiler._format import MAX_CHARACTERS
from gradsmith.compiler.loops import _format
from gradsmith.compiler.loops._expressions import Variable
from gradsmith.compiler.loops._format import expect
from gradsmith.compiler.loops._operators import LONG, Type, storage_type
from gradsmith.compiler.loops._simplify import simplified
from gradsmith.compiler.loops._statements import Array, Program, written_by
from gradsmith.compiler.loops._tangent import tangent

VERSION = "loops 1"
_OPENING = b'{"version":"loops '


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The op's inputs are the parameters, the sizes of the launch, and any upstream gradients."""

    program: Program
    # For x, y and z of the grid and then of the block: whether the size is sure to be 1.
    flat: Sequence[bool]
    # The parameters whose final values are the outputs or, in a gradient, have an upstream.
    results: Sequence[int]
    # In a gradient: the parameters whose gradients are the outputs.
    sources: Sequence[int] = ()
    check_races: bool = False

    @property
    def outputs(self) -> Sequence[int]:
        """For each output, the input whose shape it has."""
        return self.sources or self.results

    @property
    def input_types(self) -> list[Type]:
        types = [storage_type(x.type, isinstance(x, Variable)) for x in self.program.parameters]
        return [*types, LONG, *(types[i] for i in self.results if self.sources)]

    def output_shapes(self, shapes: Sequence[Any]) -> list[Any]:
        if len(shapes) != len(self.input_types):
            raise ValueError(f"the loops take {len(self.input_types)} inputs, not {len(shapes)}")
        return [shapes[i] for i in self.outputs]

    def gradient(self, sources: Sequence[int], outputs: Sequence[int]) -> "Call":
        return Call(self.program, self.flat, [self.results[i] for i in outputs], sources)

    def tangent(self, moved: Sequence[int]) -> tuple["Call", list[int]]:
        """The call for the tangents of the results, and the parameters whose tangents it takes."""
        parameters = self.program.parameters
        changing = written_by(self.program.body) | {parameters[i] for i in self.results}
        moved = [
            i
            for i, x in enumerate(parameters)
            if i in moved or (x in changing and x.type.kind == "f")
        ]
        program = tangent(self.program, moved)
        results = [len(parameters) + moved.index(i) for i in self.results]
        body = simplified(program.body, [program.parameters[i] for i in results])
        return Call(Program(program.parameters, body), self.flat, results), moved

    def write(self, retyped: Mapping[Type, Type] | None = None) -> bytes:
        document = {
            "version": VERSION,
            **_format.to_document(self.program, retyped or {}),
            **{name: getattr(self, name) for name in ("flat", "results", "sources", "check_races")},
        }
        return json.dumps(document, separators=(",", ":")).encode()


def is_call(text: bytes) -> bool:
    """Otherwise it is the graph of a `gs.kernel`."""
    return text.startswith(_OPENING)


@functools.lru_cache(maxsize=256)
def read(text: bytes) -> Call:
    """Raises ValueError unless the text is a sound call."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the loops are longer than {MAX_CHARACTERS:,} characters")
    try:
        return _checked(json.loads(text))
    except (
        json.JSONDecodeError,
        UnicodeError,
        LookupError,
        TypeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise ValueError(f"the loops are damaged ({error!r:.100})") from None


def _checked(document: Any) -> Call:
    if document["version"] != VERSION:
        raise ValueError(
            f"the kernel has the format {document['version']!r:.20}, and this Gradsmith reads "
            f"{VERSION!r}; upgrade it"
        )
    program = _format.from_document(document)
    call = Call(program, *(document[key] for key in ("flat", "results", "sources", "check_races")))
    expect([type(x) for x in [*call.flat, call.check_races]] == [bool] * 7, "true or false")
    parameters = program.parameters
    for positions in (call.results, call.sources):
        valid = {i for i in positions if type(i) is int and 0 <= i < len(parameters)}
        expect(type(positions) is list and len(valid) == len(positions), "distinct parameters")
    expect(all(isinstance(parameters[i], Array) for i in call.results), "arrays as results")
    if call.sources:
        reals = all(parameters[i].type.kind == "f" for i in [*call.results, *call.sources])
        expect(reals and not call.check_races, "a gradient of real numbers")
    return call
