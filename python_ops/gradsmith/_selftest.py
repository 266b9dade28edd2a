"""Holds every kernel, on each device of this machine, to TensorFlow's own ops in float64."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith import _native
from gradsmith._compiler.frontends.cuda.cuda_kernel import cuda_kernel
from gradsmith._compiler.frontends.formula.formula_kernel import kernel
from gradsmith._convert import FLOAT_TYPES
from gradsmith._tf.records import RECORDS, Record
from gradsmith.ops._products import FUSED_ACTIVATIONS
from gradsmith.ops._reductions import reduce_logsumexp

# Relative to the largest element. Some of TensorFlow's float64 ops hold float32 constants.
_TOLERANCE = {tf.float16: 4e-3, tf.bfloat16: 3e-2, tf.float32: 2e-5, tf.float64: 1e-6}

_ROWS, _COLUMNS = 70, 45
_MATRIX = (_ROWS, _COLUMNS)
_INDICES = np.arange(_ROWS) * 7 % _COLUMNS

# A tuple stands for random values of that shape.
Call = tuple[list[Any], dict[str, Any]]


def calls_of(record: Record) -> list[Call]:
    if record.op_type == "Where":
        return [([np.arange(_COLUMNS) % 3 == 0, _MATRIX, (_COLUMNS,)], {})]
    if record.op_type == "Acosh":
        return [([1 + np.arange(1, _COLUMNS) / 16], {})]
    if record.op_type == "Polygamma":
        return [([np.arange(_COLUMNS) % 2.0, 1 + np.arange(_ROWS)[:, None] / 16], {})]
    if record.elementwise:
        arity = len(inspect.signature(record.kernel).parameters) - 1
        return [([_MATRIX, (_COLUMNS,), (_ROWS, 1)][:arity], {})]
    if "keepdims" in record.attributes:
        inputs = [_MATRIX] * len(record.derivatives)
        return [(inputs, {"axes": [axis], "all_axes": False, "keepdims": False}) for axis in (0, 1)]
    indexing = {"axis": 0, "batch_dims": 0}
    calls: dict[str, list[Call]] = {
        "BroadcastLike": [([(_COLUMNS,), _MATRIX], {})],
        "SumLike": [([_MATRIX, (_COLUMNS,)], {})],
        "Softmax": [([_MATRIX], {"axis": -1})],
        "LogSoftmax": [([_MATRIX], {"axis": 0})],
        "SoftmaxCrossEntropy": [([_MATRIX, _MATRIX], {})],
        "SparseSoftmaxCrossEntropy": [([_INDICES, _MATRIX], {})],
        "Matmul": [([(2, *_MATRIX), _MATRIX], {"transpose_a": False, "transpose_b": True})],
        "Dot": [([_MATRIX, (_COLUMNS,)], {})],
        "Outer": [([_MATRIX, (5,)], {})],
        "Dense": [
            ([(_ROWS, 3), (3, _COLUMNS), (_COLUMNS,)], {"activation": name})
            for name in FUSED_ACTIVATIONS
        ],
        "Network": [
            (
                [(_ROWS, 2), (2, 3), (3,), (3, 4), (4,)],
                {"activations": f"{name},{name}", "saves": saves},
            )
            for name, saves in zip(FUSED_ACTIVATIONS, itertools.cycle([False, True]), strict=False)
        ],
        "Mlp": [
            ([(2 * _ROWS, 2), (30,)], {"widths": [2, 3, 4, 1], "activation": name, "parts": parts})
            for name, parts in [
                *((name, 1) for name in FUSED_ACTIVATIONS),
                ("tanh", 2),
                ("tanh", 4),
            ]
        ],
        "Gather": [
            ([_MATRIX, _INDICES, ()], {**indexing, "fill": False, "sparse_gradient": False})
        ],
        "ScatterAdd": [([_MATRIX, _INDICES, np.int64(_COLUMNS)], {**indexing, "drop": False})],
    }
    return calls[record.op_type]


def _sample(spec: Any, position: int, dtype: tf.DType) -> tf.Tensor:
    if not isinstance(spec, tuple):
        return tf.cast(spec, dtype) if spec.dtype.kind == "f" else tf.constant(spec)
    # In every function's domain, exact in every type, and never tied with another input.
    steps = np.random.default_rng(position).integers(5, 60, spec) * 4 + position
    return tf.cast(steps / 256, dtype)


def draw(specs: list[Any], dtype: tf.DType) -> list[tf.Tensor]:
    return [_sample(spec, position, dtype) for position, spec in enumerate(specs)]


def _value_and_gradients(
    function: Callable[..., Any], inputs: list[tf.Tensor], xla: bool = False
) -> list[np.ndarray]:
    shape = tuple(tf.nest.flatten(function(*inputs))[0].shape)

    def compute(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        sources = [tensor for tensor in inputs if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value = tf.nest.flatten(function(*inputs))[0]
        if not value.dtype.is_floating:
            return [value]
        upstream = _sample(shape, 3, value.dtype)
        return [value, *tape.gradient(value, sources, upstream, "zero")]

    compiled = tf.function(compute, jit_compile=True, autograph=False) if xla else compute
    return [tf.convert_to_tensor(y).numpy().astype(np.float64) for y in compiled(inputs)]


def _failures(
    name: str, ours: Callable[..., Any], stock: Callable[..., Any], calls: list[Call], device: str
) -> Iterator[str]:
    for specs, attributes in calls:
        with tf.device("CPU:0"):
            expected = _value_and_gradients(partial(stock, **attributes), draw(specs, tf.float64))
        for dtype, xla in [*((dtype, False) for dtype in FLOAT_TYPES), (tf.float32, True)]:
            with tf.device(device):
                found = _value_and_gradients(partial(ours, **attributes), draw(specs, dtype), xla)
            for i, (result, wanted) in enumerate(zip(found, expected, strict=True)):
                error = np.abs(result - wanted).max() / (np.abs(wanted).max() or 1)
                if not error <= _TOLERANCE[dtype]:
                    what = f"gradient {i - 1}" if i else "value"
                    call = f"{name} {attributes or ''} {dtype.name}{' under XLA' * xla}"
                    yield f"{call}: {what} is off by {error:.2g}"


def _pairwise(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return reduce_logsumexp(x[:, None] * y, axis=1)


def _scaled(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return x[:, None] * tf.sin(y)


def _scaled_in_cuda(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return _cuda_kernel()(x, y, tf.zeros(_MATRIX, x.dtype), grid=_ROWS, block=_COLUMNS)


@cache
def _cuda_kernel() -> Callable[..., tf.Tensor]:
    return cuda_kernel("""__global__ void scaled(const float* x, const float* y, float* out) {
        out[blockIdx.x * blockDim.x + threadIdx.x] = x[blockIdx.x] * sinf(y[threadIdx.x]);
    }""")


def _failures_of_ops(device: str) -> Iterator[str]:
    for name, record in RECORDS.items():
        yield from _failures(name, record.kernel, record.stock, calls_of(record), device)


def _check(device: str, subject: str, failures: Iterator[str]) -> bool:
    """Prints how it went. Right results do not count for a GPU if the CPU has computed them."""
    before = _native.fallbacks()
    try:
        lines = list(failures)
    except (tf.errors.OpError, OSError) as error:
        print(f"{device}: {subject}: cannot run: {getattr(error, 'message', error)}")
        return False
    reasons = [why for why, count in _native.fallbacks().items() if count != before.get(why)]
    for line in lines:
        print("FAILED", line)
    verdict = "wrong" if lines else "right, with gradients, in 4 types and under XLA"
    print(f"{device}: {subject}: {verdict}")
    for reason in reasons:
        print(f"{device}: {subject}: ran on the CPU, because {reason}")
    return not lines and not reasons


def run() -> bool:
    """Prints a line for each part on each device, and each failure. Returns whether all passed."""
    gpus = tf.config.list_logical_devices("GPU")
    if not gpus:
        driver = _native.driver_version()
        cause = (
            f"though there is a driver for CUDA {driver}" if driver else "and there is no driver"
        )
        print(f"TensorFlow sees no GPU, {cause}. So only the CPU is checked.")
    calls: list[Call] = [([(_ROWS,), (_COLUMNS,)], {})]
    passed = True
    for device in (device.name for device in [*tf.config.list_logical_devices("CPU"), *gpus]):
        parts = {
            f"{len(RECORDS)} ops": _failures_of_ops(device),
            "gs.kernel": _failures("kernel", kernel(_pairwise), _pairwise, calls, device),
            "gs.cuda_kernel": _failures("cuda_kernel", _scaled_in_cuda, _scaled, calls, device),
        }
        for subject, failures in parts.items():
            passed &= _check(device, subject, failures)
    return passed
