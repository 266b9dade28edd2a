// The vector value type: one register of the instruction set that the file is compiled for. It is
// built on the vector extensions of GCC and Clang, so any architecture has one; intrinsics appear
// only where the extensions have no spelling.
#pragma once

#include <stdint.h>

#ifdef __SSE2__
#include "math/simd/x86.h"
#endif

#include "math/arithmetic.h"

#if defined(__AVX512F__)
#define GS_VECTOR_BYTES 64
#define GS_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define GS_VECTOR_BYTES 32
#define GS_X86(name) _mm256_##name
#else
#define GS_VECTOR_BYTES 16
#ifdef __SSE2__
#define GS_X86(name) _mm_##name
#endif
#endif

// Returns the x86 intrinsic of this name for the element type T.
#define GS_RETURN_X86(name, ...)             \
  if constexpr (sizeof(T) == 4) {            \
    return {GS_X86(name##_ps)(__VA_ARGS__)}; \
  } else {                                   \
    return {GS_X86(name##_pd)(__VA_ARGS__)}; \
  }

namespace gs::GS_TARGET {

template <class T, int kCount>
struct Register {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

// Moves whole registers at any address. GCC may cut a memcpy in halves, which a later load of the
// whole must then wait for.
template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector value;
};

template <class Vector>
GS_INLINE Vector read_register(const void* from) {
  return static_cast<const Unaligned<Vector>*>(from)->value;
}

template <class Vector>
GS_INLINE void write_register(Vector value, void* to) {
  static_cast<Unaligned<Vector>*>(to)->value = value;
}

template <class T>
struct Encoding;
template <>
struct Encoding<float> {
  using Signed = int32_t;
  using Unsigned = uint32_t;
  static constexpr int kFractionBits = 23, kBias = 127;
};
template <>
struct Encoding<double> {
  using Signed = int64_t;
  using Unsigned = uint64_t;
  static constexpr int kFractionBits = 52, kBias = 1023;
};

template <class T>
inline constexpr int kLanes = GS_VECTOR_BYTES / sizeof(T);

#ifdef __AVX512F__
// GCC 12 takes a comparison's mask to be wide already. If it spills that, it stores the narrow one
// and loads a wide one, with whatever lay beside it. So it must not see where a mask came from.
template <class Narrow>
GS_INLINE __mmask16 sealed(Narrow mask) {
  asm("" : "+k"(mask));
  return mask;
}
#endif

template <class T>
struct Mask {
#ifdef __AVX512F__
  __mmask16 lanes;
  friend GS_INLINE Mask operator&&(Mask a, Mask b) { return {_kand_mask16(a.lanes, b.lanes)}; }
  friend GS_INLINE Mask operator||(Mask a, Mask b) { return {_kor_mask16(a.lanes, b.lanes)}; }
  friend GS_INLINE Mask operator!(Mask a) { return {_knot_mask16(a.lanes)}; }
  GS_INLINE bool operator[](int lane) const { return lanes >> lane & 1; }
  static GS_INLINE Mask first(int count) { return {__mmask16((1u << count) - 1)}; }
  static GS_INLINE Mask all(bool truth) { return {__mmask16(-truth)}; }
  friend GS_INLINE bool any(Mask a) { return a.lanes & ((1u << kLanes<T>)-1); }
#else
  using Lanes = typename Register<typename Encoding<T>::Signed, kLanes<T>>::Type;
  Lanes lanes;
  friend GS_INLINE Mask operator&&(Mask a, Mask b) { return {a.lanes & b.lanes}; }
  friend GS_INLINE Mask operator||(Mask a, Mask b) { return {a.lanes | b.lanes}; }
  friend GS_INLINE Mask operator!(Mask a) { return {~a.lanes}; }
  GS_INLINE bool operator[](int lane) const { return lanes[lane]; }
  static GS_INLINE Mask first(int count) {
    Lanes index{};
#pragma GCC unroll 8
    for (int i = 0; i < kLanes<T>; ++i) index[i] = i;
    return {index < count};
  }
  static GS_INLINE Mask all(bool truth) { return {Lanes{} - int{truth}}; }
  friend GS_INLINE bool any(Mask a) {
#ifdef GS_X86
    return GS_X86(movemask_ps)((typename Register<float, kLanes<float>>::Type)a.lanes);
#else
    typename Encoding<T>::Signed merged = 0;
    for (int i = 0; i < kLanes<T>; ++i) merged |= a.lanes[i];
    return merged;
#endif
  }
#endif
};

template <class T>
struct Vec {
  using Lanes = typename Register<T, kLanes<T>>::Type;
  using Bits = typename Register<typename Encoding<T>::Unsigned, kLanes<T>>::Type;

  Lanes lanes;

  Vec() = default;
  GS_INLINE Vec(Lanes lanes) : lanes(lanes) {}
  GS_INLINE Vec(T value) : lanes(value - Lanes{}) {}

  GS_INLINE Bits bits() const { return (Bits)lanes; }
  static GS_INLINE Vec from_bits(Bits bits) { return (Lanes)bits; }

  static GS_INLINE Vec load(const T* from) { return read_register<Lanes>(from); }
  GS_INLINE void store(T* to) const { write_register(lanes, to); }

  // Reads only the first `count` lanes, and zeroes the others.
  static GS_INLINE Vec load(const T* from, int count) {
#if defined(__AVX512F__)
    GS_RETURN_X86(maskz_loadu, Mask<T>::first(count).lanes, from)
#elif defined(__AVX2__)
    GS_RETURN_X86(maskload, from, (__m256i)Mask<T>::first(count).lanes)
#else
    if (count == kLanes<T>) return load(from);
    Lanes lanes{};
    for (int i = 0; i < kLanes<T> - 1; ++i) lanes[i] = i < count ? from[i] : 0;
    return lanes;
#endif
  }

  // The same for any lanes. The memory of the others need not be there.
  static GS_INLINE Vec load(const T* from, Mask<T> wanted) {
#if defined(__AVX512F__)
    GS_RETURN_X86(maskz_loadu, wanted.lanes, from)
#elif defined(__AVX2__)
    GS_RETURN_X86(maskload, from, (__m256i)wanted.lanes)
#else
    Lanes lanes{};
    for (int i = 0; i < kLanes<T>; ++i) lanes[i] = wanted[i] ? from[i] : 0;
    return lanes;
#endif
  }

  GS_INLINE void store(T* to, int count) const {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {
      _mm512_mask_storeu_ps(to, Mask<T>::first(count).lanes, lanes);
    } else {
      _mm512_mask_storeu_pd(to, Mask<T>::first(count).lanes, lanes);
    }
#else
    // AVX2 has a masked store, but on AMD's processors it is slower than this.
    if (count == kLanes<T>) return store(to);
    const T* from = reinterpret_cast<const T*>(&lanes);
#pragma GCC unroll 4
    for (int part = kLanes<T> / 2; part > 0; part /= 2) {
      if (count & part) __builtin_memcpy(to, from, part * sizeof(T)), to += part, from += part;
    }
#endif
  }

  friend GS_INLINE Vec operator-(Vec a) { return -a.lanes; }
  friend GS_INLINE Vec operator+(Vec a, Vec b) { return a.lanes + b.lanes; }
  friend GS_INLINE Vec operator-(Vec a, Vec b) { return a.lanes - b.lanes; }
  friend GS_INLINE Vec operator*(Vec a, Vec b) { return a.lanes * b.lanes; }
  friend GS_INLINE Vec operator/(Vec a, Vec b) { return a.lanes / b.lanes; }

#ifdef __AVX512F__
#define GS_COMPARISON(op, predicate)                                    \
  friend GS_INLINE Mask<T> operator op(Vec a, Vec b) {                  \
    if constexpr (sizeof(T) == 4) {                                     \
      return {sealed(_mm512_cmp_ps_mask(a.lanes, b.lanes, predicate))}; \
    } else {                                                            \
      return {sealed(_mm512_cmp_pd_mask(a.lanes, b.lanes, predicate))}; \
    }                                                                   \
  }
#else
#define GS_COMPARISON(op, predicate) \
  friend GS_INLINE Mask<T> operator op(Vec a, Vec b) { return {a.lanes op b.lanes}; }
#endif
  GS_COMPARISON(<, _CMP_LT_OQ)
  GS_COMPARISON(<=, _CMP_LE_OQ)
  GS_COMPARISON(>, _CMP_GT_OQ)
  GS_COMPARISON(>=, _CMP_GE_OQ)
  GS_COMPARISON(==, _CMP_EQ_OQ)
  GS_COMPARISON(!=, _CMP_NEQ_UQ)
#undef GS_COMPARISON
};

// The processor's own prefetcher stops at the end of each page, and falls behind a long formula.
// The address need not be valid.
GS_INLINE void prefetch(const void* from, int64_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes_ahead));
}

template <class T>
struct ValueTraits<Vec<T>> : ValueTraits<T> {};

template <class T>
GS_INLINE Vec<T> select(Mask<T> condition, Vec<T> yes, Vec<T> no) {
#if defined(__AVX512F__)
  GS_RETURN_X86(mask_blend, condition.lanes, no.lanes, yes.lanes)
#elif defined(__AVX2__)
  GS_RETURN_X86(blendv, no.lanes, yes.lanes, (typename Vec<T>::Lanes)condition.lanes)
#else
  const auto chosen = (typename Vec<T>::Bits)condition.lanes;
  return Vec<T>::from_bits((yes.bits() & chosen) | (no.bits() & ~chosen));
#endif
}

// x in these lanes, and 0 in the others.
template <class T>
GS_INLINE Vec<T> kept(Mask<T> lanes, Vec<T> x) {
#ifdef __AVX512F__
  return select(lanes, x, Vec<T>(0));
#else
  // A blend would compete with the products for their ports.
  auto bits = (typename Vec<T>::Bits)lanes.lanes;
#ifdef GS_X86
  asm("" : "+x"(bits));  // Or GCC makes a blend of it again.
#endif
  return Vec<T>::from_bits(x.bits() & bits);
#endif
}

template <class T>
GS_INLINE Vec<T> gated(Vec<T> gate, Vec<T> x) {
  return kept(gate != 0, x);
}

// Bit i is lane i.
template <class T>
GS_INLINE unsigned lane_bits(Mask<T> mask) {
#if defined(__AVX512F__)
  return mask.lanes & ((1u << kLanes<T>)-1);
#elif defined(GS_X86)
  const auto bits = [&]() -> int { GS_RETURN_X86(movemask, (typename Vec<T>::Lanes)mask.lanes) };
  return bits();
#else
  unsigned bits = 0;
  for (int i = 0; i < kLanes<T>; ++i) bits |= unsigned{mask[i]} << i;
  return bits;
#endif
}

template <class T>
GS_INLINE Vec<T> abs(Vec<T> x) {
  return Vec<T>::from_bits(x.bits() & ~Vec<T>(-0.0).bits());
}

// x, negated wherever y has its sign bit set.
template <class T>
GS_INLINE Vec<T> flip_sign(Vec<T> x, Vec<T> y) {
  return Vec<T>::from_bits(x.bits() ^ (y.bits() & Vec<T>(-0.0).bits()));
}

template <class T>
GS_INLINE Vec<T> copysign(Vec<T> x, Vec<T> y) {
  return flip_sign(abs(x), y);
}

template <class T>
GS_INLINE Vec<T> fma(Vec<T> a, Vec<T> b, Vec<T> c) {
#if defined(__AVX2__) && defined(__FMA__)
  GS_RETURN_X86(fmadd, a.lanes, b.lanes, c.lanes)
#else
  if constexpr (!ValueTraits<T>::kFused) return a * b + c;
  for (int i = 0; i < kLanes<T>; ++i) c.lanes[i] = fma(a.lanes[i], b.lanes[i], c.lanes[i]);
  return c;
#endif
}

#ifdef GS_X86
template <class T>
GS_INLINE Vec<T> at_most(Vec<T> x, Vec<T> bound) {
  GS_RETURN_X86(min, bound.lanes, x.lanes)
}

template <class T>
GS_INLINE Vec<T> at_least(Vec<T> x, Vec<T> bound) {
  GS_RETURN_X86(max, bound.lanes, x.lanes)
}
#endif

template <class T>
GS_INLINE Vec<T> sqrt(Vec<T> x) {
#ifdef GS_X86
  GS_RETURN_X86(sqrt, x.lanes)
#else
  for (int i = 0; i < kLanes<T>; ++i) x.lanes[i] = sqrt(x.lanes[i]);
  return x;
#endif
}

template <class T>
GS_INLINE Vec<T> rint(Vec<T> x) {
#if defined(__AVX512F__)
  GS_RETURN_X86(roundscale, x.lanes, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#elif defined(__AVX2__)
  GS_RETURN_X86(round, x.lanes, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#else
  const Vec<T> whole = by_precision<Vec<T>>(0x1p23, 0x1p52);
  return select(abs(x) < whole, flip_sign(abs(x) + whole - whole, x), x);
#endif
}

template <class T>
GS_INLINE Vec<T> floor(Vec<T> x) {
  const Vec<T> nearest = rint(x);
  return select(nearest > x, nearest - 1, nearest);
}

template <class T>
GS_INLINE Vec<T> ceil(Vec<T> x) {
  return -floor(-x);
}

// Added to a small number, this rounds it and leaves it as an integer in the lowest bits.
template <class T>
GS_INLINE Vec<T> integer_shifter() {
  return by_precision<Vec<T>>(0x1.8p23, 0x1.8p52);
}

// (1 + x) 2^n, for a whole n within twice the range of normal exponents.
template <class T>
GS_INLINE Vec<T> scale_one_plus(Vec<T> x, Vec<T> n) {
#ifdef __AVX512F__
  GS_RETURN_X86(scalef, (1 + x).lanes, n.lanes)
#else
  constexpr int kShift = Encoding<T>::kFractionBits;
  const auto biased = (n + (integer_shifter<T>() + 2 * Encoding<T>::kBias)).bits();
  const Vec<T> half = Vec<T>::from_bits(biased >> 1 << kShift);
  return fma(x, half, half) * Vec<T>::from_bits((biased - (biased >> 1)) << kShift);
#endif
}

}  // namespace gs::GS_TARGET

#undef GS_RETURN_X86
#undef GS_X86
