"""Functions of public libraries, unchanged."""

import functools

import pytest
import tensorflow as tf
from support import assert_as_tensorflow, gradients, ops_that_run

import gradsmith as gs
from benchmarks import corpus

pytest.importorskip("tensorflow_graphics", reason="`make libraries` installs the corpus")


@pytest.mark.quick_for("float32")
@pytest.mark.quick_for("losses")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("family", corpus.FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize("tape", [pytest.param("outside", marks=pytest.mark.full), "inside"])
def test_values_and_gradients(family, dtype, tape, subtests):
    def with_gradients(function, *inputs):
        def first(*inputs):
            return tf.sin(tf.nest.flatten(function(*inputs))[0])

        return tf.nest.flatten(function(*inputs)), gradients(first, list(inputs))

    def results(wrap, function, inputs):
        if tape == "outside":
            return with_gradients(wrap(function), *inputs)
        step = wrap(functools.partial(with_gradients, function))
        assert wrap is tf.function or "GradsmithKernel" in ops_that_run(
            step.get_concrete_function(*inputs)
        )
        return step(*inputs)

    for name, (function, inputs) in family(corpus.Draws(dtype), 500).items():
        with subtests.test(name):
            # Some compute in float32, whatever they are given.
            tolerance = 2e-4 if dtype == "float32" or "image" in name else 1e-6
            expected = results(tf.function, function, inputs)
            assert_as_tensorflow(results(gs.accelerate, function, inputs), expected, tolerance)
