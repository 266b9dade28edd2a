// Reductions within warps, as normalisations and losses use them.

#include <cuda_runtime.h>

#include <cfloat>
#include <cstring>

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance >>= 1) {
    value += __shfl_xor_sync(kFullMask, value, distance);
  }
  return value;
}

// A warp takes a row, whose width is a multiple of 4. The block is (32, rows in a block).
__global__ void layer_norm(const float* __restrict__ x, const float* __restrict__ gamma,
                           const float* __restrict__ beta, float* __restrict__ out,
                           float* __restrict__ inverse_std, int rows, int width, float epsilon) {
  const int lane = threadIdx.x, row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  const int packs = width / 4;
  const float4* in = reinterpret_cast<const float4*>(x + (size_t)row * width);

  float sum = 0.0f;
  for (int i = lane; i < packs; i += kWarpSize) {
    const float4 v = in[i];
    sum += (v.x + v.y) + (v.z + v.w);
  }
  const float mean = warp_sum(sum) / width;

  // A second pass, because E[x^2] - E[x]^2 cancels when the mean is large.
  float squares = 0.0f;
  for (int i = lane; i < packs; i += kWarpSize) {
    float4 v = in[i];
    const float* parts = reinterpret_cast<const float*>(&v);
#pragma unroll
    for (int k = 0; k < 4; ++k) squares += (parts[k] - mean) * (parts[k] - mean);
  }
  const float scale = rsqrtf(warp_sum(squares) / width + epsilon);
  if (lane == 0) inverse_std[row] = scale;

  for (int i = lane; i < packs; i += kWarpSize) {
    const float4 v = in[i];
    const float4 g = __ldg(reinterpret_cast<const float4*>(gamma) + i);
    const float4 b = __ldg(reinterpret_cast<const float4*>(beta) + i);
    *reinterpret_cast<float4*>(&out[(size_t)row * width + 4 * i]) =
        make_float4((v.x - mean) * scale * g.x + b.x, (v.y - mean) * scale * g.y + b.y,
                    (v.z - mean) * scale * g.z + b.z, (v.w - mean) * scale * g.w + b.w);
  }
}

// As many values as one 128-bit instruction moves.
template <typename T>
struct alignas(16) Pack {
  static constexpr int kSize = sizeof(int4) / sizeof(T);
  T values[kSize];

  Pack() = default;
  __device__ explicit Pack(int4 raw) { memcpy(values, &raw, sizeof raw); }

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }

  __device__ static Pack load(const T* from) { return Pack(*reinterpret_cast<const int4*>(from)); }

  // For data that is not needed again, and so should not displace other data from the cache.
  __device__ static Pack load_streaming(const T* from) {
    return Pack(__ldcs(reinterpret_cast<const int4*>(from)));
  }

  __device__ void store_streaming(T* to) const {
    int4 raw;
    memcpy(&raw, values, sizeof raw);
    __stcs(reinterpret_cast<int4*>(to), raw);
  }
};

// Every thread gets the result. The block is made of whole warps.
template <typename Combine>
__device__ float block_all_reduce(float value, float identity, Combine combine) {
  __shared__ float of_warp[kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2) {
    value = combine(value, __shfl_down_sync(kFullMask, value, offset));
  }
  if (lane == 0) of_warp[warp] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarpSize ? of_warp[lane] : identity;
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, mask));
  }
  __syncthreads();
  return value;
}

// In place, with a block for each row. The width is a multiple of 4, and the scale is positive.
__global__ void packed_softmax(float* scores, int width, float scale) {
  using Floats = Pack<float>;
  float* row = scores + (size_t)blockIdx.x * width;
  const int first = threadIdx.x * Floats::kSize, stride = blockDim.x * Floats::kSize;

  float peak = -FLT_MAX;
  for (int i = first; i < width; i += stride) {
    const Floats pack = Floats::load(row + i);
    for (float value : pack.values) peak = fmaxf(peak, value);
  }
  peak = block_all_reduce(peak, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); });

  float total = 0.0f;
  for (int i = first; i < width; i += stride) {
    const Floats pack = Floats::load(row + i);
#pragma unroll
    for (int k = 0; k < Floats::kSize; ++k) total += __expf(scale * (pack[k] - peak));
  }
  const float norm = 1.0f / block_all_reduce(total, 0.0f, [](float a, float b) { return a + b; });

  for (int i = first; i < width; i += stride) {
    const Floats pack = Floats::load_streaming(row + i);
    Floats result;
#pragma unroll
    for (int k = 0; k < Floats::kSize; ++k) result[k] = __expf(scale * (pack[k] - peak)) * norm;
    result.store_streaming(row + i);
  }
}

// The idiom from before shuffles: a warp moves in step, so its last six rounds need no barrier.
__device__ void finish_in_warp(volatile float* partial, unsigned t) {
  partial[t] += partial[t + 32];
  partial[t] += partial[t + 16];
  partial[t] += partial[t + 8];
  partial[t] += partial[t + 4];
  partial[t] += partial[t + 2];
  partial[t] += partial[t + 1];
}

// The divergence of a normal that is cut off at 0 from a gamma prior, estimated from uniform noise.
// A block of 64 or more threads, a power of two, takes one latent variable.
__global__ void sampled_divergence(const float* location, const float* spread, const float* noise,
                                   float* divergence, float shape, float rate, int samples) {
  extern __shared__ float partial[];
  const unsigned t = threadIdx.x;
  const float mu = location[blockIdx.x], sigma = spread[blockIdx.x];
  const float mass = normcdff(mu / sigma);
  const float log_norms =
      lgammaf(shape) - shape * logf(rate) - logf(sigma * mass * sqrtf(2.0f * (float)M_PI));

  float sum = 0.0f;
  for (int i = t; i < samples; i += blockDim.x) {
    const float standard = sqrtf(2.0f) * erfinvf(1.0f - 2.0f * mass * noise[i]);
    const float z = fmaf(sigma, standard, mu);
    sum += log_norms - 0.5f * standard * standard - (shape - 1.0f) * logf(z) + rate * z;
  }
  partial[t] = sum;
  __syncthreads();
  for (unsigned active = blockDim.x / 2; active > 32; active >>= 1) {
    if (t < active) partial[t] += partial[t + active];
    __syncthreads();
  }
  if (t < 32) finish_in_warp(partial, t);
  if (t == 0) divergence[blockIdx.x] = partial[0] / samples;
}
