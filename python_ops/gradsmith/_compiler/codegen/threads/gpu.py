"""The CUDA that the op runs. Its support is in ops_cc/loops/threads_cuda.h."""

from gradsmith._compiler.codegen.threads.checked import Checked
from gradsmith._compiler.loops.expressions import Variable
from gradsmith._compiler.loops.operators import C_TYPES, DOUBLE, Type
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Load,
    Push,
    Require,
    Store,
    holds,
)


class OnGpu(Checked):
    header = "loops/threads_cuda.h"

    def buffer_type(self, x: Variable | Array) -> Type:
        """A million small atomic sums would drown in the rounding of a float."""
        is_widened = x.type.kind == "f" and x in self.launch.only_summed
        return DOUBLE if is_widened else super().buffer_type(x)

    def bind(self, array: Array, start: str, number: int | None = None) -> None:
        self.line(f"{self.pointee(array)}* const {self.name(array)} = {start};")

    def run(self) -> None:
        if self.launch.arrays_in("shared"):
            self.line("shared.clear();")
        if holds(self.launch.body, Push):
            self.line("Tape tape(launch);")
        self.line("const Extent gridDim = launch.grid, blockIdx = own_block(launch);")
        self.thread()

    def _check(self, s: Load | Store | Accumulate, array: Array) -> None:
        self.line(f"GS_CHECK({self.index(s.index)}, {self.size(array)}, {self.site_of(s, array)});")

    def load(self, s: Load) -> str:
        self._check(s, s.source)
        return super().load(s)

    def store(self, s: Store) -> None:
        self._check(s, s.array)
        super().store(s)

    def accumulate(self, s: Accumulate) -> None:
        self._check(s, s.array)
        if not s.atomic or s.array.space == "local":
            return super().accumulate(s)
        self.line(f"add_atomically(&{self.element(s.array, s.index)}, {self.text(s.value)});")

    def require(self, s: Require) -> None:
        self.line(f"GS_REQUIRE({self.text(s.condition)}, {self.site(s.complaint)}, 0);")

    def push(self, s: Push) -> None:
        self.line(f"GS_PUSH({C_TYPES[s.value.type]}, {self.text(s.value)});")
