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

from gradsmith._compiler.frontends.tensorflow.decompositions.table import TABLE, Unsupported, tracer
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Length, Traced
from gradsmith._compiler.graph.ir import INTEGERS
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
# Each op on Python's integers, the operand that changes nothing, and whether that may come first.
_ARITHMETIC: dict[str, tuple[Callable[[int, int], int], int | None, bool]] = {
    "AddV2": (operator.add, 0, True),
    "Sub": (operator.sub, 0, False),
    "Mul": (operator.mul, 1, True),
    "FloorDiv": (operator.floordiv, 1, False),
    "FloorMod": (operator.mod, None, False),
    "Maximum": (max, None, True),
}


@dataclasses.dataclass
class BroadcastAxes:
    """The axes along which a shape was stretched, which may be known only at run time.

    `lengths` is that shape, at the rank of the broadcast.
    """

    lengths: list[Any]

    def sum(self, x: Traced) -> Traced:
        """As a sum over them that keeps its axes."""
        lengths = [*self.lengths, *x.shape[len(self.lengths) :]]
        return x.tracer.add(SumLike(), x, frame(x.tracer, lengths))


def is_static(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def is_small(shape: tf.TensorShape) -> bool:
    return shape.is_fully_defined() and shape.num_elements() <= MAX_ELEMENTS


def is_small_integer(x: tf.Tensor) -> bool:
    """Whether it may be a shape, or a bound, that is still to be computed."""
    return tf.is_symbolic_tensor(x) and x.dtype.is_integer and is_small(x.shape)


def _array(entries: Any, dtype: tf.DType) -> np.ndarray:
    """An array of ints, or of objects if a Length is among them."""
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


def _is(length: Any, number: int | None) -> bool:
    return not isinstance(length, Length) and length == number


def _applied(op_type: str, dtype: tf.DType, *operands: Any, **attributes: Any) -> Length:
    """What the table makes of an op on lengths of this type, so it wraps around as they do."""
    t = tracer()

    def as_type(wanted: str) -> Traced:
        lifted = (t.lift(x, dtype.name) for x in operands)
        return t.cast(TABLE[op_type].function(*lifted, **attributes), wanted)

    return Length(t, None, as_type, is_integer=True)


def _combined(op_type: str, dtype: tf.DType, a: Any, b: Any) -> Any:
    function, neutral, commutes = _ARITHMETIC[op_type]
    if _is(b, neutral) or (commutes and _is(a, neutral)):
        return a if _is(b, neutral) else b
    if isinstance(a, Length) or isinstance(b, Length):
        return _applied(op_type, dtype, a, b)
    return (function(a, b) - dtype.min) % (2 * -dtype.min) + dtype.min


def _product(lengths: list[Any], dtype: tf.DType) -> Any:
    return functools.reduce(functools.partial(_combined, "Mul", dtype), lengths, 1)


def read_shapes(op: tf.Operation, lift: Callable[[tf.Tensor], Traced]) -> list[np.ndarray]:
    """The results of one of READ_SHAPES."""

    def result(x: tf.Tensor) -> Any:
        if x.shape.rank is None:
            raise Unsupported("reads a tensor whose rank is not known")
        if op.type == "Rank":
            return x.shape.rank
        lengths = [Length.of(lift(x), i) if n is None else n for i, n in enumerate(x.shape)]
        return _product(lengths, op.outputs[0].dtype) if op.type == "Size" else lengths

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


def fold_lengths(op: tf.Operation, inputs: Sequence[np.ndarray]) -> list[Any] | None:
    """The results of an op on lengths, or None if those take more than folding."""
    if not all(y.dtype.name in INTEGERS for y in op.outputs):
        return None
    if op.type == "BroadcastGradientArgs":
        rank = max(map(len, inputs))
        return [BroadcastAxes([1] * (rank - len(shape)) + shape.tolist()) for shape in inputs]
    if op.type == "DynamicStitch":
        return _move(op, list(inputs), slice(len(inputs) // 2, None))
    if op.type in _MOVED:
        return _move(op, list(inputs), _MOVED[op.type])
    result = _computed(op, *inputs)
    return None if result is None else [_array(result, op.outputs[0].dtype)]


def _computed(op: tf.Operation, x: np.ndarray, *others: np.ndarray) -> Any:
    given, wanted = op.inputs[0].dtype, op.outputs[0].dtype

    def each(function: Callable[..., Any]) -> np.ndarray:
        operands = (array.astype(object) for array in (x, *others))
        return np.frompyfunc(function, 1 + len(others), 1)(*operands)

    def cast(n: Any) -> Any:
        if not isinstance(n, Length):
            return np.array(n).astype(wanted.as_numpy_dtype).item()
        return n if n.source else _applied("Cast", given, n, DstT=wanted)

    if op.type == "BroadcastArgs":
        return _broadcast(x, *others)
    if op.type == "Prod" and x.ndim == others[0].size == 1 and not op.get_attr("keep_dims"):
        return _product(x.tolist(), given)
    if op.type == "Cast":
        return each(cast)
    return each(functools.partial(_combined, op.type, given)) if op.type in _ARITHMETIC else None
