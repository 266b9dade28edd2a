"""Holds every kernel, on each device of this machine, to TensorFlow's own ops in float64."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith import _native
from gradsmith._convert import FLOAT_TYPES
from gradsmith.ops._products import FUSED_ACTIVATIONS
from gradsmith.ops._record import RECORDS, Record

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
    if record.elementwise:
        arity = len(inspect.signature(record.kernel).parameters) - 1
        return [([_MATRIX, (_COLUMNS,), (_ROWS, 1)][:arity], {})]
    if "keepdims" in record.attributes:
        inputs = [_MATRIX] * len(record.rules)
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
        "Gather": [
            ([_MATRIX, _INDICES, ()], {**indexing, "fill": False, "sparse_gradient": False})
        ],
        "ScatterAdd": [([_MATRIX, _INDICES, np.int64(_COLUMNS)], {**indexing, "drop": False})],
    }
    return calls[record.op_type]


def _sample(spec: Any, position: int, dtype: tf.DType) -> tf.Tensor:
    if not isinstance(spec, tuple):
        return tf.constant(spec)
    # In every function's domain, exact in every type, and never tied with another input.
    steps = np.random.default_rng(position).integers(5, 60, spec) * 4 + position
    return tf.cast(steps / 256, dtype)


def draw(specs: list[Any], dtype: tf.DType) -> list[tf.Tensor]:
    return [_sample(spec, position, dtype) for position, spec in enumerate(specs)]


def _value_and_gradients(
    function: Callable[..., Any], inputs: list[tf.Tensor], attributes: dict[str, Any]
) -> list[np.ndarray]:
    sources = [tensor for tensor in inputs if tensor.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        value = tf.nest.flatten(function(*inputs, **attributes))[0]
    results = [value]
    if value.dtype.is_floating:
        results += tape.gradient(
            value, sources, _sample(tuple(value.shape), 3, value.dtype), "zero"
        )
    return [tf.convert_to_tensor(result).numpy().astype(np.float64) for result in results]


def _failures(record: Record, device: str) -> Iterator[str]:
    for specs, attributes in calls_of(record):
        with tf.device("CPU:0"):
            inputs = draw(specs, tf.float64)
            expected = _value_and_gradients(record.stock, inputs, attributes)
        for dtype in FLOAT_TYPES:
            with tf.device(device):
                inputs = draw(specs, dtype)
                found = _value_and_gradients(record.kernel, inputs, attributes)
            for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                error = np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1)
                if not error <= _TOLERANCE[dtype]:
                    what = f"gradient {i - 1}" if i else "value"
                    call = f"{record.op_type} {attributes or ''} {dtype.name}"
                    yield f"{call}: {what} is off by {error:.2g}"


def run() -> bool:
    """Prints a line for each device, and one for each failure. Returns whether all passed."""
    devices = [device.name for device in tf.config.list_logical_devices("CPU")]
    if _native.cuda_version:
        devices += [device.name for device in tf.config.list_logical_devices("GPU")]
    passed = True
    for device in devices:
        failures = [list(_failures(record, device)) for record in RECORDS.values()]
        for line in (line for lines in failures for line in lines):
            print("FAILED", line)
        good = sum(not lines for lines in failures)
        print(f"{device}: {good} of {len(RECORDS)} ops are right, with their gradients, in 4 types")
        passed &= good == len(RECORDS)
    return passed
