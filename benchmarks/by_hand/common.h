// What the loops share. Each is compiled for one type T and one set of sizes, which precede it.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "math/simd/exponential.h"
#include "math/simd/transpose.h"

// Its inputs begin with any upstream gradient, and its outputs are the results and the gradients.
#define GS_LOOP extern "C" __attribute__((visibility("default"))) void run
#define GS_EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

namespace gs::GS_TARGET {

using V = Vec<T>;
inline constexpr int kWidth = kLanes<T>;

constexpr int padded(int count) { return (count + kWidth - 1) / kWidth * kWidth; }

// Into every lane.
template <class Combine>
GS_INLINE V fold_lanes(V values, Combine combine) {
  GS_EACH(i, __builtin_ctz(kWidth)) {
    values = combine(deinterleave<0>(values, values), deinterleave<1>(values, values));
  }
  return values;
}

GS_INLINE T sum_of(V values) { return fold_lanes(values, std::plus<V>()).lanes[0]; }

template <int kRows, int kColumns>
struct alignas(64) Matrix {
  T values[kRows][padded(kColumns)];

  GS_INLINE T* operator[](int64_t row) { return values[row]; }
  GS_INLINE V& at(int64_t row, int64_t column) {
    return *reinterpret_cast<V*>(&values[row][column]);
  }

  void read(const T* from) {
    for (int i = 0; i < kRows; ++i) std::copy_n(from + i * kColumns, kColumns, values[i]);
  }
  void write(T* to) {
    for (int i = 0; i < kRows; ++i) std::copy_n(values[i], kColumns, to + i * kColumns);
  }
  void add_to(T* total) {
    for (int i = 0; i < kRows * kColumns; ++i) total[i] += values[i / kColumns][i % kColumns];
  }
};

}  // namespace gs::GS_TARGET
