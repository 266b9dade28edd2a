// The engines in CUDA. This header needs no CUDA toolkit.
#pragma once

#include "core/device.h"

namespace gs::cuda {

// Issues every job on one stream. Those that give a result wait, and only for that stream.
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
  void run_network(const NetworkJob& job) override;
  void gather(const IndexJob& job, const void* fill) override;
  void scatter_add(const IndexJob& job) override;
  std::optional<int64_t> find_out_of_range(const Tensor& indices, int64_t size) override;
  void fill(void* to, const void* from, int64_t bytes) override;
  void read(const void* from, int64_t bytes, void* to) override;

  std::string target() const override;
  Symbols load(const std::string& path) override;
  NestCut cut(const NestSize& size) const override;
  void run_nest(const void* code, Frame& frame, const NestSize& size) override;
  ThreadError run_grid(const void* code, const LaunchJob& job) override;

 private:
  void* stream_;
  Allocator allocator_;
};

}  // namespace gs::cuda
