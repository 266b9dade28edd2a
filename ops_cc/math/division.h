// Python's `//` and `%` on real numbers, with NumPy's results to the bit. Only kernels have them.
#pragma once

#include "math/arithmetic.h"
#include "math/formula.h"

namespace gs::GS_TARGET {

// The quotient is whole, and the remainder has the sign of the divisor.
template <class V>
struct Division {
  V quotient, remainder;
};

// From `rest`, the exact remainder of the division that rounds toward zero.
template <class V>
GS_INLINE Division<V> rounded_down(V x, V y, V rest) {
  const auto overshoots = (rest < 0 && y > 0) || (rest > 0 && y < 0);
  const V almost_whole = (x - rest) / y - select(overshoots, V(1), V(0));
  const V below = floor(almost_whole);
  const V quotient = select(almost_whole - below > V(0.5), below + 1, below);
  return {select(y == 0, x / y, copysign(quotient, x / y)),
          copysign(select(overshoots, rest + y, rest), y)};
}

// simd/division.h has the way of vectors.
template <class T>
GS_INLINE Division<T> floor_division(T x, T y) {
  if (!(abs(y) < by_precision<T>(0x1p-100, 0x1p-960))) return rounded_down(x, y, fmod(x, y));
  // The rest may be subnormal, and the CPU would take it for 0. So it is found at a larger scale.
  const T lift = 0x1p60, divisor = y * lift;
  const bool is_large = abs(x) > 1 && is_finite(x);
  const T dividend = (is_large ? fmod(x, divisor) : x) * lift;
  const Division<T> lifted = rounded_down(dividend, divisor, fmod(dividend, divisor));
  return {is_large ? x / y : lifted.quotient, lifted.remainder / lift};
}

struct FloorDivide : Binary {
  GS_FORMULA value(V x, V y) { return floor_division(x, y).quotient; }
};

struct FloorModulo : Binary {
  GS_FORMULA value(V x, V y) { return floor_division(x, y).remainder; }
};

}  // namespace gs::GS_TARGET
