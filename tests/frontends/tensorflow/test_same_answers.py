"""Programs on which a compiler is tempted to change the answer, each beside `tf.function`."""

import dataclasses
from typing import Any

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, gradients, ops_that_run, orders

import gradsmith as gs
from gradsmith import _native

c, nan = tf.constant, np.nan
NO, YES, PAIR = c(False), c(True), c([1.0, 2])
CONTROL = {"While", "StatelessWhile", "If", "StatelessIf"}


@dataclasses.dataclass
class Case:
    function: Any
    inputs: tuple
    # Whether all lengths are unknown when it is traced.
    is_open: bool
    # The types of the ops that must not be left to TensorFlow, or None if there need be no kernel.
    compiles: set | None


CASES = {}


def case(name, function, *inputs, is_open=False, compiles=CONTROL):
    CASES[name] = Case(function, inputs, is_open, compiles)


def noise(*shape, dtype="float32"):
    return c(np.random.default_rng(shape).normal(size=shape), dtype)


def ones(*lengths):
    return [tf.ones(n) for n in lengths]


def with_tape(function):
    return lambda *inputs: gradients(function, list(inputs))


def loop(body, state, count):
    return tf.while_loop(lambda k, _: k < count, lambda k, s: (k + 1, body(s)), (0, state))[1]


case(
    "keras's argmax takes -0 for less than 0",
    lambda x: keras.ops.argmax(x * 2, 1),
    c([[-0.0, 0, -1], [0, -0.0, 0], [-0.0, -0.0, -3]]),
    compiles={"Bitcast", "ArgMax"},
)
case("other bits", lambda x: tf.bitcast(tf.sin(x) * 0 + x, tf.int32) & 0x7F800000, noise(9))


# A value equals itself.
def far(x, y):
    return tf.reduce_sum(tf.square(x[:, None] - y[None]), -1)


def chamfer(x, y):
    d = far(x, y)
    return tf.reduce_sum(tf.reduce_min(d, 1)) + tf.reduce_sum(tf.reduce_min(d, 0))


def nearest(x, y):
    return tf.reduce_sum(tf.reduce_min(far(x, y), 1))


def assigned(x, centres):
    d = far(x, centres)
    mask = tf.cast(d == tf.reduce_min(d, 1, keepdims=True), x.dtype)
    return tf.reduce_sum(mask, 1), tf.reduce_sum(mask[..., None] * x[:, None], 0)


def among_the_best(x, y):
    scores = tf.reduce_sum(x[:, None] * y, -1)
    third = tf.math.top_k(scores, 3).values[:, 2:]
    return tf.reduce_sum(tf.cast(scores >= third, x.dtype), 1)


def sharp_softmax(x, y):
    return tf.reduce_sum(tf.nn.softmax(-1e9 * far(x, y)) * y[:, 0], 1)


for width in (3, 7, 16, 17, 32, 300):
    clouds = noise(100, width), noise(70, width)
    for f in (chamfer, nearest):
        case(f"{f.__name__}_step_{width}", with_tape(f), *clouds, compiles={"Min", "Equal"})
    for f in (assigned, among_the_best, sharp_softmax):
        case(f"{f.__name__}_{width}", f, *clouds, compiles={"Sum", "Min", "TopKV2"})
case("assigned_open", assigned, noise(100, 3), noise(70, 3), is_open=True, compiles={"Equal"})
case("assigned_float64", assigned, noise(100, 40, dtype="float64"), noise(70, 40, dtype="float64"))

# Each value has its own type.
tenths = c([0.1, 0.3, 0.7, 0.9])
case("float32_as_float64", lambda x: tf.cast(tf.floor(x * 10), "float64"), tenths)
case(
    "float32_bins",
    lambda x, v: tf.math.unsorted_segment_sum(v, tf.cast(x * 10, "int32"), 10),
    tenths,
    tf.ones(4, "float64"),
)
case("float32_overflow", lambda x: tf.cast(tf.exp(x * 100), "float64") / 1e30, PAIR)
case(
    "float32_between",
    lambda x: (x - tf.cast(tf.cast(x, "float32"), x.dtype)) * 1e9,
    noise(20, dtype="float64"),
    compiles={"Cast"},
)
case("half_overflow", lambda x: tf.math.is_finite(x * 1024), c([100.0], "float16"))
case("half_floor", lambda x: tf.floor(tf.cos(x)) * 2, c([0.01], "float16"))
case("bfloat16_sum", lambda x: tf.cast(x + 256 - 256, "float32"), c([0.9, 1.1, 3], "bfloat16"))
case("integer_through_half", lambda k: tf.cast(tf.cast(k, "float16"), "int32") + 1, c([2049]))
case("loop_int32_wrap", lambda h: loop(lambda h: h + 0x61C88647, h, 4), c(0))
case("loop_int64_wrap", lambda h, n: loop(lambda h: h + 2**62, h, n), c(1, "int64"), c(5))
case("counter_near_the_end", lambda h: loop(lambda h: h + 1, h, 4), c(2**31 - 2))
case("bound_wraps", lambda x, n: loop(tf.sin, x, n + 1), PAIR, c(2**31 - 1))
case(
    "counter_jumps_its_bound",
    lambda h, n: tf.while_loop(lambda h: h < n, lambda h: [h + 4], [h], maximum_iterations=9),
    c(2**31 - 6),
    c(2**31 - 1),
)
for name, length in {
    "length_wrap": lambda n: n * 10**9,
    "length_wrap_divided": lambda n: n * 10**9 // 7 % 1000,
    "length_wrap_widened": lambda n: tf.cast(n * 10**9, "int64") * 2**40,
}.items():
    case(
        name,
        lambda x, length=length: x * tf.cast(length(tf.shape(x)[0]), x.dtype) + 1,
        *ones(3),
        is_open=True,
    )


# Nothing runs that the program would not run.
@tf.custom_gradient
def clip(x):
    return tf.identity(x), lambda g: tf.clip_by_value(g, -1.0, 1.0)


@tf.custom_gradient
def root(x):
    y = tf.sqrt(x)
    return y, lambda g: g * 0.5 / y


@tf.custom_gradient
def plus1(x):
    return tf.identity(x), lambda g: g + 1.0


def choice(yes, no):
    return lambda p, *x: tf.cond(p, lambda: yes(*x), lambda: no(*x))


def costly(x):
    return sum(tf.math.lgamma(x * x + i) for i in range(1, 7))


def differences(x):
    n = tf.shape(x)[0]
    rows = tf.TensorArray(x.dtype, n, element_shape=[])
    step = lambda i, rows: (i + 1, rows.write(i, x[i + 2] - x[i]))  # noqa: E731
    return tf.while_loop(lambda i, _: i < n - 2, step, (0, rows))[1].stack()


def of_masks(x):
    up, down = tf.boolean_mask(x, x > 0), tf.boolean_mask(x, x < 0)
    return tf.reduce_sum(tf.cond(tf.reduce_sum(x) > 0, lambda: up * 2, lambda: down * 3))


def sometimes_costly(x):
    def step(i, h):
        return i + 1, tf.cond(i % 2 == 1, lambda: tf.sin(costly(h)), lambda: h / 2)

    return tf.while_loop(lambda i, _: i < 3, step, (0, x))[1]


case("cond_custom_nan", choice(lambda x: root(x) * 2, lambda x: x * 3), NO, c([-1.0, 2]))
case("cond_custom_offset", choice(lambda x: plus1(x) * 2, lambda x: x * 3), NO, PAIR)
case(
    "cond_matmul_nan",
    choice(lambda x, m: tf.math.log(x) @ m, lambda x, m: x @ m),
    *(NO, -tf.ones([4, 8]), tf.ones([8, 8])),
)
case("cond_cumprod_nan", choice(lambda x: tf.math.cumprod(tf.sqrt(x)), tf.sin), NO, -tf.ones(20))
case("cond_of_masks", of_masks, c([9.0, -1, -2, -3]), compiles=None)
case("cond_on_a_vector", choice(tf.sin, tf.cos), c([True, False]), PAIR, compiles=None)
for name, taken in (("not_taken", NO), ("taken", YES)):
    case(f"costly_{name}", choice(costly, tf.negative), taken, noise(5000), compiles=None)
case("costly_in_a_loop", sometimes_costly, noise(5000, dtype="float64"))
for n in (1, 2, 3):
    for name, function in {
        "cond_lengths": choice(lambda x, y: x * 2 + 1, lambda x, y: y * 3),
        "cond_untaken_shapes": choice(lambda x, y: x * 2 + y, lambda x, y: x * 3),
        "cond_untaken_index": choice(lambda x, y: x * y[2], lambda x, y: x * 3),
        "loop_state_grows": lambda _, x, y: loop(lambda s: s * 2 + x, y, 3),
        "loop_state_is_replaced": lambda _, x, y: loop(lambda s: x * tf.reduce_sum(s), y, 2),
        "loop_of_no_steps": lambda p, x, y: loop(lambda s: s * 2 + x, y, tf.cast(p, "int32")),
        "cond_in_a_loop": lambda p, x, y: loop(
            lambda s: s + tf.reduce_sum(tf.cond(p, lambda: x * s, lambda: y * s)), c(1.0), 2
        ),
        "equal": lambda _, x, y: x * 2 == y,
    }.items():
        case(f"{name}_{n}", function, NO, *ones(3, n), is_open=True, compiles=None)
    case(f"tensor_array_{n}", differences, noise(n), is_open=True)
case("short_slice", lambda x: x - tf.reduce_mean(x[:5] * 2), noise(3), is_open=True)
case(
    "length_of_a_broadcast",
    lambda x, y: tf.reshape(tf.sin(x * y), [tf.shape(y)[0], -1]) * 2,
    *ones(3, 1),
    is_open=True,
)
for name, body in {
    "quotient": lambda s, x, n: s + x * tf.cast(100 // n, x.dtype),
    "index": lambda s, x, n: s + tf.gather(x, n + 9),
    "product": lambda s, x, n: s + (tf.math.log(-x)[:, None] @ x[None])[0],
    "custom_gradient": lambda s, x, n: s + root(x),
}.items():
    case(f"no_steps_{name}", lambda x, n, f=body: loop(lambda s: f(s, x, n), x, n), *ones(3), c(0))

# A custom gradient is a call.
case("custom_gradient_merged", lambda x: clip(x) * 3 + clip(x) * 3, PAIR, compiles={"IdentityN"})
CLIPPING_LOOPS = {
    "custom_gradient_hoisted": lambda v: tf.foldl(lambda s, r: s + clip(v) * r, tf.ones([6, 2])),
    "custom_gradient_nested": lambda v: loop(lambda s: loop(lambda t: t + clip(v), s, 2), v, 3),
    "equal_loops": lambda v: sum(loop(lambda s: clip(s) * 3, v, 2) for _ in "ab"),
}
for name, function in CLIPPING_LOOPS.items():
    case(name, function, PAIR, compiles=None)
case("custom_gradient_mapped", lambda v: tf.map_fn(lambda r: clip(v) * r, tf.ones([6, 2])), PAIR)
case(
    "equal_choices",
    lambda p, v: sum(tf.cond(p, lambda: clip(v) * 3, lambda: v) for _ in "ab"),
    YES,
    PAIR,
)

# TensorFlow's edges and errors.
case("euclidean_norm_at_0", lambda x: tf.math.reduce_euclidean_norm(x * 2), tf.zeros(2))
case("argmax_nan", lambda x: (tf.argmax(x * 2), tf.argmin(x * 2)), c([1, nan, 3]))
case(
    "argmin_of_pairs_with_nans",
    lambda x, y: [f(far(x, y), axis) for f in (tf.argmin, tf.argmax) for axis in (0, 1)],
    *(tf.tensor_scatter_nd_update(noise(n, 3), [[n // 3, 1]], [nan]) for n in (70, 45)),
    compiles={"ArgMin", "ArgMax"},
)
case("top_k_nan", lambda x: tf.math.top_k(x * 2, 2).indices, c([2, 5, nan]))
case("relu_gradient_at_nan", lambda x: tf.nn.relu(x * 2), c([nan]))
case("floormod_gradient", lambda y: (1.0 % y) * y**0, c([0.1]))
case("slogdet_singular", lambda a: tf.linalg.slogdet(a)[1], c([[0.0, 0], [0, 1]]))
case("product_underflows", lambda x: tf.reduce_prod(x * 1.0) * 1e30, c([1e-25, 1e-20] + [1.0] * 18))
case("negative_zero", lambda x: 1 / tf.nn.relu(tf.math.ceil(x)), tf.fill([16], -0.25))
for name, function in {
    "gather_nd": lambda x, i: tf.gather_nd(x * 2, i, bad_indices_policy="IGNORE"),
    "scatter_nd": lambda x, i: tf.scatter_nd(i, x * 2, [3], bad_indices_policy="IGNORE"),
    "tensor_scatter": lambda x, i: tf.tensor_scatter_nd_add(
        x, i, x * 2, bad_indices_policy="IGNORE"
    ),
}.items():
    case(f"{name}_ignore", function, PAIR, c([[0], [5]]), compiles=None)
case("bias_too_short", lambda a, b: tf.nn.bias_add(a * 2, b), *ones([1, 3], 1), is_open=True)
case(
    "select_too_short", lambda a, b: tf.compat.v1.where(a > 0, a * 2, b), *ones(3, 1), is_open=True
)
case("band_too_wide", lambda a: tf.linalg.band_part(a * 2, 5, 0), *ones([2, 2]), is_open=True)
case("eigh_of_nan", lambda a: tf.linalg.eigh(a)[0], c([[[nan, 0], [0, 1.0]]]))
case(
    "bad_label_with_gradient_only",
    with_tape(lambda z: tf.nn.sparse_softmax_cross_entropy_with_logits([0, 7], z * 2)),
    *ones([2, 3]),
)

# A tape gives a loop that is left some inputs that come after it in the graph.
case(
    "random_loop",
    with_tape(
        lambda x: tf.sin(loop(lambda x: x * tf.random.stateless_gamma([4], [1, 2], 3.0), x, 3)) * x
    ),
    *ones(4),
    compiles={"Cos"},
)
case(
    "indices_sliced_from_one_tensor",
    lambda a, b, pair: tf.sin(
        tf.concat([keras.ops.take(a * 2, pair[:, 0], 0), keras.ops.take(b * 2, pair[:, 1], 0)], 1)
    ),
    *(noise(100, 32), noise(90, 32), c(np.arange(128).reshape(64, 2) % 90)),
    compiles={"GatherV2"},
)


def outcome(function, inputs):
    reals = [x for x in inputs if x.dtype.is_floating]
    try:
        with tf.GradientTape() as tape:
            tape.watch(reals)
            results = tf.nest.flatten(function(*inputs))
        first = results[0]
        return results, tape.gradient(first, reals) if first.dtype.is_floating and reals else []
    except tf.errors.InvalidArgumentError:
        return None


def assert_same(name):
    function, inputs, is_open, compiles = vars(CASES[name]).values()
    signature = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]
    stock = tf.function(function, signature if is_open else None, autograph=False)
    ours = gs.accelerate(stock)
    if "_step_" in name or "sharp" in name:  # Their gradients are results, or mean nothing.
        found, expected = ([tf.nest.flatten(f(*inputs))] for f in (ours, stock))
    else:
        found, expected = outcome(ours, inputs), outcome(stock, inputs)
    assert (found is None) == (expected is None)
    assert_as_tensorflow(found or (), expected or (), 2e-5)
    if compiles is not None:
        ops = ops_that_run(ours.get_concrete_function(*inputs))
        assert "GradsmithKernel" in ops and not compiles & ops.keys()


@pytest.mark.parametrize("name", CASES)
def test_before_the_schedule(name, without_compiler):
    assert_same(name)


# Those whose answer the schedule or the generated code decides.
_OF_NATIVE_CODE = [
    "chamfer_step_3",
    "nearest_step_17",
    "assigned_32",
    "among_the_best_7",
    "sharp_softmax_300",
]
_OF_NATIVE_CODE += [
    "float32_bins",
    "float32_overflow",
    "half_floor",
    "half_overflow",
    "bfloat16_sum",
]
_OF_NATIVE_CODE += [
    "loop_int32_wrap",
    "costly_in_a_loop",
    "eigh_of_nan",
    "indices_sliced_from_one_tensor",
]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_for(*_OF_NATIVE_CODE)
@pytest.mark.quick_for(_native.current_backend(), "emulator")
def test_as_native_code(name, backend):
    assert_same(name)


def test_a_costly_branch_runs_only_if_it_is_taken():
    x = noise(5000)
    outside = gs.explain(choice(costly, tf.negative), NO, x)
    assert "1 kernel" in outside and "If has a branch that takes too long" in outside
    kernel = gs.kernel(choice(costly, tf.negative))
    np.testing.assert_array_equal(kernel(NO, x), -x)
    before, _, after = kernel.source("loops").partition("repeat")
    assert "Lgamma" not in before and "Lgamma" not in after.partition("\n\n")[2]
    assert "Lgamma" in after


@pytest.mark.parametrize("name", CLIPPING_LOOPS)
def test_a_kernel_calls_a_custom_gradient_in_each_step(name, without_compiler):
    function = CLIPPING_LOOPS[name]
    found, expected = (orders(f, [PAIR], count=1) for f in (gs.kernel(function), function))
    assert_as_tensorflow(found, expected, 1e-6)


def test_a_kernel_refuses_the_second_order_of_a_loop_that_clips(without_compiler):
    kernel = gs.kernel(lambda v: loop(lambda s: tf.sin(clip(s)), v, 3))
    with pytest.raises(ValueError, match="custom gradient that may not be linear"):
        orders(kernel, [PAIR])


@pytest.mark.parametrize("rule", [clip, plus1])
@pytest.mark.parametrize("compiled", [gs.accelerate, gs.kernel])
def test_a_custom_gradient_meets_the_sum_of_all_orders(rule, compiled, without_compiler):
    def penalised(function):
        def loss(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x)
            return y + tf.square(tape.gradient(y, x))

        return loss

    def function(x):
        return 3 * tf.sin(rule(tf.sin(rule(x)) * 2))

    x = noise(50, dtype="float64")
    expected = orders(penalised(function), [x])
    assert_as_tensorflow(orders(penalised(compiled(function)), [x]), expected, 1e-12)
    whole = gs.accelerate(penalised(compiled(function)), strict=True)
    assert_as_tensorflow(orders(whole, [x]), expected, 1e-12)


def test_a_captured_complex_tensor_keeps_its_gradient():
    z = c([3 + 4j, 1 + 0j], "complex64")
    fast = gs.accelerate(lambda: tf.square(tf.abs(z)) * 2)
    np.testing.assert_allclose(gradients(lambda _: fast(), [z])[0], 4 * z, rtol=1e-6)


@pytest.mark.parametrize(
    "rows, is_sparse",
    [
        (lambda table, i: tf.gather(table, i), True),
        (lambda table, i: tf.gather(tf.cast(tf.identity(table), "float64"), i), True),
        (lambda table, i: tf.gather_nd(tf.identity(table), i[:, None]), True),
        (
            lambda table, i: tf.cond(
                i[0] > 0, lambda: tf.gather(table + 0, i), lambda: tf.ones([2, 4])
            ),
            True,
        ),
        (
            lambda table, i: tf.cond(
                i[0] > 0, lambda: tf.gather(table, i), lambda: tf.ones([2, 4])
            ),
            True,
        ),
        (lambda table, i: tf.gather(tf.identity(table), i) + tf.reduce_sum(table), False),
        (lambda table, i: tf.gather(2 * table, i), False),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("wrap", [tf.constant, tf.Variable])
def test_a_gradient_is_sparse_where_tensorflows_is(rows, is_sparse, wrap, without_compiler):
    table, picks = wrap(noise(1000, 4)), c([1, 2])
    functions = [f(lambda *x: tf.sin(rows(*x)) * 2) for f in (gs.accelerate, tf.function)]
    found, expected = (gradients(lambda x, f=f: f(x, picks), [table])[0] for f in functions)
    assert (
        isinstance(found, tf.IndexedSlices) == isinstance(expected, tf.IndexedSlices) == is_sparse
    )
    assert_as_tensorflow([[found]], [[expected]], 1e-6)
    assert "GradsmithKernel" in ops_that_run(functions[0].get_concrete_function(table, picks))


def test_an_embedding_keeps_its_sparse_gradient():
    layers = [
        keras.layers.Embedding(1000, 4),
        keras.layers.Activation("softsign"),
        keras.layers.GlobalAveragePooling1D(),
    ]
    model = gs.accelerate(keras.Sequential([keras.Input((2,), dtype="int32"), *layers]))

    @tf.function
    def step(i):
        with tf.GradientTape() as tape:
            y = model(i)
        return tape.gradient(y, model.trainable_variables)[0]

    assert isinstance(step(c([[1, 2]])), tf.IndexedSlices)


def test_a_step_with_a_wide_lstm(without_compiler):
    lstm, x = keras.layers.LSTM(32), noise(4, 10, 8)
    lstm.build((None, 10, 8))
    step = with_tape(lambda x: tf.sin(lstm(x)) * 2)
    assert_as_tensorflow([gs.accelerate(step)(x)], [step(x)], 1e-5)


@pytest.mark.parametrize(
    "values, expected",
    [
        (lambda a: tf.linalg.eigvalsh((a + tf.transpose(a)) / 2), [[0, 1], [1, 0]]),
        (lambda a: tf.linalg.svd(a, compute_uv=False), [[0, 2], [0, 0]]),
    ],
    ids=["eigh", "svd"],
)
@pytest.mark.parametrize("scale", [2, 0])
def test_second_derivatives_at_repeated_values(values, expected, scale, device):
    f = gs.accelerate(lambda a: tf.reduce_sum(tf.square(values(a))))
    (found,) = gradients(lambda a: gradients(f, [a])[0][0, 1], [scale * tf.eye(2, dtype="float64")])
    np.testing.assert_allclose(found, expected, atol=1e-14)


@pytest.mark.parametrize("function", [tf.sigmoid, tf.tanh])
def test_activations_keep_their_digits_and_take_their_slopes_from_their_results(function):
    sizes = np.concatenate([np.geomspace(1e-30, 86, 20_000), [0, 89, 1e30, np.inf, np.nan]])
    x = tf.constant(np.concatenate([sizes, -sizes]), tf.float32)
    fast = gs.accelerate(lambda x: function(x * 1) * 1, strict=True)
    exact = function(tf.cast(x, tf.float64))
    np.testing.assert_allclose(y := fast(x), exact, rtol=3e-7, atol=1.2e-38)
    (slope,) = gradients(fast, [x], [tf.ones_like(x)])
    np.testing.assert_allclose(slope, 1 - y * y if function is tf.tanh else y * (1 - y), atol=1e-7)
    assert not np.any(slope[x > 20])
