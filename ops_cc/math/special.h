// The special functions of probability: the error function's relatives, gamma's, and Bessel's.
#pragma once

#include "math/arithmetic.h"
#include "math/formula.h"
#include "math/polynomials.h"
#include "math/unary.h"

namespace gs::GS_TARGET {

struct Erfc : Unary {
  static constexpr auto name = "Erfc";
  GS_FORMULA value(V x) {
    const V a = at_most(abs(x), by_precision<V>(10.25, 27.5)), score = a * V(1.4142135623730951);
    const V series = normal_tail_polynomial(score / (score + 3) - V(0.5));
    const V tail = bell_curve(a, 1) * (2 * series / (score + 3));
    return select(x < 0, 2 - tail, tail);
  }
  GS_FORMULA grad0(V d, V x) { return Erf::grad0(-d, x); }
};

// The result over x is smooth in -log(1 - x^2), and further out in the root of that.
struct Erfinv : Unary {
  static constexpr auto name = "Erfinv";
  GS_FORMULA value(V x) {
    const V depth = -log((1 - x) * (1 + x));
    V ratio = erfinv_polynomial(depth - 2);
    if (any(depth > 4)) {
      const V centred = 1 / sqrt(depth) - by_precision<V>(0.375, 0.3125);
      ratio = select(depth > 4, sqrt(depth) * erfinv_tail_polynomial(centred), ratio);
    }
    return select(abs(x) == 1, V(GS_INFINITY), ratio) * x;
  }
  GS_FORMULA grad0(V d, V x) {
    const V y = value(x);
    return up(d, V(0.886226925452758) * exp(y * y));
  }
};

// From here on, gamma and its derivatives follow Stirling's series.
inline constexpr int kStirlingStart = 8;

// Below that, gamma(a) is gamma(2 + offset) times `product`, or over it if `is_divisor`.
template <class V>
struct ReducedGamma {
  V offset, product = V(1), slope = V(0);  // `slope` is the derivative of the product.
  decltype(V() < V()) is_divisor;

  GS_INLINE explicit ReducedGamma(V a) : offset(a - rint(a)), is_divisor(rint(a) < 2) {
    for (int k = 0; k < kStirlingStart; ++k) {
      const auto counts = k < 2 ? rint(a) <= V(k) : rint(a) > V(k);
      slope = select(counts, fma(slope, offset + V(k), product), slope);
      product = select(counts, product * (offset + V(k)), product);
    }
  }
};

// pi x, less whole half turns, which are taken off exactly.
template <class V>
GS_INLINE V half_turns(V x) {
  return V(kPi) * (x - rint(x));
}

template <class V>
GS_INLINE V digamma(V x) {
  const V a = abs(x);
  const ReducedGamma<V> reduced(a);
  const V steps = reduced.slope / reduced.product;
  V result = digamma_polynomial(reduced.offset) + select(reduced.is_divisor, -steps, steps);
  if (any(a >= kStirlingStart)) {
    const V r = 1 / a, series = fma(r, digamma_tail_polynomial(r * r), V(0.5));
    result = select(a >= kStirlingStart, fma(-r, series, log(a)), result);
  }
  if (!any(x <= 0)) return result;
  const V reflected = result + 1 / a - V(kPi) / tan(half_turns(x));
  return select(x <= 0, select(x == rint(x), V(GS_NAN), reflected), result);
}

struct Lgamma : Unary {
  static constexpr auto name = "Lgamma";
  GS_FORMULA value(V x) {
    const V a = abs(x);
    const auto large = a >= kStirlingStart;
    const ReducedGamma<V> reduced(a);
    const V logarithm = log(select(large, a, reduced.product)), r = 1 / a;
    const V near = fma(reduced.offset, lgamma_polynomial(reduced.offset),
                       select(reduced.is_divisor, -logarithm, logarithm));
    const V series = fma(r, lgamma_tail_polynomial(r * r), V(0.4189385332046727));
    const V result = select(large, fma(a - V(0.5), logarithm - 1, series), near);
    if (!any(x < 0)) return result;
    const V reflected = log(V(kPi) / abs(sin(half_turns(x)))) - log(a) - result;
    return select(x < 0, select(x == rint(x), V(GS_INFINITY), reflected), result);
  }
  GS_FORMULA grad0(V d, V x) { return up(d, digamma(x)); }
};

// The derivative of digamma of a whole order n, which is -(-1)^n n! zeta(n + 1, x).
struct Polygamma : Binary {
  static constexpr auto name = "Polygamma";
  static constexpr int kLargestOrder = 170;  // The factorial overflows beyond it.

  GS_FORMULA value(V n, V x) {
    const auto valid = n >= 0 && n <= kLargestOrder && n == rint(n);
    const V order = select(valid, n, V(1));
    V factor = V(-1);
    for (int k = 1; any(order >= V(k)); ++k) factor = select(order >= V(k), factor * V(-k), factor);
    V result = factor * zeta(order + 1, x);
    if (any(order == 0)) result = select(order == 0, digamma(x), result);
    return select(valid, result, V(GS_NAN));
  }
  GS_FORMULA grad0(V, V, V) { return V(0); }
  GS_FORMULA grad1(V d, V n, V x) { return up(d, value(n + 1, x)); }

  GS_FORMULA is_odd(V whole) { return whole - 2 * floor(V(0.5) * whole); }

  GS_FORMULA whole_power(V base, V exponent) {
    V power = V(1);
    for (; any(exponent > 0); exponent = floor(V(0.5) * exponent), base = base * base) {
      power = select(is_odd(exponent) != 0, power * base, power);
    }
    return power;
  }

  // The sum of (x + k)^-s over k >= 0. The terms with negative bases are two more such sums.
  GS_FORMULA zeta(V s, V x) {
    const auto negative = x < 0;
    const V mirror = 1 - 2 * is_odd(s);
    V sum = V(0);
    for (int part = any(negative) ? 2 : 0; part >= 0; --part) {
      const V start = part == 2   ? 1 - x
                      : part == 1 ? ceil(x) - x
                                  : select(negative, x - floor(x), x);
      const V terms = positive_zeta(s, start);
      sum = sum +
            (part == 0 ? terms : select(negative, (part == 1 ? mirror : -mirror) * terms, V(0)));
    }
    return sum;
  }

  // The first terms one by one, and the rest by the formula of Euler and Maclaurin.
  GS_FORMULA positive_zeta(V s, V x) {
    constexpr int kTerms = kSingle<V> ? 5 : 10;
    // B(2j + 2) / (2j + 2)!, of the Bernoulli numbers.
    const double weights[] = {1.0 / 12,
                              -1.0 / 720,
                              1.0 / 30240,
                              -1.0 / 1209600,
                              1.0 / 47900160,
                              -5.284190138687493e-10,
                              1.3382536530684679e-11,
                              -3.3896802963225827e-13,
                              8.586062056277845e-15,
                              -2.174868698558062e-16};
    const V r = 1 / (x + kTerms);
    V series = V(0);
    for (int j = kTerms - 1; j >= 0; --j) {
      series = fma(series, (s + V(2 * j + 1)) * (s + V(2 * j + 2)) * r * r, V(weights[j]));
    }
    V sum = whole_power(r, s - 1) * fma(r, fma(s * r, series, V(0.5)), 1 / (s - 1));
    for (int k = kTerms - 1; k >= 0; --k) sum = sum + whole_power(1 / (x + V(k)), s);
    return sum;
  }
};

struct Digamma : Unary {
  static constexpr auto name = "Digamma";
  GS_FORMULA value(V x) { return digamma(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, Polygamma::zeta(V(2), x)); }
};

// The modified Bessel functions of orders 0 and 1, times exp(-|x|).
template <class V>
struct ScaledBessel {
  V zeroth, first_over_x, first;

  GS_INLINE explicit ScaledBessel(V x) {
    const V a = abs(x), share = 1 / (a + 4), near = a * share - V(1.0 / 3);
    zeroth = bessel_i0e_polynomial(near);
    first_over_x = bessel_i1e_polynomial(near) * share * share;
    first = first_over_x * x;
    if (!any(a > 8)) return;
    const V far = 1 / a - V(0.0625), root = sqrt(a);
    zeroth = select(a > 8, bessel_i0e_tail_polynomial(far) / root, zeroth);
    first = select(a > 8, copysign(bessel_i1e_tail_polynomial(far) / root, x), first);
    first_over_x = select(a > 8, first / x, first_over_x);
  }
};

struct BesselI0e : Unary {
  static constexpr auto name = "BesselI0e";
  GS_FORMULA value(V x) { return ScaledBessel<V>(x).zeroth; }
  GS_FORMULA grad0(V d, V x) {
    const ScaledBessel<V> bessel(x);
    return up(d, bessel.first - sign(x) * bessel.zeroth);
  }
};

struct BesselI1e : Unary {
  static constexpr auto name = "BesselI1e";
  GS_FORMULA value(V x) { return ScaledBessel<V>(x).first; }
  GS_FORMULA grad0(V d, V x) {
    const ScaledBessel<V> bessel(x);
    return up(d, bessel.zeroth - abs(bessel.first) - bessel.first_over_x);
  }
};

using SpecialOps = List<Erfc, Erfinv, Lgamma, Digamma, Polygamma, BesselI0e, BesselI1e>;

}  // namespace gs::GS_TARGET
