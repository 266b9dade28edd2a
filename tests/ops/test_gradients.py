"""What the gradients leave out, sparse gradients, and the checker itself."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import gradients

import gradsmith as gs
from gradsmith import _native


def test_a_tape_skips_unwanted_gradients():
    w = tf.Variable(tf.ones((3, 2)))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = gs.dense(x, w, activation="tanh")
        return tape.gradient(y, w)

    graph = step.get_concrete_function(tf.ones((5, 3))).graph
    (op,) = [op for op in graph.get_operations() if op.type == "GradsmithDenseGrad"]
    assert op.get_attr("skip") == [0, 2]
    assert [output.shape for output in op.outputs] == [(0,), (3, 2), (0,)]


def test_a_graph_skips_outputs_that_nothing_reads():
    def allocated(read):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x, w = (tf.compat.v1.placeholder(tf.float32, (200, 200)) for _ in range(2))
            slopes = tf.gradients(gs.matmul(x, w), [x, w])
            trace = tf.compat.v1.RunMetadata()
            options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
            session.run(slopes[:read], dict.fromkeys([x, w], np.ones((200, 200))), options, trace)
        nodes = trace.step_stats.dev_stats[0].node_stats
        (node,) = [node for node in nodes if "= GradsmithMatmulGrad" in node.timeline_label]
        return len(node.output)

    assert (allocated(1), allocated(2)) == (1, 2)


def test_a_skipped_gradient_leaves_the_others_alone(backend):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=shape) for shape in [(900, 40), (40, 40), (40,)]]
    outputs = _native.run("Dense", inputs, {"activation": "gelu"})
    arguments = [outputs[0], *inputs, *outputs]
    whole = _native.run("DenseGrad", arguments, {"activation": "gelu"})
    for kept in range(3):
        skip = [i for i in range(3) if i != kept]
        part = _native.run("DenseGrad", arguments, {"activation": "gelu", "skip": skip})
        np.testing.assert_array_equal(part[kept], whole[kept])
        assert [part[i].size for i in skip] == [0, 0]


@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_gather_from_a_variable_has_a_sparse_gradient(variable, wrap):
    table = variable(np.arange(12, dtype=np.float32).reshape(4, 3))

    def gradient(**options):
        with tf.GradientTape() as tape:
            picks = gs.gather(table, [[2, 0], [2, 2]], **options)
        return tape.gradient(picks, table)

    sparse = wrap(gradient)()
    assert isinstance(sparse, tf.IndexedSlices)
    np.testing.assert_array_equal(tf.convert_to_tensor(sparse)[:, 0], [1, 0, 3, 0])
    assert isinstance(wrap(gradient)(axis=1), tf.Tensor)
    assert isinstance(wrap(gradient)(fill_value=0), tf.Tensor)


def test_a_sparse_gradient_has_higher_orders_and_forward_mode():
    table = tf.Variable([1.0, 2.0, 3.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            cubes = gs.cube(gs.gather(table, [2, 0, 2]))
        first = tf.convert_to_tensor(inner.gradient(cubes, table))
    np.testing.assert_array_equal(tf.convert_to_tensor(outer.gradient(first, table)), [6, 0, 36])
    with tf.autodiff.ForwardAccumulator(table, tf.constant([10.0, 20.0, 30.0])) as accumulator:
        picks = gs.gather(table, [2, 0, 2])
    np.testing.assert_array_equal(accumulator.jvp(picks), [30, 10, 30])


def test_our_ops_take_a_sparse_upstream_gradient():
    x = tf.constant([[0.0], [1.0], [2.0]])
    (slopes,) = gradients(lambda x: tf.gather(gs.square(x), [2, 2]), [x])
    np.testing.assert_array_equal(slopes, [[0], [0], [8]])


def with_gradient(function, slope):
    return tf.custom_gradient(lambda x: (function(x), lambda d: d * slope(x)))


def test_the_checker_passes_right_gradients():
    def function(x, indices, y):
        return tf.sin(tf.gather(x, indices)) * y, {"norm": tf.norm(x)}

    assert 0 < gs.check_gradients(function, [0.5, 1.5], [1, 1, 0], np.float32(2), order=2) < 1e-7
    assert gs.check_gradients(tf.math.log, [1e-6, 1e6]) < 1e-7


def test_the_checker_names_the_input_and_the_element():
    wrong = with_gradient(tf.square, lambda x: 2 * x * np.array([[1, 1], [1 + 1e-6, 1]]))
    with pytest.raises(AssertionError, match=r"order 1 is wrong for input 1, element \(1, 0\)"):
        gs.check_gradients(lambda a, b: a + wrong(b), 1.0, np.ones((2, 2)))


def test_the_checker_sees_higher_orders_and_nan():
    first_only = with_gradient(tf.square, lambda x: tf.stop_gradient(2 * x))
    assert gs.check_gradients(first_only, 1.5) < 1e-7
    with pytest.raises(AssertionError, match="order 2"):
        gs.check_gradients(first_only, 1.5, order=2)
    with pytest.raises(AssertionError, match="nan"):
        gs.check_gradients(with_gradient(tf.square, lambda x: x * np.nan), 1.5)


def test_the_checker_refuses_what_it_cannot_check():
    with pytest.raises(ValueError, match="floating-point"):
        gs.check_gradients(tf.square, [1, 2])
    with pytest.raises(TypeError, match="float64"):
        gs.check_gradients(lambda x: tf.cast(x, tf.float32), 1.0)
    with pytest.raises(ValueError, match="order"):
        gs.check_gradients(tf.square, 1.0, order=0)
