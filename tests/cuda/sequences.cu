// Long loops over time: recurrences and attention.

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

__device__ __forceinline__ float sigmoid(float x) { return 1.0f / (1.0f + __expf(-x)); }

// A thread carries one channel through all the steps. Sequences are (batch, steps, channels).
__global__ void gated_recurrence(const float* __restrict__ x, const float* __restrict__ gate,
                                 const float* __restrict__ rate, float* __restrict__ out,
                                 float* __restrict__ state, int steps, int channels) {
  const int c = blockIdx.x * blockDim.x + threadIdx.x, batch = blockIdx.y;
  if (c >= channels) return;
  const int64_t start = (int64_t)batch * steps * channels + c;
  x += start;
  gate += start;
  out += start;

  const float fastest = log1pf(expf(rate[c]));
  float h = state[batch * channels + c];
  for (int t = 0; t < steps; ++t, x += channels, gate += channels, out += channels) {
    const float decay = __expf(-fastest * sigmoid(__ldcs(gate)));
    // The input's weight keeps the state's variance at that of the input.
    h = decay * h + sqrtf(1.0f - decay * decay) * __ldcs(x);
    __stcs(out, h);
  }
  state[batch * channels + c] = h;
}

// In the style of RWKV. A block takes a head, and each thread keeps one column of its state in
// registers. Sequences are (batch, tokens, heads, kSize), and the grid is (heads, batch).
template <int kSize>
__global__ void __launch_bounds__(kSize)
    linear_attention(int tokens, const float* __restrict__ receptance,
                     const float* __restrict__ key, const float* __restrict__ value,
                     const float* __restrict__ log_rate, const float* __restrict__ bonus,
                     float* __restrict__ out) {
  static_assert(kSize % 4 == 0, "shared memory is read four at a time");
  __shared__ __align__(16) float r[kSize], k[kSize], w[kSize], u[kSize];
  const int i = threadIdx.x, head = blockIdx.x, channels = gridDim.x * kSize;
  u[i] = bonus[head * kSize + i];

  float state[kSize] = {0};
  int at = blockIdx.y * tokens * channels + head * kSize + i;
  for (int t = 0; t < tokens; ++t, at += channels) {
    __syncthreads();
    r[i] = receptance[at];
    k[i] = key[at];
    w[i] = __expf(-__expf(log_rate[at]));
    __syncthreads();

    const float v = value[at];
    float y = 0.0f;
    auto advance = [&](float& cell, float read, float write, float decay, float boost) {
      const float fresh = write * v;
      y += read * (cell + boost * fresh);
      cell = cell * decay + fresh;
    };
#pragma unroll
    for (int j = 0; j < kSize; j += 4) {
      const float4 r4 = (float4&)r[j], k4 = (float4&)k[j], w4 = (float4&)w[j], u4 = (float4&)u[j];
      advance(state[j], r4.x, k4.x, w4.x, u4.x);
      advance(state[j + 1], r4.y, k4.y, w4.y, u4.y);
      advance(state[j + 2], r4.z, k4.z, w4.z, u4.z);
      advance(state[j + 3], r4.w, k4.w, w4.w, u4.w);
    }
    out[at] = y;
  }
}

// Causal attention that never stores its scores. A thread takes a query, and its block of kTile
// threads passes the keys through shared memory. Sequences are (heads, tokens, kDim).
template <int kDim, int kTile>
__global__ void online_attention(const float* __restrict__ queries, const float* __restrict__ keys,
                                 const float* __restrict__ values, float* __restrict__ out,
                                 float* __restrict__ log_sum, int tokens, float scale) {
  __shared__ float key_tile[kTile][kDim], value_tile[kTile][kDim];
  const int row = blockIdx.x * kTile + threadIdx.x;
  const size_t head = (size_t)blockIdx.y * tokens * kDim;
  const bool is_live = row < tokens;

  float q[kDim], sum[kDim] = {};
#pragma unroll
  for (int d = 0; d < kDim; ++d) q[d] = is_live ? scale * queries[head + row * kDim + d] : 0.0f;

  float peak = -INFINITY, total = 0.0f;
  for (int start = 0; start <= blockIdx.x * kTile; start += kTile) {
    const int count = min(kTile, tokens - start);
    for (int e = threadIdx.x; e < count * kDim; e += kTile) {
      key_tile[e / kDim][e % kDim] = keys[head + start * kDim + e];
      value_tile[e / kDim][e % kDim] = values[head + start * kDim + e];
    }
    __syncthreads();

    const int visible = is_live ? min(count, row - start + 1) : 0;
    for (int j = 0; j < visible; ++j) {
      float score = 0.0f;
#pragma unroll
      for (int d = 0; d < kDim; ++d) score += q[d] * key_tile[j][d];
      const float new_peak = fmaxf(peak, score);
      const float shrink = __expf(peak - new_peak), weight = __expf(score - new_peak);
      total = total * shrink + weight;
#pragma unroll
      for (int d = 0; d < kDim; ++d) sum[d] = sum[d] * shrink + weight * value_tile[j][d];
      peak = new_peak;
    }
    __syncthreads();
  }

  if (!is_live) return;
  const float norm = __frcp_rn(total);
#pragma unroll
  for (int d = 0; d < kDim; ++d) out[head + row * kDim + d] = sum[d] * norm;
  log_sum[blockIdx.y * tokens + row] = peak + __logf(total);
}
