"""What the native op calls, from any thread, to compile a kernel (see ops_cc/core/kernel.h)."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import pathlib
from collections.abc import Collection, Iterator, Sequence

from gradsmith import _native
from gradsmith._compiler import kernels
from gradsmith._compiler.codegen.executable import Executable
from gradsmith._compiler.codegen.nests.cpu import OnCpu
from gradsmith._compiler.kernels import Kernel, Shapes, load
from gradsmith._runtime import ahead, cache, progress, trials
from gradsmith._runtime.collector import few_collections
from gradsmith._runtime.linking import by_nests
from gradsmith._runtime.toolchains import CORES, Toolchain, find_compiler, toolchain_for

# A shorter kernel is scheduled in about the time that it takes to look one up.
_LEAST_CACHED_BYTES = 1500

# The hashes of the kernels that have code, which mostly serves other lengths too.
_built: set[int] = set()


@functools.cache
def _compiler_version() -> str:
    files = sorted(pathlib.Path(kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(pathlib.Path.read_bytes, files))).hexdigest()


@functools.lru_cache(maxsize=32)
def _executable(kernel: Kernel, shapes: Shapes, wanted: Sequence[bool], cuda: bool) -> Executable:
    if len(kernel.text) < _LEAST_CACHED_BYTES or os.environ.get("GRADSMITH_VERIFY"):
        return kernel.executable(shapes, wanted, cuda)

    def schedule(_: pathlib.Path, output: pathlib.Path) -> None:
        output.write_text(json.dumps(dataclasses.astuple(kernel.executable(shapes, wanted, cuda))))

    scheduler = Toolchain(_compiler_version(), cuda, ".json", schedule)
    path = cache.compiled(repr((kernel.text, shapes, wanted, cuda)), scheduler)
    plan, source, flags = json.loads(path.read_text())
    return Executable(plan, source, tuple(flags))


def build(
    kernel: Kernel, shapes: Shapes, wanted: Sequence[bool], target: str
) -> tuple[str, pathlib.Path]:
    """The plan, and the compiled code in the cache."""
    if len(wanted) != len(kernel.output_types):
        raise ValueError(f"the graph does not have {len(wanted)} outputs")
    shapes = tuple(None if shape is None else tuple(shape) for shape in shapes)
    _built.add(hash(kernel.text))
    with progress.working(), few_collections():
        executable = _executable(kernel, shapes, tuple(wanted), toolchain_for(target).is_cuda)
        toolchain = by_nests(toolchain_for(target, executable.flags), executable.source)
        return executable.plan, cache.compiled(executable.source, toolchain)


def warm_up() -> None:
    """Has the header of formulas precompiled on another core, while this one traces."""
    if CORES > 1 and not os.environ.get("GRADSMITH_KERNELS"):
        with contextlib.suppress(OSError):
            cache.precompile(OnCpu.header, toolchain_for(_native.current_backend()))


def require_a_way_to_build() -> None:
    """Raises OSError if there is no compiler, and nothing that one has built."""
    if not os.environ.get("GRADSMITH_KERNELS") and not any(cache.folder().iterdir()):
        find_compiler()


def expect(kernel: Kernel, shapes: Shapes, with_saved: bool) -> None:
    """Has it compiled at its function's first run, or along with another that is expected."""
    wanted = [with_saved or i < kernel.result_count for i in range(len(kernel.output_types))]
    ahead.expect((kernel.text, repr(shapes)), functools.partial(build, kernel, shapes, wanted))


@contextlib.contextmanager
def first_run(texts: Collection[bytes]) -> Iterator[None]:
    """Around that of a function which runs these kernels on the CPU."""
    new = [key for key in ahead.expected() if key[0] in texts and hash(key[0]) not in _built]
    # A single kernel waits for its op, which may want it for other lengths than were expected.
    starts = len(new) > 1 and not os.environ.get("GRADSMITH_KERNELS")
    with few_collections(), ahead.compiling(new * starts, _native.current_backend()):
        yield


@functools.lru_cache(maxsize=256)
def _output_shapes(text: bytes, shapes: Shapes) -> Shapes:
    return load(text).output_shapes(shapes)


class Compiler:
    """On the native side an unknown length is -1."""

    trials_of_nests = staticmethod(trials.of_nests)
    trials_of_launches = staticmethod(trials.of_launches)

    @staticmethod
    def output_shapes(text: bytes, shapes: list[list[int] | None]) -> list[list[int] | None]:
        given = (None if s is None else tuple(None if n < 0 else n for n in s) for s in shapes)
        found = _output_shapes(text, tuple(given))
        return [None if s is None else [-1 if n is None else n for n in s] for s in found]

    @staticmethod
    def compile(
        text: bytes, shapes: list[list[int]], wanted: list[bool], target: str
    ) -> tuple[str, bytes]:
        expected = ahead.expected()
        ahead.forget(own := [key for key in expected if key[0] == text])
        with ahead.compiling(expected if own else (), target):
            plan, path = build(load(text), shapes, wanted, target)
        return plan, bytes(path)
