"""TensorFlow's loops and choices under `accelerate`: those that become kernels, and the rest."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from random_graphs import LOOPS
from support import assert_as_tensorflow, assert_close, gradients, op_types, ops_that_run, orders

import gradsmith as gs
from benchmarks import simulations

CONTROL = {"While", "StatelessWhile", "If", "StatelessIf"}


def normal(*shape):
    return tf.constant(np.random.default_rng(len(shape)).normal(size=shape))


def first_order(function, inputs, variables=()):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = function(*inputs)
        total = tf.sin(value)
    return [value], tape.gradient(total, [*inputs, *variables])


def assert_compiled(function, inputs, signature=None, variables=()):
    ours = gs.accelerate(tf.function(function, signature), strict=True)
    assert not op_types(ours.get_concrete_function(*inputs)) & CONTROL
    found, expected = (first_order(f, inputs, variables) for f in (ours, tf.function(function)))
    assert_as_tensorflow(found, expected, 1e-10)


@pytest.mark.parametrize("function", LOOPS, ids=range(len(LOOPS)))
@pytest.mark.quick_for(*"0135")
def test_each_form_becomes_a_kernel_for_any_number_of_rows(function):
    signature = [tf.TensorSpec([None, 3], tf.float64)] * 2
    assert_compiled(lambda x, y: function(x, y), [2 * normal(21, 3), normal(21, 3)], signature)


@pytest.mark.parametrize("name", simulations.cases("float64", shrink=16))
@pytest.mark.quick_for("recurrence", "wave", "periodic_wave", "newton")
def test_the_benchmarks(name):
    assert_compiled(*simulations.cases("float64", shrink=16)[name])


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.SimpleRNN(3, dtype="float64"),
        lambda: keras.layers.GRU(2, return_sequences=True, go_backwards=True, dtype="float64"),
        pytest.param(lambda: keras.layers.LSTM(4, dtype="float64"), marks=pytest.mark.full),
        lambda: keras.layers.LSTM(20, dtype="float64"),
    ],
    ids=["simple", "gru", "lstm", "wide lstm"],
)
def test_recurrent_layers(make):
    layer, x = make(), normal(19, 20, 2)
    mask = tf.sequence_mask(tf.range(19), 20) if isinstance(layer, keras.layers.GRU) else None
    layer(x)
    assert_compiled(lambda x: layer(x, mask=mask), [x], variables=layer.trainable_variables)


def test_strips_in_a_loop_whose_rows_meet_read_the_inputs_of_each_step():
    def centred(weights, inputs):
        def step(h, x):
            h = tf.tanh(h @ weights / 4 + x)
            return h - tf.reduce_mean(h, 0)

        return tf.foldl(step, inputs, inputs[0])

    given = normal(24, 24), normal(4, 300, 24)
    kernel = gs.kernel(centred)
    assert_close(kernel(*given), centred(*given), 1e-12)
    assert re.search(r"^repeat.*^    parallel for \w+ rows", kernel.source("loops"), re.M | re.S)


def test_steps_that_hand_nothing_on_are_a_batch():
    kernel = gs.kernel(lambda x: tf.map_fn(lambda row: tf.sin(row) * row[0], x))
    x = normal(30, 3)
    assert_close(kernel(x), tf.sin(x) * x[:, :1], 1e-14)
    assert "repeat" not in kernel.source("loops")


def test_a_tape_around_a_loop_inside_the_function():
    def slope(x):
        return gradients(lambda x: tf.foldl(lambda h, row: tf.sin(h) * row, x), [x])[0]

    x = normal(20, 19)
    assert_as_tensorflow(orders(gs.accelerate(slope, strict=True), [x]), orders(slope, [x]), 1e-11)


@pytest.mark.parametrize("rows", [2, 200])
def test_a_body_keeps_its_custom_gradients_and_those_of_what_it_captures(rows):
    captured, count = normal(rows, 3), tf.constant(4)

    @tf.custom_gradient
    def scaled(x):
        return 2 * x, lambda upstream: tf.where(x > 0, upstream * x, 0) - upstream / 3

    def run(x):
        def step(i, h):
            return i + 1, tf.cond(i < 2, lambda: tf.sin(h), lambda: h * captured) + scaled(h)

        return tf.while_loop(lambda i, _: i < count, step, (0, x))[1]

    x = normal(rows, 3) / 2
    found, expected = (
        first_order(lambda x, _, f=f: f(x), [x, captured])
        for f in (gs.accelerate(run, strict=True), run)
    )
    assert_as_tensorflow(found, expected, 1e-12)


def test_the_branch_that_is_not_taken_does_no_harm():
    def pick(x, i):
        return tf.cond(i < 5, lambda: tf.sqrt(-tf.gather(x, i)), lambda: 3 * x[0])

    assert_compiled(lambda x: pick(x, tf.cast(x[1], tf.int32)), [tf.constant([2.0, 77], "float64")])


def growing(x):
    invariants = (tf.TensorShape([]), tf.TensorShape([None, 3]))
    step = lambda i, x: (i + 1, tf.concat([x, x[:1]], 0))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 3, step, (0, x), invariants)[1]


def reading_its_own_rows(x):
    rows = tf.TensorArray(x.dtype, 6, clear_after_read=False).write(0, x).write(1, 2 * x)
    for i in tf.range(1, 5):
        rows = rows.write(i + 1, tf.sin(rows.read(i)) * rows.read(i - 1))
    return rows.stack()


def reading_far_back(x):
    rows = tf.TensorArray(x.dtype, 1, dynamic_size=True, clear_after_read=False).write(0, x)
    for i in tf.range(5):
        rows = rows.write(i + 1, tf.sin(rows.read(i // 2)))
    return rows.stack()


def appending(x):
    rows = tf.TensorArray(x.dtype, 0, dynamic_size=True, clear_after_read=False).write(0, x)
    signs = tf.TensorArray(tf.bool, 5)
    for i in tf.range(4):
        rows = rows.write(rows.size(), tf.cos(rows.read(rows.size() - 1)) * x - 0.5)
        signs = signs.write(i + 1, x > tf.cast(i, x.dtype) / 4)
    return tf.where(signs.stack(), rows.stack(), -x)


def switching(x):
    for i in tf.range(-1, 5):
        x = tf.switch_case(i, [lambda x=x: tf.sin(x), lambda x=x: 2 * x, lambda x=x: x * x - 1])
    return x


def with_boundaries(x):
    for _ in tf.range(3):
        x = tf.tensor_scatter_nd_update(tf.sin(tf.roll(x, 1, 0)), [[0], [4]], x[1:3])
    return x


@pytest.mark.parametrize("function", [reading_its_own_rows, appending, switching, with_boundaries])
def test_common_ways_to_write_a_step(function):
    x = normal(5, 3)
    ours = gs.accelerate(function)
    assert not op_types(ours.get_concrete_function(x)) & CONTROL
    assert_as_tensorflow(first_order(ours, [x]), first_order(tf.function(function), [x]), 1e-11)


def until_small(x):
    rows = tf.TensorArray(x.dtype, 0, dynamic_size=True)
    i = 0
    while tf.reduce_max(x) > 0.5:
        x /= 2
        rows, i = rows.write(i, x), i + 1
    return rows.stack()


@pytest.mark.parametrize("dtype", [tf.uint8, tf.int16])
def test_a_loop_may_read_narrow_integers(dtype):
    data = tf.constant([[dtype.min, dtype.max, 3], [7, 0, dtype.max - 1]], dtype)

    def run(x, shift=None):
        for i in tf.range(2):
            row = data[i] if shift is None else data[i] + shift  # Which wraps around.
            x = tf.sin(x + tf.cast(row, x.dtype))
        return x

    assert_compiled(lambda x: run(x), [x := normal(4, 3)])
    assert_close(gs.accelerate(run)(x, 2), run(x, 2), 1e-12)


def test_a_trace_whose_length_depends_on_values():
    ours, stock = gs.accelerate(until_small), tf.function(until_small)
    for x in normal(5, 3), 1e4 * normal(5, 3), 0 * normal(5, 3):
        assert_as_tensorflow([[ours(x)]], [[stock(x)]], 1e-13)
    x = 9 * normal(5, 3)
    assert_as_tensorflow(first_order(ours, [x]), first_order(stock, [x]), 1e-12)
    left = ops_that_run(ours.get_concrete_function(x))
    assert left["GradsmithKernel"] == 2 and "StatelessWhile" not in left


def checked(x):
    return tf.foldl(lambda h, row: tf.debugging.check_numerics(h + tf.sort(row), "h"), x)


@pytest.mark.parametrize(
    "function, reason",
    [
        (growing, "has a state whose shape may vary|before and after a step"),
        (
            reading_far_back,
            "a TensorArray of a fixed size and shape, or one that each step appends to",
        ),
        (checked, "holds a (TopKV2|CheckNumerics) that"),
        (
            lambda x: tf.cond(tf.size(x) > 99, lambda: x[40], lambda: tf.reduce_sum(x, 0)),
            "has branches whose lengths may differ",
        ),
        (
            lambda x: tf.cond(
                tf.reduce_sum(x) > 0, lambda: x, lambda: tf.reduce_sum(x[:, None] * x, 1)
            ),
            "has a branch that takes too long",
        ),
    ],
    ids=range(5),
)
def test_what_stays_tensorflows_says_why_and_still_runs(function, reason):
    x, stock = normal(5, 3), tf.function(function, [tf.TensorSpec([None, 3], tf.float64)])
    assert_as_tensorflow(first_order(gs.accelerate(stock), [x]), first_order(stock, [x]), 1e-12)
    assert re.search(f"(While|If) .*({reason})", gs.explain(stock, x))


def test_a_loop_with_effects_keeps_them():
    count = tf.Variable(0)

    @gs.accelerate
    def counted(x):
        for _ in tf.range(4):
            count.assign_add(1)
            x = tf.sin(x)
        return x

    counted(tf.ones(3))
    assert count == 4


def test_other_functions_keep_tensorflows_loops():
    function = tf.function(lambda x: tf.scan(tf.add, x))
    gs.accelerate(function)(tf.ones(20))
    assert op_types(function.get_concrete_function(tf.ones(20))) & CONTROL


def test_states_that_are_updated_in_place_are_read_as_they_were(device):
    def run(x, y, places):
        def step(i, x, y):
            at = places[i]
            from_x, from_y = tf.gather_nd(x, at[:, ::-1]), tf.gather(y, at[:, 0])
            x = tf.tensor_scatter_nd_add(x, at, tf.sin(from_x) + from_y[:, 0])
            return i + 1, x, tf.tensor_scatter_nd_add(y, at[:, 1:], from_x[:, None] * from_y / 4)

        return tf.while_loop(lambda i, *_: i < 30, step, (0, x, y))[1:]

    places = tf.constant(np.random.default_rng(0).integers(20, size=(30, 5, 2)))
    inputs, fast = [normal(20, 20), normal(20, 21), places], gs.accelerate(run, strict=True)
    assert_as_tensorflow(orders(fast, inputs, count=1), orders(run, inputs, count=1), 1e-11)
    with pytest.raises(tf.errors.InvalidArgumentError, match="20 is out of range"):
        fast(*inputs[:2], places + 1)


def test_a_loop_of_a_kernel_gives_a_large_product_to_the_engine(device):
    def rnn(ops):
        return lambda xs, w, h: ops.scan(lambda h, x: ops.tanh(h @ w / 4 + x), xs, h)

    kernel, inputs = gs.kernel(rnn(gs)), [normal(9, 5, 24), normal(24, 24), normal(5, 24)]
    assert_as_tensorflow(orders(kernel, inputs, count=1), orders(rnn(tf), inputs, count=1), 1e-11)
    assert "@ in1" in kernel.source("loops")


def test_a_recurrent_layer_takes_its_steps_once():
    layer, x = keras.layers.SimpleRNN(3, return_state=True, dtype="float64"), normal(5, 20, 2)
    layer(x)
    graph = gs.accelerate(lambda x: layer(x)).get_concrete_function(x).graph
    texts = [op.get_attr("graph") for op in graph.get_operations() if op.type == "GradsmithKernel"]
    assert {text.count(b'"Scan"') for text in texts} == {1}


def test_a_loop_with_a_memory_of_its_steps_as_a_sampler_has():
    data, slots = normal(300, 5), tf.constant([2, 0, 1, 0, 2, 3])

    def run(w):
        instructions = tf.TensorArray(tf.int32, 6, clear_after_read=False).unstack(slots)

        def step(i, w, memory):
            w = w - tf.linalg.matvec(data, tf.tanh(tf.linalg.matvec(data, w)), True) / 99
            memory = tf.tensor_scatter_nd_update(memory, [instructions.gather([i])], [w])
            return i + 1, w + memory[0], memory

        return tf.while_loop(lambda i, *_: i < 6, step, (0, w, tf.zeros((4, 3, 5), w.dtype)))[2]

    assert_compiled(run, [normal(3, 5)])


def by_minibatches(x, w, rows=20):
    for start in tf.range(0, rows, 4):
        batch = x[start : start + 4]
        w += tf.reduce_mean(tf.sin(batch * w), 0)
    return w


def by_windows(x, w):
    for i in tf.range(2, -1, -1):
        w *= tf.cos(tf.reduce_sum(x[i * 7 : (i + 1) * 7, ..., i : i + 1]))
    return w


@pytest.mark.parametrize("function", [by_minibatches, by_windows])
def test_a_slice_may_move_with_the_counter(function):
    assert_compiled(function, [normal(21, 3), normal(3)])


def test_a_slice_that_is_cut_short_stays():
    def function(x, w):
        return by_minibatches(x, w, rows=21)

    inputs = [normal(21, 3), normal(3)]
    assert "may reach past an end" in gs.explain(function, *inputs)
    found, expected = (first_order(f(function), inputs) for f in (gs.accelerate, tf.function))
    assert_as_tensorflow(found, expected, 1e-10)


def test_products_of_small_square_matrices_in_a_loop():
    def propagated(a, noise):
        def step(i, spread):
            pinned = tf.concat([spread[:, :2] / 2, spread[:, 2:]], 1)
            return i + 1, a @ tf.matmul(pinned, a, transpose_b=True) / 30 + noise

        return tf.while_loop(lambda i, _: i < 4, step, (0, noise))[1]

    assert_compiled(propagated, [normal(13, 13), tf.sin(normal(13, 13))])


def test_a_row_and_a_column_that_the_step_picks():
    def shortest(lengths):
        def step(k, d):
            return k + 1, tf.minimum(d, d[:, k, None] + d[k - 21][None])

        return tf.while_loop(lambda k, _: k < 21, step, (0, tf.exp(lengths)))[1]

    assert_compiled(shortest, [normal(21, 21)])
