// Arithmetic and conversions that round in a named direction. Each takes the nearest result, finds
// on which side of that the exact one lies, and steps there if the direction says so.

template <class T>
__device__ T __gs_error_of_sum(T a, T b) {
  const T sum = a + b, part = sum - a;
  return (a - (sum - part)) + (b - part);
}

template <class T>
__device__ T __gs_error_of_fma(T a, T b, T c) {
  const T high = a * b, low = fma(a, b, -high), rest = c + low;
  return (high + rest - fma(a, b, c)) + __gs_error_of_sum(high, rest) + __gs_error_of_sum(c, low);
}

// A double holds each half of an integer exactly.
template <class T>
__device__ double __gs_error_of_conversion(T x, double nearest) {
  const T low = x & 0x7fffffff;
  return (double(x - low) - nearest) + double(low);
}

// An infinite result is an overflow if it `is_regular`.
template <class T, class Error>
__device__ T __gs_towards(T goal, T nearest, Error error, bool is_regular) {
  if (isinf(nearest)) return is_regular ? nextafter(nearest, goal) : nearest;
  if (!(error > 0 ? goal > nearest : error < 0 && goal < nearest)) return nearest;
  // The finer step is that of a float which is computed as a double.
  const T next = nextafter(nearest, goal), finer = nearest + (next - nearest) * T(0x1p-29);
  return finer != nearest ? finer : next;
}

#define __GS_TO_rn(T, nearest, ...) T(nearest)
#define __GS_TO_rz(T, ...) __gs_towards<T>(0, __VA_ARGS__)
#define __GS_TO_ru(T, ...) __gs_towards<T>(INFINITY, __VA_ARGS__)
#define __GS_TO_rd(T, ...) __gs_towards<T>(-INFINITY, __VA_ARGS__)

#define __GS_ARITHMETIC(T, letter, fused, mode)                                                    \
  __device__ inline T __##letter##add_##mode(T a, T b) {                                           \
    return __GS_TO_##mode(T, a + b, __gs_error_of_sum(a, b), isfinite(a) && isfinite(b));          \
  }                                                                                                \
  __device__ inline T __##letter##sub_##mode(T a, T b) { return __##letter##add_##mode(a, -b); }   \
  __device__ inline T __##letter##mul_##mode(T a, T b) {                                           \
    return __GS_TO_##mode(T, a * b, fma(a, b, -(a * b)), isfinite(a) && isfinite(b));              \
  }                                                                                                \
  __device__ inline T __##letter##div_##mode(T a, T b) {                                           \
    return __GS_TO_##mode(T, a / b, fma(-(a / b), b, a) * copysign(T(1), b), isfinite(a) && b != 0); \
  }                                                                                                \
  __device__ inline T __##letter##rcp_##mode(T x) { return __##letter##div_##mode(1, x); }         \
  __device__ inline T __##letter##sqrt_##mode(T x) {                                               \
    return __GS_TO_##mode(T, sqrt(x), fma(-sqrt(x), sqrt(x), x), false);                           \
  }                                                                                                \
  __device__ inline T __##fused##_##mode(T a, T b, T c) {                                          \
    return __GS_TO_##mode(T, fma(a, b, c), __gs_error_of_fma(a, b, c),                             \
                          isfinite(a) && isfinite(b) && isfinite(c));                              \
  }
#define __GS_CONVERSIONS(name, T, mode, rounded)                                       \
  __device__ inline T __float2##name##_##mode(float x) { return rounded(x); }          \
  __device__ inline T __double2##name##_##mode(double x) { return rounded(x); }        \
  __device__ inline float __##name##2float_##mode(T x) {                               \
    return __GS_TO_##mode(float, x, __gs_error_of_conversion(x, float(x)), false);     \
  }                                                                                    \
  __device__ inline double __##name##2double_##mode(T x) {                             \
    return __GS_TO_##mode(double, x, __gs_error_of_conversion(x, double(x)), false);   \
  }
#define __GS_ROUNDING(mode, rounded)                                                         \
  __GS_ARITHMETIC(float, f, fmaf, mode) __GS_ARITHMETIC(double, d, fma, mode)                \
  __GS_CONVERSIONS(int, int, mode, rounded) __GS_CONVERSIONS(uint, unsigned, mode, rounded)  \
  __GS_CONVERSIONS(ll, long long, mode, rounded)                                             \
  __GS_CONVERSIONS(ull, unsigned long long, mode, rounded)                                   \
  __device__ inline float __double2float_##mode(double x) {                                  \
    return __GS_TO_##mode(float, x, x - float(x), isfinite(x));                              \
  }
__GS_ROUNDING(rn, rint) __GS_ROUNDING(rz, trunc) __GS_ROUNDING(ru, ceil) __GS_ROUNDING(rd, floor)
