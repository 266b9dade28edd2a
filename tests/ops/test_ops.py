"""Every op, as its row in the table describes it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import TOLERANCE, TYPES, as_float64, assert_close, gradients, random_like
from table import TABLE

import gradsmith as gs
from gradsmith import _native, _selftest
from gradsmith._public import PUBLIC_OPS
from gradsmith._tf.records import RECORDS


def rows(condition=lambda row: True):
    return pytest.mark.parametrize("row", list(filter(condition, TABLE)), ids=lambda row: row.name)


every_op = rows()
differentiable_ops = rows(lambda row: row.differentiable)
REFUSALS = (ValueError, TypeError, tf.errors.InvalidArgumentError)


def small_samples(row):
    samples = [sample for sample in row.samples if sample.is_small]
    assert samples
    return samples


def inner(first, second):
    return sum(np.vdot(as_float64(a), as_float64(b)) for a, b in zip(first, second, strict=True))


def test_the_table_has_every_op():
    # These are TensorFlow's own outside a kernel, and test_kernel_rules.py has them inside one.
    others = ["argmax", "argmin", "cast", "range", "searchsorted", "stop_gradient", "top_k"]
    # These are compiled, and test_loops.py and test_linalg.py have them.
    others += ["cumprod", "cumsum", "foldl", "scan", "while_loop", *gs.linalg.__all__]
    others += ["avg_pool", "conv", "max_pool"]  # In test_windows.py.
    assert sorted([*others, *(row.name for row in TABLE)]) == sorted(PUBLIC_OPS)
    assert set(PUBLIC_OPS) < {*gs.__all__, *gs.linalg.__all__}


@every_op
def test_values(row, backend):
    for sample in row.samples:
        for dtype in TYPES:
            inputs = sample.draw(dtype)
            value = sample.bind(row.op)(*inputs)
            assert value.dtype == (dtype if row.differentiable else tf.bool)
            assert_close(value, row.expected(sample, inputs), TOLERANCE[dtype], f"{sample} {dtype}")


@differentiable_ops
@pytest.mark.quick_for(_native.current_backend(), "emulator")
def test_gradients_follow_the_reference(row, backend):
    """Along a random direction, so that the large samples take part too."""
    for sample in row.samples:
        inputs, op, step = sample.draw(), sample.bind(row.op), 2.0**-23
        upstream = random_like(op(*inputs))
        direction = [random_like(tensor, seed) for seed, tensor in enumerate(inputs, 5)]
        ahead, behind = (
            row.expected(sample, [x + h * v for x, v in zip(inputs, direction, strict=True)])
            for h in (step, -step)
        )
        with np.errstate(invalid="ignore"):
            slopes = np.nan_to_num(ahead - behind) / (2 * step) * upstream.numpy()
        found = inner(gradients(op, inputs, upstream), direction)
        # The differences carry the rounding of the reference's values, divided by the step.
        sizes = np.linalg.norm(slopes) + np.linalg.norm(ahead[np.isfinite(ahead)])
        assert abs(found - slopes.sum()) <= 1e-6 * (1 + sizes), sample


@differentiable_ops
@pytest.mark.quick_on_this_cpu
def test_gradients_agree_across_types(row, device):
    for sample in row.samples:
        op = sample.bind(row.op)
        for dtype in TYPES[:-1]:
            inputs = sample.draw(dtype)
            upstream = random_like(op(*inputs))
            *wide, wide_upstream = [tf.cast(tensor, tf.float64) for tensor in [*inputs, upstream]]
            pairs = zip(
                gradients(op, inputs, upstream), gradients(op, wide, wide_upstream), strict=True
            )
            for found, expected in pairs:
                assert found.dtype == dtype
                expected = tf.cast(expected, dtype)  # Which may underflow.
                assert_close(found, expected, 2 * TOLERANCE[dtype], f"{sample} {dtype}")


def jacobian_error(op, inputs):
    analytic, numeric = tf.test.compute_gradient(op, inputs, delta=2.0**-18)
    return max(np.abs(a - n).max(initial=0) for a, n in zip(analytic, numeric, strict=True))


@differentiable_ops
def test_jacobians(row):
    for sample in small_samples(row):
        assert jacobian_error(sample.bind(row.op), sample.draw()) < 1e-7, sample


def test_a_wrong_derivative_is_caught(monkeypatch):
    x = tf.constant([0.3, -1.2], tf.float64)
    assert jacobian_error(gs.tanh, [x]) < 1e-7
    monkeypatch.setattr(RECORDS["Tanh"], "_gradient_kernel", RECORDS["Erf"]._gradient_kernel)
    assert jacobian_error(gs.tanh, [x]) > 1e-2
    with pytest.raises(AssertionError, match="order 1"):
        gs.check_gradients(gs.tanh, x)


@differentiable_ops
@pytest.mark.quick_for(*(row.name for row in TABLE if row.name not in ("dense", "mlp")))
def test_three_orders(row):
    for sample in small_samples(row):
        op = sample.bind(row.op)
        # The sine gives linear ops higher orders, and every op an upstream gradient that varies.
        assert gs.check_gradients(lambda *x, op=op: tf.sin(op(*x)), *sample.draw(), order=3) < 1e-7


@pytest.mark.full
@differentiable_ops
def test_three_orders_on_every_backend(row, backend):
    test_three_orders(row)


@pytest.mark.full
@differentiable_ops
def test_gradients_agree_across_types_on_every_backend(row, backend):
    test_gradients_agree_across_types(row, backend)


@differentiable_ops
@pytest.mark.quick_for(*(row.name for row in TABLE[::3]))
def test_forward_mode(row):
    for sample in small_samples(row):
        inputs, op = sample.draw(), sample.bind(row.op)
        upstream = random_like(op(*inputs))
        tangents = [random_like(tensor, seed) for seed, tensor in enumerate(inputs, 5)]

        def slopes(*x, op=op, upstream=upstream):
            return gradients(op, list(x), upstream)

        with tf.autodiff.ForwardAccumulator(inputs, tangents) as accumulator:
            value, first = op(*inputs), slopes(*inputs)
        pushed = accumulator.jvp(value, "zero")
        assert inner([pushed], [upstream]) == pytest.approx(inner(first, tangents), abs=1e-12)
        # The Hessian is symmetric, so both modes give the same product with it.
        for gradient, expected in zip(first, gradients(slopes, inputs, tangents), strict=True):
            np.testing.assert_allclose(accumulator.jvp(gradient, "zero"), expected, atol=1e-11)


@differentiable_ops
def test_reverse_mode_over_forward_mode(row):
    sample = small_samples(row)[0]
    inputs, op = sample.draw(), sample.bind(row.op)
    tangents = [random_like(tensor, seed) for seed, tensor in enumerate(inputs, 5)]

    def pushed(*x):
        with tf.autodiff.ForwardAccumulator(list(x), tangents) as accumulator:
            value = op(*x)
        return accumulator.jvp(value, "zero")

    upstream = random_like(op(*inputs))
    expected = gradients(lambda *x: gradients(op, list(x), upstream), inputs, tangents)
    for found, product in zip(gradients(pushed, inputs, upstream), expected, strict=True):
        np.testing.assert_allclose(found, product, atol=1e-11)


@rows(lambda row: row.differentiable and row.silences_zero)
@pytest.mark.quick_on_this_cpu
def test_zero_upstream_gives_zero(row, backend):
    for sample in small_samples(row):
        op = sample.bind(row.op)
        for poison in (np.nan, np.inf, -np.inf, 0.0, -1e300):
            inputs = [
                tf.fill(tensor.shape, tf.constant(poison, tf.float64)) for tensor in sample.draw()
            ]

            def slopes(*x, op=op):
                return gradients(op, list(x), tf.zeros_like(op(*x)))

            for gradient in [*slopes(*inputs), *gradients(slopes, inputs)]:
                assert not as_float64(gradient).any(), (sample, poison)


def traced(op, specs):
    """The value and gradients of `op`, as a concrete function."""

    def function(*inputs):
        value = op(*inputs)
        return value, gradients(op, list(inputs)) if value.dtype.is_floating else []

    return tf.function(function, autograph=False).get_concrete_function(*specs)


NEEDS_RANK = {"pack", "unpack", "spread", "unspread", "slice_left", "slice_right", "ltrim", "rtrim"}
NEEDS_RANK |= {"broadcast_to", "einsum", "gather_nd", "pad", "tile"}


@every_op
def test_traced_with_unknown_dimensions(row):
    for sample in small_samples(row):
        inputs, op = sample.draw(), sample.bind(row.op)
        shapes = [lambda x: x.shape, lambda x: [None] * x.shape.rank]
        for shape in shapes if row.name in NEEDS_RANK else [*shapes, lambda x: None]:
            function = traced(op, [tf.TensorSpec(shape(x), x.dtype) for x in inputs])
            value, slopes = function(*inputs)
            np.testing.assert_array_equal(value, op(*inputs))
            for found, expected in zip(
                slopes, gradients(op, inputs) if slopes else [], strict=True
            ):
                np.testing.assert_array_equal(found, expected)
            inferred = function.structured_outputs[0].shape
            assert inferred.is_compatible_with(value.shape)
            if shape is shapes[0] and row.name != "pack":
                assert inferred.is_fully_defined(), sample
            elif shape is shapes[1]:
                assert inferred.rank is not None, sample


@pytest.mark.parametrize(
    "record", [r for r in RECORDS.values() if r.derivatives], ids=lambda r: r.op_type
)
def test_gradient_kernels_follow_their_derivatives(record):
    for specs, attributes in _selftest.calls_of(record):
        inputs = _selftest.draw(specs, tf.float64)
        if record.elementwise:  # Beyond the domain too: both must give NaN there.
            inputs = [4 * x - 2 if x.dtype.is_floating else x for x in inputs]
        outputs = tf.nest.flatten(record.kernel(*inputs, **attributes))
        upstream = random_like(outputs[0])
        saved = outputs[: record.saved_outputs]
        found = record.gradient_kernel(upstream, *inputs, *saved, **attributes)
        expected = record.by_derivatives(range(len(found)), [upstream, *inputs], attributes)
        for kernel, derivative in zip(found, expected, strict=True):
            assert_close(kernel, derivative, 1e-13)


@rows(lambda row: row.bad)
def test_bad_input(row, backend):
    for sample, message in row.bad:
        with pytest.raises(REFUSALS, match=message):
            sample.bind(row.op)(*sample.draw())


@rows(lambda row: row.bad)
def test_bad_input_when_traced(row):
    for sample, message in row.bad:
        inputs, op = sample.draw(), tf.function(sample.bind(row.op), autograph=False)
        with pytest.raises(REFUSALS, match=f"(?s){message}"):
            op(*inputs)
        with pytest.raises(REFUSALS):
            specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]
            op.get_concrete_function(*specs)(*inputs)


@rows(lambda row: len(row.samples[0].floats) > 1)
def test_mixed_types_are_an_error(row):
    first, *others = row.samples[0].draw()
    with pytest.raises(TypeError, match=f"{row.name}.*float32 and float64"):
        row.samples[0].bind(row.op)(tf.cast(first, tf.float32), *others)


@every_op
def test_variables_arrays_and_lists(row):
    sample = row.samples[0]
    inputs, op = sample.draw(tf.float32), sample.bind(row.op, np.asarray)
    for convert in (tf.Variable, keras.Variable, np.asarray, lambda x: x.numpy().tolist()):
        np.testing.assert_array_equal(op(*map(convert, inputs)), op(*inputs), strict=True)


@every_op
def test_functional_model_saves_and_loads(row, tmp_path):
    sample = row.samples[0]
    inputs, op = sample.draw(tf.float32), sample.bind(row.op)
    symbols = [keras.Input(batch_shape=tuple(x.shape)) for x in inputs]
    keras.Model(symbols, op(*symbols)).save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(inputs), op(*inputs)
    )
