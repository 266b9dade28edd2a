"""`gs.linalg` against LAPACK, to the bounds of docs/matrices.md."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, assert_close, gradients, op_types, orders

import gradsmith as gs

# Errors are in units of the matrix's size, times the type's epsilon.
BOUND = 4

every_size = pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 9, 16])
and_large = pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 9, 16, 17, 45, 128])
every_type = pytest.mark.parametrize("dtype", ["float32", "float64"])


def transposed(a):
    return np.swapaxes(a, -1, -2)


def with_spectra(
    size, dtype, kinds="plain graded repeated singular", symmetric=False, columns=None
):
    """Ten matrices of each kind, at each of three scales."""
    random, count = np.random.default_rng(size), min(size, columns or size)
    spectra = {
        "plain": random.uniform(1, 2, count),
        "graded": np.geomspace(1, 1000 * np.finfo(dtype).eps, count),
        "repeated": np.arange(count) // 3 + 1.0,
        "singular": np.arange(count) % 2 * 1.0,
    }
    values = np.repeat([spectra[kind] for kind in kinds.split()], 10, 0)[:, None]
    left, right = (
        np.linalg.qr(random.normal(size=(len(values), n, count)))[0]
        for n in (size, columns or size)
    )
    a = left * values @ transposed(left if symmetric else right)
    return np.concatenate([a, a * 1e-15, a * 1e15]).astype(dtype)


def norms(a):
    return np.linalg.norm(np.float64(a), 2, axis=(-2, -1))


def assert_within(errors, scales, size, dtype):
    assert np.all(errors <= BOUND * size * np.finfo(dtype).eps * scales), np.nanmax(errors / scales)


def doubles(tensors):
    return [np.float64(x) for x in tensors]


@and_large
@every_type
@pytest.mark.quick_for("3", "9", "45")
def test_systems(size, dtype):
    a = with_spectra(size, dtype, "plain graded repeated")
    a[0] = np.eye(size)[::-1]  # Which cannot do without pivots.
    b = np.random.default_rng(0).normal(size=(size, 2)).astype(dtype)

    @gs.kernel
    def results(a, b):
        return gs.linalg.solve(a, b), gs.linalg.solve(a, b, True), *gs.linalg.slogdet(a)

    *solutions, sign, logarithm = doubles(results(a, b))
    for matrix, x in zip((a, transposed(a)), solutions, strict=True):
        assert_within(norms(matrix @ x - b), norms(a) * norms(x), size, dtype)
    expected = np.linalg.slogdet(np.float64(a))
    np.testing.assert_array_equal(sign, expected[0])
    scales = np.linalg.cond(np.float64(a)) + abs(expected[1])
    assert_within(abs(logarithm - expected[1]), scales, size, dtype)


@and_large
@every_type
@pytest.mark.quick_for("3", "9", "45")
def test_cholesky(size, dtype):
    a = with_spectra(size, dtype, "plain graded repeated", symmetric=True)
    a = np.tril(a) + transposed(np.tril(a, -1))
    factor = np.float64(gs.kernel(gs.linalg.cholesky)(np.tril(a)))
    assert not np.triu(factor, 1).any()
    assert_within(norms(factor @ transposed(factor) - a), norms(a), size, dtype)


@every_size
@every_type
@pytest.mark.quick_for("3", "9")
def test_eigh(size, dtype):
    a = (
        with_spectra(size, dtype, symmetric=True)
        * np.where(np.arange(120) % 2, -1, 1)[:, None, None]
    )
    a = np.float64((np.tril(a) + transposed(np.tril(a, -1))).astype(dtype))
    values, vectors = doubles(gs.linalg.eigh(np.tril(a).astype(dtype)))
    assert_within(abs(values - np.linalg.eigvalsh(a)).max(-1), norms(a), size, dtype)
    assert_within(norms(a @ vectors - vectors * values[:, None]), norms(a), size, dtype)
    assert_within(norms(transposed(vectors) @ vectors - np.eye(size)), 1, size, dtype)


@pytest.mark.parametrize(
    "rows, columns", [(1, 1), (2, 2), (3, 3), (5, 2), (2, 4), (9, 9), (16, 16)]
)
@every_type
@pytest.mark.quick_for("3", "4")
def test_svd(rows, columns, dtype):
    a, size = with_spectra(rows, dtype, columns=columns), max(rows, columns)
    values, left, right = doubles(gs.linalg.svd(a))
    expected = np.linalg.svd(np.float64(a), compute_uv=False)
    assert_within(abs(values - expected).max(-1), norms(a), size, dtype)
    assert_within(norms(left * values[:, None] @ transposed(right) - a), norms(a), size, dtype)
    for vectors in (left, right):
        assert_within(
            norms(transposed(vectors) @ vectors - np.eye(min(rows, columns))), 1, size, dtype
        )


@pytest.mark.quick_on_this_cpu
def test_values_and_two_orders_of_gradients(device):
    def results(linalg, a, b):
        positive = a @ gs.transpose(a, [0, 2, 1]) + np.eye(2)
        vectors = [*linalg.eigh(positive), *linalg.svd(b)]
        return [
            *(linalg.solve(a, b), linalg.inv(positive, True), linalg.det(a), *linalg.slogdet(a)),
            *(linalg.cholesky_solve(linalg.cholesky(positive), b), *(x * x for x in vectors)),
            *(linalg.triangular_solve(positive, b, False, True), linalg.matvec(b, a[0, 0], True)),
            *(linalg.trace(a), linalg.diag(b), linalg.diag_part(b), linalg.band_part(b, 0, 1)),
        ]

    inputs = [tf.constant(np.random.default_rng(n).normal(size=(19, 2, n))) for n in (2, 3)]
    expected = orders(lambda *x: results(tf.linalg, *x), inputs)
    assert_as_tensorflow(
        orders(gs.kernel(lambda *x: results(gs.linalg, *x)), inputs), expected, 1e-9
    )


SINGULAR = np.array([[[1.0, 2, 3], [2, 4, 6], [1, 0, 1]], np.zeros((3, 3)), np.diag([2, 0, 3])])


def test_singular_and_indefinite_matrices_get_what_tensorflow_gives(device):
    for function in (gs.linalg.inv, lambda a: gs.linalg.solve(a, a)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="a matrix is not invertible"):
            function(SINGULAR)
    np.testing.assert_array_equal(gs.linalg.slogdet(SINGULAR), tf.linalg.slogdet(SINGULAR))
    factors = gs.linalg.cholesky(np.array([[[1.0, 2], [2, 1]], 4 * np.eye(2)]))
    np.testing.assert_array_equal(factors, [[[np.nan, 0], [np.nan, np.nan]], 2 * np.eye(2)])


def test_the_gradient_of_a_singular_determinant():
    (found,) = gradients(gs.linalg.det, [tf.constant(SINGULAR)])
    cofactors = np.cross(SINGULAR[:, [1, 2, 0]], SINGULAR[:, [2, 0, 1]])
    assert_close(found, cofactors, 1e-15)


def test_gradients_at_repeated_values():
    a = tf.constant(with_spectra(3, "float64", "repeated", symmetric=True)[:10])
    for function in (gs.linalg.eigh, gs.linalg.svd):
        (found,) = gradients(lambda a, f=function: f(a)[0] ** 2, [a])
        assert_close(found + transposed(found), 4 * a, 1e-13)
        assert np.abs(gradients(lambda a, f=function: f(a)[1], [a])[0]).max() < 1e30


@pytest.mark.parametrize("function", [gs.linalg.eigh, gs.linalg.svd])
def test_a_matrix_that_is_not_finite_spoils_no_other(function):
    a = with_spectra(3, "float64", symmetric=True)
    spoiled = a.copy()
    spoiled[1, 2, 0], spoiled[2, 1, 1] = np.nan, np.inf
    for found, expected in zip(function(spoiled), function(a), strict=True):
        assert np.isnan(found[1:3]).all()
        np.testing.assert_array_equal(found[3:], expected[3:])


def test_large_matrices_are_tensorflows_outside_a_kernel_and_for_some_functions_an_error_inside():
    a, b = 2 * tf.eye(17), tf.ones((2, 17, 1))
    assert_close(gs.linalg.solve(a, b), b / 2, 0)
    for size, op in ((16, "GradsmithKernel"), (17, "Cholesky"), (None, "Cholesky")):
        function = tf.function(gs.linalg.cholesky).get_concrete_function(tf.TensorSpec([size] * 2))
        assert op in op_types(function)
    with pytest.raises(ValueError, match="from 1 to 16 rows and columns"):
        gs.kernel(gs.linalg.det)(a)
    with pytest.raises(ValueError, match=r"shape \(2, 3\) does not end in a square matrix"):
        gs.linalg.det(tf.ones((2, 3)))
