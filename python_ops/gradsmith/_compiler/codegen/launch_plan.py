"""From a call of loops to its executable. ops_cc/core/launcher.cc reads the plan."""

from collections.abc import Sequence

from gradsmith._compiler.codegen.executable import Executable, Plan
from gradsmith._compiler.codegen.threads.checked import Checked
from gradsmith._compiler.codegen.threads.cpu import OnCpu
from gradsmith._compiler.codegen.threads.gpu import OnGpu
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import Variable
from gradsmith._compiler.loops.launch import Binding, Launch
from gradsmith._compiler.loops.races import deciding
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Loop,
    Push,
    Statement,
    holds,
    waits,
    walk,
)


def _adds_reals_atomically(s: Statement) -> bool:
    if not isinstance(s, Accumulate):
        return False
    return s.atomic and s.array.space != "local" and s.array.type.kind == "f"


def executable(call: Call, wanted: Sequence[bool], cuda: bool) -> Executable:
    """A check for races is a second kernel in the same source, and its plan follows the first."""
    launch, kind = Launch.of(call, wanted, in_gangs=not cuda), OnGpu if cuda else OnCpu
    source = f'#include "{kind.header}"\n' + (writer := kind(launch)).definition()
    plan = _plan(writer, wanted)
    if launch.check:
        source += (writer := kind(launch.check)).definition("check_")
        plan += _plan(writer, [], decided_by=_deciding_inputs(launch.check))
    return Executable(plan, source, flags=("-fwrapv",))  # Integers wrap, as on a GPU.


def _deciding_inputs(check: Launch) -> list[int] | None:
    """The integers that settle its verdict together with the launch, unless data has a part."""
    names = deciding(check.body)
    given = {i: x for i, x in enumerate(check.call.program.parameters) if x in names}
    is_data = any(isinstance(x, Array) or x.type.kind == "f" for x in given.values())
    return None if is_data else list(given)


def _plan(writer: Checked, wanted: Sequence[bool], decided_by: list[int] | None = None) -> str:
    launch, call = writer.launch, writer.launch.call
    paged = writer.paged if isinstance(writer, OnCpu) else set()

    def use(binding: Binding) -> str:
        if binding.value in paged:
            return "summed" if binding.value in launch.only_summed else "summed_and_used"
        return "written" if binding.value in launch.written else "read"

    parameters, types = call.program.parameters, call.input_types
    plan = Plan(
        "launch",
        sizes_input=len(parameters),
        flat=tuple(call.flat),
        tape=holds(launch.body, Push),
        barriers=any(map(waits, launch.body)),
        loops=holds(launch.body, Loop),
        serial=launch.is_serial,
        decided_by=decided_by,
        scatters=any(map(_adds_reals_atomically, walk(launch.body))),
        local_bytes=writer.local_bytes if isinstance(writer, OnGpu) else 0,
    )
    likes = [None if isinstance(x, Variable) else i for i, x in enumerate(parameters)]
    likes += [len(parameters), *(call.results if call.sources else [])]
    for type, like in zip(types, likes, strict=True):
        plan.add("input", type=type.name, like=like)
    for like, is_wanted in zip(call.outputs, wanted, strict=False):
        plan.add("output", type=types[like].name, like=like, wanted=is_wanted)
    for x in writer.bindings:
        type = writer.buffer_type(x.value)
        plan.add(
            "buffer", type=type.name, like=x.like, source=x.source, output=x.output, use=use(x)
        )
    for array in launch.arrays_in("shared"):
        size = array.type.itemsize
        plan.add("shared", element_size=size, length=array.length or 0, unit=array.unit)
    for text in writer.sites:
        plan.add("site", text=text)
    return plan.text
