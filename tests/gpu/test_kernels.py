"""Users' kernels on a card: teams and tiles for formulas, and the launches of CUDA source."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, assert_close, gradients

import gradsmith as gs
from gradsmith import _native
from gradsmith._compiler.kernels import load
from gradsmith._runtime import nvrtc


@gs.kernel
def pairs(x, y):
    """(B, N), (B, M): sums, maxima and searches along the shared side."""
    product = gs.sin(x[:, :, None] * y[:, None, :])
    return gs.reduce_sum(product, 2), gs.reduce_max(product, 1), gs.top_k(product, 3)[1]


@gs.kernel
def rows(x):
    return gs.reduce_sum(gs.sin(x), 1), gs.reduce_sum(gs.cos(x), 0), gs.argmax(x, 1)


def assert_as_python(kernel, *inputs):
    def results(function):
        reals = gradients(lambda *x: list(function(*x)[:2]), list(inputs))
        return [*function(*inputs), *reals]

    for found, expected in zip(results(kernel), results(kernel.python), strict=True):
        assert_close(found, expected, 1e-12)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [tf.constant(random.normal(size=shape)) for shape in shapes]


@pytest.mark.parametrize("order", ["emulator", "emulator-reversed"])
@pytest.mark.parametrize("b, n, m", [(20, 19, 23), (17, 17, 300), (17, 257, 18), (18, 33, 513)])
def test_tiles(gpu, order, b, n, m):
    _native.use_backend(order)
    assert_as_python(pairs, *normal((b, n), (b, m)))


@gs.kernel
def systems(a, b):
    factor = gs.linalg.cholesky(a)
    return gs.linalg.cholesky_solve(factor, b), gs.linalg.solve(a[:, ::-1], factor)


@pytest.mark.parametrize("order", ["emulator", "emulator-reversed"])
def test_large_matrices(gpu, order):
    _native.use_backend(order)
    a, b = normal((2, 19, 19), (19, 3))
    assert_as_python(systems, a / 9 + 2 * np.eye(19), b)
    assert np.isnan(gs.kernel(gs.linalg.cholesky)(a)).sum() == 19 * 20


@pytest.mark.parametrize("multiprocessors", [2, 132])
@pytest.mark.parametrize("shape", [(17, 19), (18, 5000), (2100, 33), (40, 257)], ids=str)
def test_teams_and_segments(gpu, multiprocessors, shape):
    gpu.configure(multiprocessors=multiprocessors)
    assert_as_python(rows, *normal(shape))


def test_a_team_keeps_the_first_of_equals_and_of_nans(gpu):
    x = np.zeros((18, 100))
    x[1, [70, 33, 34]], x[2, [90, 41]], x[2, 3], x[3] = 1, np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(rows(x)[2][:4], [0, 33, 41, 0])


def test_few_long_rows_fill_the_card(gpu):
    gpu.pose_as_a_large_card()
    total, x = gs.kernel(lambda x: gs.reduce_sum(x * x, 1)), tf.ones((17, 20_000))
    assert gpu.events_of(lambda: assert_close(total(x), [20_000] * 17, 0))["launch"][0] >= 132


def test_many_float32_atomics_share_out_among_copies(gpu):
    total = gs.kernel(lambda x, places: gs.scatter_add(x, places, 1))
    assert_close(total(tf.fill([10**6], 0.1), tf.zeros(10**6, tf.int32)), [1e5], 1e-5)
    assert "static_cast<double*>" not in total.source("cuda")


def code_of(kernel, gradient=False):
    """What NVRTC makes of the latest call, and its log."""
    loaded = load(kernel._latest.text)
    loaded = loaded.gradient((0,), (0,)) if gradient else loaded
    source = loaded.executable([], [True], cuda=True).source
    return nvrtc.compiled(source.encode(), 90, ROOT / "ops_cc", "--ptxas-options=-v")


HUNGRY = """__global__ void hungry(const float* x, float* y) {
    float kept[96], product = 1;
    #define STEP(i) kept[i] = sinf(x[threadIdx.x] * product), product *= kept[i];
    #define FOUR(f, i) f(i) f(i + 1) f(i + 2) f(i + 3)
    #define MANY(f, i) FOUR(f, i) FOUR(f, i + 4) FOUR(f, i + 8) FOUR(f, i + 12)
    MANY(STEP, 0) MANY(STEP, 16)
    y[threadIdx.x] = product + x[threadIdx.x];
}"""


def test_a_gradient_with_1024_threads_has_the_registers(gpu):
    """The mock refuses a block that is larger than the bounds of its code."""
    kernel, x = gs.cuda_kernel(HUNGRY), tf.zeros(1024)
    assert_close(gradients(lambda x: kernel(x, x * 0, 1, 1024), [x])[0], np.ones(1024), 0)
    _, log = code_of(kernel, gradient=True)
    used = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", log, re.S))
    assert int(used["kernel_wide"]) * 1024 <= 65536 < int(used["kernel"]) * 1024


LOCAL = """__global__ void local(const float* x, float* y, int n) {
    float large[16001];
    char flags[301];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    large[i * n] = x[i], flags[i] = 2;
    y[i] = large[i * n] * large[i * n] * flags[i] + large[n + 1];
}"""


@pytest.mark.parametrize(
    "settings", [{}, {"max_allocation": 10**6}, {"memory_bytes": 10**6}], ids=str
)
def test_large_local_arrays_take_memory_only_for_threads_under_way(gpu, settings):
    gpu.pose_as_a_large_card()
    gpu.configure(**settings)
    kernel, x = gs.cuda_kernel(LOCAL), tf.range(40.0)
    events = gpu.events_of(lambda: assert_close(kernel(x, x, 399, 10, 4), 2 * x * x, 0))
    assert len(events["launch"]) == 1 and max(events["allocate"]) <= (
        10**6 if settings else 40 * 70_000
    )
    assert_close(gradients(lambda x: kernel(x, x * 0, 399, 10, 4), [x])[0], 4 * x, 0)
    assert set(re.findall(r"(\d+) bytes stack frame", code_of(kernel)[1])) == {"0"}


TAPED = """__global__ void taped(float* x, int steps) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float y = x[i];
    for (int step = 0; step < (i == 0 ? steps : 1); ++step) y = sinf(y);
    x[i] = y;
}"""


def test_a_long_tape_leaves_the_launch_in_one_piece(gpu):
    kernel = gs.cuda_kernel(TAPED)

    def slopes(blocks):
        return gradients(lambda x: kernel(x, 100_000, blocks, 128), [tf.zeros(128 * blocks)])[0]

    assert_close(slopes(4), np.ones(512), 0)  # Which grows the tape.
    gpu.pose_as_a_large_card(runs_kernels=False)
    _, backward = gpu.events_of(lambda: slopes(2000))["launch"]
    assert backward >= 4 * 132


@pytest.mark.parametrize("mode", ["eager", "unknown lengths", "xla"])
def test_a_call_waits_once(gpu, mode):
    kernel = gs.cuda_kernel(TAPED)

    def call(x):
        return kernel(x, 1, tf.size(x) // 4, 4)

    signature = [tf.TensorSpec([None])]
    function = call if mode == "eager" else tf.function(call, signature, jit_compile=mode == "xla")
    events = gpu.events_of(lambda: assert_close(function(tf.ones(8)), np.sin(np.ones(8)), 1e-6))
    assert len(events["wait"]) == 1


def test_the_scratch_memory_of_a_loop_does_not_grow_with_its_steps(gpu):
    kernel = gs.kernel(lambda xs, h: gs.foldl(lambda h, x: h * x / gs.reduce_sum(h), xs, h))
    compiled = tf.function(kernel, jit_compile=True, autograph=False)

    def allocated(steps):
        call = functools.partial(compiled, tf.ones(steps), tf.ones(40_000))
        return gpu.events_of(lambda: assert_close(call(), np.full(40_000, 1 / 40_000), 1e-5))[
            "allocate"
        ]

    assert len(few := allocated(20)) > 1 and allocated(30) == few


def test_a_long_while_waits_after_few_of_its_steps(gpu):
    @gs.kernel
    def raised(x):
        return gs.while_loop(lambda x: gs.reduce_sum(x) < 50 * 200, lambda x: x + 1, [x])[0]

    events = gpu.events_of(lambda: assert_close(raised(tf.zeros(50)), np.full(50, 200), 0))
    assert len(events["wait"]) < 40


def test_more_shared_memory_is_asked_for(gpu):
    kernel = gs.cuda_kernel("""__global__ void k(float* x, int i) {
        extern __shared__ float s[];
        s[i] = *x; __syncthreads(); *x = 2 * s[i];
    }""")
    assert kernel([3.0], 49_999, 1, 1, 200_000) == [6]
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"250000 bytes .* the emulator has 232448"
    ):
        kernel([3.0], 0, 1, 1, 250_000)


EDGES = """__constant__ float table[] = {INFINITY, -INFINITY, NAN, 1};
__global__ void edges(const double* x, long long* out, int most, long long widest) {
    int i = threadIdx.x;
    out[i] = (int)x[i];
    out[4 + i] = (long long)table[i];
    out[8 + i] = (most + i > most) + 2 * (widest + i > widest)
        + 4 * (most * (i + 1) / (i + 1) == most);
}"""


def test_nans_infinities_and_overflow_mean_the_same_on_both_devices(device):
    kernel, most, widest = gs.cuda_kernel(EDGES), 2**31 - 1, 2**63 - 1
    found = kernel([np.nan, 1e30, -1e30, -2.5], np.zeros(12, np.int64), most, widest, 1, 4)
    expected = [0, most, -most - 1, -2, widest, -widest - 1, 0, 1, 4, 0, 0, 0]
    np.testing.assert_array_equal(found, expected)
    code, _ = code_of(kernel)
    assert np.float32([np.inf, -np.inf]).tobytes() in code
    # Only unsigned sums wrap in CUDA, and its conversion of a NaN from a double is not 0.
    source = load(kernel._latest.text).executable([], [True], cuda=True).source
    ptx = nvrtc.compiled(source.encode(), 999, ROOT / "ops_cc")[0].decode()
    assert re.search(r"setp\.(nan|num|neu?|eq)\.f64", ptx) and re.search(
        r"setp\.[gl][te]\.s32", ptx
    )
