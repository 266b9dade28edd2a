"""Every entry of the table, in each type and with each attribute, on edge values and lengths."""

import re

import numpy as np
import pytest
import tensorflow as tf
from support import as_float64, random_like
from table_cases import ANY_TYPE, CASES, UNLISTED, N
from tensorflow.python.framework import op_def_registry

import gradsmith as gs
from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._compiler.frontends.tensorflow.partition import Survey
from gradsmith._compiler.graph.ir import DTYPES
from gradsmith._tf import graphs

LENGTH = 96
# TensorFlow holds some constants, such as SELU's, in float32, and adds 16-bit terms one by one.
TOLERANCE = {"float16": 1e-2, "bfloat16": 8e-2, "float32": 2e-5, "float64": 1e-7}
# These round once, so a 16-bit result has TensorFlow's own bits.
EXACT = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "Square", "Sqrt", "Cast", "Floor", "BiasAdd"}
# TensorFlow's own sign of a zero depends on where it lies in a vector, or on the order of a sum.
ANY_ZERO = re.compile(
    "Max|Min|Clip|Relu|Sum$|Mean|Cumsum|AddN|L2Loss|Einsum|Scatter|MatMul|Grad"
    "|AvgPool|Conv|Matrix|Cholesky|Svd|Eig|Qr|BesselI1e|Erfinv"
)
# TensorFlow has NaN for erf(inf) in float64, and for a class with the label 0 and the logit -inf.
LOSES_NUMBERS = {"Erf", "SoftmaxCrossEntropyWithLogits"}
# Its slope at -0 has the wrong sign, and its partial products overflow in 16 bits.
OTHER_INFINITIES = {"Rsqrt", "Pow", "Prod"}
# At -inf these are NaN, and TensorFlow has a slope for that.
SLOPES_OF_NAN = {"Digamma", "Pow"}
# TensorFlow takes its result for a constant.
NO_SLOPE = {"ResizeBilinearGrad"}
# For an empty batch, TensorFlow returns memory that it has not written.
NEVER_EMPTY = {"DepthwiseConv2dNativeBackpropFilter"}
# Given a NaN, these sort or factor in whatever way their loops happen to.
NO_NAN = ("TopK", "Bound", "Svd", "Eig", "Qr", "Cholesky", "Solve", "Inverse", "Determinant")
NO_KERNEL = tf.errors.NotFoundError, tf.errors.UnimplementedError


def outcome(function, inputs, has_gradients=False):
    """Its results and any gradients, or None if it refuses the inputs."""
    try:
        with tf.GradientTape() as tape:
            tape.watch(reals := [x for x in inputs if x.dtype.is_floating and has_gradients])
            results = tf.nest.flatten(function(*inputs))
        seeded = [y for y in results if y.dtype.is_floating]
        if not (reals and seeded):
            return results, []
        return results, tape.gradient(seeded, reals, list(map(random_like, seeded)), "zero")
    except tf.errors.InvalidArgumentError:
        return None


def comparable(case):
    """The same, without what is anybody's choice, as the sign of an eigenvector is."""
    if (
        case.op == "Pow" and len(case.inputs) == 1
    ):  # In a graph, TensorFlow takes `x ** 0.5` for a square root.
        return tf.function(case.__call__, autograph=False)
    if case.op not in ("Svd", "SelfAdjointEigV2"):
        return case
    count = 1 if False in case.given.values() else None
    return lambda *inputs: [y * y for y in case(*inputs)[:count]]


def assert_same(case, inputs, found, expected):
    assert (found is None) == (expected is None), (
        f"refused by {'TensorFlow' if found else 'us'} alone"
    )
    for order, pair in enumerate(zip(found or (), expected or (), strict=True)):
        for ours, stock in zip(*pair, strict=True):
            ours, stock = map(tf.convert_to_tensor, (ours, stock))
            assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape)
            is_wrong = ~is_same(case, order, ours, stock)
            is_wrong &= not (order and case.op in NO_SLOPE)
            if order and case.op in SLOPES_OF_NAN:
                is_wrong &= np.asarray(inputs[0]) != -np.inf
            columns = [x.numpy()[is_wrong] for x in (*inputs, ours, stock) if x.shape == ours.shape]
            rows = sorted({" ".join(map(str, row)) for row in zip(*columns, strict=True)})
            assert not rows, f"order {order}; the inputs, ours and TensorFlow's: {rows[:8]}"


def is_same(case, order, ours, stock):
    if not stock.dtype.is_floating:
        return np.asarray(ours == stock)
    tolerance = 0 if case.op in EXACT and not order else TOLERANCE[stock.dtype.name]
    ours, stock = as_float64(ours), as_float64(stock)
    if case.op == "Softmax":  # Eigen's row is all NaN, where oneDNN's has zeros beside one.
        stock = np.where(np.isnan(stock).any(-1, keepdims=True), np.nan, stock)
    scale = np.abs(stock[np.isfinite(stock)]).max(initial=1)
    is_close = np.isclose(ours, stock, tolerance, tolerance * scale, equal_nan=True)
    if order or "Grad" in case.op or case.op in LOSES_NUMBERS:
        # Our rules may find the number that its NaN hides.
        is_close |= np.isnan(stock)
    if order and case.op in OTHER_INFINITIES:
        is_close |= np.isinf(stock) & ~np.isnan(ours)
    if order or "Grad" in case.op:
        return is_close
    has_other_sign = (ours == 0) & (stock == 0) & (np.signbit(ours) != np.signbit(stock))
    return is_close & ~(has_other_sign & (not ANY_ZERO.search(case.op)))


def drawn(case, dtype, has_edges=False, lengths=None):
    random = np.random.default_rng(0)
    has_edges &= not (dtype.is_floating and any(word in case.op for word in NO_NAN))
    pairs = zip(case.inputs, lengths or [LENGTH] * len(case.inputs), strict=True)
    return [x.draw(dtype, length, random, has_edges) for x, length in pairs]


def surveyed(case, specs):
    graph = tf.function(case.__call__, autograph=False).get_concrete_function(*specs).graph
    ops = [op for op in graph.get_operations() if op.type == case.op]
    return ops, Survey(graph, weighs_costs=False)


def is_compiled(case, specs):
    _, survey = surveyed(case, specs)
    return not any(why.is_lack for why in survey.left.values())


def runnable(dtype):
    """The cases for which TensorFlow has a kernel of this type, and whether it has a gradient."""
    for case in (case for case in CASES if dtype in case.types):
        try:
            case(*drawn(case, dtype))
        except NO_KERNEL:
            continue
        except tf.errors.InvalidArgumentError as error:
            # It has no such kernel, or it takes this layout or dilation only on a GPU.
            assert re.search("Value for attr|ND?HWC|not implemented|dilat", str(error)), case
            continue
        try:
            yield case, bool(outcome(comparable(case), drawn(case, dtype), True))
        except (LookupError, TypeError, NotImplementedError, *NO_KERNEL):
            yield case, False


def as_kernel(function):
    """It is one op or an error, so nothing can be left to TensorFlow."""
    return gs.kernel(lambda *inputs: function(*map(tf.identity, inputs)))


def test_every_entry_has_a_case_with_each_attribute_off_its_default():
    met = {"GradsmithKernel": {"graph", "label", "unread"}}
    for case in CASES:
        dtype = tf.float32 if tf.float32 in case.types else case.types[0]
        ops, survey = surveyed(case, drawn(case, dtype))
        met.setdefault(case.op, set()).update(graphs.attributes_off_default(ops[0]))
        assert (ops[0] in survey.left) == case.is_left or dtype != tf.float32, case
    for name in TABLE.keys() - UNLISTED:
        definition = op_def_registry.get(name)
        kinds = ("bool", "string", "float", "int", "shape", "list(int)")
        named = {x.name for x in definition.attr if x.type in kinds} - {
            "N",
            "num",
            "num_split",
            "skip",
        }
        assert named <= met[name], name


@pytest.mark.parametrize(
    "dtype", [x for x in ANY_TYPE if x.real_dtype.name not in DTYPES], ids=lambda x: x.name
)
@pytest.mark.quick_for("uint8")
def test_other_types_stay_tensorflows(dtype):
    for case in (x for x in CASES if dtype in x.types and not all(y.dtype for y in x.inputs)):
        ops, survey = surveyed(case, drawn(case, dtype))
        assert ops[0] in survey.left, case


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("of", ["tensorflow", "gradsmith"])
@pytest.mark.quick_for("tensorflow")
@pytest.mark.quick_for("float32", "int32", "bool")
@pytest.mark.first
def test_values_and_gradients_at_the_edges(dtype, of, subtests):
    dtype = tf.as_dtype(dtype)
    cases = [
        (case, has_gradients)
        for case, has_gradients in runnable(dtype)
        if case.op.startswith("Gradsmith") == (of == "gradsmith")
        and is_compiled(case, drawn(case, dtype))
    ]
    for start in range(0, len(cases), 24):
        group = cases[start : start + 24]

        def together(*inputs, group=group):
            rest = iter(inputs)
            return [comparable(case)(*(next(rest) for _ in case.inputs)) for case, _ in group]

        kernel = as_kernel(together)
        for has_edges in (False, True):
            inputs = [drawn(case, dtype, has_edges) for case, _ in group]
            for (case, has_gradients), own, found in zip(
                group, inputs, _each(kernel, group, inputs), strict=True
            ):
                with subtests.test(f"{case}, edges: {has_edges}"):
                    assert_same(case, own, found, outcome(comparable(case), own, has_gradients))


def _each(kernel, group, inputs):
    """The outcome of each case, from one call and one gradient."""
    sources = [
        [x for x in own if x.dtype.is_floating and has]
        for own, (_, has) in zip(inputs, group, strict=True)
    ]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = list(map(tf.nest.flatten, kernel(*tf.nest.flatten(inputs))))
    seeded = [
        [y for y in own if y.dtype.is_floating and x]
        for own, x in zip(results, sources, strict=True)
    ]
    if not (flat := tf.nest.flatten(seeded)):
        return [(own, []) for own in results]
    slopes = tape.gradient(flat, sources, list(map(random_like, flat)), "zero")
    return [(y, x * bool(any_)) for y, x, any_ in zip(results, slopes, seeded, strict=True)]


@pytest.mark.parametrize("part", range(4))
@pytest.mark.quick_for("0")
@pytest.mark.full
def test_unknown_lengths_that_are_empty_or_differ(part, without_compiler, subtests):
    cases = [*runnable(tf.float32), *runnable(tf.bool)]
    for case, _ in {id(x[0]): x for x in reversed(cases)}.values():
        if CASES.index(case) % 4 != part:
            continue
        dtype = tf.float32 if tf.float32 in case.types else tf.bool
        specs = [tf.TensorSpec(x.shape, x.dtype or dtype) for x in case.inputs]
        varied = [i for i, x in enumerate(case.inputs) if N in x.shape]
        # `accelerate` leaves a comparison that takes any shapes, where a kernel cannot.
        if not varied or "incompatible_shape_error" in case.given or not is_compiled(case, specs):
            continue
        ours = tf.function(as_kernel(comparable(case)), specs)
        trials = [[n] * len(specs) for n in (0, 1, 4) if n or case.op not in NEVER_EMPTY]
        trials += [
            [n if i == odd else 4 for i in range(len(specs))]
            for odd in varied[: len(varied) * (len(varied) > 1)]
            for n in (1, 3)
        ]
        for lengths in trials:
            inputs = drawn(case, dtype, lengths=lengths)
            with subtests.test(f"{case}, lengths {lengths}"):
                assert_same(case, inputs, outcome(ours, inputs), outcome(comparable(case), inputs))
