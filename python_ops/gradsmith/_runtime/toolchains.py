"""The compilers that turn generated source into something that a device can load."""

import concurrent.futures
import dataclasses
import functools
import os
import pathlib
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence

from gradsmith import _native
from gradsmith._compiler.codegen.executable import COLD, units_of
from gradsmith._runtime import nvrtc

INCLUDE = pathlib.Path(_native.__file__).with_name("include")
CORES = len(os.sched_getaffinity(0))
# Less source does not repay a compiler of its own, and with more the cores end far apart.
_LEAST_UNIT_BYTES, _MOST_UNIT_BYTES = 16_000, 60_000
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
    # From a source file to a file of this suffix.
    build: Callable[[pathlib.Path, pathlib.Path], None]
    # Tells one compiler from another. Only this and `build` need one.
    version: Callable[[], str] = str
    # Makes a precompiled header, which `build` takes if it lies beside the source.
    for_headers: "Toolchain | None" = None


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

        def compiled(unit: str, path: pathlib.Path, *arguments: str) -> str:
            is_cold = COLD in unit or len(unit) >= _LONG_UNIT_BYTES
            level = _IN_HASTE if is_cold else ["-O2", *_interleaving_for(*compiler)]
            path.write_text(unit)
            run_compiler([*compiler, *level, f"-I{INCLUDE}", str(path), *options, *arguments])
            return arguments[-1]

        def as_object(number: int, unit: str) -> str:
            path = source.with_name(f"unit{number}.cc")
            return compiled(unit, path, "-c", "-o", f"{path}.o")

        size = min(max(len(text) // CORES, _LEAST_UNIT_BYTES), _MOST_UNIT_BYTES)
        if is_cuda or len(units := units_of(text, size)) < 2:
            compiled(text, source, "-o", str(output))
            return
        with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
            objects = list(pool.map(as_object, range(len(units)), units))
        run_compiler([*compiler, *objects, *options, "-o", str(output)])

    def precompile(source: pathlib.Path, output: pathlib.Path) -> None:
        arguments = ["-O2", f"-I{INCLUDE}", "-x", "c++-header", str(source), *options]
        run_compiler([*find_compiler(), *arguments, "-o", str(output)])

    identity = " ".join(options)
    for_headers = (
        None if is_cuda else Toolchain(identity, False, ".gch", precompile, _compiler_version)
    )
    return Toolchain(identity, is_cuda, ".so", build, _compiler_version, for_headers)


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
