"""Regions inside the loops and the choices that stay TensorFlow's become kernels."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, gradients, orders

import gradsmith as gs
from gradsmith._tf import graphs

X = tf.constant(np.random.default_rng(0).normal(size=(21, 3)))
FORMULAS = {"Tanh", "TanhGrad", "Sin", "Cos", "Exp"}


def ops_at_any_depth(graph):
    found = collections.Counter()
    for op in graphs.live_operations(graph):
        found[op.type] += 1
        for name in ("_cond_graph", "_body_graph", "_true_graph", "_false_graph"):
            if hasattr(op, name):
                found += ops_at_any_depth(getattr(op, name))
    return found


def repeated(step, state, count=4):
    def body(i, x):
        return i + 1, step(i, x)

    return tf.while_loop(lambda i, _: i < count, body, (0, state), maximum_iterations=count)[1]


def orthogonal(x):
    """No kernel can hold it."""
    return tf.linalg.qr(x).q


def flat(x):
    return repeated(lambda _, h: tf.tanh(orthogonal(h) * x) + tf.sin(h * h + 1), x)


def nested(x):
    def inner(i, h):
        return tf.cond(i % 2 == 0, lambda: tf.sin(2 * orthogonal(h)) * x, lambda: tf.exp(-h * h))

    return repeated(lambda _, h: tf.tanh(repeated(inner, h, 3) + h) + x, x, 2)


def with_a_tape_in_the_body(x):
    def descend(_, h):
        (slope,) = gradients(lambda h: tf.reduce_sum(tf.sin(h * x) * tf.tanh(h)), [h])
        return orthogonal(h - slope / 8) + x

    return repeated(descend, x)


@pytest.mark.parametrize("function", [flat, nested, with_a_tape_in_the_body])
@pytest.mark.parametrize("tape", ["outside", "inside"])
@pytest.mark.quick_for("inside", "flat")
def test_values_and_gradients(function, tape):
    step = function if tape == "outside" else lambda x: gradients(function, [x])
    fast = gs.accelerate(step)
    ops = ops_at_any_depth(fast.get_concrete_function(X).graph)
    assert ops["GradsmithKernel"] and ops["Qr"] and not FORMULAS & set(ops), ops
    count = int(tape == "outside")
    assert_as_tensorflow(*(orders(f, [X], count=count) for f in (fast, tf.function(step))), 1e-9)


def test_assignments_and_stateful_draws_keep_their_order():
    def outcome(wrap):
        tf.random.set_seed(3)
        total = tf.Variable(tf.zeros_like(X))

        @wrap
        def run(x, rows):
            for _ in tf.range(rows):
                total.assign_add(tf.sin(x) * tf.random.gamma(tf.shape(x), 2, dtype=x.dtype))
                x = tf.tanh(total * 2 + x)
            return x

        return run, [[run(X, tf.constant(5)) for _ in range(3)], [total.read_value()]]

    (fast, found), (_, expected) = outcome(gs.accelerate), outcome(tf.function)
    tf.random.set_seed(None)
    assert not FORMULAS & set(ops_at_any_depth(fast.get_concrete_function(X, tf.constant(5)).graph))
    assert_as_tensorflow(found, expected, 1e-11)


def test_a_custom_gradient_that_calls_itself_in_a_loop_is_traced_a_few_times():
    traces = []

    @tf.custom_gradient
    def doubled(x):
        def rule(d):
            traces.append(rule)
            return repeated(lambda _, h: doubled(h) * 1.0, d, 1)

        return 2 * x, rule

    def step(x):
        return gradients(lambda x: tf.sin(doubled(x) * x), [x])

    found = gs.accelerate(step)(X)
    assert len(traces) < 10
    assert_as_tensorflow([found], [step(X)], 1e-11)


def test_the_gradient_of_a_loop_whose_state_grows():
    def loss(x):
        def doubled(i, h):
            return i + 1, 2 * tf.tanh(tf.concat([h, h * h], 1))

        shapes = tf.TensorShape([]), tf.TensorShape([21, None])
        grown = tf.while_loop(lambda i, _: i < 2, doubled, (0, x), shapes)[1]
        return tf.reduce_sum(tf.sin(grown @ X[:12]))

    def step(x):
        return gradients(loss, [x])

    assert_as_tensorflow([gs.accelerate(step)(X)], [tf.function(step)(X)], 1e-11)


def test_explain_tells_of_them():
    text = gs.explain(flat, X)
    assert "While holds a Qr that is compiled for thin" in text
    assert "tf.tanh(orthogonal(h) * x)" in text.split("Kernel 1")[1]


def test_what_is_left_goes_to_xla_if_that_is_asked_for():
    def function(x, rows):
        y = repeated(lambda _, h: tf.sort(tf.tanh(h * x) + 1, 0), x)
        return tf.sin(tf.reshape(y, [rows * 2 - rows, -1]) * 2 + 1)

    rows = tf.constant([7])[0]
    stock = tf.function(function, jit_compile=True)
    for fast in (gs.accelerate(function, jit_compile=True), gs.accelerate(stock)):
        assert "custom-call" in fast.experimental_get_compiler_ir(X, rows)("hlo")
        np.testing.assert_allclose(fast(X, rows), stock(X, rows), rtol=1e-12)
