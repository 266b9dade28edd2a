"""Races are found, and threads that store the same value are none."""

import contextlib
import functools

import numpy as np
import pytest
import random_races
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs
from gradsmith import _native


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
    "way, one, other",
    [
        (0, r"4 writes s\[\d+\]", r"6 reads s\[\d+\]"),
        (1, r"7 reads y\[80\]", r"7 writes y\[80\]"),
        (2, r"8 writes y\[80\] in thread \(0, 0, 0\) of block \(0,", r"8 .* of block \(1, 0, 0"),
        (3, r"9 updates y\[80\]", r"10 reads y\[80\] in thread \(39, 0, 0\) of block \(1, 0"),
    ],
)
def test_a_race_is_named_by_its_two_accesses(way, one, other, device):
    with stops(f"races: a race: line ({one}.*, and line {other}|{other}.*, and line {one})"):
        races.check_races(tf.range(81.0), way, grid=2, block=40)
    races.check_races(tf.range(81.0), 4, grid=2, block=40)


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.quick_for("2", "3")
def test_random_races(seed, device):
    steps = random_races.random_steps(seed)
    kernel = gs.cuda_kernel(f"""__global__ void k({random_races.PARAMETERS}) {{
        {random_races.body_of(steps)}
    }}""")
    arguments = np.int32(random_races.TABLE), tf.zeros(random_races.SIZE), random_races.N
    with stops("a race: line") if random_races.has_race(steps) else contextlib.nullcontext():
        kernel.check_races(*arguments, random_races.GRID, random_races.BLOCK)


def test_a_gradient_looks_for_races():
    def slopes(kernel):
        return gradients(lambda y: kernel(y, 1, 2, 40), [tf.range(81.0)])

    for run in (slopes, tf.function(slopes, autograph=False)):
        with stops("gradient of races: a race: line 7 .* pass check_races=False"):
            run(races)
    assert slopes(gs.cuda_kernel(RACES, check_races=False))[0].shape == [81]


def test_each_new_launch_is_looked_through_whole(gpu):
    kernel = gs.cuda_kernel("""__global__ void k(float* y, int racy) {
        y[blockIdx.x == racy ? 0 : blockIdx.x * blockDim.x + threadIdx.x] *= 2;
    }""")

    def launches(racy, grid):
        slopes = functools.partial(gradients, lambda y: kernel(y, racy, grid, 2), [tf.ones(400)])
        return len(gpu.events_of(slopes)["launch"])

    assert launches(177, 100) == launches(177, 100) + 1
    for racy, grid in (177, 200), (77, 100):
        with stops("a race"):
            launches(racy, grid)


BY_DATA = {
    "index": "out[index[i]] += in[i] * in[i];",
    "real": "out[int(in[i])] += in[i] * in[i];",
    "branch": "if (index[i] == i) out[i] = in[i] * in[i]; else out[0] = 1 + in[i];",
    "load": "out[i] = in[i] * in[i]; out[i] += 0 * out[index[i]];",
    "value": "out[i] = in[i] * in[i]; __syncthreads(); if (i % 4 == 1) out[2000] = in[i] == i;",
}


@pytest.mark.parametrize("name", BY_DATA)
def test_a_race_that_only_later_data_bring(name, device):
    kernel = gs.cuda_kernel(f"""__global__ void k(const float* in, const int* index, float* out) {{
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        {BY_DATA[name]}
    }}""")

    def slopes(index):
        x = tf.cast(index, tf.float32)
        return gradients(lambda x: kernel(x, index, tf.zeros(2001), 500, 4), [x])[0]

    index = np.arange(2000, dtype=np.int32)
    assert_close(slopes(index), 2 * index, 0)
    index[333] = 0
    with stops(r"a race: line 3 (reads|writes) out\[(0|2000)\]"):
        slopes(index)


def test_a_check_that_a_card_has_no_room_for_runs_on_the_cpu(gpu):
    kernel = gs.cuda_kernel("""__global__ void k(const int* index, float* y) {
        extern __shared__ int s[];
        s[index[threadIdx.x]] = threadIdx.x; __syncthreads(); y[threadIdx.x] *= s[threadIdx.x];
    }""")

    def slopes(index):
        return gradients(lambda y: kernel(np.int32(index), y, 1, 3, 120_000), [tf.ones(3)])[0]

    assert_close(slopes([2, 0, 1]), [1, 2, 0], 0)
    assert any("check for races needs more shared memory" in x for x in _native.fallbacks())
    with stops("a race"):
        slopes([2, 0, 2])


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
