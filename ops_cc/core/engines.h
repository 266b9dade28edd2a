// The engines of a device, on tensors: broadcasting, empty tensors and 16-bit types are settled
// here, once for all devices.
#pragma once

#include "core/device.h"

namespace gs {

// An input of a formula: a tensor, which must outlive this, or a number.
struct Input {
  Input(const Tensor& tensor) : tensor(&tensor) {}
  Input(double constant) : constant(constant) {}

  const Tensor* tensor = nullptr;
  double constant = 0;
};

using Inputs = std::vector<Input>;

struct Output {
  Formula formula;
  Tensor tensor;
};

Tensor allocate(Device& device, DType dtype, const Shape& shape);

// Memory for intermediate values of `dtype`, in its compute type.
Tensor scratch(Device& device, DType dtype, const Shape& shape);

// `tensor` itself if it has its compute type, and otherwise a converted copy.
Tensor promoted(Device& device, const Tensor& tensor);

// A place to compute `out` in, and the step that brings it home: free for float32 and float64.
Tensor workspace_for(Device& device, const Tensor& out);
void finish(Device& device, const Tensor& workspace, const Tensor& out);

// As `promoted` and `workspace_for`, but only if the device's engines need that.
Tensor operand_for(Device& device, const Tensor& tensor);
Tensor result_for(Device& device, const Tensor& out);

// Fills outputs of one shape, to which the inputs broadcast, in a single pass.
void map(Device& device, const Inputs& inputs, const std::vector<Output>& outputs);

template <class F>
void map(Device& device, const Inputs& inputs, const Tensor& out) {
  map(device, inputs, {{kFormula<F>, out}});
}

inline void assign(Device& device, Input value, const Tensor& out) {
  map<math::Identity>(device, {value}, out);
}

// Folds the formula over every axis along which `out` would broadcast against the inputs.
void reduce(Device& device, Fold fold, const Inputs& inputs, const Output& out, double divisor = 1);

template <class F = math::Identity>
void reduce(Device& device, Fold fold, const Inputs& inputs, const Tensor& out,
            double divisor = 1) {
  static_assert(math::kFoldable<F>);
  reduce(device, fold, inputs, {kFormula<F>, out}, divisor);
}

// The same, into new scratch memory of this shape.
template <class F = math::Identity>
Tensor reduced(Device& device, Fold fold, const Inputs& inputs, const Shape& shape) {
  const Tensor out = scratch(device, inputs[0].tensor->dtype, shape);
  reduce<F>(device, fold, inputs, out);
  return out;
}

// A stack of matrices in the last two axes.
struct Factor {
  Tensor tensor;
  bool transposed = false;

  Factor operator~() const { return {tensor, !transposed}; }
};

struct Epilogue {
  std::optional<Tensor> bias;
  Formula activation = kIdentity;
  std::optional<Tensor> preactivation;  // Receives the values that the activation was given.
};

// out = a b, summed over every batch axis along which `out` would broadcast.
void multiply(Device& device, const Factor& a, const Factor& b, const Tensor& out,
              const Epilogue& epilogue = {});

// The indexer from a matrix of the batch `whole` to one of `part`, which broadcasts to that.
Indexer batch_indexer(const Shape& whole, const Shape& part);

// Cuts a first axis into tiles that stay in cache through several jobs, on devices that gain by
// it. The cut depends on the shape alone, so results do not depend on the number of threads.
class Tiling {
 public:
  struct Tile {
    int64_t index, begin, end;
    Tensor operator()(const Tensor& tensor) const { return tensor.rows(begin, end); }
  };

  Tiling(Device& device, int64_t rows, int64_t row_size, int64_t min_rows = 1);

  int64_t count() const { return ceil_div(rows_, rows_per_tile_); }
  void run(const std::function<void(Device&, const Tile&)>& task) const;

 private:
  Device& device_;
  int64_t rows_, rows_per_tile_;
};

}  // namespace gs
