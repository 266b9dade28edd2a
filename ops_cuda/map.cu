#include "cuda_device.h"
#include "operands.cuh"

namespace gs::cuda {
namespace {

template <class T, class F>
__global__ void map_kernel(const __grid_constant__ Operands operands, const Result result,
                           int64_t size) {
  GS_GRID_LOOP(i, size) store(result, i, evaluate_at<T, F>(operands, i));
}

template <class T, class... F>
auto map_kernel_for(Formula formula, math::List<F...>) {
  using Kernel = void (*)(Operands, Result, int64_t);
  static const Kernel kernels[] = {map_kernel<T, F>...};
  return kernels[static_cast<int>(formula)];
}

}  // namespace

void CudaDevice::map(const MapJob& job) {
  with_compute_type(job.operands.compute, [&](auto zero) {
    for (int i = 0; i < job.result_count; ++i) {
      const auto kernel = map_kernel_for<decltype(zero)>(job.results[i].formula, math::Formulas{});
      launch(kernel, job.size, stream_, job.operands, job.results[i], job.size);
    }
  });
}

}  // namespace gs::cuda
