"""Writes the folder of compiled kernels that GRADSMITH_KERNELS names.

ops_cc/core/folder.h tells its layout, and reads it.
"""

import pathlib
import uuid

from gradsmith import _native


def add(folder: pathlib.Path, text: bytes, target: str, plan: str, code: bytes) -> None:
    stem = folder / _native.name_in_folder(text, target, plan, code)
    stem.parent.mkdir(parents=True, exist_ok=True)
    # A server may be reading the folder. It looks for plans, so the code comes first.
    for suffix, content in {".code": code, ".plan": plan.encode()}.items():
        unfinished = stem.with_suffix(f".{uuid.uuid4().hex}")
        unfinished.write_bytes(content)
        unfinished.replace(stem.with_suffix(suffix))
