// The scalar value types, float and double, with the operations that formulas are written in.
// simd/vec.h gives the same operations on vectors. Device code includes this, so it stays free of
// the standard library.
#pragma once

// A host's compiler knows these functions without <math.h>, which it would take long to read.
#ifdef __CUDACC__
#define GS_LIBM(name) ::name
#else
#define GS_LIBM(name) __builtin_##name
#endif

// Each compilation target has a namespace of its own, or the linker would be free to keep the
// AVX-512 copy of an inline function and hand it to an older CPU.
#ifndef GS_TARGET
#define GS_TARGET math
#endif

#ifdef __CUDACC__
#define GS_INLINE __host__ __device__ __forceinline__
#else
#define GS_INLINE inline __attribute__((always_inline))
#endif

namespace gs::GS_TARGET {

template <class V>
struct ValueTraits {
  using Element = V;
#if defined(__CUDACC__) || defined(__FP_FAST_FMA)
  static constexpr bool kFused = true;
#else
  static constexpr bool kFused = false;
#endif
};

template <class V>
inline constexpr bool kSingle = sizeof(typename ValueTraits<V>::Element) == 4;

// The constant that suits the precision of V.
template <class V>
GS_INLINE V by_precision(double single, double twice) {
  return V(kSingle<V> ? single : twice);
}

inline constexpr double kPi = 3.141592653589793;
#ifdef __CUDACC_RTC__
#define GS_INFINITY __longlong_as_double(0x7ff0000000000000LL)
#define GS_NAN __longlong_as_double(0x7ff8000000000000LL)
#else
#define GS_INFINITY __builtin_huge_val()
#define GS_NAN __builtin_nan("")
#endif

#define GS_FROM_LIBM(name, libm)                                \
  GS_INLINE float name(float x) { return GS_LIBM(libm##f)(x); } \
  GS_INLINE double name(double x) { return GS_LIBM(libm)(x); }
#define GS_FROM_LIBM2(name)                                                 \
  GS_INLINE float name(float x, float y) { return GS_LIBM(name##f)(x, y); } \
  GS_INLINE double name(double x, double y) { return GS_LIBM(name)(x, y); }

GS_FROM_LIBM(abs, fabs)
GS_FROM_LIBM(sqrt, sqrt)
GS_FROM_LIBM(floor, floor)
GS_FROM_LIBM(ceil, ceil)
GS_FROM_LIBM(rint, rint)
GS_FROM_LIBM(exp, exp)
GS_FROM_LIBM(expm1, expm1)
GS_FROM_LIBM(log, log)
GS_FROM_LIBM(log1p, log1p)
GS_FROM_LIBM(log10, log10)
GS_FROM_LIBM(sin, sin)
GS_FROM_LIBM(cos, cos)
GS_FROM_LIBM(tan, tan)
GS_FROM_LIBM(asin, asin)
GS_FROM_LIBM(acos, acos)
GS_FROM_LIBM(atan, atan)
GS_FROM_LIBM(tanh, tanh)
GS_FROM_LIBM(erf, erf)
GS_FROM_LIBM2(pow)
GS_FROM_LIBM2(fmod)
GS_FROM_LIBM2(atan2)
GS_FROM_LIBM2(copysign)

#undef GS_FROM_LIBM
#undef GS_FROM_LIBM2

// a * b + c, rounded once where ValueTraits::kFused says so.
GS_INLINE float fma(float a, float b, float c) {
  return ValueTraits<float>::kFused ? GS_LIBM(fmaf)(a, b, c) : a * b + c;
}
GS_INLINE double fma(double a, double b, double c) {
  return ValueTraits<double>::kFused ? GS_LIBM(fma)(a, b, c) : a * b + c;
}

// exp(x + low), for a `low` as small as a rounding error of x.
template <class T>
GS_INLINE T exp(T x, T low) {
  return exp(x) * (1 + low);
}

// For x <= 0, where vectors have a shorter way.
template <class T>
GS_INLINE T exp_of_nonpositive(T x, T low = 0) {
  return exp(x, low);
}

template <class T>
GS_INLINE T select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

// Whether the condition holds in any lane. A scalar has one.
GS_INLINE bool any(bool condition) { return condition; }

}  // namespace gs::GS_TARGET
