"""Elementwise ops, activations, reductions and losses, on a million elements and on sixteen."""

import functools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks.timing import Function, compare, interleaved, print_header, print_row

ANY, POSITIVE, UNIT = (-3.0, 3.0), (0.1, 3.0), (-0.95, 0.95)


@dataclass
class Case:
    name: str
    ours: Function
    stock: Function
    # For each input: a range of values, or a function from the side of the square to an array.
    inputs: tuple[Any, ...] = (ANY,)
    # Whether `stock` is one op of TensorFlow's, whose eager call is the one to match.
    single: bool = True

    def tensors(self, side: int, dtype: tf.DType) -> list[tf.Tensor]:
        random = np.random.default_rng(0)
        arrays = [
            spec(side) if callable(spec) else random.uniform(spec[0], spec[1], (side, side))
            for spec in self.inputs
        ]
        return [tf.constant(a, dtype if a.dtype.kind == "f" else None) for a in arrays]


def _same_name(names: str, *inputs: Any) -> Iterator[Case]:
    for name in names.split():
        stock = getattr(tf.math, name, None) or getattr(tf.nn, name)
        yield Case(name, getattr(gs, name), stock, inputs)


def _row(side: int) -> np.ndarray:
    return np.linspace(0.5, 1.5, side)


def _mask(side: int) -> np.ndarray:
    return np.random.default_rng(1).random((side, side)) < 0.5


def _reductions() -> Iterator[Case]:
    names = ["reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_logsumexp", "norm"]
    for name in names:
        for axis in (None, 0, 1):
            ours, stock = (
                functools.partial(getattr(module, name), axis=axis) for module in (gs, tf)
            )
            yield Case(f"{name}, axis {axis}", ours, stock, (POSITIVE,))


CASES = [
    *_same_name("add subtract multiply maximum minimum atan2", ANY, ANY),
    *_same_name("divide", ANY, POSITIVE),
    *_same_name("pow", POSITIVE, ANY),
    Case("add, a row", gs.add, tf.add, (ANY, _row)),
    Case("multiply, a row", gs.multiply, tf.multiply, (ANY, _row)),
    Case("copysign", gs.copysign, lambda x, y: tf.abs(x) * tf.sign(y), (ANY, ANY), single=False),
    *_same_name("negative abs sign square exp expm1 sin cos tan atan erf floor ceil round", ANY),
    *_same_name("sqrt rsqrt log log1p", POSITIVE),
    *_same_name("asin acos", UNIT),
    Case("cube", gs.cube, lambda x: x * x * x, single=False),
    Case("log10", gs.log10, lambda x: tf.math.log(x) * (1 / math.log(10)), (POSITIVE,), False),
    Case(
        "clip_by_value",
        lambda x: gs.clip_by_value(x, -1.0, 1.0),
        lambda x: tf.clip_by_value(x, -1.0, 1.0),
    ),
    Case("gaussian", gs.gaussian, lambda x: tf.exp(-0.5 * x * x) * math.tau**-0.5, single=False),
    Case("where", gs.where, tf.where, (_mask, ANY, ANY)),
    *_same_name("relu leaky_relu sigmoid tanh gelu silu softplus softmax log_softmax", ANY),
    Case("gelu, tanh form", lambda x: gs.gelu(x, True), lambda x: tf.nn.gelu(x, True)),
    *_reductions(),
    Case(
        "mse",
        gs.mse,
        lambda a, b: tf.reduce_mean(tf.math.squared_difference(a, b)),
        (ANY, ANY),
        False,
    ),
    Case(
        "softmax_cross_entropy, classes",
        gs.softmax_cross_entropy,
        tf.nn.sparse_softmax_cross_entropy_with_logits,
        (np.arange, ANY),
    ),
    Case(
        "softmax_cross_entropy, weights",
        gs.softmax_cross_entropy,
        tf.nn.softmax_cross_entropy_with_logits,
        (lambda side: np.tile(_row(side) / side, (side, 1)), ANY),
    ),
]


def _chosen(only: list[str]) -> list[Case]:
    return [case for case in CASES if not only or case.name.split(",")[0] in only]


def run(only: list[str]) -> None:
    print_header("1000 x 1000 elements", "op", "float32", "float64")
    speedups = []
    for case in _chosen(only):
        timings = [
            compare(case.ours, case.stock, case.tensors(1000, dtype))
            for dtype in (tf.float32, tf.float64)
        ]
        speedups.append([timing.speedup for timing in timings])
        print_row(case.name, *timings)
    columns = list(zip(*speedups, strict=True))
    print_row("**geometric mean**", *(f"{statistics.geometric_mean(c):.2f}x" for c in columns))
    print_row("**lowest**", *(f"{min(c):.2f}x" for c in columns))


def run_eager(only: list[str]) -> None:
    print_header("One eager call on 16 elements", "op", "ours, µs", "stock, µs", "cost")
    costs = []
    for case in (case for case in _chosen(only) if case.single):
        inputs = case.tensors(4, tf.float32)
        rounds = interleaved([functools.partial(f, *inputs) for f in (case.ours, case.stock)])
        ours, stock = np.median(rounds, axis=0)
        costs.append(np.median(rounds[:, 0] / rounds[:, 1]))
        print_row(case.name, f"{1e6 * ours:.1f}", f"{1e6 * stock:.1f}", f"{costs[-1]:.2f}x")
    print_row("**geometric mean**", "", "", f"{statistics.geometric_mean(costs):.2f}x")
    print_row("**highest**", "", "", f"{max(costs):.2f}x")
