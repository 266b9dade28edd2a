// The engines in CUDA. This header needs no CUDA toolkit.
#pragma once

#include "core/device.h"

namespace gs::cuda {

// Issues every job on one stream. Only find_out_of_range waits, and only for that stream.
class CudaDevice final : public Device {
 public:
  // Device memory that is ordered on the same stream.
  using Allocator = std::function<std::shared_ptr<void>(int64_t bytes)>;

  CudaDevice(void* stream, Allocator allocator)
      : stream_(stream), allocator_(std::move(allocator)) {}

  std::shared_ptr<void> allocate(int64_t bytes) override { return allocator_(bytes); }
  void map(const MapJob& job) override;
  void reduce(const ReduceJob& job) override;
  void multiply(const ProductJob& job) override;
  void gather(const IndexJob& job, const void* fill) override;
  void scatter_add(const IndexJob& job) override;
  std::optional<int64_t> find_out_of_range(const Tensor& indices, int64_t size) override;

 private:
  void* stream_;
  Allocator allocator_;
};

}  // namespace gs::cuda
