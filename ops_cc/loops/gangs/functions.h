// Functions of reals, for a gang and for a value that all its threads share. Both forms give the
// same bits: a gradient may recompute in one form what decided a branch in the other.
#pragma once

#include "loops/gangs/values.h"
#include "math/simd/exponential.h"
#include "math/simd/trigonometric.h"

namespace gs::threads {

#define GS_FUNCTION(name, of_vectors, of_scalars)                                                 \
  template <class T, class... Rest>                                                               \
  GS_INLINE Gang<T> name(Gang<T> first, Rest... rest) {                                           \
    return by_parts(                                                                              \
        GS_OF_PARTS(auto... x) { return of_vectors(simd::Vec<T>(x)...).lanes; }, first, rest...); \
  }                                                                                               \
  template <class T, class... Rest>                                                               \
  GS_INLINE T name(T first, Rest... rest) {                                                       \
    return of_scalars;                                                                            \
  }

// There is only one right result.
#define GS_EXACT(name, ours) GS_FUNCTION(name, simd::ours, simd::ours(first, rest...))

#define GS_APPROXIMATE(name)                    \
  template <class... Vectors>                   \
  GS_OUTLINE auto vector_##name(Vectors... x) { \
    return simd::name(x...);                    \
  }                                             \
  GS_FUNCTION(name, vector_##name,              \
              vector_##name(simd::Vec<T>(first), simd::Vec<T>(rest)...).lanes[0])

#define GS_ROUNDING(name, Format)                                \
  GS_INLINE simd::Vec<float> vector_##name(simd::Vec<float> x) { \
    return simd::round_to(simd::Format{}, x);                    \
  }                                                              \
  GS_FUNCTION(name, vector_##name, vector_##name(simd::Vec<T>(first)).lanes[0])

// There is no vector form.
#define GS_FROM_LIBM(name)                                                          \
  using ::name;                                                                     \
  template <class T, class... Rest>                                                 \
  GS_INLINE Gang<T> name(Gang<T> first, Rest... rest) {                             \
    return lane_by_lane<T>([](auto... x) { return ::name(x...); }, first, rest...); \
  }

// clang-format off
GS_EXACT(sqrt, sqrt) GS_EXACT(fabs, abs) GS_EXACT(floor, floor) GS_EXACT(ceil, ceil)
GS_EXACT(rint, rint) GS_EXACT(copysign, copysign) GS_EXACT(fma, fma)
GS_EXACT(up, up) GS_EXACT(both, both) GS_EXACT(sign, sign)
GS_APPROXIMATE(exp) GS_APPROXIMATE(expm1) GS_APPROXIMATE(erf) GS_APPROXIMATE(pow)
GS_APPROXIMATE(log) GS_APPROXIMATE(log1p) GS_APPROXIMATE(log10)
GS_APPROXIMATE(sin) GS_APPROXIMATE(cos) GS_APPROXIMATE(tan)
GS_APPROXIMATE(asin) GS_APPROXIMATE(acos) GS_APPROXIMATE(atan) GS_APPROXIMATE(atan2)
GS_APPROXIMATE(tanh) GS_APPROXIMATE(tanh_slope)
GS_ROUNDING(to_half, Float16) GS_ROUNDING(to_bfloat, BFloat16)
GS_FROM_LIBM(cbrt) GS_FROM_LIBM(exp2) GS_FROM_LIBM(log2) GS_FROM_LIBM(erfc) GS_FROM_LIBM(round)
GS_FROM_LIBM(sinh) GS_FROM_LIBM(cosh) GS_FROM_LIBM(asinh) GS_FROM_LIBM(acosh) GS_FROM_LIBM(atanh)
GS_FROM_LIBM(fmod) GS_FROM_LIBM(hypot) GS_FROM_LIBM(y0) GS_FROM_LIBM(y1)

#undef GS_FUNCTION
#undef GS_EXACT
#undef GS_APPROXIMATE
#undef GS_ROUNDING
#undef GS_FROM_LIBM

GS_FORMULA rsqrt(V x) { return V(1) / sqrt(x); }
// clang-format on
GS_FORMULA trunc(V x) { return copysign(floor(fabs(x)), x); }
GS_FORMULA fmax(V a, V b) { return select(a > b || b != b, a, b); }
GS_FORMULA fmin(V a, V b) { return select(a < b || b != b, a, b); }

#define GS_BIT_CAST(name, To, From)               \
  template <class T>                              \
  GS_INLINE Gang<To> name(Gang<T> x) {            \
    return reinterpreted<To>(converted<From>(x)); \
  }                                               \
  GS_INLINE To name(From x) { return __builtin_bit_cast(To, x); }
GS_BIT_CAST(float_bits, unsigned, float)
GS_BIT_CAST(double_bits, unsigned long long, double)
GS_BIT_CAST(as_float, float, unsigned)
GS_BIT_CAST(as_double, double, unsigned long long)
#undef GS_BIT_CAST

}  // namespace gs::threads
