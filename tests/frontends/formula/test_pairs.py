"""Kernels over all pairs, which the CPU takes in tiles, at sizes around the edges of those."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, derivative, gradients, random_like

import gradsmith as gs

# Below a tile, beside a block of columns, and over several blocks of rows.
SIZES = [(1, 2), (5, 3), (33, 257), (1030, 19), (0, 4), (4, 0)]


def distances(ops, x, y):
    return ops.reduce_sum(ops.square(x[..., :, None, :] - y[..., None, :, :]), -1)


def field(ops, x, y, w):
    return ops.reduce_sum(ops.exp(-distances(ops, x, y))[:, :, None] * w, 1)


def attention(ops, q, k, v):
    scores = ops.exp(ops.reduce_sum(q[:, None] * k, -1))
    return ops.reduce_sum(scores[:, :, None] * v, 1) / (1 + ops.reduce_sum(scores, 1, True))


def table(ops, x, y, w):
    return ops.sqrt(1 + distances(ops, x, y)) * w[:, 0]


def drawn(*shapes, dtype=tf.float64):
    random = np.random.default_rng(0)
    return [tf.constant(random.normal(size=s) / np.sqrt(s[-1]), dtype) for s in shapes]


def with_gradients(function, inputs):
    value = function(*inputs)
    return [value, *gradients(function, inputs, random_like(value))]


@pytest.mark.quick_on_this_cpu
@pytest.mark.quick_for("3_1_float32", "17_9_float64", "57_33_float32")
@pytest.mark.quick_for("field")
@pytest.mark.parametrize("formula", [field, attention, table])
@pytest.mark.parametrize(
    "case",
    [
        "3_1_float32",
        "17_9_float64",
        "6_40_float32",
        "57_33_float32",
        "300_2_float32",
        "2_300_float64",
    ],
)
def test_values_and_gradients(instruction_set, formula, case):
    width, sides, dtype = case.split("_")
    kernel = gs.kernel(lambda *inputs: formula(gs, *inputs))
    for n, m in SIZES[2:] if formula is not field else SIZES:
        inputs = drawn((n, int(width)), (m, int(width)), (m, int(sides)), dtype=dtype)
        wide = [tf.cast(x, tf.float64) for x in inputs]
        expected = with_gradients(lambda *x: formula(tf, *x), wide)
        for found, one in zip(with_gradients(kernel, inputs), expected, strict=True):
            assert_close(found, one, 1e-5 if dtype == "float32" else 1e-12, f"{n} x {m}")


def test_all_gradients_of_a_field_take_one_pass():
    kernel = gs.kernel(lambda *inputs: field(gs, *inputs))
    kernel(*drawn((40, 3), (50, 3), (50, 1)))
    assert kernel.source("loops", gradient=True).count("Exp(") == 1


@pytest.mark.parametrize("width", [3, 20, 70])
def test_an_unused_pair_stays_silent_though_its_slope_is_infinite(width):
    kernel = gs.kernel(lambda x, y: gs.reduce_sum(gs.sqrt(distances(gs, x, y)), 1))
    x, y = drawn((40, width), (50, width))
    x = tf.tensor_scatter_nd_update(x, [[7]], y[9:10])
    others = tf.constant(np.arange(40) != 7, tf.float64)
    found = gradients(kernel, [x, y], others)
    expected = gradients(lambda x, y: kernel(tf.boolean_mask(x, others), y), [x, y])
    for ours, without in zip(found, expected, strict=True):
        assert_close(ours, without, 1e-12)


def test_an_unused_column_stays_silent_though_its_values_are_infinite():
    kernel = gs.kernel(lambda *inputs: field(gs, *inputs))
    x, y, w = drawn((300, 20), (140, 20), (140, 19))
    unused = np.arange(19) == 17
    upstream = tf.constant(np.tile(~unused, (300, 1)), tf.float64)
    found, expected = (
        gradients(kernel, [x, y, tf.where(unused, tf.constant(filler, tf.float64), w)], upstream)
        for filler in (np.inf, 0.0)
    )
    for ours, finite in zip(found, expected, strict=True):
        assert_close(ours, finite, 1e-12)


def test_a_pair_that_is_infinitely_far_apart_adds_nothing():
    kernel = gs.kernel(lambda *inputs: field(gs, *inputs))
    x, y, w = drawn((40, 20), (50, 20), (50, 1))
    far = tf.tensor_scatter_nd_update(y, [[49, 11]], [np.inf])
    dx, dy, _ = gradients(kernel, [x, far, w])
    without = gradients(kernel, [x, y[:49], w[:49]])
    assert_close(dx, without[0], 1e-12)
    assert_close(dy, tf.pad(without[1], [[0, 1], [0, 0]]), 1e-12)


def test_wide_gradients_keep_their_digits_far_from_the_origin():
    kernel = gs.kernel(lambda *inputs: field(gs, *inputs))
    x, y, w = drawn((70, 64), (3000, 64), (3000, 1), dtype=tf.float32)
    inputs = [x + 1000, y + 1000, w]
    expected = gradients(lambda *x: field(tf, *x), [tf.cast(x, tf.float64) for x in inputs])
    for found, exact in zip(gradients(kernel, inputs), expected, strict=True):
        assert_close(found, exact, 1e-5)


def saves_pairs(kernel, rows, width, has_tape=True):
    @tf.function(autograph=False)
    def step(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs * has_tape)
            return kernel(*inputs)

    specs = [tf.TensorSpec([rows, n]) for n in (width, width, 1)]
    operations = step.get_concrete_function(*specs).graph.get_operations()
    (op,) = (op for op in operations if op.type == "GradsmithKernel")
    return any(y.shape[:2] == [rows, rows] for y in op.outputs)


@pytest.mark.parametrize(
    "rows, width, has_tape, saves",
    [(90, 64, True, True), (90, 64, False, False), (90, 40, True, False), (5000, 64, True, False)],
)
def test_wide_distances_are_saved_only_for_a_tape_and_if_they_are_few(rows, width, has_tape, saves):
    kernel = gs.kernel(lambda *inputs: field(gs, *inputs))
    assert saves_pairs(kernel, rows, width, has_tape) == saves


@pytest.mark.parametrize(
    "pick",
    [
        lambda d: gs.reduce_min(d, 1),
        lambda d: gs.top_k(-d, 3)[0],
        lambda d: gs.gather(d, np.arange(90)[:, None] // [2, 3], axis=1, batch_dims=1),
    ],
)
def test_wide_distances_of_which_few_are_picked_are_not_saved(pick):
    kernel = gs.kernel(lambda x, y, _: gs.exp(pick(distances(gs, x, y))))
    assert not saves_pairs(kernel, 90, 64)


def test_higher_orders_go_through_saved_distances():
    x, y, w = drawn((19, 50), (23, 50), (23, 2))
    kernel = gs.kernel(lambda x: field(gs, x, y, w))
    ours, stock = (derivative(f, 2)(x) for f in (kernel, lambda x: field(tf, x, y, w)))
    for found, expected in zip(*map(tf.nest.flatten, (ours, stock)), strict=True):
        assert_close(found, expected, 1e-12)


@pytest.mark.quick_on_this_cpu
@pytest.mark.quick_for("3")
@pytest.mark.parametrize("width", [3, 20])
def test_searches_both_ways_find_the_first_of_a_tie_and_any_nan(instruction_set, width):
    @gs.kernel
    def nearest(x, y):
        d2 = distances(gs, x, y)
        return gs.argmin(d2, 2), gs.argmin(d2, 1)

    random = np.random.default_rng(0)
    for n, m, has_nan in [(2, 3, False), (70, 1100, False), (2100, 33, False), (90, 75, True)]:
        x, y = (random.integers(-3, 4, (2, k, width)).astype(np.float32) for k in (n, m))
        if has_nan:
            x[0, 41, 1] = y[1, 70, 0] = np.nan
        d2 = np.square(x[:, :, None] - y[:, None]).sum(-1)
        for found, axis in zip(nearest(x, y), (2, 1), strict=True):
            np.testing.assert_array_equal(found, d2.argmin(axis))


@pytest.mark.quick_on_this_cpu
@pytest.mark.quick_for("float64")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_best_few_both_ways_where_most_pairs_are_masked(instruction_set, dtype):
    @gs.kernel
    def best(x, y, has_x, kinds_x, kinds_y):
        counts = has_x[:, None] & (kinds_x[:, None] == kinds_y)
        scores = gs.where(counts, gs.reduce_sum(x[:, None] * y, -1), -np.inf)
        return gs.top_k(scores, 3)[1], gs.top_k(gs.transpose(scores), 3)[1]

    random = np.random.default_rng(0)
    for n, m, kinds in [(3, 4, 1), (300, 41, 20), (1100, 2100, 2), (2100, 50, 500)]:
        x, y = (random.integers(-9, 10, (k, 6)).astype(dtype) for k in (n, m))
        has_x = random.random(n) < 0.9
        kinds_x, kinds_y = (random.integers(kinds, size=k) << 32 for k in (n, m))
        scores = np.where(has_x[:, None] & (kinds_x[:, None] == kinds_y), x @ y.T, -np.inf)
        found = best(x, y, has_x, kinds_x, kinds_y)
        for places, table in zip(found, (scores, scores.T), strict=True):
            np.testing.assert_array_equal(places, np.argsort(-table, kind="stable")[:, :3])
    assert best.source("loops").count("in the best chunks") == 2


def test_extremes_both_ways_keep_a_nan():
    @gs.kernel
    def farthest(x, y):
        d2 = gs.stop_gradient(distances(gs, x, y))
        return gs.reduce_max(d2, 1), gs.reduce_max(d2, 0)

    for poisoned in (None, 3, 52):
        x, y = (one.numpy() for one in drawn((53, 3), (300, 3)))
        x[poisoned or slice(0)] = np.nan
        d2 = np.square(x[:, None] - y).sum(-1)
        for found, axis in zip(farthest(x, y), (1, 0), strict=True):
            assert_close(found, d2.max(axis), 1e-13)
