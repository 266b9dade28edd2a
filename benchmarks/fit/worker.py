"""Trains one model on one path.

It prints the steps of a job, and then for each line that it reads the seconds of one.
"""

import functools
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from benchmarks.fit import models

# In one call of `fit`, whose own start is then a small part, as in real training.
_EPOCHS = 3


def training(path: str, name: str, scale: float) -> tuple[Callable[[], Any], int]:
    """A job, and its number of steps."""
    problem = getattr(models, name)(scale)
    model, steps = problem.model, _EPOCHS * len(problem.x) // problem.batch
    if "torch" in path:
        from benchmarks.fit import torch_models

        module = torch_models.MODELS[name](scale)
        if path == "torch.compile":
            module.compile()
        epoch = torch_models.epoch_of(module, problem)
        return lambda: [epoch() for _ in range(_EPOCHS)], steps
    if path == "ours":
        import gradsmith as gs

        warnings.simplefilter("error", gs.FallbackWarning)

    @functools.cache  # In the first job, since `accelerate` starts on its work at once.
    def compiled() -> Any:
        found = gs.accelerate(model) if path == "ours" else model
        found.compile("adam", problem.loss, jit_compile=path in ("xla", "jax"))
        return found

    return lambda: compiled().fit(problem.x, problem.y, problem.batch, _EPOCHS, verbose=0), steps


if __name__ == "__main__":
    job, steps = training(sys.argv[1], sys.argv[2], float(sys.argv[3]))
    print(steps, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        job()
        print(time.perf_counter() - start, flush=True)
