"""Models that earlier releases wrote open, and give the outputs that they gave then."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROOT

from gradsmith import _native
from gradsmith._compiler.elementwise import FORMULAS
from gradsmith._compiler.formats import graph_v1, loops_v1
from gradsmith._compiler.graph.ir import PRIMITIVES
from gradsmith._compiler.loops.operators import OPERATORS
from gradsmith._tf.saved_graphs import graphs_of

STORED = ROOT / "tests/stored"
# The names that a release can write into a model.
RELEASED = json.loads((STORED / "released.json").read_text())


def every_release_with(name):
    folders = sorted(path.parent for path in STORED.glob(f"*/{name}"))
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


@every_release_with("saved_model")
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.quick_for("False")
def test_saved_model(folder, jit_compile):
    kept, loaded = np.load(folder / "outputs.npz"), tf.saved_model.load(folder / "saved_model")
    found = tf.function(lambda x: loaded.f(x), jit_compile=jit_compile)(kept["x"])
    np.testing.assert_allclose(found, kept["saved_model"], rtol=1e-4, equal_nan=False)


@every_release_with("model.keras")
def test_keras_file(folder):
    kept, model = np.load(folder / "outputs.npz"), keras.saving.load_model(folder / "model.keras")
    x = kept["x"]
    np.testing.assert_allclose(model(x)[0], kept["keras"], rtol=1e-4, equal_nan=False)
    if "loss" in kept:
        np.testing.assert_allclose(model.evaluate(x, [x, x], verbose=0)[0], kept["loss"], rtol=1e-4)
    else:
        assert [type(loss).__module__ for loss in model.loss] == ["gradsmith.losses"] * 2


def tags(entry):
    """The first word of each list, at any depth."""
    if not isinstance(entry, list) or not entry:
        return set()
    return {*[entry[0]] * isinstance(entry[0], str)}.union(*map(tags, entry))


def test_every_released_name_is_in_a_stored_model():
    found = {"ops": set(), "primitives": set(), "loops": set()}
    for graph in (graph for path in STORED.glob("*/saved_model") for graph in graphs_of(path)):
        for node in (node for function in graph.library.function for node in function.node_def):
            found["ops"].add(node.op.removeprefix("Gradsmith"))
            if node.op in ("GradsmithKernel", "GradsmithLaunch"):
                document = json.loads(node.attr["graph"].s)
                found["primitives"].update(name for name, _, _ in document.get("nodes", []))
                found["loops"] |= tags(document.get("body"))
    assert {kind: set(names.split()) - found[kind] for kind, names in RELEASED.items()} == {
        kind: set() for kind in found
    }


@pytest.mark.full
def test_every_name_that_can_be_stored_is_listed():
    """Before a release, list any new name in released.json, and store a model that holds it."""
    primitives = [graph_v1._STORED_NAMES.get(name, name) for name in [*PRIMITIVES, *FORMULAS]]
    operators = [loops_v1._STORED_NAMES.get(name, name) for name in OPERATORS]
    assert {kind: set(names.split()) for kind, names in RELEASED.items()} == {
        "ops": {*_native.op_names(), "Kernel", "Launch", "RandomReserve"},
        "primitives": set(primitives),
        "loops": {*loops_v1._STATEMENTS, *operators, "cast", "constant"},
    }
