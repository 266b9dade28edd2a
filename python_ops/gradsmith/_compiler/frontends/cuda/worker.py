"""Reads CUDA source in a process of its own.

libclang recurses as deep as its input, so some source would crash it, and a few macros can expand
for ever. It also loses any exception, such as that of Ctrl-C, that is raised in its callbacks.
None of this can harm the user's process from here. One worker serves all calls.
"""

import atexit
import contextlib
import os
import pathlib
import pickle
import resource
import signal
import subprocess
import sys
import threading
from typing import IO, Any

MAX_SECONDS, MAX_GIGABYTES = 60, 4
_STACK_BYTES, _MAX_FRAMES = 512 << 20, 50_000

# The package is stood in for, because importing it would load TensorFlow.
_PROGRAM = f"""
import sys, types
package = sys.modules["gradsmith"] = types.ModuleType("gradsmith")
package.__path__, sys.path = sys.argv[1:2], sys.argv[2:]
from {__name__} import serve
serve()
"""
_SETTINGS = {
    "LIBCLANG_NOTHREADS": "1",  # Its own thread would have a small stack.
    "OPENBLAS_NUM_THREADS": "1",
}


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def read(self, *request: Any) -> Any:
        """What `lowering.read` returns or raises for these arguments."""
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._start()
            try:
                _send((os.getcwd(), MAX_SECONDS, request), self._process.stdin)
                answer = pickle.load(self._process.stdout)
            except BaseException as error:
                status = self.stop()
                if isinstance(error, EOFError | BrokenPipeError):
                    raise _cause_of_death(status) from None
                raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start(self) -> None:
        self.stop()
        package = pathlib.Path(sys.modules["gradsmith"].__path__[0])
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, package, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_SETTINGS},
            start_new_session=True,  # Out of the way of a terminal's Ctrl-C.
        )

    def stop(self) -> int | None:
        """Gives its exit status."""
        process, self._process = self._process, None
        with contextlib.suppress(BrokenPipeError), process or contextlib.nullcontext():
            if process:
                process.kill()
        return process and process.wait()


def _cause_of_death(status: int | None) -> ValueError:
    if status == -signal.SIGPROF:
        return ValueError(f"the source may take at most {MAX_SECONDS} s to read")
    return ValueError(
        f"libclang gave up on the source (exit status {status}): it is nested too deeply, or takes "
        f"more than {MAX_GIGABYTES} GB to read"
    )


def _send(message: Any, stream: IO[bytes]) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


worker = _Worker()
atexit.register(worker.stop)
os.register_at_fork(after_in_child=worker.__init__)  # type: ignore[misc]


def serve() -> None:
    """The worker's side. It ends when its input does."""
    for limit, most in [(resource.RLIMIT_DATA, MAX_GIGABYTES << 30), (resource.RLIMIT_CORE, 0)]:
        with contextlib.suppress(ValueError):  # It is lower already.
            resource.setrlimit(limit, (most, most))
    sys.setrecursionlimit(_MAX_FRAMES)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_requests).start()


def _answer_requests() -> None:
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            folder, seconds, request = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                from gradsmith._compiler.frontends.cuda.lowering import read

                os.chdir(folder)
                answer: Any = read(*request)
            except Exception as error:
                answer = error
            _send(answer, sys.stdout.buffer)
