"""Kernels in Keras models, which load without the user's source."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._public import KERAS_PACKAGE
from gradsmith.compiler._op import callee_of


def unsavable(label: str, lost: str) -> ValueError:
    return ValueError(
        f"{label} has {lost}, which a Keras model could not save; call it in a layer of your own"
    )


@contextlib.contextmanager
def refusing_variables(label: str) -> Iterator[None]:
    with tf.GradientTape() as tape:
        yield
    if tape.watched_variables():
        raise unsavable(label, "a variable that is not its layer's weight")


class Frozen:
    """One trace of a kernel, as a function of some of its inputs. Its config is a stored format.

    Args:
        graph: The graph's text.
        label: The name for messages.
        shapes: Those of the tensors that a call takes. A length that the trace knew may be in it.
        sources: For each input of the graph: the number of such a tensor, or {"value": ...}.
        structure: How the outputs are nested, as JSON with their numbers. A list is a tuple.
    """

    def __init__(
        self, graph: str, label: str, shapes: Sequence[Any], sources: Sequence[Any], structure: str
    ) -> None:
        self._config = {
            "graph": graph,
            "label": label,
            "shapes": shapes,
            "sources": sources,
            "structure": structure,
        }
        self._callee = callee_of(graph.encode())

    @staticmethod
    def of(
        graph: bytes, label: str, given: Sequence[Any], inputs: Sequence[Any], structure: Any
    ) -> "Frozen":
        numbers = {id(tensor): number for number, tensor in enumerate(given)}

        def source(tensor: Any) -> Any:
            if id(tensor) in numbers:
                return numbers[id(tensor)]
            array = tensor.numpy()
            array = np.asarray(array, np.float64 if tensor.dtype.is_floating else None)
            return {"value": json.dumps(array.ravel().tolist()), "shape": list(array.shape)}

        count = len(tf.nest.flatten(structure))
        nesting = json.dumps(tf.nest.pack_sequence_as(structure, list(range(count))))
        shapes = [list(tensor.shape) for tensor in given]
        return Frozen(graph.decode(), label, shapes, list(map(source, inputs)), nesting)

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)

    def __call__(self, *tensors: Any) -> Any:
        config: dict[str, Any] = self._config
        found, shapes = [tuple(x.shape) for x in tensors], list(map(tuple, config["shapes"]))
        if len(found) != len(shapes) or not all(
            tf.TensorShape(a).is_compatible_with(b) for a, b in zip(found, shapes, strict=True)
        ):
            raise ValueError(f"{config['label']} was saved for the shapes {shapes}, not {found}")

        def fetch(source: Any, dtype: str) -> tf.Tensor:
            if isinstance(source, int):
                # Under mixed precision, what arrives may have another type than was declared.
                return tf.cast(tensors[source], dtype)
            return tf.cast(np.reshape(json.loads(source["value"]), source["shape"]), dtype)

        outputs = self._callee(
            list(map(fetch, config["sources"], self._callee.input_types)), config["label"]
        )

        def nested(part: Any) -> Any:
            if isinstance(part, dict):
                return {key: nested(item) for key, item in part.items()}
            return tuple(map(nested, part)) if isinstance(part, list) else outputs[part]

        return nested(json.loads(config["structure"]))


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class KernelCall(keras.Operation):
    """One call of a kernel in a Functional model."""

    def __init__(self, kernel: dict[str, Any], name: str | None = None) -> None:
        super().__init__(name=name)
        self._frozen = Frozen(**kernel)

    def call(self, *inputs: Any) -> Any:
        return self._frozen(*inputs)

    def get_config(self) -> dict[str, Any]:
        return {"kernel": self._frozen.get_config(), "name": self.name}
