// Arithmetic that formulas share, for any value type.
#pragma once

#include "math/scalar.h"

// Opens a member of a formula: a function of, and to, the value type V.
#define GS_FORMULA   \
  template <class V> \
  static GS_INLINE V

namespace gs::GS_TARGET {

// x, but 0 wherever the gate is 0.
template <class V>
GS_INLINE V gated(V gate, V x) {
  return select(gate == 0, V(0), x);
}

// a * b, but 0 wherever a is 0. With `a` the upstream gradient, an unused branch stays silent even
// where its derivative is infinite or NaN.
template <class V>
GS_INLINE V up(V a, V b) {
  return gated(a, a * b);
}

// a * b, but 0 wherever either is 0.
template <class V>
GS_INLINE V both(V a, V b) {
  return gated(b, up(a, b));
}

// up(a, 1 / b), with one rounding and no overflow on the way.
template <class V>
GS_INLINE V over(V a, V b) {
  return gated(a, a / b);
}

// A NaN in x passes through these two; one in the bound does not.
template <class V>
GS_INLINE V at_most(V x, V bound) {
  return select(bound < x, bound, x);
}

template <class V>
GS_INLINE V at_least(V x, V bound) {
  return select(bound > x, bound, x);
}

template <class V>
GS_INLINE V maximum(V x, V y) {
  return select(y != y, y, at_least(x, y));
}

template <class V>
GS_INLINE V minimum(V x, V y) {
  return select(y != y, y, at_most(x, y));
}

template <class V>
GS_INLINE V sign(V x) {
  return select(x > 0, V(1), select(x < 0, V(-1), x));
}

template <class V>
GS_INLINE auto is_finite(V x) {
  return abs(x) < V(GS_INFINITY);
}

// Brings the infinities into range, so that a factor that vanishes there wins the product.
template <class V>
GS_INLINE V saturate(V x) {
  const V largest = by_precision<V>(3.4028234663852886e38, 1.7976931348623157e308);
  return at_least(at_most(x, largest), -largest);
}

// Horner's rule over every kStride-th coefficient, from kFirst on.
template <int kFirst, int kStride, class V, int kCount>
GS_INLINE V horner(V x, const double (&coefficients)[kCount]) {
  if constexpr (kFirst + kStride >= kCount) {
    return V(coefficients[kFirst]);
  } else {
    return fma(horner<kFirst + kStride, kStride>(x, coefficients), x, V(coefficients[kFirst]));
  }
}

// The polynomial with these coefficients, lowest power first. A long one runs as two chains, which
// halves its latency; the leading terms stay in one, which rounds less.
template <class V, class... Coefficients>
GS_INLINE V polynomial(V x, Coefficients... coefficients) {
  const double c[] = {static_cast<double>(coefficients)...};
  if constexpr (sizeof...(Coefficients) < 9) {
    return horner<0, 1>(x, c);
  } else {
    const V rest = fma(horner<3, 2>(x * x, c), x, horner<2, 2>(x * x, c));
    return fma(fma(rest, x, V(c[1])), x, V(c[0]));
  }
}

// An unevaluated sum, which carries about twice the precision of V.
template <class V>
struct Wide {
  V high, low;
};

template <class V>
GS_INLINE Wide<V> exact_sum(V a, V b) {
  const V sum = a + b, b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

// The cheaper form, for |a| >= |b| or a = 0.
template <class V>
GS_INLINE Wide<V> exact_ordered_sum(V a, V b) {
  const V sum = a + b;
  return {sum, b - (sum - a)};
}

// The low part may be NaN when a factor is close to overflow.
template <class V>
GS_INLINE Wide<V> exact_product(V a, V b) {
  const V product = a * b;
  if constexpr (ValueTraits<V>::kFused) {
    return {product, fma(a, b, -product)};
  } else {
    const V splitter = by_precision<V>(0x1p12 + 1, 0x1p27 + 1);
    const V a_scaled = a * splitter, a_high = a_scaled - (a_scaled - a), a_low = a - a_high;
    const V b_scaled = b * splitter, b_high = b_scaled - (b_scaled - b), b_low = b - b_high;
    return {product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low};
  }
}

// A constant given as two doubles, at twice the precision of V.
template <class V>
GS_INLINE Wide<V> wide_constant(double high, double low) {
  const double rounded = typename ValueTraits<V>::Element(high);
  return {V(rounded), V((high - rounded) + low)};
}

template <class V>
GS_INLINE Wide<V> operator*(Wide<V> a, Wide<V> b) {
  const Wide<V> product = exact_product(a.high, b.high);
  return {product.high, fma(a.high, b.low, fma(a.low, b.high, product.low))};
}

// a / b, given the rounded reciprocal of b.
template <class V>
GS_INLINE Wide<V> quotient(Wide<V> a, Wide<V> b, V reciprocal) {
  const V high = a.high * reciprocal;
  const Wide<V> back = exact_product(high, b.high);
  return {high, fma(-high, b.low, a.high - back.high - back.low + a.low) * reciprocal};
}

// The low part of an exponential's argument may be anything once the result is out of range.
template <class V>
GS_INLINE V usable_low(Wide<V> x) {
  return select(abs(x.low) < V(0x1p-10), x.low, V(0));
}

template <class V>
GS_INLINE V exp(Wide<V> x) {
  return exp(x.high, usable_low(x));
}

// exp(-rate x^2), without the rounding of the square. The rate is a power of two.
template <class V>
GS_INLINE V bell_curve(V x, double rate) {
  const Wide<V> exponent = exact_product(V(-rate) * x, x);
  return exp_of_nonpositive(exponent.high, usable_low(exponent));
}

}  // namespace gs::GS_TARGET
