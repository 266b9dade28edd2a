"""Parameters of every form, 16-bit reals, and reals that move as other types."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gradients

import gradsmith as gs

X = np.random.default_rng(0).uniform(0.5, 1.5, 16)

shift = gs.cuda_kernel("""
struct Options { float gain; bool flips; float weights[2]; const float* bias; };
__global__ void shift(const float* in, float* out, int3 size, Options options) {
  const int i = threadIdx.x, from = options.flips ? size.x - 1 - i : i;
  out[i] = options.gain * options.weights[i % 2] * in[from] + size.z;
  if (options.bias) out[i] += *options.bias;
}""")


def test_a_struct_is_a_tuple_or_a_dict():
    x, expected = X[:4], 3 * np.array([1, 2, 1, 2]) * X[:4][::-1] + 7
    named = {"flips": True, "bias": None, "weights": tf.constant([1.0, 2]), "gain": 3}
    for size in ((4, 1, 7), {"z": 7, "x": 4, "y": 1}, tf.constant([4, 1, 7]), np.array([4, 1, 7])):
        assert_close(shift(x, x, size, named, 1, 4), expected, 1e-15)
    gs.check_gradients(
        lambda x, gain, w, bias: shift(x, x, (4, 1, 7), (gain, True, w, bias), 1, 4),
        x,
        3.0,
        X[:2],
        X[:1],
    )


def test_a_struct_of_keras_tensors():
    x, bias = keras.Input([4], 1), keras.Input([1], 1)
    model = keras.Model([x, bias], shift(x, x, (4, 1, 0), (2, False, [1, 1], bias), 1, 4))
    assert_close(model([X[None, :4], X[None, :1]]), 2 * X[None, :4] + X[0], 1e-6)


@pytest.mark.parametrize(
    "size, options, message",
    [
        (4, (1, 0, (1, 1), None), r"size takes a tuple or a dict of \['x', 'y', 'z'\], not 4"),
        ((4, 1), (1, 0, (1, 1), None), "size takes 3 values"),
        ((4, 1, 1.5), (1, 0, (1, 1), None), "int size_z takes whole numbers"),
        ((4, 1, 1), {"gain": 1}, r"options takes the fields \['gain', .*not \['gain'\]"),
    ],
)
def test_a_wrong_struct(size, options, message):
    with pytest.raises(TypeError, match=f"shift: {message}"):
        shift(X, X, size, options, 1, 4)


def test_a_pointer_to_pointers_takes_a_list():
    kernel = gs.cuda_kernel("""__global__ void k(const float* const* parts, float** outs, int n) {
        for (int j = 0; j < n; ++j) outs[j % 2][threadIdx.x] += parts[j][threadIdx.x] * parts[0][j];
    }""")
    a, b, c = X[:4], X[4:8], X[8:12]
    even, odd = kernel([a, b, c], [0 * a, 0 * a], 3, 1, 4)
    assert_close(even, a * a[0] + c * a[2], 1e-15)
    assert_close(odd, b * a[1], 1e-15)
    gs.check_gradients(lambda a, b, c: kernel([a, b, c], [0 * a, 0 * a], 3, 1, 4), a, b, c)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"reads parts\[3\]"):
        kernel([a, b, c], [a, a], 4, 1, 4)
    with pytest.raises(TypeError, match="parts points to pointers, so it takes a list"):
        kernel(a, [a], 1, 1, 4)


def test_an_accessor_takes_its_sizes_from_the_tensor():
    kernel = gs.cuda_kernel("""__global__ void k(torch::PackedTensorAccessor64<float, 2> a) {
        for (int j = 0; j < a.size(1); ++j) a[threadIdx.x][j] *= a.stride(0) + j;
    }""")
    graph = tf.function(lambda a: kernel(a, 1, 2), input_signature=[tf.TensorSpec([None, None])])
    assert_close(graph(tf.ones([2, 3])), [[3, 4, 5]] * 2, 0)
    with pytest.raises(ValueError, match=r"a takes a tensor of rank 2, not the shape \(6,\)"):
        kernel(tf.ones(6), 1, 2)


def test_untyped_pointers_take_the_type_of_their_tensors():
    kernel = gs.cuda_kernel("""__global__ void k(const void* from, int4* to) {
        to[threadIdx.x] = static_cast<const int4*>(from)[1 - threadIdx.x];
    }""")
    for dtype, count in [(tf.int32, 8), (tf.float16, 16)]:
        x = tf.cast(tf.range(count), dtype)
        assert_close(kernel(x, 0 * x, 1, 2), np.roll(x, count // 2), 0)
    assert_close(gradients(lambda x: kernel(x, 0 * x, 1, 2), [x], x)[0], np.roll(x, 8), 0)


@pytest.mark.parametrize("name, dtype", [("half", tf.float16), ("__nv_bfloat16", tf.bfloat16)])
def test_atomics_on_narrow_reals_sum_in_float32(name, dtype):
    kernel = gs.cuda_kernel(
        """template <class T> __global__ void k(const T* x, const float* w, T* total) {
             for (int j = 0; j < 512; ++j) atomicAdd(total, x[j] * T(*w));
           }""",
        template_args=[name],
    )
    x, w = tf.ones(512, dtype), tf.constant([1.0])
    total = kernel(x, w, [0], 1, 64)
    assert (total.dtype, total.numpy().tolist()) == (dtype, [2**15])
    dx, dw = gradients(lambda x, w: kernel(x, w, [0], 1, 64), [x, w])
    assert (dx.dtype, dw.dtype, dx[0], dw[0]) == (dtype, tf.float32, 64, 2**15)


MOVES = """
union Both { uint4 raw; float v[4]; };
struct Item { float value; int from; };
template <class To, class From> __device__ To as(From x) { return *reinterpret_cast<To*>(&x); }
struct Packet {
  int4 raw;
  __device__ float at(int k) const { float v[4]; memcpy(v, &raw, sizeof v); return v[k]; }
};
"""
# Each sets r to in[4 * i + 1], or to h[8 * i + 3] if it names h.
WAYS = [
    """int4 raw = __ldcs(reinterpret_cast<const int4*>(in) + i); float v[4];
    memcpy(v, &raw, sizeof v); r = v[one];""",
    "int4 raw = {}; if (one) raw = ((const int4*)in)[i]; r = reinterpret_cast<float4&>(raw).y;",
    "float4 v = ((const float4*)in)[i]; r = (&v.x)[one];",
    "Both both; both.raw = ((const uint4*)in)[i]; r = both.v[one];",
    "int bits = (int&)in[4 * i + 1]; r = (float&)bits;",
    "r = Packet{((const int4*)in)[i]}.at(one);",
    "r = as<float2>(((const unsigned long long*)in)[2 * i]).y;",
    "r = *(const float*)((const char*)in + 16 * i + 4 * one);",
    "r = std::bit_cast<float>(one ? __float_as_uint(in[4 * i + 1]) : 0u);",
    "Item items[2] = {{in[0], 1}, {in[4 * i + 1], 0}}; r = items[items[0].from * one].value;",
    "float v[20]; memset(v, 0, sizeof v); memcpy(v + 2, in + 4 * i, 8 * one); r = v[3] + v[19];",
    """extern __shared__ int4 stage[]; stage[i] = ((const int4*)in)[i]; __syncthreads();
    r = ((float*)stage)[4 * i + 1];""",
    "float4 raw = ((const float4*)h)[i]; r = ((half2*)&raw)[one].y;",
    "unsigned pair = ((const uint4*)h)[i].y; r = __ushort_as_half(pair >> 16);",
    "half v[8]; *(int4*)v = ((const int4*)h)[i]; r = v[2 + one];",
    """__shared__ __align__(16) half tile[16]; ((float4*)tile)[i] = ((const float4*)h)[i];
    __syncthreads(); r = tile[8 * i + 3];""",
]


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.quick_for("dtype0")
@pytest.mark.quick_on_this_cpu
def test_reals_that_only_move_keep_their_gradients(dtype, device):
    parts = [f"{{ float r; {x} out[2 * {k} + i] = r * r; }}" for k, x in enumerate(WAYS)]
    kernel = gs.cuda_kernel(f"""{MOVES}
        __global__ void k(const float* in, const half* h, float* out, int one) {{
          const int i = threadIdx.x;
          {" ".join(parts)}
        }}""")

    def ours(x, h):
        return kernel(x, h, tf.zeros([len(WAYS), 2], dtype), 1, 1, 2, 32)

    def stock(x, h):
        return tf.stack([h[3::8] if "*)h" in way else x[1::4] for way in WAYS]) ** 2

    inputs = [tf.constant(X[:8], dtype), tf.constant(X[::-1], dtype)]
    for way, found, expected in zip(WAYS, ours(*inputs), stock(*inputs), strict=True):
        assert_close(found, expected, 1e-6, way)
    for found, expected in zip(gradients(ours, inputs), gradients(stock, inputs), strict=True):
        assert_close(found, expected, 1e-6)


@pytest.mark.quick_on_this_cpu
def test_bits_are_exact_where_no_gradient_flows(device):
    kernel = gs.cuda_kernel("""
        __global__ void k(const float* x, const unsigned* words, unsigned* bits, float* y) {
          const int i = threadIdx.x;
          bits[3 * i] = __float_as_uint(x[i]) ^ 1;
          bits[3 * i + 1] = __half_as_ushort(__float2half(x[i]));
          bits[3 * i + 2] = __bfloat16_as_ushort(__float2bfloat16(x[i]));
          y[2 * i] = __ushort_as_half(words[i]);
          y[2 * i + 1] = __float_as_int(x[i]) < 0 ? __uint_as_float(words[i] << 16) : x[i];
        }""")
    x = np.float32([1.00049, -1.00146, 65519, 65520, -3e-6, 6.1e-5, -0.0, np.inf, 1e-9, -0.3])
    words = np.uint32([0, 0x8001, 0x3FF, 0x400, 0x3C01, 0x7BFF, 0xFC00, 0x7E00, 0xB555, 0x4049])
    bits, y = kernel(x, words, np.zeros((10, 3), np.uint32), np.zeros((10, 2), np.float32), 1, 10)
    with np.errstate(over="ignore"):
        narrow = (x.astype(t.as_numpy_dtype).view(np.uint16) for t in (tf.float16, tf.bfloat16))
        np.testing.assert_array_equal(bits.numpy().T, [x.view(np.uint32) ^ 1, *narrow])
    shifted = np.where(np.signbit(x), (words << 16).view(np.float32), x)
    np.testing.assert_array_equal(y.numpy().T, [np.uint16(words).view(np.float16), shifted])


def test_a_cast_that_is_not_aligned_is_found():
    kernel = gs.cuda_kernel("__global__ void k(float* y, int n) { *(float*)((char*)y + n) = 1; }")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"line 1 casts y to .* not aligned"):
        kernel([0.0, 0], 2, 1, 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_integers_that_move_as_other_types(dtype):
    kernel = gs.cuda_kernel("""__global__ void k(const uint8_t* bytes, uint8_t* out, float* y) {
        __shared__ __align__(16) uint8_t tile[32];
        __shared__ float slot;
        *(int4*)tile = *(const int4*)bytes, tile[16] = 0, slot = __int_as_float(*bytes);
        __syncthreads();
        *out = tile[2 + tile[16]], *y = y[__float_as_int(slot)];
    }""")
    out, y = kernel(np.arange(1, 17, dtype=np.uint8), np.uint8([0]), dtype([5, 6]), 1, 1)
    assert (out[0], y[0]) == (3, 6)


def test_a_tensor_of_structs_with_reals_and_integers():
    kernel = gs.cuda_kernel("""struct Term { float value; int power; };
        __global__ void k(Term* terms, float* y) { *y = powf(terms->value, ++terms->power); }""")
    terms = tf.constant([3, np.int32(1).view(np.float32)])
    assert kernel(terms, [0], 1, 1)[0].numpy().view(np.int32)[1] == 2
    assert_close(gradients(lambda x: kernel(x, [0], 1, 1)[1], [terms])[0], [6, 0], 1e-6)


def test_a_pointer_to_bytes_takes_no_reals_unless_it_is_cast():
    source = "__global__ void k(unsigned char* y) { *(T*)y = 1; }"
    assert gs.cuda_kernel(source, defines={"T": "float"})(tf.zeros(1), 1, 1) == [1]
    with pytest.raises(TypeError, match=r"unsigned char\* y takes uint8, not float32"):
        gs.cuda_kernel(source, defines={"T": "unsigned char"})(tf.zeros(1), 1, 1)
