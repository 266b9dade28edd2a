"""Holds back Python's full collections of garbage while we trace and compile.

That work makes many objects that last. Each time they have grown by a quarter, Python would go
through all of TensorFlow's too, and find next to nothing.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

_NEVER = 2**30

_lock = threading.Lock()
# The program's own thresholds, once for each piece of work that is under way.
_usual: list[tuple[int, int, int]] = []


@contextlib.contextmanager
def few_collections() -> Iterator[None]:
    """On any thread. Young objects are collected as ever."""
    with _lock:
        _usual.append(_usual[0] if _usual else gc.get_threshold())
        gc.set_threshold(*_usual[0][:2], _NEVER)
    try:
        yield
    finally:
        with _lock:
            thresholds = _usual.pop()
            if not _usual:
                gc.set_threshold(*thresholds)
