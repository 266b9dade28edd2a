import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from gradsmith._mlp import activations_by_layer, mlp
from gradsmith._public import KERAS_PACKAGE
from gradsmith._runtime import toolchains
from gradsmith._tf.internals import (
    Functional,
    is_recorded,
    layer_calls,
    may_need_higher_orders,
    nested_inputs_and_outputs,
)
from gradsmith.layers._activation import Activation
from gradsmith.layers._dense import Dense
from gradsmith.ops._activations import DEFAULT_LEAK, leaky_relu
from gradsmith.ops._products import activate, name_of

_DENSE = (keras.layers.Dense, Dense)
FUSIBLE = (*_DENSE, keras.layers.Activation, Activation, keras.layers.ReLU, keras.layers.LeakyReLU)
_LACKS_ACTIVATION = "Gradsmith lacks its activation"

# A name that `mlp` takes, or an op to run after it.
_Activation = str | Callable[[tf.Tensor], tf.Tensor]


def _activation_of(layer: keras.Layer) -> _Activation | None:
    if isinstance(layer, keras.layers.ReLU):
        plain = (layer.max_value, layer.negative_slope, layer.threshold) == (None, 0, 0)
        return "relu" if plain else None
    if isinstance(layer, keras.layers.LeakyReLU):
        slope = float(layer.negative_slope)
        return "leaky_relu" if slope == DEFAULT_LEAK else functools.partial(leaky_relu, alpha=slope)
    return name_of(layer.activation)


def obstacle(layer: keras.Layer) -> str | None:
    """Why our ops could not match this layer, of one of the FUSIBLE classes, exactly."""
    if type(layer) not in FUSIBLE:
        return "it is a subclass"
    if layer.quantization_mode:
        return "it is quantised"
    if layer.activity_regularizer:
        return "it has an activity regularizer"
    return None if _activation_of(layer) else _LACKS_ACTIVATION


def _steps(layers: Sequence[keras.Layer]) -> list[tuple[list[keras.Layer], list[Any]]]:
    """Each is the dense layers of one call of `mlp`, and the activation after each of them."""
    pairs: list[list[Any]] = []
    for layer in layers:
        if not isinstance(layer, _DENSE) and pairs and pairs[-1][1] == "linear":
            pairs[-1][1] = _activation_of(layer)
        else:
            pairs.append([layer if isinstance(layer, _DENSE) else None, _activation_of(layer)])
    steps: list[tuple[list[keras.Layer], list[Any]]] = []
    for dense, activation in pairs:
        run, between = steps[-1] if steps else ([], [])
        if not (dense and run and isinstance(between[-1], str)):
            steps.append(([], []))
        steps[-1][0].extend(filter(None, [dense]))
        steps[-1][1].append(activation)
    return steps


def run_fused(layers: Sequence[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    for run, activations in _steps(layers):
        last = activations[-1]
        if run:
            names = [name if isinstance(name, str) else None for name in activations]
            x = mlp(x, [layer.kernel for layer in run], [layer.bias for layer in run], names)
        if callable(last) or not run:
            x = last(x) if callable(last) else activate(x, last)
    return x


def fusible_chain(model: Any, x: Any) -> list[keras.Layer]:
    """The layers of a model, if all it does to `x` is what `run_fused` would with several."""
    if model.__class__ not in (keras.Sequential, Functional) or not isinstance(x, tf.Tensor):
        return []
    ranks = {len(one.shape) for one in [x, *getattr(model, "inputs", ())] if x.shape.rank}
    if len(ranks) != 1 or getattr(x, "_keras_mask", None) is not None:
        return []
    if isinstance(model, keras.Sequential):
        layers = model.layers
    elif any(map(keras.tree.is_nested, nested_inputs_and_outputs(model))):
        return []
    else:
        layers = [node.operation for node in layer_calls(model)]
    fits = all(
        isinstance(one, FUSIBLE)
        and one.built
        and not obstacle(one)
        and one.dtype_policy.name == x.dtype.name
        for one in layers
    )
    return layers if fits and sum(isinstance(one, _DENSE) for one in layers) > 1 else []


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Fused(keras.layers.Layer):
    """Dense and activation layers in a row, which keep their weights, computed by `mlp`.

    If one of them cannot be matched, as after quantisation, they run one by one. So does a lone
    dense layer under nested tapes, where it would be slower.
    """

    def __init__(self, layers: Sequence[keras.Layer], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layers = list(layers)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        for layer in self.layers:
            if not layer.built:
                layer.build(input_shape)
            input_shape = layer.compute_output_shape(input_shape)

    def compute_output_shape(self, input_shape: Any) -> Any:
        for layer in self.layers:
            input_shape = layer.compute_output_shape(input_shape)
        return input_shape

    def call(self, inputs: Any) -> Any:
        x = inputs
        if (
            not isinstance(x, tf.Tensor)
            or not x.dtype.is_floating
            or any(map(obstacle, self.layers))
            or (
                sum(isinstance(one, _DENSE) for one in self.layers) < 2
                and may_need_higher_orders(x)
            )
        ):
            return functools.reduce(lambda x, layer: layer(x), self.layers, x)
        return run_fused(self.layers, x)

    def get_config(self) -> dict[str, Any]:
        layers = list(map(keras.saving.serialize_keras_object, self.layers))
        return {**super().get_config(), "layers": layers}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Fused":
        layers = list(map(keras.saving.deserialize_keras_object, config["layers"]))
        return cls(**{**config, "layers": layers})


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class MLP(Fused):
    """Dense layers in one kernel. `layers` holds them, each with its `kernel` and `bias`.

    Args:
        units: The width of each layer, the last one too.
        activation: For all layers but the last, or a list with one for each.
        output_activation: For the last.
        **kwargs: Those of any layer, and `Dense`'s `use_bias`, `kernel_*` and `bias_*`.
    """

    def __init__(
        self, units: Sequence[int], activation: Any, output_activation: Any = None, **kwargs: Any
    ) -> None:
        if not isinstance(units, list | tuple) or not units:
            raise ValueError(f"MLP: units must list the width of each layer, and not be {units!r}")
        options = {key: kwargs.pop(key) for key in list(kwargs) if _is_for_dense(key)}
        super().__init__([], **kwargs)
        activations = activations_by_layer("MLP", len(units), activation, output_activation)
        is_listed = isinstance(activation, list | tuple)
        self._activation = None if is_listed else keras.activations.get(activation)
        shared = {**options, "dtype": self.dtype_policy, "trainable": self.trainable}
        self.layers = [Dense(*own, **shared) for own in zip(units, activations, strict=True)]

    def call(self, inputs: Any) -> Any:
        """An activation that we lack is compiled for training. Inference needs no compiler."""
        is_plain = isinstance(inputs, tf.Tensor) and inputs.dtype.is_floating
        if is_plain and {*map(obstacle, self.layers)} - {None} == {_LACKS_ACTIVATION}:
            weights = [tf.convert_to_tensor(layer.kernel) for layer in self.layers]
            if is_recorded([inputs, *weights]) and toolchains.has_compiler():
                biases, activations = zip(
                    *((x.bias, x.activation) for x in self.layers), strict=True
                )
                with contextlib.suppress(TypeError, ValueError):  # No kernel can hold it.
                    return mlp(inputs, weights, biases, activations)
        return super().call(inputs)

    def get_config(self) -> dict[str, Any]:
        *hidden, last = (layer.get_config() for layer in self.layers)
        shared = self._activation and keras.activations.serialize(self._activation)
        return {
            **keras.layers.Layer.get_config(self),
            **{key: value for key, value in last.items() if _is_for_dense(key)},
            "units": [layer.units for layer in self.layers],
            "activation": shared or [layer["activation"] for layer in hidden],
            "output_activation": last["activation"],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MLP":
        return cls(**config)


def _is_for_dense(option: str) -> bool:
    return option.startswith(("use_bias", "kernel_", "bias_"))
