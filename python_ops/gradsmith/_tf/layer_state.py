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


def _holds_tensor_of(graph: tf.Graph, value: Any, seen: set[int]) -> bool:
    if tf.is_symbolic_tensor(value):
        return value.graph is graph
    if id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, list | tuple | set):
        is_users = not type(value).__module__.startswith(("keras.", "tf_keras.", "tensorflow."))
        is_record = is_users and not callable(value) and not isinstance(value, types.ModuleType)
        value = list(getattr(value, "__dict__", {}).values()) if is_record else []
    return any(_holds_tensor_of(graph, x, seen) for x in value)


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


class Before:
    """The attributes of an object's layers, before a trace of its call."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._saved = {id(vars(x)): _with_contents(vars(x)) for x in _layers(owner)}

    def undo_kept_tensors(self) -> bool:
        """Restores each attribute that holds a tensor of the current graph. Tells if one did."""
        graph, has_kept = tf.compat.v1.get_default_graph(), False
        for state in (layer.__dict__ for layer in _layers(self._owner)):
            saved = self._saved.get(id(state), {})
            for name in [x for x in state if _holds_tensor_of(graph, state[x], set())]:
                has_kept = True
                del state[name]
                if name in saved:
                    state[name] = _refilled(*saved[name])
        return has_kept


def _with_contents(state: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each attribute, with a copy if it may be changed in place."""
    return {
        name: (x, list(x) if isinstance(x, list) else dict(x) if isinstance(x, dict) else None)
        for name, x in state.items()
    }


def _refilled(container: Any, contents: Any) -> Any:
    if contents is not None:
        container.clear()
        container.update(contents) if isinstance(contents, dict) else container.extend(contents)
    return container
