"""What it takes to run a Keras layer's `call` in a function of its own, under another class."""

import types
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, stateless_scope, symbolic_scope
from keras.src.saving import object_registration

# What Keras hangs on a tensor, and would lose on the way into or out of a function.
_NOTES = ("_keras_mask", "_keras_logits")
_TRACKED = (
    "trainable_variables",
    "non_trainable_variables",
    "metrics",
    "layers",
    "seed_generators",
)
_PLAIN = bool | int | float | str | None | types.FunctionType | keras.DTypePolicy

# A place in the state of a layer: its number, an attribute, and a position if that is a list.
Place = tuple[int, str, int | None]


def view(original: Any, kind: type) -> Any:
    """An object of another class that has the very same state."""
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(original))
    return twin


def copy_of_model(original: keras.Model, kind: type) -> keras.Model:
    """It has the original's layers and weights, but is compiled and trained by itself."""
    twin = keras.Layer.__new__(kind)
    own = {name: x for name, x in vars(twin).items() if name in ("build", "quantize")}
    vars(twin).update(vars(original), **own, _inbound_nodes=[], _outbound_nodes=[])
    vars(twin).update(train_function=None, test_function=None, predict_function=None)
    del vars(twin)["_tracker"]
    twin._initialize_tracker()
    for store in _TRACKED:
        for item in getattr(original, f"_{store}"):
            twin._tracker.add_to_store(store, item)
    return twin


def is_only_inspected() -> bool:
    """Whether Keras calls a layer to learn its shapes, or with values in place of its variables."""
    return symbolic_scope.in_symbolic_scope() or stateless_scope.in_stateless_scope()


def notes_on(values: Any) -> list[dict[str, tf.Tensor]]:
    leaves = tf.nest.flatten(values)
    return [
        {name: note for name in _NOTES if (note := getattr(x, name, None)) is not None}
        for x in leaves
    ]


def restore_notes(values: Any, notes: list[dict[str, tf.Tensor]]) -> None:
    for x, found in zip(tf.nest.flatten(values), notes, strict=True):
        for name, note in found.items():
            setattr(x, name, note)


def _layers(owner: Any) -> list[Any]:
    return owner._flatten_layers() if isinstance(owner, keras.Layer) else [owner]


def settings(owner: Any) -> tuple[Any, ...]:
    """The Python state that a trace may have depended on, such as `trainable` or a rate."""
    context = global_state.get_global_attribute("current_call_ctx")
    return tuple(
        (name, value.name if isinstance(value, keras.DTypePolicy) else value)
        for holder in [*_layers(owner), *filter(None, [context])]
        for name, value in vars(holder).items()
        if isinstance(value, _PLAIN)
    )


def _kept_tensors(owner: Any) -> Iterator[tuple[Place, tf.Tensor]]:
    graph = tf.compat.v1.get_default_graph()
    for number, layer in enumerate(_layers(owner)):
        for name, value in vars(layer).items():
            for position, x in enumerate(value) if isinstance(value, list) else [(None, value)]:
                if tf.is_symbolic_tensor(x) and x.graph is graph:
                    yield (number, name, position), x


def take_kept_tensors(owner: Any) -> dict[Place, tf.Tensor]:
    """This graph's tensors that layers have kept, as `add_loss` does. Lists give them up."""
    kept, layers = dict(_kept_tensors(owner)), _layers(owner)
    for number, name, position in reversed(kept):
        if position is not None:
            vars(layers[number])[name].pop(position)
    return kept


def put_back(owner: Any, kept: dict[Place, tf.Tensor]) -> None:
    layers = _layers(owner) if kept else []
    for (number, name, position), tensor in kept.items():
        if position is None:
            vars(layers[number])[name] = tensor
        else:
            vars(layers[number])[name].append(tensor)


def save_as(kind: type, registered: type) -> None:
    """A `.keras` file names the registered class in the place of this one."""
    names = object_registration.GLOBAL_CUSTOM_NAMES
    names[kind] = names[registered]
