"""Keeps compiled code on disk.

A file's name is three hashes: of all that went into it, of the compiler that made it, and of its
own bytes. So a damaged file is noticed before it is loaded, and processes that race write the same
file, each atomically. Its time of modification tells when it was last used. An object file is named
by its bytes alone, and is found by way of its nests.
"""

import collections
import contextlib
import fcntl
import functools
import hashlib
import os
import pathlib
import platform
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from gradsmith import _version
from gradsmith._runtime.toolchains import INCLUDE, Toolchain

DEFAULT_MEGABYTES = 1000
# An eviction frees this share of the capacity, so that the next is not due at once.
_SLACK = 0.05
# A precompiled header takes up to 30 MB, and must not crowd out the kernels.
_LEAST_CAPACITY_FOR_HEADERS = 500 * 10**6
# One that is in the cache is read and checked within this time.
_SECONDS_TO_FIND_A_HEADER = 0.15
# The folder of the links for nests, which would else be many to search through.
_LINKS = "nests"

# By a header and the options: its precompiled form, or None while there is none.
_precompiled: dict[tuple[str, str], pathlib.Path | None] = {}
# By a folder and its capacity: so many bytes may be added before its files are counted again.
_room: dict[tuple[pathlib.Path, int], float] = collections.defaultdict(float)
# A thread that needs what another is building waits for that.
_building: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]


@functools.cache
def _headers() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(INCLUDE.rglob("*.h")))


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot keep compiled code ({error}); name another folder in GRADSMITH_CACHE"
        raise OSError(message) from None


def folder() -> pathlib.Path:
    """What lies here is run, so no other user may write to it."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = pathlib.Path(os.environ.get("GRADSMITH_CACHE") or f"{base}/gradsmith")
    root = pathlib.Path(os.path.expanduser(root)).absolute()
    path = root / f"kernels-{os.getuid()}"
    with _writing():
        root.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        if path.is_symlink() or path.stat().st_uid != os.getuid():
            raise PermissionError(f"{path} is a link, or belongs to another user")
        if path.stat().st_mode & 0o077:
            path.chmod(0o700)
    return path


def _key(source: str, toolchain: Toolchain) -> str:
    facts = (source, toolchain.options, platform.machine(), _version.__version__)
    return _digest(*map(os.fsencode, facts), _headers())


def _stem(key: str, toolchain: Toolchain) -> str:
    return f"{key}-{_digest(os.fsencode(toolchain.version()))}"


def compiled(source: str, toolchain: Toolchain) -> pathlib.Path:
    """Where the compiler at hand cannot build it, what another one built will do."""
    key, home = _key(source, toolchain), folder()
    _clear_abandoned_builds(home)
    try:
        stem = _stem(key, toolchain)
        turn = _building.setdefault(stem, threading.Lock())
        with turn:
            return _find(home, stem) or _build(source, toolchain, home, stem)
    except OSError:
        if path := _find(home, key):
            return path
        raise


def _find(home: pathlib.Path, prefix: str) -> pathlib.Path | None:
    return next((path for path in home.glob(f"{prefix}-*") if _read(path) is not None), None)


def _read(path: pathlib.Path) -> bytes | None:
    """None unless the file is whole, and ours. It is marked as used."""
    with contextlib.suppress(OSError):
        is_ours, content = path.lstat().st_uid == os.getuid(), path.read_bytes()
        if is_ours and path.stem.endswith(_digest(content)):
            with contextlib.suppress(OSError):  # The cache may be read-only.
                os.utime(path)
            return content
    return None


class Objects:
    """The object files of one toolchain. For each nest in one, a symbolic link leads to it."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._home, self._stem = folder(), _stem(_key("objects", toolchain), toolchain)
        self._read = functools.cache(_read)

    def symlink(self, name: str) -> pathlib.Path:
        return self._home / _LINKS / _digest(self._stem.encode(), name.encode())

    def find(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return self._read(self._home / self.symlink(name).readlink().name)
        return None

    def add(self, code: bytes, names: Iterable[str]) -> None:
        """What cannot be kept, or is cut short, is just compiled again."""
        with contextlib.suppress(OSError):
            # With so short a name, a link to it takes no block of the disk.
            (path := self._home / f"{_digest(code)}.o").write_bytes(code)
            (self._home / _LINKS).mkdir(exist_ok=True)
            for link in map(self.symlink, names):
                link.unlink(missing_ok=True)
                link.symlink_to(f"../{path.name}")


def _build(source: str, toolchain: Toolchain, home: pathlib.Path, stem: str) -> pathlib.Path:
    capacity = _capacity()
    with _lock(home, fcntl.LOCK_SH), contextlib.ExitStack() as stack:
        with _writing():
            scratch = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home)))
            (scratch / "kernel.cc").write_text(source)
        _link_precompiled_header(source, toolchain, scratch)
        output = scratch / f"kernel{toolchain.suffix}"
        toolchain.build(scratch / "kernel.cc", output)
        _room[home, capacity] -= sum(x.stat().st_size for x in scratch.iterdir())
        path = output.replace(home / f"{stem}-{_digest(output.read_bytes())}{toolchain.suffix}")
    if _room[home, capacity] < 0:
        _room[home, capacity] = min(_evict(home, capacity, spared=path), capacity * _SLACK)
    return path


def precompile(header: str, toolchain: Toolchain) -> threading.Thread | None:
    """Finds or builds it, once and in the background. No compile waits for a build."""
    key, for_headers = (header, toolchain.options), toolchain.for_headers
    if key in _precompiled or not for_headers:
        return None
    _precompiled[key] = None

    def work() -> None:
        with contextlib.suppress(OSError):  # The build of a kernel will tell what is wrong.
            if _capacity() >= _LEAST_CAPACITY_FOR_HEADERS:
                _precompiled[key] = compiled(f'#include "{header}"', for_headers)

    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread


def _link_precompiled_header(source: str, toolchain: Toolchain, scratch: pathlib.Path) -> None:
    """GCC looks for one beside the source, and passes over one that is gone or does not suit."""
    if not (include := re.match(r'#include "([\w/]+\.h)"', source)):
        return
    if search := precompile(include[1], toolchain):
        search.join(_SECONDS_TO_FIND_A_HEADER)
    if path := _precompiled.get((include[1], toolchain.options)):
        with contextlib.suppress(OSError):
            link = scratch / f"{include[1]}.gch"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)


@contextlib.contextmanager
def _lock(home: pathlib.Path, mode: int) -> Iterator[bool]:
    """Whether it was had. Each build holds it shared, and a process that dies lets go."""
    descriptor = os.open(home, os.O_RDONLY)
    try:
        is_held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, mode)
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)


def _clear_abandoned_builds(home: pathlib.Path) -> None:
    with _lock(home, fcntl.LOCK_EX | fcntl.LOCK_NB) as none_is_building:
        for entry in os.scandir(home) if none_is_building else ():
            if entry.is_dir(follow_symlinks=False) and entry.name != _LINKS:
                shutil.rmtree(entry, ignore_errors=True)


def _capacity() -> int:
    megabytes = os.environ.get("GRADSMITH_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise OSError(f"GRADSMITH_CACHE_MB must be a whole number, not {megabytes!r:.60}")
    return int(megabytes) * 10**6


def _evict(home: pathlib.Path, capacity: int, spared: pathlib.Path) -> int:
    """Removes the files that have gone unused for longest, and returns the bytes that are free.

    Code that is loaded stays usable.
    """
    files = {}
    for entry in os.scandir(home):
        with contextlib.suppress(OSError):  # Another process may be at the same work.
            if entry.is_file():
                files[entry.name] = entry.stat()
    if (free := capacity - sum(file.st_size for file in files.values())) >= 0:
        return free
    for name in sorted(files.keys() - {spared.name}, key=lambda name: files[name].st_mtime):
        if free >= capacity * _SLACK:
            break
        (home / name).unlink(missing_ok=True)
        free += files[name].st_size
    for link in (home / _LINKS).glob("*"):
        if not link.exists():
            link.unlink(missing_ok=True)
    return free
