// The circular functions and their inverses, for vectors.
#pragma once

#include "math/polynomials.h"
#include "math/simd/vec.h"

namespace gs::GS_TARGET {

// x = quadrant * pi/2 + r, with the sine and cosine of r.
template <class T>
struct ReducedAngle {
  using V = Vec<T>;
  V sine, cosine;
  typename V::Bits quadrant;
  Mask<T> inexact;  // Too large, or too close to a multiple of pi/2, for this much of pi.

  GS_INLINE explicit ReducedAngle(V x) {
    const V shifted = fma(x, V(2 / kPi), integer_shifter<T>());
    const V q = shifted - integer_shifter<T>();
    quadrant = shifted.bits();
    // The first three parts of pi/2 are so short that their products with q are exact.
    V r = fma(q, by_precision<V>(-0x1.92p0, -0x1.921fb5p0), x);
    r = fma(q, by_precision<V>(-0x1.fap-12, -0x1.110b46p-26), r);
    const Wide<V> rest = exact_ordered_sum(r, q * by_precision<V>(-0x1.54p-20, -0x1.1a6263p-54));
    const V low = fma(q, by_precision<V>(-9.920935796805404e-10, -6.36831716351095e-25), rest.low);
    r = rest.high + low;
    inexact =
        abs(x) > by_precision<V>(1e5, 2e8) || abs(r) < abs(q) * by_precision<V>(0x1p-27, 0x1p-77);
    const V z = r * r;
    sine = rest.high + fma(r * z, sin_polynomial(z), low);
    cosine = fma(z, cos_polynomial(z), V(1));
  }

  // The sine of x + turns * pi/2.
  GS_INLINE V turned(int turns) const {
    constexpr int kSignBit = 8 * sizeof(T) - 1;
    const auto q = quadrant + turns;
    const auto odd = flip_sign(V(1), V::from_bits(q << kSignBit)) < 0;
    return flip_sign(select(odd, cosine, sine), V::from_bits(q << (kSignBit - 1)));
  }

  // The C library reduces the rare lanes that are inexact here.
  GS_INLINE V mended(V result, V x, T (*exact)(T)) const {
    return __builtin_expect(any(inexact), 0) ? by_lane(inexact, result, x, exact) : result;
  }

  __attribute__((noinline)) static V by_lane(Mask<T> lanes, V result, V x, T (*exact)(T)) {
    for (int i = 0; i < kLanes<T>; ++i) {
      if (lanes[i]) result.lanes[i] = exact(x.lanes[i]);
    }
    return result;
  }
};

template <class T>
GS_INLINE Vec<T> sin(Vec<T> x) {
  const ReducedAngle<T> angle(abs(x));
  return flip_sign(angle.mended(angle.turned(0), abs(x), sin), x);
}

// A loop that needs the sine too reduces the angle once.
template <class T>
GS_INLINE Vec<T> cos(Vec<T> x) {
  const ReducedAngle<T> angle(abs(x));
  return angle.mended(angle.turned(1), x, cos);
}

template <class T>
GS_INLINE Vec<T> tan(Vec<T> x) {
  const ReducedAngle<T> angle(abs(x));
  return flip_sign(angle.mended(angle.turned(0) / angle.turned(1), abs(x), tan), x);
}

// pi/2 * quarters - angle
template <class V>
GS_INLINE V complement(int quarters, V angle) {
  const Wide<V> turn = wide_constant<V>(quarters * kPi / 2, quarters * 6.123233995736766e-17);
  return turn.high - (angle - turn.low);
}

// asin(a) up to a = 1/2, and acos(a) beyond it.
template <class V>
GS_INLINE V small_arc(V a) {
  const auto beyond = a > 0.5;
  const V z = select(beyond, (1 - a) * 0.5, a * a), s = select(beyond, sqrt(z), a);
  const V arc = fma(s * z, asin_polynomial(z), s);
  return select(beyond, 2 * arc, arc);
}

template <class T>
GS_INLINE Vec<T> asin(Vec<T> x) {
  const Vec<T> arc = small_arc(abs(x));
  return flip_sign(select(abs(x) > 0.5, complement(1, arc), arc), x);
}

template <class T>
GS_INLINE Vec<T> acos(Vec<T> x) {
  const Vec<T> arc = small_arc(abs(x));
  return select(x > 0.5, arc,
                select(x < -0.5, complement(2, arc), complement(1, flip_sign(arc, x))));
}

// The angle of the point (x, y), for x, y >= 0 that are not both 0 or both infinite.
template <class V>
GS_INLINE V first_quadrant_angle(V y, V x) {
  const auto steep = y > x;
  const V t = select(steep, x, y) / select(steep, y, x), z = t * t;
  const V angle = fma(t * z, atan_polynomial(z), t);
  return select(steep, complement(1, angle), angle);
}

template <class T>
GS_INLINE Vec<T> atan(Vec<T> x) {
  return flip_sign(first_quadrant_angle(abs(x), Vec<T>(1)), x);
}

template <class T>
GS_INLINE Vec<T> atan2(Vec<T> y, Vec<T> x) {
  using V = Vec<T>;
  const V diagonal = select(x == 0, V(0), V(kPi / 4));
  const V angle = select(abs(x) == abs(y), diagonal, first_quadrant_angle(abs(y), abs(x)));
  return flip_sign(select(flip_sign(V(1), x) < 0, complement(2, angle), angle), y);
}

}  // namespace gs::GS_TARGET
