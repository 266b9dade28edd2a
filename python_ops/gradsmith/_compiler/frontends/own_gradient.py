"""What `@kernel.gradient` does, for both kinds of kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def with_own_gradient(
    values: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    gradients_of: Callable[[list[tf.Tensor], list[tf.Tensor]], Sequence[Any]],
) -> list[tf.Tensor]:
    """The values, whose gradients by the inputs are now `gradients_of(upstreams, values)`."""
    # Once they exist, the final outputs are handed over, so that higher orders go through them.
    outputs = list(values)

    def backward(*upstreams: tf.Tensor) -> list[Any]:
        # The upstream gradients go on to whatever else the values depend on.
        return [*upstreams, *gradients_of(list(upstreams), list(outputs))]

    @tf.custom_gradient
    def attach(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        return [tf.identity(tensor) for tensor in tensors[: len(values)]], backward

    outputs[:] = attach(*values, *inputs)
    return list(outputs)


def wrong_count(label: str, wanted: int, found: int) -> ValueError:
    return ValueError(
        f"the gradient of {label} must return {wanted} values, one for each argument, not {found}"
    )
