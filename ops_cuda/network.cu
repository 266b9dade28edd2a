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
// each part. The sums are what the activation was given, or what the reserve has kept of that. They
// give way to their gradients on the way back.
template <int kParts, class S, class T>
__device__ void run_rows(const NetworkJob& job, int64_t first, int rows, T* values, T* sums,
                         T* share, bool adds) {
  const int all_rows = kParts * rows, features = job.layers[0].inputs;
  const auto in_memory = [&](int r) { return r / rows * job.rows + first + r % rows; };
  const auto gradient = [&](const NetworkLayer& layer, T upstream, T sum) {
    const bool is_slope = job.reserve && !layer.is_piecewise;
    return is_slope ? math::up(upstream, sum) : through_activation(layer.activation, upstream, sum);
  };
  for_elements(all_rows, features, [&](int r, int k) {
    values[r * features + k] = static_cast<const S*>(job.x)[in_memory(r) * features + k];
  });

  for (int i = 0; i < job.layer_count; ++i) {
    const NetworkLayer& layer = job.layers[i];
    const int in = layer.inputs, out = layer.outputs;
    const bool is_last = i + 1 == job.layer_count;
    const S *w = static_cast<const S*>(layer.weights), *bias = static_cast<const S*>(layer.bias);
    const T* inputs = values;
    values += all_rows * in;
    sums += all_rows * in;
    for_elements(all_rows, out, [&](int r, int j) {
      const int64_t at = in_memory(r) * out + j;
      const auto kept = [&](int feature) {
        return static_cast<S*>(job.reserve) + feature * job.rows;
      };
      S* const y = is_last ? static_cast<S*>(job.y) : job.reserve ? kept(layer.values_at) : nullptr;
      T &value = values[r * out + j], &sum = sums[r * out + j];
      if (job.recalls()) {
        value = y[at];
        sum = layer.is_piecewise ? value : T(kept(layer.slopes_at)[at]);
      } else {
        T total = 0;
        for (int k = 0; k < in; ++k)
          total = math::fma(inputs[r * in + k], T(w[k * out + j]), total);
        sum = r < rows ? total + T(bias[j]) : total;
        value = kParts == 1 ? activate(layer.activation, sum) : sum;
        if (y) y[at] = S(value);
        if (job.reserve && !layer.is_piecewise) {
          kept(layer.slopes_at)[at] = S(through_activation(layer.activation, T(1), sum));
        }
      }
      if (is_last && job.upstream)
        sum = gradient(layer, static_cast<const S*>(job.upstream)[at], sum);
    });
    if constexpr (kParts > 1) {
      for_elements(!is_last, rows * out, [&](int, int at) {
        on_jet<kParts, T>(values + at, sums + at, rows * out, nullptr);
      });
    }
  }

  for (int layer = job.layer_count - 1; job.upstream && layer >= 0; --layer) {
    const int in = job.layers[layer].inputs, out = job.layers[layer].outputs;
    const S* w = static_cast<const S*>(job.layers[layer].weights);
    const T* d = sums;
    values -= all_rows * in;
    sums -= all_rows * in;
    for_elements(share ? in + 1 : 0, out, [&](int k, int j) {
      T sum = 0;
      for (int r = 0; r < (k < in ? all_rows : rows); ++r) {
        sum = math::fma(k < in ? values[r * in + k] : T(1), d[r * out + j], sum);
      }
      T& total = share[job.layers[layer].share_at + k * out + j];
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
        sums[at] = gradient(job.layers[layer - 1], upstream[0], sums[at]);
      } else {
        on_jet<kParts>(values + at, sums + at, rows * in, upstream);
      }
    });
  }
}

template <int kParts, class S>
__global__ void network_kernel(const __grid_constant__ NetworkJob job, int features) {
  using T = Computed<S>;
  GS_SHARED(Memory<T>, memory);
  constexpr int kHalf = kSharedBytes / sizeof(T) / 2;
  const int64_t most = kHalf / kParts / features;
  for (int64_t segment = blockIdx.x; segment < job.segments; segment += gridDim.x) {
    const int64_t begin = segment * job.segment_rows;
    const int64_t end = math::at_most(begin + job.segment_rows, job.rows);
    T* share = job.shares ? static_cast<T*>(job.shares) + segment * job.parameter_count : nullptr;
    for (int64_t first = begin; first < end; first += most) {
      run_rows<kParts, S>(job, first, math::at_most(most, end - first), memory.values,
                          memory.values + kHalf, share, first > begin);
    }
  }
}

}  // namespace

void CudaDevice::run_network(const NetworkJob& job) {
  int features = job.layers[0].inputs;
  for (int i = 0; i < job.layer_count; ++i) features += job.layers[i].outputs;
  with_stored_type(job.dtype, [&](auto element) {
    using S = decltype(element);
    const auto for_jets = job.parts == 2 ? network_kernel<2, S> : network_kernel<4, S>;
    launch_blocks(job.parts == 1 ? network_kernel<1, S> : for_jets, job.segments, stream_, job,
                  features);
  });
}

}  // namespace gs::cuda
