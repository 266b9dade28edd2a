#include "gpu.h"

#include <cstdlib>

#include "core/trials.h"
#include "cuda_device.h"

namespace gs::cuda {
namespace {

// Null if GRADSMITH_SELF_TEST was 0 when the card was first met.
[[maybe_unused]] Trials* trials_of(const Card& card) {
  static auto* const mutex = new std::mutex;
  static auto* const by_ordinal = new std::map<int, std::unique_ptr<Trials>>;
  const std::lock_guard lock(*mutex);
  const auto [entry, is_new] = by_ordinal->try_emplace(card.ordinal);
  const char* const setting = is_new ? std::getenv("GRADSMITH_SELF_TEST") : "0";
  if (!setting || std::string_view(setting) != "0") entry->second = std::make_unique<Trials>();
  return entry->second.get();
}

}  // namespace

Placement place(cpu::Host host, void* stream, [[maybe_unused]] Allocator allocator) {
  Placement::Gpu gpu{nullptr, "", std::make_unique<Stream>(stream), host.is_deterministic};
#ifdef GS_WITH_CUDA
  const Card& card = Card::current();
  gpu.obstacle = CudaDevice::obstacle_on(card);
  if (gpu.obstacle.empty()) {
    gpu.device = std::make_unique<CudaDevice>(card, stream, std::move(allocator), host.allows_tf32);
    if (host.tests_gpu) gpu.trials = trials_of(card);
  }
#else
  gpu.obstacle = "it was built without CUDA. Install it again, with nvcc on the path";
#endif
  return Placement(cpu::make_device(std::move(host.threads)), std::move(gpu));
}

}  // namespace gs::cuda
