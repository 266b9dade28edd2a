"""Every op and gallery kernel, with its gradient, under XLA, vectorised, saved, and portable."""

import numpy as np
import pytest
import tensorflow as tf
from recipes import RECIPES, tensors
from support import TOLERANCE, TYPES, assert_close, gradients, op_types, random_like, together
from table import TABLE

import gradsmith as gs

# These take the same paths as others that `make test` keeps.
ALIKE = [
    "acos",
    "asin",
    "atan",
    "ceil",
    "cos",
    "cube",
    "erf",
    "expm1",
    "floor",
    "greater",
    "greater_equal",
    "less_equal",
    "log10",
    "log1p",
    "log_softmax",
    "ltrim",
    "minimum",
    "negative",
    "not_equal",
    "reduce_mean",
    "reduce_min",
    "round",
    "rsqrt",
    "sin",
    "slice_left",
    "softplus",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "unspread",
]


def of_row(row):
    def cases(dtype=tf.float64, large=False):
        # TensorFlow's own ops, which portable code and vectorisation use, stop at about rank 5.
        samples = [s for s in row.samples if large or (s.is_small and s.rank < 5)]
        return [(sample.bind(row.op), sample.draw(dtype)) for sample in samples]

    return pytest.param(cases, id=row.name, marks=pytest.mark.full if row.name in ALIKE else ())


def of_recipe(kernel):
    def cases(dtype=tf.float64, large=False):
        arguments = dict(enumerate(tensors(kernel)))
        reals = {i: x for i, x in arguments.items() if tf.is_tensor(x) and x.dtype.is_floating}

        def function(*inputs):
            return kernel(*(arguments | dict(zip(reals, inputs, strict=True))).values())

        return [(function, [tf.cast(x, dtype) for x in reals.values()])]

    is_quick = kernel.__name__ in ("chamfer", "field")
    return pytest.param(cases, id=kernel.__name__, marks=() if is_quick else pytest.mark.full)


CASES = [*map(of_row, TABLE), *map(of_recipe, RECIPES)]
everything = pytest.mark.parametrize("cases", CASES)


def with_gradients(function, inputs):
    """A function that gives the values of this one, and then its gradients."""
    upstreams = [random_like(y) for y in tf.nest.flatten(function(*inputs)) if y.dtype.is_floating]

    def reals(*x):
        return [y for y in tf.nest.flatten(function(*x)) if y.dtype.is_floating]

    @tf.autograph.experimental.do_not_convert
    def both(*x):
        slopes = gradients(reals, list(x), upstreams) if upstreams else []
        return [*tf.nest.flatten(function(*x)), *slopes]

    return both


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, 0)


@pytest.mark.parametrize("cases", [case for case in CASES if case.id != "pack"])
@pytest.mark.quick_for(*(case.id for case in CASES[1::2]))
def test_xla(cases):
    others = [cases(dtype)[0] for dtype in TYPES[:-1]]
    function, inputs = together([*cases(large=True), *others])
    both = with_gradients(function, inputs)
    assert_same_bits(tf.function(both, jit_compile=True)(*inputs), both(*inputs))


@everything
@pytest.mark.quick_for(
    *(case.id for case in CASES[::2] if case.id not in ("cross", "dense", "mlp"))
)
def test_vectorized_map(cases):
    for function, inputs in cases():
        both = with_gradients(function, inputs)
        everyone = tuple(range(len(inputs)))
        for stacked in {everyone, *((i,) for i in everyone if len(cases()) > 1 or i == 0)}:
            items = [{i: inputs[i] * scale for i in stacked} for scale in (1, 0.9, 0.8)]

            def of_item(own, inputs=inputs, both=both):
                return both(*(own.get(i, x) for i, x in enumerate(inputs)))

            batches = {i: tf.stack([item[i] for item in items]) for i in stacked}
            mapped = tf.vectorized_map(of_item, batches, fallback_to_while_loop=False)
            for found, *expected in zip(mapped, *map(of_item, items), strict=True):
                assert_close(found, np.stack(expected), 1e-12)


@everything
@pytest.mark.quick_for(*(case.id for case in CASES[::2]))
def test_jacobian(cases):
    function, inputs = cases()[0]
    if not tf.nest.flatten(function(*inputs))[0].dtype.is_floating:
        return

    def jacobians(vectorised):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(inputs)
            value = tf.nest.flatten(function(*inputs))[0]
        return tape.jacobian(value, inputs, "zero", experimental_use_pfor=vectorised)

    traced = tf.function(lambda: jacobians(True), autograph=False).get_concrete_function()
    assert not any("While" in op_type for op_type in op_types(traced))
    for found, expected in zip(traced(), jacobians(False), strict=True):
        assert_close(found, expected, 1e-12)


@everything
@pytest.mark.quick_for(*(case.id for case in CASES[::2]))
def test_saved_model(cases, tmp_path):
    function, inputs = together(cases())
    both, module = with_gradients(function, inputs), tf.Module()
    specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]
    if len(cases()) == 1:  # A recipe may need to know its lengths.
        specs = list(map(tf.TensorSpec.from_tensor, inputs))
    module.value = tf.function(function, input_signature=specs, autograph=False)
    module.both = tf.function(both, input_signature=specs)
    tf.saved_model.save(module, tmp_path)
    loaded, expected = tf.saved_model.load(tmp_path), both(*inputs)
    assert_same_bits(loaded.both(*inputs), expected)
    for found, wanted in zip(with_gradients(loaded.value, inputs)(*inputs), expected, strict=True):
        assert_close(found, wanted, 1e-13)


@everything
@pytest.mark.quick_for(*(case.id for case in CASES[1::2]))
def test_portable(cases):
    # Some of TensorFlow's float64 ops hold float32 constants.
    for dtype, tolerance in [(tf.float64, 1e-6), (tf.float16, 2 * TOLERANCE[tf.float16])]:
        function, inputs = together(cases(dtype))
        both = tf.function(with_gradients(function, inputs))
        expected = both(*inputs)
        with gs.portable():
            traced = both.get_concrete_function(*inputs)
            eager = tf.nest.flatten(function(*inputs))
        assert not any("Gradsmith" in op_type for op_type in op_types(traced))
        for found, wanted in zip(
            [*eager, *traced(*inputs)], expected[: len(eager)] + expected, strict=True
        ):
            assert found.dtype == wanted.dtype
            assert_close(found, wanted, tolerance)
