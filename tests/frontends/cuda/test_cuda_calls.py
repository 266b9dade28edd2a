"""Arguments of a CUDA kernel, and what stops a call: overruns and failed assertions."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs

scale = gs.cuda_kernel("""
__global__ void scale(const float* x, float* y, float k, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = k * x[i] * x[i];
}""")
X = tf.constant([1.0, 2, 3])


def stops(message):
    return pytest.raises(tf.errors.InvalidArgumentError, match=message)


def test_arguments_are_not_changed(device):
    y = tf.Variable([[7.0, 8], [9, 10]])
    assert_close(scale(X, y, 2, 3, grid=2, block=2), [[2, 8], [18, 10]], 0)
    assert_close(scale(X, X, 2, 3, grid=2, block=2), [2, 8, 18], 0)
    assert_close(y, [[7, 8], [9, 10]], 0)
    assert_close(X, [1, 2, 3], 0)


def test_an_empty_grid_runs_nothing(device):
    assert scale(X[:0], X[:0], 2, 0, 0, 256).shape == [0]
    assert_close(gradients(lambda y: scale(X, y, 2, 3, 0, 256), [X])[0], [1, 1, 1], 0)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
def test_the_type_follows_the_tensors(dtype):
    x, k = tf.cast(X, dtype), tf.constant(0.5)
    assert scale(x, [0, 0, 0], k, np.int8(3), 1, 4).dtype == dtype
    dx, dk = gradients(lambda x, k: scale(x, [0, 0, 0], k, 3, 1, 4), [x, k])
    assert (dx.dtype, dk.dtype) == (dtype, tf.float32)
    assert_close(dx, [1, 2, 3], 0)
    assert_close(dk, 14, 0)


def test_arrays_of_every_kind_of_integer(device):
    kernel = gs.cuda_kernel("""
        __global__ void k(unsigned char* a, short* b, unsigned* c, size_t* d, bool* e, bool flip) {
          const int t = threadIdx.x;
          a[t] += 200, b[t] -= 1, c[t] /= 2, d[t] /= 2, e[t] ^= flip;
        }""")
    arrays = [np.uint8([1, 100]), np.int16([0, -(2**15)]), np.uint32([2, 2**32 - 1])]
    arrays += [np.uint64([2, 2**64 - 1]), np.array([True, False])]
    found = kernel(*arrays, True, 1, 2)
    assert [x.dtype for x in found] == [x.dtype for x in arrays]
    expected = [[201, 44], [-1, 2**15 - 1], [1, 2**31 - 1], [1, 2**63 - 1], [False, True]]
    assert [x.numpy().tolist() for x in found] == expected


def test_a_million_atomic_sums_keep_their_digits_on_the_cpu(device):
    """On a GPU they are the kernel's own atomics, and round as those do."""
    in_float32 = np.cumsum(np.full(10**6, 0.1, np.float32))[-1]
    kernel = gs.cuda_kernel("__global__ void k(float* total, float x) { atomicAdd(total, x); }")
    assert_close(
        kernel([0.0], 0.1, 1000, 1000), [in_float32 if device == "emulator" else 1e5], 1e-7
    )


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((X, X, 2), TypeError, "missing a required argument: 'n'"),
        ((X, tf.cast(X, tf.float64), 2, 3, 1, 4), TypeError, "x is float32, but y is float64"),
        ((tf.range(3), X, 2, 3, 1, 4), TypeError, r"float\* x takes float32, not int32"),
        ((X, X, 2, 3.5, 1, 4), TypeError, "int n takes whole numbers"),
        ((X, X, None, 3, 1, 4), TypeError, "float k takes real numbers, not None"),
        ((X, X, X, 3, 1, 4), ValueError, "float k takes one number"),
        ((X, X, 2, 2**31, 1, 4), ValueError, "int n cannot hold 2147483648"),
        ((X, None, 2, 3, 1, 4), ValueError, "every pointer that it returns is None"),
        ((X, X, 2, 3, 3 / 2, 4), TypeError, "grid takes whole numbers"),
        ((X, X, 2, 3, -1, 4), ValueError, "grid takes numbers from 0"),
        ((X, X, 2, 3, 1, (1, 1, 1, 1)), ValueError, "block must have one to three sides"),
        ((X, X, 2, 3, 1, (64, 64)), tf.errors.InvalidArgumentError, "1 to 1024 threads"),
        ((X, X, 2, 3, 1, 4, 2**20), tf.errors.InvalidArgumentError, "shared_bytes must be"),
        ((X, X, 2, tf.constant(2**40), 1, 4), tf.errors.InvalidArgumentError, "which is no int"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"scale: .*{message}"):
        scale(*arguments)


def test_an_overrun_names_the_pointer_and_the_line(device):
    with stops(r"scale: line 4 reads x\[3\], which is out of range \[0, 3\)"):
        scale(X, tf.zeros(4), 2, 4, 1, 4)
    with stops(r"line 4 writes y\[2\], which is out of range \[0, 2\)"):
        scale(X, tf.zeros(2), 2, 3, 1, 4)
    with stops(r"line 4 reads x\[0\], but that pointer is null or empty"):
        scale(None, X, 2, 1, 1, 4)


def test_every_kind_of_access_is_checked(device):
    kernel = gs.cuda_kernel("""__constant__ float table[2] = {1, 2};
        __global__ void k(float* y, int way, long long at) {
          __shared__ float fixed[2]; extern __shared__ float sized[]; float own[2], *p = nullptr;
          const long long i = threadIdx.x == 17 ? at : 0;
          if (way == 0) *y = fixed[i];
          if (way == 1) sized[i] = 1;
          if (way == 2) own[i] = 1;
          if (way == 3) *y = table[i];
          if (way == 4) atomicAdd(y + i, 1);
          if (way == 5) *y = *(i ? p : own);
          if (way == 6) *y = 1 / (i == 0);
          if (way == 7) assert(i == 0);
        }""")
    for at in (-1, 2, 2**32, -(2**63)):
        accesses = ["reads fixed", "writes sized", "writes own", "reads table", "adds to y"]
        messages = [rf"{access}\[{at}\]" for access in accesses]
        for way, message in enumerate([*messages, ".* null pointer", "divides .* zero", "fails"]):
            with stops(f"line {way + 5} {message}"):
                kernel([0.0, 0], way, at, grid=1, block=20, shared_bytes=8)
