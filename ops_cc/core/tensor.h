#pragma once

#include <memory>

#include "core/shape.h"

namespace gs {

enum class DType { kBool, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t kBytes[] = {1, 4, 8, 2, 2, 4, 8};
  return kBytes[static_cast<int>(dtype)];
}

// The type in which values of `dtype` are computed and accumulated.
constexpr DType compute_type(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// The DType of float or double.
template <class T>
inline constexpr DType kDType = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;

// A dense, row-major array in the memory of some device.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  std::shared_ptr<void> owner = nullptr;  // Only scratch memory has one.
  bool is_on_host = false;                // As sizes are, even in a call on a GPU.

  int64_t size() const { return shape.size(); }
  int64_t bytes() const { return size() * size_of(dtype); }

  Tensor reshaped(const Shape& to) const { return {data, dtype, to, owner}; }

  // The slice [begin, end) of the first axis.
  Tensor rows(int64_t begin, int64_t end) const {
    Tensor part = *this;
    part.shape[0] = end - begin;
    if (begin > 0)
      part.data = static_cast<char*>(data) + begin * shape.from(1).size() * size_of(dtype);
    return part;
  }
};

using Tensors = std::vector<Tensor>;

}  // namespace gs
