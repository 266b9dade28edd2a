// Parts of a language model, on narrow or untyped tensors.

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/cub.cuh>

namespace cg = cooperative_groups;

// Adds x to the residual stream and normalises the sum. A tile takes a row, whose width is even.
template <int kLanes>
__global__ void add_rms_norm(const __half* __restrict__ x, const __half* __restrict__ weight,
                             __half* __restrict__ out, __half* __restrict__ residual,
                             float* __restrict__ inverse_rms, int rows, int width, float epsilon) {
  cg::thread_block block = cg::this_thread_block();
  cg::thread_block_tile<kLanes> tile = cg::tiled_partition<kLanes>(block);
  const int row = blockIdx.x * tile.meta_group_size() + tile.meta_group_rank();
  if (row >= rows) return;

  const int pairs = width / 2;
  const half2* x2 = reinterpret_cast<const half2*>(x) + row * pairs;
  const half2* weight2 = reinterpret_cast<const half2*>(weight);
  half2* residual2 = reinterpret_cast<half2*>(residual) + row * pairs;
  half2* out2 = reinterpret_cast<half2*>(out) + row * pairs;

  float squares = 0.0f;
  for (int i = tile.thread_rank(); i < pairs; i += tile.size()) {
    const half2 sum = __hadd2(x2[i], residual2[i]);
    residual2[i] = sum;
    const float2 wide = __half22float2(sum);
    squares += wide.x * wide.x + wide.y * wide.y;
  }
  const float scale = rsqrtf(cg::reduce(tile, squares, cg::plus<float>()) / width + epsilon);
  // Every lane holds the same value, so the store needs no branch.
  inverse_rms[row] = scale;

  for (int i = tile.thread_rank(); i < pairs; i += tile.size()) {
    const half2 sum = residual2[i];
    const half2 unit = __floats2half2_rn(__low2float(sum) * scale, __half2float(sum.y) * scale);
    out2[i] = __hmul2(unit, weight2[i]);
  }
}

// The probabilities for top-p sampling, from logits in descending order. A block takes a row of at
// most kThreads * kItems.
template <int kThreads, int kItems>
__global__ void nucleus(const __nv_bfloat16* __restrict__ logits,
                        __nv_bfloat16* __restrict__ probabilities, int* __restrict__ sizes,
                        int width, float temperature, float top_p) {
  using Scan = cub::BlockScan<float, kThreads>;
  using Sum = cub::BlockReduce<float, kThreads>;
  using Max = cub::BlockReduce<int, kThreads>;
  __shared__ union {
    typename Scan::TempStorage scan;
    typename Sum::TempStorage sum;
    typename Max::TempStorage max;
  } scratch;
  __shared__ float norm;

  logits += (size_t)blockIdx.x * width;
  probabilities += (size_t)blockIdx.x * width;
  const int first = threadIdx.x * kItems;
  const float peak = __bfloat162float(logits[0]);

  float mass[kItems], before[kItems], total;
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const int i = first + k;
    mass[k] = i < width ? expf((static_cast<float>(logits[i]) - peak) / temperature) : 0.0f;
  }
  Scan(scratch.scan).ExclusiveSum(mass, before, total);
  __syncthreads();

  int end = 0;
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    if (first + k < width && before[k] < top_p * total) {
      end = first + k + 1;
    } else {
      mass[k] = 0.0f;
    }
  }
  const float kept = Sum(scratch.sum).Sum(mass);
  __syncthreads();
  end = Max(scratch.max).Reduce(end, [](int a, int b) { return a > b ? a : b; });
  if (threadIdx.x == 0) {
    norm = 1.0f / kept;
    sizes[blockIdx.x] = end;
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    if (first + k < width) probabilities[first + k] = __float2bfloat16(mass[k] * norm);
  }
}

// A mixture of experts. A block queues those of its tokens that chose expert blockIdx.y, so that
// no thread idles in the products. The pointers are untyped, as behind a C interface.
template <typename T>
__global__ void routed_experts(const void* tokens_data, const void* weights_data,
                               const void* choices_data, const float* gates, void* out_data,
                               int* load, int n, int inputs, int outputs) {
  extern __shared__ int queue[];
  __shared__ int length;
  const int expert = blockIdx.y;
  const T* tokens = static_cast<const T*>(tokens_data);
  const T* weights = static_cast<const T*>(weights_data) + (size_t)expert * outputs * inputs;
  const int* choices = (const int*)choices_data;
  T* out = static_cast<T*>(out_data);

  if (threadIdx.x == 0) length = 0;
  __syncthreads();
  const int mine = blockIdx.x * blockDim.x + threadIdx.x;
  if (mine < n && choices[mine] == expert) queue[atomicAdd(&length, 1)] = mine;
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(load + expert, length);

  for (int job = threadIdx.x; job < length * outputs; job += blockDim.x) {
    const int token = queue[job / outputs], column = job % outputs;
    float sum = 0.0f;
    for (int k = 0; k < inputs; ++k) {
      sum += float(tokens[token * inputs + k]) * float(weights[column * inputs + k]);
    }
    out[token * outputs + column] = T(gates[token] * sum);
  }
}
