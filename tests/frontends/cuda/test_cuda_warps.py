"""Shuffles, votes, cooperative groups, CUB and atomics, each against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs
from gradsmith import _native

BLOCK = 64
T = np.arange(BLOCK)
LANE, FIRST = T % 32, T // 32 * 32
X = np.random.default_rng(0).uniform(0.5, 1.5, BLOCK)


def by_group(function, x, width):
    return np.broadcast_to(function(x.reshape(-1, width)), (BLOCK // width, width)).ravel()


def sums(x, width):
    return by_group(lambda rows: rows.sum(1, keepdims=True), x, width)


def running(x, width):
    return by_group(lambda rows: rows.cumsum(1), x, width)


def bits(holds):
    return sums(holds * 2.0**LANE, 32)


# Each changes v, which starts as x[t]. A complex step through its reference gives the slope.
WARPS = {
    "for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);": lambda x: sums(x, 32),
    "v *= __shfl_sync(~0u, v, 37);": lambda x: x * x[FIRST + 5],
    "v = __shfl_sync(~0u, v, t * t, 8);": lambda x: x[T // 8 * 8 + T * T % 8],
    "v += __shfl_up_sync(~0u, v, 3, 16);": lambda x: x + x[np.where(T % 16 < 3, T, T - 3)],
    "v = __shfl_down_sync(~0u, v, 5);": lambda x: x[np.where(LANE > 26, T, T + 5)],
    "v = __shfl_xor_sync(~0u, v, 9, 8);": lambda x: x[np.where(T & 8, T ^ 9, T)],
    "if (t < 40) v += __shfl_down_sync(__activemask(), v, 4);": lambda x: (
        x + np.where(T < 36, x[np.where(LANE > 27, T, T + 4) % BLOCK], 0)
    ),
    "for (int j = 0; j <= t / 32; ++j) v *= __shfl_xor_sync(~0u, v, 1);": lambda x: (
        (x * x[T ^ 1]) ** (1 + T // 32)
    ),
    "v = __int_as_float(__shfl_xor_sync(~0u, __float_as_int(v), 2));": lambda x: x[T ^ 2],
    "v *= __ballot_sync(0xffff, t % 3) + __all_sync(~0u, t < 40) + __any_sync(~0u, t == 40);": (
        lambda x: x * (bits((T % 3 > 0) & (LANE < 16)) + 1)
    ),
    "v *= __syncthreads_count(t % 5) + __syncthreads_and(t) + 2 * __syncthreads_or(t == 9);": (
        lambda x: x * 53
    ),
    "v *= __popc(__match_any_sync(~0u, t / 5)) + __reduce_max_sync(~0u, t);": lambda x: (
        x * (((T[:, None] // 5 == T // 5) & (FIRST[:, None] == FIRST)).sum(1) + FIRST + 31)
    ),
    """__shared__ float partial[64]; partial[t] = v; __syncwarp();
    volatile float* near = partial + t / 32 * 32; const int lane = t % 32;
    if (lane < 16) near[lane] += near[lane + 16];
    if (lane < 16) near[lane] += near[lane ^ 1];
    v = near[3];""": lambda x: x[FIRST + 2] + x[FIRST + 3] + x[FIRST + 18] + x[FIRST + 19],
}
LIBRARIES = {
    "v = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), v, cg::plus<float>());": (
        lambda x: sums(x, 32)
    ),
    """cg::thread_block_tile<8> tile = cg::tiled_partition<8>(cg::this_thread_block());
    v = cg::exclusive_scan(tile, v) * tile.meta_group_rank() + tile.ballot(t % 8 == 2) +
        tile.shfl(v, 1);""": (lambda x: (running(x, 8) - x) * (T // 8) + 4 + x[T // 8 * 8 + 1]),
    """using Reduce = cub::BlockReduce<float, 64>; __shared__ Reduce::TempStorage scratch;
    v = Reduce(scratch).Sum(v, 45); v = t ? 0 : v;""": lambda x: (T == 0) * x[:45].sum(),
    """using Pair = cub::KeyValuePair<int, float>; using Reduce = cub::BlockReduce<Pair, 64>;
    __shared__ Reduce::TempStorage scratch;
    const Pair best = Reduce(scratch).Reduce(Pair(t, v), cub::ArgMax());
    v = t ? 0 : best.key * best.value;""": lambda x: (T == 0) * X.argmax() * x[X.argmax()],
    """using Scan = cub::BlockScan<float, 64>; __shared__ Scan::TempStorage scratch; float total;
    Scan(scratch).InclusiveSum(v, v, total); v /= total;""": lambda x: x.cumsum() / x.sum(),
    """using Scan = cub::BlockScan<float, 64>; __shared__ Scan::TempStorage scratch;
    float two[] = {v, 2};
    Scan(scratch).ExclusiveScan(two, two, 3.f, [](float a, float b) { return a + b; });
    v = two[1];""": (lambda x: 3 + x.cumsum() + 2 * T),
    """using Scan = cub::BlockScan<float, 64>; __shared__ Scan::TempStorage scratch;
    float carried = 1; auto carry = [&](float sum) { carried += sum; return carried - sum; };
    for (int j = 0; j < 2; ++j) Scan(scratch).ExclusiveSum(x[t], v, carry);""": (
        lambda x: 1 + x.sum() + x.cumsum() - x
    ),
    """using Scan = cub::WarpScan<float, 16>; __shared__ Scan::TempStorage scratch[4]; float total;
    Scan(scratch[t / 16]).ExclusiveSum(v, v, total); v *= total;""": (
        lambda x: (running(x, 16) - x) * sums(x, 16)
    ),
}


@pytest.mark.parametrize("forms", [WARPS, LIBRARIES], ids=["warps", "libraries"])
@pytest.mark.quick_on_this_cpu
@pytest.mark.quick_for("warps")
def test_values_and_gradients(forms, backend):
    parts = [f"{{ float v = x[t]; {x} y[64 * {i} + t] = v; }}" for i, x in enumerate(forms)]
    kernel = gs.cuda_kernel(
        f"__global__ void k(const float* x, float* y) {{ int t = threadIdx.x; {''.join(parts)} }}"
    )

    def ours(x):
        return kernel(x, np.zeros((len(forms), BLOCK)), 1, BLOCK)

    for (form, reference), found in zip(forms.items(), ours(X), strict=True):
        assert_close(found, reference(X), 1e-14, form)
    for i, (form, reference) in enumerate(forms.items()):
        upstream = np.outer(np.arange(len(forms)) == i, X[::-1])
        expected = [(reference(X + 1e-30j * step).imag / 1e-30) @ X[::-1] for step in np.eye(BLOCK)]
        assert_close(gradients(ours, [tf.constant(X)], upstream)[0], expected, 1e-13, form)


@pytest.mark.quick_for("emulator")
def test_an_early_exit_by_counting_and_a_warp_that_lacks_threads(device):
    kernel = gs.cuda_kernel("""__global__ void k(float* x) {
        float sum = x[threadIdx.x];
        for (bool finished = false;; finished = sum > 100) {
          if (__syncthreads_count(finished) == blockDim.x) break;
          for (int d = 16; d; d /= 2) sum += __shfl_down_sync(~0u, sum, d) / 2;
          sum *= 1.5f;
        }
        x[threadIdx.x] = sum;
    }""")
    expected = X[:5]
    while (expected <= 100).any():
        for d in (16, 8, 4, 2, 1):
            expected = expected + np.pad(expected, (0, 16))[d : d + 5] / 2
        expected = expected * 1.5
    assert_close(kernel(X[:5], 1, 5), expected, 1e-14)
    gs.check_gradients(lambda x: kernel(x, 1, 5), X[:5])


def test_atomics_on_integers(device):
    kernel = gs.cuda_kernel("""__global__ void k(int* a, unsigned* b, long long* c) {
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        atomicMax(a, i % 77), atomicMin(a + 1, 5 - i), atomicOr(a + 2, 1 << i % 9);
        atomicAdd(a + 3, atomicCAS(a + 4, 0, 7) == 0), atomicSub(a + 5, atomicExch(a + 6, 2));
        atomicMax(b, ~0u - i), atomicInc(b + 1, 6), atomicXor(b + 2, i == 3 || i == 4 ? i : 0);
        atomicMin(c, -(1ll << 40) * i), atomicAnd((unsigned long long*)c + 1, ~(1ull << i % 50));
    }""")
    found = kernel([0] * 7, np.uint32([0, 0, 0]), [0, 2**52 - 1], 10, 20)
    expected = [[76, -194, 511, 1, 7, -398, 2], [2**32 - 1, 200 % 7, 7], [-199 << 40, 3 << 50]]
    assert [x.numpy().tolist() for x in found] == expected


@pytest.mark.quick_for(_native.current_backend(), "emulator_reversed")
def test_slots_from_an_atomic_are_the_same_in_the_gradient(backend):
    kernel = gs.cuda_kernel("""__global__ void k(const float* x, float* kept, int* count) {
        const float v = x[blockIdx.x * blockDim.x + threadIdx.x];
        if (v > 1) kept[atomicAdd(count, 1)] = v * v;
    }""")
    x, upstream = tf.constant(X), np.arange(BLOCK) + 1.0
    kept, count = kernel(x, 0 * x, [0], 4, 16)
    assert count == (X > 1).sum()
    assert_close(kept[: count[0]], X[X > 1] ** 2, 1e-15)
    (found,) = gradients(lambda x: kernel(x, np.zeros(BLOCK), [0], 4, 16)[0], [x], upstream)
    assert_close(found, 2 * X * (X > 1) * np.cumsum(X > 1), 1e-15)


def test_threads_on_both_sides_of_a_branch_meet():
    kernel = gs.cuda_kernel("""__global__ void k(const float* x, float* y) {
        __shared__ float s[4], late[4];
        const int t = threadIdx.x;
        if (t >= 8) { late[t - 8] = x[t - 8]; return; }
        if (t < 4) { __syncthreads(); y[t] = s[t] * late[t]; }
        else { s[t - 4] = x[t - 4] * x[0]; __syncthreads(); }
    }""")
    assert_close(kernel(X[:4], X[:4], 1, 12), X[:4] ** 2 * X[0], 1e-15)
    gs.check_gradients(lambda x: kernel(x, 0 * x, 1, 12), X[:4])
