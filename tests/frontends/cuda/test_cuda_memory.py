"""The short cuts to memory: windows, sums that wait, and gradients that skip a copy."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients, random_like

import gradsmith as gs

THREADS = 150
LAUNCH = {"grid": 4, "block": 40}
both_types = pytest.mark.parametrize("dtype", [tf.float32, tf.float64])

fields = gs.cuda_kernel("""
__global__ void fields(const float* x, float* y, const int* starts, int count, int step, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n || starts[i] < 0) return;
  for (int c = 0; c < count; ++c) {
    if ((i + c) % 7) y[i * count + c] = x[starts[i] + c] * x[starts[i] + c * step];
  }
}""")


def stock_fields(x, y, starts, count, step):
    i, c = np.mgrid[:THREADS, :count]
    first = np.maximum(starts, 0)[:, None]
    products = tf.gather(x, first + c) * tf.gather(x, first + c * step)
    return tf.where((starts[:, None] >= 0) & ((i + c) % 7 > 0), products, y)


def assert_same_with_gradients(ours, stock, inputs):
    upstream = abs(random_like(stock(*inputs)))
    found, expected = ([f(*inputs), *gradients(f, inputs, upstream)] for f in (ours, stock))
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-13 if a.dtype == tf.float64 else 1e-5)


@both_types
@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("size, count", [(3, 3), (4, 1), (40, 3), (3000, 4), (3000, 9)])
@pytest.mark.quick_on_this_cpu
def test_neighbouring_elements_up_to_both_ends(size, count, step, dtype, instruction_set):
    last, threads = size - count, np.arange(THREADS)
    apart = np.random.default_rng(0).integers(-1, last + 1, THREADS)
    inputs = [random_like(tf.zeros(shape, dtype)) for shape in (size, (THREADS, count))]
    for starts in np.int32([apart, threads.clip(0, last), 0 * threads, threads % 2 * last]):
        fixed = {"starts": starts, "count": count, "step": step}
        ours = partial(fields, **fixed, n=THREADS, **LAUNCH)
        assert_same_with_gradients(ours, partial(stock_fields, **fixed), inputs)


@both_types
@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
@pytest.mark.quick_on_this_cpu
def test_sums_into_neighbouring_elements_that_overlap_and_cross_pages(
    count, dtype, instruction_set
):
    kernel = gs.cuda_kernel("""
        __global__ void k(const float* x, float* y, const int* starts, int count, int n) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i >= n) return;
          for (int c = 0; c < count; ++c) atomicAdd(y + starts[i] + c, x[starts[i] + c] * x[i]);
        }""")
    starts = np.int32(np.arange(THREADS) * 7 % 41 + 230)
    starts[[0, -1]] = 0, 300 - count
    places = starts[:, None] + np.arange(count)

    def stock(x, y):
        return tf.tensor_scatter_nd_add(
            y, places[..., None], tf.gather(x, places) * x[:THREADS, None]
        )

    ours = partial(kernel, starts=starts, count=count, n=THREADS, **LAUNCH)
    assert_same_with_gradients(ours, stock, [random_like(tf.zeros(300, dtype), i) for i in (1, 2)])


def test_an_overrun_beside_a_window_is_found(instruction_set):
    starts = np.int32(np.arange(THREADS) * 5 % 37)
    starts[99] = 38
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"line 6 reads x\[40\]"):
        fields(tf.ones(40), tf.ones([THREADS, 3]), starts, 3, 1, THREADS, **LAUNCH)


def test_neighbouring_integers_of_every_size(instruction_set):
    kernel = gs.cuda_kernel("""
        __global__ void k(const bool* a, const char* b, const int* c, const long* d, long* y) {
          const int i = 2 * threadIdx.x;
          y[i] = a[i] + b[i] + c[i] + d[i];
          y[i + 1] = a[i + 1] + b[i + 1] + c[i + 1] + d[i + 1];
        }""")
    whole = np.random.default_rng(0).integers(-99, 99, 74)
    arrays = [whole > 0, np.int8(whole), np.int32(whole << 8), whole << 40]
    assert kernel(*arrays, 0 * whole, 1, 37).numpy().tolist() == sum(arrays[::-1]).tolist()


@both_types
@pytest.mark.parametrize("terms, size", [(1, 1), (17, 3), (64, 64), (1100, 1000)])
@pytest.mark.quick_on_this_cpu
def test_many_sums_that_all_threads_share(terms, size, dtype, instruction_set):
    kernel = gs.cuda_kernel("""
        __global__ void k(const float* x, const float* w, float* y, int n, int terms, int size) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) for (int j = 0; j < terms; ++j) y[i] += x[i] * w[j % size];
        }""")
    assert_same_with_gradients(
        lambda x, w: kernel(x, w, 0 * x, THREADS, terms, size, **LAUNCH),
        lambda x, w: x * tf.reduce_sum(tf.gather(w, np.arange(terms) % size)),
        [abs(random_like(tf.zeros(length, dtype))) for length in (THREADS, size)],
    )


@pytest.mark.parametrize(
    "body",
    [
        "for (int c = 0; c < n; ++c) y[i * n + c] = x[i] * c;",
        "for (int c = 0; c < n; ++c) y[i] = x[i] * c;",
        "for (int c = 0; c < n; ++c) y[i * n + c / 2] = x[i] * c;",
        "for (int c = 0; c < n; ++c) for (int d = 0; d < n; ++d) y[i * 5 + c + d] = x[i] * c;",
        "for (int c = 0, k = 0; c < n; ++c, k += n - 3) y[i * n + k] = x[i] * c;",
        "y[i] = x[i]; if (i % 2) y[i] = x[i] * x[i];",
    ],
)
def test_only_the_last_store_gets_the_gradient(body):
    kernel = gs.cuda_kernel(f"""__global__ void k(const float* x, float* y, int n) {{
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        {body}
    }}""")
    gs.check_gradients(lambda x: kernel(x, np.ones(30), 3, 2, 3), np.linspace(1, 2, 6))
