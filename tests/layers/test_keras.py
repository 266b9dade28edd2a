import keras
import numpy as np
import pytest
import tensorflow as tf
from support import op_types, run_python

import gradsmith as gs
from gradsmith.ops._products import ACTIVATIONS

random = np.random.default_rng(0)
X = random.normal(size=(12, 5)).astype(np.float32)
CLASSES = np.arange(12) % 3


def twins(*args, shape=X.shape, **kwargs):
    """Our Dense and Keras's, with the same weights."""
    layers = gs.layers.Dense(*args, **kwargs), keras.layers.Dense(*args, **kwargs)
    for layer in layers:
        layer.build(shape)
    layers[0].set_weights([w + 0.1 for w in layers[0].get_weights()])
    layers[1].set_weights(layers[0].get_weights())
    return layers


def traced_types(function, x=X):
    return op_types(tf.function(function).get_concrete_function(tf.constant(x)))


def assert_same(found, expected, tolerance=2e-5):
    assert found.dtype == expected.dtype
    found, expected = (tf.cast(value, tf.float64) for value in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS, "swish", "elu", tf.sin, gs.gelu])
@pytest.mark.parametrize("use_bias", [True, False])
def test_dense_matches_keras(activation, use_bias):
    results = []
    for layer in twins(3, activation, use_bias=use_bias):
        with tf.GradientTape() as tape:
            y = tf.sin(layer(X))
        results.append([y, *tape.gradient(y, layer.trainable_weights)])
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("activation", ["relu", "gelu", "swish", gs.tanh])
def test_dense_is_one_kernel(activation):
    plumbing = {"Placeholder", "ReadVariableOp", "Identity", "NoOp"}
    assert traced_types(twins(3, activation)[0]) - plumbing == {"GradsmithDense"}


def test_dense_has_the_same_config():
    ours, stock = twins(3, "relu", name="layer", kernel_regularizer="l2", bias_constraint="non_neg")
    assert ours.get_config() == stock.get_config()
    assert [w.path for w in ours.weights] == [w.path for w in stock.weights]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_dense_follows_the_policy(policy):
    ours, stock = twins(3, "tanh", dtype=policy)
    assert_same(ours(X), stock(X), 1e-12 if policy == "float64" else 2e-2)


def test_dense_takes_other_inputs():
    ours, stock = twins(3, "relu")
    for x in (X.reshape(3, 4, 5), X.astype(np.int32), tf.sparse.from_dense(X)):
        assert_same(ours(x), stock(x))


def test_dense_keeps_lora():
    ours, stock = twins(3)
    for layer in (ours, stock):
        layer.enable_lora(2, a_initializer="ones", b_initializer="ones")
    assert_same(ours(X), stock(X))
    with tf.GradientTape() as tape:
        y = ours(X)
    assert all(np.any(slopes) for slopes in tape.gradient(y, ours.trainable_weights))


def test_a_model_quantises_our_dense():
    ours, stock = (keras.Sequential([keras.Input((5,)), layer]) for layer in twins(3, "relu"))
    for model in (ours, stock):
        model.quantize("int8")
    assert ours.layers[0].quantization_mode == "int8"
    assert_same(ours(X), stock(X))


@pytest.mark.parametrize(
    "layers",
    [
        lambda name: [gs.layers.Dense(2, name)],
        lambda name: [gs.layers.Dense(2), gs.layers.Activation(name)],
        lambda name: [keras.layers.Dense(2, getattr(gs, name))],
    ],
)
@pytest.mark.parametrize(
    "name, loss", [("softmax", "categorical_crossentropy"), ("sigmoid", "binary_crossentropy")]
)
def test_cross_entropies_get_the_logits(layers, name, loss):
    model = keras.Sequential([keras.Input((1,)), *layers(name)])
    model.set_weights([np.array([[100.0, -100.0]]), np.zeros(2)])
    model.compile(loss=loss)
    found = model.evaluate(np.ones((1, 1)), np.array([[0.0, 1.0]]), verbose=0)
    assert found == pytest.approx(200 if name == "softmax" else 100)


@pytest.mark.parametrize("name", [*ACTIVATIONS, "elu"])
def test_activation_matches_keras(name):
    assert_same(gs.layers.Activation(name)(X), keras.layers.Activation(name)(X))
    ran_ours = any(op.startswith("Gradsmith") for op in traced_types(gs.layers.Activation(name)))
    assert ran_ours == (name not in ("linear", "elu"))


@pytest.mark.parametrize(
    "reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight", None]
)
@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, 12)])
@pytest.mark.parametrize(
    "ours, stock, truth",
    [
        (gs.losses.MeanSquaredError, keras.losses.MeanSquaredError, X[::-1]),
        (gs.losses.MeanSquaredError, keras.losses.MeanSquaredError, X[:, :1]),
        (gs.losses.SoftmaxCrossEntropy, keras.losses.CategoricalCrossentropy, np.eye(5)[CLASSES]),
        (gs.losses.SoftmaxCrossEntropy, keras.losses.SparseCategoricalCrossentropy, CLASSES),
        (
            gs.losses.SoftmaxCrossEntropy,
            keras.losses.SparseCategoricalCrossentropy,
            CLASSES[:, None],
        ),
    ],
)
def test_losses_match_keras(ours, stock, truth, weights, reduction):
    logits = {} if ours is gs.losses.MeanSquaredError else {"from_logits": True}
    expected = stock(reduction=reduction, **logits)(truth, X, weights)
    assert_same(ours(reduction=reduction)(truth, X, weights), expected)


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_masks_reach_the_losses(activation):
    tokens = np.array([[1, 2, 0, 0], [3, 0, 0, 0]])
    embedding = keras.layers.Embedding(4, 5, mask_zero=True)
    ours, stock = (keras.Sequential([embedding, layer]) for layer in twins(4, activation))
    for our_loss, stock_loss, truth in [
        (gs.losses.MeanSquaredError(), "mse", random.normal(size=(2, 4, 4))),
        (
            gs.losses.SoftmaxCrossEntropy(),
            keras.losses.SparseCategoricalCrossentropy(from_logits=activation is None),
            tokens,
        ),
    ]:
        ours.compile(loss=our_loss)
        stock.compile(loss=stock_loss)
        expected = stock.evaluate(tokens, truth, verbose=0)
        assert ours.evaluate(tokens, truth, verbose=0) == pytest.approx(expected, rel=1e-5)


def test_a_trained_model_loads_in_a_fresh_process(tmp_path):
    inputs = keras.Input((5,))
    hidden = gs.layers.Activation("silu")(gs.layers.Dense(8, "gelu")(inputs))
    hidden = keras.layers.Dense(8, activation=gs.leaky_relu)(gs.multiply(hidden, 0.5))
    outputs = [
        gs.layers.Dense(3)(keras.layers.Activation(gs.sin)(hidden)),
        gs.norm(hidden, axis=-1),
    ]
    model = keras.Model(inputs, outputs)
    model.compile("adam", [gs.losses.SoftmaxCrossEntropy(), gs.losses.MeanSquaredError()])
    targets = [CLASSES, np.ones(12)]
    losses = model.fit(X, targets, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", X, *targets)

    program = """
import gradsmith, keras, numpy as np
model = keras.saving.load_model("model.keras")
x, *targets = np.load("data.npz").values()
assert type(model.layers[1]) is gradsmith.layers.Dense
assert type(model.loss[1]) is gradsmith.losses.MeanSquaredError
print(model.evaluate(x, targets, verbose=0)[0])
"""
    found = float(run_python("-c", program, cwd=tmp_path).stdout)
    assert found == model.evaluate(X, targets, verbose=0)[0]
