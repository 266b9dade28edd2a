"""The private names of TensorFlow and Keras that other packages need, behind names of ours.

`make test-versions` shows that they are there in every supported version.
"""

from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.src.models import Functional as Functional
from tensorflow.python.eager import forwardprop_util
from tensorflow.python.ops import gradients_util
from tensorflow.python.ops.nn_ops import Convolution as Convolution

Anything = TypeVar("Anything")

EagerTensor = tf.__internal__.EagerTensor


def skip_autograph(function: Anything) -> Anything:
    """AutoGraph leaves it as it is written. It takes a class too, and adds no wrapper."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def has_tangent(x: tf.Tensor) -> bool:
    """Whether a `ForwardAccumulator` is watching it."""
    return bool(forwardprop_util.pack_tangents([x]).tangents)


def is_recorded(tensors: list[tf.Tensor]) -> bool:
    """Whether a tape is watching any of these."""
    return bool(gradients_util.PossibleTapeGradientTypes(tensors))


def may_need_higher_orders(values: Any) -> bool:
    """Whether two tapes, or a persistent one, are watching a tensor in this nest."""
    tensors = [x for x in tf.nest.flatten(values) if isinstance(x, tf.Tensor)]
    found = gradients_util.PossibleTapeGradientTypes(tensors)
    return found == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER


def with_logits(output: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Keras's cross entropies look for these, and lose all precision without them."""
    output._keras_logits = logits
    return output


def logits_of(output: tf.Tensor, dtype: Any) -> tf.Tensor:
    """What went into its softmax, or else itself, in this type and with its mask."""
    logits = tf.cast(getattr(output, "_keras_logits", output), dtype)
    if (mask := getattr(output, "_keras_mask", None)) is not None:
        logits = tf.identity(logits)
        logits._keras_mask = mask
    return logits


def layer_calls(model: Functional) -> list[Any]:
    """Keras's nodes, from the inputs on."""
    by_depth = sorted(model._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if not node.is_input]


def nested_inputs_and_outputs(model: Functional) -> tuple[Any, Any]:
    return model._inputs_struct, model._outputs_struct


def tracked_layers(model: keras.Model) -> list[keras.Layer]:
    """The list itself, with a Sequential's input layer. Keras lists weights in its order."""
    return model._layers


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """The setter would override that of each layer inside."""
    layer._trainable = trainable


def type_of_variable(handle: tf.Tensor) -> tf.DType:
    return tf.as_dtype(handle._handle_data.shape_and_type[0].dtype)
