// On the CPU, neighbouring threads of a block run together as a gang, one in each vector lane.
//
// A Gang<T> is a value that may differ between them. It takes one register, or two if T has 8
// bytes. Lanes whose threads are not active hold anything, so no operator may trap.
#pragma once

#include <type_traits>

#include "loops/lanes.h"
#include "loops/threads.h"

#define GS_EACH_PART(part) _Pragma("GCC unroll 2") for (int part = 0; part < kParts; ++part)
#define GS_EACH_LANE(lane) _Pragma("GCC unroll 16") for (int lane = 0; lane < kGang; ++lane)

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
GS_INLINE Mask select(Mask mask, Mask yes, Mask no) { return (mask && yes) || (!mask && no); }

// A bit for each lane of what a comparison of registers gives.
template <class Truths>
GS_INLINE unsigned bits_of(Truths truths) {
  constexpr bool kIsWide = sizeof(truths[0]) == 8;
#if defined(__AVX512F__)
  return kIsWide ? _mm512_movepi64_mask((__m512i)truths) : _mm512_movepi32_mask((__m512i)truths);
#elif defined(__AVX2__)
  return kIsWide ? _mm256_movemask_pd((__m256d)truths) : _mm256_movemask_ps((__m256)truths);
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kGang >> kIsWide; ++lane) bits |= (truths[lane] & 1) << lane;
  return bits;
#endif
}

// Each comparison of two registers, as bits. AVX-512 has those at once.
#ifdef __AVX512F__
#define GS_COMPARE(op, whole, real, a, b)                                           \
  (kIsReal<Lane> ? (kParts == 1 ? _mm512_cmp_ps_mask((__m512)a, (__m512)b, real)    \
                                : _mm512_cmp_pd_mask((__m512d)a, (__m512d)b, real)) \
   : std::is_signed_v<Lane>                                                         \
       ? (kParts == 1 ? _mm512_cmp_epi32_mask((__m512i)a, (__m512i)b, whole)        \
                      : _mm512_cmp_epi64_mask((__m512i)a, (__m512i)b, whole))       \
       : (kParts == 1 ? _mm512_cmp_epu32_mask((__m512i)a, (__m512i)b, whole)        \
                      : _mm512_cmp_epu64_mask((__m512i)a, (__m512i)b, whole)))
#else
#define GS_COMPARE(op, whole, real, a, b) bits_of(a op b)
#endif

template <class T>
struct Gang {
  // Short integers are held as ints.
  using Lane = std::conditional_t<(sizeof(T) < sizeof(int)), int, T>;
  static constexpr int kParts = sizeof(Lane) / sizeof(int), kPartLanes = kGang / kParts;
  using Part = typename simd::Register<Lane, kPartLanes>::Type;

  Part parts[kParts];

  Gang() = default;
  GS_INLINE Gang(T value) { GS_EACH_PART(p) parts[p] = Lane(value) - Part{}; }

  // Holds lane(0), lane(1), and so on.
  template <class Function>
  static GS_INLINE Gang of(Function lane) {
    Gang result;
    GS_EACH_PART(p) {
      result.parts[p] = simd::gathered<Part, Lane>(GS_LANE(i) { return lane(p * kPartLanes + i); });
    }
    return result;
  }
  static GS_INLINE Gang lane_numbers() {
    return of(GS_LANE(i) { return i; });
  }
  static GS_INLINE Gang read(const void* from) {
    Gang result;
    GS_EACH_PART(p) {
      __builtin_memcpy(&result.parts[p], static_cast<const Part*>(from) + p, sizeof(Part));
    }
    return result;
  }
  GS_INLINE void write(void* to) const {
    GS_EACH_PART(p)
    __builtin_memcpy(static_cast<char*>(to) + p * sizeof(Part), &parts[p], sizeof(Part));
  }

  GS_INLINE T operator[](int lane) const { return parts[lane / kPartLanes][lane % kPartLanes]; }

#define GS_UNARY(op)                            \
  friend GS_INLINE Gang operator op(Gang a) {   \
    GS_EACH_PART(p) a.parts[p] = op a.parts[p]; \
    return a;                                   \
  }
#define GS_BINARY(op)                                      \
  friend GS_INLINE Gang operator op(Gang a, Gang b) {      \
    GS_EACH_PART(p) a.parts[p] = a.parts[p] op b.parts[p]; \
    return a;                                              \
  }
#define GS_COMPARISON(op, whole, real)                                                             \
  friend GS_INLINE Mask operator op(Gang a, Gang b) {                                              \
    unsigned bits = 0;                                                                             \
    GS_EACH_PART(p) bits |= GS_COMPARE(op, whole, real, a.parts[p], b.parts[p]) << p * kPartLanes; \
    return Mask::of_bits(bits);                                                                    \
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
  GS_EACH_PART(p) {
    const unsigned bits = mask.bits >> p * Gang<T>::kPartLanes;
#ifdef __AVX512F__
    const auto a = (__m512i)no.parts[p], b = (__m512i)yes.parts[p];
    yes.parts[p] = (Part)(kParts == 1 ? _mm512_mask_blend_epi32(bits, a, b)
                                      : _mm512_mask_blend_epi64(bits, a, b));
#else
    using Words = Gang<unsigned>::Part;
    const Words own = Gang<unsigned>::of(GS_LANE(i) { return 1u << i / kParts; }).parts[0];
    const auto is_chosen = (Words)((own & bits) == own);
    yes.parts[p] = (Part)(((Words)yes.parts[p] & is_chosen) | ((Words)no.parts[p] & ~is_chosen));
#endif
  }
  return yes;
}

template <class T>
GS_INLINE T select(bool condition, T yes, T no) {
  return condition ? yes : no;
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
    using Old = typename simd::Register<typename Gang<From>::Lane, kGang>::Type;
    using New = typename simd::Register<typename Gang<To>::Lane, kGang>::Type;
    Old old;
    from.write(&old);
    const New lanes = __builtin_convertvector(old, New);
    Gang<To> result = Gang<To>::read(&lanes);
    if constexpr (sizeof(To) < sizeof(int)) {
      constexpr int kSpare = 8 * (sizeof(int) - sizeof(To));
      result.parts[0] = std::is_signed_v<To> ? result.parts[0] << kSpare >> kSpare
                                             : result.parts[0] & int(~0u >> kSpare);
    }
    return result;
  }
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

template <int kCount, class Lane, class Part>
GS_INLINE Lane folded(Part part) {
  if constexpr (kCount == 2) {
    return part[0] + part[1];
  } else {
    typename simd::Register<Lane, kCount / 2>::Type low, high;
    __builtin_memcpy(&low, &part, sizeof(low));
    __builtin_memcpy(&high, reinterpret_cast<const char*>(&part) + sizeof(low), sizeof(low));
    return folded<kCount / 2, Lane>(low + high);
  }
}

template <class T>
GS_INLINE T sum(Gang<T> x) {
  const auto part = Gang<T>::kParts == 1 ? x.parts[0] : x.parts[0] + x.parts[Gang<T>::kParts - 1];
  return folded<Gang<T>::kPartLanes, typename Gang<T>::Lane>(part);
}

}  // namespace gs::threads
