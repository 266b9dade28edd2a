// A narrow network. A block takes a few rows at a time through all its layers, and back, in shared
// memory. It alone adds to its segment's share of the parameters' gradient, so no atomics are needed.
#include "activations.cuh"
#include "cuda_device.h"

namespace gs::cuda {
namespace {

constexpr int kSharedBytes = 48 * 1024;
static_assert(2 * kMaxNetworkFeatures * sizeof(double) <= kSharedBytes);

template <class T>
struct Memory {
  T values[kSharedBytes / sizeof(T)];
};

// Calls visit(row, column) on all of a matrix, and waits for the whole block.
template <class Visit>
__device__ void for_elements(int rows, int columns, Visit visit) {
  for (int item = threadIdx.x; item < rows * columns; item += kThreads) {
    visit(item / columns, item % columns);
  }
  __syncthreads();
}

// `values` and `sums` each hold one matrix of `rows` rows for every stage, one after another. The
// sums, which the activation was given, are replaced by their gradients on the way back.
template <class T>
__device__ void run_rows(const NetworkJob& job, int64_t first, int rows, T* values, T* sums,
                         T* share, bool adds) {
  const T* w = static_cast<const T*>(job.parameters);
  const T* x = static_cast<const T*>(job.x) + first * job.widths[0];
  for_elements(1, rows * job.widths[0], [&](int, int i) { values[i] = x[i]; });

  for (int layer = 0; layer < job.layers; ++layer) {
    const int in = job.widths[layer], out = job.widths[layer + 1];
    const bool is_last = layer + 1 == job.layers;
    for_elements(rows, out, [&](int r, int j) {
      const int at = rows * in + r * out + j;
      const int64_t result = (first + r) * out + j;
      if (is_last && job.upstream) {
        sums[at] = static_cast<const T*>(job.upstream)[result];
        return;
      }
      T sum = 0;
      for (int k = 0; k < in; ++k) sum = math::fma(values[r * in + k], w[k * out + j], sum);
      sum += w[in * out + j];
      if (is_last) {
        static_cast<T*>(job.y)[result] = sum;
      } else {
        sums[at] = sum;
        values[at] = activate(job.activation, sum);
      }
    });
    values += rows * in;
    sums += rows * in;
    w += (in + 1) * out;
  }

  for (int layer = job.layers - 1; job.upstream && layer >= 0; --layer) {
    const int in = job.widths[layer], out = job.widths[layer + 1];
    const T* d = sums;
    values -= rows * in;
    sums -= rows * in;
    w -= (in + 1) * out;
    for_elements(share ? in + 1 : 0, out, [&](int k, int j) {
      T sum = 0;
      for (int r = 0; r < rows; ++r) {
        sum = math::fma(k < in ? values[r * in + k] : T(1), d[r * out + j], sum);
      }
      T& total = share[w - static_cast<const T*>(job.parameters) + k * out + j];
      total = adds ? total + sum : sum;
    });
    for_elements(layer > 0 || job.dx ? rows : 0, in, [&](int r, int k) {
      T sum = 0;
      for (int j = 0; j < out; ++j) sum = math::fma(d[r * out + j], w[k * out + j], sum);
      if (layer == 0) {
        static_cast<T*>(job.dx)[(first + r) * in + k] = sum;
      } else {
        sums[r * in + k] = through_activation(job.activation, sum, sums[r * in + k]);
      }
    });
  }
}

template <class T>
__global__ void network_kernel(const __grid_constant__ NetworkJob job, int features,
                               int64_t parameter_count) {
  GS_SHARED(Memory<T>, memory);
  constexpr int kHalf = kSharedBytes / sizeof(T) / 2;
  const int64_t most = kHalf / features;
  for (int64_t segment = blockIdx.x; segment < job.segments; segment += gridDim.x) {
    const int64_t begin = segment * job.segment_rows;
    const int64_t end = math::at_most(begin + job.segment_rows, job.rows);
    T* share = job.shares ? static_cast<T*>(job.shares) + segment * parameter_count : nullptr;
    for (int64_t first = begin; first < end; first += most) {
      run_rows(job, first, math::at_most(most, end - first), memory.values, memory.values + kHalf,
               share, first > begin);
    }
  }
}

}  // namespace

void CudaDevice::run_network(const NetworkJob& job) {
  int features = 0;
  for (int i = 0; i <= job.layers; ++i) features += job.widths[i];
  with_compute_type(job.dtype, [&](auto zero) {
    launch_blocks(network_kernel<decltype(zero)>, job.segments, stream_, job, features,
                  job.parameter_count());
  });
}

}  // namespace gs::cuda
