"""`tf.linalg` on matrices of 17 to 32 rows, in the body of a loop."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, op_types, orders

import gradsmith as gs

SIZE, RANDOM = 19, np.random.default_rng(0)
# Its triangles differ, and it is definite whichever is read.
DEFINITE = tf.constant(RANDOM.normal(size=(2, SIZE, SIZE)) / 9 + 2 * np.eye(SIZE))
SIDES = tf.constant(RANDOM.normal(size=(2, SIZE, 3)))

CASES = {
    "cholesky": lambda a, b: tf.linalg.cholesky(a) @ b,
    "lower": lambda a, b: tf.linalg.triangular_solve(a[0], b),
    "upper": lambda a, b: tf.linalg.triangular_solve(a, b, lower=False),
    "adjoint": lambda a, b: tf.linalg.triangular_solve(a, b, adjoint=True),
    "pivots": lambda a, b: tf.linalg.solve(tf.roll(a, 5, 1), b, adjoint=True),
    "inverse": lambda a, b: tf.linalg.inv(a[:, ::-1]) @ b,
}


def in_a_loop(step):
    def run(a, b):
        for _ in tf.range(2):
            a, b = a + tf.sin(tf.reduce_mean(b)) / 99, tf.ensure_shape(step(a, b), b.shape)
        return b

    return run


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_for("cholesky", "pivots")
def test_values_and_gradients(name):
    fast, stock = (wrap(in_a_loop(CASES[name])) for wrap in (gs.accelerate, tf.function))
    assert_as_tensorflow(*(orders(f, [DEFINITE, SIDES], count=1) for f in (fast, stock)), 1e-11)
    assert not op_types(fast.get_concrete_function(DEFINITE, SIDES)) & {"While", "StatelessWhile"}


@pytest.mark.full
def test_a_matrix_that_is_not_definite_or_is_singular():
    a = tf.stack([DEFINITE[0], DEFINITE[1] - 3 * np.diag(np.arange(SIZE) == 7)])

    def factors(a):
        return tf.foldl(lambda a, _: tf.linalg.cholesky(a), tf.zeros(1), a)

    # TensorFlow does not write the upper triangle of a failure.
    np.testing.assert_allclose(gs.accelerate(factors)(a), np.tril(tf.function(factors)(a)), 1e-12)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        gs.accelerate(in_a_loop(tf.linalg.solve))(a * (np.arange(SIZE) != 4), SIDES)
