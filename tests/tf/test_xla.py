"""What XLA brings beyond the table of ops, which test_transforms.py compiles."""

import numpy as np
import pytest
import tensorflow as tf
from support import as_float64, derivative, run_python

import gradsmith as gs

c = tf.constant


def compiled(function):
    return tf.function(lambda *x: function(*x), jit_compile=True, autograph=False)


@pytest.mark.parametrize("wrap", [lambda f: f, gs.kernel], ids=["ops", "kernel"])
@pytest.mark.parametrize(
    "function, order, x, expected",
    [
        (lambda x: gs.square(gs.sqrt(gs.reduce_sum(gs.square(x)))), 1, [0, 0], 0),
        (lambda y: gs.divide(3e-25, y), 1, 2e-25, -7.5e24),
        (gs.reduce_max, 0, [4, np.nan, 7], np.nan),
        (lambda x: gs.maximum(x, x[::-1]), 0, [np.nan, 6], np.nan),
        (lambda x: gs.where(x > 0, gs.multiply(x, gs.log(x)), gs.square(x)), 2, 0, 2),
        (lambda x: gs.reduce_sum(x, 0), 0, np.full((3_000_000, 2), 0.1), 300_000),
        (lambda x: gs.multiply(x, 1e-20), 0, np.full(500_000, 1e-20), 0),
    ],
)
def test_the_hard_cases_that_xla_gets_wrong(function, order, x, expected, wrap):
    found = compiled(derivative(wrap(function), order))(c(x, tf.float32))
    np.testing.assert_allclose(as_float64(found), expected, rtol=1e-5)


def test_a_function_traced_earlier():
    square = gs.kernel(lambda x: x * x)
    traced = tf.function(lambda x: square(gs.relu(x))).get_concrete_function(tf.TensorSpec([None]))
    function = compiled(derivative(traced))
    np.testing.assert_array_equal(function(c([-1.0, 3.0])), [0, 6])
    hlo = function.experimental_get_compiler_ir(c([1.0]))("optimized_hlo")
    assert "gradsmith_op" in hlo and "gradsmith_kernel" in hlo


def test_after_xla_has_run_and_with_a_size_for_an_argument():
    program = """
import tensorflow as tf
tf.function(tf.sin, jit_compile=True)(tf.ones(2))
import gradsmith as gs
put = tf.function(lambda x, size: gs.scatter_add(x, [2, 2], size), jit_compile=True)
print(put(tf.ones(2), tf.constant(3, tf.int64)).numpy())
"""
    assert run_python("-c", program).stdout == "[0. 0. 2.]\n"


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x, i: gs.gather(x, i), r"Gather: index 5 is out of range \[0, 3\)"),
        (gs.kernel(lambda x, i: gs.gather(x, i)), r"index 5 is out of range \[0, 3\)"),
        (lambda x, i: gs.add(x, tf.cast(i, x.dtype)), r"Add: shapes \(3,\) and \(2,\)"),
        (lambda x, i: gs.pack(x, x > 0), "Gather: under XLA.*pack"),
        (lambda x, i: gs.unpack(x, tf.tile(i, [4]) > 0), "ScatterAdd: index -1"),
    ],
)
def test_errors_keep_their_words(function, message):
    specs = [tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        compiled(function).get_concrete_function(*specs)(tf.ones(3), c([0, 5]))


def test_a_label_stays_text():
    def function(x):
        return x + 1

    function.__name__ = 'é", graph = "\\'
    assert compiled(gs.kernel(function))(c(1.0)) == 2


def test_lengths_that_only_xla_knows():
    def function(x):
        mask = tf.range(2 * tf.shape(x)[0]) % 2 == 0
        return gs.ltrim(gs.unspread(gs.spread(gs.unpack(x, mask), 0, 2), 0), 1, 0)

    traced = compiled(function).get_concrete_function(tf.TensorSpec([None]))
    np.testing.assert_array_equal(traced(c([1.0, 2.0])), [0, 4, 0])
