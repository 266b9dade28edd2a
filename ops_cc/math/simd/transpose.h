#pragma once

#include "math/simd/vec.h"

namespace gs::GS_TARGET {

// Lane i is lane kIndex[i] of a followed by b.
template <int... kIndex, class T>
GS_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
#ifdef __clang__
  return __builtin_shufflevector(a.lanes, b.lanes, kIndex...);
#else
  return __builtin_shuffle(a.lanes, b.lanes, typename Vec<T>::Bits{kIndex...});
#endif
}

// The even (0) or odd (1) lanes of a, and then those of b.
template <int kParity, class T, int... kLane>
GS_INLINE Vec<T> deinterleave(Vec<T> a, Vec<T> b) {
  if constexpr (sizeof...(kLane) < kLanes<T>) {
    return deinterleave<kParity, T, kLane..., sizeof...(kLane)>(a, b);
  } else if constexpr (GS_VECTOR_BYTES == 32 && sizeof(T) == 4) {
    // Two quick shuffles, where GCC would find three slow ones.
    const Vec<T> mixed =
        shuffle<(kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2 * 8 + kParity)...>(a, b);
    const Vec<double> pairs = (typename Vec<double>::Lanes)mixed.lanes;
    return (typename Vec<T>::Lanes)shuffle<0, 2, 1, 3>(pairs, pairs).lanes;
  } else {
    return shuffle<(2 * kLane + kParity)...>(a, b);
  }
}

// Transposes a square of vectors. Each round rotates the bits of an element's position by one.
template <class T>
GS_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kHalf = kLanes<T> / 2;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes<T>; round *= 2) {
    Vec<T> next[kLanes<T>];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      next[i] = deinterleave<0>(rows[2 * i], rows[2 * i + 1]);
      next[kHalf + i] = deinterleave<1>(rows[2 * i], rows[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) rows[i] = next[i];
  }
}

}  // namespace gs::GS_TARGET
