"""Loops written by hand for one shape each, beside ours and stock, to show what room is left."""

import ctypes
import functools
import itertools
import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from benchmarks import dense, kernels, networks, ops, physics, stock
from benchmarks.timing import (
    Call,
    Timing,
    calls_of,
    check_agreement,
    empty_call,
    interleaved,
    print_header,
    print_row,
)
from examples.gallery.chamfer import chamfer
from examples.homography import warp
from gradsmith._runtime import toolchains

_FOLDER = pathlib.Path(__file__).parent
_FLAGS = ["-march=native", "-fopenmp", "-ffp-contract=fast", "-DGS_TARGET=by_hand"]


class Case(NamedTuple):
    source: str
    # The constants that it is compiled with.
    sizes: dict[str, int]
    # Ours, and then the stock paths.
    calls: list[Call]
    # What the loop reads besides the arguments of those.
    weights: tuple[Any, ...] = ()


def _chamfer(dtype: tf.DType) -> Case:
    inputs = kernels.as_tensors(kernels.normal((8, 2048, 3), (8, 2048, 3)), dtype)
    return Case("chamfer", {"kBatch": 8, "kPoints": 2048}, calls_of(chamfer, stock.chamfer, inputs))


def _warp(dtype: tf.DType) -> Case:
    inputs = kernels.as_tensors(kernels.turned_images(), dtype)
    return Case("warp", {"kBatch": 8, "kSide": 512}, calls_of(warp, stock.resample, inputs))


def _pairwise(dtype: tf.DType) -> Case:
    inputs = kernels.as_tensors(kernels.wide_clouds(2048, 2048, 128, 1), dtype)
    calls = calls_of(kernels.fields, kernels.stock_fields(128), inputs)
    return Case("pairwise", {"kPoints": 2048, "kCoordinates": 128}, calls)


def _mlp(rows: int, layers: int, units: int, dtype: tf.DType) -> Case:
    sizes = {"kRows": rows, "kLayers": layers, "kUnits": units, "kActivated": layers - 1}
    return Case("mlp", sizes, networks.mlp_calls(rows, [units] * (layers + 1), "tanh", dtype))


def _dense(rows: int, units: int, dtype: tf.DType) -> Case:
    sizes = {"kRows": rows, "kLayers": 1, "kUnits": units, "kActivated": 1}
    return Case("mlp", sizes, dense.dense_calls(rows, units, units, "tanh", dtype))


def _laplacian(layers: int, units: int, dtype: tf.DType) -> Case:
    model = physics.network("tanh", [units] * layers, dtype)
    calls = physics.laplacian_calls(model, physics.POINTS, ["derivatives, step accelerated"])
    sizes = {"kRows": physics.POINTS, "kLayers": layers, "kUnits": units}
    return Case("laplacian", sizes, calls, tuple(model.trainable_variables))


def _calls_of_op(name: str, axis: int, dtype: tf.DType) -> list[Call]:
    (case,) = (x for x in ops.CASES if x.name == f"{name}, axis {axis}")
    return calls_of(case.ours, case.stock, case.tensors(1000, dtype))


def _reduction(name: str, axis: int, dtype: tf.DType) -> Case:
    sizes = {"kSide": 1000, "kAxis": axis, "kIsNorm": int(name == "norm")}
    return Case("reduction", sizes, _calls_of_op(name, axis, dtype))


def _peaks(name: str, dtype: tf.DType) -> Case:
    sizes = {"kSide": 1000, "kIsSoft": int(name == "reduce_logsumexp")}
    return Case("peaks", sizes, _calls_of_op(name, 1, dtype))


CASES: dict[str, Callable[[tf.DType], Case]] = {
    "chamfer, 8 x 2048 x 2048": _chamfer,
    "warp, 8 x 512 x 512 x 3": _warp,
    "pairwise, 2048 x 2048, 128 coordinates": _pairwise,
    "mlp, 4096 rows, 4 layers of 64": functools.partial(_mlp, 4096, 4, 64),
    "mlp, 8192 rows, 8 layers of 20": functools.partial(_mlp, 8192, 8, 20),
    "dense, 4096 x 64 x 64": functools.partial(_dense, 4096, 64),
    "dense, 8192 x 20 x 20": functools.partial(_dense, 8192, 20),
    "laplacian, 4 layers of 64": functools.partial(_laplacian, 4, 64),
    "laplacian, 8 layers of 20": functools.partial(_laplacian, 8, 20),
    **{
        f"{name}, axis {axis}": functools.partial(_reduction, name, axis)
        for name, axis in itertools.product(["reduce_mean", "norm"], [0, 1])
    },
    "reduce_max, axis 1": functools.partial(_peaks, "reduce_max"),
    "reduce_logsumexp, axis 1": functools.partial(_peaks, "reduce_logsumexp"),
}


def _compiled(case: Case, dtype: tf.DType) -> Any:
    lines = [f"using T = {'float' if dtype == tf.float32 else 'double'};"]
    lines += [f"constexpr int {name} = {size};" for name, size in case.sizes.items()]
    with tempfile.TemporaryDirectory() as folder:
        source, library = pathlib.Path(folder, "loop.cc"), pathlib.Path(folder, "loop.so")
        source.write_text("\n".join([*lines, f'#include "{_FOLDER / case.source}.cc"']))
        toolchains.host(_FLAGS).build(source, library)
        # A thread that spins can keep the one that it waits for from their core, for milliseconds.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        return ctypes.CDLL(str(library)).run


def _pointers(arrays: list[np.ndarray]) -> list[Any]:
    """Each keeps its array alive."""
    return [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]


def by_hand(case: Case, dtype: tf.DType) -> Callable[[], list[Any]]:
    """A bare call of the loop, which writes to the same arrays each time."""
    loop, ours = _compiled(case, dtype), case.calls[0]
    inputs = [np.array(tensor) for tensor in (*ours.args, *case.weights)]
    outputs = [np.zeros_like(tensor) for tensor in ours()]

    def call() -> list[Any]:
        loop(*((ctypes.c_void_p * len(x))(*x) for x in pointers))
        return outputs

    pointers = _pointers(inputs), _pointers(outputs)
    return call


def _time(case: Case, dtype: tf.DType) -> list[object]:
    """As an op, the loop would also pay for a call of a graph. So that is added to its time."""
    paths: list[Callable[[], Any]] = [by_hand(case, dtype), *case.calls]
    check_agreement(paths)
    empty, loop, ours, *theirs = interleaved([empty_call(case.calls[0]), *paths]).T
    timings = (Timing(np.stack([x, *theirs], 1)) for x in (ours, loop + empty))
    return [*timings, f"{1e3 * np.median(loop):.2f}", f"{np.median(ours / (loop + empty)):.2f}x"]


def run(only: list[str]) -> None:
    types = [x for x in (tf.float32, tf.float64) if x.name in only] or [tf.float32, tf.float64]
    names = set(only) - {x.name for x in types}
    print_header(
        "Beside loops written by hand", "work", "type", "ours", "by hand", "bare loop, ms", "gap"
    )
    for (name, make), dtype in itertools.product(CASES.items(), types):
        if not names or name.split(",")[0] in names:
            print_row(name, dtype.name, *_time(make(dtype), dtype))
