"""Networks of dense layers, under `gs.accelerate` and as `gs.layers.MLP`."""

import functools
from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_as_tensorflow, assert_close, gradients, op_types, orders, run_python
from table import by_layers, mlp_sample

import gradsmith as gs
from gradsmith._runtime import toolchains
from gradsmith._tf import inlining
from gradsmith.layers._rebuilding import rebuilt

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def our_ops(model, x=X, scope=inlining.inlined):
    """As they are before any region is made of what lies between them."""
    with scope():
        graph = tf.function(lambda x: model(x)).get_concrete_function(tf.constant(x)).graph
    return [op.type[9:] for op in graph.get_operations() if op.type.startswith("Gradsmith")]


def has_a_kernel(model, x=X):
    traced = tf.function(lambda x: model(x)).get_concrete_function(tf.constant(x))
    return "GradsmithKernel" in op_types(traced)


@pytest.fixture(autouse=True)
def same_weights_in_every_run():
    keras.utils.set_random_seed(0)


@tf.function
def results(model, x=X):
    with tf.GradientTape() as tape:
        outputs = tf.nest.flatten(model(x))
        loss = sum(tf.reduce_sum(tf.sin(tf.cast(y, tf.float32))) for y in [*outputs, *model.losses])
    weights = sorted(model.trainable_weights, key=id)
    return [*outputs, *tape.gradient(loss, weights, unconnected_gradients="zero")]


def assert_alike(model, fast, x=X, tolerance=1e-5):
    assert has_a_kernel(fast, x)
    for kind in ("weights", "trainable_weights"):
        assert set(map(id, getattr(fast, kind))) == set(map(id, getattr(model, kind)))
    for found, expected in zip(results(fast, x), results(model, x), strict=True):
        assert found.dtype == expected.dtype
        assert_close(found, expected, tolerance)


def test_two_hundred_steps_agree_in_float64():
    def model():
        keras.utils.set_random_seed(0)
        dense = [
            layers.Dense(n, "tanh" if n > 1 else None, dtype="float64") for n in (20, 20, 20, 1)
        ]
        result = keras.Sequential([keras.Input((4,), dtype="float64"), *dense])
        result.compile(keras.optimizers.Adam(0.01), keras.losses.MeanSquaredError(dtype="float64"))
        return result

    def losses(model):
        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = model.loss(y, model(x))
            model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
            return loss

        x = np.random.default_rng(0).normal(size=(200, 32, 4))
        return [step(batch, np.sin(batch[:, :1] * batch[:, 1:2])).numpy() for batch in x]

    fast = gs.accelerate(model())
    assert has_a_kernel(fast, X.astype(np.float64))
    found, expected = losses(fast), losses(model())
    assert found[0].dtype == np.float64 and np.mean(found[-20:]) < np.mean(found[:20]) / 2
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=0)


class Doubled(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


SEQUENCES = {
    "relu": lambda: [layers.Dense(5), layers.ReLU(), layers.Dense(5, "relu"), layers.Dense(2)],
    "smooth": lambda: [
        layers.Dense(n, name) for n, name in [(5, "gelu"), (5, "tanh"), (5, "silu"), (3, "softmax")]
    ],
    "leaky": lambda: [
        layers.Activation("relu"),
        layers.Dense(5, use_bias=False),
        layers.LeakyReLU(),
        layers.Dense(5, kernel_regularizer="l2"),
        layers.LeakyReLU(0.2),
        layers.Dense(2, trainable=False),
    ],
    "wide": lambda: [layers.Dense(200, "relu"), layers.Dense(2, "tanh")],
    "normalised": lambda: [
        layers.Dense(5, "relu"),
        layers.Activation("tanh"),
        layers.Dropout(0.5),
        layers.BatchNormalization(),
        layers.Dense(2, lora_rank=1),
    ],
    "subclassed": lambda: [
        Doubled(5),
        layers.Dense(5, "elu"),
        layers.ReLU(max_value=1),
        layers.Dense(2, activity_regularizer="l1"),
    ],
}


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.quick_for("relu", "subclassed")
def test_a_traced_call_is_compiled(name):
    model = keras.Sequential([keras.Input((4,)), *SEQUENCES[name]()])
    assert_alike(model, gs.accelerate(gs.accelerate(model)))


def tangled():
    """A branch, a layer that is called twice, nested models, and an output in the middle."""
    shared = layers.Dense(4, "tanh", name="shared")
    inner = keras.Sequential([layers.Dense(6, "relu", name="a"), layers.Dense(4, name="b")])
    inner.trainable = False
    x = keras.Input((4,), name="x")
    middle = layers.Dense(4, "tanh", name="middle")(layers.Dense(3, "tanh", name="first")(x))
    branch = layers.Dense(4, "elu", name="odd")(inner(inner(shared(shared(middle)))))
    joined = keras.ops.multiply(branch, 2) + layers.Dense(4, name="side")(middle)
    y = keras.Input((4,))
    head = keras.Model(
        y, layers.Dense(1, name="d")(layers.Dense(5, "gelu", name="c")(y)), name="head"
    )
    return keras.Model(x, {"middle": middle, "head": head(joined)})


@pytest.mark.full
def test_a_tangled_model_trains_saves_and_loads(tmp_path, capsys):
    model = tangled()
    model.compile("adam", {"middle": "mse", "head": "mae"}, metrics={"head": "mse"})
    targets = {"middle": X, "head": X[:, :1]}
    model.fit(X, targets, verbose=0)
    fast = gs.accelerate(model, verbose=True)
    assert_alike(model, fast)
    assert "Kernel 1 does" in capsys.readouterr().out
    before = model.evaluate(X, targets, verbose=0, return_dict=True)
    assert fast.evaluate(X, targets, verbose=0, return_dict=True) == pytest.approx(before, 1e-5)
    fast.fit(X, targets, epochs=3, verbose=0)
    assert model.evaluate(X, targets, verbose=0)[0] < before["loss"]

    fast.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    program = f"""
import keras, numpy as np
model, x = keras.saving.load_model("model.keras"), np.load("x.npy")
assert len(model.trainable_weights) == {len(model.trainable_weights)}
model.fit(x, {{"middle": x, "head": x[:, :1]}}, shuffle=False, verbose=0)
np.save("found.npy", model(x)["head"])
"""
    run_python("-c", program, cwd=tmp_path)
    fast.fit(X, targets, shuffle=False, verbose=0)
    assert_close(np.load(tmp_path / "found.npy"), fast(X)["head"], 1e-5)


def interleaved():
    """Two branches, whose layers Keras lists in turn, and a model inside a model."""
    x = keras.Input((4,))
    left, right = (layers.Dense(4, "tanh")(layers.Dense(4, "relu")(x)) for _ in range(2))
    inner = keras.Sequential([layers.Dense(4, "gelu"), layers.Dense(4, "elu"), layers.Dense(4)])
    return keras.Model(x, inner(layers.BatchNormalization()(left * right)))


def in_a_row():
    dense = [layers.Dense(4, name) for name in ("relu", "relu", "elu", "tanh", None)]
    return keras.Sequential([keras.Input((4,)), *dense])


@pytest.mark.parametrize("build", [in_a_row, interleaved])
def test_weights_move_between_a_model_and_its_view(build, tmp_path):
    def trained(change=lambda model: model):
        model = change(build())
        model.compile("adam", "mse", run_eagerly=True)
        model.fit(X, X, verbose=0)
        return model

    def state(model):
        return [*model.get_weights(), *(x.numpy() for x in model.optimizer.variables)]

    plain, fast = trained(), trained(gs.accelerate)
    fast.save(tmp_path / "fast.keras")
    loaded = keras.saving.load_model(tmp_path / "fast.keras")
    for source, target in [(plain, loaded), (fast, plain), (loaded, plain), (plain, fast)]:
        source.save_weights(tmp_path / "model.weights.h5")
        target.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_equal(state(target), state(source))
        assert_close(target(X), source(X), 1e-5)

    # A whole model's file serves too, and so do weights as early releases laid them out.
    plain.save(tmp_path / "plain.keras")
    keras.Model.save_weights(rebuilt(fast), tmp_path / "early.weights.h5")
    for name in ("plain.keras", "early.weights.h5"):
        fast.set_weights([0 * w for w in fast.get_weights()])
        fast.optimizer.iterations.assign(0)
        fast.load_weights(tmp_path / name)
        np.testing.assert_equal(state(fast), state(plain))


def test_logits_and_masks_survive():
    model = keras.Sequential(
        [layers.Masking(), layers.Dense(3, "tanh"), layers.Dense(1, "sigmoid")]
    )
    model.compile(loss="binary_crossentropy")
    x, fast = np.stack([X, 0 * X], 1), gs.accelerate(model)
    fast(x)
    model.layers[-1].bias.assign([-200.0])
    losses = [each.evaluate(x, np.ones((16, 2, 1)), verbose=0) for each in (fast, model)]
    assert losses[0] == pytest.approx(losses[1]) and losses[0] > 190


def test_each_layer_keeps_its_policy():
    policies = ["mixed_bfloat16", "mixed_bfloat16", "float32"]
    model = keras.Sequential([keras.Input((4,)), *(layers.Dense(5, dtype=p) for p in policies)])
    assert_alike(model, gs.accelerate(model), tolerance=3e-2)


def test_it_may_be_quantised_later():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(5, "relu"), layers.Dense(2)])
    fast = gs.accelerate(model)
    model.quantize("int8")
    assert_close(fast.predict(X, verbose=0), model(X), 1e-6)


@pytest.mark.parametrize(
    "activation, scope, ops",
    [
        (gs.gelu, nullcontext, ["Network", "Softmax"]),
        ("elu", inlining.inlined, ["Matmul", "Add"] * 3),
    ],
)
@pytest.mark.quick_for("gelu")
def test_the_mlp_layer(activation, scope, ops, tmp_path):
    options = {"kernel_regularizer": "l2", "bias_initializer": "ones"}
    model = keras.Sequential(
        [keras.Input((4,)), gs.layers.MLP([7, 5, 3], activation, "softmax", **options)]
    )
    dense = [
        layers.Dense(*args, **options)
        for args in [(7, activation), (5, activation), (3, "softmax")]
    ]
    twin = keras.Sequential([keras.Input((4,)), *dense])
    twin.set_weights(model.get_weights())
    assert our_ops(model, X, scope)[: len(ops)] == ops
    for each in (model, twin):
        each.compile("adam", gs.losses.SoftmaxCrossEntropy(), jit_compile=True)
        each.fit(X, np.arange(16) % 3, epochs=2, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(X), twin(X), 1e-5)
    assert_close(sum(loaded.losses), sum(twin.losses), 1e-5)
    with pytest.raises(ValueError, match="units must list"):
        gs.layers.MLP(5, "relu")


@pytest.mark.parametrize(
    "widths, ops",
    [
        ([130, *[128] * 7, 7, 129, 2], "Dense Network Network Dense Dense"),
        ([2] * 36, "Network Network"),
    ],
)
def test_what_is_too_wide_or_deep_is_split_with_the_same_results(widths, ops, device):
    sample = mlp_sample([9], widths, "tanh")
    inputs, fused = sample.draw(), sample.bind(by_layers(gs.mlp))

    def layer_by_layer(x, *parts):
        for w, b in zip(parts[:-2:2], parts[1::2], strict=False):
            x = gs.dense(x, w, b, "tanh")
        return gs.dense(x, *parts[-2:])

    assert our_ops(lambda x: fused(x, *inputs[1:]), inputs[0], nullcontext) == ops.split()
    found, expected = ([f(*inputs), *gradients(f, inputs)] for f in (fused, layer_by_layer))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-13)


@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.quick_on_this_cpu
def test_derivatives_by_the_input_to_the_fourth_order(in_a_graph, device):
    sample = mlp_sample([3, 101], [2, 20, 17, 2], "tanh")
    inputs = sample.draw()

    def orders(mlp):
        def slopes(function):
            if in_a_graph:
                return lambda *given: tf.gradients(tf.sin(function(*given)), given[0])[0]
            return lambda x, *rest: gradients(lambda x: tf.sin(function(x, *rest)), [x])[0]

        second = slopes(slopes(sample.bind(by_layers(mlp))))
        return lambda *given: [
            *gradients(second, list(given)),
            *gradients(slopes(second), list(given)),
        ]

    def stock(x, weights, biases, activation):
        for w, b in zip(weights[:-1], biases, strict=False):
            x = tf.tanh(x @ w + b)
        return x @ weights[-1] + biases[-1]

    wrap = functools.partial(tf.function, autograph=False) if in_a_graph else lambda f: f
    for found, expected in zip(*(wrap(orders(f))(*inputs) for f in (gs.mlp, stock)), strict=True):
        assert_close(found, expected, 1e-11)


def test_the_gradient_of_many_rows_does_not_drift(instruction_set):
    w = [tf.Variable([[1.0]]), tf.Variable([[1.0]])]
    with tf.GradientTape() as tape:
        y = gs.mlp(tf.fill((3_000_000, 1), 0.1), w, None, "relu")
    assert_close(tape.gradient(y, w), np.full((2, 1, 1), 300_000), 2e-6)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_higher_orders_of_any_activations_need_no_compiler(has_compiler, monkeypatch):
    monkeypatch.setattr(toolchains, "has_compiler", lambda: has_compiler)
    inputs = mlp_sample([53], [2, 18, 9, 2], "silu").draw()

    def fused(x, *parts):
        return gs.mlp(x, parts[::2], parts[1::2], ["silu", "leaky_relu"], "tanh")

    def stock(x, u, a, v, b, w, c):
        return tf.tanh(tf.where((z := tf.nn.silu(x @ u + a) @ v + b) > 0, z, 0.2 * z) @ w + c)

    assert_as_tensorflow(orders(fused, inputs), orders(stock, inputs), 1e-11)
    traced = tf.function(lambda *x: orders(fused, x), autograph=False).get_concrete_function(
        *inputs
    )
    assert ("GradsmithKernel" in op_types(traced)) == has_compiler


def test_layers_are_stored_only_for_a_tape_and_only_if_they_fit():
    def stored(rows, is_watched):
        with tf.Graph().as_default(), tf.GradientTape() as tape:
            x = tf.ones((rows, 4))
            tape.watch([x] * is_watched)
            return gs.mlp(x, [tf.ones((4, 8)), tf.ones((8, 1))], None, "relu").op.outputs[1].shape

    assert [stored(10, True), stored(10, False), stored(10**6, True)] == [[80], [0], [0]]


def test_under_nested_tapes_what_would_be_slower_runs_as_it_was():
    inputs = keras.Input((4,))
    hidden = layers.Dense(20, keras.ops.sin)(inputs)
    fast = gs.accelerate(keras.Model(inputs, hidden + layers.Dense(20, "tanh")(hidden)))

    def nested(x):
        with tf.GradientTape() as outer, tf.GradientTape() as inner:
            outer.watch(x)
            inner.watch(x)
            return fast(x)

    assert has_a_kernel(fast) and not has_a_kernel(nested)


def test_under_nested_tapes_a_chain_of_dense_layers_is_one_network():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(20, "tanh"), layers.Dense(1)])

    def curvature(model):
        with tf.GradientTape() as outer:
            outer.watch(x := tf.identity(X))
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = model(x)
            slopes = inner.gradient(y, x)
        return outer.gradient(slopes, x)

    traced = tf.function(curvature).get_concrete_function(gs.accelerate(model))
    assert "GradsmithNetwork" in op_types(traced)
    assert_close(traced(), curvature(model), 1e-5)


def test_under_accelerate_a_network_and_its_loss_are_one_kernel():
    def step(x, *parts):
        with tf.GradientTape() as tape:
            tape.watch(parts)
            loss = tf.reduce_mean(tf.sin(sample.bind(by_layers(gs.mlp))(x, *parts)))
        return tape.gradient(loss, parts)

    sample = mlp_sample([99], [3, 20, 20, 2], "tanh")
    inputs, fast = sample.draw(), gs.accelerate(step)
    assert_as_tensorflow([fast(*inputs)], [step(*inputs)], 1e-12)
    assert "1 kernel in the place" in (report := gs.explain(step, *inputs))
    assert "Left" not in report
