"""A whole network of dense layers in one kernel."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsmith import _native
from gradsmith._convert import TensorLike, floats
from gradsmith._public import public
from gradsmith.ops._activations import sigmoid
from gradsmith.ops._products import (
    FUSED_ACTIVATIONS,
    activate,
    activation_named,
    as_matrix,
    dense,
    matmul,
    no_bias,
    through_activation,
)
from gradsmith.ops._record import RECORDS, Record
from gradsmith.ops._reductions import reduce_sum

Layer = tuple[tf.Tensor, tf.Tensor]


def _packed(layers: Sequence[Layer]) -> tf.Tensor:
    return tf.concat([part for w, b in layers for part in (tf.reshape(w, [-1]), b)], 0)


def _unpacked(parameters: tf.Tensor, widths: Sequence[int]) -> list[Layer]:
    shapes = list(itertools.pairwise(widths))
    parts = tf.split(parameters, [size for m, n in shapes for size in (m * n, n)])
    return list(zip(map(tf.reshape, parts[::2], shapes), parts[1::2], strict=True))


def _layer_by_layer(layer: Callable[..., Sequence[tf.Tensor]]) -> Callable[..., tf.Tensor]:
    def network(x: tf.Tensor, parameters: tf.Tensor, widths: list[int], activation: str) -> Any:
        *hidden, last = _unpacked(parameters, widths)
        for w, b in hidden:
            x = layer(x, w, b, activation)[0]
        return layer(x, *last, "linear")[0]

    return network


mlp_in_steps = _layer_by_layer(RECORDS["Dense"].kernel)


def _backward(
    d: tf.Tensor, x: tf.Tensor, parameters: tf.Tensor, widths: list[int], activation: str
) -> list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
    """For each layer: its input, its weights, and the gradient of what it gives the activation."""
    layers, inputs, sums = _unpacked(parameters, widths), [x], []
    for w, b in layers[:-1]:
        sums.append(dense(inputs[-1], w, b))
        inputs.append(activate(sums[-1], activation))
    slopes = [d]
    for (w, _), z in zip(layers[:0:-1], sums[::-1], strict=True):
        slopes.append(through_activation(dense(slopes[-1], tf.transpose(w)), z, activation))
    return list(zip(inputs, (w for w, _ in layers), slopes[::-1], strict=True))


def _input_rule(steps: Any, *_: tf.Tensor, **__: Any) -> tf.Tensor:
    w, d = steps[0][1:]
    return dense(d, tf.transpose(w))


def _parameters_rule(steps: Any, *_: tf.Tensor, **__: Any) -> tf.Tensor:
    matrices = [(as_matrix(x), as_matrix(d)) for x, _, d in steps]
    return _packed([(matmul(x, d, transpose_a=True), reduce_sum(d, 0)) for x, d in matrices])


_MLP = Record(
    "Mlp",
    _layer_by_layer(RECORDS["Dense"].stock),
    _input_rule,
    _parameters_rule,
    first_step=_backward,
    attributes=["widths", "activation"],
)


def _widths(layers: Sequence[Layer]) -> list[int]:
    return [layers[0][0].shape[0], *(w.shape[1] for w, _ in layers)]


def _fit_one_kernel(layers: Sequence[Layer]) -> bool:
    if not all(tensor.shape.is_fully_defined() for layer in layers for tensor in layer):
        return False
    widths = _widths(layers)
    narrow = 0 < min(widths) <= max(widths) <= _native.max_network_width
    short = len(layers) <= _native.max_network_layers
    return narrow and short and sum(widths) <= _native.max_network_features


def _runs(layers: list[Layer], activation: str) -> Iterator[list[Layer]]:
    run = layers[:1]
    for layer in layers[1:]:
        if activation not in FUSED_ACTIVATIONS or not _fit_one_kernel([*run, layer]):
            yield run
            run = []
        run.append(layer)
    yield run


def _checked(x: TensorLike, weights: Any, biases: Any) -> tuple[tf.Tensor, list[Layer]]:
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    if not weights or len(biases) != len(weights):
        raise ValueError(
            f"mlp needs a bias or None for each of one or more weights, and got {len(biases)} "
            f"for {len(weights)}"
        )
    x, *tensors = floats("mlp", x, *weights, *(b for b in biases if b is not None))
    given, layers, width = iter(tensors[len(weights) :]), [], x.shape[-1:]
    for i, (w, b) in enumerate(zip(tensors, biases, strict=False)):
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


@public
def mlp(
    x: TensorLike,
    weights: Sequence[TensorLike],
    biases: Sequence[TensorLike] | None,
    activation: str | None,
    output_activation: str | None = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """`dense` layers in a row, with `activation` between them and `output_activation` at the end.

    Layers of up to 128 inputs and outputs, of known shapes, run together in one kernel. The others
    go through `dense`.
    """
    hidden, output = (activation_named("mlp", given) for given in (activation, output_activation))
    x, layers = _checked(x, weights, biases)
    # Keras's cross entropies need the logits, which a fused sigmoid would not give them.
    last = "linear" if output == "sigmoid" else output
    runs = list(_runs(layers, hidden))
    with tf.name_scope(name or "mlp"):
        for run, after in zip(runs, [*[hidden] * (len(runs) - 1), last], strict=True):
            if len(run) == 1:
                x = dense(x, *run[0], after)
            else:
                x = activate(_MLP.kernel(x, _packed(run), hidden, _widths(run)), after)
        return sigmoid(x) if output == "sigmoid" else x
