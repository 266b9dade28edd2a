"""The code that the op runs, which checks every access. It builds on ops_cc/loops/threads.h."""

from gradsmith._compiler.codegen.threads.writer import Printed, Writer, in_ascii
from gradsmith._compiler.loops.expressions import (
    SHARED_BYTES,
    Apply,
    Constant,
    Expression,
    Named,
    Variable,
)
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.names import Names
from gradsmith._compiler.loops.operators import (
    C_TYPES,
    LONG,
    Type,
    storage_type,
)
from gradsmith._compiler.loops.statements import (
    Access,
    Accumulate,
    Array,
    Atomic,
    Claim,
    Load,
    Statement,
    Store,
    Take,
    array_in,
    reads_of,
)

_VERBS = {Load: "reads", Store: "writes", Accumulate: "adds to", Atomic: "updates", Take: "writes"}
_VERBS_OF_WAYS = {"load": "reads", "store": "writes", "atomic": "updates"}


def _harmless(name: str) -> str:
    """A name may come from any file. In this form it is no keyword, macro or name of ours."""
    return f"v_{in_ascii(name)}"


class Checked(Writer):
    """What the CPU's code and the GPU's have in common."""

    header: str

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch, Names(spell=_harmless))
        self.bindings = launch.used_bindings
        # What to say of an error at each site, by its number. See Launcher::report.
        self.sites: dict[str, int] = {}
        self._sizes: dict[Array, str] = {}

    def definition(self, prefix: str = "") -> str:
        """The prefix begins the names of its entries and its namespace."""
        with self.braces(f"GS_KERNEL({prefix}kernel, launch)"):
            self.unpack()
            self.run()
        namespace = f"namespace gs::threads{f'::{prefix}' if prefix else ''}"
        parts = [f"\n{namespace} {{\n", *self.helpers(), *self.lines, f"\n}}  // {namespace}\n"]
        return "\n".join(parts)

    def run(self) -> None:
        raise NotImplementedError

    def buffer_type(self, x: Variable | Array) -> Type:
        return storage_type(x.type, isinstance(x, Variable))

    def site(self, text: str) -> int:
        return self.sites.setdefault(text, len(self.sites))

    def size(self, array: Array) -> str:
        return self._sizes.get(array.primal or array, str(array.length))

    def pointee(self, array: Array) -> str:
        type = self.buffer_type(array) if array.space == "global" else array.type
        return "const " * (array not in self.launch.written) + C_TYPES[type]

    def bind(self, array: Array, start: str, number: int | None = None) -> None:
        """Declares it, given the address of its first element and the number of its buffer."""
        raise NotImplementedError

    def _measure(self, array: Array, length: str) -> None:
        """An array and its gradient share a size, so that the compiler can merge their checks."""
        if (array := array.primal or array) not in self._sizes:
            self._sizes[array] = f"size{len(self._sizes)}"
            self.line(f"const int64_t {self._sizes[array]} = {length};")

    def unpack(self) -> None:
        if SHARED_BYTES in reads_of(self.launch.body):
            self.line("const int64_t shared_bytes = launch.shared_bytes;")
        for number, binding in enumerate(self.bindings):
            x = binding.value
            if isinstance(x, Array):
                self._measure(x, f"launch.sizes[{number}]")
                self.bind(x, f"buffer<{self.pointee(x)}>(launch, {number})", number)
                continue
            given = f"*buffer<const {C_TYPES[self.buffer_type(x)]}>(launch, {number})"
            self.line(f"const {C_TYPES[x.type]} {self.name(x)} = {given};")
            if x.type.kind in "iu" and x.type != LONG:
                site = self.site(
                    f"the argument {x.name} is {{index}}, which is no {C_TYPES[x.type]}"
                )
                self.line(f"GS_REQUIRE((int64_t){self.name(x)} == {given}, {site}, {given});")
        for number, array in enumerate(self.launch.arrays_in("constant")):
            self.declare_table(f"table{number}", array)
            self.bind(array, f"table{number}")
        if shared := self.launch.arrays_in("shared"):
            self.line("SharedMemory shared(launch);")
        for array in shared:
            if array.unit:
                self._measure(array, f"launch.shared_bytes / {array.unit}")
            self.bind(array, f"shared.take<{C_TYPES[array.type]}>({self.size(array)})")

    def printed(self, x: Expression) -> Printed:
        if isinstance(x, Apply) and x.type.kind in "iu":
            last = x.operands[-1]
            if x.op == "cast" and last.type.kind == "f":
                return self.call(f"truncated<{C_TYPES[x.type]}>", x)
            if x.op in ("divide", "remainder") and not (
                isinstance(last, Constant) and last.value > 0
            ):
                return self.call(f"safe_{x.op}<{C_TYPES[x.type]}>", x)
        return super().printed(x)

    def site_of(self, s: Access) -> int:
        array = array_in(s)
        verb = _VERBS_OF_WAYS[s.way] if isinstance(s, Claim) else _VERBS[type(s)]
        return self.site(f"{s.site} {verb} {(array.primal or array).name}[{{index}}]")

    def simple(self, s: Statement, declared: set[Named]) -> None:
        if not isinstance(s, Claim):
            return super().simple(s, declared)
        number = self.launch.arrays.index(s.array)
        scope = f"Scope::k{s.scope.title()}, {str(s.array.space == 'shared').lower()}"
        self.claim(s, f"Claim{{{number}, {scope}, block, {self.text(s.interval)}}}")

    def claim(self, s: Claim, circumstances: str) -> None:
        raise NotImplementedError
