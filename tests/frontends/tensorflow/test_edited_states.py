"""Loops that change a few elements of a tensor, a TensorArray or a variable in each step."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, orders

import gradsmith as gs
from gradsmith._tf import graphs

STEPS = 23


class InTensor:
    start = finish = staticmethod(tf.identity)
    read = staticmethod(lambda x, i: x[i])
    write = staticmethod(lambda x, i, row: tf.tensor_scatter_nd_update(x, [[i]], [row]))


class InList:
    finish, read, write = (
        staticmethod(getattr(tf.TensorArray, x)) for x in ("stack", "read", "write")
    )

    @staticmethod
    def start(x):
        rows = tf.TensorArray(
            x.dtype, tf.shape(x)[0], clear_after_read=False, element_shape=x.shape[1:]
        )
        return rows.write(2, x[0]).write(0, x[1])


def one_write(kind, x, i, j, u):
    return kind.write(x, i, tf.sin(kind.read(x, j) + u))


def swap(kind, x, i, j, u):
    first, second = kind.read(x, i), kind.read(x, j)
    return kind.write(kind.write(x, i, second * u), j, first)


def read_back(kind, x, i, j, u):
    x = kind.write(x, i, tf.cos(kind.read(x, j)) * u)
    return kind.write(x, j // 2, kind.read(x, j) * kind.read(x, i))


def chosen(kind, x, i, j, u):
    return tf.cond(u > 0, lambda: one_write(kind, x, i, j, u), lambda: x)


def either(kind, x, i, j, u):
    """The side that is not taken has an index out of range."""
    x = one_write(kind, x, j, i, u)
    is_even = i % 2 == 0
    far = tf.where(is_even, 0, 10**6)
    return tf.cond(
        is_even, lambda: swap(kind, x, i + far, j, u), lambda: read_back(kind, x, i, j, u)
    )


def nested(kind, x, i, j, u):
    step = lambda k, x: (k + 1, chosen(kind, x, (i + k) % 9, j, u + tf.cast(k - 1, u.dtype)))  # noqa: E731
    return one_write(kind, tf.while_loop(lambda k, _: k < 3, step, (0, x))[1], j, i, u)


def with_a_costly_branch(kind, x, i, j, u):
    def costly():
        row = tf.foldl(lambda h, k: tf.sin(h + k * u), tf.ones(3, u.dtype), kind.read(x, j))
        return kind.write(x, i, row)

    return tf.cond(u > 0, costly, lambda: x)


def proposed(kind, x, i, j, u):
    other = one_write(kind, x, i, j, u)
    return tf.where(tf.reduce_sum(other[j]) > tf.reduce_sum(x[i]), other, x)


def many_points(kind, x, i, j, u):
    """Several go to one place."""
    places = (i + j * tf.range(21)) % 9
    rows = tf.sin(tf.gather(x, places[::-1]) + u) / 8
    return tf.tensor_scatter_nd_sub(
        tf.tensor_scatter_nd_update(x, places[:, None], rows), [[i]], [x[j]]
    )


def loop_of(kind, edit, is_counted=True):
    def run(x, places, factors):
        def step(t, x, total):
            x = edit(kind, x, places[t, 0], places[t, 1], factors[t])
            return t + 1, x, total + tf.sin(kind.read(x, places[t, 1]))

        def goes_on(t, x, total):
            return t < STEPS if is_counted else t * t < STEPS**2

        _, x, total = tf.while_loop(goes_on, step, (0, kind.start(x), 0 * x[0]))
        return kind.finish(x), total

    return run


def inputs_for(shape, dtype="float64"):
    random = np.random.default_rng(0)
    x, factors = (tf.constant(random.normal(size=size), dtype) for size in (shape, STEPS))
    return [x, tf.constant(random.integers(9, size=(STEPS, 2)), "int32"), factors]


def is_one_kernel(function, *inputs):
    ops = graphs.live_operations(function.get_concrete_function(*inputs).graph)
    return not any("While" in op.type or "TensorList" in op.type for op in ops)


def edits_of_each_kind():
    for edit in one_write, swap, read_back, chosen, either, nested, with_a_costly_branch:
        yield from ((kind, edit) for kind in (InTensor, InList))
    yield from ((InTensor, edit) for edit in (proposed, many_points))


@pytest.mark.parametrize("kind, edit", list(edits_of_each_kind()), ids=lambda x: x.__name__)
@pytest.mark.parametrize("shape", [(40,), (9, 3), (150, 21)], ids=["long", "short", "rows"])
@pytest.mark.parametrize("is_counted", [True, False], ids=["counted", "open"])
@pytest.mark.quick_for("counted")
@pytest.mark.quick_for("rows")
@pytest.mark.quick_for("InTensor", "one_write", "chosen")
def test_values_and_gradients_are_tensorflows(kind, edit, shape, is_counted):
    run, inputs = loop_of(kind, edit, is_counted), inputs_for(shape)
    fast, count = gs.accelerate(run, autograph=False), 1 + (edit is one_write and kind is InTensor)
    assert is_one_kernel(fast, *inputs)
    assert_as_tensorflow([fast(*inputs)], [run(*inputs)], 1e-12)
    stock = tf.function(run, autograph=False)
    assert_as_tensorflow(
        orders(fast, inputs, count=count), orders(stock, inputs, count=count), 1e-10
    )


@pytest.mark.parametrize("kind", [InTensor, InList])
def test_with_unknown_lengths_and_the_tape_inside(kind, device):
    def slopes(x, places, factors):
        with tf.GradientTape() as tape:
            tape.watch([x, factors])
            loss = sum(tf.reduce_sum(tf.sin(y)) for y in loop_of(kind, swap)(x, places, factors))
        return loss, *tape.gradient(loss, [x, factors])

    signature = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in inputs_for((9, 3))]
    fast, stock = (f(slopes, input_signature=signature) for f in (gs.accelerate, tf.function))
    assert is_one_kernel(fast)
    for inputs in map(inputs_for, [(9, 3), (300, 3)]):
        assert_as_tensorflow([fast(*inputs)], [stock(*inputs)], 1e-11)
    with pytest.raises(tf.errors.InvalidArgumentError, match="8 is out of range"):
        fast(*inputs_for((8, 3)))


def test_a_gradient_that_takes_chunks_of_steps_again():
    def run(x, weights):
        for t in tf.range(3000):
            row = tf.tanh(x[t * 7 % 50] * weights[t * 3 % 70] + x[t * t % 50])
            x = tf.tensor_scatter_nd_update(x, [[t * 11 % 50]], [row * 0.7 + x[t % 50] / 4])
        return x

    inputs = [inputs_for(shape)[0] for shape in ((50, 700), (70, 700))]
    found, expected = (orders(f(run), inputs, count=1) for f in (gs.accelerate, tf.function))
    assert_as_tensorflow(found, expected, 1e-9)


@pytest.mark.parametrize("dtype", ["int32", "int64", "bool", "float16"])
def test_a_state_of_any_type_may_tell_the_next_index(dtype, device):
    def shuffle(x, order):
        for i in tf.range(40):
            j = order[order[i]]
            x = tf.tensor_scatter_nd_update(x, [[i], [j]], [x[j], x[i]])
            order = tf.tensor_scatter_nd_add(order, [[i]], [(j + 3) % 40 - order[i]])
        return x, order

    order = tf.constant(np.random.default_rng(0).permutation(40), "int32")
    inputs, fast = [tf.cast(order % 5, dtype), order], gs.accelerate(shuffle)
    assert is_one_kernel(fast, *inputs)
    assert_as_tensorflow([fast(*inputs)], [shuffle(*inputs)], 0)


WRITES = {
    "scatter_update": lambda v, i, row: v.scatter_update(tf.IndexedSlices([row], [i])),
    "scatter_nd_update": lambda v, i, row: v.scatter_nd_update([[i, 1]], row[:1]),
    "scatter_nd_add": lambda v, i, row: v.scatter_nd_add([[i], [2]], [row, row]),
    "scatter_nd_sub": lambda v, i, row: v.scatter_nd_sub([[i]], [row]),
    "a row": lambda v, i, row: v[i - 4].assign(row),
    "an element": lambda v, i, row: v[i, -1].assign(row[0]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_sparse_writes_of_a_variable(write):
    x, places, factors = inputs_for((30_000, 3))
    v = tf.Variable(x)

    def run(places, factors):
        for t in tf.range(STEPS):
            write(v, places[t, 0], tf.sin(v[places[t, 1]] + factors[t]))
            write(v, places[t, 1], v.gather_nd([[places[t, 0]]])[0] / 2)

    def outcome(function):
        v.assign(x)
        function(places, factors)
        return [[v.read_value()]]

    fast = gs.accelerate(run)
    assert is_one_kernel(fast, places, factors)
    assert_as_tensorflow(outcome(fast), outcome(run), 1e-13)


def test_a_loop_that_stays_tensorflows_keeps_the_lists_of_the_loops_inside():
    def printing(kind, x, i, j, u):
        with tf.control_dependencies([tf.print(end="")]):
            return nested(kind, x, i, j, u)

    run, inputs = loop_of(InList, printing), inputs_for((40,))
    fast = gs.accelerate(run, autograph=False)
    assert_as_tensorflow([fast(*inputs)], [run(*inputs)], 1e-12)
    functions = fast.get_concrete_function(*inputs).graph.as_graph_def().library.function
    kernels = [x for f in functions for x in f.node_def if x.op == "GradsmithKernel"]
    assert not any(b"ScatterReplace" in x.attr["graph"].s for x in kernels)


def test_a_list_whose_elements_differ_in_shape_stays_tensorflows():
    def run(x):
        rows = tf.TensorArray(x.dtype, 5, infer_shape=False).write(0, x[:2]).write(1, x)
        for i in tf.range(3):
            rows = rows.write(4 - i, x * tf.reduce_sum(rows.read(i // 2)))
        return rows.concat()

    x = inputs_for((7,))[0]
    assert_as_tensorflow([[gs.accelerate(run)(x)]], [[tf.function(run)(x)]], 1e-13)


def test_a_step_makes_tensor_arrays_of_its_own():
    def function(x):
        def step(x, i):
            rows = tf.TensorArray(x.dtype, 4, element_shape=[3]).unstack(x)
            fresh = tf.TensorArray(x.dtype, 4, element_shape=[3]).write(i % 4, tf.sin(rows.read(1)))
            for k in tf.range(i % 3):
                rows = rows.write(k + 1, tf.tanh(rows.read(k)))
            return rows.stack() + fresh.stack()

        return tf.foldl(step, tf.range(7), x)

    x = tf.constant(np.random.default_rng(0).normal(size=(4, 3)))
    fast = gs.accelerate(function, strict=True)
    assert "While" not in gs.explain(fast, x)
    assert_as_tensorflow(*(orders(f, [x], count=1) for f in (fast, tf.function(function))), 1e-11)
