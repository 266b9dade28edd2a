"""Times each program in a process of its own."""

import functools
import importlib
import statistics
import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks.programs import Job
from benchmarks.timing import Timing, in_new_process, in_turn, print_header, print_row

# By module, which is imported only by the process that needs its libraries.
_PROGRAMS = {
    "samplers": ["hmc", "nuts", "variational", "particle_filter"],
    "fits": ["lbfgs", "time_series", "gaussian_process", "adaptive_ode"],
    "simulations": ["greeks", "radio", "ising"],
    "training": ["gan", "policy_gradient", "deepxde"],
}
MODULES = {name: module for module, names in _PROGRAMS.items() for name in names}
_PATHS = {"ours": gs.accelerate, "graph": tf.function}
_PATHS |= {"xla": functools.partial(tf.function, jit_compile=True)}
_ROUNDS = 5
# Relative to the norm. Rounding sends a chain on another way, whose means are about the same.
_AGREEMENT = 0.02


def job_of(name: str, path: str) -> Job:
    warnings.simplefilter("error", gs.FallbackWarning)
    module = importlib.import_module(f"benchmarks.programs.{MODULES[name]}")
    return getattr(module, name)(_PATHS[path])


def _measure(name: str) -> tuple[Timing, float]:
    """The times of later jobs, and the difference of the first from graph mode's."""
    jobs, results = [], []
    for path in _PATHS:  # Each is made just before it runs, since making one may set seeds.
        jobs.append(job_of(name, path))
        results.append(np.asarray(jobs[-1](), float))
    ours, stock, _ = results
    difference = float(np.linalg.norm(ours - stock) / np.linalg.norm(stock))
    if not difference <= _AGREEMENT:
        raise AssertionError(f"{name} gives {ours}, and graph mode {stock}")
    return Timing(in_turn(jobs, _ROUNDS)), difference


def run(only: Sequence[str] = ()) -> None:
    print_header("Whole programs", "Program", "A job", "Difference")
    speedups = []
    for name in only or MODULES:
        timing, difference = in_new_process(_measure, name)
        speedups.append(timing.speedup)
        print_row(f"`{name}`", timing, f"{difference:.0e}")
    mean = statistics.geometric_mean(speedups)
    print(f"\n{mean:.2f}x in the geometric mean, and at least {min(speedups):.2f}x.")
