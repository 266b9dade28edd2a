"""NVIDIA's compiler for CUDA at run time.

It imports nothing of the package, because the kit uses it on machines that lack TensorFlow.
"""

import ctypes
import functools
import os
import pathlib

# The first whose code the driver loads in the way that we ask for.
LEAST_VERSION = (12, 0)
OPTIONS = ("--std=c++17", "--fmad=false", "-default-device")

_CURE = "`pip install nvidia-cuda-nvrtc-cu12`"


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda import pathfinder  # Only machines with a GPU need wait for it.

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise FileNotFoundError(f"a kernel needs NVRTC to run on a GPU: {_CURE}") from None


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def name() -> str:
    return "NVRTC {}.{}".format(*version())


def _capabilities() -> list[int]:
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    _library().nvrtcGetSupportedArchs(capabilities)
    return list(capabilities)


def _architecture_for(capability: int) -> str:
    """For a card that is newer than NVRTC this is a virtual one, whose PTX the driver compiles."""
    if version() < LEAST_VERSION:
        raise OSError(
            f"{name()} is too old, and a kernel needs {LEAST_VERSION[0]} or later: {_CURE}"
        )
    known = _capabilities()
    if capability < min(known):
        raise OSError(f"{name()} no longer compiles for sm_{capability}; use an older one: {_CURE}")
    nearest = max(one for one in known if one <= capability)
    return f"sm_{nearest}" if nearest == capability else f"compute_{nearest}"


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def compiled(
    source: bytes, capability: int, include: pathlib.Path, *more: str
) -> tuple[bytes, str]:
    """What the driver loads on a card of this compute capability, such as 90, and the log."""
    nvrtc, program, architecture = _library(), ctypes.c_void_p(), _architecture_for(capability)
    words = [os.fsencode(x) for x in [*OPTIONS, f"-arch={architecture}", f"-I{include}", *more]]
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None):
        raise MemoryError("NVRTC could not start")
    try:
        status = nvrtc.nvrtcCompileProgram(
            program, len(words), (ctypes.c_char_p * len(words))(*words)
        )
        log = _fetch(program, "ProgramLog").decode(errors="replace")
        if status:
            raise OSError(f"{name()} could not compile a kernel:\n{log[:2000]}")
        return _fetch(program, "CUBIN" if architecture.startswith("sm_") else "PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
