import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients, op_types, random_like

import gradsmith as gs


def drawn(*shapes, dtype=tf.float64):
    random = np.random.default_rng(0)
    return [
        tf.constant(random.normal(size=s) / np.sqrt(s[0]) ** (i > 0), dtype)
        for i, s in enumerate(shapes)
    ]


def by_tapes(f, x, by):
    """One derivative of each output."""
    if not by:
        return f(x)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        columns = tf.unstack(by_tapes(f, x, by[1:]), axis=1)
    slopes = [tape.gradient(y, x, unconnected_gradients="zero")[:, by[0]] for y in columns]
    return tf.stack(slopes, 1)


def expected_orders(f, x, order, mixed=False):
    count, results = x.shape[1], []
    for k in range(order + 1):
        pure = dict.fromkeys((i,) * k for i in range(count))
        parts = [
            by_tapes(f, x, by)
            for by in (itertools.product(range(count), repeat=k) if mixed else pure)
        ]
        results.append(
            tf.reshape(tf.stack(parts, -1), [*parts[0].shape, *[count] * (k if mixed else k > 0)])
        )
    return results


def plain(activation):
    return lambda x, u, b, v, w: activation(activation(x @ u + b) @ v) @ w


def residual(x, u, b, v, w):
    y = tf.tanh(x @ u + b)
    return (y + tf.tanh(y @ v)) @ w


def fourier(x, u, b, v, w):
    angles = x @ u[:, :9]
    return tf.tanh(tf.concat([tf.sin(angles), tf.cos(angles), x[:, :1]], 1) @ v + b) @ w


def normalised(x, u, b, v, w):
    y = x @ u + b
    y -= tf.reduce_mean(y, 1, True)
    return tf.nn.softmax(y * tf.math.rsqrt(1 + tf.reduce_mean(y * y, 1, True)) @ v) @ w * x[:, :1]


NETWORKS = {
    "tanh": plain(tf.tanh),
    "sine": plain(tf.sin),
    "swish": plain(tf.nn.silu),
    "gelu": plain(gs.gelu),
    "relu": plain(tf.nn.relu),
    "residual": residual,
    "fourier": fourier,
    "normalised": normalised,
    "mlp": lambda x, u, b, v, w: gs.mlp(x, [u, v, w], [b, None, None], ["softplus", "sigmoid"]),
}


@pytest.mark.quick_for("swish", "fourier")
@pytest.mark.parametrize("name", NETWORKS)
def test_two_orders_and_their_gradients(name):
    inputs = drawn((211, 2), (2, 19), (19,), (19, 19), (19, 2))

    def loss_by(way):
        def loss(x, *weights):
            orders = way(lambda x: NETWORKS[name](x, *weights), x, 2)
            return tf.add_n([tf.reduce_sum(tf.sin(y) * random_like(y)) for y in orders])

        return [loss(*inputs), *gradients(loss, inputs)]

    for found, expected in zip(loss_by(gs.derivatives), loss_by(expected_orders), strict=True):
        assert_close(found, expected, 1e-11)


@pytest.mark.quick_for("2_3_True", "9_2_False")
@pytest.mark.parametrize(
    "case", ["2_3_True", "9_2_False", "1_4_False", "3_0_False", "5_2_True", "3_3_True"]
)
def test_orders_and_mixtures(case):
    count, order, mixed = case.split("_")
    count, order, mixed = int(count), int(order), mixed == "True"
    x, u, w = drawn((7, count), (count, 18), (18, 2))

    def f(x):
        return tf.tanh(x @ u) @ w * tf.exp(x[:, -1:])

    found = gs.derivatives(f, x, order, mixed=mixed)
    for ours, expected in zip(found, expected_orders(f, x, order, mixed), strict=True):
        assert_close(ours, expected, 1e-12)


def test_on_the_emulated_gpu(gpu):
    x, *weights = drawn((21, 1), (1, 17), (17,), (17, 17), (17, 1), dtype=tf.float32)

    def curvature(way):
        return lambda x, *weights: way(lambda x: residual(x, *weights), x, 2)[2]

    found, expected = (
        gradients(curvature(way), [x, *weights]) for way in (gs.derivatives, expected_orders)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 2e-5)


def test_a_model_that_is_not_built_trains_with_any_number_of_rows():
    model = keras.Sequential(
        [keras.layers.Dense(24, "tanh"), keras.layers.Dense(1, use_bias=False)]
    )

    def step(way, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(way(model, x, 1)[1] ** 2)
        return tape.gradient(loss, model.trainable_variables)

    traced = tf.function(lambda x: step(gs.derivatives, x), [tf.TensorSpec([None, 2])])
    assert not {"MatMul", "Tanh"} & op_types(traced.get_concrete_function())
    for rows in (0, 1, 1000):
        (x,) = drawn((rows, 2), dtype=tf.float32)
        for found, expected in zip(traced(x), step(expected_orders, x), strict=True):
            assert_close(found, expected, 2e-5)


def test_a_function_with_a_loop_and_one_value_for_each_row():
    (x,) = drawn((9, 3))

    def f(x):
        return tf.foldl(lambda h, column: tf.sin(h + column), tf.transpose(x), x[:, 0])

    def unrolled(x):
        return tf.sin(tf.sin(tf.sin(2 * x[:, :1]) + x[:, 1:2]) + x[:, 2:])

    for found, expected in zip(
        gs.derivatives(f, x, 1), expected_orders(unrolled, x, 1), strict=True
    ):
        assert_close(found, expected[:, 0], 1e-13)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((tf.sin, tf.ones(3)), r"derivatives: x must have the shape \(N, D\)"),
        ((tf.sin, tf.ones((3, 2)), 5), "the order must be from 0 to 4, not 5"),
        ((tf.sin, tf.ones((3, 2)), 1.5), "order must be an integer"),
        (("tanh", tf.ones((3, 2))), "f must be a model or a function"),
        ((lambda x: (x, x), tf.ones((3, 2))), "one tensor of real numbers"),
        ((tf.reduce_sum, tf.ones((3, 2))), "a row for each row of x"),
        ((tf.signal.dct, tf.ones((3, 2))), "TensorFlow's .* no kernel can hold it"),
        ((tf.sin, tf.ones((3, 5000))), "at most 4,096 derivatives"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.derivatives(*arguments)


def test_an_accelerated_step_shares_its_layers_with_their_gradient():
    x, *weights = drawn((50, 2), (2, 40), (40, 40), (40, 1))

    def step(x, first, second, last):
        with tf.GradientTape() as tape:
            tape.watch(first)
            _, slopes = gs.derivatives(lambda x: tf.sin(tf.tanh(x @ first) @ second) @ last, x, 1)
        return slopes, tape.gradient(slopes, first)

    graph = gs.accelerate(step).get_concrete_function(x, *weights).graph
    region = [op for op in graph.get_operations() if op.type == "GradsmithKernel"][-1]
    assert region.get_attr("graph").count(b'["Cos",') == 1
    for ours, plain in zip(gs.accelerate(step)(x, *weights), step(x, *weights), strict=True):
        assert_close(ours, plain, 1e-12)
