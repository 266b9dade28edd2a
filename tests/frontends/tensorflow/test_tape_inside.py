"""A tape inside an accelerated function gets our own gradient."""

import re

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, ops_that_run, orders, together
from tensorflow_cases import FAMILIES

import gradsmith as gs
from gradsmith._compiler.kernels import load
from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.printing import show
from gradsmith._runtime import jit


def normal(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape))


def with_tape(function):
    def step(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(*inputs)
        return [value, *tape.gradient(value, inputs)]

    return step


def kernels_of(function, *inputs):
    ops = function.get_concrete_function(*inputs).graph.get_operations()
    return [
        op for op in ops if op.type == "GradsmithKernel" and load(op.get_attr("graph")).is_region
    ]


def primitives_of(op):
    return [node.primitive.name for node in load(op.get_attr("graph")).graph().nodes]


def squared_distances(x, y):
    return tf.reduce_sum(tf.square(x[:, None] - y), -1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick_for(*list(FAMILIES)[::4])
def test_each_entry_of_the_table(family, without_compiler):
    function, inputs = together(FAMILIES[family])

    def step(*inputs):
        return orders(function, inputs, count=1)

    assert_as_tensorflow(gs.accelerate(step)(*inputs), step(*inputs), 1e-7)


@pytest.mark.parametrize("by_tape", [True, False])
def test_the_gradient_of_a_minimum_shares_its_search(by_tape, without_compiler):
    def nearest(x, y):
        return tf.reduce_mean(tf.reduce_min(squared_distances(x, y), 1))

    def symbolically(x, y):
        return [value := nearest(x, y), *tf.gradients(value, [x, y])]

    step, inputs = (
        gs.accelerate(with_tape(nearest) if by_tape else symbolically),
        [normal(40, 3), normal(50, 3)],
    )
    assert_as_tensorflow([step(*inputs)], [with_tape(nearest)(*inputs)], 1e-12)
    (kernel,) = kernels_of(step, *inputs)
    assert primitives_of(kernel).count("ArgTopK") == 1 and "ScatterAdd" in primitives_of(kernel)


def test_a_gradient_behind_an_op_that_is_left_computes_the_pairs_again(without_compiler):
    def step(x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            density = tf.reduce_sum(tf.exp(-squared_distances(x, y)), 1)
            ranked = tf.math.top_k(density, 80, sorted=False).values
            value = tf.reduce_sum(tf.sin(ranked) * tf.range(80.0, dtype=x.dtype))
        return value, tape.gradient(value, x)

    inputs = [normal(80, 3), normal(50, 3)]
    fast = gs.accelerate(step)
    assert_as_tensorflow([fast(*inputs)], [step(*inputs)], 1e-12)
    kernels = kernels_of(fast, *inputs)
    assert len(kernels) > 1 and sum("Exp" in primitives_of(op) for op in kernels) == 2
    assert all(y.shape.num_elements() < 80 * 50 for op in kernels for y in op.outputs)


def test_only_what_the_tape_has_recorded_is_differentiated(without_compiler):
    def step(x):
        before = tf.sin(x) * x
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            square = x * x
            with tape.stop_recording():
                hidden = tf.exp(square)
            y = square * hidden + before * tf.cos(square)
        return [*tape.gradient(y, [x, square]), tape.gradient(square, x)]

    x = normal(30)
    assert_as_tensorflow(
        orders(gs.accelerate(step), [x], count=1), orders(step, [x], count=1), 1e-12
    )


def test_an_axis_of_one_may_meet_a_fixed_batch_and_a_fixed_one():
    def loss(x, mean):
        kept = tf.random.stateless_uniform((8, 1, 1), [1, 2], dtype=x.dtype)
        batch = tf.ensure_shape((x + mean) * kept, x.shape)
        longer = tf.concat([mean, tf.ones(mean.shape, x.dtype)], 1)
        return sum(map(tf.reduce_sum, [batch**2, longer * kept, tf.tile(mean, [1, 1, 2]) ** 2]))

    step, inputs = with_tape(loss), (normal(8, 40, 40), normal(1, 40, 40))
    assert_as_tensorflow([gs.accelerate(step, strict=True)(*inputs)], [step(*inputs)], 1e-9)


def test_dense_layers_of_ours_do_not_cut_a_region(without_compiler):
    def loss(x, w, b):
        return tf.reduce_mean(tf.square(gs.matmul(gs.dense(tf.sin(x), w, b, "tanh"), w) - x))

    step, inputs = gs.accelerate(with_tape(loss)), [normal(50, 20), normal(20, 20), normal(20)]
    assert_as_tensorflow([step(*inputs)], [with_tape(loss)(*inputs)], 1e-12)
    ops = ops_that_run(step.get_concrete_function(*inputs))
    assert {k: v for k, v in ops.items() if "Gradsmith" in k} == {"GradsmithKernel": 1}


@pytest.fixture
def built(monkeypatch):
    """The paths of the compiled code that has been asked for."""
    paths, compile = set(), jit.Compiler.compile

    def noting(*arguments):
        paths.add((result := compile(*arguments))[1])
        return result

    monkeypatch.setattr(jit.Compiler, "compile", noting)
    return paths


def test_one_compile_serves_all_batch_sizes(built):
    step = gs.accelerate(with_tape(lambda x: tf.reduce_mean(tf.square(tf.tanh(x) - 0.375))))
    for rows in (2, 5, 16, 17, 40):
        step(normal(rows, 8))
    assert len(built) == 1


def test_one_compile_serves_all_widths_that_a_signature_leaves_open(built):
    def function(x):
        return tf.reduce_sum(tf.sin(x) * x * 0.375, -1)

    fast = gs.accelerate(tf.function(function, [tf.TensorSpec([None, None], tf.float64)]))
    for width in (2, 3, 4, 9, 16, 17):
        x = normal(21, width)
        assert_as_tensorflow([with_tape(fast)(x)], [with_tape(function)(x)], 1e-12)
    assert len(built) <= 3


def test_a_minimum_and_its_index_share_one_search():
    def nearest(x, y):
        distances = tf.reduce_sum(tf.square(x[:, None] - y), -1)
        return tf.reduce_min(distances, 1), tf.argmin(distances, 1)

    (op,) = kernels_of(gs.accelerate(nearest), normal(70, 3), normal(45, 3))
    kernel = load(op.get_attr("graph"))
    wanted = [i < kernel.result_count for i in range(len(kernel.output_types))]
    loops = show(*schedule(kernel.graph([[70, 3], [45, 3]]), wanted, gpu=False))
    searches = re.findall(r"for i\d+ in n1( if v\d+)?:", loops)
    assert sorted(map(bool, searches)) == [False, True], loops
