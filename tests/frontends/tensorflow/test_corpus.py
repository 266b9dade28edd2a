"""Functions of public libraries, unchanged."""

import pytest
import tensorflow as tf
from support import assert_as_tensorflow, gradients

import gradsmith as gs
from benchmarks import corpus

pytest.importorskip("tensorflow_graphics", reason="`make libraries` installs the corpus")


@pytest.mark.quick_for("float32")
@pytest.mark.quick_for("probability", "losses")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("family", corpus.FAMILIES, ids=lambda family: family.__name__)
def test_values_and_gradients(family, dtype, subtests):
    def results(function, inputs):
        def first(*inputs):
            return tf.sin(tf.nest.flatten(function(*inputs))[0])

        return tf.nest.flatten(function(*inputs)), gradients(first, inputs)

    for name, (function, inputs) in family(corpus.Draws(dtype), 500).items():
        with subtests.test(name):
            # Some compute in float32, whatever they are given.
            tolerance = 2e-4 if dtype == "float32" or "image" in name else 1e-6
            expected = results(tf.function(function), inputs)
            assert_as_tensorflow(results(gs.accelerate(function), inputs), expected, tolerance)
