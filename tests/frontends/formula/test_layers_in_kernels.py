"""Kernels with matrix products, which the CPU takes in strips of rows."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, assert_close, gradients, orders, run_python

import gradsmith as gs


def drawn(*shapes):
    random = np.random.default_rng(0)
    return [tf.constant(random.normal(size=shape) / 3) for shape in shapes]


# Each takes x (N, 18), w (18, 18) and b (18,).
FORMULAS = {
    "shared_weights": lambda ops, x, w, b: ops.tanh(ops.tanh(x @ w + b) @ w + b) @ ops.transpose(w),
    "across_rows": lambda ops, x, w, b: (
        (y := ops.sin(x @ w)) / (1 + ops.reduce_mean(y * y, 0)) @ w + b
    ),
    "next_row": lambda ops, x, w, b: ops.concat([(y := ops.sin(x @ w + b))[1:], y[:1]], 0) @ w,
    "row_number": lambda ops, x, w, b: (
        ops.sin(x @ w * ops.cast(ops.range(x.shape[0]), x.dtype)[:, None] / 99) @ w * b
    ),
    "gram": lambda ops, x, w, b: x @ ops.sin(ops.matmul(ops.tanh(x @ w + b), x, True) / 99),
    "both_transposed": lambda ops, x, w, b: ops.sin(x @ ops.matmul(w, w * b, True, True)),
}


@pytest.mark.quick_for("across_rows", "next_row")
@pytest.mark.parametrize("name", FORMULAS)
def test_two_orders(name):
    kernel = gs.kernel(lambda *inputs: FORMULAS[name](gs, *inputs))
    inputs = drawn((401, 18), (18, 18), (18,))
    expected = orders(lambda *inputs: FORMULAS[name](tf, *inputs), inputs)
    assert_as_tensorflow(orders(kernel, inputs), expected, 1e-11)
    assert " @ " in kernel.source("loops")


# Each takes a state (N, 28), a row of inputs like it, w (28, 28) and b (28,).
CELLS = {
    "gated": lambda ops, h, x, w, b: h * ops.sigmoid(x @ w) + ops.tanh(h @ w + x @ w + b),
    "two_layers": lambda ops, h, x, w, b: h + ops.matmul(ops.sin(h @ w + b) * x, w, False, True),
    "normalised": lambda ops, h, x, w, b: (
        (z := h @ w + x) / ops.sqrt(1 + ops.reduce_mean(z * z, 1, keepdims=True)) * b
    ),
    "across_rows": lambda ops, h, x, w, b: ops.tanh(h @ w + b) * x - ops.reduce_mean(h, 0),
}


def recurrent(name, ops, loop, xs, w, b):
    return getattr(ops, loop)(lambda h, x: CELLS[name](ops, h, x, w, b), xs, xs[0] * b)


@pytest.mark.quick_for("gated-foldl")
@pytest.mark.parametrize("loop", ["foldl", "scan"])
@pytest.mark.parametrize("name", CELLS)
def test_layers_in_a_loop(name, loop):
    kernel = gs.kernel(lambda *inputs: recurrent(name, gs, loop, *inputs))
    for steps, rows in (5, 37), (4, 28), (2, 1700):
        inputs = drawn((steps, rows, 28), (28, 28), (28,))
        expected = orders(lambda *inputs: recurrent(name, tf, loop, *inputs), inputs)
        assert_as_tensorflow(orders(kernel, inputs), expected, 1e-11)
    assert ("\nrepeat" in kernel.source("loops", gradient=True)) == (name == "across_rows")


@pytest.mark.full
def test_layers_in_a_loop_that_is_longer_than_its_tape():
    def total(ops, x, w, b):
        step = lambda h, _: CELLS["two_layers"](ops, h, x / 99, w, b)  # noqa: E731
        return ops.foldl(step, ops.range(90), x)

    inputs = drawn((4001, 28), (28, 28), (28,))
    found = orders(gs.kernel(lambda *inputs: total(gs, *inputs)), inputs, count=1)
    assert_as_tensorflow(found, orders(lambda *x: total(tf, *x), inputs, count=1), 1e-11)


@pytest.mark.full
@pytest.mark.parametrize("width", [1, 7, 9, 23, 41, 130])
def test_every_shape_of_tile(instruction_set, width):
    inputs = drawn((77, 5), (5, 33), (33, width), (width, 3))
    found, expected = (
        [f(*inputs), *gradients(f, inputs)]
        for f in (
            lambda x, *w: gs.mlp(x, w, None, gs.sin),
            lambda x, u, v, w: tf.sin(tf.sin(x @ u) @ v) @ w,
        )
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-12)


def test_an_unused_branch_between_layers_stays_silent():
    def bent(z):
        y = gs.where(z > 0, gs.sqrt(z), 0.0)
        return sum(gs.sin(k * y) * y * z for k in range(1, 5))

    def guarded(z):
        y = tf.where(z > 0, tf.sqrt(tf.where(z > 0, z, 1)), 0)
        return sum(tf.sin(k * y) * y * z for k in range(1, 5))

    inputs = drawn((99, 18), (18, 18), (18, 2))
    found = gradients(lambda x, *w: gs.mlp(x, w, None, bent), inputs)
    for ours, theirs in zip(
        found, gradients(lambda x, u, v: guarded(x @ u) @ v, inputs), strict=True
    ):
        assert_close(ours, theirs, 1e-12)


def test_mlp_takes_any_activation_for_each_layer_and_any_rank():
    x, u, v, w = drawn((3, 11, 4), (4, 20), (20, 20), (20, 2))
    found = gs.mlp(x, [u, v, w], None, ["selu", lambda z: z * tf.cos(z)], "tanh")
    hidden = tf.nn.selu(x @ u) @ v
    assert_close(found, tf.tanh((hidden * tf.cos(hidden)) @ w), 1e-12)


def test_a_jacobian():
    x, u, v = drawn((3, 18), (18, 18), (18, 2))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, u])
        ours, stock = gs.mlp(x, [u, v], None, gs.sin), tf.sin(x @ u) @ v
    for found, expected in zip(*(tape.jacobian(y, [x, u]) for y in (ours, stock)), strict=True):
        assert_close(found, expected, 1e-12)


@pytest.mark.full
def test_layers_that_the_gradient_computes_again_take_no_memory():
    script = """
import resource, tensorflow as tf, gradsmith as gs
w = [tf.Variable(tf.ones(shape) / 24) for shape in [(1, 24), (24, 24), (24, 1)]]
def step(rows):
    with tf.GradientTape() as tape:
        y = gs.mlp(tf.ones((rows, 1)), w, None, gs.sin)
    tape.gradient(y, w)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(-step(100) + step(2_000_000))
"""
    assert float(run_python("-c", script).stdout) < 100  # One layer would take 192 MB.
