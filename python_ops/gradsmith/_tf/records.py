"""What Python knows of a native op."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.elementwise import Derivative
from gradsmith._compiler.graph.primitives.movement import SumLike
from gradsmith._tf.library import raw_op
from gradsmith._tf.portable import is_portable

RECORDS: dict[str, "Record"] = {}


def _reals(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


def differentiate(
    function: Callable[..., list[tf.Tensor]],
    tensors: Sequence[tf.Tensor],
    wanted: Sequence[int],
    upstreams: list[tf.Tensor],
) -> list[tf.Tensor | None]:
    """The gradients of `function(*tensors)` at the wanted positions, inside a gradient function."""
    # A tensor may be passed twice, and each use has a gradient of its own.
    tensors = [tf.raw_ops.Identity(input=tensor) for tensor in tensors]
    sources = [tensors[position] for position in wanted]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        results = function(*tensors)
    # A tape records nothing while TensorFlow traces a step of forward mode, always in a graph.
    return (tape.gradient if tf.executing_eagerly() else tf.gradients)(results, sources, upstreams)


class Record:
    """A native op and, if it has `derivatives`, its companion gradient kernel.

    Args:
        op_type: Its type name, without the prefix.
        stock: The same function of the inputs and attributes, in TensorFlow's own ops.
        derivatives: What the gradient kernel computes for each floating-point input, in our ops,
            or None for 0. They take the attributes too. Differentiating them gives higher orders.
        first_step: A part that the derivatives share. They get its result as their upstream.
        shortcut: A faster way to the gradients of the gradient kernel's inputs. It takes (upstream
            gradients by output, the inputs, the positions wanted, **attributes), and gives None
            where it does not apply.
        in_steps: The op in simpler ones of ours, for a batch that has weights of its own.
        attributes: The names of the attributes, which the gradient kernel takes too.
        elementwise: Whether it applies one formula to inputs that broadcast.
        saved_outputs: How many of the op's outputs the gradient kernel takes after its inputs.
    """

    def __init__(
        self,
        op_type: str,
        stock: Callable[..., tf.Tensor],
        *derivatives: Derivative | None,
        first_step: Derivative | None = None,
        shortcut: Callable[..., list[tf.Tensor] | None] | None = None,
        in_steps: Callable[..., tf.Tensor] | None = None,
        attributes: Sequence[str] = (),
        elementwise: bool = False,
        saved_outputs: int = 0,
    ) -> None:
        self.op_type = op_type
        self.stock = stock
        self.derivatives = derivatives
        self.first_step = first_step
        self.shortcut = shortcut
        self.in_steps = in_steps
        self.attributes = attributes
        self.elementwise = elementwise
        self.saved_outputs = saved_outputs
        self.kernel = self._native_unless_portable(raw_op(op_type))
        if derivatives:
            self._gradient_kernel = raw_op(op_type + "Grad")
        RECORDS[op_type] = self

    def _native_unless_portable(self, raw: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(raw)
        def kernel(*args: Any, **kwargs: Any) -> Any:
            if not is_portable():
                return raw(*args, **kwargs)
            bound = inspect.signature(raw).bind(*args, **kwargs)
            bound.apply_defaults()
            name = bound.arguments.pop("name")
            attributes = {key: bound.arguments.pop(key) for key in self.attributes}
            with tf.name_scope(name or self.op_type):
                return self._in_stock_ops(
                    tf.nest.flatten(list(bound.arguments.values())), attributes
                )

        return kernel

    def _in_stock_ops(self, inputs: list[tf.Tensor], attributes: dict[str, Any]) -> Any:
        dtype = _reals(inputs)[0].dtype
        results = self.stock(*map(_widened, inputs), **attributes)
        return tf.nest.map_structure(lambda y: tf.cast(y, dtype) if _reals([y]) else y, results)

    def by_derivatives(
        self, outputs: Sequence[int], tensors: Sequence[tf.Tensor], attributes: dict[str, Any]
    ) -> list[tf.Tensor]:
        """These outputs of the gradient kernel, from the upstream gradient and the op's inputs."""
        upstream, *inputs = map(_widened, tensors)
        if self.first_step:
            upstream = self.first_step(upstream, *inputs, **attributes)

        def gradient(derivative: Derivative | None, like: tf.Tensor) -> tf.Tensor:
            if derivative is None:
                return tf.zeros_like(like)
            return sum_like(derivative(upstream, *inputs, **attributes), like)

        likes = _reals(inputs)
        return [tf.cast(gradient(self.derivatives[i], likes[i]), tensors[0].dtype) for i in outputs]

    def gradient_kernel(self, *tensors: tf.Tensor, **attributes: Any) -> list[tf.Tensor]:
        attributes.setdefault("skip", [])
        gradients = self._gradient_kernel(*tensors, **attributes)
        return list(gradients) if len(self.derivatives) > 1 else [gradients]


# Each is the other's gradient. `like` lends only its shape.
broadcast_like = Record("BroadcastLike", lambda x, like: x + tf.zeros_like(like)).kernel


sum_like = Record("SumLike", functools.partial(SumLike().in_stock_ops, tf)).kernel
