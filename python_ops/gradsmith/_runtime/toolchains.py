"""The compilers that turn generated source into something that a device can load."""

import ctypes
import dataclasses
import functools
import importlib.util
import os
import pathlib
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence

from gradsmith import _native

INCLUDE = pathlib.Path(_native.__file__).with_name("include")
# Past this, the last few percent of speed would double the wait for the compiler.
_LONG_SOURCE_BYTES = 50_000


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
        return _nvrtc(target)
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


def host(flags: Sequence[str], is_cuda: bool = False) -> Toolchain:
    # As in CMakeLists.txt, formulas say for themselves where they fuse a product and a sum.
    options = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
    options += ["-shared", "-fPIC", "-fvisibility=hidden", "-pipe", "-w", *flags]

    def build(source: pathlib.Path, output: pathlib.Path) -> None:
        level = "-O2" if source.stat().st_size < _LONG_SOURCE_BYTES else "-O1"
        arguments = [level, f"-I{INCLUDE}", str(source), *options, "-o", str(output)]
        run_compiler([*find_compiler(), *arguments])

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


@functools.cache
def _nvrtc_library() -> ctypes.CDLL:
    package = importlib.util.find_spec("nvidia")
    folders = map(pathlib.Path, (package and package.submodule_search_locations) or [])
    found = [str(path) for folder in folders for path in folder.glob("*/lib/libnvrtc.so.12")]
    for name in [*found, "libnvrtc.so.12", "libnvrtc.so.13"]:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise FileNotFoundError(
        "a kernel needs NVRTC to run on a GPU: `pip install nvidia-cuda-nvrtc-cu12`"
    )


def _nvrtc(architecture: str) -> Toolchain:
    options = ["--std=c++17", "--fmad=false", "-default-device", f"-arch={architecture}"]

    def fetch(program: ctypes.c_void_p, what: str) -> bytes:
        nvrtc, size = _nvrtc_library(), ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    def build(source: pathlib.Path, output: pathlib.Path) -> None:
        nvrtc, program = _nvrtc_library(), ctypes.c_void_p()
        words = [os.fsencode(word) for word in [*options, f"-I{INCLUDE}"]]
        if nvrtc.nvrtcCreateProgram(
            ctypes.byref(program), source.read_bytes(), None, 0, None, None
        ):
            raise MemoryError("NVRTC could not start")
        try:
            if nvrtc.nvrtcCompileProgram(
                program, len(words), (ctypes.c_char_p * len(words))(*words)
            ):
                log = fetch(program, "ProgramLog").decode(errors="replace")
                raise OSError(f"NVRTC could not compile a kernel:\n{log[:2000]}")
            output.write_bytes(fetch(program, "CUBIN"))
        finally:
            nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    return Toolchain(" ".join(options), True, ".cubin", build, _nvrtc_version)


def _nvrtc_version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc_library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"NVRTC {major.value}.{minor.value}"
