"""Compiles each nest once, whichever kernels hold it.

The kernels of a deep model are mostly made of the same nests, and so is a program after a small
change. So nests are compiled into object files, which the cache keeps, and a kernel is linked
from those.
"""

import contextlib
import dataclasses
import functools
import pathlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from gradsmith._compiler.codegen.executable import SplitSource
from gradsmith._runtime import cache
from gradsmith._runtime.toolchains import CORES, Toolchain

# Less source does not repay a compiler of its own, and with more the cores end far apart.
_LEAST_UNIT_BYTES, _MOST_UNIT_BYTES = 12_000, 60_000

_lock = threading.Lock()
# By the cache's link for a nest, the end of the build that is compiling it.
_under_way: dict[pathlib.Path, threading.Event] = {}


def by_nests(toolchain: Toolchain, source: str) -> Toolchain:
    """One that gives the same library for this source, and compiles only what is new in it."""
    if not toolchain.link or "GS_NEST(" not in source:
        return toolchain
    return dataclasses.replace(toolchain, build=functools.partial(_build, toolchain))


@contextlib.contextmanager
def _claimed(kept: cache.Objects, names: Iterable[str]) -> Iterator[list[str]]:
    """Those that the caller is to compile. It then waits for the threads that have the others."""
    links, end = {name: kept.symlink(name) for name in names}, threading.Event()
    with _lock:
        ends = {name: _under_way.setdefault(link, end) for name, link in links.items()}
    own = [name for name in ends if ends[name] is end]
    try:
        yield own
    finally:
        with _lock:
            for name in own:
                del _under_way[links[name]]
        end.set()
    for other in ends.values():
        other.wait()


def _build(toolchain: Toolchain, source: pathlib.Path, output: pathlib.Path) -> None:
    nests, kept = SplitSource.of(source.read_text()), cache.Objects(toolchain)
    # By the name of a nest, an object file that holds it.
    objects: dict[str, bytes] = {}

    def missing() -> list[str]:
        unknown = [name for name in nests.functions if name not in objects]
        objects.update((name, code) for name in unknown if (code := kept.find(name)))
        return [name for name in unknown if name not in objects]

    def compile_unit(names: list[str]) -> None:
        unit = source.with_stem(names[0])
        unit.write_text(nests.source(names))
        toolchain.build(unit, unit.with_suffix(".o"))
        kept.add(code := unit.with_suffix(".o").read_bytes(), names)
        objects.update(dict.fromkeys(names, code))

    # Another thread may fail, or be interrupted, and then its nests are still missing.
    while names := missing():
        with _claimed(kept, names) as own, ThreadPoolExecutor(CORES) as pool:
            size = min(max(len(nests.source(own)) // CORES, _LEAST_UNIT_BYTES), _MOST_UNIT_BYTES)
            units = nests.units(own, size)
            list((pool.map if len(units) > 1 else map)(compile_unit, units))
    paths = {code: source.with_name(f"{name}.o") for name, code in objects.items()}
    for code, path in paths.items():
        path.write_bytes(code)
    assert toolchain.link
    toolchain.link(list(paths.values()), list(nests.functions), output)
