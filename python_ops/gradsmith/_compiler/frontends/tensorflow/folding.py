"""Works out what does not depend on any tensor's values: constants, and arithmetic on shapes.

A folded value is a NumPy array. If some length in it is only known at run time, it is an array of
objects, and holds a `Length` there. So `tf.reshape(x, [tf.shape(x)[0], -1])` needs no op to run.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported, tracer
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Length, Traced
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, SumLike
from gradsmith._tf import graphs

# A larger constant is an input of the kernels that read it.
MAX_ELEMENTS = 1024
# Their results are about as small as their inputs, though TensorFlow may not know the shapes.
ON_SHAPES = {"BroadcastArgs", "BroadcastGradientArgs", "ConcatOffset", "DynamicStitch", "ListDiff"}
ON_SHAPES |= {"InvertPermutation", "Where"}
READ_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}

# Ops that only move elements, with the inputs that hold those.
_MOVED = {
    **dict.fromkeys(["Pack", "Identity", "StopGradient", "Unpack", "Squeeze"], slice(None)),
    **dict.fromkeys(["StridedSlice", "Slice", "GatherV2", "Reshape", "ExpandDims"], slice(1)),
    **dict.fromkeys(["ReverseV2", "SplitV", "Pad"], slice(1)),
    "ConcatV2": slice(-1),
    "Split": slice(1, 2),
}


@dataclasses.dataclass
class BroadcastAxes:
    """The axes along which a shape was stretched, which may be known only at run time."""

    lengths: list[Any]

    def sum(self, x: Traced) -> Traced:
        """As a sum over them that keeps its axes."""
        lengths = [*[1] * (x.ndim - len(self.lengths)), *self.lengths]
        return x.tracer.add(SumLike(), x, frame(x.tracer, lengths))


def is_static(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def is_small(shape: tf.TensorShape) -> bool:
    return shape.is_fully_defined() and shape.num_elements() <= MAX_ELEMENTS


def _array(entries: Any, dtype: tf.DType) -> np.ndarray:
    """Of ints, if no Length is among them."""
    leaves = tf.nest.flatten(entries.tolist() if isinstance(entries, np.ndarray) else entries)
    shape = (
        entries.shape
        if isinstance(entries, np.ndarray)
        else [len(leaves)] * isinstance(entries, list)
    )
    if not any(isinstance(leaf, Length) for leaf in leaves):
        return np.array(leaves, dtype.as_numpy_dtype).reshape(shape)
    result = np.empty(len(leaves), object)
    for i, leaf in enumerate(leaves):
        result[i] = leaf
    return result.reshape(shape)


def _is(length: Any, number: int) -> bool:
    return not isinstance(length, Length) and length == number


def _times(a: Any, b: Any) -> Any:
    return b if _is(a, 1) else a if _is(b, 1) else a * b


def read_shapes(op: tf.Operation, lift: Callable[[tf.Tensor], Traced]) -> list[np.ndarray]:
    """The results of one of READ_SHAPES."""

    def result(x: tf.Tensor) -> Any:
        if x.shape.rank is None:
            raise Unsupported("reads a tensor whose rank is not known")
        if op.type == "Rank":
            return x.shape.rank
        lengths = [Length.of(lift(x), i) if n is None else n for i, n in enumerate(x.shape)]
        return functools.reduce(_times, lengths, 1) if op.type == "Size" else lengths

    return [_array(result(x), y.dtype) for x, y in zip(op.inputs, op.outputs, strict=True)]


def _move(op: tf.Operation, inputs: list[np.ndarray], moved: slice) -> list[np.ndarray] | None:
    """Runs the op on a number for each element, and looks up where those have gone."""
    elements, numbered = [0], list(inputs)
    for i in range(len(inputs))[moved]:
        numbers = (len(elements) + np.arange(inputs[i].size)).reshape(inputs[i].shape)
        numbered[i] = numbers.astype(op.inputs[i].dtype.as_numpy_dtype)
        elements += inputs[i].ravel().tolist()
    if not all(map(is_static, numbered)):
        return None
    table = _array(elements, op.outputs[0].dtype)
    found = graphs.evaluate(op, numbered)
    return [
        _array(table[x.ravel()].reshape(x.shape), y.dtype)
        for x, y in zip(found, op.outputs, strict=True)
    ]


def _broadcast(first: np.ndarray, second: np.ndarray) -> list[Any]:
    frames = (frame(tracer(), shape.tolist()) for shape in (first, second))
    lengths = tracer().add(BroadcastLike(), *frames).shape
    return [n.known if isinstance(n, Length) and n.known is not None else n for n in lengths]


def _each(function: Callable[[Any, Any], Any]) -> Callable[..., np.ndarray]:
    def apply(*arrays: np.ndarray) -> np.ndarray:
        pairs = np.broadcast(*(array.astype(object) for array in arrays))
        return _array([function(a, b) for a, b in pairs], tf.int64).reshape(pairs.shape)

    return apply


def _larger(a: Any, b: Any) -> Any:
    if not (isinstance(a, Length) or isinstance(b, Length)):
        return max(a, b)
    t = tracer()
    return Length(
        t, None, lambda dtype: t.call("maximum", t.lift(a, dtype), t.lift(b, dtype)), True
    )


def _product(x: np.ndarray, axes: np.ndarray) -> Any:
    return functools.reduce(_times, x.tolist(), 1) if x.ndim == axes.size == 1 else None


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": _each(lambda a, b: b if _is(a, 0) else a if _is(b, 0) else a + b),
    "Sub": _each(lambda a, b: a if _is(b, 0) else a - b),
    "Mul": _each(_times),
    "FloorDiv": _each(lambda a, b: a if _is(b, 1) else a // b),
    "FloorMod": _each(operator.mod),
    "Maximum": _each(_larger),
    "Cast": lambda x: x,
    "Prod": _product,
    "BroadcastArgs": _broadcast,
}


def fold_lengths(op: tf.Operation, inputs: Sequence[np.ndarray]) -> list[Any] | None:
    """The results of an op on lengths, or None if those take more than folding."""
    if not all(y.dtype.is_integer for y in op.outputs):
        return None
    if op.type == "BroadcastGradientArgs":
        return [BroadcastAxes(shape.tolist()) for shape in inputs]
    if op.type == "DynamicStitch":
        return _move(op, list(inputs), slice(len(inputs) // 2, None))
    if op.type in _MOVED:
        return _move(op, list(inputs), _MOVED[op.type])
    if op.type not in _ARITHMETIC or (op.type == "Prod" and op.get_attr("keep_dims")):
        return None
    result = _ARITHMETIC[op.type](*inputs)
    return None if result is None else [_array(result, op.outputs[0].dtype)]
