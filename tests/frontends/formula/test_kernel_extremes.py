"""The operators that only kernels have, on extreme inputs, beside NumPy."""

import itertools
import operator

import numpy as np
import pytest
import tensorflow as tf
from support import derivative, forward_derivative, gradients

import gradsmith as gs

INF, NAN = np.inf, np.nan
both_divisions = gs.kernel(lambda x, y: divmod(x, y))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_same_bits(found, expected):
    """Zeros must have the same sign, and a subnormal result is flushed."""
    found, expected = np.asarray(found), np.asarray(expected)
    expected = np.where(np.abs(expected) < np.finfo(expected.dtype).tiny, 0 * expected, expected)
    np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (found, expected)))


def all_pairs(values):
    return (grid.ravel() for grid in np.meshgrid(values, values))


def extremes(dtype):
    if np.issubdtype(dtype, np.integer):
        most = np.iinfo(dtype).max
        sizes = [0, 1, 2, 3, 7, 2**24 + 1, most // 2, most - 1, most]
        return np.array([*sizes, *(-size for size in sizes), -most - 1], dtype)
    facts = np.finfo(dtype)
    sizes = [0, facts.tiny, facts.tiny * (1 + facts.eps), 0.1, 1, 3, 1 / facts.eps, facts.max, INF]
    return np.array([*sizes, *(-float(size) for size in sizes), NAN], dtype)


def dividends_and_divisors(dtype, count=100_000):
    random, facts = np.random.default_rng(0), np.finfo(dtype)

    def draw(exponents):
        exponents = np.clip(exponents, facts.minexp, facts.maxexp - 1)
        fractions = np.minimum(random.uniform(1, 2, count), 2 - facts.eps)
        return np.ldexp(random.choice([-1, 1], count) * fractions, exponents).astype(dtype)

    anywhere = [random.integers(facts.minexp, facts.maxexp, count) for _ in range(2)]
    # In order, so that whole vectors take the fast way, up to its very edge.
    gaps = np.sort(random.integers(-3, facts.nmant + 6, count))
    moderate = random.integers(-59, 59, count)
    pairs = [tuple(map(draw, anywhere)), all_pairs(extremes(dtype))]
    for exponents in (moderate, anywhere[0]):
        y = draw(exponents)
        multiples = y * np.floor(np.abs(draw(gaps)))
        pairs += [(draw(exponents + gaps), y), (multiples, y)]
        pairs += [(np.nextafter(multiples, dtype(way)), y) for way in (-INF, INF)]
    x, y = map(np.concatenate, zip(*pairs, strict=True))
    return np.where(np.abs(x) < facts.tiny, 0 * x, x), y


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_division_is_numpys(dtype, backend):
    x, y = dividends_and_divisors(dtype)
    quotient, remainder = both_divisions(x, y)
    assert_same_bits(quotient, x // y)
    assert_same_bits(remainder, x % y)


@pytest.mark.parametrize("portable", [False, True])
def test_known_divisions(portable):
    def divide(x, y, dtype):
        with gs.portable() if portable else tf.name_scope("native"):
            return [one.numpy() for one in both_divisions(*(np.array(v, dtype) for v in (x, y)))]

    _, remainder = divide([57042500, 1e9, 5, 1e30], [3, 6.2831855, INF, 1e-30], np.float32)
    np.testing.assert_array_equal(remainder[:3], np.float32([2, 4.1657877, 5]))
    assert 0 <= remainder[3] < 1e-30
    quotient, _ = divide([1, -1, 5, -5, 1], [0.1, 0.1, INF, INF, 0], np.float64)
    assert quotient.tolist() == [9, -10, 0, -1, INF]


def test_the_gradients_of_division(device):
    x, y = tf.constant([[7.5], [-7.5]], tf.float64), tf.constant([2.0, -4.0], tf.float64)
    assert (
        gs.check_gradients(gs.kernel(lambda x, y: (x % y) ** 3 + x // y * x), x, y, order=2) < 1e-7
    )
    huge = [tf.constant([1e9, 5.0]), tf.constant([6.2831855, INF])]
    dx, dy = gradients(lambda x, y: both_divisions(x, y)[1], huge)
    np.testing.assert_array_equal([dx, dy], [[1, 1], -(huge[0].numpy() // huge[1].numpy())])


@pytest.mark.parametrize("wrap", [lambda f: f, gs.kernel], ids=["op", "kernel"])
@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.quick_on_this_cpu
def test_an_infinite_logsumexp_has_no_gradient(wrap, width, device):
    logsumexp = wrap(lambda x: gs.reduce_logsumexp(x, 1))
    x = np.full((4, width), -INF, np.float32)
    x[1, :2], x[2, 0], x[3, :2] = 0, 5, [INF, 0]
    expected = np.zeros_like(x)
    expected[1, :2], expected[2, 0] = 0.5, 1
    np.testing.assert_allclose(logsumexp(x), [-INF, np.log(2), 5, INF], rtol=1e-6)
    x = tf.constant(x)
    np.testing.assert_allclose(derivative(logsumexp)(x), expected, rtol=1e-6)
    np.testing.assert_allclose(forward_derivative(logsumexp)(x), [0, 1, 1, 0], rtol=1e-6)
    curvature = derivative(lambda x: derivative(logsumexp)(x)[:, 0])(x)
    expected[1, :2], expected[2] = [0.25, -0.25], 0
    np.testing.assert_allclose(curvature, expected, atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, gs.kernel], ids=["op", "kernel"])
def test_a_masked_row_that_is_not_used_poisons_nothing(wrap):
    def first_row(x):
        losses = gs.softmax_cross_entropy([0, 0], x)
        return (gs.softmax(x) + gs.log_softmax(x) + gs.reduce_logsumexp(x, 1, True))[0] * losses[0]

    slopes = derivative(wrap(first_row))(tf.constant([[1.0, 2.0], [-INF, -INF]]))
    assert np.isfinite(slopes).all() and not slopes[1].numpy().any()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_arithmetic_is_exact_or_marks_its_overflow(dtype, device):
    names = ["floordiv", "mod", "add", "sub", "mul", "lt", "ge", "eq"]
    functions = [*(getattr(operator, name) for name in names), lambda a, b: abs(a), lambda a, b: -a]
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = all_pairs(extremes(dtype))
    a, b = a[b != 0], b[b != 0]
    found = gs.kernel(lambda a, b: [f(a, b) for f in functions])(tf.constant(a), tf.constant(b))
    for function, values in zip(functions, found, strict=True):
        exact = map(function, a.tolist(), b.tolist())
        assert values.numpy().tolist() == [x if least <= x <= most else least for x in exact]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.quick_on_this_cpu
def test_powers_and_casts(dtype, device):
    powers = [-16, -3, -1, 0, 0.5, 1, 2, 3, 16, 17]

    @gs.kernel
    def compute(x, whole):
        casts = [gs.cast(x, tf.bool), gs.cast(x, tf.int64), gs.cast(whole, x.dtype)]
        return [x**power for power in powers], casts

    x, whole = extremes(dtype), extremes(np.int64)
    found, (truths, truncated, reals) = compute(x, tf.constant(whole))
    for power, values in zip(powers, found, strict=True):
        tolerance = np.finfo(dtype).eps * max(abs(power), 2)
        np.testing.assert_allclose(values, x**power, tolerance, np.finfo(dtype).tiny)
    np.testing.assert_array_equal(truths, x.astype(bool))
    assert truncated.numpy().tolist() == [int(v) if abs(v) < 2**63 else -(2**63) for v in x]
    assert_same_bits(reals, whole.astype(dtype))


@pytest.mark.parametrize("length", [6, 50])
@pytest.mark.quick_on_this_cpu
def test_large_integers_are_told_apart(length, device):
    @gs.kernel
    def search(x):
        places = gs.searchsorted(gs.top_k(x, x.shape[1]).values[:, ::-1], x)
        return gs.argmax(x, 1), gs.argmin(x, 1), gs.argmax(x, 0), gs.top_k(x, 3).indices, places

    random = np.random.default_rng(0)
    # Times in nanoseconds, which float64 would round to a few values.
    x = random.choice([-1, 1], (19, length)) * (
        1_900_000_000 * 10**9 + random.integers(0, 60, (19, length))
    )
    x[0, :2] = -(2**63), 2**63 - 1
    order = np.argsort(~x, 1, kind="stable")
    places = [np.searchsorted(np.sort(row), row) for row in x]
    expected = [x.argmax(1), x.argmin(1), x.argmax(0), order[:, :3], places]
    for found, wanted in zip(search(tf.constant(x)), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_search_among_integers_leaves_the_kernel_in_float32():
    kernel = gs.kernel(
        lambda x, keys: gs.gather(x, gs.argmax(keys)) + gs.cast(gs.argmax(x > 1), "float32")
    )
    assert kernel(tf.range(4.0), tf.constant([5, 9, 7, 9])) == 3
    assert "using T = float;" in kernel.source()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_real_range_is_as_long_as_tensorflows(dtype):
    cases = list(itertools.product([0.0, 1.0, -0.3], [0.3, 0.7, 0.9, 2.1], [0.1, 0.3, 0.7]))

    def ranges(module):
        return [module.range(a, a + length, step, dtype=dtype) for a, length, step in cases]

    # Tracing alone gives their lengths.
    found = tf.function(gs.kernel(lambda: ranges(gs))).get_concrete_function().structured_outputs
    expected = [len(tf.range(*np.array([a, a + length, step], dtype))) for a, length, step in cases]
    assert [x.shape[0] for x in found] == expected


def test_an_integer_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="argument x holds an integer that int64 cannot"):
        gs.kernel(lambda x: x + 1)(np.array([2**63], np.uint64))
