"""All of Keras, in a training step with the tape inside and an unknown batch size."""

import keras
import pytest
import tensorflow as tf
from keras_cases import CASES, unknown_batch
from support import assert_as_tensorflow, ops_that_run

import gradsmith as gs


def assert_as_stock(name):
    keras.utils.set_random_seed(0)
    target, inputs = CASES[name]()
    inputs = tf.nest.map_structure(tf.constant, inputs)
    options = {"training": True} if isinstance(target, keras.Layer) else {}
    target(*inputs, **options)
    state = list(getattr(target, "variables", ()))
    start, gain = [x.numpy() for x in state], tf.Variable(0.9375)
    weights = [gain, *getattr(target, "trainable_variables", ())]

    def step(*inputs):
        with tf.GradientTape() as tape:
            scaled = tf.nest.map_structure(lambda x: x * gain if x.dtype.is_floating else x, inputs)
            # The first of a pair is the truth, which may have to be 0 or 1.
            is_pair = len(inputs) == 2 and not options
            results = tf.nest.flatten(
                target(*(inputs[0], scaled[1]) if is_pair else scaled, **options)
            )
            loss = tf.reduce_sum(tf.atan(gain * tf.cast(results[0], tf.float32)))
        return results, tape.gradient(loss, weights)

    stock = tf.function(step, unknown_batch(inputs))
    ours, outcomes = gs.accelerate(stock), []
    for function in (ours, stock):
        for variable, value in zip(state, start, strict=True):
            variable.assign(value)
        tf.random.set_seed(0)
        outcomes.append([*function(*inputs), [tf.convert_to_tensor(x) for x in state]])
    tf.random.set_seed(None)
    assert_as_tensorflow(*outcomes, 1e-4)
    assert "GradsmithKernel" in ops_that_run(ours.get_concrete_function())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_for(*(name for name in list(CASES)[::16] if "AugMix" not in name))
def test_before_the_schedule(name, without_compiler):
    assert_as_stock(name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.full
def test_as_native_code(name):
    assert_as_stock(name)
