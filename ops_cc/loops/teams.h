// Threads of a GPU that share a loop, and merge what they find by shuffles.
#pragma once

#include "loops/frame.h"

namespace gs {

inline constexpr int kWarp = 32;

// Neighbouring threads of one warp. Their number is a power of two.
struct Team {
  int size, lane;
  unsigned mask;

  __device__ explicit Team(int size)
      : size(size),
        lane(threadIdx.x & (size - 1)),
        mask(~0u >> (kWarp - size) << (threadIdx.x % kWarp - lane)) {}

  // The value of the thread whose lane differs from this one's by the bit `distance`.
  template <class V>
  __device__ V partners(V value, int distance) const {
    return __shfl_xor_sync(mask, value, distance);
  }

  // Every thread gets the result.
  template <class V, class Combine>
  __device__ V fold(V value, Combine combine) const {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value = combine(value, partners(value, distance));
    }
    return value;
  }

  template <class Formula, class V>
  __device__ V fold(V value) const {
    return fold(value, [](V a, V b) { return Formula::value(a, b); });
  }
};

}  // namespace gs
