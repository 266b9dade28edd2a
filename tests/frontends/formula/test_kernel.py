"""`gs.kernel` as its users meet it: arguments, shapes, gradients and errors."""

import collections
import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import TOLERANCE, TYPES, assert_close, gradients

import gradsmith as gs
from benchmarks.kernels import field
from gradsmith._compiler.frontends.tracing import tracer
from gradsmith._runtime import cache

random = np.random.default_rng(0)
c = tf.constant


def normal(*shapes, dtype=tf.float64):
    return [tf.cast(random.normal(size=shape), dtype) for shape in shapes]


def clouds(n, m, width=3, dtype=tf.float64):
    return normal((n, width), (m, width), (m,), dtype=dtype)


def assert_matches_python(kernel, *inputs, tolerance=1e-12, **fixed):
    """The value and the gradients. The reference runs in float64."""

    def results(function, inputs):
        def first(*x):
            return tf.nest.flatten(function(*x, **fixed))[0]

        return [*tf.nest.flatten(function(*inputs, **fixed)), *gradients(first, inputs)]

    wide = [tf.cast(x, tf.float64) for x in inputs]
    for found, expected in zip(
        results(kernel, list(inputs)), results(kernel.python, wide), strict=True
    ):
        assert_close(found, expected, tolerance)


@pytest.fixture
def compiles(monkeypatch):
    """The sources that are asked for from now on."""
    sources, compiled = [], cache.compiled

    def noting(text, toolchain):
        sources.extend([text] * (toolchain.suffix != ".gch"))
        return compiled(text, toolchain)

    monkeypatch.setattr(cache, "compiled", noting)
    return sources


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.quick_for("dtype2")
def test_field_in_every_type(dtype, backend):
    inputs = clouds(37, 101, dtype=dtype)
    assert field(*inputs).dtype == dtype
    assert_matches_python(field, *inputs, tolerance=TOLERANCE[dtype])


def test_new_sizes_compile_nothing(compiles, device):
    assert_matches_python(field, *clouds(40, 50))
    compiles.clear()
    for n, m in [(1, 1), (1, 7), (7, 1), (0, 5), (5, 0), (3, 3), (2, 4_001), (301, 299)]:
        assert_matches_python(field, *clouds(n, m))
    assert not compiles


def test_lengths_and_floats_are_run_time_values(compiles):
    @gs.kernel
    def scaled(x, factor=2.0):
        n = x.shape[0]
        return factor * gs.reduce_sum(x * gs.cast(gs.range(n), x.dtype)) * (1 / (n * (n - 1) / 2))

    for n, factor in [(5, 0.1), (9, -3.0), (100, 1e-300)]:
        assert scaled(np.ones(n), factor).numpy() == pytest.approx(factor, rel=1e-15, abs=0)
    assert len(compiles) == 1


@pytest.mark.parametrize("width", [3, 40])
def test_no_broadcast_product_is_stored(width):
    @gs.kernel
    def attend(x, y, w):
        scores = gs.dot(x[:, None, :], y)
        return gs.reduce_sum(gs.softmax(scores * w)[..., None] * y, axis=1)

    for kernel in (field, attend):
        assert_matches_python(kernel, *clouds(19, 23, width))
        for gradient in (False, True):
            buffers = kernel.source("loops", gradient).split("\n\n")[0]
            # N and M are the first and last of the run-time lengths.
            m = "n1" if width == 3 else "n2"
            assert not re.search(f"n0.*{m}|{m}.*n0", buffers), buffers
            assert f"in1: float64[{m}, " in buffers


def test_a_reduction_is_stored_rather_than_repeated():
    @gs.kernel
    def chained(x, y):
        inner = gs.reduce_sum(gs.sin(x[:, None, :] * y), axis=-1)
        return gs.reduce_max(inner[:, None, :] * y[:, :1], axis=-1)

    assert_matches_python(chained, *normal((19, 17), (23, 17)))
    lines = chained.source("loops").splitlines()
    depths = [len(line) - len(line.lstrip()) for line in lines if "Sin" in line]
    assert depths == [4 * 4]  # In the nest, and the loops over x, over y and of the sum.


def test_three_orders_and_forward_mode(device):
    inputs = clouds(2, 3, 2)
    assert gs.check_gradients(field, *inputs, order=3) < 1e-7
    tangents, pushed = clouds(2, 3, 2), []
    for function in (field, field.python):
        with tf.autodiff.ForwardAccumulator(inputs, tangents) as accumulator:
            value = function(*inputs)
            slopes = gradients(function, inputs)
        pushed.append(accumulator.jvp([value, *slopes]))
    for found, expected in zip(*pushed, strict=True):
        assert_close(found, expected, 1e-12)


def test_unknown_dimensions():
    specs = [tf.TensorSpec(shape, tf.float64) for shape in ([None, None], [None, None], [None])]

    @tf.function(input_signature=specs)
    def traced(*inputs):
        value = field(*inputs)
        assert value.shape.as_list() == [None]
        return value, gradients(field, list(inputs))

    # In the last, two axes turn out to broadcast.
    for inputs in (clouds(5, 7), clouds(9, 2, 2), normal((5, 3), (7, 1), (1,))):
        expected = [field.python(*inputs), *gradients(field.python, inputs)]
        for found, wanted in zip(tf.nest.flatten(traced(*inputs)), expected, strict=True):
            assert_close(found, wanted, 1e-12)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"field: shapes \(5, 7\) and \(6,\)"):
        traced(*normal((5, 3), (7, 3), (6,)))


def test_unwanted_gradients_are_not_computed(compiles):
    product = gs.kernel(lambda x, y: gs.sin(x) * gs.tanh(y))
    x, y = normal((5,), (5,))
    gradients(lambda x: product(x, y), [x])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(tf.float64, [5]) for _ in range(2)]
        slope = tf.gradients(product(*inputs), inputs)[0]
        assert_close(
            session.run(slope, dict.fromkeys(inputs, np.ones(5))),
            np.full(5, np.cos(1) * np.tanh(1)),
            1e-15,
        )
    assert len(compiles) == 3
    assert not any("Gradient<Tanh" in source for source in compiles)


def test_arguments():
    Pair = collections.namedtuple("Pair", "scale shift")

    @gs.kernel
    def function(x, pair, *, power=2, how="sum", flip=False, extra=None, axes=(0,)):
        y = (x * pair.scale + pair.shift) ** power
        y = getattr(gs, f"reduce_{how}")(-y if flip else y, axes)
        return {"y": y, "more": (y if extra is None else y + extra["z"], 1.0)}

    x = c([1.0, 2.0], tf.float64)
    assert function(x, Pair(2, 0.1))["y"].numpy() == 2.1**2 + 4.1**2
    found = function(
        pair=Pair([1, 2], tf.Variable(x)),
        x=x,
        power=1,
        how="max",
        flip=True,
        extra={"z": np.float32(4)},
    )
    assert tf.nest.map_structure(float, found) == {"y": -2, "more": (2, 1)}
    assert str(inspect.signature(function)) == str(inspect.signature(function.python))
    assert gs.kernel(lambda x: x / 3)([1, 2]).dtype == tf.float32
    assert gs.kernel(lambda x: x / 3)(np.ones(2)).dtype == tf.float64


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_captured_values_stay_live(wrap):
    class Model:
        scale, shift = tf.Variable(2.0, dtype=tf.float64), keras.Variable(1.0, dtype="float64")

        @gs.kernel
        def apply(self, x):
            return gs.where(
                self.scale < x, 0, self.shift + tf.exp(self.scale) * x * np.array([1, 2])
            )

    model = Model()

    @wrap
    def step():
        with tf.GradientTape() as tape:
            y = model.apply(0.5)
        return y, *tape.gradient(y, [model.scale, model.shift])

    for scale in (2.0, 3.0):
        model.scale.assign(scale)
        y, d_scale, d_shift = step()
        assert_close(y, 1 + np.exp(scale) * np.array([0.5, 1]), 1e-15)
        assert_close([d_scale, d_shift], [1.5 * np.exp(scale), 2], 1e-15)
    assert "lambda" not in tf.Tensor.__mul__.__name__ + keras.Variable.__add__.__name__


def test_a_captured_name_may_be_bound_anew():
    shifted = gs.kernel(lambda x: x + shift)
    for value in (1.0, 2.0):
        shift = c(value)
        assert shifted(c(0.0)) == value


def test_kernels_call_kernels_and_unpack():
    @gs.kernel
    def distance(p, q):
        x, y = gs.transpose(p - q)
        return gs.sqrt(x * x + y * y)

    total = gs.kernel(lambda p: gs.reduce_sum(distance(p[1:], p[:-1])))
    assert_matches_python(total, *normal((50, 2)))
    graph = tf.function(total).get_concrete_function(*normal((50, 2))).graph
    assert [op.type for op in graph.get_operations()] == [
        "Placeholder",
        "GradsmithKernel",
        "Identity",
    ]


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_a_gradient_of_its_own(wrap):
    weight = tf.Variable(3.0)

    @gs.kernel
    def grow(x, times, y):
        return gs.exp(x) * weight, gs.round(x) + y

    @grow.gradient
    def _(upstream, outputs, x, times, y):
        return upstream[0] * outputs[0] * times + upstream[1], None, None

    @wrap
    def step(x, y):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch([x, y])
                outputs = grow(x, 2, y)
            dx, dy, d_weight = inner.gradient(outputs, [x, y, weight], unconnected_gradients="zero")
        return dx, dy, d_weight, outer.gradient(dx, x)

    assert_close(step(c(0.0), c(5.0)), [7, 0, 1, 12], 1e-6)
    grow.gradient(lambda upstream, outputs, *inputs: upstream[0])
    with pytest.raises(ValueError, match="must return 3 values"):
        gradients(lambda x: grow(x, 2, x)[0], [c(0.0)])


def assign(x):
    x[0] = 1


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x if x[0, 0] > 0 else -x, "`if`.*gs.where"),
        (lambda x: max(x, 0), "`max`"),
        (lambda x: tf.unique(x[:, 0]).y, "Unique has no form"),
        (lambda x: tf.math.zeta(tf.reduce_sum([x, x]), x), "Zeta has no form"),
        (lambda x: np.sin(x), "NumPy's functions"),
        (lambda x: float(x[0, 0]), "no value yet"),
        (lambda x: x.numpy(), "no value yet"),
        (lambda x: gs.pack(x, [True] * 200), "gs.pack is not supported"),
        (lambda x: x[x > 0], "for a mask, use gs.where"),
        (lambda x: x[:, 3], "index 3 is out of range"),
        (lambda x: x + x[:, 0], r"add: shapes \(200, 3\) and \(200,\) do not broadcast"),
        (lambda x: gs.dot(x, x[:, :1]), "same last axis"),
        (lambda x: gs.reduce_sum(x, 2), "axis 2 is out of range"),
        (lambda x: x + gs.cast(x, tf.float64), "float32 and float64"),
        (lambda x: gs.cast(x, tf.int32) * 0.5, "meets int32"),
        (lambda x: gs.top_k(x, 4), "does not hold 4"),
        (lambda x: sum(x), "cannot unpack or loop over an axis of length 200"),
        (lambda x: [x + x for _ in range(10**6)], f"at most {tracer.MAX_OPERATIONS:,} operations"),
        (assign, "assignment"),
    ],
)
def test_refusals_name_the_construct_and_the_line(function, message, wrap):
    line = function.__code__.co_firstlineno + (function is assign)
    with pytest.raises(
        (TypeError, ValueError), match=f"(?s){message}.*test_kernel.py, line {line}: "
    ):
        wrap(gs.kernel(function))(tf.ones((200, 3)))


def test_bad_arguments():
    x, y, w = clouds(2, 2)
    with pytest.raises(TypeError, match=r"field: .*float32 and float64"):
        field(tf.cast(x, tf.float32), y, w)
    with pytest.raises(TypeError, match="argument w has the type string"):
        field(x, y, c("a"))
    with pytest.raises(TypeError, match="dense"):
        field(x, y, tf.sparse.from_dense(w))
    with pytest.raises(TypeError, match=r"field: missing .* 'w'"):
        field(x, y)
    with pytest.raises(ValueError, match="rank of argument w"):
        tf.function(field).get_concrete_function(x, y, tf.TensorSpec(None, tf.float64))
    with pytest.raises(TypeError, match="must return a tensor"):
        gs.kernel(lambda x: None)(x)


def test_source_is_that_of_the_latest_call():
    kernel = gs.kernel(lambda x: gs.tanh(x))
    with pytest.raises(ValueError, match="not been called"):
        kernel.source()
    tf.function(kernel).get_concrete_function(tf.TensorSpec([None], tf.float64))
    assert "using T = double" in kernel.source("cpu")
    assert "for_each_work" in kernel.source("cuda")
    assert "Gradient<Tanh, 0>" in kernel.source("cuda", gradient=True)
    assert "v0: float64[n0] = Tanh(x0)" in kernel.source("graph")
    assert "Gradient<Tanh, 0>(in1[i0], in0[i0])" in kernel.source("loops", gradient=True)
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        kernel.source("gpu")
