"""Kernels from CUDA source, on the CPU."""

import pathlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import stock
from benchmarks.kernels import as_tensors, turned_images
from benchmarks.timing import Function, compare, interleaved, print_header, print_row
from examples.homography import warp

_FOLDER = pathlib.Path(__file__).parents[1] / "tests/cuda"
_TYPES = (tf.float32, tf.float64)


def _stencil() -> tuple[Function, list[tuple[int, ...]]]:
    kernel, side = gs.cuda_kernel(_FOLDER / "neighbours.cu", entry="stencil"), 2048

    def step(u: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        return kernel(u, tf.zeros_like(u), rate, side, side, (side // 32, side // 8), (32, 8))

    return step, [(side, side), ()]


def _product() -> tuple[Function, list[tuple[int, ...]]]:
    kernel = gs.cuda_kernel(_FOLDER / "shared.cu", entry="tiled_product", template_args=[16])
    side = 512

    def product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return kernel(a, b, tf.zeros_like(a), side, side, side, (side // 16, side // 16), (16, 16))

    return product, [(side, side)] * 2


def _nbody() -> tuple[Function, list[tuple[int, ...]]]:
    kernel, n = gs.cuda_kernel(_FOLDER / "neighbours.cu", entry="nbody"), 4096

    def forces(bodies: tf.Tensor, softening: tf.Tensor) -> tf.Tensor:
        return kernel(bodies, tf.zeros([n, 3], bodies.dtype), softening, n, n // 128, 128)

    return forces, [(n, 4), ()]


CASES = {
    "stencil, 2048 x 2048": _stencil,
    "product, 512 x 512 x 512 in tiles of 16": _product,
    "n-body, 4096": _nbody,
}


def _gradient_cost(function: Function, inputs: list[tf.Tensor]) -> str:
    """The graph of the gradients holds no forward op, since their kernel redoes what it needs."""

    def gradients(upstream: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(*inputs)
        return tape.gradient(value, list(inputs), upstream)

    def call(f: Function, *arguments: tf.Tensor) -> Callable[[], object]:
        concrete = tf.function(f, autograph=False).get_concrete_function(*arguments)
        return lambda: concrete(*arguments)

    value = function(*inputs)
    upstream = tf.random.stateless_uniform(value.shape, (0, 0), 0.5, 1.5, value.dtype)
    rounds = interleaved([call(gradients, upstream, *inputs), call(function, *inputs)])
    times = " / ".join(f"{1e3 * time:.2f}" for time in np.median(rounds, axis=0))
    return f"{np.median(rounds[:, 0] / rounds[:, 1]):.2f}x ({times})"


def run(only: list[str]) -> None:
    if not only or "warp" in only:
        print_header("CUDA source", "kernel", "float32", "float64")
        timings = (compare(warp, stock.resample, as_tensors(turned_images(), x)) for x in _TYPES)
        print_row("warp, 8 x 512 x 512 x 3", *timings)
    print_header(
        "A gradient's cost (milliseconds: gradient / forward)", "kernel", "float32", "float64"
    )
    for name, make in CASES.items():
        if not only or name.split(",")[0] in only:
            function, shapes = make()
            arrays = [np.random.default_rng(0).uniform(0.1, 1, shape) for shape in shapes]
            print_row(name, *(_gradient_cost(function, as_tensors(arrays, x)) for x in _TYPES))
