"""What Python knows of a native op."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._library import raw_op

# rule(upstream, *inputs, **attributes): the gradient of one input, before any sum over the axes
# along which that input was broadcast.
Rule = Callable[..., tf.Tensor]

RECORDS: dict[str, "Record"] = {}


class Record:
    """A native op and, if it has `rules`, its companion gradient kernel.

    Args:
        op_type: Its type name, without the prefix.
        stock: The same function of the inputs and attributes, in TensorFlow's own ops.
        rules: What the gradient kernel computes for each floating-point input, in our ops, or
            None for 0. Differentiating these gives the higher orders.
        first_step: A part that the rules share. They get its result as their upstream gradient.
        attributes: The names of the attributes, which the gradient kernel takes too.
        elementwise: Whether it applies one formula to inputs that broadcast.
        saved_outputs: How many of the op's outputs the gradient kernel takes after its inputs.
    """

    def __init__(
        self,
        op_type: str,
        stock: Callable[..., tf.Tensor],
        *rules: Rule | None,
        first_step: Rule | None = None,
        attributes: Sequence[str] = (),
        elementwise: bool = False,
        saved_outputs: int = 0,
    ) -> None:
        self.op_type = op_type
        self.stock = stock
        self.rules = rules
        self.first_step = first_step
        self.attributes = attributes
        self.elementwise = elementwise
        self.saved_outputs = saved_outputs
        self.kernel = raw_op(op_type)
        if rules:
            self._gradient_kernel = raw_op(op_type + "Grad")
        RECORDS[op_type] = self

    def gradient_kernel(self, *tensors: tf.Tensor, **attributes: Any) -> list[tf.Tensor]:
        attributes.setdefault("skip", [])
        gradients = self._gradient_kernel(*tensors, **attributes)
        return list(gradients) if len(self.rules) > 1 else [gradients]


# Each is the other's gradient. `like` lends only its shape.
broadcast_like = Record("BroadcastLike", lambda x, like: x + tf.zeros_like(like)).kernel


def _stock_sum_like(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    _, axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(like))
    return tf.reshape(tf.reduce_sum(x, axes), tf.shape(like))


sum_like = Record("SumLike", _stock_sum_like).kernel
