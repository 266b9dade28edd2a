// Softmax, its logarithm and their gradients, each in one launch. A block takes a few rows, and
// comes back to them while they are in the cache.
#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

// A thread sums its values plainly, so longer rows are left to the reductions, which cascade.
constexpr int64_t kMaxValues = 1024, kMinValues = 4;

// A block has so many threads for each of its rows. It is a power of two.
struct Layout {
  int lanes;
  int64_t blocks;
};

template <class T>
struct Exchange {
  T values[kThreads];
};

// Over the threads whose numbers differ only in the bits from `low` up to, but not with, `high`.
template <class T>
__device__ T fold_threads(Fold fold, T value, int low, int high, Exchange<T>& exchange) {
  for (int distance = low; distance < high; distance *= 2) {
    if (distance < kWarp) {
      value = combine(fold, value, __shfl_xor_sync(~0u, value, distance));
      continue;
    }
    exchange.values[threadIdx.x] = value;
    __syncthreads();
    value = combine(fold, value, exchange.values[threadIdx.x ^ distance]);
    __syncthreads();
  }
  return value;
}

template <class S>
__global__ void softmax_kernel(const SoftmaxJob job, const Layout layout) {
  using T = Computed<S>;
  GS_SHARED(Exchange<T>, exchange);
  const S *logits = static_cast<const S*>(job.logits), *value = static_cast<const S*>(job.value);
  const S* upstream = static_cast<const S*>(job.upstream);

  // Neighbouring threads read neighbouring values: along a row, or else along `inner`.
  const int rows = kThreads / layout.lanes, low = job.inner == 1 ? 1 : rows;
  const int lane = threadIdx.x / low % layout.lanes;
  const int own_row = job.inner == 1 ? threadIdx.x / layout.lanes : threadIdx.x % rows;

  for (int64_t block = blockIdx.x; block < layout.blocks; block += gridDim.x) {
    const int64_t row = block * rows + own_row;
    const int64_t start = row / job.inner * job.length * job.inner + row % job.inner;
    const int64_t end = row < job.outer * job.inner ? start + job.length * job.inner : 0;
    const auto for_each = [&](auto visit) {
      for (int64_t at = start + lane * job.inner; at < end; at += layout.lanes * job.inner)
        visit(at);
    };
    const auto fold_row = [&](Fold fold, auto term) {
      T total = identity_of(fold);
      for_each([&](int64_t at) { total = combine(fold, total, term(at)); });
      return fold_threads(fold, total, low, low * layout.lanes, exchange);
    };

    // A 16-bit value is too coarse to take differences from.
    const bool from_logits = !upstream || sizeof(S) == 2;
    T peak = 0, sum = 1;
    const auto exponential = [&](int64_t at) {
      return math::ShiftedExp::value<T>(logits[at], peak);
    };
    if (from_logits) {
      peak = fold_row(Fold::kMax, [&](int64_t at) -> T { return logits[at]; });
      sum = fold_row(Fold::kSum, exponential);
    }
    const T log_sum = math::Log::value(sum);
    const auto y = [&](int64_t at) -> T {
      if (!from_logits) return value[at];
      return job.is_logarithm ? math::LogProbability::value<T>(logits[at], peak, log_sum)
                              : exponential(at) / sum;
    };

    S* const result = static_cast<S*>(job.result);
    if (!upstream) {
      for_each([&](int64_t at) { result[at] = S(y(at)); });
      continue;
    }
    const T total = fold_row(Fold::kSum, [&](int64_t at) -> T {
      return job.is_logarithm ? T(upstream[at]) : math::Up::value<T>(upstream[at], y(at));
    });
    for_each([&](int64_t at) {
      result[at] =
          S(job.is_logarithm ? math::LogSoftmaxGradient::value<T>(upstream[at], y(at), total)
                             : math::SoftmaxGradient::value<T>(upstream[at], y(at), total));
    });
  }
}

}  // namespace

bool CudaDevice::try_softmax(const SoftmaxJob& job) {
  if (job.length > kThreads * kMaxValues) return false;
  const int64_t rows = job.outer * job.inner;
  // Along `inner`, more lanes mean fewer neighbours, so there are only as many as it takes.
  const int64_t to_be_busy = ceil_div(card_.multiprocessors * kThreads, rows);
  const int64_t useful = ceil_div(job.length, kMinValues);
  const int64_t wanted = job.inner == 1 ? useful : std::min(useful, to_be_busy);
  const int lanes =
      power_of_two_from(std::clamp<int64_t>(wanted, ceil_div(job.length, kMaxValues), kThreads));
  const Layout layout{lanes, ceil_div(rows, kThreads / lanes)};
  with_stored_type(job.dtype, [&](auto element) {
    launch_blocks(softmax_kernel<decltype(element)>, layout.blocks, stream_, job, layout);
  });
  return true;
}

}  // namespace gs::cuda
