// Qualifiers, types, constants, and the ways to reach memory.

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
#define __CUDACC__ 1
#define CUDA_VERSION 12000
#define CUDART_VERSION 12000
#define __GS_ANY __host__ __device__

using size_t = unsigned long;
using ssize_t = long;
using intptr_t = long;
using uintptr_t = unsigned long;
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
using ushort = unsigned short;
using ulong = unsigned long;
using __half = __fp16;
using __nv_bfloat16 = __bf16;

constexpr float __gs_infinity = __builtin_huge_valf(), __gs_nan = __builtin_nanf("");
#define NULL nullptr
#define INFINITY __gs_infinity
#define NAN __gs_nan
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#define CUDART_INF_F INFINITY
#define CUDART_PI_F 3.141592653589793f
#define CUDART_NAN_F NAN
#define CUDART_INF HUGE_VAL
#define CUDART_NAN ((double)NAN)
#define CUDART_PI M_PI
#define M_LOG10E 0.4342944819032518
#define M_E 2.718281828459045
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_LOG2E 1.4426950408889634
#define M_PI 3.141592653589793
#define M_PIf float(M_PI)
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
#define INT8_MAX 127
#define INT8_MIN (-128)
#define UINT8_MAX 255
#define INT16_MAX 32767
#define INT16_MIN (-32768)
#define UINT16_MAX 65535
#define SIZE_MAX (~0ul)
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LONG_MAX
#define UINT64_MAX (~0ul)
#define ULLONG_MAX (~0ull)
#define LONG_MAX __LONG_MAX__
#define LONG_MIN (-LONG_MAX - 1)
#define INT64_MIN LONG_MIN
#define LLONG_MAX __LONG_LONG_MAX__

#define __GS_VECTORS(name, T)                                                  \
  struct name##1 { T x; };                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
  struct name##3 { T x, y, z; };                                               \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  __GS_ANY constexpr name##1 make_##name##1(T x) { return {x}; }               \
  __GS_ANY constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }       \
  __GS_ANY constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  __GS_ANY constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
__GS_VECTORS(float, float) __GS_VECTORS(double, double)
__GS_VECTORS(char, signed char) __GS_VECTORS(uchar, unsigned char)
__GS_VECTORS(short, short) __GS_VECTORS(ushort, unsigned short)
__GS_VECTORS(int, int) __GS_VECTORS(uint, unsigned)
__GS_VECTORS(long, long) __GS_VECTORS(ulong, unsigned long)
__GS_VECTORS(longlong, long long) __GS_VECTORS(ulonglong, unsigned long long)

struct dim3 {
  unsigned x, y, z;
  __GS_ANY constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  __GS_ANY constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  __GS_ANY constexpr operator uint3() const { return {x, y, z}; }
};
extern const __device__ uint3 threadIdx, blockIdx;
extern const __device__ dim3 blockDim, gridDim;
constexpr int warpSize = 32;

__GS_ANY void __gs_assert(bool holds);
#define assert(condition) __gs_assert(static_cast<bool>(condition))
#define __trap() assert(false)
__GS_ANY int printf(const char*, ...);

template <class T> struct __gs_itself { using type = T; };
// For a parameter that is to be converted, and not to decide a template's type.
template <class T> using __gs_as = typename __gs_itself<T>::type;

__GS_ANY void* memcpy(void* to, const void* from, size_t bytes);
__GS_ANY void* memset(void* to, int byte, size_t bytes);

// Hints to the caches change no value.
#define __GS_LOAD(name) template <class T> __device__ T name(const T* address) { return *address; }
__GS_LOAD(__ldg) __GS_LOAD(__ldca) __GS_LOAD(__ldcg) __GS_LOAD(__ldcs) __GS_LOAD(__ldlu) __GS_LOAD(__ldcv)
#define __GS_STORE(name) template <class T> __device__ void name(T* to, __gs_as<T> x) { *to = x; }
__GS_STORE(__stwb) __GS_STORE(__stcg) __GS_STORE(__stcs) __GS_STORE(__stwt)

#define __GS_SCOPES(name)                                                                  \
  template <class... T> __device__ auto name##_block(T... x) { return name(x...); }        \
  template <class... T> __device__ auto name##_system(T... x) { return name(x...); }
#define __GS_ATOMIC(T)                                                                     \
  __device__ T atomicAdd(T* address, T value);                                             \
  __device__ T atomicExch(T* address, T value);                                            \
  __device__ inline T atomicSub(T* address, T value) { return atomicAdd(address, -value); }
#define __GS_WHOLE_ATOMIC(T)                                                               \
  __GS_ATOMIC(T)                                                                           \
  __device__ T atomicMax(T*, T), atomicMin(T*, T), atomicCAS(T*, T expected, T value);     \
  __device__ T atomicAnd(T*, T), atomicOr(T*, T), atomicXor(T*, T);
__GS_ATOMIC(float) __GS_ATOMIC(double) __GS_ATOMIC(__half) __GS_ATOMIC(__nv_bfloat16)
__GS_WHOLE_ATOMIC(int) __GS_WHOLE_ATOMIC(unsigned) __GS_WHOLE_ATOMIC(long)
__GS_WHOLE_ATOMIC(unsigned long) __GS_WHOLE_ATOMIC(long long) __GS_WHOLE_ATOMIC(unsigned long long)
__device__ unsigned short atomicCAS(unsigned short*, unsigned short, unsigned short);

#define __GS_COUNTER(name, next)                                       \
  __device__ inline unsigned name(unsigned* address, unsigned limit) { \
    for (unsigned old = 0;;) {                                         \
      const unsigned found = atomicCAS(address, old, next);            \
      if (found == old) return old;                                    \
      old = found;                                                     \
    }                                                                  \
  }
__GS_COUNTER(atomicInc, old >= limit ? 0 : old + 1)
__GS_COUNTER(atomicDec, old == 0 || old > limit ? limit : old - 1)
__GS_SCOPES(atomicAdd) __GS_SCOPES(atomicSub) __GS_SCOPES(atomicMax) __GS_SCOPES(atomicMin)
__GS_SCOPES(atomicExch) __GS_SCOPES(atomicCAS) __GS_SCOPES(atomicAnd) __GS_SCOPES(atomicOr)

template <class To, class From> __GS_ANY To __gs_same_bits(From);
#define __GS_BIT_CAST(name, To, From) \
  __GS_ANY inline To name(From x) { return __gs_same_bits<To>(x); }
__GS_BIT_CAST(__float_as_int, int, float) __GS_BIT_CAST(__int_as_float, float, int)
__GS_BIT_CAST(__float_as_uint, unsigned, float) __GS_BIT_CAST(__uint_as_float, float, unsigned)
__GS_BIT_CAST(__double_as_longlong, long long, double)
__GS_BIT_CAST(__longlong_as_double, double, long long)

template <class To, class From>
__GS_ANY To __gs_bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}
#define __builtin_bit_cast(To, from) __gs_bit_cast<To>(from)
