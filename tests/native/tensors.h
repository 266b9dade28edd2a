// Tensors on the two devices of the native check: random ones, and their comparison.
#pragma once

#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>

#include "core/op.h"
#include "cpu/backends.h"
#include "cuda_memory.h"
#include "math/half.h"

namespace gs::check {

using Tensors = std::vector<Tensor>;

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
  static const auto device = cpu::current_backend().make_device({});
  return *device;
}

inline Device& accelerator() {
  static cuda::CudaDevice device(stream(), allocate_on_device);
  return device;
}

inline Tensor moved_to(Device& device, const Tensor& tensor) {
  const Tensor moved = allocate(device, tensor.dtype, tensor.shape);
  if (tensor.size() > 0) copy(moved.data, tensor.data, tensor.size() * size_of(tensor.dtype));
  return moved;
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

template <class Job>
void print_time(const std::string& description, const Job& job) {
  constexpr int kRepeats = 20;
  job();
  wait_for_device();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kRepeats; ++i) job();
  wait_for_device();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  std::printf("%9.1f us  %s\n", time.count() / kRepeats, description.c_str());
}

}  // namespace gs::check
