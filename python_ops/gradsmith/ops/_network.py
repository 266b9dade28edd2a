"""A whole network of dense layers in one kernel."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsmith import _native
from gradsmith._compiler.elementwise import add, multiply, tanh, tanh_curve, tanh_slope
from gradsmith._convert import TensorLike, floats
from gradsmith._public import public
from gradsmith._tf.portable import portable
from gradsmith._tf.records import Record, differentiate
from gradsmith.ops._activations import sigmoid
from gradsmith.ops._products import (
    FUSED_ACTIVATIONS,
    activate,
    activation_named,
    as_matrix,
    dense,
    no_bias,
)

Layer = tuple[tf.Tensor, tf.Tensor]


def _packed(layers: Sequence[Layer]) -> tf.Tensor:
    return tf.concat([part for w, b in layers for part in (tf.reshape(w, [-1]), b)], 0)


def _unpacked(parameters: tf.Tensor, widths: Sequence[int]) -> list[Layer]:
    shapes = list(itertools.pairwise(widths))
    parts = tf.split(parameters, [size for m, n in shapes for size in (m * n, n)])
    return list(zip(map(tf.reshape, parts[::2], shapes), parts[1::2], strict=True))


def _tanh_of_jets(parts: list[tf.Tensor]) -> list[tf.Tensor]:
    """As in ops_cc/math/jets.h."""
    z, slope = parts[0], tanh_slope(parts[0])
    results = [tanh(z), *(multiply(slope, part) for part in parts[1:])]
    if len(parts) == 4:
        results[3] = add(results[3], multiply(multiply(tanh_curve(z), parts[1]), parts[2]))
    return results


def mlp_in_steps(
    x: tf.Tensor, parameters: tf.Tensor, widths: list[int], activation: str, parts: int
) -> tf.Tensor:
    layers, jets = _unpacked(parameters, widths), tf.split(x, parts) if parts > 1 else [x]
    for i, (w, b) in enumerate(layers, 1):
        jets = [dense(jets[0], w, b), *(dense(part, w) for part in jets[1:])]
        if i < len(layers):
            jets = _tanh_of_jets(jets) if parts > 1 else [activate(jets[0], activation)]
    return tf.concat(jets, 0)


def _stock_mlp(*inputs: tf.Tensor, **attributes: Any) -> tf.Tensor:
    with portable():
        return mlp_in_steps(*inputs, **attributes)


def _both_gradients(d: tf.Tensor, *inputs: tf.Tensor, **attributes: Any) -> list[tf.Tensor | None]:
    return differentiate(lambda *x: [mlp_in_steps(*x, **attributes)], inputs, [0, 1], [d])


def _by_jets(
    seeds: dict[int, tf.Tensor],
    tensors: list[tf.Tensor],
    wanted: list[int],
    widths: list[int],
    activation: str,
    parts: int,
) -> list[tf.Tensor] | None:
    """The gradient of x, times its own upstream gradient v, is d times the derivative along v. That
    derivative is the second half of the network's result on a jet of twice as many parts."""
    if list(seeds) != [0] or activation != "tanh" or parts == 4:
        return None
    d, x, parameters = tensors
    attributes = {"widths": widths, "activation": activation, "parts": 2 * parts}
    jets = tf.concat([as_matrix(x), as_matrix(seeds[0])], 0)

    def half(which: int, matrix: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.split(matrix, 2)[which], tf.shape(like, tf.int64))

    found = {}
    if 0 in wanted:
        found[0] = half(1, _MLP.kernel(jets, parameters, **attributes), d)
    if wanted != [0]:
        upstream = tf.concat([tf.zeros_like(as_matrix(d)), as_matrix(d)], 0)
        skip = [output for output in (0, 1) if output + 1 not in wanted]
        dx, found[2] = _MLP.gradient_kernel(upstream, jets, parameters, skip=skip, **attributes)
        found[1] = half(0, dx, x) if 1 in wanted else None
    return [found[position] for position in wanted]


_MLP: Record = Record(
    "Mlp",
    _stock_mlp,
    lambda both, *_, **__: both[0],
    lambda both, *_, **__: both[1],
    first_step=_both_gradients,
    shortcut=_by_jets,
    in_steps=mlp_in_steps,
    attributes=["widths", "activation", "parts"],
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


def _runs(layers: list[Layer], activations: list[str]) -> Iterator[slice]:
    """The layers of each kernel, which has one activation between them all."""
    start = 0
    for end, between in enumerate(activations[:-1], 1):
        is_fusible = between in FUSED_ACTIVATIONS and between == activations[start]
        if not (is_fusible and _fit_one_kernel(layers[start : end + 1])):
            yield slice(start, end)
            start = end
    yield slice(start, len(layers))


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
    activation: str | Sequence[str | None] | None,
    output_activation: str | None = None,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """`dense` layers in a row, with `activation` between them and `output_activation` at the end.

    `activation` may also list one for each layer, with or without the last.

    Layers of up to 128 inputs and outputs, of known shapes, run together in one kernel as far as
    they have one activation between them. The others go through `dense`.
    """
    x, layers = _checked(x, weights, biases)
    if len(layers) == 1 and not isinstance(activation, list | tuple):
        activation_named("mlp", activation)  # It goes unused, but a wrong name is still a mistake.
    given = activations_by_layer("mlp", len(layers), activation, output_activation)
    *activations, output = (activation_named("mlp", one) for one in given)
    # Keras's cross entropies need the logits, which a fused sigmoid would not give them.
    activations.append("linear" if output == "sigmoid" else output)
    with tf.name_scope(name or "mlp"):
        for part in _runs(layers, activations):
            run, between, after = layers[part], activations[part][0], activations[part][-1]
            if len(run) == 1:
                x = dense(x, *run[0], after)
            else:
                x = activate(_MLP.kernel(x, _packed(run), between, widths=_widths(run)), after)
        return sigmoid(x) if output == "sigmoid" else x
