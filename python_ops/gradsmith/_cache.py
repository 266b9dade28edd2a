"""Keeps compiled code on disk.

A file's name is the hash of all that went into it, and then the hash of its own bytes. So a damaged
file is noticed before it is loaded, and processes that race write the same file, each atomically.
"""

import functools
import hashlib
import os
import pathlib
import tempfile

from gradsmith import _version
from gradsmith._toolchains import INCLUDE, Toolchain


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]


@functools.cache
def _headers() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(INCLUDE.rglob("*.h")))


def folder() -> pathlib.Path:
    """What lies here is run, so no other user may write to it."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = pathlib.Path(os.environ.get("GRADSMITH_CACHE") or f"{base}/gradsmith")
    root = pathlib.Path(os.path.expanduser(root)).absolute()
    path = root / f"kernels-{os.getuid()}"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        if path.is_symlink() or path.stat().st_uid != os.getuid():
            raise PermissionError(f"{path} is a link, or belongs to another user")
        if path.stat().st_mode & 0o077:
            path.chmod(0o700)
    except OSError as error:
        message = f"cannot keep compiled code ({error}); name another folder in GRADSMITH_CACHE"
        raise OSError(message) from None
    return path


def compiled(source: str, toolchain: Toolchain) -> pathlib.Path:
    facts = (source, toolchain.identity, _version.__version__)
    key, home = _digest(*(os.fsencode(fact) for fact in facts), _headers()), folder()

    def proper_name(path: pathlib.Path) -> pathlib.Path:
        return home / f"{key}-{_digest(path.read_bytes())}{toolchain.suffix}"

    for path in home.glob(f"{key}-*"):
        try:
            if path.lstat().st_uid == os.getuid() and path == proper_name(path):
                return path
        except OSError:
            continue
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        text, output = (pathlib.Path(scratch, "kernel" + end) for end in (".cc", toolchain.suffix))
        text.write_text(source)
        toolchain.build(text, output)
        return output.replace(proper_name(output))
