"""Draws the charts from the rows that the suites have printed."""

import pathlib

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.fit.timing import MODELS
from benchmarks.timing import PRINTED, Timing

PATH = pathlib.Path(__file__).parents[1] / "docs/speed.png"
JOBS_PATH = PATH.with_name("jobs.png")

# The cells that a row begins with, and its label.
ROWS = {
    ("field, 4096 x 4096",): "kernel: field",
    ("bundle adjustment, 500,000 observations",): "kernel: bundle adjustment",
    ("chamfer, 8 x 2048 x 2048",): "kernel: Chamfer distance",
    ("resample, 8 x 512 x 512 x 3",): "kernel: bilinear resampling",
    ("lennard-jones, 20,000 x 64",): "kernel: Lennard-Jones",
    ("chain of ten ops, a million elements",): "kernel: ten elementwise ops",
    ("mlp, 8192 rows, 8 layers of 20, tanh",): "mlp: 8 layers of 20",
    ("mlp, 4096 rows, 4 layers of 64, tanh",): "mlp: 4 layers of 64",
    ("a step of Burgers, 10,000 points",): "derivatives: a step of Burgers",
    ("4096 x 64 x 64", "tanh"): "dense: 4096 x 64 x 64",
    ("1024 x 1024 x 1024", "tanh"): "dense: 1024 x 1024 x 1024",
}


def draw(machine: str) -> None:
    rows = (next(row for row in PRINTED if row[: len(start)] == start) for start in ROWS)
    speedups = np.array([[x.speedup for x in row if isinstance(x, Timing)] for row in rows])
    figure, axes = plt.subplots(figsize=(8, 4.8), layout="constrained")
    places = np.arange(len(ROWS))
    for shift, name, values in zip((-0.2, 0.2), ("float32", "float64"), speedups.T, strict=True):
        axes.bar_label(axes.barh(places + shift, values, 0.4, label=name), fmt=" %.1f", size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places, ROWS.values())
    axes.set_xlabel("value and gradients: times as fast as the faster of graph mode and XLA")
    axes.set_title(machine, size=9)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(PATH, dpi=90)


def draw_jobs(machine: str) -> None:
    """Each model of `fit`, at its own size."""
    rows = {row[0]: row[2] for row in PRINTED if row[1:2] == ("1",) and row[0] in MODELS}
    seconds = np.array(
        [np.median(x.rounds, axis=0) for x in rows.values() if isinstance(x, Timing)]
    )
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    places = np.arange(len(rows))
    for i, name in enumerate(["graph mode", "XLA", "Keras on JAX", "PyTorch"], 1):
        axes.bar(places + 0.2 * (i - 2.5), seconds[:, i] / seconds[:, 0], 0.2, label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(places, map(str, rows), size=8)
    axes.set(yscale="log", ylabel="time of a step, as a multiple of ours")
    axes.set_yticks(ticks := [1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.set_title(machine, size=9)
    axes.legend(ncols=4)
    figure.savefig(JOBS_PATH, dpi=90)
