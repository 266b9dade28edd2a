"""`scan`, `foldl`, `while_loop` and the running totals, inside kernels and out."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_as_tensorflow,
    assert_close,
    derivative,
    forward_derivative,
    gradients,
    orders,
    run_python,
)

import gradsmith as gs


def normal(*shape):
    return tf.constant(np.random.default_rng(len(shape)).normal(size=shape))


@gs.kernel
def sqrt(a):
    def far(x):
        return gs.abs(x * x - a) > 1e-14 * a

    return gs.while_loop(far, lambda x: ((x + a / x) / 2,), (a,), maximum_iterations=60)[0]


def test_each_item_takes_its_own_steps(device):
    a = tf.constant(np.geomspace(1e-6, 1e6, 37))
    assert_close(sqrt(a) / tf.sqrt(a), np.ones(37), 1e-14)
    # At 1 it takes no step, so there the result is `a` itself.
    assert_close(derivative(sqrt)(a), np.where(a == 1, 1, 0.5 / np.sqrt(a)), 1e-11)
    assert_close(forward_derivative(sqrt)(a), derivative(sqrt)(a), 1e-13)
    assert "parallel for i0 in n0:\n    repeat n" in sqrt.source("loops")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 30])
def test_nested_states_and_elements(reverse, steps):
    def run(module, a, b, h):
        def step(state, row):
            return {"h": module.tanh(row["a"] * state["h"] + row["b"][0]), "n": state["n"] + 1}

        return module.scan(step, {"a": a, "b": [b]}, {"h": h, "n": 0}, reverse=reverse)

    inputs = [normal(steps, 21), normal(steps), normal(21)]
    expected = orders(lambda *x: run(tf, *x), inputs) if steps else None
    found = orders(lambda *x: run(gs, *x), inputs)
    if steps:
        assert_as_tensorflow(found, expected, 1e-12)
    else:
        assert [x.shape for x in found[0]] == [(0, 21), (0,)] and not found[1][2].numpy().any()


def test_tasks_that_end_within_a_row_leave_each_other_alone():
    rows, h = normal(2000), normal(19, 19)
    found, expected = (m.foldl(lambda h, row, m=m: m.sin(h + row), rows, h) for m in (gs, tf))
    assert_close(
        gs.scan(lambda h, row: h + row, rows, h), h + tf.cumsum(rows)[:, None, None], 1e-13
    )
    assert_close(found, expected, 1e-13)


def test_the_first_row_is_the_initial_state():
    assert gs.scan(gs.add, tf.ones(3)).numpy().tolist() == [1, 2, 3]
    assert gs.scan(tf.maximum, tf.constant([3, 1, 2]), reverse=True).numpy().tolist() == [3, 2, 2]
    assert gs.foldl(gs.multiply, tf.constant([7.0])) == 7


def test_a_body_may_use_tensorflow_variables_and_a_tape():
    w = tf.Variable(normal(3))

    def descend(x, rate):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = tf.reduce_sum(tf.cos(x * w))
        return x - rate * tape.gradient(energy, x)

    inputs = [normal(5), normal(19, 3)]
    found, expected = (orders(lambda *x, m=m: m.foldl(descend, *x), inputs, [w]) for m in (gs, tf))
    assert_as_tensorflow(found, expected, 1e-12)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("coupled", [False, True])
def test_checkpoints_give_the_gradient_that_stored_states_give(reverse, coupled):
    """These states are large enough for 5 chunks, of which the last is short."""

    def run(module, rows, h):
        def step(h, row):
            return module.sin(h + row * (module.reduce_mean(h) if coupled else 1))

        return module.reduce_sum(module.scan(step, rows, h, reverse=reverse)[:, ::9999], 0)

    inputs = [normal(23), normal(200_000)]
    kernel = gs.kernel(lambda *x: run(gs, *x))
    expected = gradients(lambda *x: run(tf, *x), inputs)
    assert_as_tensorflow([gradients(kernel, inputs)], [expected], 1e-12)
    assert "unless that is the last chunk" in kernel.source("loops", gradient=True)


def test_the_code_does_not_depend_on_the_number_of_steps():
    @gs.kernel
    def decay(rates, h, count):
        h = gs.foldl(lambda h, rate: h * rate, rates, h)
        return gs.while_loop(lambda i, _: i < count, lambda i, h: (i + 1, h * h), (0, h))[1]

    sources = set()
    for steps, count in [(20, 0), (5000, 3), (21, -4)]:
        found = decay(tf.fill([steps], 0.9999), tf.ones(30), tf.constant(count))
        assert_close(found, np.full(30, 0.9999 ** (steps * 2 ** max(count, 0))), 2e-3)
        sources.add(decay.source(gradient=True))
    assert len(sources) == 1


MEMORY = """
import functools, resource, tensorflow as tf, gradsmith as gs
from benchmarks.simulations import lorenz
from support import gradients

def peak_after(steps):
    function = gs.accelerate(functools.partial(lorenz, dt=1e-5))
    inputs = [tf.ones((4096, 3)), tf.constant([10, 28, 8 / 3])]
    found = gradients(lambda *x: function(*x, tf.constant(steps)), inputs)
    assert tf.reduce_all(tf.math.is_finite(found[0]) & (found[0] != 0))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

before = peak_after(2)
print(peak_after(100_000) - before)
"""


def test_the_gradient_of_many_steps_takes_little_memory():
    """All its states would take 4,900 MB."""
    assert float(run_python("-c", MEMORY).stdout) < 200


def test_an_item_that_has_stopped_does_no_harm(device):
    """Past its end it would read outside the table, and solve a singular system."""

    @gs.kernel
    def total(table, starts):
        def add(i, total):
            pivot = gs.cast(table.shape[0] - i, table.dtype)[:, None, None]
            return i + 1, total + gs.linalg.solve(pivot, table[i][:, None, None])[:, 0, 0]

        start = gs.cast(starts * 0, table.dtype)
        return gs.while_loop(lambda i, _: i < table.shape[0], add, (starts, start))[1]

    table, starts = tf.constant([3.0, 4, 5], tf.float64), tf.constant([0, 2, 3])
    assert_close(total(table, starts), [8, 5, 0], 1e-15)
    assert_close(gradients(lambda x: total(x, starts), [table])[0], [1 / 3, 1 / 2, 2], 1e-15)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"index -6 is out of range"):
        total(table, tf.constant([0, -9, 3]))


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("dtype", [tf.float64, tf.int32])
def test_running_totals(dtype, exclusive):
    x = tf.cast(tf.round(normal(18, 3)), dtype)
    for axis, reverse in [(0, False), (-1, True)]:
        for ours, stock in [(gs.cumsum, tf.cumsum), (gs.cumprod, tf.math.cumprod)]:
            options = axis, exclusive, reverse
            np.testing.assert_array_equal(ours(x, *options), stock(x, *options), strict=True)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_cumprod_is_right_at_zeros(order):
    def by_hand(x):
        return tf.stack([x[0], x[0] * x[1], x[0] * x[1] * x[2], x[0] * x[1] * x[2] * x[3]])

    x = tf.constant([2.0, 0, 0, 3], tf.float64)
    found, expected = (
        derivative(lambda x, f=f: tf.exp(f(x)), order)(x) for f in (gs.cumprod, by_hand)
    )
    assert_close(found, expected, 1e-14)


def test_a_loop_in_a_keras_file(tmp_path):
    smooth = gs.kernel(lambda x: gs.transpose(gs.scan(lambda h, x: (h + x) / 2, gs.transpose(x))))
    inputs = keras.Input((3,))
    keras.Model(inputs, gs.cumsum(smooth(inputs), 1)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(tf.constant([[2.0, 4, 5]])), [[2, 5, 9]], 0)


def leaking(x):
    kept = []
    gs.foldl(lambda h, row: kept.append(h + row) or kept[0], x)
    return kept[0]


def unrolled(x):
    for _ in range(30_000):
        x = x + 1
    return x


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: gs.scan(3, x), "scan: fn must be a function, not 3"),
        (lambda x: gs.foldl(gs.add, x, {"h": object()}), "foldl: initializer"),
        (lambda x: gs.scan(gs.add, x[0, 0]), "elems must be tensors with a row for each step"),
        (lambda x: gs.foldl(gs.add, x[:0]), "elems without rows need an initializer"),
        (lambda x: gs.foldl(lambda h, _: h, (x, x[:2]), x), "a row for each of 5 steps"),
        (
            lambda x: gs.foldl(gs.add, x, 0.0),
            r"shapes \(\) and \(3,\) of a state, before and after",
        ),
        (lambda x: gs.foldl(lambda h, row: row, x, 0), "turns a state of type int32 into float32"),
        (
            lambda x: gs.foldl(lambda h, _: (h, h), x, x),
            r"given the states x, and returns \(x, x\)",
        ),
        (lambda x: gs.while_loop(abs, abs, x), "loop_vars must be a list or tuple"),
        (lambda x: gs.while_loop(abs, abs, [x]), "cond must return booleans, not float32"),
        (lambda x: gs.while_loop(abs, abs, [x], 2.5), "maximum_iterations must be"),
        (
            lambda x: gs.while_loop(lambda i, x: x > 0, lambda i, x: (i + 1, x - 1), (0, x)),
            r"a condition of shape \(5, 3\) needs those axes at the start of each state",
        ),
        (lambda x: gs.cumsum(x, 2), r"^cumsum: axis 2 is out of range"),
        (gs.kernel(leaking), "a value from the body of a loop has escaped"),
        (gs.kernel(unrolled), "write the loop with gs.scan"),
    ],
    ids=range(15),
)
def test_messages(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tf.ones((5, 3)))
