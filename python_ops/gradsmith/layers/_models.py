"""Reads the models of releases before 0.12, in which `accelerate` had made `Fused` layers.

Their files of weights are laid out as the originals' are. Keras finds a layer's place in such a
file from `model.layers`. So while one is written or read,
that lists the layers inside each `Fused`, in their first order.
"""

import contextlib
import contextvars
import os
import zipfile
from collections.abc import Sequence
from typing import Any

import h5py
import keras

from gradsmith._public import KERAS_PACKAGE
from gradsmith._tf import internals
from gradsmith._tf.patches import setting
from gradsmith.layers._fused import Fused

_is_unfused = contextvars.ContextVar("is_unfused", default=False)


def _unfusing(is_wanted: bool = True) -> contextlib.AbstractContextManager[None]:
    return setting(_is_unfused, is_wanted)


def _unfused(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    return [one for x in layers for one in (x.layers if type(x) is Fused else [x])]


def original_order(model: keras.Model) -> list[str]:
    with _unfusing():
        return [layer.name for layer in _unfused(model.layers)]


def holds_fused_layers(path: str) -> bool:
    """As a whole model's file does, and a file of weights from an early release."""
    if not os.path.isfile(path):
        return False
    if path.endswith(".keras") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return f'"{KERAS_PACKAGE}>Fused"'.encode() in archive.read("config.json")
    if path.endswith(".weights.json"):
        with open(path, "rb") as index:
            return b"layers/fused" in index.read()
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return bool(file.visit(lambda name: "layers/fused" in name or None))


class _Accelerated:
    @property
    def layers(self) -> list[keras.Layer]:
        layers = super().layers  # type: ignore[misc]
        return self._originals(layers) if _is_unfused.get() else layers

    def _originals(self, layers: list[keras.Layer]) -> list[keras.Layer]:
        return _unfused(layers)

    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        with _unfusing():
            super().save_weights(filepath, *args, **kwargs)  # type: ignore[misc]

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        with _unfusing(not holds_fused_layers(str(filepath))):
            super().load_weights(filepath, *args, **kwargs)  # type: ignore[misc]


# The names of these two classes are part of that layout, where one model holds another.
@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Sequential(_Accelerated, keras.Sequential):
    pass


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Functional(_Accelerated, internals.Functional):
    def keep_order(self, names: Sequence[str]) -> "Functional":
        """Takes the names of the original's layers. Fusing reorders a model that branches."""
        self._order = tuple(names)
        # Keras lists weights by these, and a file pairs an optimizer's state with them by position.
        internals.tracked_layers(self)[:0] = self._originals(self.layers)
        return self

    def _originals(self, layers: list[keras.Layer]) -> list[keras.Layer]:
        positions = {name: position for position, name in enumerate(self._order)}
        return sorted(_unfused(layers), key=lambda layer: positions.get(layer.name, -1))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "order": list(self._order)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Functional":
        config = dict(config)
        order = config.pop("order")
        return super().from_config(config, custom_objects).keep_order(order)
