// Runs the compiled code of a user's CUDA kernel, or of its gradient.
#pragma once

#include <array>
#include <atomic>
#include <string>

#include "core/engines.h"
#include "core/executable.h"
#include "core/plan.h"

namespace gs {

// Its plan comes from _compiler/codegen/launch_plan.py.
class Launcher final : public Executable {
 public:
  explicit Launcher(const Plan& plan, bool checks_races = false);

  Kind kind() const override { return Kind::kLaunch; }
  std::optional<OpenShapes> output_shapes(const OpenShapes& inputs) const override;
  // There is no other code to try, so `run` tells what is wrong with them.
  bool takes(const Tensors&) const override { return true; }
  void load(Device& device, const std::string& code_path) override;
  void run(Device& device, const Tensors& inputs, Outputs& results) const override;

 private:
  // `like` is the input whose shape it has. It is -1 for a scalar.
  struct Input {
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

  void check(const Tensors& inputs) const;
  LaunchJob job_for(Device& device, const Tensor& sizes) const;
  void find_entries(Device& device, const Device::Symbols& find);
  // Gives a race, and reports any other error.
  ThreadError run_job(Device& device, LaunchJob job, const Tensors& inputs,
                      const Tensors& outputs) const;
  // Empty if they are not all that a check's verdict depends on.
  std::string deciding_numbers(Device& device, const Launch& launch, const Tensors& inputs) const;
  void look_for_races(Device& device, const Tensors& inputs) const;
  std::string text_of_site(const ThreadError& error) const;
  [[noreturn]] void report(const ThreadError& error) const;

  std::vector<Input> inputs_;
  // For each output, the input whose shape it has.
  std::vector<int64_t> output_likes_;
  int64_t sizes_input_;
  bool is_flat_[6];
  std::vector<Buffer> buffers_;
  std::vector<SharedArray> shared_;
  bool has_tape_, has_barriers_, has_loops_, is_serial_;
  std::vector<std::string> sites_;
  int64_t local_bytes_;
  const void *narrow_code_ = nullptr, *wide_code_ = nullptr;
  // A tape starts short. When it overflows, the launch is repeated with a longer one.
  mutable std::atomic<int64_t> tape_size_ = 16;

  // What runs first, and refuses a call that has a race.
  std::unique_ptr<Launcher> race_check_;
  // The rest is for such a check. No data has a part in its verdict if these inputs are known.
  bool checks_races_;
  std::optional<std::vector<int64_t>> decided_by_;
  // The hashes of the deciding numbers of recent calls that had no race.
  mutable std::array<std::atomic<size_t>, 251> clean_calls_{};
};

}  // namespace gs
