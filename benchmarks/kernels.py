"""Kernels written in Python, beside the same work in stock ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import stock
from benchmarks.inputs import turned_points
from benchmarks.timing import Function, compare, print_header, print_row
from examples.bundle_adjustment import residuals, scene
from examples.gallery.chamfer import chamfer
from examples.gallery.lennard_jones import crystal, energy
from examples.gallery.resample import resample


@gs.kernel
def field(x: tf.Tensor, y: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    d2 = gs.reduce_sum(gs.square(x[:, None, :] - y[None, :, :]), axis=-1)
    return gs.reduce_sum(gs.exp(-d2) * w, axis=1)


@gs.kernel
def fields(x: tf.Tensor, y: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    """With a column of w for each right-hand side."""
    d2 = gs.reduce_sum(gs.square(x[:, None, :] - y[None, :, :]), axis=-1)
    return gs.reduce_sum(gs.exp(-d2)[:, :, None] * w, axis=1)


def stock_fields(coordinates: int) -> list[Function]:
    """With many coordinates, the form without a matrix product takes seconds."""
    return [stock.fields_by_products, *[stock.fields] * (coordinates <= 8)]


def _chain(ops: Any) -> Function:
    def chain(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        gate = ops.sigmoid(x * y + 1)
        return ops.sqrt(ops.square(ops.tanh(x) - gate) + ops.exp(y)) * x

    return chain


chain = gs.kernel(_chain(gs))


def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.normal(size=shape) for shape in shapes]


def clouds(count: int) -> list[np.ndarray]:
    return normal((count, 3), (count, 3), (count,))


def wide_clouds(rows: int, columns: int, coordinates: int, sides: int) -> list[np.ndarray]:
    x, y, w = normal((rows, coordinates), (columns, coordinates), (columns, sides))
    return [x / coordinates**0.5, y / coordinates**0.5, w]


def turned_images() -> list[np.ndarray]:
    return [*normal((8, 512, 512, 3)), turned_points()]


def atoms() -> list[np.ndarray]:
    x, neighbours, box = crystal(28, 64, 2.75)
    kept = np.where(neighbours < 20_000, neighbours, -1)[:20_000]
    return [x[:20_000], kept, box, np.array(1.0), np.array(1.0)]


def _pairs() -> list[np.ndarray]:
    return normal((8, 2048, 3), (8, 2048, 3))


def _vectors() -> list[np.ndarray]:
    return normal((10**6,), (10**6,))


_FIELD, _SCENE = partial(clouds, 4096), partial(scene, 500, 100_000, 500_000)
_CASES: dict[str, tuple[Function, Function | list[Function], Callable[[], list[np.ndarray]]]] = {
    "field, 4096 x 4096": (field, stock.field, _FIELD),
    "field, beside a stock version tuned by hand": (field, stock.tuned_field, _FIELD),
    "field, beside another formula of matrix products": (field, stock.field_by_products, _FIELD),
    **{
        f"pairwise, 2048 x 2048, {d} coordinates, {r} right-hand sides": (
            fields,
            stock_fields(d),
            partial(wide_clouds, 2048, 2048, d, r),
        )
        for d, r in [(17, 1), (40, 1), (128, 1), (3, 17), (3, 40), (3, 128)]
    },
    "bundle adjustment, 500,000 observations": (residuals, stock.residuals, _SCENE),
    "chain of ten ops, a million elements": (chain, _chain(tf), _vectors),
    "chamfer, 8 x 2048 x 2048": (chamfer, stock.chamfer, _pairs),
    "chamfer, beside the same formula in stock ops": (chamfer, stock.plain_chamfer, _pairs),
    "resample, 8 x 512 x 512 x 3": (resample, stock.resample, turned_images),
    "lennard-jones, 20,000 x 64": (energy, stock.energy, atoms),
}


def as_tensors(arrays: list[np.ndarray], dtype: tf.DType) -> list[tf.Tensor]:
    return [tf.constant(array, dtype if array.dtype.kind == "f" else None) for array in arrays]


def run(only: list[str]) -> None:
    print_header("Kernels", "kernel", "float32", "float64")
    for name, (ours, theirs, draw) in _CASES.items():
        if not only or name.replace(",", " ").split()[0] in only:
            inputs = [as_tensors(draw(), dtype) for dtype in (tf.float32, tf.float64)]
            print_row(name, *(compare(ours, theirs, tensors) for tensors in inputs))
