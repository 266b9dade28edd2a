"""Convolutions and poolings of random geometry, against TensorFlow's."""

import dataclasses
import functools

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from support import assert_as_tensorflow, assert_close, gradients, op_types, orders

import gradsmith as gs

LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


def normal(*shape, seed=0, dtype="float64"):
    return tf.constant(np.random.default_rng(seed).normal(size=shape), dtype)


@dataclasses.dataclass
class Geometry:
    lengths: tuple
    sizes: tuple
    strides: tuple
    dilations: tuple
    padding: object
    batch: int = 5
    groups: int = 1
    # For each group.
    inputs: int = 3
    outputs: int = 10
    channels_first: bool = False

    @property
    def margins(self):
        spans = [(k - 1) * d + 1 for k, d in zip(self.sizes, self.dilations, strict=True)]
        if self.padding == "SAME":
            rows = zip(self.lengths, self.strides, spans, strict=True)
            totals = [max((-(-n // s) - 1) * s + span - n, 0) for n, s, span in rows]
            return [(total // 2, total - total // 2) for total in totals]
        if isinstance(self.padding, str):
            return [((span - 1) * (self.padding == "CAUSAL"), 0) for span in spans]
        return list(self.padding)

    def in_layout(self, function):
        """A function of images with their channels last, and of the name of the layout."""
        rank = len(self.lengths)
        if not self.channels_first:
            return lambda x, *others: function(x, *others, data_format=None)

        def transposed(x, *others):
            x = tf.transpose(x, [0, rank + 1, *range(1, rank + 1)])
            y = function(x, *others, data_format=LAYOUTS[rank])
            return tf.transpose(y, [0, *range(2, rank + 2), 1])

        return transposed

    def convolution(self):
        """Ours, TensorFlow's, and their inputs."""

        def ours(x, w, data_format):
            return gs.conv(x, w, self.strides, self.padding, data_format, self.dilations)

        def stock(x, w):
            # On a CPU, it has no gradient for groups, and takes no stride beside a dilation.
            x = tf.pad(x, [(0, 0), *self.margins, (0, 0)])
            parts = zip(tf.split(x, self.groups, -1), tf.split(w, self.groups, -1), strict=True)
            y = tf.concat([tf.nn.convolution(*one, dilations=self.dilations) for one in parts], -1)
            return y[(slice(None), *(slice(None, None, s) for s in self.strides))]

        x = normal(self.batch, *self.lengths, self.groups * self.inputs)
        w = normal(*self.sizes, self.inputs, self.groups * self.outputs, seed=1)
        return self.in_layout(ours), stock, [x, w]

    def pooling(self, name):
        arguments = {"ksize": self.sizes, "strides": self.strides, "padding": self.padding}
        ours = self.in_layout(functools.partial(getattr(gs, name), **arguments))

        def stock(x):
            arguments = {"ksize": list(self.sizes), "strides": list(self.strides)}
            return getattr(tf.nn, name)(x, padding=self.padding, **arguments)

        x = normal(self.batch, *self.lengths, self.inputs, dtype="float32")
        # Few values make many ties. In 3-D, TensorFlow gives each of those the whole gradient.
        return ours, stock, [tf.round(x) if len(self.lengths) < 3 else x]


@st.composite
def geometries(draw, paddings):
    rank = draw(st.sampled_from([1, 2, 2, 3]))

    def numbers(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(rank))

    sizes, dilations = numbers(1, 5 if rank < 3 else 3), numbers(1, 3 if "pairs" in paddings else 1)
    spare = numbers(0, [40, 18, 5][rank - 1])
    padding = draw(st.sampled_from(paddings))
    return Geometry(
        tuple((k - 1) * d + 1 + n for k, d, n in zip(sizes, dilations, spare, strict=True)),
        sizes,
        numbers(1, 3),
        dilations,
        tuple(zip(numbers(0, 4), numbers(0, 4), strict=True)) if padding == "pairs" else padding,
        *(
            draw(st.sampled_from(x))
            for x in ([1, 2, 7], [1, 1, 2, 9], [1, 3, 8, 19], [1, 2, 13, 33])
        ),
        draw(st.booleans()),
    )


def assert_agree(ours, stock, inputs, tolerance=1e-11):
    def squared(function):  # So that the second order is no constant.
        return lambda *inputs: tf.square(function(*inputs))

    # Eagerly, TensorFlow's second order fails on the default of `data_format`.
    expected = tf.function(lambda *x: orders(squared(stock), x), autograph=False)(*inputs)
    assert_as_tensorflow(orders(squared(ours), inputs), expected, tolerance)


CONVOLUTIONS = {
    "plain": Geometry((9, 20), (3, 3), (1, 1), (1, 1), "SAME", inputs=19, outputs=33),
    "strided": Geometry((10, 7), (3, 4), (2, 3), (1, 1), "SAME", batch=2, channels_first=True),
    "causal": Geometry((30,), (3,), (1,), (4,), "CAUSAL", groups=2),
    "depthwise": Geometry((8, 9), (3, 3), (2, 1), (1, 2), "VALID", groups=19, inputs=1, outputs=1),
    "few_channels": Geometry(
        (7, 30), (3, 5), (1, 1), (1, 1), "SAME", groups=3, inputs=1, outputs=2
    ),
    "volume": Geometry((4, 5, 6), (2, 1, 3), (1, 2, 2), (2, 1, 2), ((0, 3), (1, 1), (2, 0))),
}
POOLINGS = {
    "apart": Geometry((9, 20), (2, 2), (2, 2), (1, 1), "VALID", inputs=19),
    "overlapping": Geometry((8, 7), (3, 3), (2, 1), (1, 1), "SAME", channels_first=True),
    "volume": Geometry((4, 5, 6), (2, 1, 3), (1, 2, 2), (1, 1, 1), "SAME"),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.quick_on_this_cpu
def test_convolutions(name, backend):
    assert_agree(*CONVOLUTIONS[name].convolution())


@pytest.mark.parametrize("name", POOLINGS)
@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
@pytest.mark.quick_for("overlapping")
@pytest.mark.quick_on_this_cpu
def test_poolings(op, name, device):
    assert_agree(*POOLINGS[name].pooling(op), tolerance=1e-5)


def test_a_small_network_on_either_device(device):
    def network(conv, max_pool, x, w):
        return max_pool(tf.tanh(conv(x, w, 2, "SAME")), 2, 2, "SAME")

    inputs = [normal(5, 9, 8, 3), normal(3, 3, 3, 4, seed=1)]
    ours = gs.kernel(functools.partial(network, gs.conv, gs.max_pool))
    stock = functools.partial(network, tf.nn.convolution, tf.nn.max_pool)
    assert_as_tensorflow(*(orders(f, inputs, count=1) for f in (ours, stock)), 1e-12)
    gs.check_gradients(ours, *inputs, order=1)


def _any_geometry(convolution, pooling, op):
    assert_agree(*convolution.convolution())
    assert_agree(*pooling.pooling(op), tolerance=1e-5)


_GEOMETRIES = (
    geometries(["SAME", "VALID", "CAUSAL", "pairs"]),
    geometries(["SAME", "VALID"]),
    st.sampled_from(["max_pool", "avg_pool"]),
)


def _try_geometries(count):
    # Each example compiles, so shrinking one would take minutes.
    settings = hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])
    settings(hypothesis.given(*_GEOMETRIES)(_any_geometry))()


def test_the_graphs_of_any_geometry(without_compiler):
    _try_geometries(8)


@pytest.mark.full
def test_the_code_for_any_geometry(device):
    _try_geometries(25)


def test_a_maximum_meets_nan_and_infinity_as_tensorflows_does():
    nan, inf, lowest = np.nan, np.inf, tf.float32.min
    rows = [[nan, 1, 2, 0], [1, nan, 2, 0], [nan] * 4, [-inf] * 4, [1, inf, nan, inf], [2, 2, 1, 2]]
    x = tf.constant(rows)[..., None]
    pool = functools.partial(gs.max_pool, ksize=4, strides=4, padding="VALID")
    np.testing.assert_array_equal(np.ravel(pool(x)), [2, 2, lowest, lowest, inf, 2])
    np.testing.assert_array_equal(gradients(pool, [x])[0][..., 0], np.eye(4)[[0, 2, 0, 0, 1, 0]])


def test_a_nan_reaches_only_the_windows_that_hold_it():
    ours, stock, (x, w) = CONVOLUTIONS["strided"].convolution()
    x = tf.tensor_scatter_nd_update(x, [[1, 4, 2, 0]], [np.nan])
    assert_close(ours(x, w), stock(x, w), 1e-12)
    assert 0 < np.isnan(ours(x, w)).mean() < 0.2


def test_equal_windows_tie_wherever_they_lie():
    x, w = np.zeros((1, 12, 12, 32)), normal(3, 3, 32, 32, seed=1)
    x[0, 2:5, 2:5] = x[0, 7:10, 7:10] = normal(3, 3, 32)

    def peaks(x):
        return tf.reduce_max(gs.conv(x, w, 1, "SAME"), [1, 2])

    (slopes,) = gradients(peaks, [tf.constant(x)])
    assert np.any(slopes)
    assert_close(slopes[0, 2:5, 2:5], slopes[0, 7:10, 7:10], 1e-12)


def test_unknown_lengths_and_an_empty_batch():
    w = normal(3, 2, 4)

    def network(x, conv=gs.conv, pool=gs.avg_pool):
        return pool(conv(x, w, 2, "SAME"), 2, 1, "VALID")

    traced = tf.function(network, input_signature=[tf.TensorSpec([None, None, 2], tf.float64)])
    for x in normal(4, 21, 2), normal(0, 21, 2), normal(1, 6, 2):
        stock = functools.partial(network, conv=tf.nn.convolution, pool=tf.nn.avg_pool)
        assert_as_tensorflow(*(orders(f, [x], count=1) for f in (traced, stock)), 1e-12)


@pytest.mark.parametrize("name", ["wave", "image"])
def test_accelerated_code_dilates_without_cutting_its_images(name):
    shape, sizes = {"wave": ((4, 21, 3), (3,)), "image": ((2, 9, 8, 3), (3, 2))}[name]
    inputs = [normal(*shape), normal(*sizes, 3, 5, seed=1)]

    def layer(x, w):
        return tf.tanh(tf.nn.convolution(x, w, padding="SAME", dilations=3))

    fast = gs.accelerate(layer, strict=True)
    expected = tf.function(lambda *x: orders(layer, x))(*inputs)
    assert_as_tensorflow(orders(fast, inputs), expected, 1e-11)
    assert_as_tensorflow(gs.accelerate(lambda *x: orders(layer, x))(*inputs), expected, 1e-11)
    alone = functools.partial(tf.nn.convolution, dilations=2)
    assert "Kernel 1 does 1 op" in gs.explain(lambda x, w: alone(x, w), *inputs)
    assert "SpaceToBatchND" not in op_types(fast.get_concrete_function(*inputs))
    assert "SpaceToBatchND" in op_types(tf.function(layer).get_concrete_function(*inputs))


def test_gradients_for_each_example():
    x, w = normal(3, 1, 9, 2), normal(3, 2, 4)

    def slope(conv, x):
        return gradients(lambda w: tf.sin(conv(x, w, 1, "SAME")), [w])[0]

    found = tf.vectorized_map(functools.partial(slope, gs.conv), x, fallback_to_while_loop=False)
    assert_close(found, [slope(tf.nn.convolution, one) for one in x], 1e-12)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: gs.conv(x, tf.ones((3, 3, 4, 2))), r"\(2, 5, 5, 6\) does not fit filters"),
        (lambda x: gs.conv(x, tf.ones((7, 3, 6, 2))), "a window of 7 does not fit axis 1"),
        (lambda x: gs.conv(x, tf.ones((3, 3, 6, 2)), 0), "strides must be positive"),
        (lambda x: gs.conv(x, tf.ones((3, 3, 6, 2)), padding="full"), "padding must be 'VALID'"),
        (lambda x: gs.max_pool(x, [2, 2, 2, 2], 1, "SAME"), "ksize must be 1 for the batch"),
        (lambda x: gs.max_pool(x, [2, 2, 2], 1, "SAME"), "ksize must have 1, 2 or 4 entries"),
        (lambda x: gs.avg_pool(x, 2, 1, "SAME", "NWC"), "data_format must be 'NHWC' or 'NCHW'"),
        (lambda x: gs.avg_pool(x, 2, 1, [(2, 0), (0, 0)]), "padding must be smaller than"),
        (lambda x: gs.avg_pool(x[0, 0], 2, 1, "SAME"), "must have a batch, 1 to 3 axes"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call(tf.ones((2, 5, 5, 6)))
