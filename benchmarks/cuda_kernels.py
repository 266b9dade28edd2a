"""Kernels from CUDA source, on the CPU."""

import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import stock
from benchmarks.cuda_workloads import WORKLOADS, Workload
from benchmarks.kernels import as_tensors, turned_images
from benchmarks.timing import Function, compare, interleaved, print_header, print_row
from examples.homography import warp

_FOLDER = pathlib.Path(__file__).parents[1] / "tests/cuda"
_TYPES = (tf.float32, tf.float64)


def _stencil(**options: Any) -> tuple[Function, list[tuple[int, ...]]]:
    kernel, side = gs.cuda_kernel(_FOLDER / "neighbours.cu", entry="stencil", **options), 2048

    def step(u: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        return kernel(u, tf.zeros_like(u), rate, side, side, (side // 32, side // 8), (32, 8))

    return step, [(side, side), ()]


def _product(**options: Any) -> tuple[Function, list[tuple[int, ...]]]:
    kernel = gs.cuda_kernel(
        _FOLDER / "shared.cu", entry="tiled_product", template_args=[16], **options
    )
    side = 512

    def product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return kernel(a, b, tf.zeros_like(a), side, side, side, (side // 16, side // 16), (16, 16))

    return product, [(side, side)] * 2


def _nbody(**options: Any) -> tuple[Function, list[tuple[int, ...]]]:
    kernel, n = gs.cuda_kernel(_FOLDER / "neighbours.cu", entry="nbody", **options), 4096

    def forces(bodies: tf.Tensor, softening: tf.Tensor) -> tf.Tensor:
        return kernel(bodies, tf.zeros([n, 3], bodies.dtype), softening, n, n // 128, 128)

    return forces, [(n, 4), ()]


CASES = {
    "stencil, 2048 x 2048": _stencil,
    "product, 512 x 512 x 512 in tiles of 16": _product,
    "n-body, 4096": _nbody,
}


def of_inputs(workload: Workload, **options: Any) -> tuple[Function, list[np.ndarray]]:
    """Its real results, as a function of each real array that does not start as zeros."""
    kernel = gs.cuda_kernel(
        _FOLDER / workload.file, entry=workload.entry, **workload.options, **options
    )
    launch = workload.make(np.random.default_rng(0))
    given = dict(enumerate(launch.arguments))
    arrays = {i: x for i, x in given.items() if isinstance(x, np.ndarray)}
    inputs = {i: x for i, x in arrays.items() if x.dtype.kind == "f" and x.any()}

    def function(*tensors: tf.Tensor) -> list[tf.Tensor]:
        arguments = given | dict(zip(inputs, tensors, strict=True))
        outputs = kernel(*arguments.values(), launch.grid, launch.block, launch.shared_bytes)
        return [y for y in tf.nest.flatten(outputs) if y.dtype.is_floating]

    return function, list(inputs.values())


def _gradients_of(function: Function) -> Function:
    def gradients(upstream: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(*inputs)
        return tape.gradient(value, list(inputs), upstream)

    return gradients


def _first_gradient(workload: Workload) -> tuple[float, Function, list[tf.Tensor]]:
    """The seconds from the source to the value and its gradients, with an empty cache."""
    # So small a cache holds no precompiled header, which a process's first kernels lack too.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, GRADSMITH_CACHE=cache, GRADSMITH_CACHE_MB="100"),
    ):
        start = time.perf_counter()
        function, arrays = of_inputs(workload)
        inputs = as_tensors(arrays, tf.float32)
        _gradients_of(function)(None, *inputs)
        return time.perf_counter() - start, function, inputs


def _gradient_cost(
    function: Function, unchecked: Function, inputs: list[tf.Tensor]
) -> tuple[str, float]:
    """A gradient in forward passes, and in gradients that do not look for races.

    The graph of the gradients holds no forward op, since their kernel redoes what it needs.
    """

    def call(f: Function, *arguments: tf.Tensor) -> Callable[[], object]:
        concrete = tf.function(f, autograph=False).get_concrete_function(*arguments)
        return lambda: concrete(*arguments)

    upstream = tf.nest.map_structure(
        lambda y: tf.random.stateless_uniform(y.shape, (0, 0), 0.5, 1.5, y.dtype), function(*inputs)
    )
    gradients = (call(_gradients_of(f), upstream, *inputs) for f in (function, unchecked))
    checked, plain, forward = interleaved([*gradients, call(function, *inputs)]).T
    times = f"{1e3 * np.median(checked):.2f} / {1e3 * np.median(forward):.2f}"
    return f"{np.median(checked / forward):.2f}x ({times})", float(np.median(checked / plain))


def run(only: list[str]) -> None:
    if not only or "warp" in only:
        print_header("CUDA source", "kernel", "float32", "float64")
        timings = (compare(warp, stock.resample, as_tensors(turned_images(), x)) for x in _TYPES)
        print_row("warp, 8 x 512 x 512 x 3", *timings)
    title, checks = "A gradient's cost (milliseconds: gradient / forward)", []
    print_header(title, "kernel", "float32", "races", "float64")
    for name, make in CASES.items():
        if not only or name.split(",")[0] in only:
            (function, shapes), (unchecked, _) = make(), make(check_races=False)
            arrays = [np.random.default_rng(0).uniform(0.1, 1, shape) for shape in shapes]
            (single, check), (double, _) = (
                _gradient_cost(function, unchecked, as_tensors(arrays, x)) for x in _TYPES
            )
            checks.append(check)
            print_row(name, single, f"{check:.2f}x", double)
    title = "The same for kernels in the idiom of public projects"
    print_header(title, "kernel", "float32", "races", "first")
    for name, workload in WORKLOADS.items():
        if not only or name in only:
            seconds, function, inputs = _first_gradient(workload)
            unchecked, _ = of_inputs(workload, check_races=False)
            cost, check = _gradient_cost(function, unchecked, inputs)
            checks.append(check)
            print_row(name, cost, f"{check:.2f}x", f"{seconds:.1f} s")
    if checks:
        print(f"\nLooking for races takes {statistics.geometric_mean(checks):.2f}x in the mean.")
