"""From a call to source code, and to the plan by which the native runtime launches that code."""

from collections.abc import Sequence

from gradsmith.compiler._plan import Code, flattened
from gradsmith.compiler._primitives import DTYPES
from gradsmith.compiler.loops._call import Call
from gradsmith.compiler.loops._cpu import OnCpu, RaceCheck
from gradsmith.compiler.loops._expressions import Variable
from gradsmith.compiler.loops._gpu import OnGpu
from gradsmith.compiler.loops._kernel import Binding, Kernel
from gradsmith.compiler.loops._statements import Barrier, Loop, Push, holds

# Integers wrap, as they do on a GPU.
FLAGS = ("-fwrapv",)


def generate(call: Call, wanted: Sequence[bool], cuda: bool) -> Code:
    """The plan is a line of integers, as Launcher's constructor reads them, and a line a site."""
    if cuda and call.check_races:
        raise ValueError("races can be checked only on the CPU")
    kernel = Kernel.of(call, wanted)
    writer = (OnGpu if cuda else RaceCheck if call.check_races else OnCpu)(kernel)
    source = writer.source()
    paged = writer.paged if isinstance(writer, OnCpu) else set()

    def use(binding: Binding) -> int:
        """In the order of Launcher::Use."""
        if binding.value in paged:
            return 2 if binding.value in kernel.only_summed else 3
        return int(binding.value in kernel.written)

    parameters, types = call.program.parameters, [DTYPES.index(t.name) for t in call.input_types]
    shapes = [-1 if isinstance(x, Variable) else i for i, x in enumerate(parameters)]
    shapes += [len(parameters), *(call.results if call.sources else [])]
    plan = (
        list(zip(types, shapes, strict=True)),
        len(parameters),
        tuple(call.flat),
        [
            (types[i], i if is_wanted else -1)
            for i, is_wanted in zip(call.outputs, wanted, strict=True)
        ],
        [
            (
                DTYPES.index(writer.buffer_type(x.value).name),
                x.like,
                *(-1 if number is None else number for number in (x.source, x.output)),
                use(x),
            )
            for x in writer.bindings
        ],
        [(x.type.itemsize, x.length or 0, x.unit) for x in kernel.arrays_in("shared")],
        *(holds(kernel.body, kind) for kind in (Push, Barrier, Loop)),
        call.check_races,
    )
    numbers = " ".join(map(str, flattened(plan)))
    return Code("\n".join([f"launch {numbers}", *writer.sites]), source)
