import itertools

import numpy as np
import pytest
import tensorflow as tf
from accuracy import DTYPES, FULL_POINTS, FUNCTIONS, errors_in_ulps
from support import as_float64
from table import TABLE

import gradsmith as gs

ROWS = {row.name: row for row in TABLE}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -3.0, 2.5, 1e30, -1e30, np.inf, -np.inf, np.nan]
UNARY = "negative abs sign square cube sqrt exp expm1 log log1p log10 sin cos tan asin acos atan"
BINARY = "add subtract multiply divide pow maximum minimum atan2 copysign"
KNOWN_MISSES = ("erfc", "lgamma", "digamma", "polygamma, order 1", "bessel_i1e")


@pytest.mark.parametrize("points", [2_000, pytest.param(FULL_POINTS, marks=pytest.mark.full)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
def test_within_four_ulps(function, dtype, points):
    errors = errors_in_ulps(function, dtype, points)
    if points == FULL_POINTS and function.name in KNOWN_MISSES:
        worst, _ = max(errors.values())
        assert worst < 6.1  # As docs/accuracy.md has it.
        if worst > 4:
            pytest.xfail(f"{worst:.2f} ULP")
    for instruction_set, (error, arguments) in errors.items():
        assert error <= 4, f"{instruction_set} at {arguments}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", f"{UNARY} {BINARY} tanh erf floor ceil round sigmoid softplus".split()
)
def test_special_values_match_numpy(name, dtype, backend):
    args = np.array(
        list(itertools.product(SPECIAL, repeat=2 if name in BINARY.split() else 1)), dtype
    ).T
    with np.errstate(all="ignore"):
        expected = ROWS[name].reference(*args)
    found = getattr(gs, name)(*args).numpy()
    np.testing.assert_allclose(found, expected, rtol=8 * np.finfo(dtype).eps)
    if name not in ("maximum", "minimum", "sign"):  # NumPy leaves the sign of these zeros open.
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]))


def test_exact_results_are_exact(instruction_set):
    for dtype, largest in ((np.float32, 10), (np.float64, 22)):
        whole = np.arange(largest + 1).astype(dtype)
        np.testing.assert_array_equal(gs.log10(10**whole), whole)
        np.testing.assert_array_equal(gs.pow(dtype(2), whole), 2**whole)
        np.testing.assert_array_equal(gs.pow(whole, 2), whole * whole)
        np.testing.assert_array_equal(gs.pow(whole, 1), whole)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_every_16_bit_value_rounds_correctly(dtype, backend):
    values = tf.bitcast(np.arange(2**16, dtype=np.uint16), dtype)
    tiny = np.finfo(np.float32).tiny
    for factor in (1.0, 1.5, 0.75, 2.0**-10, 1 + 2.0**-7):
        with np.errstate(all="ignore"):
            wide = as_float64(values)
            kept = ~(np.minimum(np.abs(wide), np.abs(wide * factor)) < tiny)  # Others are flushed.
            expected = (wide * factor).astype(dtype.as_numpy_dtype)
            found = gs.multiply(values, factor)
            np.testing.assert_array_equal(as_float64(found)[kept], as_float64(expected)[kept])
