from typing import Any

import keras
import tensorflow as tf

from gradsmith._public import KERAS_PACKAGE, PUBLIC_OPS
from gradsmith.ops._products import name_of


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Activation(keras.layers.Activation):
    """A drop-in for `keras.layers.Activation`.

    An activation that Gradsmith lacks, and any input but a dense floating-point tensor, take
    Keras's path.
    """

    def call(self, inputs: Any) -> Any:
        op = PUBLIC_OPS.get(name_of(self.activation) or "")
        if op and isinstance(inputs, tf.Tensor) and inputs.dtype.is_floating:
            return op(inputs)
        return super().call(inputs)
