// Memory, as generated CUDA uses it. Each thread is one lane, so counts of lanes are ignored.
#pragma once

#include "loops/common.h"

#define GS_NEST(name) GS_ENTRY(name, Frame, frame)

#define GS_THREADS(thread, count)                                                         \
  for (int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; thread < (count); \
       thread += int64_t{gridDim.x} * blockDim.x)

namespace gs::GS_TARGET {

template <class T>
struct Types {
  using Real = T;
  using Int = int64_t;
  using Bool = bool;
};

template <class V, class Stored>
__device__ V load(const Stored* from, int64_t at) {
  return static_cast<V>(from[at]);
}

template <class Stored, class V>
__device__ void store(Stored* to, int64_t at, V value) {
  to[at] = static_cast<Stored>(value);
}

template <class T>
__device__ void accumulate(double* to, int64_t at, T value, int) {
  if (value != 0) atomicAdd(to + at, static_cast<double>(value));
}

template <class T>
__device__ T to_real(int64_t value) {
  return static_cast<T>(value);
}

template <class T>
__device__ void check(Fault* fault, int64_t index, int64_t size, int) {
  if (IsIndex::value(index, size) || atomicAdd(&fault->found, 1ull) != 0) return;
  fault->index = index;
  fault->size = size;
}

}  // namespace gs::GS_TARGET
