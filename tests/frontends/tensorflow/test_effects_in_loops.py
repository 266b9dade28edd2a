"""Stateful draws, generators and assertions inside the loops and choices that become kernels."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, gradients

import gradsmith as gs
from gradsmith._tf import graphs

X = tf.constant(np.random.default_rng(0).normal(size=(21, 3)))
ROWS = [tf.TensorSpec((None, 3), X.dtype), tf.TensorSpec((), tf.int32)]


@pytest.fixture(autouse=True)
def no_seed_is_left():
    tf.random.set_seed(None)
    yield
    tf.random.set_seed(None)


def is_compiled(function, *args):
    """Whether it has a kernel, and no loop but that which tells of a failed assertion."""
    types = {op.type for op in graphs.live_operations(function.get_concrete_function(*args).graph)}
    return "GradsmithKernel" in types and not types & {"While", "StatelessWhile"}


def noise_like(x):
    return tf.random.normal(tf.shape(x), dtype=x.dtype)


# With parallel iterations, TensorFlow would take the draws of several steps in any order.
def metropolis(x, steps):
    for _ in tf.range(steps):
        tf.autograph.experimental.set_loop_options(parallel_iterations=1)
        y = x + noise_like(x) / 2
        gain = tf.reduce_sum(x * x - y * y, -1, keepdims=True)
        x = tf.where(
            tf.math.log(tf.random.uniform([tf.shape(x)[0], 1], dtype=x.dtype)) < gain, y, x
        )
    return x


def nested(x, steps):
    for _ in tf.range(steps):
        tf.autograph.experimental.set_loop_options(parallel_iterations=1)
        x += tf.cast(tf.random.uniform([], -3, 4, tf.int32), x.dtype)
        for _ in tf.range(3):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            x = tf.sin(x) + tf.nn.dropout(x, 0.3, seed=5)
    return x


def with_a_tape(x, steps):
    def walk(x):
        body = lambda i, h: (i - 1, tf.tanh(h * x) + h * noise_like(h))  # noqa: E731
        return tf.while_loop(lambda i, _: i > 0, body, (steps, x), parallel_iterations=1)[1]

    return gradients(walk, [x])[0]


@pytest.mark.parametrize("function", [metropolis, nested, with_a_tape])
@pytest.mark.parametrize("signature", [None, ROWS], ids=["known", "unknown"])
@pytest.mark.quick_for("unknown")
def test_seeded_draws_are_tensorflows_call_after_call(function, signature):
    calls = [(X, 4), (X, 0), (X, -2), (X[:9], 1), (X, 5)]
    fast, stock = (
        wrap(function, input_signature=signature) for wrap in (gs.accelerate, tf.function)
    )

    def outcome(f):
        found = []
        for _ in range(2):  # Which starts the sequence anew.
            tf.random.set_seed(3)
            found += [f(x, tf.constant(steps)) for x, steps in calls]
        return [found]

    assert_as_tensorflow(outcome(fast), outcome(stock), 1e-9)
    assert is_compiled(fast, X, tf.constant(4))


@pytest.mark.parametrize(("dtype", "rows", "classes"), [("float32", 21, 3), ("float64", 1, 40)])
def test_seeded_categorical_draws_are_tensorflows(dtype, rows, classes):
    def walk(logits):
        total = tf.zeros((rows, 5), tf.int64)
        for _ in tf.range(30):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            total = total * 7 % 1001 + tf.random.categorical(logits, 5)
        return total

    def outcome(f):
        tf.random.set_seed(3)
        return [[f(logits) for _ in range(2)]]

    logits = tf.random.stateless_normal((rows, classes), (1, 2), dtype=dtype)
    assert_as_tensorflow(outcome(fast := gs.accelerate(walk)), outcome(tf.function(walk)), 0)
    assert is_compiled(fast, logits)


def test_categorical_and_truncated_draws_without_a_seed_have_their_distributions():
    @gs.accelerate
    def moments(logits):
        counts, squares, largest = tf.zeros(4), 0.0, 0.0
        for _ in tf.range(50):
            counts += tf.reduce_mean(tf.one_hot(tf.random.categorical(logits, 1)[:, 0], 4), 0) / 50
            z = tf.random.truncated_normal([4000])
            squares, largest = (
                squares + tf.reduce_mean(z * z) / 50,
                tf.maximum(largest, tf.reduce_max(abs(z))),
            )
        return counts, squares, largest

    logits = tf.math.log([[0.1, 0, 0.6, 0.3]] * 4000)
    counts, squares, largest = moments(logits)
    assert is_compiled(moments, logits) and counts[1] == 0 and 1.99 < largest <= 2
    np.testing.assert_allclose([*counts, squares], [0.1, 0, 0.6, 0.3, 0.7737], atol=0.015)


def test_draws_without_a_seed_never_repeat():
    @gs.accelerate
    def draws():
        rows = tf.TensorArray(tf.float64, 20)
        for i in tf.range(20):
            total = tf.zeros(50, tf.float64)
            while tf.reduce_max(total) == 0:
                total += tf.random.uniform([50], dtype=tf.float64)
            if i % 2 == 0:
                total = tf.random.uniform([50], dtype=tf.float64)
            rows = rows.write(i, [total, tf.random.uniform([50], dtype=tf.float64)])
        return rows.stack()

    found = np.ravel([draws() for _ in range(5)])
    assert is_compiled(draws) and len(set(found)) == len(found) == 10_000
    assert abs(found.mean() - 0.5) < 0.02 and abs(found.var() - 1 / 12) < 0.01


def by_a_generator(generator):
    x = X
    for _ in tf.range(200):
        x = tf.sin(x + generator.normal(X.shape, dtype=X.dtype))
    return x


@pytest.mark.parametrize("source", ["seed", "generator"])
def test_threads_get_draws_of_their_own(source):
    tf.random.set_seed(1)
    generator = tf.random.Generator.from_seed(1)
    fast = gs.accelerate(
        lambda: metropolis(X, tf.constant(200)) if source == "seed" else by_a_generator(generator)
    )
    assert is_compiled(fast)
    first = fast()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [first, *pool.map(lambda _: fast(), range(40))]
    assert len({x.numpy().tobytes() for x in results}) == 41


def until_far(x):
    while tf.reduce_max(x) < 6:
        tf.autograph.experimental.set_loop_options(parallel_iterations=1)
        x += noise_like(x)
    return x


def in_a_branch(x):
    for i in tf.range(5):
        if x[0, 0] > tf.cast(i, x.dtype) / 4 - 0.5:
            x += noise_like(x)
    return x


@pytest.mark.parametrize(
    ("function", "reason"), [(until_far, "not counted"), (in_a_branch, "branches taken")]
)
def test_seeded_draws_stay_if_their_number_depends_on_values(function, reason):
    def outcome(f):
        tf.random.set_seed(3)
        return [[f(X) for _ in range(3)]]

    assert_as_tensorflow(outcome(gs.accelerate(function)), outcome(tf.function(function)), 1e-11)
    assert reason in gs.explain(function, X)


@pytest.mark.parametrize("counter", [0, -3000], ids=["plain", "carries"])
def test_a_generator(counter):
    def outcome(wrap):
        generator = tf.random.Generator.from_state([counter, 7, 11], "philox")

        @wrap
        def run(x):
            for _ in tf.range(4):
                x += generator.normal(tf.shape(x), dtype=x.dtype)
                for _ in tf.range(2):
                    x *= generator.uniform([3], 0.9, 1.1, x.dtype)
            return x

        return run, [[run(X) for _ in range(3)], [generator.state.read_value()]]

    (fast, found), (_, expected) = outcome(gs.accelerate), outcome(tf.function)
    assert_as_tensorflow(found, expected, 1e-9)
    assert is_compiled(fast, X)


def counted(x, limit):
    for _ in tf.range(9):
        x = 2 * tf.abs(x)
        tf.debugging.assert_less(x, limit, "too large")
    return x


def endless_once_it_fails(x, limit):
    step = tf.constant(0)
    while step != 9 or tf.reduce_max(x) >= limit:
        x, step = 2 * tf.abs(x), step + 1
        tf.Assert(tf.reduce_max(x) < limit, ["too large", step])
    return x


def inside_a_branch_of_an_inner_loop(x, limit):
    for _ in tf.range(3):
        for i in tf.range(3):
            x = 2 * tf.abs(x)
            if i == 1:
                tf.debugging.assert_less(x, limit, "too large")
    return x


def of_numerics(x, limit):
    for _ in tf.range(9):
        x = 2 * tf.abs(x)
        tf.debugging.assert_all_finite(tf.sqrt(limit - x), "too large")
    return x


@pytest.mark.parametrize(
    "function", [counted, endless_once_it_fails, inside_a_branch_of_an_inner_loop, of_numerics]
)
@pytest.mark.quick_for("counted", "inside_a_branch_of_an_inner_loop")
def test_an_assertion_holds_or_raises_tensorflows_error(function):
    fast, stock = gs.accelerate(function), tf.function(function)
    high, low = (tf.constant(limit, X.dtype) for limit in (1e9, 10))

    def outcome(f):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"too large(\] \[| : Tensor had)"):
            f(X, low)
        return [[f(X, high)], gradients(lambda x: f(x, high), [X])]

    assert_as_tensorflow(outcome(fast), outcome(stock), 1e-12)
    assert is_compiled(fast, X, high)


def test_an_assertion_raises_in_its_own_step():
    steps = tf.Variable(0)

    @gs.accelerate(input_signature=[tf.TensorSpec([None])] * 2)
    def run(x, factors):
        for i in tf.range(9):
            x = tf.ensure_shape(factors * x, [None])
            with tf.control_dependencies([tf.Assert(x[0] < 10, ["too large:", x[0]])]):
                steps.assign(i + 1)
        return x

    for length in 30, 1:  # The second is broadcast, and takes TensorFlow's loop.
        run(tf.ones(30), tf.ones(length))
        assert int(steps) == 9
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"too large:\] \[16\]"):
            run(tf.ones(30), tf.fill([length], 2.0))
        assert int(steps) == 3


def test_a_branch_for_nan_that_no_kernel_can_hold_has_tensorflow_take_the_loop_again():
    def outcome(wrap):
        steps = tf.Variable(0)

        @wrap
        def run(x, shift):
            for _ in tf.range(5):
                x = tf.sqrt(tf.abs(x) + shift)
                if tf.reduce_any(tf.math.is_nan(x)):
                    mean = tf.reduce_mean(tf.boolean_mask(x, tf.math.is_finite(x)))
                    x = tf.where(tf.math.is_nan(x), mean, x)
                steps.assign_add(1)
            return x

        shifts = tf.constant([1, -0.1], X.dtype)
        slopes = gradients(lambda x: run(x, shifts[0]), [X])
        return run, [[run(X, shift) for shift in shifts], slopes, [steps.read_value()]]

    (fast, found), (_, expected) = outcome(gs.accelerate), outcome(tf.function)
    assert np.isfinite(expected[0]).all()
    assert_as_tensorflow(found, expected, 1e-12)
    assert is_compiled(fast, X, X[0, 0])


def test_an_inner_loop_stops_once_an_assertion_has_failed():
    def halvings(x, start):
        total = 0
        for i in tf.range(start, 0, -1):
            gap = tf.cast(i, x.dtype) - 3.5
            with tf.control_dependencies([tf.debugging.assert_positive(gap * x, "no gap")]):
                y = tf.identity(x)
            while y < 100:
                y, total = y + gap * x, total + 1
            x = tf.where(i == 4, -x, x) if start > 6 else x
        return total

    fast, x = gs.accelerate(halvings, strict=True), tf.constant(0.5)
    assert "While" not in gs.explain(fast, x, 7)
    assert int(fast(x, 7)) == int(tf.function(halvings)(x, 7))
    with pytest.raises(tf.errors.InvalidArgumentError, match="no gap"):
        fast(x, 6)


def test_nested_loops_and_branches_do_not_double_their_graph():
    def nested(x, depth):
        def inner():
            return tf.while_loop(
                lambda y: y[0] < 2 + depth, lambda y: [nested(y, depth - 1) + 0.1], [x]
            )[0]

        return tf.cond(x[1] > 0, inner, lambda: x + 1) if depth else x + tf.cos(x) / 2 + 1

    def twice(x, depth):
        return tf.foldl(lambda x, _: nested(x, depth), tf.range(2), x)

    def size(depth):
        ops = fast.get_concrete_function(x, depth).graph.get_operations()
        return max(len(op.get_attr("graph")) for op in ops if "Kernel" in op.type)

    fast = gs.accelerate(twice, strict=True, autograph=False)
    x = tf.constant([0.5, 0.25])
    assert size(6) < 6 * size(3)
    np.testing.assert_allclose(fast(x, 3), twice(x, 3), 1e-6)
