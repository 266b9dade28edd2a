// Runs the compiled code of a user's CUDA kernel, or of its gradient.
#pragma once

#include <atomic>
#include <string>

#include "core/engines.h"

namespace gs {

// Compiled code, and the plan that the compiler wrote for it (see compiler/loops/_plan.py).
class Launcher {
 public:
  // The most values that a thread of a gradient may keep for its reverse pass.
  static constexpr int64_t kMaxTapeSize = 1 << 16;

  // Gives an output. That may be the memory of the input `reusable`, unless this is -1.
  using Allocator = std::function<Tensor(int output, const Shape& shape, int reusable)>;

  static bool understands(const std::string& plan);

  Launcher(Device& device, const std::string& plan, const std::string& code_path);

  DType output_type(int output) const { return outputs_[output].dtype; }

  void run(Device& device, const std::vector<Tensor>& inputs, const Allocator& allocate) const;

 private:
  // `like` is the input whose shape it has. Otherwise an input is a scalar, and an output unwanted.
  struct Port {
    DType dtype;
    int64_t like;
  };

  // The last two are added to by several blocks, and the last is loaded or stored as well.
  enum class Use { kRead, kWritten, kSummed, kSummedAndUsed };

  // Without a source it starts as zeros. -1 stands for none.
  struct Buffer {
    DType dtype;
    int64_t like, source, output;
    Use use;
  };

  // Its length is fixed, unless it has a `unit` of the call's shared bytes to each element.
  struct SharedArray {
    int64_t element_size, length, unit;
  };

  void check(const std::vector<Tensor>& inputs) const;
  LaunchJob job_for(Device& device, const Tensor& sizes) const;
  [[noreturn]] void report(const Mishap& mishap, const Launch& launch) const;

  std::vector<Port> inputs_, outputs_;
  int64_t sizes_input_;
  bool is_flat_[6];
  std::vector<Buffer> buffers_;
  std::vector<SharedArray> shared_;
  bool has_tape_, has_barriers_, has_loops_, is_serial_;
  std::vector<std::string> sites_;
  const void* code_;
  // A tape starts short. When it overflows, the launch is repeated with a longer one.
  mutable std::atomic<int64_t> tape_size_ = 16;
};

}  // namespace gs
