// Runs a computation of several passes over tensors that reduce along some axes.
#pragma once

#include "core/engines.h"

namespace gs {

// One tile of a reduction. Its views have the leading kept axes merged into one.
struct Rows {
  Device& device;
  Tiling::Tile tile;
  Shape whole, whole_kept;

  // This tile of a tensor as large as the input.
  Tensor full(const Tensor& tensor) const { return tile(tensor.reshaped(whole)); }
  // This tile of a tensor as large as the result, with ones for the reduced axes.
  Tensor kept(const Tensor& tensor) const { return tile(tensor.reshaped(whole_kept)); }

  Shape kept_shape() const { return Shape{tile.end - tile.begin} + whole_kept.from(1); }
  // How many values go into each result.
  double length() const { return static_cast<double>(whole.size()) / whole_kept.size(); }

  template <class F = math::Identity>
  Tensor fold(Fold fold, const Inputs& inputs) const {
    return reduced<F>(device, fold, inputs, kept_shape());
  }
  template <class F = math::Identity>
  Tensor sum(const Inputs& inputs) const {
    return fold<F>(Fold::kSum, inputs);
  }
  // F of inputs that have one value a result, in new scratch memory.
  template <class F>
  Tensor each(const Inputs& inputs) const {
    const Tensor out = scratch(device, inputs[0].tensor->dtype, kept_shape());
    map<F>(device, inputs, out);
    return out;
  }
  // Replaces `first`, which is scratch memory, with F(first, rest...).
  template <class F, class... Rest>
  Tensor update(const Tensor& first, const Rest&... rest) const {
    map<F>(device, {first, rest...}, first);
    return first;
  }
};

// `kept` is `shape` with ones for the reduced axes. A computation that reads its input once gains
// nothing from the cache, and takes larger tiles, which spare it the cost of many small jobs.
inline void for_rows(Device& device, const Shape& shape, const Shape& kept,
                     const std::function<void(const Rows&)>& compute, bool reads_once = false) {
  if (kept.size() == 0) return;
  int leading = 0;
  while (leading < shape.rank() && shape[leading] == kept[leading]) ++leading;
  const Shape rows{shape.before(leading).size()};
  const Shape whole = rows + shape.from(leading), whole_kept = rows + kept.from(leading);
  const int64_t row_size = shape.from(leading).size();
  const int64_t min_rows = reads_once ? ceil_div(1 << 17, row_size + 1) : 1;
  Tiling(device, rows[0], row_size, min_rows).run([&](Device& worker, const auto& tile) {
    compute({worker, tile, whole, whole_kept});
  });
}

}  // namespace gs
