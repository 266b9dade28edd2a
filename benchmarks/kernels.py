"""Kernels written in Python: their speed, their memory and the time to their first result."""

import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import stock
from benchmarks.timing import Function, compare, print_header, print_row
from examples.bundle_adjustment import residuals, scene
from examples.gallery.chamfer import chamfer
from examples.gallery.lennard_jones import crystal, energy
from examples.gallery.resample import resample


@gs.kernel
def field(x: tf.Tensor, y: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    d2 = gs.reduce_sum(gs.square(x[:, None, :] - y[None, :, :]), axis=-1)
    return gs.reduce_sum(gs.exp(-d2) * w, axis=1)


def _chain(ops: Any) -> Function:
    def chain(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        gate = ops.sigmoid(x * y + 1)
        return ops.sqrt(ops.square(ops.tanh(x) - gate) + ops.exp(y)) * x

    return chain


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.normal(size=shape) for shape in shapes]


def _clouds(count: int) -> list[np.ndarray]:
    return _normal((count, 3), (count, 3), (count,))


def _images() -> list[np.ndarray]:
    """Each is turned, and a little larger than its frame."""
    images, (y, x) = _normal((8, 512, 512, 3))[0], np.mgrid[-256:256, -256:256]
    turned = (x + 1j * y) * 1.05 * np.exp(1j * np.linspace(-0.5, 0.5, 8))[:, None, None]
    return [images, np.stack([turned.real, turned.imag], -1) + 256.3]


def _atoms() -> list[np.ndarray]:
    x, neighbours, box = crystal(28, 64, 2.75)
    kept = np.where(neighbours < 20_000, neighbours, -1)[:20_000]
    return [x[:20_000], kept, box, np.array(1.0), np.array(1.0)]


def _cases() -> Iterator[tuple[str, Function, Function, Callable[[], list[np.ndarray]]]]:
    yield "field, 4096 x 4096", field, stock.field, lambda: _clouds(4096)
    yield (
        "field, beside a stock version tuned by hand",
        field,
        stock.tuned_field,
        lambda: _clouds(4096),
    )
    yield (
        "bundle adjustment, 500,000 observations",
        residuals,
        stock.residuals,
        lambda: scene(500, 100_000, 500_000),
    )
    yield (
        "chain of ten ops, a million elements",
        gs.kernel(_chain(gs)),
        _chain(tf),
        lambda: _normal((10**6,), (10**6,)),
    )
    yield (
        "chamfer, 8 x 2048 x 2048",
        chamfer,
        stock.chamfer,
        lambda: _normal((8, 2048, 3), (8, 2048, 3)),
    )
    yield (
        "chamfer, beside the same formula in stock ops",
        chamfer,
        stock.plain_chamfer,
        lambda: _normal((8, 2048, 3), (8, 2048, 3)),
    )
    yield "resample, 8 x 512 x 512 x 3", resample, stock.resample, _images
    yield "lennard-jones, 20,000 x 64", energy, stock.energy, _atoms


def run(only: list[str]) -> None:
    print_header("Kernels", "kernel", "float32", "float64")
    for name, ours, theirs, draw in _cases():
        if only and name.replace(",", " ").split()[0] not in only:
            continue
        arrays = draw()
        timings = [
            compare(
                ours,
                theirs,
                [tf.constant(a, dtype if a.dtype.kind == "f" else None) for a in arrays],
            )
            for dtype in (tf.float32, tf.float64)
        ]
        print_row(name, *timings)


def _megabytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def first_call(count: int) -> tuple[float, float]:
    """The seconds that `field` and its gradients take, and how far the memory peaks above its start."""
    inputs = [tf.constant(array, tf.float32) for array in _clouds(count)]
    start, before = time.perf_counter(), _megabytes("VmRSS")
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = field(*inputs)
    tape.gradient(value, inputs)
    seconds = time.perf_counter() - start
    return seconds, _megabytes("VmHWM") - before


def run_first_calls(only: list[str]) -> None:
    print_header(
        "The first call of field and its gradients, in a new process",
        "N = M",
        "cache",
        "seconds",
        "MB added",
    )
    with tempfile.TemporaryDirectory() as cache:
        for count, state in [(4096, "empty"), (4096, "warm"), (50_000, "warm")]:
            program = f"from benchmarks.kernels import first_call; print(*first_call({count}))"
            environment = {**os.environ, "GRADSMITH_CACHE": cache, "CUDA_VISIBLE_DEVICES": ""}
            printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
            seconds, megabytes = map(float, printed.split())
            print_row(count, state, f"{seconds:.2f}", f"{megabytes:.0f}")
