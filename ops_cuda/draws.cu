#include "core/draws.h"
#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

template <class T>
__global__ void draw_kernel(const DrawJob job) {
  GS_GRID_LOOP(i, job.samples * job.items) math::draw<T>(job, i);
}

}  // namespace

void CudaDevice::draw(const DrawJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    launch(draw_kernel<decltype(zero)>, job.samples * job.items, stream_, job);
  });
}

}  // namespace gs::cuda
