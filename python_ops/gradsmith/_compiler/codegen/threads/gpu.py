"""The CUDA that the op runs. Its support is in ops_cc/loops/threads_cuda.h."""

from gradsmith._compiler.codegen.threads.checked import Checked
from gradsmith._compiler.codegen.threads.writer import Printed
from gradsmith._compiler.loops.expressions import Apply, Expression, Named, Variable
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.operators import C_TYPES, DOUBLE, Type
from gradsmith._compiler.loops.statements import (
    Access,
    Accumulate,
    Array,
    Assign,
    Claim,
    Push,
    Require,
    array_in,
    holds,
)

# What CUDA has set aside for each thread anyway. For more it would take gigabytes of the card.
_STACK_BYTES = 1024
_WRAPPING = ("add", "subtract", "multiply", "negative", "shift_left")


def _bytes_of(array: Array) -> int:
    """In whole words of 8, so that the next array is aligned."""
    return -(-(array.length or 0) * array.type.itemsize // 8) * 8


class OnGpu(Checked):
    header = "loops/threads_cuda.h"

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        # Where each local array that the stack has no room for starts, and the bytes of them all.
        self._offsets: dict[Array, int] = {}
        self.local_bytes = on_stack = 0
        for array in sorted(launch.arrays_in("local"), key=_bytes_of):
            on_stack += _bytes_of(array)
            if on_stack > _STACK_BYTES:
                self._offsets[array] = self.local_bytes
                self.local_bytes += _bytes_of(array)

    def buffer_type(self, x: Variable | Array) -> Type:
        """Every thread adds to a scalar's gradient, which would drown in a float's rounding."""
        parameters = self.launch.call.program.parameters
        of_scalars = (b.value for b in self.bindings if isinstance(parameters[b.like], Variable))
        is_widened = x.type.kind == "f" and x in self.launch.only_summed and x in of_scalars
        return DOUBLE if is_widened else super().buffer_type(x)

    def declare_local(self, array: Array) -> None:
        if array not in self._offsets:
            return super().declare_local(array)
        memory = (
            f"large_local<{C_TYPES[array.type]}>(launch, {self._offsets[array]}, {array.length})"
        )
        self.line(f"const auto {self.name(array)} = {memory};")

    def printed(self, x: Expression) -> Printed:
        if isinstance(x, Apply) and x.type.kind == "i" and x.op in _WRAPPING:
            return self.call(f"wrapping_{x.op}<{C_TYPES[x.type]}>", x)
        return super().printed(x)

    def assignment(self, s: Assign, declared: set[Named]) -> str:
        if s.target.type.kind != "i":
            return super().assignment(s, declared)
        return f"{self.target(s.target, declared)} = {self.implicit(s.value)}"

    def bind(self, array: Array, start: str, number: int | None = None) -> None:
        self.line(f"{self.pointee(array)}* const {self.name(array)} = {start};")

    def run(self) -> None:
        if self.launch.arrays_in("shared"):
            self.line("shared.clear();")
        if holds(self.launch.body, Push):
            self.line("Tape tape(launch);")
        self.line("const Extent gridDim = launch.grid, blockIdx = place_of_block(launch, block);")
        self.thread()
        self.line("return true;")

    def checked_element(self, s: Access) -> str:
        self.line(f"GS_CHECK({self.index(s.index)}, {self.size(array_in(s))}, {self.site_of(s)});")
        return super().checked_element(s)

    def accumulate(self, s: Accumulate) -> None:
        if not s.atomic or s.array.space == "local":
            return super().accumulate(s)
        self.line(f"add_atomically(&{self.checked_element(s)}, {self.text(s.value)});")

    def claim(self, s: Claim, circumstances: str) -> None:
        way = f"storing(launch, {self.text(s.value)})" if s.value else f"Way::k{s.way.title()}"
        note, place = self.checked_element(s), f"{self.index(s.index)}, {self.site_of(s)}"
        self.line(f"if (!claim(launch, {circumstances}, &{note}, {place}, {way})) return false;")

    def require(self, s: Require) -> None:
        self.line(f"GS_REQUIRE({self.text(s.condition)}, {self.site(s.complaint)}, 0);")

    def push(self, s: Push) -> None:
        self.line(f"GS_PUSH({C_TYPES[s.value.type]}, {self.text(s.value)});")
