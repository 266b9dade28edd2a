"""A repeated call of an accelerated function skips TensorFlow's Python, and means the same."""

import collections
import gc
import sys
import weakref

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

import gradsmith as gs
from gradsmith._runtime import jit

Pair = collections.namedtuple("Pair", "first second")
X, Y = tf.constant([1.0, 2.0]), tf.constant([5.0, 7.0])


@pytest.fixture
def slow_calls(monkeypatch):
    """The functions whose calls have gone through TensorFlow's Python."""
    calls, call = [], Function._call
    monkeypatch.setattr(Function, "_call", lambda f, *a, **k: calls.append(f) or call(f, *a, **k))
    return calls


def warmed(function, *args, **kwargs):
    for _ in range(3):
        function(*args, **kwargs)
    return function


def difference(a, b=Y, *, scale=1):
    a, b = (tf.add_n([i * x for i, x in enumerate(tf.nest.flatten(side), 1)]) for side in (a, b))
    return {"value": [scale * (a - 3 * b)], "scale": scale, "nothing": None}


CALLS = {
    "positions": lambda f, x, y: f(x, y),
    "keywords": lambda f, x, y: f(b=x, a=y, scale=2),
    "lists": lambda f, x, y: f([x, (y, x)], y),
    "dicts": lambda f, x, y: f({"z": x, "a": y}, x),
    "arrays": lambda f, x, y: f(x.numpy(), [y.numpy(), x]),
    "variables": lambda f, x, y: f(tf.Variable(x), y),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_tensor_reaches_its_own_place(call, slow_calls):
    fast = gs.accelerate(difference)
    for _ in range(3):
        call(fast, X, X)
    slow_calls.clear()
    found = call(fast, X, Y)
    assert not slow_calls
    np.testing.assert_equal(*map(numbers, (found, call(tf.function(difference), X, Y))))


def numbers(result):
    return tf.nest.map_structure(lambda x: x.numpy() if tf.is_tensor(x) else x, result)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, y: f(x),
        lambda f, x, y: f(Pair(x, y), y),
        lambda f, x, y: f(x, y, scale=np.float32(2)),
    ],
    ids=["a default tensor", "a named tuple", "a NumPy scalar"],
)
def test_calls_that_may_need_tensorflow_are_right_too(call):
    fast = gs.accelerate(difference)
    for x, y in [(X, X)] * 3 + [(Y, X)] * 3:
        np.testing.assert_equal(*(numbers(call(f, x, y)) for f in (fast, tf.function(difference))))


def test_whatever_makes_another_trace_still_does():
    def described(x, flag=None):
        return f"{x.dtype.name} {x.shape} {flag!r}"

    fast, stock = gs.accelerate(described), tf.function(described)
    flags = [None, 1, 2, "1", [1], (1,), {"a": 1}, {"b": 1}, 1.5]
    tensors = [X, X[:1], tf.cast(X, tf.float64), np.zeros((2, 1), "int32")]
    for x, flag in [(x, flag) for x in tensors for flag in flags] * 3:
        assert fast(x, flag) == stock(x, flag)


def test_variables_that_are_one_are_told_from_two():
    def add_twice(a, b):
        a.assign_add(1)
        return b.assign_add(1)

    a, b = tf.Variable(0), tf.Variable(10)
    fast = warmed(gs.accelerate(add_twice), a, a)
    assert [int(fast(a, b)) for _ in range(3)] + [int(fast(a, a))] == [11, 12, 13, 11]


def test_a_signature_still_casts_and_refuses():
    signature = [tf.TensorSpec([None], tf.float32)]
    fast = gs.accelerate(tf.function(lambda x: 2 * x, input_signature=signature))
    for given in [X, [1, 2], np.array([1.0, 2.0])] * 3:
        np.testing.assert_array_equal(fast(given), np.float32([2, 4]), strict=True)
    for _ in range(3):
        with pytest.raises(TypeError):
            fast(X[None])


def test_tapes_and_modes_are_noticed():
    w = tf.Variable(3.0)
    fast = warmed(gs.accelerate(lambda x: tf.reduce_sum(w * x * x)), X)
    with tf.GradientTape() as tape:
        y = fast(X)
    with tf.autodiff.ForwardAccumulator(X, Y) as forward:
        z = fast(X)
    assert (float(tape.gradient(y, w)), float(forward.jvp(z))) == (5, 114)

    traces = fast.experimental_get_tracing_count()
    with gs.portable():
        fast(X)
    assert fast.experimental_get_tracing_count() == traces + 1


def test_it_runs_eagerly_when_told_to():
    fast = warmed(gs.accelerate(lambda: tf.executing_eagerly()))
    tf.config.run_functions_eagerly(True)
    try:
        assert fast() is True
    finally:
        tf.config.run_functions_eagerly(False)


def test_a_method_sees_its_own_variables_change(slow_calls):
    class Scaler(tf.Module):
        def __init__(self, scale):
            self.scale = tf.Variable(scale)

        @gs.accelerate
        def __call__(self, x):
            return tf.reduce_sum(self.scale * x + 1)

    first, second = warmed(Scaler(1.0), X), warmed(Scaler(2.0), X)
    slow_calls.clear()
    first.scale.assign(10.0)
    assert (float(first(X)), float(second(X)), slow_calls) == (32, 8, [])


def test_an_error_names_its_cause_and_the_next_call_works():
    @gs.accelerate(strict=True)
    def fast(x, i):
        return tf.gather(tf.exp(2 * x), i) + 1

    warmed(fast, X, tf.constant([0]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)Graph execution error.*9"):
        fast(X, tf.constant([9]))
    np.testing.assert_allclose(fast(X, tf.constant([1])), [np.exp(4) + 1], rtol=1e-6)


def test_no_argument_is_kept_alive():
    class Settings:
        scale = 2.0

    fast, settings, x = gs.accelerate(lambda s, x: s.scale * x), Settings(), tf.ones(2)
    warmed(fast, settings, x)
    references = [weakref.ref(settings), weakref.ref(x)]
    del settings, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int32"])
def test_each_result_is_a_tensor_of_its_own_with_its_own_value(dtype):
    w = tf.Variable(tf.cast(Y, dtype))

    @gs.accelerate
    def fast(x):
        y = tf.reshape(x * x + w, [1, 2])
        return x, y, y, tf.constant([3, 4], dtype), w.read_value()

    x = tf.cast(X, dtype)
    first, second = warmed(fast, x)(x), fast(x)
    w.assign_add(x)
    assert len({id(y) for y in (x, *first, *second)}) == 11
    assert [y.numpy().tolist() for y in second] == [[1, 2], [[6, 11]], [[6, 11]], [3, 4], [5, 7]]
    assert {y.dtype.name for y in second} == {dtype}


def test_a_kernel_that_saves_for_its_gradient_is_compiled_once(monkeypatch):
    wanted, compile = [], jit.Compiler.compile
    monkeypatch.setattr(jit.Compiler, "compile", lambda *x: wanted.append(x[2]) or compile(*x))

    @gs.accelerate(strict=True)
    def spread(x):
        return tf.reduce_sum(tf.sqrt(tf.reduce_sum(tf.exp(0.371 * x[:, None] * x), 1)))

    x = tf.linspace(0.0, 1.0, 300)
    assert len({spread(x).numpy() for _ in range(4)}) == 1
    assert wanted == [[True, False]]


def test_a_default_is_read_at_each_call():
    w, v, settings = tf.Variable(1.0), tf.Variable(5.0), {"scale": 1.0}
    assert float(warmed(gs.accelerate(lambda a, b=w: a - b), w)(v)) == 4
    fast = warmed(gs.accelerate(lambda x, given=settings: x * given["scale"]), X)
    settings["scale"] = 3.0
    np.testing.assert_array_equal(fast(X), [3, 6])


def test_what_a_signature_casts_is_not_kept():
    fast = gs.accelerate(
        lambda x: tf.strings.length(x), input_signature=[tf.TensorSpec([], "string")]
    )
    text = "x" * 1000
    references = sys.getrefcount(text)
    assert int(warmed(fast, text)(text)) == 1000
    gc.collect()
    assert sys.getrefcount(text) == references


def runs_as_a_sequence(function, *args):
    return function.trace_of_eager_call(*args).runner._sequence is not None


def test_a_step_runs_on_the_callers_thread_with_its_constants_folded():
    w, count = tf.Variable(Y), tf.Variable(0)

    def step(x):
        scale = tf.linalg.inv(tf.constant([[4.0]]))[0]
        count.assign_add(1)
        return w.assign_add(scale * x), tf.strings.as_string(x * x + x), -w

    fast = gs.accelerate(step)
    found = [numbers(fast(X)) for _ in range(4)]
    w.assign(Y)
    np.testing.assert_equal(found, [numbers(tf.function(step)(X)) for _ in range(4)])
    assert int(count) == 8 and runs_as_a_sequence(fast, X)


def test_a_large_op_or_a_stateful_draw_is_left_to_tensorflows_function():
    large = gs.accelerate(lambda x: tf.math.zeta(tf.sin(x) + 3, 1.0))
    assert runs_as_a_sequence(large, X) and not runs_as_a_sequence(large, tf.ones(100_000))
    assert not runs_as_a_sequence(gs.accelerate(lambda x: x + tf.random.normal([2])), X)


def test_no_op_writes_to_a_value_that_is_still_needed():
    captured = tf.range(300.0)

    def shifted(x):
        y = tf.math.zeta(x + 2, 1.0)
        return -y, tf.math.zeta(y + 1, y), -captured, -x, x

    fast, x = gs.accelerate(shifted), tf.ones(300)
    expected = numbers(shifted(x))
    for _ in range(4):
        np.testing.assert_allclose(fast(x), expected, rtol=1e-5)
    assert runs_as_a_sequence(fast, x)


def test_an_error_in_a_step_changes_no_variable_and_names_its_line():
    count, total = tf.Variable(0), tf.Variable(0.0)

    @gs.accelerate
    def step(x, i):
        count.assign_add(1)
        total.assign_add(tf.gather(x, i))

    warmed(step, X, tf.constant(1))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)test_direct_calls.*in step.*9"):
        step(X, tf.constant(9))
    assert (int(count), float(total)) == (3, 6)


def test_direct_calls_count_against_the_warning_of_retracing(caplog):
    for length in range(1, 9):
        fast = gs.accelerate(lambda x: x + 1)
        for _ in range(12):
            fast(tf.ones(length))
    assert "retracing" not in caplog.text


def test_variables_that_trade_values_or_are_sparse_share_no_memory():
    def stepped(decorator):
        v, w, table, x = tf.Variable(X), tf.Variable(Y), tf.Variable(X), tf.identity(X)

        @decorator
        def step(x):
            before, row = v.read_value(), table.read_value()
            v.assign(w), w.assign(x), w.assign_add(before)
            table.scatter_nd_add([[1]], x[:1]), table.assign(table + w)
            return before, row

        return numbers([*(step(x) for _ in range(4)), x, *map(tf.identity, (v, w, table))])

    np.testing.assert_equal(stepped(gs.accelerate), stepped(tf.function))
