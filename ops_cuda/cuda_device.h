// The engines in CUDA. This header needs no CUDA toolkit.
#pragma once

#include "driver.h"
#include "scratch.h"

namespace gs::cuda {

// Issues every job on one stream. Those that give a result wait, and only for that stream.
class CudaDevice final : public Device {
 public:
  CudaDevice(const Card& card, Handle stream, Allocator allocator, bool allows_tf32)
      : card_(card), stream_(stream), scratch_(std::move(allocator)), allows_tf32_(allows_tf32) {}

  // Why this build cannot run on a card, and what to do about it. It is empty if it can.
  static const std::string& obstacle_on(const Card& card);

  std::shared_ptr<void> allocate(int64_t bytes) override { return scratch_.allocate(bytes); }
  void map(const MapJob& job) override;
  void reduce(const ReduceJob& job) override;
  bool try_softmax(const SoftmaxJob& job) override;
  void multiply(const ProductJob& job) override;
  int64_t segments_for(const ProductJob& job) const override;
  void run_network(const NetworkJob& job) override;
  void gather(const IndexJob& job, const void* fill) override;
  void scatter_add(const IndexJob& job) override;
  std::optional<int64_t> find_out_of_range(const Tensor& indices, int64_t size) override;
  bool takes_halves() const override { return true; }

  void fill(void* to, const void* from, int64_t bytes) override {
    from ? stream_.copy(from, bytes, to) : stream_.set(to, 0, bytes);
  }
  void read(const void* from, int64_t bytes, void* to) override {
    stream_.download(from, bytes, to);
    stream_.wait();
  }

  std::string target() const override;
  Symbols load(const std::string& path) override;
  NestCut cut(const NestSize& size) const override;
  ScatterCopies scatter_copies(const Frame& frame, const Tensor& result) const override {
    return {atomic_copies(frame, result.size()), result.dtype};
  }
  void run_nest(const void* code, Frame& frame, const NestSize& size) override;
  void sort(const SortJob& job) override;
  void draw(const DrawJob& job) override;
  void factor(const FactorJob& job) override;
  void solve(const SolveJob& job) override;
  int64_t most_unread_steps() const override { return 16; }
  std::string entry_for(int64_t threads) const override {
    return threads <= Launch::kNarrowBlock ? "kernel" : "kernel_wide";
  }
  ThreadError run_grid(const void* code, const LaunchJob& job) override;

 private:
  const Card& card_;
  Stream stream_;
  Scratch scratch_;
  bool allows_tf32_;
};

}  // namespace gs::cuda
