// A team of threads in one warp folds one segment of one result, and further passes fold the
// segments. So long sums are cascaded, and their order does not depend on timing.
//
// A step is one chunk. Chunks lie along the length or, if there is an `inner` axis, along that,
// and a team then folds several results at once.
#include "cuda_device.h"
#include "operands.cuh"

namespace gs::cuda {
namespace {

// Of one thread: as many as may be summed plainly, and as few as repay a further pass.
constexpr int64_t kMaxSteps = 32, kMinSteps = 4;

struct Layout {
  int64_t columns, steps, segments, teams;
  int team_size;
  // Whether every chunk starts at a multiple of its length.
  bool is_aligned;
  Accesses operands;
};

// Merges what a team has found. Not inlined: one copy serves the kernels of every formula.
template <class T>
__device__ __attribute__((noinline)) void finish(const ReduceJob& job, Team team, Chunk<T> totals,
                                                 int64_t offset, int count) {
  const auto fold = [&](T a, T b) { return combine(job.fold, a, b); };
  for (int i = 1; i < kChunk<T>; ++i) {
    if (job.inner == 1) totals.at[0] = fold(totals.at[0], totals.at[i]);
  }
#pragma unroll
  for (int i = 0; i < kChunk<T>; ++i) {
    if (i < count) totals.at[i] = team.fold(totals.at[i], fold) / static_cast<T>(job.divisor);
  }
  if (team.lane == 0) store_apart(job.result.data, job.result.dtype, offset, totals, count);
}

template <class T, class F>
__global__ void reduce_kernel(const __grid_constant__ ReduceJob job, const Layout layout) {
  const Team team(layout.team_size);
  const bool is_along = job.inner == 1;
  GS_GRID_LOOP(thread, layout.teams * team.size) {
    const int64_t number = thread / team.size, slot = number / layout.columns;
    const int64_t column = number % layout.columns * kChunk<T>;
    const int64_t first = slot / layout.segments * job.length * job.inner + column;
    const int width = is_along ? 1 : math::at_most(job.inner - column, int64_t{kChunk<T>});

    Chunk<T> totals;
    for (T& total : totals.at) total = identity_of(job.fold);
#pragma unroll 1
    for (int64_t step = slot % layout.segments * team.size + team.lane; step < layout.steps;
         step += layout.segments * team.size) {
      const int64_t offset = step * (is_along ? kChunk<T> : job.inner);
      const int count = is_along ? math::at_most(job.length - offset, int64_t{kChunk<T>}) : width;
      const bool is_whole = layout.is_aligned && count == kChunk<T>;
      const auto chunk =
          Evaluator<T, F>()(job.operands, layout.operands, first + offset, is_whole, count);
      for (int i = 0; i < kChunk<T>; ++i) {
        if (i < count) totals.at[i] = combine(job.fold, totals.at[i], chunk.at[i]);
      }
    }
    finish(job, team, totals, slot * job.inner + column, width);
  }
}

using ReduceKernel = void (*)(ReduceJob, Layout);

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

Layout layout_of(const ReduceJob& job, int64_t enough_threads) {
  const int chunk = 16 / size_of(job.operands.compute);
  const bool is_along = job.inner == 1;
  Layout layout;
  layout.columns = ceil_div(job.inner, chunk);
  layout.steps = is_along ? ceil_div(job.length, chunk) : job.length;
  layout.is_aligned = is_along ? job.outer == 1 || job.length % chunk == 0 : job.inner % chunk == 0;
  layout.operands = accesses_of(job.operands, chunk);

  // A team reads neighbouring chunks only along the length. A small job, such as a second pass,
  // lies in the cache, and gains more from having no further pass.
  const int64_t results = job.outer * layout.columns;
  const bool is_small = 2 * results * layout.steps <= 3 * enough_threads;
  layout.team_size =
      is_along || is_small ? power_of_two_from(std::min<int64_t>(kWarp, layout.steps)) : 1;
  const int64_t steps = ceil_div(layout.steps, layout.team_size);
  const int64_t to_be_busy =
      std::min(enough_threads / (results * layout.team_size), steps / kMinSteps);
  layout.segments = std::max(ceil_div(steps, kMaxSteps), is_small ? 1 : to_be_busy);
  layout.teams = results * layout.segments;
  return layout;
}

}  // namespace

void CudaDevice::reduce(const ReduceJob& job) {
  const Layout layout = layout_of(job, card_.enough_threads());
  ReduceJob pass = job;
  std::shared_ptr<void> partial;
  if (layout.segments > 1) {
    partial = allocate(job.outer * layout.segments * job.inner * size_of(job.operands.compute));
    pass.result = {job.result.formula, partial.get(), job.operands.compute};
    pass.divisor = 1;
  }
  with_compute_type(job.operands.compute, [&](auto zero) {
    const auto kernel = reduce_kernel_for<decltype(zero)>(job.result.formula, math::Formulas{});
    launch(kernel, layout.teams * layout.team_size, stream_, pass, layout);
  });
  if (partial) reduce(second_pass(job, partial.get(), layout.segments));
}

}  // namespace gs::cuda
