// What the code for a user's CUDA kernel is written in, on either device.
#pragma once

#ifdef __CUDACC_RTC__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#else
#include <math.h>
#endif

#include "loops/launch.h"

namespace gs::threads {

template <class T>
inline constexpr bool kIsReal = T(0.5) != T(0) && T(0.5) != T(1);

template <class T>
GS_THREAD_INLINE T* buffer(const Launch& launch, int number) {
  return static_cast<T*>(launch.buffers[number]);
}

GS_THREAD_INLINE bool is_within(int64_t index, int64_t size) {
  return static_cast<unsigned long long>(index) < static_cast<unsigned long long>(size);
}

// Hands out the shared arrays, one after another.
class Carver {
 public:
  GS_THREAD_INLINE explicit Carver(char* start) : next_(start) {}

  template <class T>
  GS_THREAD_INLINE T* take(int64_t length) {
    constexpr int64_t kUnit = Launch::kSharedAlignment;
    T* const array = reinterpret_cast<T*>(next_);
    next_ += (length * sizeof(T) + kUnit - 1) / kUnit * kUnit;
    return array;
  }

 private:
  char* next_;
};

// A CPU would trap on these divisors.
template <class T>
GS_THREAD_INLINE bool is_safe_divisor(T b) {
  return b > 0 || (b < 0 && b != T(-1));
}

template <class T>
GS_THREAD_INLINE T safe_divide(T a, T b) {
  return is_safe_divisor(b) ? a / b : a * b;
}

template <class T>
GS_THREAD_INLINE T safe_remainder(T a, T b) {
  return is_safe_divisor(b) ? a % b : 0;
}

// A real number as an integer. A GPU takes the nearest that the type has, and 0 for a NaN.
template <class T, class Real>
GS_THREAD_INLINE T truncated(Real x) {
#ifdef __CUDACC__
  return static_cast<T>(x);
#else
  if constexpr (sizeof(T) < sizeof(int)) return static_cast<T>(truncated<int>(x));
  constexpr bool kIsSigned = T(-1) < 0;
  constexpr T kMost = ~0ull >> (64 - 8 * sizeof(T) + kIsSigned), kLeast = ~kMost;
  if (__builtin_expect(fabs(x) < Real(kMost) && (kIsSigned || x >= 0), 1)) return static_cast<T>(x);
  return x > 0 ? kMost : x < 0 ? kLeast : 0;
#endif
}

}  // namespace gs::threads
