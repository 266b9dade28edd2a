// On the CPU, neighbouring threads of a block run together as a gang, one in each vector lane.
//
// A Gang<T> is a value that may differ between them. It takes one register, or two if T has 8
// bytes. Lanes whose threads are not active hold anything, so no operator may trap.
#pragma once

#include <type_traits>

#include "loops/lanes.h"
#include "loops/threads.h"

#define GS_EACH_LANE(lane) _Pragma("GCC unroll 16") for (int lane = 0; lane < kGang; ++lane)
#define GS_OF_PARTS(...) [&](__VA_ARGS__) __attribute__((always_inline))

namespace gs::threads {

namespace simd = GS_TARGET;

inline constexpr int kGang = simd::kLanes<float>;
static_assert(Launch::kMaxGang % kGang == 0);

template <class T>
struct Gang;

// A bit for each lane.
template <>
struct Gang<bool> {
  static constexpr unsigned kAll = (1u << kGang) - 1;
  unsigned bits;

  Gang() = default;
  GS_INLINE Gang(bool value) : bits(value ? kAll : 0) {}
  static GS_INLINE Gang of_bits(unsigned bits) {
    Gang result;
    return result.bits = bits, result;
  }

  GS_INLINE bool operator[](int lane) const { return bits >> lane & 1; }
  friend GS_INLINE Gang operator!(Gang a) { return of_bits(a.bits ^ kAll); }
  friend GS_INLINE Gang operator&&(Gang a, Gang b) { return of_bits(a.bits & b.bits); }
  friend GS_INLINE Gang operator||(Gang a, Gang b) { return of_bits(a.bits | b.bits); }
};

using Mask = Gang<bool>;

GS_INLINE bool any(Mask mask) { return mask.bits != 0; }
GS_INLINE bool all(Mask mask) { return mask.bits == Mask::kAll; }
GS_INLINE int count(Mask mask) { return __builtin_popcount(mask.bits); }
GS_INLINE Mask select(Mask mask, Mask yes, Mask no) { return (mask && yes) || (!mask && no); }

// GS_COMPARE gives a bit for each lane of two registers.
#ifdef __AVX512F__
using simd::sealed;

#define GS_COMPARE(op, whole, real, a, b)                                                   \
  (kIsReal<Lane> ? (kParts == 1 ? sealed(_mm512_cmp_ps_mask((__m512)a, (__m512)b, real))    \
                                : sealed(_mm512_cmp_pd_mask((__m512d)a, (__m512d)b, real))) \
   : std::is_signed_v<Lane>                                                                 \
       ? (kParts == 1 ? sealed(_mm512_cmp_epi32_mask((__m512i)a, (__m512i)b, whole))        \
                      : sealed(_mm512_cmp_epi64_mask((__m512i)a, (__m512i)b, whole)))       \
       : (kParts == 1 ? sealed(_mm512_cmp_epu32_mask((__m512i)a, (__m512i)b, whole))        \
                      : sealed(_mm512_cmp_epu64_mask((__m512i)a, (__m512i)b, whole))))
#else
template <class Truths>
GS_INLINE unsigned bits_of(Truths truths) {
  constexpr bool kIsWide = sizeof(truths[0]) == 8;
#ifdef __AVX2__
  return kIsWide ? _mm256_movemask_pd((__m256d)truths) : _mm256_movemask_ps((__m256)truths);
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kGang >> kIsWide; ++lane) bits |= (truths[lane] & 1) << lane;
  return bits;
#endif
}

#define GS_COMPARE(op, whole, real, a, b) bits_of(a op b)
#endif

// Short integers are held as ints.
template <class T>
using LaneOf = std::conditional_t<(sizeof(T) < sizeof(int)), int, T>;

// Not an array, which GCC would keep in memory.
template <class Lane, int kParts = sizeof(Lane) / sizeof(int)>
struct Registers {
  typename simd::Register<Lane, kGang>::Type low;
};

template <class Lane>
struct Registers<Lane, 2> {
  typename simd::Register<Lane, kGang / 2>::Type low, high;
};

template <class Function, class T, class... Rest>
GS_INLINE Gang<T> by_parts(Function function, Gang<T> x, Rest... rest) {
  x.low = function(x.low, rest.low...);
  if constexpr (Gang<T>::kParts == 2) x.high = function(x.high, rest.high...);
  return x;
}

template <class T>
struct Gang : Registers<LaneOf<T>> {
  using Lane = LaneOf<T>;
  static constexpr int kParts = sizeof(Lane) / sizeof(int), kPartLanes = kGang / kParts;
  using Part = typename simd::Register<Lane, kPartLanes>::Type;

  Gang() = default;
  GS_INLINE Gang(T value) {
    this->low = Lane(value) - Part{};
    if constexpr (kParts == 2) this->high = this->low;
  }

  // Holds part(0) and, if there are two, part(kPartLanes).
  template <class Function>
  static GS_INLINE Gang of_parts(Function part) {
    Gang result;
    result.low = part(0);
    if constexpr (kParts == 2) result.high = part(kPartLanes);
    return result;
  }

  // Holds lane(0), lane(1), and so on.
  template <class Function>
  static GS_INLINE Gang of(Function lane) {
    return of_parts(GS_LANE(first) {
      return simd::gathered<Part, Lane>(GS_LANE(i) { return lane(first + i); });
    });
  }
  static GS_INLINE Gang lane_numbers() {
    return of(GS_LANE(i) { return i; });
  }
  static GS_INLINE Gang read(const void* from) {
    return of_parts(GS_LANE(first) {
      return simd::read_register<Part>(static_cast<const Lane*>(from) + first);
    });
  }
  GS_INLINE void write(void* to) const {
    simd::write_register(this->low, to);
    if constexpr (kParts == 2)
      simd::write_register(this->high, static_cast<Lane*>(to) + kPartLanes);
  }

  GS_INLINE T operator[](int lane) const {
    const Part part = lane < kPartLanes ? this->low : last();
    return part[lane % kPartLanes];
  }
  GS_INLINE Part& part(int first) {
    if constexpr (kParts == 2)
      if (first) return this->high;
    return this->low;
  }
  GS_INLINE Part last() const {
    if constexpr (kParts == 2) return this->high;
    return this->low;
  }

#define GS_UNARY(op)                                          \
  friend GS_INLINE Gang operator op(Gang a) {                 \
    return by_parts(GS_OF_PARTS(Part x) { return op x; }, a); \
  }
#define GS_BINARY(op)                                                      \
  friend GS_INLINE Gang operator op(Gang a, Gang b) {                      \
    return by_parts(GS_OF_PARTS(Part x, Part y) { return x op y; }, a, b); \
  }
#define GS_COMPARISON(op, whole, real)                                                            \
  friend GS_INLINE Mask operator op(Gang a, Gang b) {                                             \
    unsigned bits = GS_COMPARE(op, whole, real, a.low, b.low);                                    \
    if constexpr (kParts == 2) bits |= GS_COMPARE(op, whole, real, a.high, b.high) << kPartLanes; \
    return Mask::of_bits(bits);                                                                   \
  }
  // clang-format off
  GS_UNARY(-) GS_UNARY(~)
  GS_BINARY(+) GS_BINARY(-) GS_BINARY(*) GS_BINARY(/) GS_BINARY(%)
  GS_BINARY(&) GS_BINARY(|) GS_BINARY(^) GS_BINARY(<<) GS_BINARY(>>)
  GS_COMPARISON(<, _MM_CMPINT_LT, _CMP_LT_OQ) GS_COMPARISON(<=, _MM_CMPINT_LE, _CMP_LE_OQ)
  GS_COMPARISON(>, _MM_CMPINT_NLE, _CMP_GT_OQ) GS_COMPARISON(>=, _MM_CMPINT_NLT, _CMP_GE_OQ)
  GS_COMPARISON(==, _MM_CMPINT_EQ, _CMP_EQ_OQ) GS_COMPARISON(!=, _MM_CMPINT_NE, _CMP_NEQ_UQ)
  // clang-format on
#undef GS_UNARY
#undef GS_BINARY
#undef GS_COMPARISON
#undef GS_COMPARE
};

template <class T>
GS_INLINE Gang<T> select(Mask mask, Gang<T> yes, Gang<T> no) {
  using Part = typename Gang<T>::Part;
  constexpr int kParts = Gang<T>::kParts;
  return Gang<T>::of_parts(GS_LANE(first) {
    const unsigned bits = mask.bits >> first;
    const Part a = first ? yes.last() : yes.low, b = first ? no.last() : no.low;
#ifdef __AVX512F__
    return (Part)(kParts == 1 ? _mm512_mask_blend_epi32(bits, (__m512i)b, (__m512i)a)
                              : _mm512_mask_blend_epi64(bits, (__m512i)b, (__m512i)a));
#else
    using Words = Gang<unsigned>::Part;
    const Words own = Gang<unsigned>::of(GS_LANE(i) { return 1u << i / kParts; }).low;
    const auto is_chosen = (Words)((own & bits) == own);
    return (Part)(((Words)a & is_chosen) | ((Words)b & ~is_chosen));
#endif
  });
}

template <class T>
GS_INLINE Gang<T> where_active(Gang<T> values, Mask active) {
  return select(active, values, Gang<T>(0));
}

template <class T>
GS_INLINE T select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

template <int... kLane, class Vector>
GS_INLINE auto shuffled(Vector a, Vector b) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, kLane...);
#else
  constexpr int kCount = sizeof(a) / sizeof(a[0]);
  using Result = typename simd::Register<std::decay_t<decltype(a[0])>, sizeof...(kLane)>::Type;
  return Result{(kLane < kCount ? a : b)[kLane % kCount]...};
#endif
}

// Some lanes of a followed by b.
template <int kFirst, int kCount, int kStep = 1, int... kLane, class Vector>
GS_INLINE auto slice(Vector a, Vector b = Vector{}) {
  if constexpr (sizeof...(kLane) < kCount) {
    return slice<kFirst + kStep, kCount, kStep, kLane..., kFirst>(a, b);
  } else {
    return shuffled<kLane...>(a, b);
  }
}

// As a C cast does, but only for reals that the new type can hold.
template <class To, class From>
GS_INLINE Gang<To> converted(Gang<From> from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else if constexpr (std::is_same_v<To, bool>) {
    return from != From(0);
  } else if constexpr (std::is_same_v<From, bool>) {
    return select(from, Gang<To>(1), Gang<To>(0));
  } else {
    using Part = typename Gang<To>::Part;
    using Half = typename simd::Register<LaneOf<To>, kGang / 2>::Type;
    Gang<To> result;
    if constexpr (Gang<To>::kParts == Gang<From>::kParts) {
      result = Gang<To>::of_parts(
          GS_LANE(first) { return __builtin_convertvector(first ? from.last() : from.low, Part); });
    } else if constexpr (Gang<To>::kParts == 2) {
      // GCC would convert a half in two quarters.
      using Wide = typename simd::Register<LaneOf<To>, kGang>::Type;
      const Wide lanes = __builtin_convertvector(from.low, Wide);
      result = Gang<To>::read(&lanes);
    } else {
      result.low = slice<0, kGang>(__builtin_convertvector(from.low, Half),
                                   __builtin_convertvector(from.high, Half));
    }
    if constexpr (sizeof(To) < sizeof(int)) {
      constexpr int kSpare = 8 * (sizeof(int) - sizeof(To));
      result.low =
          std::is_signed_v<To> ? result.low << kSpare >> kSpare : result.low & int(~0u >> kSpare);
    }
    return result;
  }
}

template <class To, class From>
GS_INLINE Gang<To> reinterpreted(Gang<From> from) {
  using Part = typename Gang<To>::Part;
  return Gang<To>::of_parts(GS_LANE(first) { return (Part)(first ? from.last() : from.low); });
}

template <class T, class Function, class... Operands>
GS_SHARED_CODE Gang<T> lane_by_lane(Function function, Operands... operands) {
  typename Gang<T>::Lane lanes[kGang];
  for (int lane = 0; lane < kGang; ++lane) lanes[lane] = function(operands[lane]...);
  return Gang<T>::read(lanes);
}

template <class T, class Real>
GS_INLINE Gang<T> truncated(Gang<Real> x) {
  const Real least = std::is_signed_v<T> ? -0x1p31 : 0;
  if (__builtin_expect(all(x >= least && x < Real(0x1p31)), 1))
    return converted<T>(converted<int>(x));
  return lane_by_lane<T>([](Real x) { return truncated<T>(x); }, x);
}

// A double holds the quotient of two ints exactly enough, and its division is a vector's.
template <class T>
GS_INLINE Gang<T> safe_divide(Gang<T> a, Gang<T> b) {
  if constexpr (sizeof(T) == sizeof(int)) {
    if (all(b > 0)) return converted<T>(converted<double>(a) / converted<double>(b));
  }
  return lane_by_lane<T>([](T a, T b) { return safe_divide(a, b); }, a, b);
}

template <class T>
GS_INLINE Gang<T> safe_remainder(Gang<T> a, Gang<T> b) {
  return select(b == 0, b, a - safe_divide(a, b) * b);
}

template <int kCount, class Vector>
GS_INLINE auto folded(Vector x) {
  constexpr int kHalf = kCount / 2;
  if constexpr (kHalf == 1) {
    return x[0] + x[1];
  } else {
    return folded<kHalf>(slice<0, kHalf>(x) + slice<kHalf, kHalf>(x));
  }
}

template <class T>
GS_INLINE T sum(Gang<T> x) {
  return folded<Gang<T>::kPartLanes>(Gang<T>::kParts == 1 ? x.low : x.low + x.last());
}

}  // namespace gs::threads
