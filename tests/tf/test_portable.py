"""Export under `gs.portable()`. test_transforms.py has each op's stock form."""

import concurrent.futures

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, op_types, run_python

import gradsmith as gs
from benchmarks.kernels import field

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


@pytest.fixture
def model(tmp_path):
    """As it comes from a file, where a kernel has no source."""
    inputs = keras.Input((3,))
    hidden = gs.layers.Dense(3, "gelu")(gs.layers.Activation("silu")(inputs))
    heights = gs.layers.Kernel(field, {"y": (5, 3), "w": (5,)})(hidden)
    outputs = gs.layers.Dense(2, "softmax")(gs.stack([heights, gs.norm(hidden, axis=1)], 1))
    keras.Model(inputs, outputs).save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    return keras.saving.load_model(tmp_path / "model.keras")


def test_an_export_runs_without_gradsmith_and_in_litert(model, tmp_path):
    expected = model.predict(X, verbose=0)
    model.export(tmp_path / "native", verbose=False)
    with gs.portable():
        model.export(tmp_path / "portable", verbose=False)
    lite = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "portable")).convert()
    (tmp_path / "model.tflite").write_bytes(lite)
    program = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
x, serve = np.load("x.npy"), Interpreter("model.tflite").get_signature_runner("serving_default")
np.save("lite.npy", *serve(**dict.fromkeys(serve.get_input_details(), x)).values())
import tensorflow as tf
loaded = tf.saved_model.load("portable")
np.save("found.npy", loaded.serve(x))
assert "gradsmith" not in sys.modules
"""
    run_python("-c", program, cwd=tmp_path)
    for name in ("found.npy", "lite.npy"):
        assert_close(np.load(tmp_path / name), expected, 1e-5)


def saved_bytes(module, folder):
    tf.saved_model.save(module, folder)
    return (folder / "saved_model.pb").read_bytes()


def test_a_function_that_was_saved_before_is_traced_anew(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: gs.tanh(x))
    module.f(tf.constant(X))
    assert b"GradsmithTanh" in saved_bytes(module, tmp_path)
    with gs.portable():
        assert b"Gradsmith" not in saved_bytes(module, tmp_path)
        module.f(tf.ones(2))
    assert "GradsmithTanh" in op_types(module.f.get_concrete_function(tf.ones(2)))


def test_an_export_that_would_hold_our_ops_is_refused(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: gs.tanh(x)).get_concrete_function(tf.TensorSpec([None]))
    tf.saved_model.save(module, tmp_path / "native")
    for holder in (module, tf.saved_model.load(tmp_path / "native")):
        with gs.portable(), pytest.raises(ValueError, match="would still hold GradsmithTanh"):
            tf.saved_model.save(holder, tmp_path / "portable")
    assert not (tmp_path / "portable/saved_model.pb").exists()


def test_other_threads_keep_the_native_ops():
    def traced():
        return op_types(tf.function(lambda x: gs.sin(x)).get_concrete_function(tf.ones(2)))

    with gs.portable(), concurrent.futures.ThreadPoolExecutor() as pool:
        assert "Sin" in traced()
        assert "GradsmithSin" in pool.submit(traced).result()
