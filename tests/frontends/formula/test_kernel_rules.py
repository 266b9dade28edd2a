"""The rules for ops, and the hard cases, inside kernels."""

import numpy as np
import pytest
import tensorflow as tf
from support import (
    TOLERANCE,
    as_float64,
    assert_close,
    derivative,
    forward_derivative,
    gradients,
    together,
)
from table import TABLE

import gradsmith as gs
from gradsmith._compiler.frontends.tracing.tracer import FORMS

pytestmark = pytest.mark.usefixtures("device")
INF, NAN = np.inf, np.nan
c = tf.constant
IN_KERNELS = [row for row in TABLE if row.name in FORMS and row.name != "range"]


def expect(found, expected, rtol=1e-5):
    np.testing.assert_allclose(as_float64(found), expected, rtol=rtol)


def as_one_kernel(cases):
    function, inputs = together(cases)
    return gs.kernel(function), inputs


@pytest.mark.parametrize("part", range(12))
@pytest.mark.quick_for("0", "8")
def test_the_table_of_ops(part):
    """The first sample of every op is in the quick parts."""
    for rows in (
        np.array_split(np.array(IN_KERNELS), 6) if part % 4 else [IN_KERNELS[part // 4 :: 3]]
    ):
        number = (part - part // 4) * bool(part % 4)
        samples = [(row, row.samples[number]) for row in rows if number < len(row.samples)]
        if not samples:
            continue
        kernel, inputs = as_one_kernel([(s.bind(row.op), s.draw()) for row, s in samples])
        for (row, _), found, expected in zip(
            samples, kernel(*inputs), kernel.python(*inputs), strict=True
        ):
            for ours, theirs in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
                assert ours.dtype == theirs.dtype, row.name
                assert_close(ours, theirs, TOLERANCE[tf.float64], row.name)

        def slopes(function, inputs=inputs):
            def sines(*x):
                return [tf.sin(y) for y in tf.nest.flatten(function(*x)) if y.dtype.is_floating]

            return gradients(sines, inputs)

        for found, expected in zip(slopes(kernel), slopes(kernel.python), strict=True):
            assert_close(found, expected, 1e-10)


def test_bad_input_to_the_ops():
    for row in IN_KERNELS:
        for sample, message in row.bad:
            if "index" in message and not sample.floats[0].shape[-1]:
                continue  # Rows without elements are never read, so their indices go unchecked.
            with pytest.raises((ValueError, TypeError, tf.errors.InvalidArgumentError)):
                gs.kernel(sample.bind(row.op))(*sample.draw())


def test_first_derivatives():
    cases = [
        (lambda x: gs.pow(x, [0, 1, 2]), 0.0, 1),
        (lambda x: x**0 + x**1 + x**2, 0.0, 1),
        (lambda y: gs.pow([0, 3], y), [2.5, 2.5], [0, 17.1257]),
        (lambda x: gs.where(x < 5, gs.exp(x), x), 120.0, 1),
        (lambda w: gs.where([False, True], w * gs.log(c([-2.0, 3.0])), 0), 1.0, 1.09861),
        (lambda x: gs.sqrt(gs.reduce_sum(x * x)) ** 2, [0.0, 0.0], 0),
        (gs.norm, [0.0, 0.0], 0),
        (gs.norm, [3e30, 4e30], [0.6, 0.8]),
        (gs.norm, [3e-30, 4e-30], [0.6, 0.8]),
        (lambda y: 3e-25 / y, 2e-25, -7.5e24),
        (gs.reduce_logsumexp, [1e30, 1e30], 0.5),
        (gs.silu, [-INF, INF], [0, 1]),
        (
            lambda x: gs.softmax_cross_entropy([1.0, 0, 0], x),
            [1, -INF, 2],
            [-0.731059, 0, 0.731059],
        ),
        (lambda x: gs.softmax_cross_entropy([0.0, 0.0], x), [1.0, 3.0], 0),
        (gs.reduce_max, [9.0, 2, 9, 9], [1 / 3, 0, 1 / 3, 1 / 3]),
        (lambda x: gs.maximum(x[0], x[1]), [1.0, 1.0], 0.5),
        (lambda x: gs.gather(x, [2, 0, 2, 2]), [1.0, 1.0, 1.0], [1, 0, 3]),
        (lambda x: gs.relu(x) + abs(x), 0.0, 0),
        (lambda b: tf.ones((2, 0)) + b, [[1.0], [1.0]], 0),
        (
            lambda x: gs.reduce_logsumexp(x, 1)[1] + gs.reduce_max(x, 1)[1],
            [[NAN, INF], [0, 0]],
            [[0, 0], [1, 1]],
        ),
    ]
    kernel, inputs = as_one_kernel([(f, [c(x)]) for f, x, _ in cases])
    for number, (found, case) in enumerate(zip(gradients(kernel, inputs), cases, strict=True)):
        np.testing.assert_allclose(found, case[2], rtol=1e-5, err_msg=f"case {number}")
    expect(derivative(gs.kernel(lambda x: gs.gelu(x, True)))(c(300, tf.float16)), 1)


def test_higher_derivatives():
    @gs.kernel
    def cases(x):
        a = x[0]
        unused = gs.where(a > 0, a * gs.log(a), a * a)
        powers = gs.reduce_sum(gs.pow(x[1], [1, 3, 2]))
        return gs.stack(
            [unused, powers, (gs.exp(x[2]) - 1) ** 2, gs.softplus(x[3]), gs.softplus(x[4])]
        )

    x = c([0.0, 0, 0, -60, 25])
    for second in (
        derivative(cases, 2),
        forward_derivative(derivative(cases)),
        derivative(forward_derivative(cases)),
    ):
        expect(second(x), [2, 2, 2, 8.75651e-27, 1.38879e-11])
    expect(derivative(cases, 3)(x)[:3], [0, 6, 6])


def test_values():
    cases = [
        (gs.reduce_max, [4, NAN, 7], NAN),
        (lambda x: gs.reduce_min(x, 0), np.where(np.eye(70), NAN, 1), NAN),
        (lambda x: gs.reduce_max(x, 1), np.where(np.eye(70), NAN, 1), NAN),
        (lambda x: gs.maximum(x, x[::-1]), [NAN, 6], NAN),
        (gs.relu, NAN, NAN),
        (lambda x: gs.reduce_logsumexp(x, 1), [[-INF, -INF], [INF, 0]], [-INF, INF]),
        (gs.log_softmax, [3e7, 3e7, 3e7], -1.09861),
        (gs.reduce_sum, [INF] + [1] * 999, INF),
        (gs.reduce_max, [], -INF),
        (
            lambda x: gs.reduce_sum(x * tf.ones((1, 2, 1, 2, 1, 3))),
            np.ones((2, 1, 3, 1, 2, 1)),
            144,
        ),
        (lambda x: x @ tf.ones((2, 0, 2)), np.ones((2, 1, 0)), np.zeros((2, 1, 2))),
    ]
    kernel, inputs = as_one_kernel([(f, [c(x, tf.float32)]) for f, x, _ in cases])
    for number, (found, case) in enumerate(zip(kernel(*inputs), cases, strict=True)):
        np.testing.assert_allclose(found, case[2], rtol=1e-5, err_msg=f"case {number}")
    assert gs.kernel(lambda x: gs.leaky_relu(x, 0.2))(c(-1, tf.float64)).numpy() == -0.2


def test_long_sums():
    @gs.kernel
    def sums(x, places):
        return gs.reduce_sum(x, 0), gs.scatter_add(x, places, 1)[0], gs.reduce_mean(x)

    for dtype, rows, value in [
        (tf.float32, 3_000_000, 0.1),
        (tf.float16, 9000, 1),
        (tf.float16, 35_000, 1.5),
    ]:
        *totals, mean = sums(tf.fill((rows, 2), c(value, dtype)), tf.zeros(rows, tf.int32))
        expect(totals, as_float64(c(rows * value, dtype)), 1e-6)
        expect(mean, value, 1e-6)


@pytest.mark.parametrize("reduce", [gs.reduce_min, gs.reduce_max])
@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.quick_for("reduce_min")
def test_ties_in_a_pairwise_extremum(reduce, width):
    @gs.kernel
    def nearest(x, y):
        d2 = gs.reduce_sum(gs.square(x[:, None, :] - y), axis=-1)
        return reduce(d2, 1), reduce(d2, 0), gs.argmin(d2, 1), gs.argmax(d2, 0), gs.top_k(d2, 1)[1]

    random = np.random.default_rng(0)
    # Few different points, whose coordinates are not exact, so that many rows tie and some do not.
    points = random.normal(size=(9, width))
    for n, m in [(41, 13), (1, 1), (2, 30)]:
        inputs = [c(points[random.integers(9, size=count)]) for count in (n, m)]
        for found, expected in zip(nearest(*inputs), nearest.python(*inputs), strict=True):
            assert_close(found, expected, 1e-13)
        slopes = [gradients(lambda *x, f=f: f(*x)[:2], inputs) for f in (nearest, nearest.python)]
        for found, expected in zip(*slopes, strict=True):
            assert_close(found, expected, 1e-12)


@pytest.mark.parametrize(
    "distance",
    [lambda x, y: gs.square(x - y), lambda x, y: gs.square(gs.atan2(x, -gs.abs(y)) - y)],
    ids=["squares", "angles"],
)
@pytest.mark.quick_for("squares")
def test_rows_of_padding_share_their_ties(distance):
    @gs.kernel
    def nearest(x, y):
        return gs.reduce_min(gs.reduce_sum(distance(x[:, :, None], y[:, None]), -1), 2)

    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 3, 301, 2))
    # Each point has a twin, so all rows tie. A mask leaves zeros of either sign.
    y[:, 150:300] = y[:, :150]
    x[0, 40:] *= 0
    x[1, 100:250] = x[1, 0]
    x[2, :200], x[2, 200:] = 0.0, -0.0
    slopes = [
        gradients(lambda *xs, f=f: gs.sin(f(*xs)), [c(x), c(y)]) for f in (nearest, nearest.python)
    ]
    for found, expected in zip(*slopes, strict=True):
        assert_close(found, expected, 1e-12)


def test_nan_and_infinity_in_a_search():
    @gs.kernel
    def search(x, y):
        return gs.reduce_min(x[:, None] + y, 1), gs.top_k(-x[:, None] - y, 3).indices

    smallest, order = search([0.0, INF], [2.0, 1, 3, 1])
    expect(smallest, [1, INF])
    expect(order, [[1, 3, 0], [0, 1, 2]])
    smallest, order = search([0.0], [2.0, 1, NAN, 0])
    expect(smallest, NAN)
    expect(order, [[2, 3, 1]])
    with pytest.raises(ValueError, match="length 2 does not hold 3"):
        search([0.0], [1.0, 2.0])


def test_an_index_out_of_range_is_an_error():
    take = gs.kernel(lambda x, i: gs.gather(x, i))
    put = gs.kernel(lambda x, i: gs.scatter_add(x, i, 3))
    for index in (3, -1, 2**40):
        for kernel in (take, put):
            with pytest.raises(
                tf.errors.InvalidArgumentError, match=rf"index {index} is out of range \[0, 3\)"
            ):
                kernel(tf.ones(3), [0, 1, index])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"index 0 is out of range \[0, 0\)"):
        take(tf.ones(0), [0])
    expect(take(tf.ones(3), [2]), 1)


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_an_index_from_no_number_is_out_of_range(dtype):
    @gs.kernel
    def look(table, y, fill_value):
        return gs.gather(table, (gs.cast(y, dtype) + 1) * 512 + 1, fill_value=fill_value)

    table, wild = tf.ones(2048), [NAN, INF, -INF, 1e30, -1e30, 2.0**55, 2.0**23, 2.0**63]
    expect(look(table, [1.5, *wild], 7.0), [1] + [7] * len(wild))
    for y in wild:
        with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
            look(table, [1.5, y], None)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_and_truths(dtype):
    @gs.kernel
    def compute(a, b, flag):
        chosen = gs.where(flag ^ (a < b), a * b - 3, -abs(a))
        total = gs.reduce_sum(gs.gather(a, b % a.shape[0])) + gs.reduce_max(a) * gs.reduce_min(b)
        real = gs.cast(a, tf.float32) * 0.5
        return a // b, a % b, gs.clip_by_value(chosen, -9, 20), total, (a == b) | ~flag, real, a / b

    a, b = (grid.ravel().astype(dtype) for grid in np.meshgrid(range(-7, 8), [-3, -1, 1, 2, 5]))
    inputs = [c(a * (2**40 if dtype is np.int64 else 1)), c(b), c(a % 2 == 0)]
    for found, expected in zip(compute(*inputs), compute.python(*inputs), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="divided by zero"):
        compute(inputs[0], inputs[1] - 1, inputs[2])


def test_the_ops_that_tensorflow_runs_outside_a_kernel():
    @gs.kernel
    def search(rows, values):
        ordered = -gs.top_k(-rows, rows.shape[1]).values
        return (
            gs.argmax(rows),
            gs.argmin(rows, -1, tf.int32),
            gs.top_k(rows, 2).indices,
            gs.searchsorted(ordered, values),
            gs.searchsorted(ordered[0], values, "right", tf.int64),
            gs.range(7, 1, -2) + gs.cast(gs.range(0.5, 3) * -3, tf.int32),
            gs.cast(gs.stop_gradient(values), tf.bool),
        )

    rows, values = c([[3.0, 1, 3, 1, 2], [3, 5, 4, 5, 0]]), c([[0.0, 1, 3, 9], [5, 4.5, -1, 0]])
    expected = [
        [0, 1, 1, 1, 0],
        [1, 4],
        [[0, 2], [1, 3]],
        [[0, 0, 3, 5], [3, 3, 0, 0]],
        [[0, 2, 5, 5], [5, 5, 0, 0]],
        [6, 1, -4],
        [[False, True, True, True], [True, True, True, False]],
    ]
    for found, plain, wanted in zip(
        search(rows, values), search.python(rows, values), expected, strict=True
    ):
        np.testing.assert_array_equal(found, plain, strict=True)
        np.testing.assert_array_equal(found, wanted)


def test_a_captured_number_has_one_value_for_all_lengths():
    scale, shift = 2.0, 1

    def shifted(x):
        return x + shift

    kernel = gs.kernel(lambda x: shifted(x * scale))
    assert kernel(tf.ones(2))[0] == 3
    scale, shift = 5.0, 7
    assert [kernel(tf.ones(n))[0] for n in (2, 3)] == [3, 3]


def test_a_float32_stays_one_beside_a_float64(device):
    def single(x):
        return gs.floor(x * 10), gs.exp(x) * 0.1 + gs.sqrt(x), gs.norm(x * 1e30)

    x, wide = tf.constant([0.1, 0.7, 0.9]), tf.ones(3, tf.float64)
    *found, _ = gs.kernel(lambda x, wide: (*single(x), wide * 2))(x, wide)
    for ours, alone in zip(found[:2], gs.kernel(single)(x), strict=False):
        np.testing.assert_array_equal(ours, alone)
    np.testing.assert_allclose(found[2], np.linalg.norm(x) * 1e30, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("narrow", [tf.float16, tf.bfloat16, tf.float32], ids=lambda x: x.name)
def test_an_explicit_cast_rounds(narrow, device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves[1:] + halves[:-1]) / 2
    x = tf.constant(np.concatenate([halves, ties, ties * 1.0000002, [65520, 65519.9, 1e30]]))
    found = gs.kernel(lambda x: gs.cast(gs.cast(x, narrow), x.dtype))(x)
    expected = x.numpy().astype(np.float32).astype(narrow.as_numpy_dtype).astype(np.float64)
    np.testing.assert_array_equal(found, expected)


def test_a_sum_equals_itself_in_a_tile_and_out_of_it(instruction_set):
    @gs.kernel
    def hits(x, y):
        d = gs.reduce_sum(gs.square(x[:, None] - y), axis=-1)
        return gs.reduce_sum(gs.cast(d == gs.reduce_min(d, axis=1, keepdims=True), x.dtype), axis=1)

    for width in (17, 5000):
        x, y = (tf.random.stateless_normal((n, width), (n, 0)) for n in (50, 37))
        np.testing.assert_array_equal(hits(x, y), 1)
    assert "tiles of" in hits.source("loops")
