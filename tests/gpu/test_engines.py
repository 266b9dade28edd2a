"""How the built-in ops use a card: their launches, their copies, their waits, and cuBLAS."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from support import TOLERANCE, TYPES, as_float64, assert_close, gradients, random_like

import gradsmith as gs


def drawn(dtype, *shapes):
    return [random_like(tf.zeros(shape, dtype), 2 * i) for i, shape in enumerate(shapes)]


def assert_as_stock(ours, stock, inputs, slack=1):
    wide = [tf.cast(x, tf.float64) for x in inputs]
    upstream = random_like(ours(*inputs), 9)
    found = [ours(*inputs), *gradients(ours, inputs, upstream)]
    expected = [stock(*wide), *gradients(stock, wide, tf.cast(upstream, tf.float64))]
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, slack * TOLERANCE[inputs[0].dtype])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "shapes",
    [
        *([(n,), (n,)] for n in (3, 8, 13, 4099)),
        *([(5, n), other] for n in (4, 6, 8, 24) for other in [(n,), (5, 1), ()]),
        [(3, 2, 8), (3, 1, 8)],
        [(300, 12), (12,)],
    ],
    ids=str,
)
def test_chunks_and_what_is_left_over(gpu, dtype, shapes):
    inputs = drawn(dtype, *shapes)
    assert_as_stock(gs.multiply, tf.multiply, inputs)
    is_less = gs.less(*inputs)
    np.testing.assert_array_equal(is_less, tf.less(*inputs))
    assert_close(gs.where(is_less, *inputs), tf.minimum(*inputs), 0)


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float32, tf.float64])
@pytest.mark.parametrize(
    "shape", [(1, 70_001), (9, 1028), (1027, 12), (3000, 3), (70, 2, 68)], ids=str
)
def test_reductions_along_each_axis(gpu, dtype, shape):
    (x,) = drawn(dtype, shape)
    for axis in [None, *range(len(shape))]:
        assert_close(gs.reduce_sum(abs(x), axis), np.abs(as_float64(x)).sum(axis), TOLERANCE[dtype])
        assert_close(gs.reduce_min(x, axis), as_float64(x).min(axis), 0)


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    "shape, axis", [((70, 3), 1), ((3, 1500), 1), ((200, 9), 0), ((2, 5, 300), 1)]
)
def test_softmax_is_one_launch(gpu, name, dtype, shape, axis):
    ours, stock = (functools.partial(getattr(module, name), axis=axis) for module in (gs, tf.nn))
    inputs = drawn(dtype, shape)
    assert_as_stock(ours, stock, inputs)
    events = gpu.events_of(lambda: gradients(ours, inputs))
    assert (len(events["launch"]), events["allocate"]) == (2, [])


def test_a_very_long_softmax_is_cascaded(gpu):
    assert_as_stock(gs.softmax, tf.nn.softmax, drawn(tf.float32, (300_000,)))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_16_bit_tensors_are_not_copied(gpu, dtype):
    x, w, b = drawn(dtype, (200, 40), (40, 40), (40,))
    calls = {
        "dense": lambda: gs.dense(x, w, b, "tanh"),
        "matmul": lambda: gs.matmul(x, w),
        "mlp": lambda: gs.mlp(x, [w, w], [b, b], "tanh"),
        "kernel": lambda: gs.kernel(lambda x, b: gs.tanh(x + b))(x, b),
    }
    for name, call in calls.items():
        events = gpu.events_of(call)
        assert (len(events["launch"]), events["allocate"]) == (1, []), name
    sums = gpu.events_of(lambda: gs.scatter_add(x, np.arange(200) % 2, 2))["allocate"]
    assert max(sums) < 200 * 40


def test_the_gradient_of_weights_splits_its_long_axis(gpu):
    gpu.pose_as_a_large_card()
    x, d = drawn(tf.float32, (4096, 64), (4096, 64))
    events = gpu.events_of(
        lambda: assert_close(gs.matmul(x, d, True), as_float64(x).T @ as_float64(d), 4e-6)
    )
    assert events["launch"][0] >= 132


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "transposes", [(False, False), (True, False), (False, True), (True, True)], ids=str
)
def test_large_products_go_to_cublas(gpu, dtype, transposes):
    shapes = [(3, 250, 330), (330, 290)]
    inputs = drawn(
        dtype, *(s[:-2] + s[:-3:-1] if t else s for s, t in zip(shapes, transposes, strict=True))
    )
    expected = tf.matmul(*(tf.cast(x, tf.float64) for x in inputs), *transposes)
    events = gpu.events_of(
        lambda: assert_close(gs.matmul(*inputs, *transposes), expected, TOLERANCE[dtype])
    )
    assert (len(events["blas"]), events["launch"], events["allocate"]) == (1, [], [])


@pytest.mark.parametrize(
    "settings, calls", [({}, 3), ({"has_blas": False}, 0), ({"blas_status": 15}, 0)], ids=str
)
def test_our_product_is_the_way_back_from_cublas(gpu, settings, calls):
    gpu.configure(**settings)
    x, w, b = drawn(tf.float32, (420, 400), (400, 410), (410,))
    ours, stock = lambda *a: gs.dense(*a, "tanh"), lambda x, w, b: tf.tanh(x @ w + b)
    if calls:
        assert_as_stock(ours, stock, [x, w / 16, b])
        assert len(gpu.events_of(lambda: gradients(ours, [x, w, b]))["blas"]) == calls
    else:
        expected = stock(*(tf.cast(a, tf.float64) for a in (x, w / 16, b)))
        assert not gpu.events_of(lambda: assert_close(ours(x, w / 16, b), expected, 4e-6))["blas"]


def test_tensor_cores_follow_tensorflows_setting(gpu):
    gpu.configure(runs_kernels=False)
    x, in_tf32, in_float32 = tf.zeros((512, 512)), 77, 68
    assert gpu.events_of(lambda: gs.matmul(x, x))["blas"] == [in_tf32]
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        assert gpu.events_of(lambda: gs.matmul(x, x))["blas"] == [in_float32]
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(True)


def test_a_check_of_indices_waits_once(gpu):
    def refused():
        with pytest.raises(tf.errors.InvalidArgumentError, match="index 9 is"):
            gs.gather([1.0, 2.0], [0, 9, 8])

    assert len(gpu.events_of(refused)["wait"]) == 1
    assert len(gpu.events_of(lambda: gs.gather([1.0, 2.0], [0]))["wait"]) == 1
    assert gpu.events_of(lambda: gs.gather([1.0, 2.0], [9], fill_value=0))["wait"] == []
