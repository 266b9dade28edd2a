// The math library, and the intrinsics on numbers.

// Mixed arguments compute in float if they are floats and integers, and otherwise in double.
template <class T> struct __gs_real_for { using type = double; };
template <> struct __gs_real_for<float> { using type = float; };
template <> struct __gs_real_for<__half> { using type = float; };
template <> struct __gs_real_for<__nv_bfloat16> { using type = float; };
template <class... T> using __gs_real = typename __gs_real_for<decltype((T() + ...))>::type;

#define __GS_UNARY(name)            \
  __GS_ANY float name##f(float);    \
  __GS_ANY float name(float);       \
  __GS_ANY double name(double);     \
  template <class T> __GS_ANY __gs_real<T> name(T x) { return name(__gs_real<T>(x)); } \
  namespace std { using ::name, ::name##f; }
#define __GS_BINARY(name)                  \
  __GS_ANY float name##f(float, float);    \
  __GS_ANY float name(float, float);       \
  __GS_ANY double name(double, double);    \
  template <class A, class B> __GS_ANY __gs_real<A, B> name(A a, B b) { \
    return name(__gs_real<A, B>(a), __gs_real<A, B>(b));                \
  }                                                                     \
  namespace std { using ::name, ::name##f; }
__GS_UNARY(sqrt) __GS_UNARY(rsqrt) __GS_UNARY(cbrt) __GS_UNARY(erf) __GS_UNARY(erfc)
__GS_UNARY(exp) __GS_UNARY(exp2) __GS_UNARY(expm1)
__GS_UNARY(log) __GS_UNARY(log2) __GS_UNARY(log10) __GS_UNARY(log1p)
__GS_UNARY(sin) __GS_UNARY(cos) __GS_UNARY(tan) __GS_UNARY(asin) __GS_UNARY(acos) __GS_UNARY(atan)
__GS_UNARY(sinh) __GS_UNARY(cosh) __GS_UNARY(tanh)
__GS_UNARY(asinh) __GS_UNARY(acosh) __GS_UNARY(atanh)
__GS_UNARY(fabs) __GS_UNARY(floor) __GS_UNARY(ceil) __GS_UNARY(trunc) __GS_UNARY(round)
__GS_UNARY(rint)
__GS_BINARY(pow) __GS_BINARY(atan2) __GS_BINARY(copysign) __GS_BINARY(fmax) __GS_BINARY(fmin)
__GS_BINARY(fmod) __GS_BINARY(hypot)
__GS_ANY float fmaf(float, float, float);

#define __GS_REAL(T, f)                                                                  \
  __GS_ANY inline T exp10##f(T x) { return pow(T(10), x); }                              \
  __GS_ANY inline T nearbyint##f(T x) { return rint(x); }                                \
  __GS_ANY inline T sinpi##f(T x) { return sin(T(M_PI) * x); }                           \
  __GS_ANY inline T cospi##f(T x) { return cos(T(M_PI) * x); }                           \
  __GS_ANY inline T normcdf##f(T x) { return erfc(T(-M_SQRT1_2) * x) / 2; }              \
  __GS_ANY inline long lround##f(T x) { return round(x); }                               \
  __GS_ANY inline long lrint##f(T x) { return rint(x); }                                 \
  __GS_ANY inline long long llround##f(T x) { return round(x); }                         \
  __GS_ANY inline long long llrint##f(T x) { return rint(x); }                           \
  __GS_ANY inline T norm3d##f(T x, T y, T z) { return hypot(hypot(x, y), z); }           \
  __GS_ANY inline T rnorm3d##f(T x, T y, T z) { return 1 / norm3d##f(x, y, z); }         \
  __GS_ANY inline T fdim##f(T x, T y) { return x <= y ? 0 : x - y; }                     \
  __GS_ANY inline T ldexp##f(T x, int n) { return x * exp2(T(n / 2)) * exp2(T(n - n / 2)); } \
  __GS_ANY inline T scalbn##f(T x, int n) { return ldexp##f(x, n); }                     \
  __GS_ANY inline T scalbln##f(T x, long n) { return ldexp##f(x, n); }                   \
  __GS_ANY inline T rcbrt##f(T x) { return 1 / cbrt(x); }                                \
  __GS_ANY inline T rhypot##f(T x, T y) { return 1 / hypot(x, y); }                      \
  __GS_ANY inline T norm4d##f(T x, T y, T z, T w) { return hypot(hypot(x, y), hypot(z, w)); } \
  __GS_ANY inline T rnorm4d##f(T x, T y, T z, T w) { return 1 / norm4d##f(x, y, z, w); } \
  __GS_ANY inline T norm##f(int n, const T* x) {                                         \
    T length = 0;                                                                        \
    for (int i = 0; i < n; ++i) length = hypot(length, x[i]);                            \
    return length;                                                                       \
  }                                                                                      \
  __GS_ANY inline T rnorm##f(int n, const T* x) { return 1 / norm##f(n, x); }            \
  __GS_ANY inline T logb##f(T x) {                                                       \
    const T guess = floor(log2(fabs(x)));                                                \
    return x == 0 || !(guess < INFINITY) ? guess : guess - (exp2(guess) > fabs(x));      \
  }                                                                                      \
  __GS_ANY inline int ilogb##f(T x) { return x == x ? logb##f(x) : -INFINITY; }          \
  __GS_ANY inline T frexp##f(T x, int* n) {                                              \
    *n = x != 0 && fabs(x) < INFINITY ? ilogb##f(x) + 1 : 0;                             \
    return ldexp##f(x, -*n);                                                             \
  }                                                                                      \
  __GS_ANY inline T remquo##f(T x, T y, int* quotient) {                                 \
    const T size = fabs(y), part = fmod(fabs(x), 8 * size), rest = fmod(part, size);     \
    const int below = rint((part - rest) / size);                                        \
    const bool is_up = rest > size - rest || (rest == size - rest && below % 2);         \
    *quotient = (x < 0) == (y < 0) ? below + is_up : -(below + is_up);                   \
    return copysign(T(1), x) * (is_up ? rest - size : rest);                             \
  }                                                                                      \
  __GS_ANY inline T remainder##f(T x, T y) { int unused; return remquo##f(x, y, &unused); } \
  __GS_ANY inline void sincospi##f(T x, T* s, T* c) { *s = sinpi##f(x), *c = cospi##f(x); } \
  __GS_ANY inline T modf##f(T x, T* whole) { return x - (*whole = trunc(x)); }           \
  __GS_ANY inline void sincos##f(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }
#define __GS_OVERLOADS(T)                                             \
  __GS_REAL(T, )                                                      \
  __GS_ANY T fma(T, T, T);                                            \
  __GS_ANY inline T abs(T x) { return fabs(x); }                      \
  __GS_ANY inline T max(T a, T b) { return fmax(a, b); }              \
  __GS_ANY inline T min(T a, T b) { return fmin(a, b); }              \
  __GS_ANY inline bool isnan(T x) { return x != x; }                  \
  __GS_ANY inline bool isinf(T x) { return fabs(x) == INFINITY; }     \
  __GS_ANY inline bool isfinite(T x) { return fabs(x) < INFINITY; }   \
  __GS_ANY inline bool signbit(T x) { return copysign(T(1), x) < 0; }
__GS_REAL(float, f)
__GS_OVERLOADS(float)
__GS_OVERLOADS(double)

#define nanf(tag) NAN
#define nan(tag) ((double)NAN)

// The step is the same where floats are doubles.
template <class T>
__GS_ANY T __gs_next_after(T x, T goal, int digits, T least, T most) {
  if (!(x < goal || x > goal)) return x == goal ? goal : NAN;
  if (fabs(x) > most) return copysign(most, x);
  const T power = exp2(logb(x));
  const bool halves = fabs(x) == power && (goal > x) != (x > 0);
  return x + copysign(fmax(halves ? power / 2 : power, least) * exp2(T(-digits)), goal > x ? T(1) : T(-1));
}
__GS_ANY inline float nextafterf(float x, float goal) {
  return __gs_next_after(x, goal, 23, FLT_MIN, FLT_MAX);
}
__GS_ANY inline float nextafter(float x, float goal) { return nextafterf(x, goal); }
__GS_ANY inline double nextafter(double x, double goal) {
  return __gs_next_after(x, goal, 52, DBL_MIN, DBL_MAX);
}

#define __GS_WHOLE(T)                                                    \
  __GS_ANY constexpr T abs(T x) { return x < 0 ? -x : x; }               \
  __GS_ANY constexpr T max(T a, T b) { return a > b ? a : b; }           \
  __GS_ANY constexpr T min(T a, T b) { return a < b ? a : b; }
__GS_WHOLE(int) __GS_WHOLE(unsigned) __GS_WHOLE(long) __GS_WHOLE(unsigned long)
__GS_WHOLE(long long) __GS_WHOLE(unsigned long long)
template <class T> struct __gs_promoted { using type = T; };
template <> struct __gs_promoted<__half> { using type = float; };
template <> struct __gs_promoted<__nv_bfloat16> { using type = float; };
template <class A, class B, class T = typename __gs_promoted<decltype(A() + B())>::type>
__GS_ANY constexpr T max(A a, B b, ...) { return max(T(a), T(b)); }
template <class A, class B, class T = typename __gs_promoted<decltype(A() + B())>::type>
__GS_ANY constexpr T min(A a, B b, ...) { return min(T(a), T(b)); }

// The fast forms are as precise as the plain ones.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define __powf powf
#define __frsqrt_rn rsqrtf
#define fdividef __fdividef
__device__ inline float __fdividef(float a, float b) { return a / b; }
__device__ inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

__device__ inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }

__GS_ANY inline long labs(long x) { return abs(x); }
__GS_ANY inline long long llabs(long long x) { return abs(x); }
__device__ inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
__device__ inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
__device__ inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
__device__ inline unsigned __sad(int a, int b, unsigned c) { return c + max(a, b) - min(a, b); }
__device__ inline unsigned __usad(unsigned a, unsigned b, unsigned c) { return c + max(a, b) - min(a, b); }
__device__ inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  const uint64_t a0 = unsigned(a), a1 = a >> 32, b0 = unsigned(b), b1 = b >> 32;
  const uint64_t middle = a1 * b0 + (a0 * b0 >> 32);
  return a1 * b1 + (middle >> 32) + (a0 * b1 + unsigned(middle) >> 32);
}

// Adds up pairs of bits, then groups of four, and then the bytes.
__device__ inline int __popc(unsigned x) {
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  return (x + (x >> 4) & 0x0f0f0f0f) * 0x01010101 >> 24;
}
__device__ inline int __popcll(unsigned long long x) { return __popc(x) + __popc(x >> 32); }
__device__ inline int __ffs(unsigned x) { return x ? __popc(x ^ (x - 1)) : 0; }
__device__ inline int __ffsll(unsigned long long x) { return x ? __popcll(x ^ (x - 1)) : 0; }
__device__ inline int __clz(unsigned x) {
  x |= x >> 1, x |= x >> 2, x |= x >> 4, x |= x >> 8, x |= x >> 16;
  return __popc(~x);
}
__device__ inline int __clzll(unsigned long long x) { return x >> 32 ? __clz(x >> 32) : 32 + __clz(x); }
__device__ inline unsigned __brev(unsigned x) {
  for (unsigned step = 16, low = 0xffff; step; step /= 2, low ^= low << step) {
    x = (x >> step & low) | (x & low) << step;
  }
  return x;
}
__device__ inline unsigned long long __brevll(unsigned long long x) {
  return uint64_t(__brev(x)) << 32 | __brev(x >> 32);
}
__device__ inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) << (by & 31) >> 32;
}
__device__ inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) >> (by & 31);
}
__device__ inline int __dp4a(int a, int b, int total) {
  for (int i = 0; i < 32; i += 8) total += int8_t(a >> i) * int8_t(b >> i);
  return total;
}
__device__ inline unsigned __dp4a(unsigned a, unsigned b, unsigned total) {
  for (int i = 0; i < 32; i += 8) total += (a >> i & 255) * (b >> i & 255);
  return total;
}
__device__ inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  }
  return result;
}
