"""Each path has a process of its own, since Keras takes one backend. They take turns."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.timing import Timing, print_header, print_row

MODELS = ["curve", "table", "recommender", "lstm", "text"]
MODELS += ["convolutional", "mobile", "transformer", "dilated"]
_SCALES = [0.5, 1, 2]
# With the backend of Keras that each needs.
_PATHS = {"ours": "tensorflow", "graph": "tensorflow", "xla": "tensorflow"}
_PATHS |= {"jax": "jax", "pytorch": "torch"}
_ROUNDS = 3


def _measure(name: str, scale: float) -> Timing:
    with contextlib.ExitStack() as stack:

        def started(path: str) -> subprocess.Popen[str]:
            command = [sys.executable, "-m", "benchmarks.fit.worker", path, name, str(scale)]
            settings = {"KERAS_BACKEND": _PATHS[path], "CUDA_VISIBLE_DEVICES": ""}
            pipe = subprocess.PIPE
            return stack.enter_context(
                subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, env=os.environ | settings, text=True
                )
            )

        def seconds(worker: subprocess.Popen[str]) -> float:
            assert worker.stdin and worker.stdout
            print(file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        workers = list(map(started, _PATHS))
        # The first round compiles.
        return Timing(np.array([list(map(seconds, workers)) for _ in range(1 + _ROUNDS)])[1:])


def run(only: Sequence[str] = ()) -> None:
    if not all(map(importlib.util.find_spec, ["jax", "torch"])):
        print("\nfit needs its peers: pip install --group peers")
        return
    title = f"A step of model.fit (milliseconds: {' / '.join(_PATHS)})"
    print_header(title, "Model", *(f"At {scale} times its size" for scale in _SCALES))
    for name in only or MODELS:
        print_row(name, *(_measure(name, scale) for scale in _SCALES))
