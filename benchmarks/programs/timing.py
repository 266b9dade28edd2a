"""Times each program in a process of its own, with an empty cache."""

import concurrent.futures
import functools
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks.programs import Job
from benchmarks.timing import Timing, in_turn, print_header, print_row

# By module, which is imported only by the process that needs its libraries.
PROGRAMS = {
    "samplers": ["hmc", "nuts", "variational", "particle_filter"],
    "fits": ["lbfgs", "time_series", "gaussian_process", "adaptive_ode"],
    "simulations": ["greeks", "radio", "ising"],
    "training": ["gan", "policy_gradient", "deepxde"],
}
_ROUNDS = 5
# Relative to the norm. Rounding sends a chain on another way, whose means are about the same.
_AGREEMENT = 0.02


def _measure(module: str, name: str) -> tuple[Timing, list[float], float]:
    """The times of later jobs, what the first takes beyond those, and its difference."""
    warnings.simplefilter("error", gs.FallbackWarning)
    build = getattr(importlib.import_module(f"benchmarks.programs.{module}"), name)
    jobs: list[Job] = []
    results, firsts = [], []
    for function in gs.accelerate, tf.function, functools.partial(tf.function, jit_compile=True):
        job, start = build(function), time.perf_counter()
        try:
            results.append(np.asarray(job(), float))
        except tf.errors.OpError:
            if len(jobs) < 2:
                raise
            break  # XLA cannot compile it, and its row shows two times.
        jobs.append(job)
        firsts.append(time.perf_counter() - start)
    difference = float(np.linalg.norm(results[0] - results[1]) / np.linalg.norm(results[1]))
    if not difference <= _AGREEMENT:
        raise AssertionError(f"{name} gives {results[0]}, and graph mode {results[1]}")
    rounds = in_turn(jobs, _ROUNDS)
    return Timing(rounds), list(firsts - np.median(rounds, axis=0)), difference


def run(only: Sequence[str] = ()) -> None:
    print_header("Whole programs", "Program", "A job", "The first job adds, s", "Difference")
    speedups, context = [], multiprocessing.get_context("spawn")
    for module, name in ((module, name) for module, names in PROGRAMS.items() for name in names):
        if only and name not in only:
            continue
        with tempfile.TemporaryDirectory() as cache:
            use_cache = functools.partial(_use_cache, cache)
            with concurrent.futures.ProcessPoolExecutor(1, context, use_cache) as process:
                timing, waits, difference = process.submit(_measure, module, name).result()
        speedups.append(timing.speedup)
        print_row(f"`{name}`", timing, " / ".join(f"{x:.1f}" for x in waits), f"{difference:.0e}")
    mean = statistics.geometric_mean(speedups)
    print(f"\n{mean:.2f}x in the geometric mean, and at least {min(speedups):.2f}x.")


def _use_cache(folder: str) -> None:
    os.environ["GRADSMITH_CACHE"] = folder
