"""Kernels in Keras models, which load without the user's source."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler.graph.ir import MAX_RANK
from gradsmith._compiler.kernels import load
from gradsmith._public import KERAS_PACKAGE
from gradsmith._tf.internals import skip_autograph
from gradsmith._tf.kernel_op import run

# A type and a shape.
Spec: TypeAlias = tuple[str, tuple[int | None, ...]]

# The ranks for which a loss or an activation is saved, whether or not it has met them.
_USUAL_RANKS = range(1, 6)
_NARROW_TYPES = (tf.float16, tf.bfloat16)


def spec_of(tensor: Any) -> Spec:
    return getattr(tensor.dtype, "name", tensor.dtype), tuple(tensor.shape)


class Unsavable(ValueError):
    pass


def unsavable(label: str, lost: str) -> Unsavable:
    return Unsavable(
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
        self._config: dict[str, Any] = {
            "graph": graph,
            "label": label,
            "shapes": shapes,
            "sources": sources,
            "structure": structure,
        }
        self._kernel = load(graph.encode())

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

    @property
    def shapes(self) -> list[tuple[int | None, ...]]:
        return list(map(tuple, self._config["shapes"]))

    def fits(self, tensors: Sequence[Any]) -> bool:
        return len(tensors) == len(self.shapes) and all(
            tf.TensorShape(x.shape).is_compatible_with(shape)
            for x, shape in zip(tensors, self.shapes, strict=True)
        )

    def __call__(self, *tensors: Any) -> Any:
        config = self._config
        if not self.fits(tensors):
            found = [tuple(x.shape) for x in tensors]
            raise ValueError(
                f"{config['label']} was saved for the shapes {self.shapes}, not {found}"
            )

        def fetch(source: Any, dtype: str) -> tf.Tensor:
            if isinstance(source, int):
                # Under mixed precision, what arrives may have another type than was declared.
                return tf.cast(tensors[source], dtype)
            return tf.cast(np.reshape(json.loads(source["value"]), source["shape"]), dtype)

        inputs = list(map(fetch, config["sources"], self._kernel.input_types))
        outputs = run(self._kernel, inputs, config["label"])

        def nested(part: Any) -> Any:
            if isinstance(part, dict):
                return {key: nested(item) for key, item in part.items()}
            return tuple(map(nested, part)) if isinstance(part, list) else outputs[part]

        return nested(json.loads(config["structure"]))


def most_general(freeze: Callable[[list[Any]], Frozen], specs: Sequence[Spec]) -> Frozen:
    """Leaves lengths open as far as the function can do without knowing them."""

    def with_open_axes(count: int) -> Frozen:
        return freeze([keras.KerasTensor(_opened(shape, count), dtype) for dtype, shape in specs])

    for count in (MAX_RANK, 1):
        with contextlib.suppress(ValueError):
            return with_open_axes(count)
    return with_open_axes(0)


def _opened(shape: tuple[int | None, ...], count: int) -> tuple[int | None, ...]:
    """With its first lengths unknown. The last stays, unless it is the only one."""
    count = min(count, len(shape), max(len(shape) - 1, 1))
    return (None,) * count + shape[count:]


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
@skip_autograph
class SavedFunction:
    """A kernel that served as a loss, a metric or an activation. Its config is a stored format.

    Keras saves such a function without saying what it will be given, so this has several traces.

    Args:
        name: That of the kernel.
        traces: For each, the types of its arguments and the config of a `Frozen`.
    """

    def __init__(self, name: str, traces: Sequence[dict[str, Any]]) -> None:
        self.__name__ = name
        self._traces = [(list(trace["types"]), Frozen(**trace["kernel"])) for trace in traces]

    @staticmethod
    def of(
        name: str, freeze: Callable[[list[Any]], Frozen], arity: int, met: Sequence[Sequence[Spec]]
    ) -> "SavedFunction":
        """Traces for the arguments that it has `met`, and for the usual ones."""
        # Class numbers have one axis fewer than the predictions.
        usual = [
            [(dtype, (None,) * (rank - fewer * (i == 0))) for i in range(arity)]
            for dtype in ("float32", "float64")
            for rank in _USUAL_RANKS
            for fewer in range(min(arity, 2))
        ]
        traces, errors = {}, []
        for specs in [*met, *usual]:
            try:
                frozen = most_general(freeze, specs)
            except Unsavable:
                raise
            except (TypeError, ValueError, LookupError) as error:
                errors.append(error)
                continue
            trace = {"types": [dtype for dtype, _ in specs], "kernel": frozen.get_config()}
            traces[json.dumps(trace)] = trace
        if not traces:
            raise ValueError(
                f"{name} cannot be saved before it has been called, so run the model once: "
                f"{errors[len(errors) // 4]}"
            )
        return SavedFunction(name, list(traces.values()))

    def __call__(self, *args: Any) -> Any:
        tensors = list(map(keras.ops.convert_to_tensor, args))
        # A kernel computes the 16-bit types in float32 anyway.
        widened = [tf.float32 if x.dtype in _NARROW_TYPES else x.dtype for x in tensors]
        for wanted in ([x.dtype for x in tensors], widened):
            for types, frozen in self._traces:
                if types == [dtype.name for dtype in wanted] and frozen.fits(tensors):
                    outputs = frozen(*tensors)
                    return _narrowed(outputs, tensors[-1].dtype) if wanted is widened else outputs
        raise ValueError(
            f"{self.__name__} was not saved for the arguments {list(map(spec_of, tensors))}; call "
            "the kernel on such arguments before the model is saved"
        )

    def get_config(self) -> dict[str, Any]:
        traces = [{"types": types, "kernel": one.get_config()} for types, one in self._traces]
        return {"name": self.__name__, "traces": traces}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SavedFunction":
        return cls(**config)


def _narrowed(outputs: Any, dtype: tf.DType) -> Any:
    return tf.nest.map_structure(
        lambda y: tf.cast(y, dtype) if y.dtype == tf.float32 else y, outputs
    )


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
