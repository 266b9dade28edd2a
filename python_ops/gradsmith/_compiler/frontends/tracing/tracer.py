"""Builds a graph from the values that a Python function is given and the ops that it calls."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.tracing.traced import Length, Traced
from gradsmith._compiler.graph.ir import DTYPES, FLOATS, INTEGERS, Graph, Node, Primitive
from gradsmith._compiler.graph.primitives.control import Loop, Step, first_like, new_step
from gradsmith._compiler.graph.primitives.custom import Upstream, new_call
from gradsmith._compiler.graph.primitives.movement import Stack
from gradsmith._compiler.graph.primitives.pointwise import Cast, StopGradient, StraightThrough
from gradsmith._compiler.graph.primitives.sources import Constant
from gradsmith._convert import OWN_TYPE, as_array, typed
from gradsmith._public import ACTIVE_TRACER
from gradsmith._tf.patches import setting

MAX_OPERATIONS = 20_000
# A list of numbers up to this size is written into the code. A larger one becomes an input.
_MAX_LITERAL = 64

# By the name of an op or operator. `forms` and `index_forms` fill it.
FORMS: dict[str, Callable[..., Any]] = {}


class OtherFloatType(Exception):
    """A captured tensor shows that the guess at the kernel's type was wrong."""


class Tracer:
    """`float_type` is for numbers that meet no tensor, and `guessed` if no argument has it."""

    def __init__(self, float_type: str, guessed: bool) -> None:
        self.graph = Graph()
        self.float_type, self._guessed = float_type, guessed
        # Tensors that the function found for itself, which follow its arguments as inputs.
        self.captures: list[tf.Tensor] = []
        self._captured: dict[tuple[int, str | None], tuple[Any, Traced]] = {}
        # Whether the whole graph will come to stand in the body of a loop.
        self.is_in_loop = False
        # Whether a large product of batches may be stored, as TensorFlow would have stored it.
        self.stores_products = False
        # Those that it has taken, while it reads the body of a loop that will check them.
        self.moving_slices: list[Any] | None = None
        # For a node that is a root, what gives its square without it.
        self.squares: dict[Node, Callable[[], Traced]] = {}
        self._operations_left, self._in_op = MAX_OPERATIONS, False

    def active(self) -> contextlib.AbstractContextManager[None]:
        return setting(ACTIVE_TRACER, self)

    def call(self, op: str, *args: Any) -> Any:
        """Traces one op, whose form may call others."""
        if op not in FORMS:
            raise TypeError(f"gs.{op} is not supported inside a kernel")
        form = FORMS[op]
        if self._in_op:
            return form(self, *args)
        self._operations_left -= 1
        if self._operations_left < 0:
            raise ValueError(
                f"a kernel may have at most {MAX_OPERATIONS:,} operations, and each iteration of a "
                "Python loop counts; write the loop with gs.scan, or as a reduction over an axis"
            )
        self._in_op = True
        try:
            return form(self, *args)
        except (TypeError, ValueError) as error:
            if not str(error).startswith(op):
                error.args = (f"{op}: {error}",)
            raise
        finally:
            self._in_op = False

    def call_back(self, function: Callable[..., Any], *args: Any) -> Any:
        """Traces the user's function that an op was given."""
        was_in_op, self._in_op = self._in_op, False
        try:
            return function(*args)
        finally:
            self._in_op = was_in_op

    def inline(
        self, source: Graph, inputs: Sequence[Traced], is_gradient: bool = False
    ) -> dict[Node, Traced]:
        """The value here of each node of another graph.

        Its custom gradients are new calls, unless it is a gradient, which only repeats them.
        """
        first = len(self.graph.nodes)
        values = dict(zip(source.inputs, inputs, strict=True))
        for node in (node for node in source.needed() if node not in values):
            operands = [values[x] for x in node.operands]
            if isinstance(node.primitive, Step):
                frame = self.own(*operands) if operands else None
                values[node] = Traced(self, new_step(self.graph, frame, node.primitive.reverse))
            elif isinstance(node.primitive, Upstream) and not is_gradient:
                call = node.primitive(*map(self.own, operands))
                values[node] = Traced(
                    self, new_call(*call.operands) if call.number < first else call
                )
            elif isinstance(node.primitive, StraightThrough) and _is_copy(*map(self.own, operands)):
                # A gradient has joined its forward pass, and shares all that follows the value.
                values[node] = operands[0]
            elif isinstance(node.primitive, Loop) and is_gradient:  # The same for a loop's steps.
                values[node] = Traced(self, first_like(node.primitive(*map(self.own, operands))))
            else:
                values[node] = self.add(node.primitive, *operands)
        return values

    def output(self, value: Any) -> Node:
        node = self.own(self.lift(value))
        if not self.graph.can_return(node):
            raise TypeError("a value from the body of a loop has escaped; return it as a state")
        return node

    def add(self, primitive: Primitive, *operands: Traced) -> Traced:
        return Traced(self, self.graph.add(primitive, *map(self.own, operands)))

    def own(self, value: Traced) -> Node:
        if value.tracer is not self:
            raise TypeError("a value from inside one kernel has escaped to another")
        return value.node

    def input(self, dtype: str, lengths: Sequence[int | None], weak: bool = False) -> Traced:
        return Traced(self, self.graph.input(dtype, lengths), weak)

    def constant(self, value: float, dtype: str) -> Traced:
        if dtype not in FLOATS and isinstance(value, float | np.floating):
            raise TypeError(f"the number {value} meets {dtype} values; convert those with gs.cast")
        return self.add(Constant.of(value, dtype))

    def cast(self, x: Traced, dtype: str) -> Traced:
        return x if x.node.dtype == dtype else self.add(Cast(dtype), x)

    def lift(self, value: Any, dtype: str | None = None) -> Traced:
        """`value` in the graph. What has no firm type of its own takes `dtype`."""
        if isinstance(value, Traced):
            return self.cast(value, dtype) if value.weak and dtype else value
        dtype = dtype or self._common_type([value])
        if isinstance(value, Length):
            return value.as_type(dtype)
        if isinstance(value, int | float | np.number | np.bool_):
            return self.constant(value, dtype)  # type: ignore[arg-type]
        if isinstance(value, list | tuple) and value:
            leaves = tf.nest.flatten(value)
            if len(leaves) <= _MAX_LITERAL or any(isinstance(x, Traced | Length) for x in leaves):
                return self.add(Stack(0), *(self.lift(item, dtype) for item in value))
        return self._capture(value, dtype)

    def lift_all(self, values: Sequence[Any], floating: bool = False) -> list[Traced]:
        """The values in one type, which is a floating-point one if they leave the choice."""
        dtype = self._common_type(values, floating)
        return [self.lift(value, dtype) for value in values]

    def _common_type(self, values: Sequence[Any], floating: bool = False) -> str:
        kinds = set()
        for leaf in tf.nest.flatten(list(values)):
            if isinstance(leaf, Traced):
                if not leaf.weak:
                    return leaf.node.dtype
                kinds.add(leaf.node.dtype)
            elif isinstance(leaf, OWN_TYPE):
                return self._capture(leaf, None).node.dtype
            elif isinstance(leaf, Length):
                kinds.add("int32" if leaf.is_integer else "real")
            else:
                kind = "i" if type(leaf) is int else np.asarray(leaf).dtype.kind
                kinds.add({"b": "bool", "i": "int32", "u": "int32"}.get(kind, "real"))
        if floating or not kinds or "real" in kinds:
            return self.float_type
        return max(kinds, key=DTYPES.index)

    def _capture(self, value: Any, dtype: str | None) -> Traced:
        has_type = isinstance(value, OWN_TYPE)
        key = (id(value), None if has_type else dtype)
        if key not in self._captured:
            if isinstance(value, keras.KerasTensor):
                raise TypeError("a KerasTensor must be an argument of the kernel")
            tensor = as_input("a captured value", value, dtype or self.float_type)
            if self._guessed and has_type and tensor.dtype.is_floating:
                self._guessed = False
                if tensor.dtype.name != self.float_type:
                    raise OtherFloatType(tensor.dtype.name)
            self.captures.append(tensor)
            # The value is kept, so that its id is not used again.
            self._captured[key] = value, self.input(tensor.dtype.name, tensor.shape.as_list())
        return self._captured[key][1]


def as_input(what: str, value: Any, dtype: str) -> tf.Tensor:
    """A tensor that the op can take. A value without a type of its own gets `dtype`."""
    tensor = typed("kernel", value)
    if not isinstance(tensor, tf.Tensor):
        array = as_array(what, value)
        may_wrap = (
            array.dtype.kind in "iu" and dtype in INTEGERS and not np.can_cast(array.dtype, dtype)
        )
        if may_wrap and (array.astype(dtype) != array).any():
            raise ValueError(f"{what} holds an integer that {dtype} cannot")
        if array.dtype.kind == "f" and dtype not in FLOATS:
            raise TypeError(f"{what} holds real numbers, and meets {dtype} values")
        tensor = tf.convert_to_tensor(array.astype(tf.as_dtype(dtype).as_numpy_dtype, copy=False))
    if tensor.dtype.is_integer and tensor.dtype.name not in INTEGERS:
        tensor = tf.cast(tensor, tf.int64)
    check_input(what, tensor.dtype.name, tensor.shape.rank)
    return tensor


def check_input(what: str, dtype: str, rank: int | None) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{what} has the type {dtype}, which kernels do not support")
    if rank is None:
        raise ValueError(f"the rank of {what} must be known when the kernel is traced")


def _is_copy(original: Node, copy: Node) -> bool:
    while copy is not original and isinstance(copy.primitive, StopGradient):
        (copy,) = copy.operands
    return copy is original
