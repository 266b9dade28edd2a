"""`gs.compare` times three paths, and leaves no trace."""

import random
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradsmith as gs
from gradsmith import _compare
from gradsmith._compare import profile
from gradsmith._compare.figures import Comparison, Figures

X = tf.constant(np.random.default_rng(0).normal(size=(600, 3)), tf.float32)


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch):
    monkeypatch.setattr(_compare, "_SECONDS_A_BURST", 0.002)


def density(x):
    distances = tf.reduce_sum(tf.square(x[:, None] - x), axis=-1)
    return tf.reduce_mean(tf.exp(-distances), axis=1)


def test_a_function():
    def factored(x):
        weights = density(x)
        return tf.linalg.qr(tf.linalg.diag(weights + 1)).r[0]

    found = gs.compare(gs.accelerate(factored), x=X.numpy())
    assert all(x.each_call > 0 and x.first_call > 0 for x in (found.graph, found.xla, found.ours))
    assert (
        found.graph.difference is None and max(found.xla.difference, found.ours.difference) < 1e-5
    )
    assert found.speedup == min(found.graph.each_call, found.xla.each_call) / found.ours.each_call
    text = str(found)
    assert re.match(r"factored, on \d+ cores? +each call +first call +largest difference", text)
    assert re.search(r"%  Qr +\S*test_compare.py, line \d+: left, since it ", text)
    assert 0.5 < sum(x.fraction for x in found.shares) <= 1 + 1e-9


def test_a_kernel_is_told_by_its_lines(monkeypatch):
    monkeypatch.setattr(profile, "_LEAST_SHARE", 0)
    first = density.__code__.co_firstlineno + 1
    shares = {x.what: x.where for x in gs.compare(density, X).shares}
    assert shares["kernel 1"] == f"{__file__}, lines {first} to {first + 1}"


@pytest.mark.parametrize("is_view", [False, True])
def test_a_compiled_model_takes_a_training_step_and_stays_as_it_was(is_view):
    layers = keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), *layers])
    model = gs.accelerate(model) if is_view else model
    model.compile("sgd", "mse", metrics=["mae"])
    before = [x.numpy() for x in model.variables]
    found = gs.compare(model, X, y=X[:, :1])
    assert found.label.startswith("a training step") and found.ours.difference < 1e-5
    assert found.xla.has_other_draws and found.xla.difference is None
    np.testing.assert_equal([x.numpy() for x in model.variables], before)
    assert not any(np.any(x) for x in [model.optimizer.iterations, *model.metrics_variables])
    assert not (is_view and model._compiler.is_paused)


def test_a_step_with_an_optimizer_and_draws_goes_on_as_if_nothing_had_happened():
    def train(compares):
        random.seed(1), np.random.seed(1)
        w, given = tf.Variable([1.0, 2.0, 3.0]), tf.Variable(0.0)
        optimizer, generator = keras.optimizers.Adam(0.1), tf.random.Generator.from_seed(1)

        def step(total):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(
                    tf.square(X * w + generator.normal(X.shape) * random.random())
                )
            optimizer.apply([tape.gradient(loss, w)], [w])
            total.assign_add(loss)

        if compares:
            assert gs.compare(step, given).ours.difference < 1e-5
        for _ in range(3):
            step(given)
        return [x.numpy() for x in (w, given, generator.state, *optimizer.variables)]

    np.testing.assert_equal(train(compares=True), train(compares=False))


def test_a_path_that_fails_gets_its_reason():
    def digits(x):
        return tf.strings.as_string(tf.round(density(x)))

    found = gs.compare(digits, X)
    assert found.xla.each_call is None and found.ours.difference == 0
    assert re.search(r"jit_compile=True +fails: .*AsString", str(found))


def test_a_difference_is_found_in_results_and_in_variables():
    traces, v = [], tf.Variable(0.0)

    def drifting(assigns):
        traces.append(None)
        return v.assign(len(traces)) * 0 if assigns else tf.constant(len(traces) / 8)

    assert gs.compare(drifting, False).ours.difference == 2 / 8
    assert gs.compare(drifting, True).ours.difference == 2 / 6
    assert gs.compare(lambda: tf.random.normal([3])).ours.has_other_draws


def test_what_cannot_be_undone_is_refused():
    batches = iter(tf.data.Dataset.range(3))
    with pytest.raises(ValueError, match="could not undo its IteratorGetNext"):
        gs.compare(lambda: next(batches))
    assert next(batches) == 0
    with pytest.raises(TypeError, match="compare takes a function"):
        gs.compare(3)


def test_it_says_when_nothing_is_gained_and_text_stays_text_in_a_notebook():
    rows = Figures("a", 1e-3, 1), Figures("b", failure="<b>"), Figures("c", 2e-3, 1, 2e-7)
    found = Comparison("<lambda>", *rows, [])
    assert "gains nothing" in str(found) and "2e-7" in str(found)
    page = found._repr_html_()
    assert "&lt;lambda&gt;" in page and "<b>" not in page and page.count("<tr>") == 4


def test_our_kernels_show_by_name_in_the_profiler(tmp_path):
    function = gs.accelerate(density)
    function(X)
    with tf.profiler.experimental.Profile(str(tmp_path)):
        function(X)
    assert b"gradsmith density" in next(tmp_path.rglob("*.xplane.pb")).read_bytes()
