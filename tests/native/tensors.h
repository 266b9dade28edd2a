// Tensors on the two devices of the native check: random ones, and their comparison.
#pragma once

#include <cmath>
#include <cstdio>
#include <random>

#include "core/op.h"
#include "cpu/backends.h"
#include "cuda_device.h"
#include "emulator/emulator.h"
#include "math/half.h"

namespace gs::check {

struct FloatType {
  DType dtype;
  const char* name;
  double tolerance;
};

inline constexpr FloatType kFloatTypes[] = {{DType::kFloat32, "float32", 2e-5},
                                            {DType::kFloat64, "float64", 1e-13},
                                            {DType::kFloat16, "float16", 2e-3},
                                            {DType::kBFloat16, "bfloat16", 2e-2}};

inline Device& host() {
  static const auto device = cpu::make_device({});
  return *device;
}

inline Device& accelerator() {
  static cuda::CudaDevice device(cuda::Card::current(), nullptr, emulator::allocate, false);
  return device;
}

inline double element(const Tensor& tensor, int64_t i) {
  switch (tensor.dtype) {
    case DType::kBool:
      return static_cast<const uint8_t*>(tensor.data)[i];
    case DType::kInt32:
      return static_cast<const int32_t*>(tensor.data)[i];
    case DType::kInt64:
      return static_cast<const int64_t*>(tensor.data)[i];
    case DType::kFloat16:
      return math::Float16::widen(static_cast<const uint16_t*>(tensor.data)[i]);
    case DType::kBFloat16:
      return math::BFloat16::widen(static_cast<const uint16_t*>(tensor.data)[i]);
    case DType::kFloat32:
      return static_cast<const float*>(tensor.data)[i];
    default:
      return static_cast<const double*>(tensor.data)[i];
  }
}

template <class T, class Draw>
Tensor filled(DType dtype, const Shape& shape, Draw draw) {
  const Tensor tensor = allocate(host(), dtype, shape);
  std::generate_n(static_cast<T*>(tensor.data), tensor.size(), draw);
  return tensor;
}

inline Tensor random_input(Role role, const Shape& shape, DType dtype, int64_t index_limit) {
  static std::mt19937 random(0);
  const auto index = [&] { return random() % index_limit; };
  // Mostly within every function's domain, and exact in every type.
  const auto number = [&] { return (static_cast<int>(random() % 150) - 25) / 128.0; };
  if (role == Role::kBool) return filled<uint8_t>(DType::kBool, shape, [] { return random() % 2; });
  if (role == Role::kSize) return filled<int64_t>(DType::kInt64, {}, [&] { return shape[0]; });
  if (role == Role::kIndex) {
    return dtype == DType::kFloat64 ? filled<int64_t>(DType::kInt64, shape, index)
                                    : filled<int32_t>(DType::kInt32, shape, index);
  }
  if (dtype == DType::kFloat64) return filled<double>(dtype, shape, number);
  const Tensor out = allocate(host(), dtype, shape);
  assign(host(), filled<float>(DType::kFloat32, shape, number), out);
  return out;
}

inline bool is_close(const Tensor& found, const Tensor& expected, double tolerance) {
  if (found.shape != expected.shape) return false;
  double scale = 1;
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (std::isfinite(element(expected, i)))
      scale = std::max(scale, std::abs(element(expected, i)));
  }
  for (int64_t i = 0; i < expected.size(); ++i) {
    const double a = element(found, i), b = element(expected, i);
    if (!(a == b || (a != a && b != b) || std::abs(a - b) <= tolerance * scale)) return false;
  }
  return true;
}

// Fresh memory for each output, which is filled with NaN.
struct FreshOutputs final : Outputs {
  explicit FreshOutputs(const std::vector<DType>& dtypes) {
    for (DType dtype : dtypes) tensors.push_back({nullptr, dtype, {0}});
  }

  Tensor allocate(int output, const Shape& shape, int) override {
    return tensors[output] = gs::allocate(accelerator(), tensors[output].dtype, shape);
  }

  Tensors tensors;
};

}  // namespace gs::check
