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


def _measure(name: str, scale: float, paths: dict[str, str]) -> Timing:
    """The times of a step."""
    with contextlib.ExitStack() as stack:

        def started(path: str) -> subprocess.Popen[str]:
            command = [sys.executable, "-m", "benchmarks.fit.worker", path, name, str(scale)]
            settings = {"KERAS_BACKEND": paths[path], "CUDA_VISIBLE_DEVICES": ""}
            pipe = subprocess.PIPE
            return stack.enter_context(
                subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, env=os.environ | settings, text=True
                )
            )

        def answer(worker: subprocess.Popen[str], asks: bool = True) -> float:
            assert worker.stdin and worker.stdout
            if asks:
                print(file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        workers = list(map(started, paths))
        steps = np.array([answer(worker, asks=False) for worker in workers])
        _, *later = np.array([list(map(answer, workers)) for _ in range(1 + _ROUNDS)])
        return Timing(later / steps)


def _has_peers() -> bool:
    if not (found := all(map(importlib.util.find_spec, ["jax", "torch"]))):
        print("\nfit needs its peers: pip install --group peers")
    return found


def run(only: Sequence[str] = ()) -> None:
    """`only` has names of models, and scales."""
    if not _has_peers():
        return
    scales = [x for x in _SCALES if str(x) in only] or _SCALES
    title = f"A step of model.fit (milliseconds: {' / '.join(_PATHS)})"
    print_header(title, "Model", "Times its size", "A step")
    for name in [x for x in MODELS if x in only] or MODELS:
        for scale in scales:
            print_row(name, str(scale), _measure(name, scale, _PATHS))


def run_torch_compile(only: Sequence[str] = ()) -> None:
    print_header("A step of model.fit, beside torch.compile", "Model", "A step")
    for name in (only or MODELS) if _has_peers() else ():
        print_row(name, _measure(name, 1, {"ours": "tensorflow", "torch.compile": "torch"}))
