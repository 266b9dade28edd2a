#include "cpu/blocks.h"
#include "cpu/device.h"

namespace gs::cpu {

void CpuDevice::map(const MapJob& job) {
  with_compute_type(job.operands.compute, [&](auto zero) {
    using T = decltype(zero);
    for_ranges(job.size, kTaskElements, [&](int64_t begin, int64_t end) {
      BlockReader<T> reader(variant_, job.operands);
      Block<T> spare;
      for (int64_t count; begin < end; begin += count) {
        count = reader.reach(begin, std::min(kBlock<T>, end - begin));
        reader.seek(begin, count);
        for (int i = 0; i < job.result_count; ++i) {
          const Result& result = job.results[i];
          const T* values = reader.evaluate(result.formula, destination(result, begin, spare));
          write(variant_, values, count, result, begin);
        }
      }
    });
  });
}

}  // namespace gs::cpu
