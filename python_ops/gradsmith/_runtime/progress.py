"""Tells of a long wait for the compiler, on a terminal and in a notebook."""

import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Iterator

SECONDS_BEFORE_NOTICE = 2.0
# A pause of less than this between two parts does not end a wait.
_SECONDS_A_TICK = 0.4


@dataclasses.dataclass
class _Wait:
    start: float
    begun: int = 0
    done: int = 0
    # Whether the cursor stands on our line.
    is_shown: bool = False


_current: _Wait | None = None
_lock = threading.Lock()


def _is_watched() -> bool:
    # A program may have closed the stream, or put any object with `write` in its place.
    with contextlib.suppress(AttributeError, ValueError):
        return "ipykernel" in type(sys.stderr).__module__ or sys.stderr.isatty()
    return False


def _show(wait: _Wait) -> None:
    global _current
    seen = 0
    while True:
        time.sleep(_SECONDS_A_TICK)
        with _lock:
            if wait.done == wait.begun == seen:
                _current = None
                return
            seen = wait.done
            seconds = time.monotonic() - wait.start
            if wait.done < wait.begun and seconds >= SECONDS_BEFORE_NOTICE:
                wait.is_shown = True
                line = f"gradsmith: compiling, {seconds:.0f} s so far, parts done: {wait.done}"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Around one part of the work, on any thread."""
    global _current
    with _lock:
        wait = _current or _Wait(time.monotonic())
        wait.begun += 1
        if not _current and _is_watched():
            _current = wait
            threading.Thread(target=_show, args=[wait], daemon=True).start()
    try:
        yield
    finally:
        with _lock:
            wait.done += 1
            if wait.is_shown and wait.done == wait.begun:
                wait.is_shown = False
                print(file=sys.stderr, flush=True)
