// What a user's source may rely on, in place of the headers of CUDA, C++ and TensorFlow. It is only
// ever parsed. A function without a body is either known to _lowering.py, or refused by name.

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#ifndef __CUDACC__
#define __CUDACC__ 1
#endif
#define __GS_ANY __host__ __device__

using size_t = unsigned long;
using ssize_t = long;
using ptrdiff_t = long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uint = unsigned;

constexpr float __gs_infinity = __builtin_huge_valf(), __gs_nan = __builtin_nanf("");
#define NULL nullptr
#define INFINITY __gs_infinity
#define NAN __gs_nan
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#define CUDART_INF_F INFINITY
#define CUDART_PI_F 3.141592653589793f
#define M_E 2.718281828459045
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_LOG2E 1.4426950408889634
#define M_PI 3.141592653589793
#define M_PI_2 (M_PI / 2)
#define M_PI_4 (M_PI / 4)
#define M_1_PI (1 / M_PI)
#define M_2_PI (2 / M_PI)
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 (M_SQRT2 / 2)
#define FLT_MIN __FLT_MIN__
#define FLT_MAX __FLT_MAX__
#define FLT_EPSILON __FLT_EPSILON__
#define DBL_MIN __DBL_MIN__
#define DBL_MAX __DBL_MAX__
#define DBL_EPSILON __DBL_EPSILON__
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX (~0u)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define USHRT_MAX 65535
#define LONG_MAX __LONG_MAX__
#define LLONG_MAX __LONG_LONG_MAX__

#define __GS_VECTORS(name, T)                                                  \
  struct name##2 { T x, y; };                                                  \
  struct name##3 { T x, y, z; };                                               \
  struct name##4 { T x, y, z, w; };                                            \
  __GS_ANY inline name##2 make_##name##2(T x, T y) { return {x, y}; }          \
  __GS_ANY inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }  \
  __GS_ANY inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
__GS_VECTORS(float, float)
__GS_VECTORS(double, double)
__GS_VECTORS(int, int)
__GS_VECTORS(uint, unsigned)
__GS_VECTORS(uchar, unsigned char)

using dim3 = uint3;
extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

__device__ void __syncthreads();
__GS_ANY void __gs_assert(bool holds);
#define assert(condition) __gs_assert(static_cast<bool>(condition))
#define __trap() assert(false)

template <class T>
__device__ T __ldg(const T* address) { return *address; }

#define __GS_ATOMIC(T)                                                                   \
  __device__ T atomicAdd(T* address, T value);                                           \
  __device__ inline T atomicAdd_block(T* address, T value) { return atomicAdd(address, value); } \
  __device__ inline T atomicSub(T* address, T value) { return atomicAdd(address, -value); }
__GS_ATOMIC(float)
__GS_ATOMIC(double)
__GS_ATOMIC(int)
__GS_ATOMIC(unsigned)
__GS_ATOMIC(long)
__GS_ATOMIC(unsigned long)
__GS_ATOMIC(long long)
__GS_ATOMIC(unsigned long long)

#define __GS_REFUSED(name) template <class T, class... Rest> __device__ T name(T*, Rest...);
__GS_REFUSED(atomicMax)
__GS_REFUSED(atomicMin)
__GS_REFUSED(atomicExch)
__GS_REFUSED(atomicCAS)
#undef __GS_REFUSED
#define __GS_REFUSED(name) template <class T, class... Rest> __device__ T name(unsigned, T, Rest...);
__GS_REFUSED(__shfl_sync)
__GS_REFUSED(__shfl_up_sync)
__GS_REFUSED(__shfl_down_sync)
__GS_REFUSED(__shfl_xor_sync)
__device__ int __float_as_int(float);
__device__ unsigned __float_as_uint(float);
__device__ void __syncwarp(unsigned = ~0u);
__device__ void __threadfence();
__GS_ANY int printf(const char*, ...);

// Mixed arguments compute in float if they are floats and integers, and otherwise in double.
template <class T> struct __gs_real_for { using type = double; };
template <> struct __gs_real_for<float> { using type = float; };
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

#define __GS_WHOLE(T)                                                    \
  __GS_ANY constexpr T abs(T x) { return x < 0 ? -x : x; }               \
  __GS_ANY constexpr T max(T a, T b) { return a > b ? a : b; }           \
  __GS_ANY constexpr T min(T a, T b) { return a < b ? a : b; }
__GS_WHOLE(int) __GS_WHOLE(unsigned) __GS_WHOLE(long) __GS_WHOLE(unsigned long)
__GS_WHOLE(long long) __GS_WHOLE(unsigned long long)
template <class A, class B, class T = decltype(A() + B())>
__GS_ANY constexpr T max(A a, B b, ...) { return max(T(a), T(b)); }
template <class A, class B, class T = decltype(A() + B())>
__GS_ANY constexpr T min(A a, B b, ...) { return min(T(a), T(b)); }

// The fast and the rounded forms compute as the plain ones do.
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
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
#define __frsqrt_rn rsqrtf
#define __fdiv_rn __fdividef
#define fdividef __fdividef
__device__ inline float __fadd_rn(float a, float b) { return a + b; }
__device__ inline float __fsub_rn(float a, float b) { return a - b; }
__device__ inline float __fmul_rn(float a, float b) { return a * b; }
__device__ inline float __fdividef(float a, float b) { return a / b; }
__device__ inline float __frcp_rn(float x) { return 1 / x; }
__device__ inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
__device__ inline int __float2int_rd(float x) { return floorf(x); }
__device__ inline int __float2int_ru(float x) { return ceilf(x); }
__device__ inline int __float2int_rn(float x) { return rintf(x); }
__device__ inline int __float2int_rz(float x) { return x; }
__device__ inline float __int2float_rn(int x) { return x; }
__device__ inline int __mul24(int a, int b) { return a * b; }

__GS_ANY inline long labs(long x) { return abs(x); }
__GS_ANY inline long long llabs(long long x) { return abs(x); }
__device__ inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
__device__ inline int __popc(unsigned x) {
  int count = 0;
  for (; x; x &= x - 1) ++count;
  return count;
}
__device__ inline int __ffs(unsigned x) { return x ? __popc(x ^ (x - 1)) : 0; }
__device__ inline int __clz(unsigned x) {
  int count = 32;
  for (; x; x >>= 1) --count;
  return count;
}

// By arithmetic, so that it is the same number where floats are doubles.
#define __int_as_float __uint_as_float
__device__ inline float __uint_as_float(unsigned bits) {
  const int exponent = bits >> 23 & 255, fraction = bits & 0x7fffff;
  const float size = exponent == 255 ? (fraction ? NAN : INFINITY)
                     : exponent      ? ldexpf(fraction | 0x800000, exponent - 150)
                                     : ldexpf(fraction, -149);
  return bits >> 31 ? -size : size;
}

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::size_t, ::ptrdiff_t, ::abs, ::fma, ::isnan, ::isinf, ::isfinite, ::signbit, ::lround;
using ::llround, ::fdim, ::ldexp, ::modf;

template <class T> __GS_ANY constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> __GS_ANY constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> __GS_ANY constexpr const T& clamp(const T& x, const T& low, const T& high) {
  return x < low ? low : high < x ? high : x;
}
template <class T> __GS_ANY void swap(T& a, T& b) { T old = a; a = b, b = old; }

template <class A, class B> struct is_same { static constexpr bool value = __is_same(A, B); };
template <class A, class B> constexpr bool is_same_v = __is_same(A, B);

template <class T> struct numeric_limits;
#define __GS_LIMITS(T, least, most, lowest_value, step)                   \
  template <> struct numeric_limits<T> {                                  \
    __GS_ANY static constexpr T min() { return least; }                   \
    __GS_ANY static constexpr T max() { return most; }                    \
    __GS_ANY static constexpr T lowest() { return lowest_value; }         \
    __GS_ANY static constexpr T epsilon() { return step; }                \
    __GS_ANY static constexpr T infinity() { return step ? INFINITY : 0; } \
    __GS_ANY static constexpr T quiet_NaN() { return step ? NAN : 0; }    \
  };
__GS_LIMITS(float, FLT_MIN, FLT_MAX, -FLT_MAX, FLT_EPSILON)
__GS_LIMITS(double, DBL_MIN, DBL_MAX, -DBL_MAX, DBL_EPSILON)
__GS_LIMITS(int, INT_MIN, INT_MAX, INT_MIN, 0)
}  // namespace std

#ifndef GOOGLE_CUDA
#define GOOGLE_CUDA 1
#endif
#define EIGEN_DEVICE_FUNC __GS_ANY
#define EIGEN_ALWAYS_INLINE inline
#define EIGEN_STRONG_INLINE inline
#define GPU_1D_KERNEL_LOOP(i, n) \
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
#define CUDA_1D_KERNEL_LOOP GPU_1D_KERNEL_LOOP
#define CUDA_KERNEL_LOOP GPU_1D_KERNEL_LOOP

namespace tensorflow {
using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;
using uint16 = uint16_t;
using uint32 = uint32_t;
using uint64 = uint64_t;

template <class T> __device__ T ldg(const T* address) { return *address; }
template <class T, class U> __device__ T GpuAtomicAdd(T* to, U x) { return atomicAdd(to, T(x)); }
template <class T, class U> __device__ T CudaAtomicAdd(T* to, U x) { return atomicAdd(to, T(x)); }
}  // namespace tensorflow
