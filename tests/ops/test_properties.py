"""Seeded property tests: shapes, axes and broadcasting, and raw ops under wrong input."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from rows import Sample, x
from support import assert_close, gradients
from table import TABLE
from tensorflow.python.framework import op_def_registry

import gradsmith as gs
from gradsmith import _native, _selftest
from gradsmith._tf.library import PREFIX, raw_op
from gradsmith._tf.records import RECORDS

ROWS = {row.name: row for row in TABLE}
# The backend is the same for every example, so it need not be set up again.
on_backends = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
shapes = npst.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=5)


def broadcastable(count, max_dims=6):
    found = npst.mutually_broadcastable_shapes(
        num_shapes=count, max_dims=max_dims, min_side=0, max_side=4
    )
    return found.map(lambda shapes: shapes.input_shapes)


def check(name, sample):
    """The value against NumPy, and the gradients against finite differences of it."""
    row, inputs = ROWS[name], sample.draw()
    op = sample.bind(row.op)
    assert_close(op(*inputs), row.expected(sample, inputs), 1e-12)
    random, step = np.random.default_rng(0), 1e-7
    for i, gradient in enumerate(gradients(op, inputs)):
        assert gradient.shape == inputs[i].shape
        direction = random.normal(size=gradient.shape)
        ahead, behind = (
            row.expected(sample, [*inputs[:i], inputs[i] + h * direction, *inputs[i + 1 :]])
            for h in (step, -step)
        )
        with np.errstate(invalid="ignore"):
            slope = np.nan_to_num(ahead - behind).sum() / (2 * step)
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-5, abs=1e-5)


@on_backends
@given(st.sampled_from(["add", "subtract", "multiply", "maximum", "atan2"]), broadcastable(2))
def test_binary_ops_broadcast(backend, name, shapes):
    check(name, Sample(*(x(*shape) for shape in shapes)))


@on_backends
@given(broadcastable(3))
def test_ternary_ops_broadcast(backend, shapes):
    check("gaussian", Sample(*(x(*shape, domain=(0.5, 2)) for shape in shapes)))


@on_backends
@given(st.sampled_from([name for name in ROWS if "reduce" in name] + ["norm"]), shapes, st.data())
def test_reductions_take_any_axes(backend, name, shape, data):
    axes = data.draw(npst.valid_tuple_axes(len(shape)))
    check(name, Sample(x(*shape), axis=list(axes), keepdims=data.draw(st.booleans())))


@on_backends
@given(st.sampled_from(["softmax", "log_softmax"]), shapes.filter(len), st.data())
def test_softmax_takes_any_axis(backend, name, shape, data):
    check(name, Sample(x(*shape), axis=data.draw(st.integers(-len(shape), len(shape) - 1))))


@on_backends
@given(broadcastable(2, 2), *[st.integers(0, 70)] * 3, st.booleans(), st.booleans())
def test_matmul_takes_any_sizes(backend, batches, m, k, n, transpose_a, transpose_b):
    a = x(*batches[0], *((k, m) if transpose_a else (m, k)), domain=(-0.3, 0.3))
    b = x(*batches[1], *((n, k) if transpose_b else (k, n)), domain=(-0.3, 0.3))
    check("matmul", Sample(a, b, transpose_a=transpose_a, transpose_b=transpose_b))


@on_backends
@given(shapes.filter(len), npst.array_shapes(min_dims=0, max_dims=2, min_side=0), st.data())
def test_gather_and_scatter_are_adjoint(backend, shape, index_shape, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    batch_dims = data.draw(st.integers(0, axis))
    random = np.random.default_rng(0)
    indices = random.integers(-1, shape[axis] + 1, shape[:batch_dims] + index_shape)
    axes = {"axis": axis, "batch_dims": batch_dims}
    if all(shape[:batch_dims]):  # The reference cannot stack no batches.
        check("gather", Sample(x(*shape), np.asarray(indices), **axes, fill_value=0.5))
    table = random.normal(size=shape)
    picks = gs.gather(table, indices, **axes, fill_value=0)
    sums = gs.scatter_add(picks, indices, shape[axis], **axes, drop=True)
    assert np.vdot(table, sums) == pytest.approx(np.vdot(picks, picks))


WILD = st.sampled_from([0, 1, -1, 2, -2, 3, -4, 33, 64, 2**31, -(2**31), 2**63 - 1, -(2**63)])
WILD_ATTRIBUTES = {
    "bool": st.booleans(),
    "int": WILD,
    "list(int)": st.lists(WILD, max_size=3),
    "string": st.sampled_from(["", "tanh", "relu", "no such thing"]),
}
# Beside a 0, the other dimensions can be huge at no cost.
WILD_SHAPES = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3) | st.sampled_from(
    [(1,) * 33, (0, 2**57), (2**57, 0), (2**57, 0, 2**57)]
)


def good_call(name):
    record = RECORDS[name.removesuffix("Grad")]
    specs, attributes = _selftest.calls_of(record)[0]
    inputs = _selftest.draw(specs, tf.float32)
    if name.endswith("Grad"):
        outputs = tf.nest.flatten(record.kernel(*inputs, **attributes))
        inputs = [outputs[0], *inputs, *outputs[: record.saved_outputs]]
    return inputs, attributes


def grouped(name, inputs):
    """As the raw op takes them."""
    ports = op_def_registry.get(PREFIX + name).input_arg
    for i in (i for i, port in enumerate(ports) if port.number_attr):
        end = i + 1 + len(inputs) - len(ports)
        return [*inputs[:i], inputs[i:end], *inputs[end:]]
    return inputs


@contextlib.contextmanager
def refusals_must_name(name):
    try:
        yield
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        assert f"{name}: " in str(error)


@pytest.mark.parametrize("name", _native.op_names())
@given(data=st.data())
@pytest.mark.quick_for(*_native.op_names()[::2])
def test_raw_ops_answer_or_refuse_clearly(name, data):
    inputs, attributes = good_call(name)
    for i in data.draw(st.sets(st.integers(0, len(inputs) - 1))):
        shape, dtype = data.draw(WILD_SHAPES), inputs[i].dtype
        value = tf.cast(tf.constant(data.draw(WILD), tf.int64), dtype)
        if dtype.is_integer and not shape:  # It may be a size, which must not fill the memory.
            value = tf.where(value == 2**31, value * value, value)
        inputs[i] = tf.fill(tf.constant(shape, tf.int64), value)
    definitions = op_def_registry.get(PREFIX + name).attr
    changes = {
        d.name: WILD_ATTRIBUTES[d.type] for d in definitions if d.type != "type" and d.name != "N"
    }
    attributes |= data.draw(st.fixed_dictionaries({}, optional=changes))
    inputs = grouped(name, inputs)

    with refusals_must_name(name):
        outputs = raw_op(name)(*inputs, **attributes)
        traced = tf.function(raw_op(name), autograph=False).get_concrete_function(
            *inputs, **attributes
        )
        for output, promised in zip(tf.nest.flatten(outputs), traced.outputs, strict=True):
            assert promised.shape.is_compatible_with(output.shape)


@pytest.mark.parametrize("name", [name for name in _native.op_names() if name.endswith("Grad")])
def test_gradient_ops_refuse_a_wrong_upstream(name):
    (upstream, *inputs), attributes = good_call(name)
    for wrong in (upstream[None], upstream[:-1], upstream[:0]):
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{name}: upstream must have"):
            raw_op(name)(*grouped(name, [wrong, *inputs]), **attributes)


@pytest.mark.parametrize("name", [name for name in _native.op_names() if "Sparse" in name])
@pytest.mark.parametrize("label", [-1, 45, 2**62])
def test_raw_losses_refuse_a_wrong_label(name, label, backend):
    inputs, attributes = good_call(name)
    inputs[-2] = tf.fill(inputs[-2].shape, tf.constant(label, tf.int64))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"label {label} is out of range"):
        raw_op(name)(*inputs, **attributes)
