"""Gradients of long loops: checkpoints, and the limit on the tape."""

import numpy as np
import pytest
import scipy.signal
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs


def uniform(low, high, *shape):
    return np.random.default_rng(sum(shape)).uniform(low, high, shape)


def assert_slopes(function, reference, *inputs):
    """Along one direction for each input, against a complex step through the reference."""
    tensors = list(map(tf.constant, inputs))
    upstream = uniform(0.5, 1.5, *function(*tensors).shape)
    assert_close(function(*tensors), reference(*inputs), 1e-11)
    for i, gradient in enumerate(gradients(function, tensors, upstream)):
        direction = uniform(0, 1, *inputs[i].shape)
        moved = [x + 1e-30j * direction if i == j else x for j, x in enumerate(inputs)]
        expected = np.sum(reference(*moved).imag * upstream) / 1e-30
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-9)


@pytest.mark.quick_on_this_cpu
def test_a_recurrence_of_100_000_steps(device):
    kernel = gs.cuda_kernel("""
        __global__ void k(const float* in, const float* decay, float* out, int C) {
          const int c = threadIdx.x;
          float state = 0;
          for (int t = 0; t < 100000; ++t) {
            state = state * decay[c] + in[t * C + c];
            out[t * C + c] = state;
          }
        }""")

    def reference(x, decay):
        pairs = zip(decay, x.T, strict=True)
        return np.transpose([scipy.signal.lfilter([1], [1, -a], column) for a, column in pairs])

    inputs = uniform(-1, 2, 100_000, 3), uniform(0.9, 0.999, 3)
    assert_slopes(lambda x, decay: kernel(x, decay, 0 * x, 3, 1, 3), reference, *inputs)


@pytest.mark.quick_on_this_cpu
def test_linear_attention_over_2048_tokens(device):
    kernel = gs.cuda_kernel("""
        __global__ void f(const float* w, const float* k, const float* v, float* out) {
          float state[64] = {};
          for (int t = 0; t < 2048; ++t)
            for (int j = 0; j < 64; ++j) state[j] = state[j] * w[j] + k[t * 64 + j] * v[t];
          for (int j = 0; j < 64; ++j) out[j] = state[j];
        }""")

    def reference(w, k, v):
        return (w ** np.arange(2048)[::-1, None] * k * v[:, None]).sum(0)

    inputs = uniform(0.995, 1, 64), uniform(0, 1, 2048, 64), uniform(0, 1, 2048)
    assert_slopes(lambda w, k, v: kernel(w, k, v, 0 * w, 1, 1), reference, *inputs)


@pytest.mark.quick_on_this_cpu
def test_splatting_100_000_points(device):
    kernel = gs.cuda_kernel("""
        __global__ void k(const float* alpha, const float* tint, float* out) {
          float colour[3] = {}, light = 1;
          for (int p = 0; p < 100000; ++p) {
            for (int j = 0; j < 3; ++j) colour[j] += light * alpha[p] * tint[p * 3 + j];
            light *= 1 - alpha[p];
          }
          for (int j = 0; j < 3; ++j) out[j] = colour[j];
        }""")

    def reference(alpha, tint):
        return (np.cumprod(1 - alpha) / (1 - alpha) * alpha) @ tint

    inputs = uniform(0, 4e-5, 100_000), uniform(0, 1, 100_000, 3)
    assert_slopes(lambda *x: kernel(*x, np.zeros(3), 1, 1), reference, *inputs)


def test_checkpoints_of_shared_memory_and_of_threads_that_stop_apart(device):
    kernel = gs.cuda_kernel("""__global__ void k(const float* x, float* y, int n) {
        extern __shared__ float ring[];
        const int t = threadIdx.x;
        ring[t] = x[t], ring[t + 11] = x[0];
        for (int step = 0; step < n; ++step) {
          __syncthreads();
          const float mixed = ring[(t + 1) % 11] * 0.9f + 0.1f * sinf(ring[t + 11] * ring[t]);
          __syncthreads();
          ring[t] = mixed, ring[t + 11] += 0.01f * mixed;
        }
        float own = ring[t];
        for (int step = 0;; ++step) {
          if (step == 37 * t) break;
          if (step % 2 == t % 2) own += 0.01f * sinf(own); else own *= 1 - 0.001f * own;
        }
        y[t] = own;
    }""")
    gs.check_gradients(lambda x: kernel(x, 0 * x, 200, 1, 11, 88), uniform(0, 1, 11))


def test_a_loop_that_is_run_again_beside_one_that_is_recorded():
    kernel = gs.cuda_kernel("""__global__ void k(float* x, int n) {
        float f = x[0];
        for (int i = 0; i < n; ++i) {
          for (int j = 0; j < n; ++j) f += sinf(f);
          for (int j = 0; j < n; ++j) x[1 + j % 2] *= f;
        }
    }""")
    gs.check_gradients(lambda x: kernel(x, 3, 1, 1), uniform(0, 1, 3))


def test_the_tapes_have_a_limit_in_bytes():
    """What changes in global memory has no checkpoints."""
    kernel = gs.cuda_kernel("""__global__ void k(float* x, int turns) {
        if (threadIdx.x == 0) for (int j = 0; j < turns; ++j) x[j % 2] = sinf(x[j % 2]);
    }""")
    x, expected = np.array([0.5, 1]), 1
    start = tf.constant(x)
    for _ in range(50_000):
        x, expected = np.sin(x), expected * np.cos(x)
    assert_close(gradients(lambda x: kernel(x, 100_000, 1, 1024), [start])[0], expected, 1e-10)
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="one block would take more than 4 GiB"
    ):
        gradients(lambda x: kernel(x, 10**7, 1, 1024), [start])


def test_a_long_sum_needs_no_tape():
    kernel = gs.cuda_kernel("""__global__ void k(const float* x, float* y, int n) {
        for (int j = 0; j < n; ++j) *y += x[j] * x[j];
    }""")
    x = tf.range(10**6, dtype=tf.float64)
    assert_close(gradients(lambda x: kernel(x, [0], 10**6, 1, 1), [x])[0], 2 * x, 0)
