"""Compiles the kernels of one function together.

TensorFlow runs them one after another, and each would wait for the compiler in turn. So tracing
notes the kernels to expect. They are started while TensorFlow prepares the first run, or else by
the first of them that has to be compiled.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from gradsmith._runtime.toolchains import CORES

# Of traces that are never run, only the latest are remembered.
_MAX_EXPECTED = 256

# Takes the target, and leaves the code in the cache.
Job = Callable[[str], object]

_expected: collections.OrderedDict[Hashable, Job] = collections.OrderedDict()
_lock = threading.Lock()
_cores = threading.Semaphore(CORES)


def expect(key: Hashable, job: Job) -> None:
    with _lock:
        _expected[key] = job
        if len(_expected) > _MAX_EXPECTED:
            _expected.popitem(last=False)


def expected() -> list[Any]:
    with _lock:
        return list(_expected)


@contextlib.contextmanager
def compiling(keys: Iterable[Hashable], target: str) -> Iterator[None]:
    """These are compiled meanwhile, and after that unless the caller fails."""
    with _lock:
        jobs = collections.deque(_expected.pop(key) for key in keys if key in _expected)

    def work() -> None:
        # Whatever fails here fails again for the op that needs it, which reports it.
        while jobs:
            with _cores, contextlib.suppress(Exception):
                jobs.popleft()(target)

    for _ in range(min(len(jobs), CORES)):
        threading.Thread(target=work, daemon=True).start()
    try:
        yield
    except BaseException:
        jobs.clear()
        raise


def forget(keys: Iterable[Hashable]) -> None:
    with _lock:
        for key in keys:
            _expected.pop(key, None)
