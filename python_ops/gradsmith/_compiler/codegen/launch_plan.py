"""From a call of loops to its executable. ops_cc/core/launcher.cc reads the plan."""

from collections.abc import Sequence

from gradsmith._compiler.codegen.executable import Executable, Plan
from gradsmith._compiler.codegen.threads.cpu import OnCpu
from gradsmith._compiler.codegen.threads.gpu import OnGpu
from gradsmith._compiler.codegen.threads.races import RaceCheck, WithRaceCheck
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import Variable
from gradsmith._compiler.loops.launch import Binding, Launch
from gradsmith._compiler.loops.statements import (
    Accumulate,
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


def _race_check(suspect: Launch | None) -> str:
    """The blocks that a gradient looks through."""
    return "none" if not suspect else "all" if suspect.stores_by_data else "sample"


def executable(call: Call, wanted: Sequence[bool], cuda: bool) -> Executable:
    only_checks = call.check_races and not call.sources
    if cuda and only_checks:
        raise ValueError("races can be checked only on the CPU")
    launch = Launch.of(call, wanted, in_gangs=not cuda)
    on_cpu = RaceCheck if only_checks else WithRaceCheck if launch.suspect else OnCpu
    writer = (OnGpu if cuda else on_cpu)(launch)
    source = writer.source()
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
        serial=only_checks or launch.is_serial,
        race_check=_race_check(launch.suspect),
        scatters=any(map(_adds_reals_atomically, walk(launch.body))),
        local_bytes=writer.local_bytes if isinstance(writer, OnGpu) else 0,
    )
    likes = [None if isinstance(x, Variable) else i for i, x in enumerate(parameters)]
    likes += [len(parameters), *(call.results if call.sources else [])]
    for type, like in zip(types, likes, strict=True):
        plan.add("input", type=type.name, like=like)
    for like, is_wanted in zip(call.outputs, wanted, strict=True):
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
    return Executable(plan.text, source, flags=("-fwrapv",))  # Integers wrap, as on a GPU.
