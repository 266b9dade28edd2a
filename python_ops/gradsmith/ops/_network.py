"""A whole network of dense layers in one native kernel.

The op Network computes it. Mlp, which takes all parameters as one vector, serves its higher orders.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsmith import _native
from gradsmith._compiler.elementwise import add, multiply, op_type_of, tanh, tanh_curve, tanh_slope
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.graph.primitives.pointwise import Elementwise
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.primitives.sources import scalar_like
from gradsmith._compiler.kernels import Backward, GraphKernel
from gradsmith._runtime import toolchains
from gradsmith._tf.internals import is_recorded
from gradsmith._tf.kernel_op import run_with_saved
from gradsmith._tf.portable import portable
from gradsmith._tf.records import Record, differentiate
from gradsmith.ops._activations import DEFAULT_LEAK
from gradsmith.ops._products import FUSED_ACTIVATIONS, activate, as_matrix, dense, fuses_in_steps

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


def _layers(parameters: Sequence[tf.Tensor]) -> list[Layer]:
    return list(zip(parameters[::2], parameters[1::2], strict=True))


def _widths(layers: Sequence[Layer]) -> list[int]:
    return [layers[0][0].shape[0], *(w.shape[1] for w, _ in layers)]


def _in_steps(x: tf.Tensor, *parameters: tf.Tensor, activations: str, saves: bool) -> tf.Tensor:
    for (w, b), activation in zip(_layers(parameters), activations.split(","), strict=True):
        x = dense(x, w, b, activation)
    return x


def _stock_network(*inputs: tf.Tensor, **attributes: Any) -> list[tf.Tensor]:
    with portable():
        return [_in_steps(*inputs, **attributes)]


def _all_gradients(d: tf.Tensor, *inputs: tf.Tensor, **attributes: Any) -> list[tf.Tensor | None]:
    return differentiate(lambda *x: [_in_steps(*x, **attributes)], inputs, range(len(inputs)), [d])


def _by_jets_of_mlp(
    seeds: dict[int, tf.Tensor],
    tensors: list[tf.Tensor],
    wanted: list[int],
    activations: str,
    saves: bool,
) -> list[tf.Tensor] | None:
    (*hidden, last), (d, x, *parameters) = activations.split(","), tensors
    if list(seeds) != [0] or set(hidden) != {"tanh"} or last != "linear":
        return None
    layers, needed = _layers(parameters), sorted({min(position, 2) for position in wanted})
    gradients = _by_jets(seeds, [d, x, _packed(layers)], needed, _widths(layers), "tanh", 1)
    found = dict(zip(needed, gradients or (), strict=True))
    if 2 in found:
        found.update(enumerate(itertools.chain(*_unpacked(found[2], _widths(layers))), 2))
    return [found[position] for position in wanted]


def _graph_of(x: tf.Tensor, parameters: Sequence[tf.Tensor], activations: str) -> Graph:
    graph = Graph()
    y, *nodes = (graph.input(t.dtype.name, [None] * t.shape.rank) for t in (x, *parameters))
    for w, b, activation in zip(nodes[::2], nodes[1::2], activations.split(","), strict=True):
        y = Elementwise("Add")(MatrixProduct(False, False)(y, w), b)
        leak = [scalar_like(y, DEFAULT_LEAK)] * (activation == "leaky_relu")
        y = y if activation == "linear" else Elementwise(op_type_of(activation))(y, *leak)
    graph.outputs = [y]
    return graph


def _by_compiled_kernel(
    seeds: dict[int, tf.Tensor],
    tensors: list[tf.Tensor],
    wanted: list[int],
    activations: str,
    saves: bool,
) -> list[tf.Tensor] | None:
    """The network's gradient is derived as a user's kernel's is, and then the gradient of that."""
    d, x, *parameters = tensors
    if x.shape.rank != 2 or not toolchains.has_compiler():
        return None
    gradient = GraphKernel.of(_graph_of(x, parameters, activations)).gradient(tuple(seeds), (0,))
    inputs = [*tensors[1:], d]
    numbers = tuple((position - 1) % len(inputs) for position in wanted)
    run = functools.partial(run_with_saved, label="the gradient of mlp")
    given = Backward(inputs, [], dict(enumerate(seeds.values())), run, tf.zeros_like)
    return list(gradient.backward(numbers, given).values())


class _NetworkRecord(Record):
    """Its kernels take the weights and biases as one list."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        listed = self.kernel
        self.kernel = lambda x, *parameters, **attributes: listed(x, parameters, **attributes)

    def gradient_kernel(self, *tensors: tf.Tensor, **attributes: Any) -> list[tf.Tensor]:
        d, x, *parameters, y, reserve = tensors
        return tf.nest.flatten(super().gradient_kernel(d, x, parameters, y, reserve, **attributes))


_NETWORK = _NetworkRecord(
    "Network",
    _stock_network,
    *(lambda found, *_, i=i, **__: found[i] for i in range(1 + 2 * _native.max_network_layers)),
    first_step=_all_gradients,
    shortcut=lambda *x, **more: _by_jets_of_mlp(*x, **more) or _by_compiled_kernel(*x, **more),
    in_steps=_in_steps,
    attributes=["activations", "saves"],
    saved_outputs=2,
)


def _fit_one_kernel(layers: Sequence[Layer]) -> bool:
    if not all(tensor.shape.is_fully_defined() for layer in layers for tensor in layer):
        return False
    widths = _widths(layers)
    narrow = 0 < min(widths) <= max(widths) <= _native.max_network_width
    short = len(layers) <= _native.max_network_layers
    return narrow and short and sum(widths) <= _native.max_network_features


def _runs(layers: list[Layer], activations: list[str]) -> Iterator[slice]:
    """The layers of each kernel."""
    start = 0
    for end, between in enumerate(activations[:-1], 1):
        if not (between in FUSED_ACTIVATIONS and _fit_one_kernel(layers[start : end + 1])):
            yield slice(start, end)
            start = end
    yield slice(start, len(layers))


def network(x: tf.Tensor, layers: list[Layer], activations: list[str]) -> tf.Tensor:
    """In as few native kernels as will hold it. Under `accelerate`, narrow layers fuse anyway."""
    fuses = x.shape.rank == 2 and all(fuses_in_steps(w, b) for w, b in layers)
    for part in (
        [slice(i, i + 1) for i in range(len(layers))] if fuses else _runs(layers, activations)
    ):
        run, (*hidden, last) = layers[part], activations[part]
        if not hidden:
            x = dense(x, *run[0], last)
            continue
        fused, after = (last, "linear") if last in FUSED_ACTIVATIONS else ("linear", last)
        parameters = list(itertools.chain(*run))
        saves = x.dtype.size >= 4 and is_recorded([x, *parameters])
        x = activate(
            _NETWORK.kernel(x, *parameters, activations=",".join([*hidden, fused]), saves=saves)[0],
            after,
        )
    return x
