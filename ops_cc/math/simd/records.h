// Between records as they lie in memory, such as xyz xyz xyz, and a vector for each field.
#pragma once

#include <utility>

#include "math/simd/transpose.h"

namespace gs::GS_TARGET {

// Where a lane of a result comes from.
struct LaneSource {
  int vector, lane;
};

template <int kFields, int kWidth>
struct ToFields {
  static constexpr LaneSource of(int field, int lane) {
    return {(lane * kFields + field) / kWidth, (lane * kFields + field) % kWidth};
  }
};

template <int kFields, int kWidth>
struct ToRecords {
  static constexpr LaneSource of(int vector, int lane) {
    return {(vector * kWidth + lane) % kFields, (vector * kWidth + lane) / kFields};
  }
};

// One step of `rearranged`: the lanes that come from vector `step` join those found so far.
template <class Order>
constexpr int lane_in_step(int result, int step, int lane, int width) {
  const LaneSource source = Order::of(result, lane);
  if (source.vector == step) return width + source.lane;
  return step == 1 && source.vector == 0 ? source.lane : lane;
}

template <class Order, int kResult, int kStep, int kCount, class T, int... kLane>
GS_INLINE Vec<T> rearranged(Vec<T> found, const Vec<T> (&from)[kCount],
                            std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kStep == kCount) {
    return found;
  } else {
    found = shuffle<lane_in_step<Order>(kResult, kStep, kLane, kLanes<T>)...>(found, from[kStep]);
    return rearranged<Order, kResult, kStep + 1>(found, from, lanes);
  }
}

template <template <int, int> class Order, int kCount, class T, int... kResult>
GS_INLINE void rearrange(Vec<T> (&vectors)[kCount], std::integer_sequence<int, kResult...>) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<T>>{};
  const Vec<T> results[] = {
      rearranged<Order<kCount, kLanes<T>>, kResult, 1>(vectors[0], vectors, kEachLane)...};
  ((vectors[kResult] = results[kResult]), ...);
}

// Each halving takes one shuffle a vector. An odd count takes one for each of the other vectors.
template <int kFields, class T>
GS_INLINE void to_fields(Vec<T> (&vectors)[kFields]) {
  if constexpr (kFields % 2 || kFields == 2) {
    rearrange<ToFields>(vectors, std::make_integer_sequence<int, kFields>{});
  } else {
    Vec<T> even[kFields / 2], odd[kFields / 2];
#pragma GCC unroll 8
    for (int i = 0; i < kFields / 2; ++i) {
      even[i] = deinterleave<0>(vectors[2 * i], vectors[2 * i + 1]);
      odd[i] = deinterleave<1>(vectors[2 * i], vectors[2 * i + 1]);
    }
    to_fields(even), to_fields(odd);
#pragma GCC unroll 8
    for (int i = 0; i < kFields / 2; ++i) vectors[2 * i] = even[i], vectors[2 * i + 1] = odd[i];
  }
}

template <int kFields, class T>
GS_INLINE void to_records(Vec<T> (&vectors)[kFields]) {
  if constexpr (kFields % 2 || kFields == 2) {
    rearrange<ToRecords>(vectors, std::make_integer_sequence<int, kFields>{});
  } else {
    Vec<T> even[kFields / 2], odd[kFields / 2];
#pragma GCC unroll 8
    for (int i = 0; i < kFields / 2; ++i) even[i] = vectors[2 * i], odd[i] = vectors[2 * i + 1];
    to_records(even), to_records(odd);
#pragma GCC unroll 8
    for (int i = 0; i < kFields / 2; ++i) {
      Vec<T> pair[] = {even[i], odd[i]};
      to_records(pair);
      vectors[2 * i] = pair[0], vectors[2 * i + 1] = pair[1];
    }
  }
}

// Before AVX-512 a shuffle of two vectors takes three instructions, and many cost more than moving
// the elements one by one.
template <int kFields>
inline constexpr bool kShufflesPay = GS_VECTOR_BYTES == 64 || kFields / (kFields & -kFields) <= 3;

}  // namespace gs::GS_TARGET
