"""Varies one size of a benchmark at a time, in float32, to show any cliff."""

import pathlib
from collections.abc import Callable

import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

from benchmarks import dense, kernels, networks, physics, stock
from benchmarks.timing import (
    Call,
    Function,
    Timing,
    calls_of,
    check_agreement,
    empty_call,
    interleaved,
    print_header,
    print_row,
)
from examples.bundle_adjustment import residuals, scene
from examples.gallery.chamfer import chamfer
from examples.gallery.lennard_jones import energy
from examples.gallery.resample import resample

PATH = pathlib.Path(__file__).parents[1] / "docs/sweep.png"

# Each size at which the code may change its way is followed by its neighbour.
WIDTHS = [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256]
ROWS = [1, 8, 9, 64, 65, 1024, 1025, 16_384, 16_385]
_ROUNDS = 12
# The points under this speed-up are listed.
_SLOW = 0.9


def _calls(
    ours: Function, theirs: Function | list[Function], arrays: list[np.ndarray]
) -> list[Call]:
    return calls_of(ours, theirs, kernels.as_tensors(arrays, tf.float32))


def _pairwise(rows: int = 1024, coordinates: int = 3, sides: int = 1) -> list[Call]:
    arrays = kernels.wide_clouds(rows, 1024, coordinates, sides)
    return _calls(kernels.fields, kernels.stock_fields(coordinates), arrays)


def _chamfer(rows: int = 1024, coordinates: int = 3) -> list[Call]:
    arrays = kernels.normal((2, rows, coordinates), (2, 1024, coordinates))
    # With few coordinates the matrix product is too coarse to find the same neighbours.
    forms = [stock.chamfer] * (coordinates <= 17) + [stock.chamfer_by_products] * (coordinates >= 8)
    distances = [lambda x, y, f=f: f(x, y)[0] for f in (chamfer, *forms)]
    return _calls(distances[0], distances[1:], arrays)


def _resample(points: int = 16_384, channels: int = 3) -> list[Call]:
    places = np.random.default_rng(0).uniform(-1, 128, (1, 1, points, 2))
    return _calls(resample, stock.resample, [*kernels.normal((1, 128, 128, channels)), places])


def _energy(atoms: int = 4096, neighbours: int = 64) -> list[Call]:
    random = np.random.default_rng(0)
    x = np.indices([26] * 3).reshape(3, -1).T[:atoms] * 1.15 + random.uniform(0, 0.1, (atoms, 3))
    others = (np.arange(atoms)[:, None] + random.integers(1, 700, (atoms, neighbours))) % atoms
    listed = np.where(others == np.arange(atoms)[:, None], -1, others).astype(np.int32)
    return _calls(energy, stock.energy, [x, listed, np.full(3, 30.0), *np.ones(2)])


def _bundle(observations: int) -> list[Call]:
    return _calls(residuals, stock.residuals, scene(50, 1000, observations))


def _mlp(rows: int = 4096, width: int = 32) -> list[Call]:
    return networks.mlp_calls(rows, [width] * 5, "tanh", tf.float32)


def _dense(rows: int = 4096, width: int = 32) -> list[Call]:
    return dense.dense_calls(rows, width, width, "tanh", tf.float32)


def _laplacian(points: int = 2048, width: int = 32) -> list[Call]:
    model = physics.network("tanh", [width] * 3, tf.float32)
    return physics.laplacian_calls(model, points, ["derivatives"])


# The benchmark, and the size that varies.
_SWEEPS: list[tuple[str, Callable[..., list[Call]], str, list[int]]] = [
    ("pairwise", _pairwise, "coordinates", WIDTHS),
    ("pairwise", _pairwise, "sides", WIDTHS),
    ("chamfer", _chamfer, "coordinates", WIDTHS),
    ("resample", _resample, "channels", WIDTHS),
    ("lennard-jones", _energy, "neighbours", WIDTHS),
    ("mlp", _mlp, "width", WIDTHS),
    ("dense", _dense, "width", WIDTHS),
    ("derivatives", _laplacian, "width", WIDTHS),
    ("pairwise", _pairwise, "rows", ROWS),
    ("chamfer", _chamfer, "rows", ROWS),
    ("resample", _resample, "points", ROWS),
    ("lennard-jones", _energy, "atoms", ROWS[1:]),
    ("bundle", _bundle, "observations", ROWS),
    ("mlp", _mlp, "rows", ROWS),
    ("dense", _dense, "rows", ROWS),
    ("derivatives", _laplacian, "points", ROWS),
]


def _time(calls: list[Call]) -> tuple[Timing, Timing]:
    """Of ours, and of an empty graph in its place, which no op can beat."""
    check_agreement(calls)
    empty, ours, *theirs = interleaved([empty_call(calls[0]), *calls], _ROUNDS).T
    return Timing(np.stack([ours, *theirs], 1)), Timing(np.stack([empty, *theirs], 1))


def _steps(calls: dict[int, list[Call]]) -> dict[int, float]:
    """How much our time changes from each size of 8 or more to its neighbour, side by side."""
    steps = {}
    for n in (n for n in calls if n >= 8 and n + 1 in calls):
        ratio = Timing(interleaved([calls[n][0], calls[n + 1][0]], _ROUNDS)).speedup
        steps[n] = max(ratio, 1 / ratio)
    return steps


def _draw(found: dict[tuple[str, str], dict[int, Timing]], machine: str) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), sharey=True, layout="constrained")
    colours = {name: f"C{i}" for i, name in enumerate(dict.fromkeys(name for name, _ in found))}
    for (name, size), timings in found.items():
        style = {
            "color": colours[name],
            "marker": ".",
            "linestyle": "--" if size == "sides" else "-",
        }
        speedups = [timing.speedup for timing in timings.values()]
        panels[int(list(timings) != WIDTHS)].loglog(
            list(timings), speedups, label=f"{name}: {size}", **style
        )
    for panel, label in zip(panels, ("width", "rows"), strict=True):
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.set_xlabel(label)
        panel.legend(fontsize=7, ncols=2)
    panels[0].set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    panels[0].set_ylabel("times as fast as the fastest stock path")
    figure.suptitle(machine, size=9)
    figure.savefig(PATH, dpi=90)


def run(only: list[str], machine: str) -> None:
    print_header("One size at a time", "sweep", "lowest", "largest step", "size: speed-up (our ms)")
    found, slow = {}, []
    for name, make, size, lengths in (x for x in _SWEEPS if not only or {x[0], x[2]} >= set(only)):
        calls = {n: make(**{size: n}) for n in lengths}
        points = {n: _time(calls[n]) for n in lengths}
        timings = found[name, size] = {n: ours for n, (ours, _) in points.items()}
        slow += [(f"{name}, {n} {size}", *x) for n, x in points.items() if x[0].speedup < _SLOW]
        lowest, steps = min(timings, key=lambda n: timings[n].speedup), _steps(calls)
        steepest = max(steps, key=steps.__getitem__)
        print_row(
            f"{name}, {size}",
            f"{timings[lowest].speedup:.2f}x at {lowest}",
            f"{steps[steepest]:.2f}x after {steepest}",
            ", ".join(f"{n}: {x.speedup:.1f} ({1e3 * x.seconds:.2f})" for n, x in timings.items()),
        )
    print_header(f"The points under {_SLOW}", "point", "ours", "an empty graph")
    for row in slow:
        print_row(*row)
    if not only:
        _draw(found, machine)
