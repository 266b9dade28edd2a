"""`tf.linalg` on matrices that are too large for registers."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, gradients, ops_that_run, orders

import gradsmith as gs

STOCK_OPS = {"Cholesky", "MatrixSolve", "MatrixInverse", "MatrixTriangularSolve", "StatelessWhile"}


def system(size, columns, batch=2):
    """The triangles of its matrices differ, and they are definite whichever is read."""
    random = np.random.default_rng(size)
    a = random.normal(size=(batch, size, size)) / size**0.5 / 3 + 2 * np.eye(size)
    return [tf.constant(a), tf.constant(random.normal(size=(batch, size, columns)))]


CASES = {
    "cholesky": lambda a, b: tf.linalg.cholesky(a) @ b,
    "lower": lambda a, b: tf.linalg.triangular_solve(a[0], b),
    "upper": lambda a, b: tf.linalg.triangular_solve(a, b, lower=False),
    "adjoint": lambda a, b: tf.linalg.triangular_solve(a, b, adjoint=True),
    "shared sides": lambda a, b: tf.linalg.triangular_solve(a[:, None], b, False, True)[0],
    "pivots": lambda a, b: tf.linalg.solve(tf.roll(a, 5, 1), b, adjoint=True),
    "inverse": lambda a, b: tf.linalg.inv(a[:, ::-1]) @ b,
}


def in_a_loop(step):
    def run(a, b):
        for _ in tf.range(2):
            a, b = a + tf.sin(tf.reduce_mean(b)) / 99, tf.ensure_shape(step(a, b), b.shape)
        return b

    return run


def assert_compiled_and_equal(function, inputs, count, **options):
    fast, stock = (wrap(function, **options) for wrap in (gs.accelerate, tf.function))
    assert_as_tensorflow(*(orders(f, inputs, count=count) for f in (fast, stock)), 1e-11)
    assert not STOCK_OPS & set(ops_that_run(fast.get_concrete_function(*inputs)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_for("cholesky")
def test_in_a_loop(name):
    assert_compiled_and_equal(in_a_loop(CASES[name]), system(19, 3), count=1)


@pytest.mark.parametrize("size, columns", [(17, 1), (50, 21), (128, 128), (203, 70)])
@pytest.mark.quick_for("50-21")
def test_two_orders(size, columns):
    def every_case(a, b):
        return [case(a, b) for case in CASES.values()]

    assert_compiled_and_equal(every_case, system(size, columns), count=2)


@pytest.mark.parametrize("columns", [0, 40])
@pytest.mark.quick_for("40")
def test_a_tape_inside_with_unknown_lengths(columns):
    def slopes(a, b):
        return gradients(lambda a, b: tf.linalg.cholesky_solve(tf.linalg.cholesky(a), b), [a, b])

    signature = [tf.TensorSpec(x, tf.float64) for x in [(None, 33, 33), (None, 33, None)]]
    assert_compiled_and_equal(slopes, system(33, columns, 3), count=0, input_signature=signature)


def test_a_matrix_that_is_not_definite_or_is_singular():
    a, b = system(37, 3)
    a = tf.stack([a[0], a[1] - 3 * np.diag(np.arange(37) == 27)])
    # TensorFlow does not write the upper triangle of a failure.
    found = gs.accelerate(lambda a: tf.linalg.cholesky(a), strict=True)(a)
    np.testing.assert_allclose(found, np.tril(tf.linalg.cholesky(a)), 1e-11)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        gs.accelerate(lambda a: tf.linalg.solve(a, b), strict=True)(a * (np.arange(37) != 4))


def test_the_other_triangle_is_not_read():
    a, b = system(37, 9)

    def results(a):
        return tf.linalg.cholesky(a) @ tf.linalg.triangular_solve(a, b, adjoint=True)

    spoiled = tf.where(np.tri(37, dtype=bool), a, np.nan)
    np.testing.assert_allclose(gs.accelerate(results, strict=True)(spoiled), results(a), 1e-9)
