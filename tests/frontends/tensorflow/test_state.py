"""A read of a variable after an assignment joins the kernel before it, and has the same value."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, ops_that_run, orders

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


def test_a_failed_assertion_holds_back_what_reads_the_assignment():
    m, w = tf.Variable(X[0]), tf.Variable(X[1])

    @gs.accelerate
    def step(g, large):
        slow = tf.reduce_max(tf.linalg.svd(large, compute_uv=False))
        change = g - 0.1 * m
        with tf.control_dependencies([tf.debugging.assert_less(slow, 1.0, "too large")]):
            m.assign_add(change)
        w.assign_sub(0.1 * tf.sin(m))

    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        step(X[2], tf.eye(200) * 2)
    np.testing.assert_array_equal(w, X[1])


def test_a_variable_that_is_also_an_argument():
    v = tf.Variable(1)
    assert int(gs.accelerate(lambda a: v.assign_add(a.assign_add(v.read_value())) + 0)(v)) == 4


def test_a_choice_that_is_left_may_read_a_variable_twice():
    places = tf.Variable([0, 2])

    def choose(x, is_taken):
        a, b = places.read_value(), places.read_value()
        return tf.cond(
            is_taken, lambda: tf.math.zeta(tf.gather(x, a) + 9, tf.gather(x, b) + 9), lambda: x[:2]
        )

    paths, inputs = (gs.accelerate(choose), tf.function(choose)), [X[0], tf.constant(True)]
    assert_as_tensorflow(*(orders(f, inputs, count=1) for f in paths), 1e-12)


def test_a_custom_gradient_that_leads_only_to_a_tensor_array_holds():
    clip = tf.custom_gradient(lambda x: (tf.identity(x), lambda d: tf.clip_by_value(d, -0.5, 0.5)))
    fast = gs.accelerate(lambda x: tf.TensorArray(x.dtype, 1).write(0, clip(x)))

    @tf.function
    def slopes(x):
        # An array leaves any `tf.function` as its bare list.
        stack = tf.raw_ops.TensorListStack(
            input_handle=fast(x), element_shape=x.shape, element_dtype=x.dtype
        )
        return tf.gradients(stack, x)[0]

    np.testing.assert_array_equal(slopes(X), np.full(X.shape, 0.5))


def test_the_updates_of_many_variables_of_their_own_shapes_are_compiled():
    def outcome(wrap):
        variables = [tf.Variable(tf.ones((17 + i, 60 - i))) for i in range(40)]

        @wrap
        def decay(rate):
            rate = tf.exp(rate)
            for v in variables:
                v.assign_sub(tf.sin(v) * rate)

        decay(tf.constant(-1.0))
        return [[v.read_value() for v in variables]]

    assert_as_tensorflow(
        outcome(lambda f: gs.accelerate(f, strict=True)), outcome(tf.function), 1e-6
    )
