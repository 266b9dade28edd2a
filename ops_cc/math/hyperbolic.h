// The hyperbolic functions and their inverses. tanh is among the activations.
#pragma once

#include "math/arithmetic.h"
#include "math/formula.h"

namespace gs::GS_TARGET {

// `regular`, or exp(a) / 2 where exp(a) itself is about to overflow.
template <class V>
GS_INLINE V or_half_exp(V a, V regular) {
  const auto large = a > by_precision<V>(88, 709);
  if (!any(large)) return regular;
  const V root = exp(V(0.5) * a);
  return select(large, V(0.5) * root * root, regular);
}

template <class V>
GS_INLINE V hyperbolic_cosine(V x) {
  const V grown = exp(abs(x));
  return or_half_exp(abs(x), fma(V(0.5), grown, V(0.5) / grown));
}

struct Sinh : Unary {
  static constexpr auto name = "Sinh";
  GS_FORMULA value(V x) {
    const V excess = expm1(abs(x));
    return copysign(or_half_exp(abs(x), V(0.5) * (excess + excess / (excess + 1))), x);
  }
  GS_FORMULA grad0(V d, V x) { return up(d, hyperbolic_cosine(x)); }
};

struct Cosh : Unary {
  static constexpr auto name = "Cosh";
  GS_FORMULA value(V x) { return hyperbolic_cosine(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, Sinh::value(x)); }
};

// Beyond this, 1 is lost beside a square. Both inverses are then log(2 a), and need no square.
inline constexpr double kFarFromOne = 0x1p28;

template <class V>
GS_INLINE V log1p_or_log_of_twice(V excess, V a) {
  const auto far = a > V(kFarFromOne);
  return log1p(select(far, a - 1, excess)) + select(far, V(0.6931471805599453), V(0));
}

struct Asinh : Unary {
  static constexpr auto name = "Asinh";
  GS_FORMULA value(V x) {
    const V a = abs(x);
    return copysign(log1p_or_log_of_twice(fma(a, a / (1 + radius(a)), a), a), x);
  }
  GS_FORMULA grad0(V d, V x) { return over(d, radius(abs(x))); }
  GS_FORMULA radius(V a) { return select(a > V(kFarFromOne), a, sqrt(fma(a, a, V(1)))); }
};

struct Acosh : Unary {
  static constexpr auto name = "Acosh";
  GS_FORMULA value(V x) { return log1p_or_log_of_twice(x - 1 + leg(x), x); }
  GS_FORMULA grad0(V d, V x) { return over(d, leg(x)); }
  // sqrt(x^2 - 1), and NaN below 1.
  GS_FORMULA leg(V x) { return select(x > V(kFarFromOne), x, sqrt((x - 1) * (abs(x) + 1))); }
};

struct Atanh : Unary {
  static constexpr auto name = "Atanh";
  GS_FORMULA value(V x) { return copysign(V(0.5) * log1p(2 * abs(x) / (1 - abs(x))), x); }
  GS_FORMULA grad0(V d, V x) { return over(d, (1 - x) * (1 + x)); }
};

using HyperbolicOps = List<Sinh, Cosh, Asinh, Acosh, Atanh>;

}  // namespace gs::GS_TARGET
