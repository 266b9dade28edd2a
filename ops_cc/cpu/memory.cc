#include <sys/mman.h>

#include "cpu/device.h"

namespace gs::cpu {

std::shared_ptr<void> CpuDevice::allocate_aligned(int64_t bytes) {
  // Memory this large comes fresh from the system each time, where small pages would take longer to
  // fault in than the job takes to fill them.
  constexpr int64_t kHugePage = 2 << 20;
  const bool is_large = bytes >= 16 * kHugePage;
  const std::align_val_t alignment{static_cast<size_t>(is_large ? kHugePage : kVectorBytes)};
  void* const memory = ::operator new(bytes, alignment);
#ifdef MADV_HUGEPAGE
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [alignment](void* memory) { ::operator delete(memory, alignment); }};
}

}  // namespace gs::cpu
