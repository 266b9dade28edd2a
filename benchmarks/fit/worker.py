"""Trains one model on one path. For each line that it reads, it prints the seconds of a step."""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from benchmarks.fit import models

# In one call of `fit`, whose own start is then a small part, as in real training.
_EPOCHS = 3


def _training(path: str, name: str, scale: float) -> tuple[Callable[[], Any], int]:
    """A job, and its number of steps."""
    problem = getattr(models, name)(scale)
    model, steps = problem.model, _EPOCHS * len(problem.x) // problem.batch
    if path == "pytorch":
        from benchmarks.fit import torch_models

        epoch = torch_models.epoch_of(torch_models.MODELS[name](scale), problem)
        return lambda: [epoch() for _ in range(_EPOCHS)], steps
    if path == "ours":
        import gradsmith as gs

        warnings.simplefilter("error", gs.FallbackWarning)
        model = gs.accelerate(model)
    model.compile("adam", problem.loss, jit_compile=path in ("xla", "jax"))
    return lambda: model.fit(problem.x, problem.y, problem.batch, _EPOCHS, verbose=0), steps


if __name__ == "__main__":
    job, steps = _training(sys.argv[1], sys.argv[2], float(sys.argv[3]))
    for _ in sys.stdin:
        start = time.perf_counter()
        job()
        print((time.perf_counter() - start) / steps, flush=True)
