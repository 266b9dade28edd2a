// Reading operands and writing results of any layout and type, on the device.
#pragma once

#include "core/device.h"
#include "launch.cuh"
#include "math/half.h"

namespace gs::cuda {

// Not inlined: one copy serves the kernels of every formula.
template <class T>
__device__ __attribute__((noinline)) T load_general(const Operand& operand, int64_t position) {
  if (!operand.data) return operand.constant;
  const int64_t offset = operand.at(position);
  switch (operand.dtype) {
    case DType::kBool:
      return static_cast<const uint8_t*>(operand.data)[offset] != 0;
    case DType::kFloat16:
      return math::Float16::widen(static_cast<const uint16_t*>(operand.data)[offset]);
    case DType::kBFloat16:
      return math::BFloat16::widen(static_cast<const uint16_t*>(operand.data)[offset]);
    case DType::kFloat32:
      return static_cast<const float*>(operand.data)[offset];
    default:
      return static_cast<const T*>(operand.data)[offset];
  }
}

template <class T, class F>
__device__ T evaluate_at(const Operands& operands, int64_t position) {
  T values[F::arity];
  for (int i = 0; i < F::arity; ++i) {
    const Operand& operand = operands.items[i];
    values[i] = operand.data && operand.dtype == kDType<T> && operand.at.rank == 1
                    ? static_cast<const T*>(operand.data)[position * operand.at.strides[0]]
                    : load_general<T>(operand, position);
  }
  return math::evaluate<F>(values);
}

template <class T>
__device__ __attribute__((noinline)) void store_converted(void* data, DType dtype, int64_t offset,
                                                          T value) {
  if (dtype == DType::kBool) {
    static_cast<uint8_t*>(data)[offset] = value != 0;
  } else if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[offset] = value;
  } else {
    static_cast<uint16_t*>(data)[offset] =
        dtype == DType::kFloat16 ? math::Float16::narrow(value) : math::BFloat16::narrow(value);
  }
}

template <class T>
__device__ void store(const Result& result, int64_t offset, T value) {
  if (result.dtype == kDType<T>) {
    static_cast<T*>(result.data)[offset] = value;
  } else {
    store_converted(result.data, result.dtype, offset, value);
  }
}

}  // namespace gs::cuda
