import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._public import KERAS_PACKAGE
from gradsmith.compiler import _kernel
from gradsmith.compiler._graph import MAX_RANK
from gradsmith.compiler._keras import Frozen
from gradsmith.compiler.cuda._kernel import CudaKernel

_Spec = tuple[str, tuple[int | None, ...]]


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(type(length) is int for length in value)


def _weight_options(value: Any) -> dict[str, Any]:
    """For `add_weight`."""
    if isinstance(value, Mapping):
        return dict(value)
    if _is_shape(value):
        return {"shape": value}
    if isinstance(value, tuple) and len(value) == 2 and _is_shape(value[0]):
        return {"shape": value[0], "initializer": value[1]}
    return {"shape": np.shape(value), "initializer": lambda shape, dtype: np.asarray(value, dtype)}


def _opened(shape: tuple[int | None, ...], count: int) -> tuple[int | None, ...]:
    """With its first lengths unknown. The last stays, unless it is the only one."""
    count = min(count, len(shape), max(len(shape) - 1, 1))
    return (None,) * count + shape[count:]


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Kernel(keras.layers.Layer):
    """A kernel as a layer with trainable weights. It loads from `.keras` without its source.

    Args:
        kernel: A `gs.kernel` or `gs.cuda_kernel`, or a function to make a `gs.kernel` of. The
            layer's inputs go, in order, to the parameters not named in `weights` or `arguments`.
        weights: By the name of a parameter: a shape (a tuple of ints), a shape and an initializer,
            an initial value, or a dict of arguments for `add_weight`.
        arguments: Fixed values for other parameters.
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        weights: Mapping[str, Any] | None = None,
        arguments: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kernel: _kernel.Kernel | CudaKernel | Frozen = (
            kernel
            if isinstance(kernel, _kernel.Kernel | CudaKernel | Frozen)
            else _kernel.kernel(kernel)
        )
        self._arguments = lambda: dict(arguments or {})  # Out of sight of Keras's tracking.
        self._names = list(weights or {})
        self._values = [
            self.add_weight(name=name, **_weight_options(value))
            for name, value in (weights or {}).items()
        ]
        self._latest_inputs: Callable[[], list[_Spec]] | None = None
        self.built = True

    def _apply(
        self, function: Callable[..., Any], inputs: Sequence[Any], weights: Sequence[Any]
    ) -> Any:
        named = {**dict(zip(self._names, weights, strict=True)), **self._arguments()}
        free = [name for name in inspect.signature(self._kernel).parameters if name not in named]
        if len(inputs) > len(free):
            raise ValueError(f"the layer got {len(inputs)} inputs, for the parameters {free}")
        return function(**dict(zip(free, inputs, strict=False)), **named)

    def call(self, inputs: Any, *more: Any) -> Any:
        tensors = tf.nest.flatten([inputs, more])
        if isinstance(self._kernel, Frozen):
            return self._kernel(*tensors, *self._values)
        specs = [(x.dtype.name, tuple(x.shape)) for x in tensors]
        self._latest_inputs = lambda: specs
        return self._apply(self._kernel, tensors, self._values)

    def _frozen(self) -> Frozen:
        kernel = self._kernel
        if isinstance(kernel, Frozen):
            return kernel
        if not self._latest_inputs:
            raise ValueError(f"the layer {self.name} must be called before it is saved")
        weights = [keras.KerasTensor(w.shape, self.compute_dtype) for w in self._values]

        specs = self._latest_inputs()

        def freeze(open_axes: int) -> Frozen:
            inputs = [keras.KerasTensor(_opened(shape, open_axes), dtype) for dtype, shape in specs]
            frozen = functools.partial(kernel._freeze, [*inputs, *weights])
            return self._apply(frozen, inputs, weights)

        # Lengths stay open as far as the function can do without knowing them.
        for open_axes in (MAX_RANK, 1):
            with contextlib.suppress(ValueError):
                return freeze(open_axes)
        return freeze(0)

    def get_config(self) -> dict[str, Any]:
        weights = [
            {
                "name": name,
                "shape": list(w.shape),
                "trainable": w.trainable,
                "regularizer": w.regularizer and keras.regularizers.serialize(w.regularizer),
                "constraint": w.constraint and keras.constraints.serialize(w.constraint),
            }
            for name, w in zip(self._names, self._values, strict=True)
        ]
        return {**super().get_config(), "kernel": self._frozen().get_config(), "weights": weights}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Kernel":
        weights = {
            weight["name"]: {
                "shape": tuple(weight["shape"]),
                "trainable": weight["trainable"],
                "regularizer": keras.regularizers.get(weight["regularizer"]),
                "constraint": keras.constraints.get(weight["constraint"]),
            }
            for weight in config["weights"]
        }
        return cls(**{**config, "kernel": Frozen(**config["kernel"]), "weights": weights})
