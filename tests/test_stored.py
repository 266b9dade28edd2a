"""Models that earlier releases wrote open, and give the outputs that they gave then."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, op_types

from gradsmith import _native

FOLDERS = sorted((ROOT / "tests/stored").iterdir())
every_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@every_release
@pytest.mark.parametrize("jit_compile", [False, True])
def test_saved_model(folder, jit_compile):
    kept, loaded = np.load(folder / "outputs.npz"), tf.saved_model.load(folder / "saved_model")
    found = tf.function(lambda x: loaded.f(x), jit_compile=jit_compile)(kept["x"])
    np.testing.assert_allclose(found, kept["saved_model"], rtol=1e-4, equal_nan=False)


@every_release
def test_keras_file(folder):
    kept, model = np.load(folder / "outputs.npz"), keras.saving.load_model(folder / "model.keras")
    np.testing.assert_allclose(model(kept["x"])[0], kept["keras"], rtol=1e-4, equal_nan=False)
    assert [type(loss).__module__ for loss in model.loss] == ["gradsmith.losses"] * 2


def test_every_op_type_is_stored():
    loaded = [tf.saved_model.load(folder / "saved_model") for folder in FOLDERS]
    stored = set().union(*(op_types(module.f.concrete_functions[0]) for module in loaded))
    assert {f"Gradsmith{name}" for name in [*_native.op_names(), "Kernel"]} <= stored
