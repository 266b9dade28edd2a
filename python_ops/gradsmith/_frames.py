"""Finds the user's own line in a stack."""

import contextlib
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

_PACKAGES = [os.path.dirname(__file__), *tf.__path__, *keras.__path__, *np.__path__]
_TRACING = os.path.join(_PACKAGES[0], "_compiler", "frontends", "tensorflow")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _is_users(frame: traceback.FrameSummary) -> bool:
    is_raw_op = frame.filename == "<string>" and frame.name.startswith("gradsmith_")
    if is_raw_op or os.path.dirname(frame.filename) == _STANDARD_LIBRARY:
        return False
    return not frame.filename.startswith(("<frozen", *(folder + os.sep for folder in _PACKAGES)))


def authors_frame(frames: Iterable[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """The innermost one of whoever wrote an op: a user or a library, which Keras is here too.

    It ends at our own frames, outside of which lies only the call.
    """
    in_keras = None
    for frame in reversed(list(frames)):
        if frame.filename.startswith(_TRACING):
            break
        if _is_users(frame):
            return frame
        if frame.filename.startswith(tuple(keras.__path__)) and "backend" not in frame.filename:
            in_keras = in_keras or frame
    return in_keras


def users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost one, as words to put after a message."""
    for frame in filter(_is_users, reversed(list(frames))):
        code = linecache.getline(frame.filename, frame.lineno or 0).strip()
        return f" (at {frame.filename}, line {frame.lineno}: {code})"
    return ""


@contextlib.contextmanager
def naming_errors(label: str, with_line: bool = True) -> Iterator[None]:
    """Puts the name of a kernel before the message for a mistake, and the user's line after it."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        frames = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
        has_line = re.search(r" \(at .*, line \d+: ", str(error))
        message = str(error).removeprefix(f"{label}: ")
        error.args = (f"{label}: {message}{users_line(frames) * (with_line and not has_line)}",)
        raise
