#pragma once

#include "core/tensor.h"

namespace gs {

// The results of one call. The framework behind this owns their memory.
class Outputs {
 public:
  // In place of the number of an input whose memory an output may take over.
  static constexpr int kNoInput = -1, kAnyInput = -2;

  virtual ~Outputs() = default;

  virtual bool is_read(int /*output*/) const { return true; }
  virtual Tensor allocate(int output, const Shape& shape, int reusable) = 0;
  // Makes an output another view of an input of the same size, if the framework can.
  virtual bool share(int /*input*/, int /*output*/, const Shape&) { return false; }
};

}  // namespace gs
