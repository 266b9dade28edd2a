#include "core/draws.h"

#include "cpu/device.h"

namespace gs::cpu {

void CpuDevice::draw(const DrawJob& job) {
  constexpr int64_t kDrawsOfATask = 64;
  with_compute_type(job.dtype, [&](auto zero) {
    for_ranges(job.samples * job.items, kDrawsOfATask, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) math::draw<decltype(zero)>(job, i);
    });
  });
}

}  // namespace gs::cpu
