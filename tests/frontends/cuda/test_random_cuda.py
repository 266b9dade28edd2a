"""Random CUDA kernels give what the C++ compiler makes of them, and the slopes of that."""

import numpy as np
import pytest
import tensorflow as tf
from plain_cuda import run_plainly
from random_cuda import BLOCK, GRID, SHARED_BYTES, THREADS, random_source
from support import assert_close, gradients

import gradsmith as gs

STEP = 1e-6


def slope_along(function, inputs, direction):
    ahead, behind = (
        function(*(x + step * v for x, v in zip(inputs, direction, strict=True)))
        for step in (STEP, -STEP)
    )
    return (np.array(ahead) - np.array(behind)) / (2 * STEP)


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.quick_for("1")
def test_value_and_gradients(seed, device):
    source, random = random_source(seed), np.random.default_rng(seed)
    kernel = gs.cuda_kernel(source)
    inputs, direction = (
        [tf.constant(random.uniform(-1, 1, shape)) for shape in (THREADS, THREADS, 2, ())]
        for _ in range(2)
    )

    def plainly(*inputs):
        return np.concatenate(run_plainly(source, "kernel", [*inputs, 3], GRID, BLOCK)[1:3])

    def ours(x, y, total, k):
        outputs = tf.nest.flatten(kernel(x, y, total, k, 3, GRID, BLOCK, SHARED_BYTES))
        return tf.concat([*outputs, total][:2], 0)

    assert_close(ours(*inputs), plainly(*inputs), 1e-11)
    upstream = tf.constant(random.normal(size=THREADS + 2))
    found = gradients(ours, inputs, upstream)
    for i, gradient in enumerate(found):
        only_this = [v * float(i == j) for j, v in enumerate(direction)]
        expected = slope_along(plainly, inputs, only_this) @ upstream.numpy()
        assert np.sum(gradient * direction[i]) == pytest.approx(expected, rel=1e-6, abs=1e-6)
