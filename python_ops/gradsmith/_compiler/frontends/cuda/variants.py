"""From what reading the source gives to the kernel that the op carries, for each kind of call."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from gradsmith._compiler import formats
from gradsmith._compiler.frontends.cuda.bits import for_doubles
from gradsmith._compiler.frontends.cuda.lowered import Lowered, Parameter
from gradsmith._compiler.kernels import Kernel, load
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import FALSE, TRUE, operands_of, substituted
from gradsmith._compiler.loops.operators import DOUBLE, FLOAT, ROUNDINGS
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import Array, Assign, Program, rewritten, with_expressions


class Variant:
    """A kernel has several only if its parameters leave something to the call."""

    def __init__(self, lowered: Lowered, outputs: Sequence[str], checks_gradients: bool) -> None:
        self.declared = lowered.declared
        self._lowered, self._checks_gradients = lowered, checks_gradients
        pointers = {x.name: x for parameter in self.declared for x in parameter.pointers()}
        # For each output: the position of its array or, if it is a list, those of its arrays.
        self.outputs = [_positions(pointers[name]) for name in outputs]
        self._kernels: dict[Any, Kernel] = {}

    def returned(self, given: Iterable[int]) -> list[int]:
        """The positions of the op's results, if these are the ones that are not null."""
        flat = (i for x in self.outputs for i in (x if isinstance(x, tuple) else [x]))
        return [i for i in flat if i in given]

    def kernel(self, *key: Any) -> Kernel:
        """For the arguments of `_specialized`."""
        if key not in self._kernels:
            self._kernels[key] = self._specialized(*key)
        return self._kernels[key]

    def _specialized(
        self,
        positions: Sequence[int],
        is_wide: bool,
        widened: Sequence[str],
        flat: Sequence[bool],
        check_races: bool,
    ) -> Kernel:
        program, is_given = self._lowered.program, self._lowered.is_given
        given = [program.parameters[i] for i in positions]
        # A null pointer is an array of no elements, so that any access through it is an overrun.
        nulls = {x: Array(x.name, x.type, "shared", 0) for x in is_given if x not in given}

        def without_nulls(statement: Any) -> list[Any]:
            fields = {x: getattr(statement, x, None) for x in ("array", "source")}
            changed = {field: nulls[array] for field, array in fields.items() if array in nulls}
            return [dataclasses.replace(statement, **changed)]

        def unrounded(x: Any) -> Any:
            return next((y for name in widened for y in operands_of(x, ROUNDINGS[name])), x)

        body = with_expressions(program.body, lambda x: substituted(x, unrounded))
        facts = [Assign(flag, FALSE if x in nulls else TRUE) for x, flag in is_given.items()]
        body = simplified(facts + rewritten(body, without_nulls), [], keep_accesses=True)
        if is_wide:
            body = with_expressions(body, lambda x: substituted(x, for_doubles))
        results = list(map(positions.index, self.returned(positions)))
        call = Call(Program(given, body), flat, results, (), check_races, self._checks_gradients)
        return load(formats.write_loops(call, {FLOAT: DOUBLE} if is_wide else {}))


def _positions(pointer: Parameter) -> int | tuple[int, ...]:
    if pointer.form == "pointer":
        return pointer.position
    return tuple(x.position for x in pointer.leaves() if x.form == "pointer")


def chosen_outputs(lowered: Lowered, outputs: str | Iterable[str] | None) -> list[str]:
    pointers = (x for parameter in lowered.declared for x in parameter.pointers())
    written = [x.name for x in pointers if any(y.position in lowered.written for y in x.leaves())]
    if outputs is None:
        return written
    is_several = isinstance(outputs, Iterable) and not isinstance(outputs, str)
    names: list[Any] = list(outputs) if is_several else [outputs]
    if not names or any(name not in written or names.count(name) > 1 for name in names):
        raise ValueError(
            f"outputs must name some of the pointers that the kernel writes, {written}, and "
            f"each once, not {names}"
        )
    return names
