// An activation that is chosen at run time, so that one kernel serves them all.
#pragma once

#include "core/formula.h"
#include "launch.cuh"

namespace gs::cuda {

template <class F>
constexpr int kNumber = static_cast<int>(kFormula<F>);

template <class T, class... F>
__device__ __attribute__((noinline)) T value_among(math::List<F...>, int activation, T z) {
  static_cast<void>(((activation == kNumber<F> && (z = F::value(z), true)) || ...));
  return z;
}

template <class T, class... F>
__device__ __attribute__((noinline)) T gradient_among(math::List<F...>, int activation, T d, T z) {
  static_cast<void>(((activation == kNumber<F> && (d = F::grad0(d, z), true)) || ...));
  return d;
}

template <class T>
__device__ T activate(Formula activation, T z) {
  return value_among(math::FusedActivations{}, static_cast<int>(activation), z);
}

template <class T>
__device__ T through_activation(Formula activation, T d, T z) {
  return gradient_among(math::FusedActivations{}, static_cast<int>(activation), d, z);
}

}  // namespace gs::cuda
