// Runs the code for a formula: nests of loops, one after another.
#pragma once

#include "core/engines.h"
#include "core/executable.h"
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
  // The values of the lengths that are given at run time.
  using Lengths = std::vector<int64_t>;

  struct Bounds {
    int64_t least, most;
  };

  // A length that is compiled in, or else the number of one that is given at run time.
  struct Extent {
    bool is_fixed;
    int64_t value;
  };
  using Extents = std::vector<Extent>;

  struct Buffer {
    DType dtype;
    Extents extents;
  };

  // What a nest does with a buffer. The first three are those of Fold.
  enum class Use { kSum, kMax, kMin, kScatter, kPlain };

  struct Slot {
    int64_t buffer;
    Use use;
  };

  struct Nest {
    Extents grid, sweep, inner;
    int64_t cost;
    NestSize::Lanes lanes;
    int64_t max_segment_length;
    Extents team_steps, tile_items;
    std::vector<Slot> slots;
    const void* code;
  };

  Extents read_extents(const Plan::Value& field) const;
  Nest read_nest(const Plan::Record& record) const;

  // Whether an input may have this shape. It fills in the lengths that this reveals.
  bool bind(size_t input, const Shape& shape, Lengths& lengths) const;
  std::optional<Lengths> lengths_of(const Tensors& inputs) const;
  static Shape shape_of(const Extents& extents, const Lengths& lengths);
  static void run_nest(Device& device, const Nest& nest, const Lengths& lengths,
                       const Tensors& buffers, Frame& frame);

  std::vector<Bounds> bounds_;
  // The inputs, the outputs, and then the temporaries.
  std::vector<Buffer> buffers_;
  size_t input_count_;
  std::vector<Nest> nests_;
  bool checks_indices_;
};

}  // namespace gs
