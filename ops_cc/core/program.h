// Runs the compiled loops of a user's kernel.
#pragma once

#include <string>

#include "core/engines.h"

namespace gs {

// Compiled code, and the plan that the compiler wrote for it (see compiler/_plan.py): which shapes
// it is good for, which buffers it needs, and the size of each nest.
class Program {
 public:
  // The values of the plan's symbols.
  using Lengths = std::vector<int64_t>;
  using Allocator = std::function<Tensor(int output, const Shape& shape)>;

  Program(Device& device, const std::string& plan, const std::string& code_path);

  // Nothing, if this is not the program for such inputs.
  std::optional<Lengths> match(const std::vector<Tensor>& inputs) const;

  DType output_type(int output) const { return outputs_[output].dtype; }

  void run(Device& device, const std::vector<Tensor>& inputs, const Lengths& lengths,
           const Allocator& allocate_output) const;

 private:
  // Each is a length or, if negative, the complement of a symbol's number.
  using Extents = std::vector<int64_t>;

  struct Bounds {
    int64_t least, most;
    bool hold(int64_t length) const { return least <= length && length <= most; }
  };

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
    std::vector<Slot> slots;
    const void* code;
  };

  static Shape shape_of(const Extents& extents, const Lengths& lengths);
  static void run_nest(Device& device, const Nest& nest, const Lengths& lengths,
                       const std::vector<Tensor>& buffers, Frame& frame);

  std::vector<Bounds> bounds_;
  std::vector<Buffer> inputs_, outputs_, temporaries_;
  std::vector<Nest> nests_;
  bool checks_indices_;
};

}  // namespace gs
