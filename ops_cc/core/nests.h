// Runs the code for a formula: nests of loops, one after another.
#pragma once

#include "core/engines.h"
#include "core/executable.h"
#include "core/lengths.h"
#include "core/plan.h"

namespace gs {

// Its plan (see _compiler/codegen/nest_plan.py) tells which shapes the code is good for, which
// buffers it needs, and the size of each nest.
class Nests final : public Executable {
 public:
  explicit Nests(const Plan& plan);

  std::optional<OpenShapes> output_shapes(const OpenShapes& inputs) const override;
  bool takes(const Tensors& inputs) const override;
  void load(Device& device, const std::string& code_path) override;
  void run(Device& device, const Tensors& inputs, Outputs& results) const override;

 private:
  struct Buffer {
    DType dtype;
    Dimensions dimensions;
  };

  // What a nest does with a buffer. The first three are those of Fold.
  enum class Use { kSum, kMax, kMin, kScatter, kPlain };

  struct Slot {
    int64_t buffer;
    Use use;
  };

  struct Nest {
    Dimensions grid, sweep, inner;
    int64_t cost;
    NestSize::Lanes lanes;
    int64_t max_segment_length;
    Dimensions team_steps, tile_items;
    std::vector<Slot> slots;
    const void* code;
  };

  Nest read_nest(const Plan::Record& record) const;

  std::optional<Lengths> lengths_of(const Tensors& inputs) const;
  static void run_nest(Device& device, const Nest& nest, const Lengths& lengths,
                       const Tensors& buffers, Frame& frame);

  LengthRules rules_;
  // The inputs, the outputs, and then the temporaries.
  std::vector<Buffer> buffers_;
  size_t input_count_;
  std::vector<Nest> nests_;
  bool checks_indices_;
};

}  // namespace gs
