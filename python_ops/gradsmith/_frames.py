"""Finds the user's own line in a stack."""

import contextlib
import itertools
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
# Outside the frames of this file lies only the call of an accelerated function.
_TRACING = os.path.join(_PACKAGES[0], "_compiler", "frontends", "tensorflow", "function.py")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r"/(site|dist)-packages/")


def _is_users(frame: traceback.FrameSummary) -> bool:
    is_raw_op = frame.filename == "<string>" and frame.name.startswith("gradsmith_")
    is_generated = "__autograph_generated" in frame.filename
    if is_raw_op or is_generated or os.path.dirname(frame.filename) == _STANDARD_LIBRARY:
        return False
    return not frame.filename.startswith(("<frozen", *(folder + os.sep for folder in _PACKAGES)))


def is_keras_file(path: str) -> bool:
    return path.startswith(tuple(keras.__path__))


def _is_in_keras(frame: traceback.FrameSummary) -> bool:
    return is_keras_file(frame.filename) and "backend" not in frame.filename


def authors_frame(frames: Iterable[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """The innermost one of the user's own, or if there is none of a library's, or else of Keras."""
    inside = list(itertools.takewhile(lambda x: x.filename != _TRACING, reversed(list(frames))))
    written = list(filter(_is_users, inside))
    own = (x for x in written if not _INSTALLED.search(x.filename))
    return next(itertools.chain(own, written, filter(_is_in_keras, inside)), None)


def users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost one, the user's own before a library's, as words to put after a message."""
    written = filter(_is_users, reversed(list(frames)))
    for frame in sorted(written, key=lambda x: bool(_INSTALLED.search(x.filename))):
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
