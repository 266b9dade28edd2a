"""`gs.accelerate` on the corpus, with its time to the first gradient, and on Keras models."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import corpus, keras_models, kernels, networks, simulations, stock
from benchmarks.timing import (
    Function,
    Timing,
    interleaved,
    print_header,
    print_row,
    time_agreeing,
    with_gradients,
)

_ROWS, _WIDTH, _BATCH = 4096, 64, 128
_TYPES = ("float32", "float64")


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GRADSMITH_CACHE=cache):
        yield


def _stock_paths(case: corpus.Case) -> Iterator[Callable[[], Any]]:
    yield with_gradients(case.function, case.inputs, jit_compile=False)
    under_xla = with_gradients(case.function, case.inputs, jit_compile=True)
    try:
        under_xla()
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
        return  # XLA cannot compile it, and its row shows two times.
    yield under_xla


def measure(case: corpus.Case) -> tuple[Timing, float]:
    start = time.perf_counter()
    ours = with_gradients(gs.accelerate(case.function), case.inputs, jit_compile=False)
    ours()
    first = time.perf_counter() - start
    return time_agreeing([ours, *_stock_paths(case)]), first


def _outside_and_inside(case: corpus.Case) -> tuple[Timing, Timing, float]:
    """With the tape around the accelerated function and in it, and the first gradient of that."""
    start = time.perf_counter()
    inside = with_gradients(case.function, case.inputs, around=gs.accelerate)
    inside()
    first = time.perf_counter() - start
    outside = with_gradients(gs.accelerate(case.function), case.inputs)
    rounds = time_agreeing([inside, outside, *_stock_paths(case)]).rounds
    return Timing(rounds[:, 1:]), Timing(np.delete(rounds, 1, axis=1)), first


def run(only: Sequence[str] = ()) -> None:
    columns = "Tape outside", "Tape inside"
    print_header("Unchanged code", "Function", "Input", *columns, "First gradient")
    speedups, waits = [], []
    with _empty_cache():
        for family in corpus.FAMILIES:
            for name, case in family(corpus.Draws("float32"), corpus.ITEMS).items():
                if only and family.__name__ not in only and name not in only:
                    continue
                *timings, first = _outside_and_inside(case)
                speedups.append([timing.speedup for timing in timings])
                waits.append(first)
                shape = " x ".join(
                    map(str, max((x.shape for x in case.inputs), key=lambda s: s.num_elements()))
                )
                print_row(f"`{name}`", shape, *timings, f"{first:.1f} s")
    print(f"\n{len(speedups)} functions, in float32.")
    for column, values in zip(columns, zip(*speedups, strict=True), strict=True):
        mean = statistics.geometric_mean(values)
        print(f"{column}: {mean:.2f}x in the geometric mean, and at least {min(values):.2f}x.")
    print(
        f"The first gradient takes {statistics.median(waits):.1f} s in the median, and at most "
        f"{max(waits):.1f} s."
    )


def run_steps(only: Sequence[str] = ()) -> None:
    """The value and the gradients in one accelerated function."""
    print_header("The tape inside", "Work", *_TYPES)

    def row(name: str, ours: Function, theirs: Function, arrays: list[np.ndarray]) -> None:
        timings = []
        for inputs in (kernels.as_tensors(arrays, tf.as_dtype(dtype)) for dtype in _TYPES):
            paths = (with_gradients(theirs, inputs, jit) for jit in (False, True))
            timings.append(
                time_agreeing([with_gradients(ours, inputs, around=gs.accelerate), *paths])
            )
        print_row(name, *timings)

    if not only or "chamfer" in only:
        clouds = kernels.normal((8, 2048, 3), (8, 2048, 3))
        row("chamfer, 8 x 2048 x 2048", kernels.chamfer, stock.chamfer, clouds)
        row("chamfer, written in stock ops", stock.plain_chamfer, stock.chamfer, clouds)
    for rows, widths in networks.SIZES if not only or "mlp" in only else ():
        forms = (networks.flat(mlp, "tanh") for mlp in (gs.mlp, stock.mlp))
        name = f"mlp, {rows} rows, {len(widths) - 1} layers of {max(widths)}"
        row(name, next(forms), next(forms), networks.mlp_arrays(rows, widths))


def run_simulations(only: Sequence[str] = ()) -> None:
    print_header("Loops and small matrices", "Work", *_TYPES, "First gradient")
    cases = [simulations.cases(dtype) for dtype in _TYPES]
    with _empty_cache():
        for name in (name for name in cases[0] if not only or name in only):
            timings, waits = zip(*(measure(one[name]) for one in cases), strict=True)
            print_row(f"`{name}`", *timings, f"{max(waits):.1f} s")


def _epoch(problem: keras_models.Problem, is_ours: bool, jit_compile: bool) -> Callable[[], Any]:
    model, loss, x, y = problem
    model = gs.accelerate(model) if is_ours else model
    model.compile("adam", loss, jit_compile=jit_compile)
    return lambda: model.fit(x, y, batch_size=_BATCH, verbose=0)


def run_models(only: Sequence[str] = ()) -> None:
    title = f"An epoch of {_ROWS} rows in model.fit, batch {_BATCH}"
    print_header(title, "Model", "Ours in graph mode", "Ours under XLA")
    paths = [(is_ours, jit) for is_ours in (True, False) for jit in (False, True)]
    for make in keras_models.MODELS:
        if not only or make.__name__ in only:
            epochs = [_epoch(make(_ROWS, _WIDTH), *path) for path in paths]
            rounds = interleaved(epochs)
            print_row(make.__name__, *(Timing(rounds[:, [ours, 2, 3]]) for ours in (0, 1)))
