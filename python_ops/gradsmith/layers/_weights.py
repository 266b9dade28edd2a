"""The ways in which users describe the weights of a `Kernel` layer, and how those are stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from gradsmith._convert import as_array

_WIDTH = (None, -1)
# A larger initial value is left out of the config. The file holds the weight itself in any case.
_MAX_STORED_VALUE = 4096


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(
        length is None or isinstance(length, int | np.integer) for length in value
    )


@dataclasses.dataclass
class Weight:
    name: str
    # A tuple, in which None stands for the input's width, or a function of the input's shape.
    shape: Any
    # The other arguments of `add_weight`.
    options: dict[str, Any]

    @staticmethod
    def described(name: str, value: Any) -> "Weight":
        if isinstance(value, Mapping):
            options = dict(value)
            return Weight(name, options.pop("shape", None) or (), options)
        if isinstance(value, keras.initializers.Initializer | str) or value is None:
            raise TypeError(f"the weight {name} needs a shape, as in ((3,), {value!r:.40})")
        if _is_shape(value) or callable(value):
            return Weight(name, value, {})
        if (
            isinstance(value, tuple)
            and len(value) == 2
            and (_is_shape(value[0]) or callable(value[0]))
        ):
            return Weight(name, value[0], {"initializer": value[1]})
        array = as_array(f"the initial value of the weight {name}", value)
        return Weight(name, array.shape, {"initializer": keras.initializers.Constant(array)})

    @property
    def depends_on_input(self) -> bool:
        return callable(self.shape) or any(length in _WIDTH for length in self.shape)

    def shape_for(self, input_shape: Any) -> tuple[int, ...]:
        if not self.depends_on_input:
            return tuple(self.shape)
        if callable(self.shape):
            shape = self.shape(input_shape)
        else:
            first = input_shape
            while first and isinstance(first[0], list | tuple):
                first = first[0]
            shape = [first[-1] if first and n in _WIDTH else n for n in self.shape]
        shape = tuple(shape) if isinstance(shape, list | tuple) else shape
        if not _is_shape(shape) or any(length in _WIDTH for length in shape):
            raise ValueError(
                f"the weight {self.name} needs a tuple of known lengths as its shape, and an input "
                f"of shape {input_shape} gives it {shape!r:.60}"
            )
        return shape

    def get_config(self, variable: keras.Variable, layer: keras.Layer) -> dict[str, Any]:
        """A file pairs values with weights by an order in which the trainable ones come first. So
        a weight that was frozen later must be made as it was at first."""
        trainable = self.options.get("trainable", True)
        return {
            "name": self.name,
            "shape": list(variable.shape),
            "dtype": None if variable.dtype == layer.variable_dtype else variable.dtype,
            "autocast": self.options.get("autocast", True),
            "aggregation": variable.aggregation,
            "overwrite_with_gradient": variable.overwrite_with_gradient,
            "trainable": trainable,
            "frozen": trainable and layer.trainable and not variable.trainable,
            "initializer": _stored_initializer(self.options.get("initializer")),
            "regularizer": keras.saving.serialize_keras_object(variable.regularizer),
            "constraint": keras.saving.serialize_keras_object(variable.constraint),
        }


def _stored_initializer(initializer: Any) -> Any:
    """Only Keras's own, so that a file loads without the user's code."""
    initializer = keras.initializers.get(initializer)
    is_large = np.size(getattr(initializer, "value", 0)) > _MAX_STORED_VALUE
    if is_large or not type(initializer).__module__.startswith("keras."):
        return None
    return keras.initializers.serialize(initializer)
