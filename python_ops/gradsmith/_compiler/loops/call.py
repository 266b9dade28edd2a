"""What the op is asked to run: a program, or its gradient.

The gradient is derived anew wherever it runs, so models hold only the program. It has no gradient
kernel of its own either. If T(x, v) is the program's tangent along v, then for the upstream u,
<v, gradient(x, u)> = <u, T(x, v)>. So T and the gradient of T give the next order, and T is a
program like any other.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gradsmith._compiler.loops.expressions import Variable
from gradsmith._compiler.loops.operators import LONG, Type, storage_type
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import Program, written_by
from gradsmith._compiler.loops.tangent import tangent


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
    # Whether to look for races first.
    check_races: bool = False
    # Whether its gradients are to have `check_races`.
    checks_gradients: bool = False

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
        results = [self.results[i] for i in outputs]
        return Call(self.program, self.flat, results, sources, self.checks_gradients)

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
        checks = self.check_races or self.checks_gradients
        return Call(Program(program.parameters, body), self.flat, results, (), False, checks), moved
