// What the code for a user's CUDA kernel is written in, on either device.
#pragma once

#ifdef __CUDACC_RTC__
// Constant expressions, as the entries of a table must be.
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#else
#include <math.h>
#include <string.h>
#endif

#include "loops/launch.h"

namespace gs::threads {

template <class T>
inline constexpr bool kIsReal = T(0.5) != T(0) && T(0.5) != T(1);

template <class T>
GS_EITHER_DEVICE T* buffer(const Launch& launch, int number) {
  return static_cast<T*>(launch.buffers[number]);
}

GS_EITHER_DEVICE bool is_within(int64_t index, int64_t size) {
  return static_cast<unsigned long long>(index) < static_cast<unsigned long long>(size);
}

// Hands out the shared arrays, one after another.
class Carver {
 public:
  GS_EITHER_DEVICE explicit Carver(char* start) : next_(start) {}

  template <class T>
  GS_EITHER_DEVICE T* take(int64_t length) {
    constexpr int64_t kUnit = Launch::kSharedAlignment;
    T* const array = reinterpret_cast<T*>(next_);
    next_ += (length * sizeof(T) + kUnit - 1) / kUnit * kUnit;
    return array;
  }

 private:
  char* next_;
};

// Integers wrap around. A compiler may take it that signed ones never do, so these go by unsigned.
template <int kBytes>
struct UnsignedOf {
  using Type = unsigned;
};
template <>
struct UnsignedOf<8> {
  using Type = unsigned long long;
};

#define GS_WRAPPING(name, op)                              \
  template <class T>                                       \
  GS_EITHER_DEVICE T wrapping_##name(T a, T b) {           \
    using Unsigned = typename UnsignedOf<sizeof(T)>::Type; \
    return T(Unsigned(a) op Unsigned(b));                  \
  }
GS_WRAPPING(add, +)
GS_WRAPPING(subtract, -)
GS_WRAPPING(multiply, *)
GS_WRAPPING(shift_left, <<)
#undef GS_WRAPPING

template <class T>
GS_EITHER_DEVICE T wrapping_negative(T a) {
  return wrapping_subtract(T(0), a);
}

// A CPU would trap on these divisors.
template <class T>
GS_EITHER_DEVICE bool is_safe_divisor(T b) {
  return b > 0 || (b < 0 && b != T(-1));
}

template <class T>
GS_EITHER_DEVICE T safe_divide(T a, T b) {
  return is_safe_divisor(b) ? a / b : wrapping_multiply(a, b);
}

template <class T>
GS_EITHER_DEVICE T safe_remainder(T a, T b) {
  return is_safe_divisor(b) ? a % b : 0;
}

// A real number as an integer: the nearest that the type has, and 0 for a NaN. A GPU's own
// conversion gives that for a NaN only from float to 32 bits.
template <class T, class Real>
GS_EITHER_DEVICE T truncated(Real x) {
  if constexpr (sizeof(T) < sizeof(int)) return static_cast<T>(truncated<int>(x));
#ifdef __CUDA_ARCH__
  return x == x ? static_cast<T>(x) : 0;
#else
  constexpr bool kIsSigned = T(-1) < 0;
  constexpr T kMost = ~0ull >> (64 - 8 * sizeof(T) + kIsSigned), kLeast = ~kMost;
  if (__builtin_expect(fabs(x) < Real(kMost) && (kIsSigned || x >= 0), 1)) return static_cast<T>(x);
  return x > 0 ? kMost : x < 0 ? kLeast : 0;
#endif
}

}  // namespace gs::threads
