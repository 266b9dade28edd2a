"""Races are found, and threads that store the same value are none."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs


def stops(message):
    return pytest.raises(tf.errors.InvalidArgumentError, match=message)


RACES = """__global__ void races(float* y, int way) {
  __shared__ float s[40];
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  s[t] = y[i];
  if (way != 0) __syncthreads();
  y[i] = s[39 - t];
  if (way == 1) y[80] += s[t];
  if (way == 2 && t == 0) y[80] = i;
  if (way >= 3) atomicAdd(y + 80, s[0]);
  if (way == 3 && i == 79) y[i] = y[80];
}"""
races = gs.cuda_kernel(RACES)


@pytest.mark.parametrize(
    "way, message",
    [
        (0, r"line [46] (reads|writes) s\[\d+\] in thread .*, and line [46] (reads|writes) s\["),
        (1, r"line 7 reads y\[80\] in thread .*, and line 7 writes y\[80\]"),
        (2, r"line 8 writes y\[80\] .* of block \(0, 0, 0\), and line 8 .* block \(1, 0, 0\)"),
        (3, r"line 9 adds to y\[80\] .*, and line 10 reads y\[80\] in thread \(39, 0, 0\)"),
    ],
)
def test_a_race_is_named_by_its_two_accesses(way, message):
    with stops(f"races: a race: {message}"):
        races.check_races(tf.range(81.0), way, grid=2, block=40)
    races.check_races(tf.range(81.0), 4, grid=2, block=40)


def test_the_first_gradient_looks_for_races():
    def slopes(kernel):
        return gradients(lambda y: kernel(y, 1, 2, 40), [tf.range(81.0)])

    for run in (slopes, tf.function(slopes, autograph=False)):
        with stops("gradient of races: a race: line 7 .* pass check_races=False"):
            run(races)
    assert slopes(gs.cuda_kernel(RACES, check_races=False))[0].shape == [81]


def test_a_sample_is_looked_through_for_each_new_launch():
    kernel = gs.cuda_kernel("""__global__ void k(float* y, int racy) {
        y[blockIdx.x == racy ? 0 : blockIdx.x * blockDim.x + threadIdx.x] *= 2;
    }""")
    y = tf.ones(2000)
    gradients(lambda y: kernel(y, 1000, 1000, 2), [y])
    with stops("a race"):
        gradients(lambda y: kernel(y, 999, 1000, 2), [y])
    with stops("a race"):
        kernel.check_races(y, 77, 1000, 2)


@pytest.mark.parametrize("place", ["index[i]", "int(in[i])", "in[i] == i ? i : 0"])
def test_stores_by_data_are_looked_through_in_every_call(place):
    kernel = gs.cuda_kernel(f"""__global__ void k(const float* in, const int* index, float* out) {{
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        out[{place}] += in[i] * in[i];
    }}""")

    def slopes(index):
        return gradients(lambda x: kernel(x, index, 0 * x, 500, 4), [tf.cast(index, tf.float32)])[0]

    index = np.arange(2000, dtype=np.int32)
    assert_close(slopes(index), 2 * index, 0)
    index[333] = 0
    with stops(r"a race: line 3 (reads|writes) out\[0\]"):
        slopes(index)


@pytest.mark.quick_on_this_cpu
def test_threads_may_store_the_same_value(device):
    kernel = gs.cuda_kernel("""__global__ void k(const float* x, float* y, float* last, int n) {
        __shared__ float scale;
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        float total = 0;
        for (int round = 0; round < n; ++round) {
          __syncthreads();
          scale = sinf(x[round]);
          if (i % 3) total += scale;
          __syncthreads();
          for (int j = 0; j < n; ++j) total += scale * x[j];
        }
        y[i / 6] = total * 0 + x[0] * x[i / 6 % 3];
        *last = x[1] * x[2];
        if (i % 3 == 1) y[7 + i / 3] = total * *last;
    }""")
    arguments = np.array([0.3, 0.7, 1.1]), np.ones(21), np.ones(1), 3
    gs.check_gradients(lambda *given: kernel(*given, 2, 21), *arguments, order=2)


def test_many_blocks_may_store_the_same_values():
    kernel = gs.cuda_kernel("""__global__ void k(const float* x, float* y, int n) {
        for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = x[i] * x[i];
    }""")
    x = tf.range(50_000.0)
    assert_close(gradients(lambda x: kernel(x, x * 0, 50_000, 64, 32), [x])[0], 2 * x, 0)
