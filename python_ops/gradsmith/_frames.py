"""Finds the user's own line in a stack."""

import os
import sysconfig
import traceback
from collections.abc import Iterable

import keras
import numpy as np
import tensorflow as tf

_PACKAGES = [os.path.dirname(__file__), *tf.__path__, *keras.__path__, *np.__path__]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _is_users(filename: str) -> bool:
    if os.path.dirname(filename) == _STANDARD_LIBRARY:
        return False
    return not filename.startswith(("<frozen", *(folder + os.sep for folder in _PACKAGES)))


def users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost one, as a line to put below a message."""
    for frame in reversed(list(frames)):
        if _is_users(frame.filename):
            return f"\n  at {frame.filename}, line {frame.lineno}: {frame.line}"
    return ""
