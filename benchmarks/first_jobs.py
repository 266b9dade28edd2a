"""What the first job of a process takes beyond a later one: tracing, and compiling.

Each path has a new process, or the first would load and convert much for the others.
"""

import functools
import os
import statistics
import tempfile
from collections.abc import Sequence

from benchmarks.fit import timing as fit
from benchmarks.fit import worker
from benchmarks.programs import timing as programs
from benchmarks.timing import in_new_process, in_turn, print_header, print_row


def _seconds_added(name: str, path: str, cache: str) -> float:
    """With the second job, which may hold a collection of garbage that the first has put off."""
    os.environ["GRADSMITH_CACHE"] = cache
    job = worker.training(path, name, 1)[0] if name in fit.MODELS else programs.job_of(name, path)
    first, second, third = in_turn([job], 3)[:, 0]
    return first + second - 2 * min(second, third)


def run(only: Sequence[str] = ()) -> None:
    title = "The first job adds (seconds: ours / the other)"
    print_header(title, "Job", "An empty cache, over XLA", "A warm cache, over graph mode")
    ratios = []
    for name in only or [*programs.MODULES, *fit.MODELS]:
        with tempfile.TemporaryDirectory() as cache:
            added = functools.partial(in_new_process, _seconds_added, name, cache=cache)
            pairs = [(added("ours"), added(other)) for other in ("xla", "graph")]
        ratios.append([ours / other for ours, other in pairs])
        print_row(f"`{name}`", *(f"{a / b:.2f} ({a:.2f} / {b:.2f})" for a, b in pairs))
    for title, column in zip(("Empty", "Warm"), zip(*ratios, strict=True), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"\n{title}: {mean:.2f} in the geometric mean, and at most {max(column):.2f}.")
