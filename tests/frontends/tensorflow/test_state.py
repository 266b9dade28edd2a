"""A read of a variable after an assignment joins the kernel before it, and has the same value."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, ops_that_run

import gradsmith as gs

X = tf.constant(np.random.default_rng(0).normal(size=(40, 6)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.Adam(0.05),
        lambda: keras.optimizers.SGD(0.05, momentum=0.9, nesterov=True),
        lambda: keras.optimizers.RMSprop(0.05, momentum=0.5, centered=True),
        lambda: keras.optimizers.Adam(0.05, amsgrad=True, global_clipnorm=0.5),
    ],
    ids=["adam", "sgd", "rmsprop", "clipped"],
)
def test_an_optimizer_fuses_with_its_gradients(make, without_compiler):
    def outcome(wrap):
        w, b = keras.Variable(X[:6], dtype="float64"), keras.Variable(X[0], dtype="float64")
        optimizer = make()
        optimizer.build([w, b])

        @wrap
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.tanh(x @ w + b) - x))
            optimizer.apply(tape.gradient(loss, [w, b]), [w, b])
            return loss

        losses = [step(X) for _ in range(4)]
        return step, [losses, [x.value.read_value() for x in (w, b, *optimizer.variables)]]

    (fast, found), (_, expected) = outcome(gs.accelerate), outcome(tf.function)
    assert ops_that_run(fast.get_concrete_function(X))["GradsmithKernel"] == 1
    assert_as_tensorflow(found, expected, 1e-7)


def scattered(v, x):
    v.scatter_nd_add([[1]], x[:1])


def in_a_loop(v, x):
    for _ in tf.range(2):
        v.assign(v * x)


@pytest.mark.parametrize(
    "change",
    [
        lambda v, x: v.assign_sub(tf.sin(x)),
        lambda v, x: v.assign(v * x).assign_add(x),
        scattered,
        in_a_loop,
    ],
    ids=["subtracted", "assigned", "scattered", "in a loop"],
)
def test_a_read_sees_each_kind_of_change(change):
    def outcome(wrap):
        v, seen = tf.Variable(X[0]), tf.Variable(X[1])

        @wrap
        def step(x):
            v.assign_add(tf.cos(v * x))
            change(v, x)
            seen.assign(tf.tanh(v * x) + seen)

        for i in range(3):
            step(X[i])
        return [[v.read_value(), seen.read_value()]]

    assert_as_tensorflow(outcome(gs.accelerate), outcome(tf.function), 1e-12)


def test_the_gradient_of_a_read_goes_to_its_variable():
    def outcome(wrap):
        v, x = tf.Variable(X[0]), X[1]

        @wrap
        def step(x):
            v.assign(tf.sin(x * v))
            return tf.reduce_sum(tf.exp(v) * x)

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = step(x)
        return [[y], tape.gradient(y, [v, x])]

    assert_as_tensorflow(outcome(gs.accelerate), outcome(tf.function), 1e-12)
