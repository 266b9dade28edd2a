"""`gradsmith.mlp`, and the forms of it and of `dense` inside a kernel."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from gradsmith._compiler.frontends.formula.formula_kernel import form_as_kernel
from gradsmith._compiler.frontends.tracing.forms import form, reals
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._convert import TensorLike, floats
from gradsmith._public import public
from gradsmith.ops._network import Layer, network
from gradsmith.ops._products import activate, activation_named, as_matrix, name_of, no_bias

# One of ACTIVATIONS, or the user's own.
Activation: TypeAlias = str | Callable[[Any], Any]


def activations_by_layer(op: str, count: int, activation: Any, output_activation: Any) -> list[Any]:
    if not isinstance(activation, list | tuple):
        return [*[activation] * (count - 1), output_activation]
    if len(activation) == count - 1:
        return [*activation, output_activation]
    if len(activation) == count and output_activation is None:
        return list(activation)
    raise ValueError(
        f"{op}: activation must list {count - 1}, for all layers but the last, or {count} with no "
        f"output_activation; it lists {len(activation)}"
    )


def _activation(given: Any) -> Activation:
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            given = keras.activations.get(given)
    return given if callable(given) and not name_of(given) else activation_named("mlp", given)


def _activations(count: int, activation: Any, output_activation: Any) -> list[Activation]:
    if count == 1 and not isinstance(activation, list | tuple):
        _activation(activation)  # It goes unused, but a wrong name is still a mistake.
    return list(map(_activation, activations_by_layer("mlp", count, activation, output_activation)))


def _paired(weights: Any, biases: Any) -> list[tuple[Any, Any]]:
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    if not weights or len(biases) != len(weights):
        raise ValueError(
            f"mlp needs a bias or None for each of one or more weights, and got {len(biases)} "
            f"for {len(weights)}"
        )
    return list(zip(weights, biases, strict=True))


def _checked(x: TensorLike, weights: Any, biases: Any) -> tuple[tf.Tensor, list[Layer]]:
    pairs = _paired(weights, biases)
    x, *tensors = floats("mlp", x, *(w for w, _ in pairs), *(b for _, b in pairs if b is not None))
    given, layers, width = iter(tensors[len(pairs) :]), [], x.shape[-1:]
    for i, (w, (_, b)) in enumerate(zip(tensors, pairs, strict=False)):
        b = no_bias(w) if b is None else next(given)
        ranks_fit = w.shape.rank in (2, None) and b.shape.rank in (1, None)
        if not ranks_fit or not w.shape.is_compatible_with(width.concatenate(b.shape)):
            raise ValueError(
                f"mlp: layer {i} has weights of shape {w.shape} and a bias of shape {b.shape}, "
                f"for inputs whose shape ends in {width}"
            )
        layers.append((w, b))
        width = w.shape[-1:]
    return x, layers


def _layer(t: Tracer, x: Any, w: Any, b: Any, activation: Activation) -> Traced:
    x, w = reals(t, x, w)
    z = x @ w if x.ndim != 1 else (x[None] @ w)[0]
    z = z if b is None else z + b
    return activate(z, activation) if isinstance(activation, str) else t.call_back(activation, z)


@form("dense")
def _dense_form(t: Tracer, x: Any, w: Any, b: Any, activation: Any) -> Traced:
    return _layer(t, x, w, b, activation_named("dense", activation))


@form("mlp")
def _mlp_form(t: Tracer, x: Any, weights: Any, biases: Any, *activations: Any) -> Traced:
    layers = _paired(weights, biases)
    for (w, b), activation in zip(layers, _activations(len(layers), *activations), strict=True):
        x = _layer(t, x, w, b, activation)
    return x


def _compiled(x: tf.Tensor, layers: list[Layer], activations: list[Activation]) -> tf.Tensor:
    y = form_as_kernel("mlp")(as_matrix(x), *zip(*layers, strict=True), tuple(activations), None)
    if x.shape.rank == 2:
        return y
    return tf.reshape(y, tf.concat([tf.shape(x, tf.int64)[:-1], tf.shape(y, tf.int64)[1:]], 0))


@public
def mlp(
    x: TensorLike,
    weights: Sequence[TensorLike],
    biases: Sequence[TensorLike] | None,
    activation: Activation | Sequence[Activation | None] | None,
    output_activation: Activation | None = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """`dense` layers in a row, with `activation` between them and `output_activation` at the end.

    `activation` may also list one for each layer, with or without the last. With those of `dense`,
    layers of up to 128 inputs and outputs run together in one native kernel. With any other
    function or name of Keras's, the network is compiled as a `gs.kernel` is.
    """
    x, layers = _checked(x, weights, biases)
    *activations, output = _activations(len(layers), activation, output_activation)
    # Keras's cross entropies need the logits, which a fused sigmoid or softmax would not give them.
    has_logits = output in ("sigmoid", "softmax")
    activations.append("linear" if has_logits else output)
    with tf.name_scope(name or "mlp"):
        names = [one for one in activations if isinstance(one, str)]
        y = network(x, layers, names) if names == activations else _compiled(x, layers, activations)
        return activate(y, str(output)) if has_logits else y
