// What the code for a user's CUDA kernel is written in, on either device.
#pragma once

#ifdef __CUDACC_RTC__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#else
#include <math.h>
#endif

#include "loops/launch.h"

// Each ends the thread at a mishap, which the device's `fail` records.
#define GS_UNLESS(condition, ...) \
  if (__builtin_expect(!(condition), 0)) return fail(launch, __VA_ARGS__)
#define GS_CHECK(index, size, site) \
  GS_UNLESS(is_within(index, size), Mishap::kOverrun, site, index, size)
#define GS_REQUIRE(condition, site, value) GS_UNLESS(condition, Mishap::kUnmet, site, value, 0)
#define GS_PUSH(Type, value) GS_UNLESS(tape.push<Type>(value), Mishap::kTapeFull, 0, 0, 0)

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

// The tapes of all threads are interleaved, so that neighbours push to neighbouring slots.
struct Tape {
  TapeSlot* slots;
  int64_t stride, end, top;

  GS_THREAD_INLINE Tape(const Launch& launch, int64_t thread, int64_t threads, int64_t top = 0)
      : slots(launch.tape + thread), stride(threads), end(launch.tape_size * threads), top(top) {}

  template <class T>
  GS_THREAD_INLINE bool push(T value) {
    if (top == end) return false;
    if constexpr (kIsReal<T>) {
      slots[top].real = value;
    } else {
      slots[top].whole = value;
    }
    top += stride;
    return true;
  }

  // Only a kernel with a race can take another way back, and so pop more than it pushed.
  template <class T>
  GS_THREAD_INLINE T pop() {
    if (top == 0) return 0;
    top -= stride;
    return kIsReal<T> ? T(slots[top].real) : T(slots[top].whole);
  }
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

#ifndef __CUDACC__
// The C library lacks the first, and takes a call for the others.
#define GS_FOR_REAL(T, suffix)                                                        \
  GS_THREAD_INLINE T rsqrt##suffix(T x) { return 1 / sqrt(x); }                       \
  GS_THREAD_INLINE T fmax##suffix(T a, T b) { return b != b ? a : a > b ? a : b; }    \
  GS_THREAD_INLINE T fmin##suffix(T a, T b) { return b != b ? a : a < b ? a : b; }
GS_FOR_REAL(float, f)
GS_FOR_REAL(double, )
#undef GS_FOR_REAL
#endif

}  // namespace gs::threads
