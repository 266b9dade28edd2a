"""Random numbers in kernels are TensorFlow's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, ops_that_run, orders

import gradsmith as gs

SEED = tf.constant([-3, 2**31 - 1])


def draws_left(function, *inputs):
    ops = ops_that_run(function.get_concrete_function(*inputs))
    return [name for name in ops if name.startswith("StatelessRandom") or "While" in name]


def noisy(x, seed):
    seeds = tf.random.split(seed, 3)
    counts = tf.random.stateless_uniform(tf.shape(x), seeds[0], 1, 7, tf.int32)
    kept = tf.nn.experimental.stateless_dropout(x, 0.3, seeds[1])
    noise = tf.random.stateless_normal(tf.shape(x), seeds[2], dtype=x.dtype)
    return tf.sin(kept + noise) * tf.cast(counts, x.dtype)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float64", 1e-12)])
def test_draws_of_any_shape_with_their_gradients(dtype, tolerance, device):
    signature = [tf.TensorSpec([None, None], dtype), tf.TensorSpec([2], tf.int32)]
    fast = gs.accelerate(noisy, input_signature=signature, strict=True)
    assert not draws_left(fast)
    for shape in [(23, 19), (2, 51), (0, 5)]:
        inputs = [tf.constant(np.random.default_rng(0).normal(size=shape), dtype), SEED]
        assert_as_tensorflow(*(orders(f, inputs, count=1) for f in (fast, noisy)), tolerance)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.quick_for("float32")
def test_draws_whose_rows_hold_whole_blocks(dtype, tolerance, device):
    signature = [tf.TensorSpec([None, 36], dtype), tf.TensorSpec([2], tf.int32)]
    fast = gs.accelerate(noisy, input_signature=signature, strict=True)
    assert not draws_left(fast)
    for rows in 23, 0:
        inputs = [tf.constant(np.random.default_rng(0).normal(size=(rows, 36)), dtype), SEED]
        assert_as_tensorflow(*(orders(f, inputs, count=1) for f in (fast, noisy)), tolerance)


def test_draws_whose_blocks_run_on_from_row_to_row():
    fast = gs.accelerate(noisy, strict=True)
    inputs = [tf.constant(np.random.default_rng(0).normal(size=(6, 19, 18)), "float32"), SEED]
    assert not draws_left(fast, *inputs)
    assert_as_tensorflow(*(orders(f, inputs, count=1) for f in (fast, noisy)), 2e-5)


@pytest.mark.parametrize("portable", [False, True])
def test_a_counter_carries_into_its_upper_half(portable):
    def bits(state):
        counter, key = (tf.bitcast(part, tf.uint64) for part in (state[:2], state[2:]))
        options = {"shape": [40], "key": key, "counter": counter, "alg": 1, "dtype": tf.int64}
        return tf.raw_ops.StatelessRandomUniformFullIntV2(**options)

    kernel = gs.kernel(bits)
    for low in (-5, 2**32 - 5, 2**63 - 5):
        state = tf.constant([low, 2**32 - 1, -(2**62) + 12345], tf.int64)
        with gs.portable() if portable else tf.device("CPU"):
            np.testing.assert_array_equal(kernel(state), bits(state))


def test_generators_go_on_as_in_tensorflow():
    def outcome(wrap):
        generator, dropout = tf.random.Generator.from_seed(5), keras.layers.Dropout(0.4, seed=6)

        @wrap
        def step(x):
            return dropout(x + generator.normal([33, 5]), training=True) * generator.uniform([5])

        found = [step(tf.ones([33, 5])) for _ in range(4)]
        return step, [found, [generator.state.read_value()]]

    (fast, found), (_, expected) = outcome(gs.accelerate), outcome(tf.function)
    assert not draws_left(fast, tf.ones([33, 5]))
    assert_as_tensorflow(found, expected, 1e-5)


def walk(scale, seed):
    def step(i, x):
        noise = tf.random.stateless_normal([2, 301], [seed[0], i], dtype=x.dtype)
        return i + 1, tf.tanh(x) + scale * noise[0] * tf.sin(noise[1])

    start = 0, tf.zeros(301, scale.dtype)
    return tf.while_loop(lambda i, _: i < 9, step, start, maximum_iterations=9)[1]


def test_a_loop_that_draws_is_one_kernel():
    fast, inputs = gs.accelerate(walk, strict=True), [tf.constant(0.7, tf.float64), SEED]
    assert not draws_left(fast, *inputs)
    assert_as_tensorflow(*(orders(f, inputs, count=1) for f in (fast, tf.function(walk))), 1e-11)


@pytest.mark.full
def test_under_xla_the_numbers_are_xlas():
    x, fast = tf.ones([9, 4]), gs.accelerate(noisy)
    expected = tf.function(noisy, jit_compile=True)(x, SEED)
    assert not np.allclose(fast(x, SEED), expected, atol=0.1)
    for path in (gs.accelerate(noisy), tf.function(lambda *x: fast(*x))):
        found = gs.accelerate(path, jit_compile=True)(x, SEED)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    found = tf.function(lambda *x: fast(*x), jit_compile=True)(x, SEED)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float64", 1e-11)])
def test_draws_that_take_any_number_of_tries(dtype, tolerance, device):
    def drawn(x, seed):
        shape = [7, tf.size(x)]
        counts = [
            tf.random.stateless_poisson(shape, seed, 2 * x, tf.int64),
            tf.random.stateless_binomial(shape, seed, tf.round(3 * x), x - tf.floor(x)),
            tf.random.stateless_binomial(shape, seed, tf.constant(90, dtype), 1 / (1 + x), dtype),
        ]
        return [tf.random.stateless_gamma(shape, seed, x, dtype=dtype) / x, *counts]

    signature = [tf.TensorSpec([None], dtype), tf.TensorSpec([2], tf.int32)]
    fast = gs.accelerate(drawn, input_signature=signature, strict=True)
    assert not draws_left(fast)
    for length in 91, 0:
        inputs = [tf.constant(np.geomspace(0.1, 1100, length), dtype), SEED]
        assert_as_tensorflow([fast(*inputs)], [drawn(*inputs)], tolerance)


def test_the_gradient_of_a_gamma_draw(device):
    def drawn(alpha):
        return tf.sqrt(tf.random.stateless_gamma([9, 40], SEED, alpha, dtype=alpha.dtype))

    inputs = [tf.constant(np.geomspace(0.1, 300, 40))]
    fast = gs.accelerate(drawn, strict=True)
    assert_as_tensorflow(*(orders(f, inputs, count=1) for f in (fast, drawn)), 1e-9)


def test_a_chain_of_gamma_and_poisson_draws_is_one_kernel():
    def chain(rates, seed):
        def step(rates, i):
            counts = tf.random.stateless_poisson([20], [seed[0], i], rates, rates.dtype)
            return tf.random.stateless_gamma([20], [seed[1], i], counts + 2, dtype=rates.dtype)

        each = tf.map_fn(lambda i: step(rates, i), tf.range(5), fn_output_signature=rates.dtype)
        return tf.scan(step, tf.range(30), rates), each

    fast, inputs = gs.accelerate(chain, strict=True), [tf.range(20, dtype=tf.float64), SEED]
    assert not draws_left(fast, *inputs)
    assert_as_tensorflow([fast(*inputs)], [tf.function(chain)(*inputs)], 1e-11)


def test_unseeded_draws_by_tries_in_a_loop_have_their_moments():
    @gs.accelerate(strict=True)
    def samples():
        def step(*_):
            return tf.random.gamma([2], [3.0, 0.5]), tf.random.poisson([2], [2.0, 40.0])

        return tf.scan(step, tf.range(20_000), (tf.zeros([2, 2]), tf.zeros([2, 2])))

    tf.random.set_seed(None)
    assert not draws_left(samples)
    for found, means in zip(samples(), ([3, 0.5], [2, 40]), strict=True):
        np.testing.assert_allclose(tf.nn.moments(found, [0, 1]), [means, means], rtol=0.1)
        assert abs(np.corrcoef(found[1:, 0, 0], found[:-1, 1, 0])[0, 1]) < 0.05


def test_distributions_take_the_sampler_that_grappler_would_select():
    distributions = pytest.importorskip("tensorflow_probability").distributions

    def drawn(x):
        kinds = (
            distributions.Beta(x, 2),
            distributions.Poisson(3 * x),
            distributions.Binomial(30, x / 9),
        )
        return [x * kind.sample(5, seed=SEED) for kind in kinds]

    fast, x = gs.accelerate(drawn, strict=True), tf.constant(np.linspace(0.4, 8, 20))
    assert not draws_left(fast, x)
    assert_as_tensorflow([fast(x)], [tf.function(drawn)(x)], 1e-11)


def test_a_function_whose_stand_ins_are_not_known_is_left_to_grappler():
    names = {"api_implements": "doubling"}
    default = tf.function(lambda x: x + x, experimental_attributes=names)
    on_cpu = tf.function(
        lambda x: x * 3, experimental_attributes=names | {"api_preferred_device": "CPU"}
    )

    def selecting(x):
        on_cpu.get_concrete_function(x).add_to_graph()
        return tf.sin(default(x)) * x

    x = tf.range(4.0)
    np.testing.assert_allclose(gs.accelerate(selecting)(x), tf.sin(3 * x) * x, 1e-6)
