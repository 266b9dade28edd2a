// A team of lanes in one warp folds one segment of one result, and further passes fold the
// segments. So long sums are cascaded, and their order does not depend on timing.
#include "cuda_device.h"
#include "operands.cuh"

namespace gs::cuda {
namespace {

constexpr int64_t kValuesPerLane = 64;

struct Teams {
  int lanes;  // A power of two.
  int64_t segments, count;
};

template <class T, class F>
__global__ void reduce_kernel(const __grid_constant__ ReduceJob job, const Teams teams) {
  // Whole warps stay in the loop, because every lane must reach the shuffles.
  GS_GRID_LOOP(thread, (teams.count * teams.lanes + kWarp - 1) / kWarp * kWarp) {
    const int64_t team = thread / teams.lanes, lane = thread % teams.lanes;
    T total = identity_of(job.fold);
    if (team < teams.count) {
      const int64_t column = team % job.inner, slot = team / job.inner;
      const int64_t first = slot / teams.segments * job.length * job.inner + column;
      int64_t row = slot % teams.segments * teams.lanes * kValuesPerLane + lane;
#pragma unroll 1
      for (int i = 0; i < kValuesPerLane && row < job.length; ++i, row += teams.lanes) {
        total = combine(job.fold, total, evaluate_at<T, F>(job.operands, first + row * job.inner));
      }
    }
#pragma unroll 1
    for (int distance = teams.lanes / 2; distance > 0; distance /= 2) {
      total = combine(job.fold, total, __shfl_xor_sync(0xffffffff, total, distance));
    }
    if (team < teams.count && lane == 0)
      store(job.result, team, total / static_cast<T>(job.divisor));
  }
}

using ReduceKernel = void (*)(ReduceJob, Teams);

template <class T, class F>
ReduceKernel kernel_if_foldable() {
  if constexpr (math::kFoldable<F>) return reduce_kernel<T, F>;
  return nullptr;
}

template <class T, class... F>
ReduceKernel reduce_kernel_for(Formula formula, math::List<F...>) {
  static const ReduceKernel kernels[] = {kernel_if_foldable<T, F>()...};
  return kernels[static_cast<int>(formula)];
}

}  // namespace

void CudaDevice::reduce(const ReduceJob& job) {
  // Neighbouring threads read neighbouring values: along the length, or else along `inner`.
  Teams teams{1, 0, 0};
  while (job.inner == 1 && teams.lanes < std::min<int64_t>(kWarp, job.length)) teams.lanes *= 2;
  teams.segments = ceil_div(job.length, teams.lanes * kValuesPerLane);
  teams.count = job.outer * teams.segments * job.inner;

  ReduceJob pass = job;
  std::shared_ptr<void> partial;
  if (teams.segments > 1) {
    partial = allocate(teams.count * size_of(job.operands.compute));
    pass.result = {job.result.formula, partial.get(), job.operands.compute};
    pass.divisor = 1;
  }
  with_compute_type(job.operands.compute, [&](auto zero) {
    const auto kernel = reduce_kernel_for<decltype(zero)>(job.result.formula, math::Formulas{});
    launch(kernel, teams.count * teams.lanes, stream_, pass, teams);
  });
  if (partial) reduce(second_pass(job, partial.get(), teams.segments));
}

}  // namespace gs::cuda
