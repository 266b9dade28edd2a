"""The work that goes into the kit.

The small cases come from the table of ops, the gallery's recipes and the suite of CUDA kernels, so
whatever joins those joins the kit. The large ones have the sizes of the benchmarks.
"""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import gradsmith as gs
from benchmarks import cuda_kernels, dense, kernels, networks, ops, simulations
from examples.bundle_adjustment import scene
from examples.homography import warp
from gpu_kit.kit import ROOT, Input
from gradsmith import _selftest
from gradsmith._tf.records import RECORDS

sys.path.append(str(ROOT / "tests"))
import modern_cuda_cases
import recipes

_FULL = ("float32", "float64")
_ALL = ("float16", "bfloat16", *_FULL)
_WITH_VARIABLES = ("gru", "lstm")


@dataclasses.dataclass
class Work:
    name: str
    family: str
    function: Callable[..., Any]
    # Each an array or an Input. Real ones take on the type of the case.
    arguments: Sequence[Any]
    dtypes: Sequence[str]
    is_large: bool = False
    torch_form: str = ""


@gs.kernel
def _roots(a: Any) -> Any:
    """Each item stops when it is done."""
    return gs.while_loop(lambda x: abs(x * x - a) > 1e-5 * a, lambda x: (x + a / x) / 2, [a])[0]


@gs.kernel
def _noisy(x: Any, seed: Any) -> Any:
    """With TensorFlow's random numbers."""
    noise = tf.random.stateless_normal(tf.shape(x), seed, dtype=x.dtype)
    return tf.nn.experimental.stateless_dropout(tf.sin(x + noise), 0.25, seed + 1)


@gs.kernel
def _recurrent(xs: Any, w: Any) -> Any:
    """Its gradient adds a product to a total in each step."""
    return gs.foldl(lambda h, x: gs.tanh(h @ w + x), xs)


@gs.kernel
def _pooled(images: Any, filters: Any) -> Any:
    features = gs.tanh(gs.conv(images, filters, [1, 2], "SAME"))
    return gs.max_pool(features, 2, 2, "SAME") + gs.avg_pool(features, 3, 2, "SAME")


@gs.kernel
def _attended(queries: Any, keys: Any) -> Any:
    return gs.softmax(tf.einsum("bqd,bkd->bqk", queries, keys)) @ keys


@gs.kernel
def _edited(table: Any, rows: Any) -> Any:
    """Each step swaps two rows, and the last replaces many at once."""

    def step(i: Any, table: Any) -> Any:
        pair = tf.stack([rows[i], rows[i] // 2])
        swapped = tf.sin(tf.gather(table, pair[::-1]))
        return i + 1, tf.tensor_scatter_nd_update(table, pair[:, None], swapped)

    table = tf.while_loop(lambda i, _: i < 4, step, (0, table))[1]
    return tf.tensor_scatter_nd_update(table, tf.range(20)[:, None] // 2, table[:20] * 2)


@gs.kernel
def _tried(x: Any) -> Any:
    counts = tf.random.stateless_poisson(x.shape, [1, 2], 30 * x * x, x.dtype)
    counts = tf.random.stateless_binomial(x.shape, [3, 4], 2 * counts, x * x, x.dtype)
    return tf.random.stateless_gamma(x.shape, [5, 6], counts + x * x + 0.5, dtype=x.dtype)


@gs.kernel
def _updated(table: Any, rows: Any) -> Any:
    """As an optimizer changes an embedding."""
    return tf.tensor_scatter_nd_add(table, rows[:, None], gs.sin(gs.gather(table, rows)))


@gs.kernel
def _ranked(x: Any) -> Any:
    return gs.cumsum(gs.top_k(gs.sin(x), 70).values, axis=1)


@gs.kernel
def _solved(x: Any, b: Any) -> Any:
    a = gs.sin(x) / 20 + gs.linalg.diag(x[..., 0] * 0 + 1)
    whitened = gs.linalg.cholesky_solve(gs.linalg.cholesky(a), b)
    return gs.linalg.solve(a[:, ::-1], whitened) * gs.linalg.slogdet(a)[1][:, None, None]


_MEETING = """__global__ void meeting(const float* x, const int* places, float* y) {
  const int t = threadIdx.x;
  if (t % 3) y[places[t]] = x[t] * __shfl_xor_sync(~0u, x[t], 1);
  else y[places[t]] = sinf(__shfl_xor_sync(~0u, x[t] * x[t], 2));
}"""


def _meeting(x: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Lanes meet across a branch, and each gradient looks for races."""
    return gs.cuda_kernel(_MEETING)(x, places, tf.zeros_like(x), 1, 64)


_seeds = itertools.count()


def _random(*shape: int, low: float = -1, high: float = 1) -> Input:
    return Input("float64", list(shape), seed=next(_seeds), low=low, high=high)


def _taking_tensors(kernel: Any, arguments: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The kernel with those of its arguments that are text filled in, and the others."""

    def function(*tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        return kernel(*(x if isinstance(x, str) else next(given) for x in arguments))

    return function, [x for x in arguments if not isinstance(x, str)]


def small(kernel_types: Sequence[str] = _FULL) -> Iterator[Work]:
    for name, record in RECORDS.items():
        for specs, attributes in _selftest.calls_of(record):
            arrays = [x.numpy() for x in _selftest.draw(specs, tf.float64)]
            label = " ".join([name, *(f"{key}={value}" for key, value in attributes.items())])
            yield Work(label, "ops", functools.partial(record.kernel, **attributes), arrays, _ALL)
    for kernel, arguments in recipes.RECIPES.items():
        name = kernel.__name__
        function, arrays = _taking_tensors(kernel, arguments)
        yield Work(name, "gallery", function, arrays, kernel_types, torch_form=name)
    for name, case in modern_cuda_cases.CASES.items():
        function, tensors = case.of_reals()
        dtypes = ("float64",) if case.takes_doubles else kernel_types
        yield Work(name, "CUDA source", function, [x.numpy() for x in tensors], dtypes)
    for name, work in simulations.cases("float64", shrink=16).items():
        if name not in _WITH_VARIABLES:
            arrays = [x.numpy() for x in work.inputs]
            yield Work(name, "loops", gs.kernel(work.function), arrays, kernel_types)
    yield Work("roots", "loops", _roots, [np.linspace(0.01, 50, 300)], kernel_types)
    layers = [np.linspace(-1, 1, 5 * 37 * 28).reshape(5, 37, 28), np.eye(28) / 2]
    yield Work("layers", "loops", _recurrent, layers, kernel_types)
    images, filters = np.sin(np.arange(594.0)).reshape(2, 9, 11, 3), np.cos(np.arange(90.0))
    yield Work("windows", "gallery", _pooled, [images, filters.reshape(3, 2, 3, 5)], kernel_types)
    tokens = list(np.sin(np.arange(1776.0)).reshape(2, 3, 37, 8))
    yield Work("attention", "loops", _attended, tokens, kernel_types)
    for name, kernel in ("rows", _updated), ("edits", _edited):
        yield Work(name, "loops", kernel, [tokens[0][0], np.array([5, 0, 5, 36])], kernel_types)
    yield Work("tries", "loops", _tried, [tokens[0][0]], kernel_types)
    yield Work("sorts", "loops", _ranked, [np.arange(300.0).reshape(3, 100) / 7], kernel_types)
    systems = [np.arange(722.0).reshape(2, 19, 19), np.cos(np.arange(57.0)).reshape(19, 3)]
    yield Work("systems", "loops", _solved, systems, kernel_types)
    shuffled = [np.linspace(-1, 1, 64), np.arange(64, dtype=np.int32) * 5 % 64]
    yield Work("meeting", "CUDA source", _meeting, shuffled, kernel_types)
    yield Work("draws", "loops", _noisy, [np.linspace(0, 5, 300), np.array([1, 2])], kernel_types)


def _gallery() -> Iterator[Work]:
    by_name = {kernel.__name__: kernel for kernel in recipes.RECIPES}
    by_name |= {"chain": kernels.chain, "warp": warp}
    cameras, _, *observations = scene(500, 100_000, 500_000)
    images = [_random(8, 512, 512, 3), Input("float64", [8, 512, 512, 2], made_by="turned_points")]
    arguments: dict[str, list[Any]] = {
        "field": kernels.clouds(4096),
        "chamfer": [_random(8, 2048, 3), _random(8, 2048, 3)],
        "resample": images,
        "energy": kernels.atoms(),
        "residuals": [cameras, _random(100_000, 3), *observations],
        "chain": [_random(10**6), _random(10**6)],
        "sinkhorn_step": [_random(4096, 3), _random(4096, 3), _random(4096), np.array(0.5)],
        "three_interpolate": [_random(8, 8192, 3), _random(8, 1024, 3), _random(8, 1024, 64)],
        "spline": [_random(8192, 64), _random(64, 19, 64)],
        "bias_act": [_random(2**17, 128), _random(128), "silu", np.array(1.4), np.array(9.0)],
    }
    for name, given in arguments.items():
        function, tensors = _taking_tensors(by_name[name], given)
        yield Work(name, "gallery", function, tensors, _FULL, True, name)
    yield Work("warp", "CUDA source", warp, images, ["float32"], True, "resample")
    for name, make in cuda_kernels.CASES.items():
        function, shapes = make()
        tensors = [_random(*shape, low=0.1) for shape in shapes]
        yield Work(name, "CUDA source", function, tensors, ["float32"], True)


def _loops() -> Iterator[Work]:
    point, grid, rows = _random(4096, 3), _random(128, 128), _random(1024, 2048, low=0)
    lorenz = functools.partial(simulations.lorenz, steps=500)
    wave = functools.partial(simulations.wave, steps=200)
    works: list[tuple[str, Callable[..., Any], list[Any]]] = [
        ("recurrence", simulations.recurrence, [rows, _random(1024, 2048), _random(2048)]),
        ("lorenz", lorenz, [point, np.array([10, 28, 8 / 3])]),
        ("wave", wave, [grid, _random(128, 128, low=0.3, high=0.5)]),
        ("det", tf.linalg.det, [_random(100_000, 3, 3)]),
    ]
    for name, function, arguments in works:
        yield Work(name, "loops", gs.kernel(function), arguments, _FULL, True)


def _products() -> Iterator[Work]:
    square = [_random(4096, 4096), _random(4096, 4096)]
    yield Work(
        "matmul, 4096³", "products", gs.matmul, square, ["float32", "bfloat16"], True, "matmul"
    )
    for rows, width, units in dense.SIZES:
        tensors = [_random(rows, width), _random(width, units, low=-0.1, high=0.1), _random(units)]
        layer = functools.partial(gs.dense, activation="tanh")
        name = f"dense, {rows} x {width} x {units}"
        yield Work(name, "products", layer, tensors, ["float32"], True, "dense")

    def network(x: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
        return gs.mlp(x, parts[::2], parts[1::2], "tanh")

    for rows, widths in networks.SIZES[::2]:
        tensors = [_random(rows, widths[0])]
        for m, n in itertools.pairwise(widths):
            tensors += [_random(m, n, low=-0.2, high=0.2), _random(n)]
        name = f"mlp, {rows} x {widths[0]} x {len(widths) - 1}"
        yield Work(name, "products", network, tensors, ["float32"], True, "mlp")


def _ops() -> Iterator[Work]:
    # Several times the cache of any card, so that it is memory that sets the pace.
    for name, count in [("add", 2), ("multiply", 2), ("exp", 1), ("gelu", 1), ("softmax", 1)]:
        tensors = [_random(8192, 4096) for _ in range(count)]
        types = ["float32", "bfloat16"]
        yield Work(
            f"{name}, 8192 x 4096", "large ops", getattr(gs, name), tensors, types, True, name
        )
    for case in ops.CASES:
        tensors = [
            spec(1000) if callable(spec) else _random(1000, 1000, low=spec[0], high=spec[1])
            for spec in case.inputs
        ]
        yield Work(f"{case.name}, 1000 x 1000", "ops", case.ours, tensors, ["float32"], True)


def large() -> Iterator[Work]:
    return itertools.chain(_gallery(), _loops(), _products(), _ops())
