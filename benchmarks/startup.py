"""What a new process pays: the import, and the first call of a kernel in time and memory."""

import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time

import tensorflow as tf

from benchmarks.kernels import clouds, field
from benchmarks.timing import print_header, print_row

_IMPORT = """
import time, tensorflow
start = time.perf_counter()
import gradsmith
print(time.perf_counter() - start)
"""


def _printed_by(program: str, **environment: str) -> list[float]:
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    return list(map(float, printed.split()))


def run_import(only: list[str]) -> None:
    print_header("import gradsmith, after import tensorflow", "runs", "median seconds")
    seconds = [_printed_by(_IMPORT)[0] for _ in range(5)]
    print_row(len(seconds), f"{statistics.median(seconds):.2f}")


def _megabytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def first_call(count: int, xla: bool) -> tuple[float, float]:
    """The seconds that `field` and its gradients take, and the megabytes that they add at most."""

    def gradients(*inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = field(*inputs)
        return [value, *tape.gradient(value, inputs)]

    inputs = [tf.constant(array, tf.float32) for array in clouds(count)]
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    start, before = time.perf_counter(), _megabytes("VmRSS")
    (tf.function(gradients, jit_compile=True) if xla else gradients)(*inputs)
    return time.perf_counter() - start, _megabytes("VmHWM") - before


def run_first_calls(only: list[str]) -> None:
    title = "The first call of field and its gradients, in a new process"
    print_header(title, "N = M", "cache", "called", "seconds", "MB added")
    calls = [(4096, False), (4096, False), (50_000, False), (50_000, True)]
    with tempfile.TemporaryDirectory() as cache:
        for count, xla in calls:
            state = "warm" if os.listdir(cache) else "empty"
            program = f"from {__name__} import first_call; print(*first_call({count}, {xla}))"
            seconds, megabytes = _printed_by(program, GRADSMITH_CACHE=cache)
            how = "under XLA" if xla else "eagerly"
            print_row(count, state, how, f"{seconds:.2f}", f"{megabytes:.0f}")
