#include "gpu.h"

#include "cuda_device.h"

namespace gs::cuda {

Placement place(cpu::Host host, void* stream, [[maybe_unused]] Allocator allocator) {
  Placement::Gpu gpu{nullptr, "", std::make_unique<Stream>(stream), host.is_deterministic};
#ifdef GS_WITH_CUDA
  const Card& card = Card::current();
  gpu.obstacle = CudaDevice::obstacle_on(card);
  if (gpu.obstacle.empty()) {
    gpu.device = std::make_unique<CudaDevice>(card, stream, std::move(allocator), host.allows_tf32);
  }
#else
  gpu.obstacle = "it was built without CUDA. Install it again, with nvcc on the path";
#endif
  return Placement(cpu::make_device(std::move(host.threads)), std::move(gpu));
}

}  // namespace gs::cuda
