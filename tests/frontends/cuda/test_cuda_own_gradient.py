"""`@kernel.gradient` on a CUDA kernel."""

import keras
import pytest
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs

SOURCE = """
__global__ void snap(const float* x, float* y, int* counts, float2 steps, int n) {
  const int i = threadIdx.x;
  if (i < n) y[i] = rintf(x[i] / steps.x) * steps.y, counts[i] = i;
}
__global__ void snap_backward(const float* dy, float* dx, float ratio) {
  dx[threadIdx.x] = dy[threadIdx.x] * ratio;
}"""
backward = gs.cuda_kernel(SOURCE, entry="snap_backward")
X = tf.constant([[0.4, 1.3, -2.2]])


def snapping(gradient):
    kernel = gs.cuda_kernel(SOURCE, entry="snap")
    assert kernel.gradient(gradient) is gradient
    return lambda x, step: kernel(x, [[0, 0, 0]], [0, 0, 0], {"x": 0.5, "y": step}, 3, 1, 4)[0]


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_it_may_call_a_kernel_and_answer_for_a_struct(mode):
    def straight_through(upstream, outputs, x, y, counts, steps, n, *, block):
        assert (n, block, outputs[1].dtype) == (3, 4, tf.int32)
        dx = backward(upstream[0], tf.zeros(n), steps["y"] / steps["x"], 1, n)
        return dx, None, None, {"y": tf.reduce_sum(upstream[0] * outputs[0]) / steps["y"]}

    def slopes(*inputs):
        return gradients(snap, list(inputs))

    snap = snapping(straight_through)
    run = slopes if mode == "eager" else tf.function(slopes, jit_compile=mode == "xla")
    dx, dstep = run(X, tf.constant(2.0))
    assert_close(snap(X, 2), [[2, 6, -8]], 0)
    assert_close(dx, [[4, 4, 4]], 0)
    assert_close(dstep, 0, 0)


def test_higher_orders_go_through_it():
    snap = snapping(lambda upstream, outputs, x, *rest: (upstream[0] * x**3, None, None, None))
    second = gradients(lambda x: gradients(lambda x: snap(x, 1), [x])[0], [X])[0]
    assert_close(second, 3 * X**2, 1e-6)


def test_mistakes():
    snap = snapping(lambda upstream, outputs, x, *rest: upstream[0])
    with pytest.raises(ValueError, match="snap must return 5 values, one for each argument, not 1"):
        gradients(snap, [X, tf.constant(1.0)])
    with pytest.raises(ValueError, match="snap has its own gradient, which a Keras model"):
        snap(keras.Input([3], 1), 1)
