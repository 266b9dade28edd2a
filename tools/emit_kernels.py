"""Writes the kernels that the native check runs, which must do without Python, into a folder."""

import pathlib
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import gradsmith as gs
from gradsmith._compiler.graph.ir import DTYPES


@gs.kernel
def pairwise(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return gs.reduce_logsumexp(-gs.square(x[:, None] - y), axis=1)


@gs.kernel
def lookup(x: tf.Tensor, y: tf.Tensor, places: tf.Tensor) -> tuple[tf.Tensor, ...]:
    nearest = gs.argmin(abs(x[:, None] - y), axis=1)
    return gs.gather(y, places * 2 + 1) * x, nearest, gs.searchsorted(y, x) % 7 > 3


# The kernel, its type, whether this is its gradient, and that code's inputs for lengths n and m.
Inputs = Callable[[int, int], list[tuple[str, list[int]]]]
REAL = "the kernel's type"
CASES: dict[str, tuple[Any, str, bool, Inputs]] = {
    "pairwise": (pairwise, "float32", False, lambda n, m: [(REAL, [n]), (REAL, [m])]),
    "pairwise_gradient": (
        pairwise,
        "float64",
        True,
        lambda n, m: [(REAL, [n]), (REAL, [m]), (REAL, [n, 1]), (REAL, [n, 1]), (REAL, [n])],
    ),
    "lookup": (lookup, "float64", False, lambda n, m: [(REAL, [n]), (REAL, [m]), ("int32", [n])]),
    "lookup_gradient": (
        lookup,
        "float32",
        True,
        lambda n, m: [(REAL, [n]), (REAL, [m]), ("int32", [n]), (REAL, [n])],
    ),
}


def main(folder: pathlib.Path) -> None:
    for name, (kernel, dtype, gradient, inputs) in CASES.items():
        count = kernel.python.__code__.co_argcount
        specs = [
            tf.TensorSpec(shape, dtype if t is REAL else t) for t, shape in inputs(67, 45)[:count]
        ]
        tf.function(kernel).get_concrete_function(*specs)
        lines = ""
        for size, lengths in [("small", (67, 45)), ("long", (3, 4200))]:
            described = [
                (DTYPES.index(dtype if t is REAL else t), len(s), *s) for t, s in inputs(*lengths)
            ]
            lines += f"// {size}: {' '.join(str(number) for one in described for number in one)}\n"
        for target, suffix in [("cpu", "cc"), ("cuda", "cu")]:
            (folder / f"{name}.{suffix}").write_text(lines + kernel.source(target, gradient))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
