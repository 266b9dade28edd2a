import argparse
import os
import pathlib
import platform
import re
import warnings

import tensorflow as tf

import gradsmith as gs
from benchmarks import (
    accelerate,
    by_hand,
    calls,
    chart,
    cliffs,
    cuda_kernels,
    dense,
    first_jobs,
    kernels,
    networks,
    ops,
    physics,
    startup,
    sweep,
    xla,
)
from benchmarks.fit import applications, feeding
from benchmarks.fit import timing as fit
from benchmarks.programs import timing as programs
from gradsmith import _native

SUITES = {
    "accelerate": accelerate.run,
    "steps": accelerate.run_steps,
    "simulations": accelerate.run_simulations,
    "models": accelerate.run_models,
    "fit": fit.run,
    "torch_compile": fit.run_torch_compile,
    "applications": applications.run,
    "feeding": feeding.run,
    "programs": programs.run,
    "first_jobs": first_jobs.run,
    "calls": calls.run,
    "cliffs": cliffs.run,
    "kernels": kernels.run,
    "cuda": cuda_kernels.run,
    "networks": networks.run,
    "physics": physics.run,
    "first": startup.run_first_calls,
    "xla": xla.run,
    "import": startup.run_import,
    "dense": dense.run,
    "ops": ops.run,
    "eager": ops.run_eager,
    "by_hand": by_hand.run,
    "sweep": lambda only: sweep.run(only, machine()),
}


def cpu_name() -> str:
    path = pathlib.Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(.+?)\s*: (.+)$", path.read_text(), re.M)) if path.exists() else {}
    if "model name" not in facts:
        return platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


def machine() -> str:
    return f"{cpu_name()}, {os.cpu_count()} cores, {_native.current_backend()}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suite", nargs="?", choices=SUITES, help="run just this one")
    parser.add_argument(
        "only", nargs="*", help="just these ops or kernels or, for dense, these row counts"
    )
    arguments = parser.parse_args()

    warnings.simplefilter("error", gs.FallbackWarning)
    tf.config.set_visible_devices([], "GPU")
    print(f"{machine()}, TensorFlow {tf.__version__}")
    print("Speed-up over the faster stock path (milliseconds: ours / graph mode / XLA)")
    for name, run in SUITES.items():
        if arguments.suite in (None, name):
            run(arguments.only)
    if arguments.suite is None:
        chart.draw(machine())
        chart.draw_jobs(machine())


if __name__ == "__main__":
    main()
