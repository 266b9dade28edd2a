"""The view of a model: what it shares, what is its own, and its compiled steps."""

import contextlib
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from stored_kernels import keras_model
from support import ROOT, assert_as_tensorflow, assert_close, run_python

import gradsmith as gs
from gradsmith._tf import runs as run_rules
from gradsmith._tf.model_steps import Steps

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(70, 5)).astype("float32"), RANDOM.integers(0, 3, 70)


def classifier(library=keras, policy=None):
    library.utils.set_random_seed(0)
    own = library.layers
    stack = [
        own.Dense(20, "gelu", kernel_regularizer="l2", dtype=policy, name="first"),
        own.BatchNormalization(dtype=policy),
        own.Dropout(0.2, dtype=policy),
        own.Dense(3, "softmax"),
    ]
    return library.Sequential([library.Input((5,)), *stack])


def assert_trains_as_stock(capsys, make, compiling=None, fitting=None, tolerance=1e-4):
    """The options are functions, since each model needs objects of its own."""
    outcomes = []
    for wrap in (lambda model: gs.accelerate(model, verbose=True), lambda model: model):
        model = wrap(make())
        options = {"optimizer": "sgd", "metrics": ["accuracy"]} | (compiling or dict)()
        model.compile(loss="sparse_categorical_crossentropy", **options)
        options = {"x": X, "y": Y, "batch_size": 32} | (fitting or dict)()
        history = model.fit(epochs=2, verbose=0, **options).history
        scores = model.evaluate(X, Y, verbose=0), model.train_on_batch(X[:9], Y[:9])
        outcomes.append([*history.values(), *scores, model.predict(X, verbose=0)])
        outcomes[-1] += model.get_weights()
    assert capsys.readouterr().out.count("Kernel 1 does") >= 3
    for found, expected in zip(*outcomes, strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


OPTIMIZERS = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Lion",
    "Nadam",
    "RMSprop",
    "SGD",
]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.full
def test_each_optimizer(name, capsys):
    def compiling():
        return {"optimizer": getattr(keras.optimizers, name)(0.01, global_clipnorm=0.5)}

    assert_trains_as_stock(capsys, classifier, compiling)


def test_an_optimizer_may_make_variables_in_its_first_update():
    class Late(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            if not hasattr(self, "calls"):
                self.calls = tf.Variable(0.0)
            super().update_step(gradient, variable, learning_rate / self.calls.assign_add(1.0))

    def trained(wrap):
        model = wrap(keras.Sequential([layers.Dense(1, kernel_initializer="ones")]))
        model.compile(Late(0.1), "mse")
        model.fit(X, Y, 35, verbose=0, shuffle=False)
        return model.get_weights()[0]

    assert_close(trained(gs.accelerate), trained(lambda model: model), 1e-5)


FITS = {
    "weighted": lambda: {"sample_weight": 1 + X[:, 0] ** 2, "validation_split": 0.2},
    "classes": lambda: {"class_weight": {0: 1, 1: 3, 2: 0.5}, "validation_data": (X, Y)},
    "dataset": lambda: {
        "x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(16),
        "y": None,
        "batch_size": None,
        "shuffle": False,
    },
    "callbacks": lambda: {
        "callbacks": [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
            keras.callbacks.EarlyStopping("loss", baseline=0.0),
        ]
    },
}


@pytest.mark.parametrize("name", FITS)
@pytest.mark.full
def test_the_options_of_fit(name, capsys):
    assert_trains_as_stock(capsys, classifier, fitting=FITS[name])


@pytest.mark.full
def test_mixed_precision(capsys):
    assert_trains_as_stock(capsys, lambda: classifier(policy="mixed_bfloat16"), tolerance=3e-2)


@pytest.mark.full
def test_several_steps_in_an_execution(capsys):
    assert_trains_as_stock(capsys, classifier, lambda: {"steps_per_execution": 2})


def test_an_epoch_of_arrays_takes_few_calls_unless_a_callback_needs_each_batch(monkeypatch):
    def outcome(wrap, *callbacks):
        keras.utils.set_random_seed(0)
        model = wrap(keras.Sequential([keras.Input((5,)), layers.Dense(5, "tanh")]))
        model.compile("sgd", "mse")
        history = model.fit(X, X, 2, epochs=3, verbose=0, callbacks=callbacks).history
        return [history["loss"], *model.get_weights()]

    def counted(self, given):
        runs.append(given.item)
        return call(self, given)

    runs, call, seen = [], Steps.__call__, []
    monkeypatch.setattr(Steps, "__call__", counted)
    monkeypatch.setattr(run_rules, "BLOCK_BYTES", 1000)
    found, expected = outcome(gs.accelerate), outcome(lambda model: model)
    assert_as_tensorflow([found], [expected], 1e-5)
    assert sum(run.stop - run.start for run in runs) == 105 > 5 * len(runs)
    assert {len(run.batches[0]) for run in runs} == {12, 11}

    watcher = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: seen.append(batch))
    assert_as_tensorflow([outcome(gs.accelerate, watcher)], [expected], 1e-5)
    assert seen == [*range(35)] * 3


def rows_in_batches(size):
    return tf.data.Dataset.from_tensor_slices((X, X)).batch(size)


def reading_the_model(model):
    step = model.optimizer.iterations.value
    data = rows_in_batches(4).map(lambda x, y: (x, y * tf.cast(step, y.dtype)))
    options = tf.data.Options()
    options.autotune.enabled = False
    return {"x": data.with_options(options)}


def failing(_):
    checked = lambda x, y: (x, y + tf.gather(tf.zeros(1), 4 - tf.shape(x)[0]))  # noqa: E731
    return {"x": rows_in_batches(4).map(checked)}


# With the most calls that its three epochs may take.
DATASETS = {
    "plain": (lambda _: {"x": rows_in_batches(4), "validation_data": rows_in_batches(7)}, 20),
    "of_unknown_length": (lambda _: {"x": rows_in_batches(4).filter(lambda x, y: True)}, 15),
    "endless": (lambda _: {"x": rows_in_batches(7).repeat(), "steps_per_epoch": 13}, 10),
    "too_short": (lambda _: {"x": rows_in_batches(7), "steps_per_epoch": 7}, 10),
    "reading_the_model": (reading_the_model, 54),
    "failing": (failing, 8),
}


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.quick_for("failing")
def test_a_dataset_takes_few_calls_and_the_same_steps(name, monkeypatch):
    def outcome(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(keras.Sequential([keras.Input((5,)), layers.Dense(5, "tanh")]))
        model.compile("sgd", "mse")
        with pytest.raises(tf.errors.OpError) if name == "failing" else contextlib.nullcontext():
            model.fit(epochs=3, verbose=0, shuffle=False, **options(model))
        figures = [model.optimizer.iterations.numpy(), *model.history.history.values()]
        return [[*figures, *model.get_weights(), model.predict(rows_in_batches(7), verbose=0)]]

    (options, most), calls, call = DATASETS[name], [], Steps.__call__
    monkeypatch.setattr(Steps, "__call__", lambda *args: calls.append(1) or call(*args))
    assert_as_tensorflow(outcome(gs.accelerate), outcome(lambda model: model), 1e-5)
    assert len(calls) <= most + 1


def test_python_data_is_not_read_ahead_of_the_steps():
    class Data(keras.utils.PyDataset):
        num_batches = 30

        def __getitem__(self, index):
            return X[:4], X[:4]

        def on_epoch_end(self):
            seen.append(int(fast.optimizer.iterations))

    seen, fast = [], gs.accelerate(keras.Sequential([keras.Input((5,)), layers.Dense(5, "tanh")]))
    fast.compile("sgd", "mse")
    fast.fit(Data(), epochs=2, verbose=0)
    assert seen[-2:] == [30, 60]


def test_a_dataset_sees_what_a_callback_sets_before_each_batch():
    scale, losses = tf.Variable(0.0), []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: scale.assign(batch),
        on_train_batch_end=lambda batch, logs: losses.append(logs["loss"]),
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    data = tf.data.Dataset.range(3).map(lambda _: (tf.zeros((1, 1)), tf.fill((1, 1), scale)))
    fast = gs.accelerate(keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False)]))
    fast.compile("sgd", "mse")
    fast.fit(data.with_options(options), verbose=0, shuffle=False, callbacks=[callback])
    assert_close(losses, [0, 1 / 2, 5 / 3], 1e-6)


def test_predict_takes_many_batches_in_a_call_and_keeps_them_apart(monkeypatch):
    def counted(self, given):
        calls.append(given)
        return call(self, given)

    x = keras.Input((5,), name="x")
    centred = layers.Lambda(lambda x: x - keras.ops.mean(x, 0))(layers.Dense(20, "tanh")(x))
    model = keras.Model({"x": x}, {"centred": centred, "best": keras.ops.argmax(centred, 1)})
    calls, call, fast = [], Steps.__call__, gs.accelerate(model)
    monkeypatch.setattr(Steps, "__call__", counted)
    for rows, count in (70, 2), (4, 1), (1, 1):
        found, expected = (one.predict({"x": X[:rows]}, 4, verbose=0) for one in (fast, model))
        assert_as_tensorflow([tf.nest.flatten(found)], [tf.nest.flatten(expected)], 1e-5)
        assert len(calls) == count
        calls.clear()

    seen = []
    watcher = keras.callbacks.Callback()
    watcher.on_predict_batch_end = lambda batch, logs: seen.append(len(logs["best"]))
    fast.predict({"x": X}, 30, verbose=0, callbacks=[watcher])
    assert seen == [30, 30, 10]


def test_a_batch_size_is_taken_or_refused_as_by_keras():
    fast = gs.accelerate(model := classifier())
    assert_close(fast.predict(X, tf.constant(70), verbose=0), model(X), 1e-5)
    with pytest.raises(ValueError):
        fast.predict(X, -1)


def test_a_callback_may_use_another_model():
    other, seen = classifier(), []
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.append(other.predict(X, verbose=0))
    )
    fast = gs.accelerate(keras.Sequential([keras.Input((5,)), layers.Dense(5, "tanh")]))
    fast.compile("sgd", "mse")
    fast.fit(X, X, 2, verbose=0, callbacks=[callback])
    assert_close(seen[0], other(X), 1e-5)


class Cell(layers.Layer):
    state_size = 20

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1] + 20, 40))

    def call(self, x, states):
        gate, new = keras.ops.split(keras.ops.concatenate([x, *states], -1) @ self.kernel, 2, -1)
        state = states[0] + keras.ops.sigmoid(gate) * (keras.ops.tanh(new) - states[0])
        return state, [state]


RECURRENT = {
    "lstm": lambda: [layers.LSTM(28)],
    "simple": lambda: [layers.SimpleRNN(24)],
    "both_ways": lambda: [layers.Bidirectional(layers.GRU(28, reset_after=False))],
    "dropout": lambda: [layers.LSTM(20, dropout=0.2, recurrent_dropout=0.3)],
    "stack": lambda: [layers.LSTM(28, return_sequences=True), layers.GRU(20)],
    "own_cell": lambda: [layers.RNN(Cell())],
    "wide": lambda: [layers.LSTM(256)],
}


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.quick_for("lstm")
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_the_steps_of_a_recurrent_network_on_words_are_one_kernel(name, capsys):
    def outcome(wrap):
        keras.utils.set_random_seed(0)
        stack = [layers.Embedding(3000, 18, mask_zero=True), *RECURRENT[name](), layers.Dense(1)]
        model = wrap(keras.Sequential([keras.Input((9,), dtype="int32"), *stack]))
        model.compile("adam", "mse")
        history = model.fit(words, X[:48, :1], 24, epochs=2, verbose=0).history
        return [[history["loss"], *model.get_weights()]]

    words = np.random.default_rng(0).integers(0, 6, (48, 9)) * 500
    found = outcome(lambda model: gs.accelerate(model, verbose=True))
    assert_as_tensorflow(found, outcome(lambda model: model), 1e-5)
    report = capsys.readouterr().out
    assert "1 kernel in the place" in report and "While" not in report
    assert re.search(r"^  Keras's .*\badam\b", report, re.M) and "adam.py" not in report


@pytest.mark.parametrize("optimizer", ["rmsprop", "sgd", "adagrad", "adafactor"])
@pytest.mark.quick_for("rmsprop")
def test_the_sparse_updates_of_an_embedding_are_in_the_kernel(optimizer, capsys):
    def outcome(wrap):
        keras.utils.set_random_seed(0)
        stack = [layers.Embedding(300, 18), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = wrap(keras.Sequential([keras.Input((9,), dtype="int32"), *stack]))
        model.compile(optimizer, "mse")
        model.fit(words, X[:48, :1], 24, epochs=2, verbose=0)
        return [model.get_weights()]

    words = np.random.default_rng(0).integers(0, 60, (48, 9)) * 5
    found = outcome(lambda model: gs.accelerate(model, verbose=True))
    assert_as_tensorflow(found, outcome(lambda model: model), 1e-5)
    assert "While" not in capsys.readouterr().out


class StopsItself(keras.Sequential):
    def train_step(self, data):
        logs = super().train_step(data)
        stop = lambda step: setattr(self, "stop_training", bool(step >= 7))  # noqa: E731
        tf.py_function(stop, [self.optimizer.iterations], [])
        return logs


class CentresOnItsFirstBatch(keras.Sequential):
    centre = None

    def train_step(self, data):
        if self.centre is None:
            self.centre = tf.Variable(tf.reduce_mean(data[0]), trainable=False)
        return super().train_step((data[0] - self.centre, data[1]))


class StopsAsAnEpochBegins(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.stop_training = epoch == 1


class WrapsTheStep(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        step = self.model.train_function
        self.model.train_function = lambda batches: step(iter([next(batches)]))


@pytest.mark.parametrize(
    "kind, callback",
    [
        (StopsItself, keras.callbacks.Callback),
        (CentresOnItsFirstBatch, keras.callbacks.Callback),
        (keras.Sequential, StopsAsAnEpochBegins),
        (keras.Sequential, WrapsTheStep),
    ],
)
def test_what_needs_single_steps_gets_them(kind, callback):
    def outcome(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(kind([keras.Input((5,)), layers.Dense(5)]))
        model.compile("sgd", "mse")
        model.fit(X, X, 2, epochs=2, verbose=0, callbacks=[callback()])
        return [[model.optimizer.iterations.numpy(), *model.get_weights()]]

    assert_as_tensorflow(outcome(gs.accelerate), outcome(lambda model: model), 1e-5)


@pytest.mark.full
def test_each_callback_of_keras_sees_what_it_would(tmp_path):
    def outcome(wrap, folder):
        folder.mkdir()
        own, model = keras.callbacks, wrap(classifier())
        callbacks = [
            own.BackupAndRestore(folder / "backup"),
            own.CSVLogger(folder / "log.csv"),
            own.EarlyStopping(min_delta=9, patience=2, restore_best_weights=True),
            own.ModelCheckpoint(folder / "{epoch}.weights.h5", save_weights_only=True),
            own.ReduceLROnPlateau(min_delta=9, patience=1),
            own.SwapEMAWeights(),
            own.TerminateOnNaN(),
        ]
        model.compile(keras.optimizers.SGD(use_ema=True), "sparse_categorical_crossentropy")
        model.fit(X[:64], Y[:64], 16, 9, verbose=0, callbacks=callbacks, validation_split=0.5)
        log = np.loadtxt(folder / "log.csv", delimiter=",", skiprows=1)
        return [[log, len(list(folder.glob("*.h5"))), *model.get_weights()]]

    found = outcome(gs.accelerate, tmp_path / "ours")
    assert_as_tensorflow(found, outcome(lambda model: model, tmp_path / "stock"), 1e-4)


def test_the_steps_of_a_dense_network_are_one_kernel(capsys):
    model = gs.accelerate(classifier(), verbose=True)
    metrics = ["accuracy", "sparse_top_k_categorical_accuracy"]
    model.compile("adam", "sparse_categorical_crossentropy", metrics=metrics)
    model.fit(abs(40 * X[:64]).astype("uint8"), Y[:64].astype("uint8"), 32, verbose=0)
    report = capsys.readouterr().out
    assert "1 kernel in the place" in report and "While" not in report


@pytest.mark.full
def test_accumulated_gradients_of_a_wide_layer_are_in_the_kernel(capsys):
    def trained(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(keras.Sequential([keras.Input((800,)), layers.Dense(32)]))
        model.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), "mse")
        model.fit(np.tile(X[:64], 160), Y[:64, None], 16, verbose=0)
        return model.get_weights()[0]

    found = trained(lambda model: gs.accelerate(model, verbose=True))
    assert "While" not in capsys.readouterr().out
    assert_close(found, trained(lambda model: model), 1e-4)


@pytest.mark.parametrize("loss", [gs.losses.MeanSquaredError, gs.losses.SoftmaxCrossEntropy])
def test_the_steps_of_a_network_of_our_own_layers_are_one_kernel(loss, capsys):
    def outcome(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(keras.Sequential([keras.Input((5,)), gs.layers.Dense(5, "tanh")]))
        model.compile("sgd", loss())
        model.fit(X[:64], abs(X[:64]), 32, verbose=0)
        return [model.get_weights()]

    found = outcome(lambda model: gs.accelerate(model, verbose=True))
    assert_as_tensorflow(found, outcome(lambda model: model), 1e-5)
    report = capsys.readouterr().out
    assert "1 kernel in the place" in report and "While" not in report


@pytest.mark.full
def test_a_model_of_tf_keras_trains(capsys):
    tf_keras = pytest.importorskip("tf_keras")
    assert_trains_as_stock(capsys, lambda: classifier(tf_keras))


def test_a_model_of_tf_keras_keeps_its_state(tmp_path):
    tf_keras = pytest.importorskip("tf_keras")
    source, target = gs.accelerate(classifier(tf_keras)), classifier(tf_keras)
    for model in (source, target):
        model.compile("adam", "sparse_categorical_crossentropy", run_eagerly=True)
    source.train_on_batch(X, Y)
    source.save_weights(tmp_path / "weights")
    target.load_weights(tmp_path / "weights")
    assert int(target.optimizer.iterations) == 1

    source.layers[0].activity_regularizer = tf_keras.regularizers.L2(1.0)
    penalty = tf.function(lambda model: tf.reduce_sum(model(X)) + tf.add_n(model.losses))
    target.layers[0].activity_regularizer = source.layers[0].activity_regularizer
    assert_close(penalty(source), penalty(target), 1e-5)


@pytest.mark.full
def test_replicas_may_synchronise():
    program = """
import numpy as np, tensorflow as tf, keras, gradsmith as gs
(cpu,), two = tf.config.list_physical_devices("CPU"), [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(cpu, two)
strategy, x = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), np.arange(24.0).reshape(8, 3) ** 2
for wrap in gs.accelerate, lambda model: model:
    with strategy.scope():
        norm = keras.layers.BatchNormalization(synchronized=True)
        model = wrap(keras.Sequential([keras.Input((3,)), norm]))
        model.compile("sgd", "mse")
    print(round(model.fit(x, x / 99, epochs=2, shuffle=False, verbose=0).history["loss"][1], 3))
"""
    ours, stock = run_python("-c", program).stdout.split()
    assert ours == stock


def test_it_has_the_layers_and_attributes_of_the_original():
    model = classifier()
    fast = gs.accelerate(model)
    assert fast.layers == model.layers and fast.get_layer("first") is model.layers[0]
    for layer in fast.layers[:-1]:
        layer.trainable = False
    assert fast.trainable_weights == model.trainable_weights == model.layers[-1].weights
    model.trainable = False
    model.trainable, fast.scale = True, keras.Variable(2.0)
    assert len(fast.trainable_weights) == 7 and model.scale is fast.scale


def test_a_model_that_is_built_later_is_still_one_model():
    class Late(keras.Model):
        def build(self, shape):
            self.head = layers.Dense(5, "tanh")

        def call(self, x):
            return self.head(x)

    model = Late()
    fast = gs.accelerate(model)
    fast.compile("sgd", "mse")
    fast.fit(X, X, verbose=0)
    assert model.built and model.head is fast.head


def test_only_the_compile_state_is_its_own():
    class Paired(keras.Sequential):
        def compile(self, rate):
            super().compile("sgd", "mse")
            self.rate, self.steps = rate, keras.metrics.Sum(name="steps")

    model = Paired([keras.Input((5,)), layers.Dense(5)])
    fast = gs.accelerate(model)
    model.compile(1)
    assert not fast.compiled and not hasattr(fast, "optimizer")
    fast.compile(2)
    fast.fit(X, X, verbose=0)
    assert (model.rate, fast.rate) == (1, 2) and fast.steps in fast.metrics
    assert [int(x.optimizer.iterations) for x in (model, fast)] == [0, 3]
    assert model.train_function is None and not hasattr(model, "history")
    assert gs.accelerate(model).optimizer is model.optimizer


def test_a_method_that_was_bound_to_the_original_sees_the_compile_state_of_the_view():
    class Bound(keras.Sequential):
        def __init__(self, stack):
            super().__init__(stack)
            self.step = super().train_step

        def train_step(self, data):
            return self.step(data)

    model = Bound([keras.Input((5,)), layers.Dense(5)])
    fast = gs.accelerate(model)
    for each in (model, fast):
        each.compile("sgd", "mse", run_eagerly=True)
    fast.fit(X, X, verbose=0)
    assert [int(x.optimizer.iterations) for x in (model, fast)] == [0, 3]


def test_checkpoints_move_between_the_two_with_their_optimizers(tmp_path):
    def made(wrap, steps):
        model = wrap(classifier())
        model.compile("adam", "sparse_categorical_crossentropy", run_eagerly=True)
        for _ in range(steps):
            model.train_on_batch(X, Y)
        return model

    for wraps in (gs.accelerate, lambda x: x), (lambda x: x, gs.accelerate):
        source, target = map(made, wraps, (2, 1))
        path = tf.train.Checkpoint(model=source).write(tmp_path / "checkpoint")
        tf.train.Checkpoint(model=target).read(path).assert_consumed()
        assert int(target.optimizer.iterations) == 2
        np.testing.assert_equal(target.get_weights(), source.get_weights())


def test_it_takes_the_weights_in_a_file_with_fused_layers():
    folder, fast = ROOT / "tests/stored/0.4", keras_model()
    fast.load_weights(folder / "model.keras")
    kept = np.load(folder / "outputs.npz")
    assert_close(fast(kept["x"])[0], kept["keras"], 1e-5)
