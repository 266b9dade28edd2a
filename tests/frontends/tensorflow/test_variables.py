"""A loop that assigns variables is one kernel, and leaves what TensorFlow's would."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, op_types, ops_that_run

import gradsmith as gs

X = tf.constant(np.random.default_rng(0).normal(size=(9, 20)))


def in_order(x, v, count):
    def step(h, row):
        before = v.read_value()
        v.assign_add(tf.sin(h) * row)
        count.assign_add(1)
        between = v.read_value()
        v.assign(between * 0.5 - before * tf.cast(count, x.dtype) / 40)
        v.assign_sub(row / 7)
        return tf.tanh(before * h + between - v)

    return tf.foldl(step, x, X[0])


def never_read(x, v, count):
    for row in x:
        v.assign(tf.sin(row))
    return v * 2


def nested(x, v, count):
    total = X[1]
    for row in x:
        for _ in tf.range(3):
            v.assign(tf.cos(v) * row)
        total += v * v
    return total


def chosen(x, v, count):
    total = X[1]
    for row in x:
        if row[0] > 0:
            v.assign_add(tf.exp(-v * v) * row)
        else:
            count.assign_add(2)
        total = tf.sin(total + v)
    return total


def until_small(x, v, count):
    while tf.reduce_max(tf.abs(v)) > 0.1:
        v.assign(v * 0.7)
        count.assign_add(1)
    return tf.reduce_sum(x, 0) * v


def traced(x, v, count):
    return tf.scan(lambda h, row: h + v.assign_add(row * h / 9), x, X[2])


def in_places(x, v, count):
    total = X[1, :3]
    for row in x:
        places = tf.argsort(row)[:3] // 2
        total += tf.sin(tf.gather(v, places))
        v.scatter_sub(tf.IndexedSlices(tf.stop_gradient(total * row[:3]), places))
        v.scatter_add(tf.IndexedSlices(tf.constant(0.5, x.dtype), places[:1]))
    return total


def outcome(wrap, program, x, **options):
    v, count = tf.Variable(X[3]), tf.Variable(0)
    function = wrap(lambda x: program(x, v, count), **options)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    slopes = tape.gradient(y, [x, v], unconnected_gradients="zero")
    return function, [[y, v.read_value(), count.read_value()], slopes, [function(x), v + 0]]


@pytest.mark.parametrize(
    "program", [in_order, never_read, nested, chosen, until_small, traced, in_places]
)
@pytest.mark.parametrize("rows", [9, None])
@pytest.mark.quick_for("None")
def test_values_and_gradients(program, rows):
    signature = [tf.TensorSpec((rows, 20), X.dtype)]
    fast, found = outcome(gs.accelerate, program, X, input_signature=signature)
    _, expected = outcome(tf.function, program, X, input_signature=signature)
    assert_as_tensorflow(found, expected, 1e-11)
    assert not {"While", "If"} & set(ops_that_run(fast.get_concrete_function()))


@pytest.mark.parametrize(
    ("steps", "reads_again", "reason"),
    [(100, False, "1 kernel"), (2, False, "too large to copy"), (100, True, "would copy it")],
)
def test_a_sparse_update_never_costs_a_large_table_in_each_step(steps, reads_again, reason):
    table, rows = tf.Variable(tf.zeros((50_000, 8))), tf.range(20)

    def run(x):
        for i in tf.range(steps):
            table.scatter_add(tf.IndexedSlices(x + tf.gather(table, rows + i), rows + i + 1))
            x += tf.gather(table, [i]) if reads_again else 1
        return x

    assert reason in gs.explain(run, tf.ones((1, 8)))


def test_a_loop_of_no_steps_changes_nothing():
    (_, found), (_, expected) = (
        outcome(f, never_read, X[:0]) for f in (gs.accelerate, tf.function)
    )
    assert_as_tensorflow(found, expected, 0)


def test_an_error_leaves_the_variables_as_before_the_loop():
    v, count = tf.Variable(X[0]), tf.Variable(0)

    @gs.accelerate
    def walk(places):
        for place in places:
            count.assign_add(1)
            v.assign_add(tf.gather(X, place))

    with pytest.raises(tf.errors.InvalidArgumentError, match="99"):
        walk(tf.constant([1, 2, 99]))
    assert count.numpy() == 0 and np.array_equal(v, X[0])


def test_variables_that_may_be_the_same_one_stay_tensorflows():
    @gs.accelerate
    def twice(a, b):
        for _ in tf.range(3):
            a.assign_add(b.read_value())
            b.assign_add(1)

    v = tf.Variable(1)
    twice(v, v)
    assert v.numpy() == 15


def test_a_later_argument_may_be_a_variable_that_it_captures():
    v = tf.Variable(10.0)

    @gs.accelerate
    def add(u):
        for _ in tf.range(3):
            v.assign_add(tf.abs(u * 2) / 2)

    add(tf.Variable(0.0)), add(v)
    assert v.numpy() == 80


def test_threads_may_add_to_one_variable():
    total = tf.Variable(0.0, dtype=tf.float64)

    @gs.accelerate
    def add(x):
        for row in x:
            total.assign_add(tf.reduce_sum(row))

    add(x := tf.ones((200, 1000), tf.float64))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, [x] * 199))
    assert total.numpy() == 200**2 * 1000
    assert "While" not in ops_that_run(add.get_concrete_function(x))


def _descent(wrap):
    """Its variables are large enough for a kernel to give them their new values."""
    module = tf.Module()
    module.w, module.speed = (tf.Variable(tf.ones((70, 70), X.dtype) / n) for n in (9, 7))

    def step(x):
        module.speed.assign_add(0.1 * (tf.sin(module.w * x) - module.speed))
        module.w.assign_sub(module.w * 0.01)
        return tf.reduce_sum(module.w.assign_sub(module.speed / 5))

    module.step = wrap(step)
    return module


def test_a_large_variable_takes_its_new_value_from_the_kernel():
    def outcome(module):
        earlier = module.w.read_value()
        results = [module.step(x) for x in X[0, :3]]
        tf.gather(module.speed, [0])  # After which it shares its memory with no tensor.
        return [[earlier, *results, module.step(X[0, 0]), module.w + 0, module.speed + 0]]

    assert_as_tensorflow(
        outcome(fast := _descent(gs.accelerate)), outcome(_descent(tf.function)), 1e-12
    )
    ops = ops_that_run(fast.step.trace_of_eager_call(X[0, 0]))
    assert (ops["GradsmithSwapVariable"], ops["GradsmithKernel"]) == (3, 1)


def test_only_an_eager_call_swaps(tmp_path):
    (module := _descent(gs.accelerate)).step(x := X[0, 0])
    tf.saved_model.save(module, tmp_path, module.step.get_concrete_function(x))
    assert b"Swap" not in (tmp_path / "saved_model.pb").read_bytes()
    assert "GradsmithSwapVariable" not in op_types(
        tf.function(lambda: module.step(x)).get_concrete_function()
    )


def test_a_swap_keeps_what_other_threads_add():
    total = tf.Variable(tf.zeros(200_000))
    add = gs.accelerate(
        lambda x: total.assign_add(tf.sign(total + 1) * x, read_value=False) and None
    )
    add(x := tf.ones(200_000))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, [x] * 399))
    assert set(total.numpy()) == {400} and "GradsmithSwapVariable" in op_types(
        add.trace_of_eager_call(x)
    )


def test_lengths_that_turn_out_to_differ_take_tensorflows_loop():
    def outcome(wrap, length):
        v = tf.Variable(0.5, dtype=X.dtype)

        @wrap(input_signature=[tf.TensorSpec([None], X.dtype)] * 2)
        def run(x, y):
            for _ in tf.range(3):
                x = tf.sin(x * y + v)
                v.assign_add(tf.reduce_sum(x))
            return x

        return [[run(X[0], X[1, :length]), v.read_value()]]

    for length in (20, 1):
        assert_as_tensorflow(outcome(gs.accelerate, length), outcome(tf.function, length), 1e-12)
