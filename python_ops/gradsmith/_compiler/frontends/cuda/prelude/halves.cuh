// The 16-bit reals, and pairs of them. Each operation computes as a float, and rounds its result.

// To a T of so many digits and this least exponent. `whole` rounds to an integer in the same way.
template <class T, int kDigits, int kLeast, class Whole>
__GS_ANY T __gs_rounded(float x, Whole whole) {
  const T nearest = x;
  if (nearest == x || x != x) return nearest;
  const float largest = ldexpf(2 - ldexpf(1, 1 - kDigits), 1 - kLeast);
  if (fabsf(x) > largest) return copysignf(whole(copysignf(.75f, x)) ? INFINITY : largest, x);
  const int exponent = ilogbf(x);
  const float step = ldexpf(1, (exponent > kLeast ? exponent : kLeast) + 1 - kDigits);
  return nearest - (rintf(x / step) - whole(x / step)) * step;
}

#define __GS_PAIR(Pair, T)                            \
  struct alignas(4) Pair {                            \
    T x, y;                                           \
    Pair() = default;                                 \
    __GS_ANY constexpr Pair(T x, T y) : x(x), y(y) {} \
  };
__GS_PAIR(__half2, __half)
__GS_PAIR(__nv_bfloat162, __nv_bfloat16)
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
using half = __half;
using half2 = __half2;

#define __GS_OF_ONE(T, Pair, name, value)                                     \
  __GS_ANY inline T h##name(T x) { return value; }                            \
  __GS_ANY inline Pair h2##name(Pair a) { return {h##name(a.x), h##name(a.y)}; }
#define __GS_FUNCTION(T, Pair, name) __GS_OF_ONE(T, Pair, name, name##f(x))
#define __GS_OF_TWO(T, Pair, name, suffix, value)                             \
  __GS_ANY inline T name##suffix(T a, T b) { return value; }                  \
  __GS_ANY inline Pair name##2##suffix(Pair a, Pair b) { return {name##suffix(a.x, b.x), name##suffix(a.y, b.y)}; }
#define __GS_OPERATOR(T, Pair, name, op)                                      \
  __GS_OF_TWO(T, Pair, name, , a op b) __GS_OF_TWO(T, Pair, name, _rn, a op b) \
  __GS_OF_TWO(T, Pair, name, _sat, __saturatef(a op b))                       \
  __GS_ANY inline Pair operator op(const Pair& a, const Pair& b) { return name##2(a, b); } \
  __GS_ANY inline Pair& operator op##=(Pair& a, const Pair& b) { return a = name##2(a, b); }
#define __GS_COMPARISON(T, Pair, name, op)                                    \
  __GS_ANY inline bool __h##name(T a, T b) { return a op b; }                 \
  __GS_ANY inline Pair __h##name##2(Pair a, Pair b) { return {T(a.x op b.x), T(a.y op b.y)}; }
#define __GS_DIGITS_OF_half 11, -14
#define __GS_DIGITS_OF_bfloat16 8, -126
#define __GS_rn(T, word, x, rounded) x
#define __GS_rz(T, word, x, rounded) __gs_rounded<T, __GS_DIGITS_OF_##word>(x, [](float y) { return rounded(y); })
#define __GS_ru __GS_rz
#define __GS_rd __GS_rz
#define __GS_NARROW_ROUNDING(T, word, mode, rounded)                          \
  __GS_ANY inline T __float2##word##_##mode(float x) { return __GS_##mode(T, word, x, rounded); } \
  __GS_ANY inline T __int2##word##_##mode(int x) { return __float2##word##_##mode(__int2float_##mode(x)); } \
  __GS_ANY inline T __uint2##word##_##mode(unsigned x) { return __float2##word##_##mode(__uint2float_##mode(x)); } \
  __GS_ANY inline int __##word##2int_##mode(T x) { return rounded(x); }

// `word` stands for the type in CUDA's names.
#define __GS_NARROW(T, Pair, word)                                                               \
  __GS_OPERATOR(T, Pair, __hadd, +) __GS_OPERATOR(T, Pair, __hsub, -)                            \
  __GS_OPERATOR(T, Pair, __hmul, *) __GS_OPERATOR(T, Pair, __hdiv, /)                            \
  __GS_OF_TWO(T, Pair, __hmax, , fmaxf(a, b)) __GS_OF_TWO(T, Pair, __hmin, , fminf(a, b))        \
  __GS_COMPARISON(T, Pair, eq, ==) __GS_COMPARISON(T, Pair, ne, !=)                              \
  __GS_COMPARISON(T, Pair, lt, <) __GS_COMPARISON(T, Pair, le, <=)                               \
  __GS_COMPARISON(T, Pair, gt, >) __GS_COMPARISON(T, Pair, ge, >=)                               \
  __GS_FUNCTION(T, Pair, sqrt) __GS_FUNCTION(T, Pair, rsqrt) __GS_FUNCTION(T, Pair, exp)         \
  __GS_FUNCTION(T, Pair, exp2) __GS_FUNCTION(T, Pair, exp10) __GS_FUNCTION(T, Pair, log)         \
  __GS_FUNCTION(T, Pair, log2) __GS_FUNCTION(T, Pair, log10) __GS_FUNCTION(T, Pair, sin)         \
  __GS_FUNCTION(T, Pair, cos) __GS_FUNCTION(T, Pair, tanh) __GS_FUNCTION(T, Pair, floor)         \
  __GS_FUNCTION(T, Pair, ceil) __GS_FUNCTION(T, Pair, trunc) __GS_FUNCTION(T, Pair, rint)        \
  __GS_OF_ONE(T, Pair, rcp, 1.f / x)                                                             \
  __GS_NARROW_ROUNDING(T, word, rn, rintf) __GS_NARROW_ROUNDING(T, word, rz, truncf)             \
  __GS_NARROW_ROUNDING(T, word, ru, ceilf) __GS_NARROW_ROUNDING(T, word, rd, floorf)             \
  __GS_BIT_CAST(__##word##_as_ushort, unsigned short, T) __GS_BIT_CAST(__##word##_as_short, short, T) \
  __GS_BIT_CAST(__ushort_as_##word, T, unsigned short) __GS_BIT_CAST(__short_as_##word, T, short) \
  __GS_ANY inline T max(T a, T b) { return __hmax(a, b); }                                       \
  __GS_ANY inline T min(T a, T b) { return __hmin(a, b); }                                       \
  __GS_ANY inline T abs(T x) { return fabsf(x); }                                                \
  __GS_ANY inline bool isnan(T x) { return x != x; }                                             \
  __GS_ANY inline bool isinf(T x) { return isinf(float(x)); }                                    \
  __GS_ANY inline bool isfinite(T x) { return isfinite(float(x)); }                              \
  __GS_ANY inline T __hneg(T x) { return -x; }                                                   \
  __GS_ANY inline T __habs(T x) { return fabsf(x); }                                             \
  __GS_ANY inline T __hfma(T a, T b, T c) { return fmaf(a, b, c); }                              \
  __GS_ANY inline bool __hisnan(T x) { return x != x; }                                          \
  __GS_ANY inline int __hisinf(T x) { return isinf(float(x)) ? (x < 0 ? -1 : 1) : 0; }           \
  __GS_ANY inline Pair __hneg2(Pair a) { return {-a.x, -a.y}; }                                  \
  __GS_ANY inline Pair operator-(const Pair& a) { return __hneg2(a); }                           \
  __GS_ANY inline Pair __habs2(Pair a) { return {__habs(a.x), __habs(a.y)}; }                    \
  __GS_ANY inline Pair __h2div(Pair a, Pair b) { return a / b; }                                 \
  __GS_ANY inline Pair __hfma2(Pair a, Pair b, Pair c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  __GS_ANY inline T __hfma_relu(T a, T b, T c) { return __hmax(__hfma(a, b, c), T(0)); }         \
  __GS_ANY inline Pair __hfma2_relu(Pair a, Pair b, Pair c) { return __hmax2(__hfma2(a, b, c), Pair()); } \
  __GS_ANY inline T __float2##word(float x) { return x; }                                        \
  __GS_ANY inline T __double2##word(double x) { return x; }                                      \
  __GS_ANY inline float __##word##2float(T x) { return x; }                                      \
  __GS_ANY inline Pair make_##word##2(T x, T y) { return {x, y}; }                               \
  __GS_ANY inline Pair __halves2##word##2(T x, T y) { return {x, y}; }                           \
  __GS_ANY inline Pair __##word##2##word##2(T x) { return {x, x}; }                              \
  __GS_ANY inline Pair __float2##word##2_rn(float x) { return {T(x), T(x)}; }                    \
  __GS_ANY inline Pair __floats2##word##2_rn(float x, float y) { return {T(x), T(y)}; }          \
  __GS_ANY inline Pair __float22##word##2_rn(float2 a) { return {T(a.x), T(a.y)}; }              \
  __GS_ANY inline float2 __##word##22float2(Pair a) { return {a.x, a.y}; }                       \
  __GS_ANY inline float __low2float(Pair a) { return a.x; }                                      \
  __GS_ANY inline float __high2float(Pair a) { return a.y; }                                     \
  __GS_ANY inline T __low2##word(Pair a) { return a.x; }                                         \
  __GS_ANY inline T __high2##word(Pair a) { return a.y; }                                        \
  __GS_ANY inline Pair __low2##word##2(Pair a) { return {a.x, a.x}; }                            \
  __GS_ANY inline Pair __high2##word##2(Pair a) { return {a.y, a.y}; }                           \
  __GS_ANY inline Pair __lows2##word##2(Pair a, Pair b) { return {a.x, b.x}; }                   \
  __GS_ANY inline Pair __highs2##word##2(Pair a, Pair b) { return {a.y, b.y}; }                  \
  __GS_ANY inline Pair __lowhigh2highlow(Pair a) { return {a.y, a.x}; }                          \
  __device__ inline Pair atomicAdd(Pair* to, Pair a) { return {atomicAdd(&to->x, a.x), atomicAdd(&to->y, a.y)}; }
__GS_NARROW(__half, __half2, half)
__GS_NARROW(__nv_bfloat16, __nv_bfloat162, bfloat16)
