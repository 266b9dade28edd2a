#pragma once

#include "math/division.h"
#include "math/simd/vec.h"

namespace gs::GS_TARGET {

template <class T>
__attribute__((noinline)) Division<Vec<T>> floor_division_by_lanes(Vec<T> x, Vec<T> y) {
  Division<Vec<T>> all{x, y};
  for (int i = 0; i < kLanes<T>; ++i) {
    const Division<T> one = floor_division<T>(x.lanes[i], y.lanes[i]);
    all.quotient.lanes[i] = one.quotient;
    all.remainder.lanes[i] = one.remainder;
  }
  return all;
}

// While the quotient has fewer digits than T, its floor is right or one too large, and what that
// leaves of x can be computed exactly. Anything else goes to the C library.
template <class T>
GS_INLINE Division<Vec<T>> floor_division(Vec<T> x, Vec<T> y) {
  using V = Vec<T>;
  const V size = abs(y), ratio = abs(x) / size;
  const auto is_moderate = size > V(0x1p-60) && size < V(0x1p60);
  if (any(!(is_moderate && ratio < by_precision<V>(0x1p23, 0x1p52)))) {
    return floor_division_by_lanes(x, y);
  }
  const Wide<V> taken = exact_product(floor(ratio), size);
  const V rest = abs(x) - taken.high - taken.low;
  return rounded_down(x, y, copysign(select(rest < 0, rest + size, rest), x));
}

}  // namespace gs::GS_TARGET
