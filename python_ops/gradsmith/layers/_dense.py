from typing import Any

import keras
import tensorflow as tf

from gradsmith._public import KERAS_PACKAGE
from gradsmith.ops._activations import sigmoid
from gradsmith.ops._products import dense, name_of


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Dense(keras.layers.Dense):
    """A drop-in for `keras.layers.Dense`, with the bias and activation fused into the product.

    It has the same arguments, weights and config. An activation that Gradsmith lacks runs after
    the product. Sparse or ragged input, and quantised weights, take Keras's path.
    """

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if isinstance(inputs, tf.SparseTensor | tf.RaggedTensor):
            return super().call(inputs)
        kernel = tf.convert_to_tensor(self.kernel)
        inputs = tf.cast(inputs, kernel.dtype)
        name = name_of(self.activation)
        # Keras's cross entropies need the logits, which a fused sigmoid would not give them.
        if name == "sigmoid":
            return sigmoid(dense(inputs, kernel, self.bias))
        outputs = dense(inputs, kernel, self.bias, name)
        return outputs if name or self.activation is None else self.activation(outputs)

    # Keras passes over subclasses when it quantises, unless they take these on as their own.
    def quantize(self, mode: str | None = None, type_check: bool = True, **kwargs: Any) -> None:
        super().quantize(mode, type_check=type_check and type(self) is not Dense, **kwargs)

    def _quantization_geometry(self) -> Any:
        return super()._quantization_geometry()
