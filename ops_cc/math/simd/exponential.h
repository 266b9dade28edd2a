// Exponentials, logarithms and what is built on them, for vectors.
#pragma once

#include "math/polynomials.h"
#include "math/simd/vec.h"

namespace gs::GS_TARGET {

// log 2, with a high part so short that its product with any exponent is exact.
template <class V>
GS_INLINE Wide<V> log_two() {
  return {by_precision<V>(0x1.62e4p-1, 0x1.62e42fefa2p-1),
          by_precision<V>(1.4286068203094173e-06, 7.371002565167799e-13)};
}

// exp(x) = 2^exponent (1 + excess)
template <class T>
struct ReducedExp {
  using V = Vec<T>;
  // The lowest bits of `biased` are those of the exponent, as a number holds it.
  V biased, exponent, excess;

  // `low` is a part of x as small as a rounding error.
  GS_INLINE explicit ReducedExp(V x, V low = -0.0) {
    const V shifter = integer_shifter<T>() + Encoding<T>::kBias;
    biased = fma(x, V(1.4426950408889634), shifter);
    exponent = biased - shifter;
    const V r = fma(exponent, -log_two<V>().low, fma(exponent, -log_two<V>().high, x) + low);
    excess = fma(r * r, exp_polynomial(r), r);
  }

  // 2^exponent in the normal range, and 0 just below it.
  GS_INLINE V power() const { return V::from_bits(biased.bits() << Encoding<T>::kFractionBits); }

  GS_INLINE V minus_one() const { return fma(power(), excess, power() - 1); }
};

template <class T>
GS_INLINE Vec<T> exp(Vec<T> x, Vec<T> low = -0.0) {
  const auto limit = by_precision<Vec<T>>(105, 746);
  const ReducedExp<T> reduced(at_least(at_most(x, limit), -limit), low);
  return scale_one_plus(reduced.excess, reduced.exponent);
}

// It cannot overflow, and what underflows is flushed, so one power of two will do.
template <class T>
GS_INLINE Vec<T> exp_of_nonpositive(Vec<T> x, Vec<T> low = -0.0) {
  const ReducedExp<T> reduced(at_least(x, by_precision<Vec<T>>(-88, -709)), low);
  return (1 + reduced.excess) * reduced.power();
}

template <class T>
GS_INLINE Vec<T> expm1(Vec<T> x) {
  using V = Vec<T>;
  const ReducedExp<T> reduced(at_least(at_most(x, by_precision<V>(105, 746)), V(-40)));
  const V large = scale_one_plus(reduced.excess, reduced.exponent);
  return copysign(select(x > 40, large, reduced.minus_one()), x);
}

// exp(2 |x|) - 1, which stays finite. A loop that needs tanh and its slope computes it once.
template <class T>
GS_INLINE Vec<T> tanh_growth(Vec<T> x) {
  return ReducedExp<T>(at_most(2 * abs(x), by_precision<Vec<T>>(88, 709))).minus_one();
}

template <class T>
GS_INLINE Vec<T> tanh(Vec<T> x) {
  return flip_sign(tanh_growth(x) / (tanh_growth(x) + 2), x);
}

// The reciprocal underflows where the growth is cut off.
template <class T>
GS_INLINE Vec<T> tanh_slope(Vec<T> x) {
  const Vec<T> grown = tanh_growth(x), share = 1 / (grown + 2);
  return 4 * share * (1 - share);
}

// exp(-x) = power (even - odd) / (even + odd), by Pade's approximant of degree 3. That is shorter
// than the polynomial, for a formula that divides in any case.
struct ExpAsQuotient {
  using V = Vec<float>;
  V power, even, r, odd_over_r;

  // The power is 0 at x = 88, and infinite at x = -89.
  GS_INLINE explicit ExpAsQuotient(V x) {
    const V shifter = integer_shifter<float>() + Encoding<float>::kBias;
    const V biased = fma(x, V(-1.4426950408889634), shifter), exponent = biased - shifter;
    power = V::from_bits(biased.bits() << Encoding<float>::kFractionBits);
    r = fma(exponent, log_two<V>().low, fma(exponent, log_two<V>().high, x));
    even = fma(r * r, V(0.1), V(1));
    odd_over_r = fma(r * r, V(1.0 / 120), V(0.5));
  }
};

GS_INLINE Vec<float> lone_sigmoid(Vec<float> x) {
  const ExpAsQuotient e(at_most(at_least(x, Vec<float>(-89)), Vec<float>(88)));
  const Vec<float> below = fma(e.r, e.odd_over_r, e.even);
  return below / fma(e.power, fma(-e.r, e.odd_over_r, e.even), below);
}

// Near 0 the power is 1, and nothing cancels.
GS_INLINE Vec<float> lone_tanh(Vec<float> x) {
  const ExpAsQuotient e(at_most(abs(x + x), Vec<float>(40)));
  const Vec<float> odd = e.r * e.odd_over_r, less = 1 - e.power, more = 1 + e.power;
  return flip_sign(fma(more, odd, less * e.even) / fma(less, odd, more * e.even), x);
}

template <class T>
GS_INLINE Vec<T> erf(Vec<T> x) {
  using V = Vec<T>;
  const V a = at_most(abs(x), by_precision<V>(4, 6));
  V result = fma(a, erf_polynomial(a * a), a);
  // In float32 the branch costs more than it saves.
  if (kSingle<V> || any(a > 1)) {
    result = select(a > 1, -ReducedExp<T>(log_erfc_polynomial(a - 1)).minus_one(), result);
  }
  return flip_sign(result, x);
}

// x = 2^exponent (1 + excess), with 1 + excess between sqrt(1/2) and sqrt(2), for a finite x > 0.
template <class T>
struct ReducedLog {
  using V = Vec<T>;
  V exponent, excess;

  GS_INLINE explicit ReducedLog(V x) {
    constexpr int kShift = Encoding<T>::kFractionBits;
    const auto subnormal = x < by_precision<V>(0x1p-126, 0x1p-1022);
    const auto bits = select(subnormal, x * 0x1p54, x).bits();
    const auto biased = (bits + (V(1).bits() - V(0.7071067811865476).bits())) >> kShift;
    excess = V::from_bits(bits - (biased << kShift) + V(1).bits()) - 1;
    const V offset = integer_shifter<T>() + Encoding<T>::kBias;
    exponent =
        V::from_bits(biased | integer_shifter<T>().bits()) - select(subnormal, offset + 54, offset);
  }

  // log(1 + excess) - excess + addend
  GS_INLINE V curvature(V addend) const {
    const V s = excess / (2 + excess), z = s * s;
    return fma(s, fma(2 * z, atanh_polynomial(z), -excess), addend);
  }

  // log(x) + addend, for an addend as small as a rounding error.
  GS_INLINE V log(V addend = 0) const {
    const V small = fma(exponent, log_two<V>().low, addend);
    return fma(exponent, log_two<V>().high, excess + curvature(small));
  }

  GS_INLINE Wide<V> wide_log() const {
    const Wide<V> s = quotient({excess, -0.0}, exact_ordered_sum(V(2), excess), 1 / (2 + excess));
    const Wide<V> z = exact_product(s.high, s.high);
    Wide<V> cube = exact_product(z.high, s.high);
    cube.low = fma(z.low, s.high, fma(3 * z.high, s.low, cube.low));
    const Wide<V> third = wide_constant<V>(1.0 / 3, 1.850371707708594e-17);
    const Wide<V> series =
        cube * exact_ordered_sum(third.high, fma(z.high, atanh_rest_polynomial(z.high), third.low));
    const Wide<V> half = exact_ordered_sum(s.high, series.high);
    const Wide<V> sum = exact_ordered_sum(exponent * log_two<V>().high, 2 * half.high);
    const V low = fma(V(2), half.low + s.low + series.low, sum.low);
    return exact_ordered_sum(sum.high, fma(exponent, log_two<V>().low, low));
  }
};

// `regular` where x is finite and positive, and elsewhere what any logarithm of x is.
template <class V>
GS_INLINE V with_log_limits(V x, V regular) {
  const V limit = select(x == 0, V(-GS_INFINITY), select(x < 0, V(GS_NAN), x));
  return select(x > 0 && x < V(GS_INFINITY), regular, limit);
}

template <class T>
GS_INLINE Vec<T> log(Vec<T> x) {
  return with_log_limits(x, ReducedLog<T>(x).log());
}

template <class T>
GS_INLINE Vec<T> log1p(Vec<T> x) {
  const Vec<T> sum = 1 + x, lost = x - (sum - 1);
  return select(sum == 1, x, with_log_limits(sum, ReducedLog<T>(sum).log(lost / sum)));
}

// The exponent's share is kept wide, which makes the powers of ten come out whole.
template <class T>
GS_INLINE Vec<T> log10(Vec<T> x) {
  using V = Vec<T>;
  const ReducedLog<T> reduced(x);
  const V two_high = by_precision<V>(0x1.344p-2, 0x1.34413509f6p-2);
  const V two_low = by_precision<V>(4.605038981195214e-06, 3.694239077158931e-13);
  const Wide<V> e = wide_constant<V>(0.4342944819032518, 1.098319650216765e-17);
  const V small = fma(reduced.excess, e.low, reduced.exponent * two_low);
  const V fraction = fma(reduced.excess, e.high, fma(reduced.curvature(-0.0), e.high, small));
  return with_log_limits(x, fma(reduced.exponent, two_high, fraction));
}

template <class T>
GS_INLINE Vec<T> pow(Vec<T> x, Vec<T> y) {
  using V = Vec<T>;
  const V base = abs(x);
  Wide<V> log = ReducedLog<T>(base).wide_log();
  if (!any(!(x > 0 && is_finite(x) && is_finite(y)))) return exp(log * Wide<V>{y, 0});

  log.high = with_log_limits(base, log.high);
  V result = exp(log * Wide<V>{y, 0});
  result = select(y == 0 || x == 1 || (x == -1 && y == y), V(1), result);
  const auto whole = rint(y) == y, odd = whole && rint(y * 0.5) * 2 != y;
  result = select(odd, flip_sign(result, x), result);
  return select(x < 0 && is_finite(x) && !whole, V(GS_NAN), result);
}

}  // namespace gs::GS_TARGET
