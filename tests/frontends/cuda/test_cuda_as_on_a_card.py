"""Valid CUDA that is easy to get subtly wrong gives what CUDA's guide says, or a clear error."""

from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs

X = np.float32([1, 2, 3, 4])
SHARED = "extern __shared__ char raw[]; float* s = (float*)raw; int* k = (int*)raw;"


def block_of_four(body):
    kernel = gs.cuda_kernel(f"""__global__ void k(const float* in, float* out) {{
        const int t = threadIdx.x; {SHARED}
        {body}
    }}""")
    return lambda x: kernel(x, tf.zeros_like(x), 1, 4, 64)


def assert_gives(body, expected):
    kernel = block_of_four(body)
    assert_close(kernel(X), expected, 0)
    gs.check_gradients(kernel, np.float64(X) + 0.1, order=2)


def assert_stops(body, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        block_of_four(body)(X)


SUM = "__syncthreads(); atomicAdd(s, in[t]); __syncthreads(); out[t] = s[t];"
FILL = "s[t] = in[t]; k[4 + t] = t; __syncthreads();"
OVERLAYS = {
    "memset": (f"{FILL} if (t == 0) memset(raw, 0, 16); {SUM}", [10, 0, 0, 0]),
    "bytes": (f"{FILL} raw[t] = 0; {SUM}", [10, 2, 3, 4]),
    "apart": (f"{FILL} out[t] = s[k[7 - t]] * k[4 + t];", [0, 3, 4, 3]),
    "bits": (f"{FILL} out[t] = in[t] * (k[t] == 0x40400000);", [0, 0, 3, 0]),
    "byte": (f"{FILL} raw[32 + t] = 1; out[t] = in[t] * (raw[4 * t + 3] == 0x40);", [0, 2, 3, 4]),
    "integer": (f"{FILL} if (t % 2) k[t] = 0x40a00000; out[t] = s[t] * in[t];", [1, 10, 9, 20]),
    "moved": (f"{FILL} k[8 + t] = k[3 - t]; out[t] = s[8 + t] * in[t];", [4, 6, 6, 4]),
    "counts": (
        f"{FILL} s[t] = 0; __syncthreads(); atomicAdd(k + t / 3, 1); __syncthreads();"
        "s[8 + t] = in[t]; out[t] = s[8 + t] * k[t];",
        [3, 2, 0, 0],
    ),
}


@pytest.mark.parametrize("name", OVERLAYS)
@pytest.mark.quick_on_this_cpu
@pytest.mark.quick_for("bytes", "apart", "moved")
def test_shared_memory_is_one_array_of_bytes(name, device):
    assert_gives(*OVERLAYS[name])


@pytest.mark.parametrize(
    "body, message",
    [
        ("out[t] = k[t];", "line 3 reads raw as another type than it wrote: .* no gradient"),
        ("raw[4 * t] = 1; out[t] = s[t];", "one float32 of s, whose bytes were written as several"),
        ("atomicAdd(s + 5, 1.f); out[t] = 1;", "atomic on float32 where s holds another type"),
    ],
)
def test_overlays_that_cannot_be_followed(body, message):
    assert_stops(FILL + body, message)


SWAP = "__shfl_xor_sync(0xf, in[t], 1)"
MEETINGS = {
    "sides": (f"if (t & 1) out[t] = 2 * {SWAP}; else out[t] = {SWAP};", [2, 2, 4, 6]),
    "return": (f"if (t & 1) {{ out[t] = 2 * {SWAP}; return; }} out[t] = {SWAP};", [2, 2, 4, 6]),
    "chain": (f"out[t] = t == 0 ? {SWAP} : t == 1 ? 2 * {SWAP} : 3 * {SWAP};", [2, 2, 12, 9]),
    "sender": (
        "if (t == 2) __shfl_sync(~0u, in[t] * in[t], 0); else out[t] = __shfl_sync(~0u, 0.f, 2);",
        [9, 9, 0, 9],
    ),
    "own_first": (
        """float v = in[t];
        if (t < 2) v = __shfl_xor_sync(3, v, 1), out[t] = __shfl_xor_sync(0xf, v, 2);
        else out[t] = __shfl_xor_sync(0xf, v, 2);""",
        [3, 4, 2, 1],
    ),
    "votes": (
        "if (t & 1) out[t] = in[t] * __ballot_sync(0xf, t > 1); else __ballot_sync(0xf, true);",
        [0, 26, 0, 52],
    ),
    "tiles": (
        """auto pair = cg::tiled_partition<2>(cg::this_thread_block());
        if (t & 1) out[t] = pair.shfl(in[t], 0); else out[t] = -pair.shfl(in[t], 1);
        if (t < 2) out[t] += pair.shfl(in[t], 0);
        out[t] += pair.shfl(in[t], 1);""",
        [1, 4, 0, 7],
    ),
    "returned": (
        "for (int j = 0; j < t; ++j) out[t] += __shfl_sync(~0u, in[t], 3);",
        [0, 4, 8, 12],
    ),
    "barrier": (
        f"if (t < 2) out[t] = {SWAP}; __syncthreads(); out[t] += {SWAP};",
        [4, 2, 4, 3],
    ),
}


@pytest.mark.parametrize("name", MEETINGS)
@pytest.mark.quick_on_this_cpu
def test_lanes_meet_on_the_two_sides_of_a_branch(name, device):
    assert_gives(*MEETINGS[name])


@pytest.mark.parametrize(
    "body",
    [
        f"if (t & 1) out[t] = {SWAP}; if (!(t & 1)) out[t] = {SWAP};",
        f"for (int j = 0; j < 2; ++j) if (t % 2 == j) out[t] = {SWAP};",
        f"if (t & 1) for (int j = 0; j < in[0]; ++j) out[t] = {SWAP}; else out[t] = {SWAP};",
        f"for (int j = 0; j < t; ++j) out[t] += {SWAP}; out[t] += {SWAP};",
    ],
)
def test_lanes_that_would_meet_elsewhere(body):
    assert_stops(body, "lanes wait at another shuffle or vote for one that comes to that on line 3")


@pytest.mark.parametrize(
    "name, word, dtype", [("half", "half", tf.float16), ("nv_bfloat16", "bfloat16", tf.bfloat16)]
)
@pytest.mark.quick_on_this_cpu
def test_narrow_reals_round_at_each_step(name, word, dtype, device):
    kernel = gs.cuda_kernel(f"""__global__ void k(const float* in, float* out, {name} third) {{
        const float x = in[threadIdx.x];
        float* y = out + 7 * threadIdx.x;
        {name} h = __float2{word}(x), sum = h;
        sum += third;
        y[0] = h, y[1] = h * third + h, y[2] = sum, y[3] = __hdiv(h, third);
        y[4] = __float2{word}_rd(x), y[5] = __float2{word}_ru(x), y[6] = __float2{word}_rz(x);
    }}""")
    x, narrow = (
        np.float32([1.0001, 1000.3, 70000, -65519, -3e-6, 2049, 0.5, -1e-9]),
        dtype.as_numpy_dtype,
    )
    with np.errstate(over="ignore"):
        h, third = x.astype(narrow), narrow(1 / 3)
        below, above = (np.nextafter(h, narrow(end)) for end in (-np.inf, np.inf))
        down, up = np.where(h > x, below, h), np.where(h < x, above, h)
        expected = [h, h * third + h, h + third, h / third, down, up, np.where(x < 0, up, down)]

    def ours(x):
        return kernel(x, tf.zeros([8, 7], x.dtype), 1 / 3, 1, 8)

    np.testing.assert_array_equal(ours(tf.constant(x)).numpy().T, np.float32(expected))
    assert_close(gradients(lambda x: ours(x)[:, 0], [tf.constant(x)])[0], np.ones(8), 0)
    gs.check_gradients(ours, np.linspace(1, 2, 8))


def test_a_slot_depends_on_the_later_atomics_of_other_threads(device):
    kernel = gs.cuda_kernel("""__global__ void k(const float* in, float* out, int* count) {
        out[atomicAdd(count, 1)] = in[blockIdx.x];
        atomicAdd(count, 1);
    }""")
    gs.check_gradients(lambda x: kernel(x, np.zeros(8), np.int32([0]), 4, 1)[0], np.float64(X))


EXACT = {
    "__fadd_{}(a, b)": lambda a, b, c: a + b,
    "__fmul_{}(a, b)": lambda a, b, c: a * b,
    "__fdiv_{}(a, b)": lambda a, b, c: a / b,
    "__fmaf_{}(a, b, c)": lambda a, b, c: a * b + c,
    "__double2float_{}(double(a) * c)": lambda a, b, c: a * c,
    "__ll2float_{}(-(1ll << 61) - (a > 0))": lambda a, b, c: -(2**61) - (a > 0),
}


@pytest.mark.quick_on_this_cpu
def test_arithmetic_rounds_in_the_named_direction(device):
    calls = [text.format(mode) for text in EXACT for mode in ("rd", "ru", "rz")]
    kernel = gs.cuda_kernel(f"""__global__ void k(const float3* in, float* out) {{
        const auto [a, b, c] = in[threadIdx.x];
        out += {len(calls)} * threadIdx.x;
        {"".join(f"*out++ = {call};" for call in calls)}
    }}""")

    def neighbours(exact):
        near = np.float32(np.clip(float(exact), -(most := float(np.finfo("f").max)), most))
        down = np.nextafter(near, np.float32(-np.inf)) if Fraction(float(near)) > exact else near
        up = np.nextafter(near, np.float32(np.inf)) if Fraction(float(near)) < exact else near
        return down, up, down if exact > 0 else up

    usual = np.random.default_rng(0).normal(size=(40, 3))
    x = np.float32([*usual, [2.7, 2**23, 1], [1, -1e-10, 2], [4, 2, -8], [3e38, 2e38, -2]])
    rows = ([Fraction(float(number)) for number in row] for row in x)
    with np.errstate(over="ignore"):
        expected = [[y for f in EXACT.values() for y in neighbours(f(*row))] for row in rows]
    np.testing.assert_array_equal(kernel(x, np.zeros_like(expected), 1, len(x)), expected)


def test_a_rounded_product_has_the_gradient_of_the_plain_one():
    gs.check_gradients(block_of_four("out[t] = __fmul_ru(in[t], in[3 - t]);"), np.float64(X) / 7)


def test_products_of_24_bits():
    body = "out[t] = in[t] * (t % 2 ? __mul24(0x1fffffe, t) : (int)__umul24(0x3000002, t));"
    assert_close(block_of_four(body)(X), [0, -4, 12, -24], 0)
