"""`gs.accelerate` on the corpus: its speed, and its time to the first gradient."""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from unittest import mock

import gradsmith as gs
from benchmarks import corpus
from benchmarks.timing import Timing, print_header, print_row, time_agreeing, with_gradients


def measure(case: corpus.Case) -> tuple[Timing, float]:
    start = time.perf_counter()
    ours = with_gradients(gs.accelerate(case.function), case.inputs, jit_compile=False)
    ours()
    first = time.perf_counter() - start
    stock = (with_gradients(case.function, case.inputs, jit) for jit in (False, True))
    return time_agreeing([ours, *stock]), first


def run(only: Sequence[str] = ()) -> None:
    print_header("Unchanged code", "Function", "Input", "float32", "First gradient")
    speedups, waits = [], []
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GRADSMITH_CACHE=cache):
        for family in corpus.FAMILIES:
            for name, case in family(corpus.Draws("float32"), corpus.ITEMS).items():
                if only and family.__name__ not in only and name not in only:
                    continue
                timing, first = measure(case)
                speedups.append(timing.speedup)
                waits.append(first)
                shape = " x ".join(
                    map(str, max((x.shape for x in case.inputs), key=lambda s: s.num_elements()))
                )
                print_row(f"`{name}`", shape, timing, f"{first:.1f} s")
    print(
        f"\n{len(speedups)} functions: {statistics.geometric_mean(speedups):.2f}x in the geometric "
        f"mean, and at least {min(speedups):.2f}x. The first gradient takes "
        f"{statistics.median(waits):.1f} s in the median, and at most {max(waits):.1f} s."
    )
