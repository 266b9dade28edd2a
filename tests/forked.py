"""Runs a Python command in a fork of a process that has imported TensorFlow, and done no more."""

import atexit
import multiprocessing
import os
import pathlib
import runpy
import subprocess
import sys
import tempfile

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow"])


def run(command, environment, cwd):
    """As `subprocess.run`, for a script, `-c` or `-m`."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [pathlib.Path(folder, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_child, args=(command[1:], environment, cwd, streams))
        process.start()
        process.join()
        return subprocess.CompletedProcess(
            command, process.exitcode, *(stream.read_text() for stream in streams)
        )


def _child(arguments, environment, cwd, streams):
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    first, *rest = arguments
    sys.path.insert(0, os.getcwd() if first in ("-c", "-m") else os.path.dirname(first))
    sys.argv = arguments if first not in ("-c", "-m") else rest
    try:
        if first == "-c":
            exec(rest[0], {"__name__": "__main__"})
        elif first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(first, run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would leave without.
