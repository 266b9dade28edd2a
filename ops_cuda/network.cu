// A narrow network. A block takes a few rows at a time through all its layers, and back, in shared
// memory. It alone adds to its segment's share of the parameters' gradient, so no atomics are
// needed.
#include "activations.cuh"
#include "cuda_device.h"
#include "math/jets.h"

namespace gs::cuda {
namespace {

constexpr int kSharedBytes = 48 * 1024;
static_assert(2 * 4 * kMaxNetworkFeatures * sizeof(double) <= kSharedBytes);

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

// One element of a stage, whose parts lie `distance` apart. Without an upstream gradient this
// activates `sum`. With one it replaces `sum` by its gradient.
template <int kParts, class T>
__device__ void on_jet(T* value, T* sum, int distance, const T* upstream) {
  T z[kParts], y[kParts];
  for (int i = 0; i < kParts; ++i) z[i] = sum[i * distance];
  if (upstream) {
    math::TanhJet<kParts>::gradient(upstream, *value, z);
  } else {
    math::TanhJet<kParts>::value(z, y);
    for (int i = 0; i < kParts; ++i) value[i * distance] = y[i];
  }
  for (int i = 0; i < kParts; ++i) sum[i * distance] = z[i];
}

// `values` and `sums` each hold a matrix for every stage, one after another, with `rows` rows for
// each part. The sums, which the activation was given, give way to their gradients on the way back.
template <int kParts, class S, class T>
__device__ void run_rows(const NetworkJob& job, int64_t first, int rows, T* values, T* sums,
                         T* share, bool adds) {
  const int all_rows = kParts * rows;
  const auto in_memory = [&](int r) { return r / rows * job.rows + first + r % rows; };
  const S* w = static_cast<const S*>(job.parameters);
  for_elements(all_rows, job.widths[0], [&](int r, int k) {
    values[r * job.widths[0] + k] = static_cast<const S*>(job.x)[in_memory(r) * job.widths[0] + k];
  });

  for (int layer = 0; layer < job.layers; ++layer) {
    const int in = job.widths[layer], out = job.widths[layer + 1];
    const bool is_last = layer + 1 == job.layers;
    const T* inputs = values;
    values += all_rows * in;
    sums += all_rows * in;
    for_elements(all_rows, out, [&](int r, int j) {
      T& sum = sums[r * out + j];
      if (is_last && job.upstream) {
        sum = static_cast<const S*>(job.upstream)[in_memory(r) * out + j];
        return;
      }
      T total = 0;
      for (int k = 0; k < in; ++k) total = math::fma(inputs[r * in + k], T(w[k * out + j]), total);
      sum = r < rows ? total + T(w[in * out + j]) : total;
      if (is_last) static_cast<S*>(job.y)[in_memory(r) * out + j] = S(sum);
    });
    for_elements(!is_last, rows * out, [&](int, int at) {
      if constexpr (kParts == 1) {
        values[at] = activate(job.activation, sums[at]);
      } else {
        on_jet<kParts, T>(values + at, sums + at, rows * out, nullptr);
      }
    });
    w += (in + 1) * out;
  }

  for (int layer = job.layers - 1; job.upstream && layer >= 0; --layer) {
    const int in = job.widths[layer], out = job.widths[layer + 1];
    const T* d = sums;
    values -= all_rows * in;
    sums -= all_rows * in;
    w -= (in + 1) * out;
    for_elements(share ? in + 1 : 0, out, [&](int k, int j) {
      T sum = 0;
      for (int r = 0; r < (k < in ? all_rows : rows); ++r) {
        sum = math::fma(k < in ? values[r * in + k] : T(1), d[r * out + j], sum);
      }
      T& total = share[w - static_cast<const S*>(job.parameters) + k * out + j];
      total = adds ? total + sum : sum;
    });
    for_elements(layer > 0 || job.dx ? rows : 0, in, [&](int r, int k) {
      T upstream[kParts] = {};
      for (int part = 0; part < kParts; ++part) {
        const int row = part * rows + r;
        T& sum = upstream[part];
        for (int j = 0; j < out; ++j) sum = math::fma(d[row * out + j], T(w[k * out + j]), sum);
        if (layer == 0) static_cast<S*>(job.dx)[in_memory(row) * in + k] = S(sum);
      }
      const int at = r * in + k;
      if (layer == 0) return;
      if constexpr (kParts == 1) {
        sums[at] = through_activation(job.activation, upstream[0], sums[at]);
      } else {
        on_jet<kParts>(values + at, sums + at, rows * in, upstream);
      }
    });
  }
}

template <int kParts, class S>
__global__ void network_kernel(const __grid_constant__ NetworkJob job, int features,
                               int64_t parameter_count) {
  using T = Computed<S>;
  GS_SHARED(Memory<T>, memory);
  constexpr int kHalf = kSharedBytes / sizeof(T) / 2;
  const int64_t most = kHalf / kParts / features;
  for (int64_t segment = blockIdx.x; segment < job.segments; segment += gridDim.x) {
    const int64_t begin = segment * job.segment_rows;
    const int64_t end = math::at_most(begin + job.segment_rows, job.rows);
    T* share = job.shares ? static_cast<T*>(job.shares) + segment * parameter_count : nullptr;
    for (int64_t first = begin; first < end; first += most) {
      run_rows<kParts, S>(job, first, math::at_most(most, end - first), memory.values,
                          memory.values + kHalf, share, first > begin);
    }
  }
}

}  // namespace

void CudaDevice::run_network(const NetworkJob& job) {
  int features = 0;
  for (int i = 0; i <= job.layers; ++i) features += job.widths[i];
  with_stored_type(job.dtype, [&](auto element) {
    using S = decltype(element);
    const auto for_jets = job.parts == 2 ? network_kernel<2, S> : network_kernel<4, S>;
    launch_blocks(job.parts == 1 ? network_kernel<1, S> : for_jets, job.segments, stream_, job,
                  features, job.parameter_count());
  });
}

}  // namespace gs::cuda
