"""The compilers that turn generated source into something that a device can load."""

import dataclasses
import functools
import os
import pathlib
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence

from gradsmith import _native
from gradsmith._compiler.codegen.executable import COLD
from gradsmith._runtime import nvrtc

INCLUDE = pathlib.Path(_native.__file__).with_name("include")
CORES = len(os.sched_getaffinity(0))
# A unit past this is compiled as cold code is, in half of the time and with a fifth less speed.
_LONG_UNIT_BYTES = 80_000
# There, GCC would spend half of its time on asking which stores may touch which loads, and on
# combining instructions.
_IN_HASTE = [
    "-O1",
    "--param=dse-max-alias-queries-per-store=16",
    "--param=sccvn-max-alias-queries-per-access=50",
    "--param=max-combine-insns=2",
]
# On x86 GCC leaves it to the processor to overlap the long chains of a formula, and few can.
_INTERLEAVING = ["-fschedule-insns", "-fsched-pressure"]


@dataclasses.dataclass
class Toolchain:
    # All that the result depends on, besides the source, our headers and the compiler itself.
    options: str
    is_cuda: bool
    suffix: str
    # From a source file to a file of this suffix or, if it can `link`, to an object file.
    build: Callable[[pathlib.Path, pathlib.Path], None]
    # Tells one compiler from another. Only this, `build` and `link` need one.
    version: Callable[[], str] = str
    # Makes a precompiled header, which `build` takes if it lies beside the source.
    for_headers: "Toolchain | None" = None
    # From object files to a library that has just the functions of these names.
    link: Callable[[Sequence[pathlib.Path], Sequence[str], pathlib.Path], None] | None = None


# By target, for those that are no device's own.
EXTRA: dict[str, Toolchain] = {}


def toolchain_for(target: str, cpu_flags: Sequence[str] = ()) -> Toolchain:
    if target in EXTRA:
        return EXTRA[target]
    if target.startswith("sm_"):
        return _nvrtc(int(target.removeprefix("sm_")))
    instruction_set = (INCLUDE / f"{target}.flags").read_text().split()
    return host([f"-DGS_TARGET={target}", *instruction_set, *cpu_flags])


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *arguments in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [path, *arguments]
    missing = f"CXX={chosen[0]} was not" if chosen else "none was"
    raise FileNotFoundError(
        f"a C++17 compiler is needed, and {missing} found. Install g++ (`apt install g++`, "
        "`dnf install gcc-c++` or `conda install cxx-compiler`), or name a compiler in CXX"
    )


def run_compiler(command: Sequence[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise OSError(f"{command[0]} failed:\n{result.stderr[:2000]}")


@functools.cache
def _interleaving_for(*compiler: str) -> list[str]:
    """Clang does that unasked, and refuses these options."""
    trial = [*compiler, *_INTERLEAVING, "-E", "-x", "c++", os.devnull]
    return _INTERLEAVING if subprocess.run(trial, capture_output=True).returncode == 0 else []


def host(flags: Sequence[str], is_cuda: bool = False) -> Toolchain:
    # As in CMakeLists.txt, formulas say for themselves where they fuse a product and a sum.
    options = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
    options += ["-shared", "-fPIC", "-fvisibility=hidden", "-pipe", "-w", *flags]

    def build(source: pathlib.Path, output: pathlib.Path) -> None:
        text, compiler = source.read_text(), find_compiler()
        is_cold = COLD in text or len(text) >= _LONG_UNIT_BYTES
        level = _IN_HASTE if is_cold else ["-O2", *_interleaving_for(*compiler)]
        result = ["-c", "-ffunction-sections"] * (output.suffix == ".o") + ["-o", str(output)]
        run_compiler([*compiler, *level, f"-I{INCLUDE}", str(source), *options, *result])

    def link(objects: Sequence[pathlib.Path], names: Sequence[str], output: pathlib.Path) -> None:
        exports = output.with_suffix(".exports")
        exports.write_text(f"{{ global: {' '.join(f'{x};' for x in names)} local: *; }};")
        # Processes that race may each have put one nest into an object.
        choices = ["--gc-sections", "--allow-multiple-definition", f"--version-script={exports}"]
        arguments = [*map(str, objects), *(x for choice in choices for x in ("-Xlinker", choice))]
        run_compiler([*find_compiler(), *arguments, *options, "-o", str(output)])

    def precompile(source: pathlib.Path, output: pathlib.Path) -> None:
        arguments = ["-O2", f"-I{INCLUDE}", "-x", "c++-header", str(source), *options]
        # It takes as long as it spares six compiles, so those that are waited for go first.
        nice = [path, "-n", "19"] if (path := shutil.which("nice")) else []
        run_compiler([*nice, *find_compiler(), *arguments, "-o", str(output)])

    identity = " ".join(options)
    if is_cuda:
        return Toolchain(identity, True, ".so", build, _compiler_version)
    for_headers = Toolchain(identity, False, ".gch", precompile, _compiler_version)
    return Toolchain(identity, False, ".so", build, _compiler_version, for_headers, link)


def _compiler_version() -> str:
    """Its file tells one version from another, and much sooner than running it would."""
    name, *arguments = find_compiler()
    program = pathlib.Path(name).resolve()
    return repr([str(program), program.stat().st_size, program.stat().st_mtime, *arguments])


def _nvrtc(capability: int) -> Toolchain:
    def build(source: pathlib.Path, output: pathlib.Path) -> None:
        output.write_bytes(nvrtc.compiled(source.read_bytes(), capability, INCLUDE)[0])

    return Toolchain(f"{' '.join(nvrtc.OPTIONS)} sm_{capability}", True, ".gpu", build, nvrtc.name)


def has_compiler() -> bool:
    try:
        return bool(find_compiler())
    except OSError:
        return False
