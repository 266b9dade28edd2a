"""The state that a Keras layer's `call` reads and leaves, which a traced function would miss."""

import types
from collections.abc import Hashable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state, stateless_scope, symbolic_scope

# What Keras hangs on a tensor, and would lose on the way into or out of a function.
_NOTES = ("_keras_mask", "_keras_logits")
# What Keras keeps in a layer for its own purposes, and no result depends on.
_BOOKKEEPING = frozenset(
    [
        *("_inbound_nodes", "_outbound_nodes", "_tracker", "_losses", "_loss_ids", "_auto_config"),
        *("_call_signature", "build", "quantize"),
    ]
)
_LIBRARIES = ("keras.", "gradsmith.")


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
    return list(owner._flatten_layers()) if hasattr(owner, "_flatten_layers") else [owner]


class _UsersCode(Exception):
    pass


def _described(value: Any, seen: set[int]) -> Any:
    if isinstance(value, bool | int | float | str | None | np.generic | tf.DType):
        return type(value), value
    if isinstance(value, keras.Variable):
        return value.value.ref()
    if isinstance(value, tf.Tensor):
        return value.ref()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return _described(list(value.items()), seen)
    if isinstance(value, list | tuple | set | tf.TensorShape):
        return tuple(_described(x, seen) for x in value)
    is_function = isinstance(value, types.FunctionType)
    if not (value if is_function else value.__class__).__module__.startswith(_LIBRARIES):
        raise _UsersCode
    if is_function or id(value) in seen:
        return value if is_function else id(value)
    seen.add(id(value))
    return type(value), *(
        (name, _described(x, seen))
        for name, x in vars(value).items()
        if name not in _BOOKKEEPING and not name.startswith("_self_")
    )


def settings(owner: Any) -> Hashable:
    """All that a trace may depend on. None if it holds a user's code, which may read anything."""
    context = global_state.get_global_attribute("current_call_ctx")
    flags = (
        {name: x for name, x in vars(context).items() if name != "entry_layer"} if context else {}
    )
    try:
        return _described([owner, flags, keras.config.epsilon(), keras.config.floatx()], set())
    except _UsersCode:
        return None


def take_losses(owner: Any) -> list[list[tf.Tensor]]:
    """For each layer, those that it has added in the current graph, and now gives up."""
    graph, taken = tf.compat.v1.get_default_graph(), []
    for losses in (vars(layer).get("_losses", []) for layer in _layers(owner)):
        new = [i for i, x in enumerate(losses) if tf.is_symbolic_tensor(x) and x.graph is graph]
        taken.append([losses.pop(i) for i in reversed(new)][::-1])
    return taken


def add_losses(owner: Any, losses: list[list[tf.Tensor]]) -> None:
    for layer, added in zip(_layers(owner), losses, strict=True):
        if added:
            layer._losses.extend(added)


def _contents(container: Any) -> list[Any]:
    is_mapping = isinstance(container, Mapping)
    return [x for pair in container.items() for x in pair] if is_mapping else list(container)


def _containers(layers: list[Any]) -> list[Any]:
    """Their attributes, and each collection and object of the user's own in those at any depth."""
    found: dict[int, Any] = {}
    pending = [layer.__dict__ for layer in layers]
    while pending:
        if not isinstance(value := pending.pop(), dict | list | tuple | set):
            is_foreign = type(value).__module__.startswith(("keras.", "tf_keras.", "tensorflow."))
            is_record = not (is_foreign or callable(value) or isinstance(value, types.ModuleType))
            value = getattr(value, "__dict__", None) if is_record else None
        if value is not None and id(value) not in found:
            found[id(value)] = value
            pending += _contents(value)
    return list(found.values())


def keeps_tensors(owner: Any) -> bool:
    """Whether any of its layers holds a tensor of the current graph."""
    graph = tf.compat.v1.get_default_graph()
    held = (x for container in _containers(_layers(owner)) for x in _contents(container))
    return any(tf.is_symbolic_tensor(x) and x.graph is graph for x in held)


class Snapshot:
    """What an object's layers hold, so that a trace which is thrown away leaves no mark."""

    def __init__(self, owner: Any) -> None:
        # One that the trace builds must stay so.
        built = [layer for layer in _layers(owner) if getattr(layer, "built", True)]
        self._saved = [(x, _contents(x)) for x in _containers(built)]

    def restore(self) -> None:
        for container, contents in self._saved:
            if list(map(id, _contents(container))) != list(map(id, contents)):
                container.clear()
                if isinstance(container, dict):
                    container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
                else:
                    (container.update if isinstance(container, set) else container.extend)(contents)
