#pragma once

#include <cstring>

#include "core/device.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace gs::cpu {

// About as many elements as repay the cost of a task.
inline constexpr int64_t kTaskElements = 32768;
// The same for the multiplications of a product.
inline constexpr int64_t kTaskProducts = 1 << 19;

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Variant& variant, Threads threads = {})
      : variant_(variant), crew_(std::move(threads)) {}

  std::shared_ptr<void> allocate(int64_t bytes) override { return allocate_aligned(bytes); }
  void map(const MapJob& job) override;
  void reduce(const ReduceJob& job) override;
  void multiply(const ProductJob& job) override;
  // Segments cascade a long sum, and give a small result enough tasks. Their partial results stay
  // well below the size of the factors.
  int64_t segments_for(const ProductJob& job) const override {
    const int64_t least_depth = std::max<int64_t>(2048, 8 * std::min(job.m, job.n));
    return std::max<int64_t>(1, job.terms * job.k / least_depth);
  }
  void run_network(const NetworkJob& job) override;
  void gather(const IndexJob& job, const void* fill) override;
  void scatter_add(const IndexJob& job) override;
  std::optional<int64_t> find_out_of_range(const Tensor& indices, int64_t size) override;
  void fill(void* to, const void* from, int64_t bytes) override;
  void read(const void* from, int64_t bytes, void* to) override { std::memcpy(to, from, bytes); }

  std::string target() const override;
  Symbols load(const std::string& path) override;
  NestCut cut(const NestSize& size) const override;
  ScatterCopies scatter_copies(const Frame& frame, const Tensor&) const override {
    return {frame.segments, DType::kFloat64};
  }
  void run_nest(const void* code, Frame& frame, const NestSize& size) override;
  void run_strips(const StripsJob& job, const Lengths& lengths, Frame& frame) override;
  void contract(const ContractionJob& job) override;
  void sort(const SortJob& job) override;
  void draw(const DrawJob& job) override;
  void factor(const FactorJob& job) override;
  void solve(const SolveJob& job) override;
  void poll() override { interruption_.check(); }
  ThreadError run_grid(const void* code, const LaunchJob& job) override;

  bool surely_within(const Tensor& values, double low, double high) const override {
    bool within = true;
    with_compute_type(values.dtype, [&](auto zero) {
      const auto* begin = static_cast<const decltype(zero)*>(values.data);
      within = std::all_of(begin, begin + values.size(),
                           [&](double x) { return low <= x && x <= high; });
    });
    return within;
  }

  bool prefers_tiles() const override { return true; }
  void run_tasks(int64_t count, const std::function<void(Device&, int64_t)>& task) override {
    CpuDevice serial(variant_);
    parallel_for(count, [&](int64_t i) { task(serial, i); });
  }

 private:
  void parallel_for(int64_t tasks, const std::function<void(int64_t)>& task) const {
    crew_.parallel_for(tasks, interruption_, task);
  }

  // Calls run(begin, end) on ranges that cover [0, count), each of about `per_task` items.
  template <class Run>
  void for_ranges(int64_t count, int64_t per_task, const Run& run) const {
    per_task = std::max<int64_t>(per_task, 1);
    if (count < 2 * per_task) return run(0, count);
    parallel_for(ceil_div(count, per_task), [&](int64_t task) {
      run(task * per_task, std::min(count, (task + 1) * per_task));
    });
  }

  template <class Packer>
  void pack(const Packer& packer) const {
    for_ranges(packer.panels(), packer.panels_to_a_task(),
               [&](int64_t begin, int64_t end) { packer.fill(begin, end); });
  }

  template <class T>
  void reduce_as(const ReduceJob& job);

  const Variant& variant_;
  mutable Crew crew_;
  mutable Interruption interruption_;
};

}  // namespace gs::cpu
