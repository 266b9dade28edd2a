// The values of generated C++, and the conversions between them.
//
// One loop of a nest may run along the lanes of a vector, of which the first `count` are live.
// Reals are always vectors, also where all lanes agree: so a formula gives the same bits in
// whatever loop it is computed again. An integer is a plain one, a Run or Integers, as it needs to
// be.
#pragma once

#include "loops/common.h"
#include "math/simd/transpose.h"

// For what is rare or long: a kernel may hold thousands of calls, and must still compile quickly.
#define GS_SHARED_CODE static __attribute__((noinline))

namespace gs::GS_TARGET {

inline constexpr int kPartLanes = kLanes<int64_t>;
using Part = Register<int64_t, kPartLanes>::Type;

// An integer for each lane of a Vec<T>, in one register or two. Shared code takes it by its parts:
// the whole would go through memory, even where the call is not made.
template <class T>
struct Integers {
  static constexpr bool kTwoParts = kLanes<T> > kPartLanes;
  Part low, high;

  Integers() = default;
  GS_INLINE Integers(Part low, Part high) : low(low), high(kTwoParts ? high : low) {}
  GS_INLINE Integers(int64_t value) : Integers(Part{} + value, Part{} + value) {}
  GS_INLINE int64_t operator[](int lane) const {
    return lane < kPartLanes ? low[lane] : high[lane - kPartLanes];
  }
};

// The integers first, first + stride, and so on.
template <class T>
struct Run {
  int64_t first, stride;
  int count;

  GS_INLINE operator Integers<T>() const { return integers(*this); }
};

template <class T>
struct Types {
  using Real = Vec<T>;
  using Int = Integers<T>;
  using Bool = Mask<T>;
};

// The vector of lane(0), lane(1), and so on.
template <class Vector, class Element, int... kLane, class Lane>
GS_INLINE Vector gathered(Lane lane) {
  if constexpr (sizeof...(kLane) * sizeof(Element) < sizeof(Vector)) {
    return gathered<Vector, Element, kLane..., sizeof...(kLane)>(lane);
  } else {
    return Vector{static_cast<Element>(lane(kLane))...};
  }
}

#define GS_LANE(lane) [&](int lane) __attribute__((always_inline))

template <class T>
GS_INLINE Integers<T> integers(Integers<T> values) {
  return values;
}

template <class T>
GS_INLINE Integers<T> integers(int64_t value) {
  return value;
}

// Lanes that are not live repeat the first, so that they too are safe to use as offsets.
template <class T>
GS_INLINE Integers<T> integers(Run<T> run) {
  const Part low = gathered<Part, int64_t>(GS_LANE(i) { return i; }), high = low + kPartLanes;
  return {run.first + (low * run.stride & (low < run.count)),
          run.first + (high * run.stride & (high < run.count))};
}

// Lanes as wide as T, each extended by its sign or with zeros.
template <class T, class Narrow, class Lanes>
GS_INLINE Integers<T> widened(Lanes lanes) {
  typename Register<Narrow, kPartLanes>::Type parts[kLanes<T> / kPartLanes];
  __builtin_memcpy(parts, &lanes, sizeof(parts));
  return {__builtin_convertvector(parts[0], Part),
          __builtin_convertvector(parts[Integers<T>::kTwoParts], Part)};
}

// The lowest bits of each integer, as those of a lane.
template <class T>
GS_INLINE Vec<T> narrowed(Integers<T> values) {
  const Vec<T> low = (typename Vec<T>::Lanes)values.low, high = (typename Vec<T>::Lanes)values.high;
  return Integers<T>::kTwoParts ? deinterleave<0>(low, high) : low;
}

// A truth is all ones.
template <class T>
GS_INLINE Integers<T> integers(Mask<T> truths) {
  const Vec<T> ones = Vec<T>::from_bits(~typename Vec<T>::Bits{});
  return widened<T, typename Encoding<T>::Signed>(select(truths, ones, Vec<T>(0)).lanes);
}

template <class T>
GS_INLINE Mask<T> truths(Integers<T> values) {
#ifdef __AVX512F__
  return narrowed(values) != 0;
#else
  return {(typename Mask<T>::Lanes)narrowed(values).lanes};
#endif
}

template <class T>
GS_INLINE bool fit_in_32_bits(Integers<T> values) {
  const auto shifted = [](Part part) { return as_unsigned(part) + 0x80000000u; };
  const Part outside = (Part)((shifted(values.low) | shifted(values.high)) >> 32);
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_testz_si256((__m256i)outside, (__m256i)outside);
#else
  return !any(Vec<double>((Vec<double>::Lanes)(outside != 0)) != 0);
#endif
}

template <auto kFunction>
GS_SHARED_CODE Part one_by_one(Part a, Part b) {
  return gathered<Part, int64_t>(GS_LANE(i) { return kFunction(a[i], b[i]); });
}

// Of integers that fit in 32 bits, which takes one instruction in place of eight.
struct NarrowProduct {
  static constexpr bool kPlainOnly = false;
  static GS_INLINE Part value(Part a, Part b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return (Part)_mm256_mul_epi32((__m256i)a, (__m256i)b);
#else
    return a * b;
#endif
  }
};

// A function of integers.h, in each lane. Most of them work on whole registers as they stand.
template <class F, class T, class... Operands>
GS_INLINE Integers<T> on_parts(Operands... operands) {
  if constexpr (kSame<F, integer::Multiply>) {
    if (__builtin_expect((fit_in_32_bits(operands) & ...), 1))
      return on_parts<NarrowProduct, T>(operands...);
  }
  if constexpr (F::kPlainOnly) {
    constexpr auto each = one_by_one<F::template value<int64_t>>;
    return {each(operands.low...), Integers<T>::kTwoParts ? each(operands.high...) : Part{}};
  } else {
    return {F::value(operands.low...), F::value(operands.high...)};
  }
}

template <class F, class T, class... Operands>
GS_INLINE Integers<T> int_lanes(const Operands&... operands) {
  return on_parts<F, T>(integers<T>(operands)...);
}

// The lanes in which first, first + 1, and so on are indices into an axis of this size.
template <class T>
GS_INLINE Mask<T> lanes_inside(int64_t first, int64_t size) {
  const auto lanes_below = [&](int64_t end) {
    return Mask<T>::first(integer::ClipByValue::value<int64_t>(end - first, 0, kLanes<T>));
  };
  if (first >= 0 && first + kLanes<T> <= size) return Mask<T>::first(kLanes<T>);
  if (first >= size || first <= -kLanes<T>) return Mask<T>::first(0);
  return lanes_below(size) && !lanes_below(0);
}

template <class F, class T, class... Operands>
GS_INLINE Mask<T> bool_lanes(const Operands&... operands) {
  if constexpr (((kSame<Operands, int64_t> || kSame<Operands, int>) && ...)) {
    return Mask<T>::all(F::template value<int64_t>(operands...));
  } else {
    return truths(int_lanes<F, T>(operands...));
  }
}

template <class T>
GS_SHARED_CODE Vec<T> large_to_real(Part low, Part high) {
  const Integers<T> values(low, high);
  return gathered<typename Vec<T>::Lanes, T>(GS_LANE(i) { return values[i]; });
}

template <class T>
GS_INLINE Vec<T> to_real(int64_t value) {
  return static_cast<T>(value);
}

// Few processors convert 64-bit integers a vector at a time, so small ones take a shorter way.
template <class T>
GS_INLINE Vec<T> to_real(Integers<T> values) {
  if (__builtin_expect(!fit_in_32_bits(values), 0))
    return large_to_real<T>(values.low, values.high);
  if constexpr (Integers<T>::kTwoParts) {
    using Signed = typename Register<int32_t, kLanes<T>>::Type;
    return __builtin_convertvector((Signed)narrowed(values).lanes, typename Vec<T>::Lanes);
  } else {
    using Bits = typename Vec<T>::Bits;
    return Vec<T>::from_bits((Bits)values.low + integer_shifter<T>().bits()) - integer_shifter<T>();
  }
}

template <class T>
GS_INLINE Vec<T> to_real(Run<T> run) {
  return to_real(integers(run));
}

template <class T>
GS_SHARED_CODE Part truncate_large(Vec<T> x, int first) {
  return gathered<Part, int64_t>(GS_LANE(i) { return truncate(x.lanes[first + i]); });
}

template <class T>
GS_INLINE Integers<T> truncate(Vec<T> x) {
  if (__builtin_expect(any(!(abs(x) < Vec<T>(0x1p31))), 0))
    return {truncate_large(x, 0), truncate_large(x, kLanes<T> - kPartLanes)};
  return widened<T, int32_t>(
      __builtin_convertvector(x.lanes, typename Register<int32_t, kLanes<T>>::Type));
}

GS_INLINE Vec<float> to_float32(Vec<float> x) { return x; }
GS_INLINE Vec<float> from_float32(Vec<float> x, Vec<float>) { return x; }

// The upper lanes repeat the lower ones, so they send no formula down a slower path.
GS_INLINE Vec<float> to_float32(Vec<double> x) {
  const auto narrow = __builtin_convertvector(x.lanes, Register<float, kLanes<double>>::Type);
  return gathered<Vec<float>::Lanes, float>(GS_LANE(i) { return narrow[i % kLanes<double>]; });
}

GS_INLINE Vec<double> from_float32(Vec<float> x, Vec<double>) {
  using Narrow = Register<float, kLanes<double>>::Type;
  return __builtin_convertvector(read_register<Narrow>(&x.lanes), Vec<double>::Lanes);
}

GS_INLINE Vec<float> round_to(BFloat16, Vec<float> x) {
  const auto bits = x.bits();
  return select(x == x, Vec<float>::from_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000), x);
}

// A sum with 2^13 times the value's own power of two drops the 13 bits that float16 lacks.
GS_INLINE Vec<float> round_to(Float16, Vec<float> x) {
  const Vec<float> size = abs(x), power = Vec<float>::from_bits(x.bits() & 0x7f800000);
  const Vec<float> shifter = at_least(power, Vec<float>(0x1p-14f)) * 0x1p13f;
  return flip_sign(select(size >= 65520, Vec<float>(GS_INFINITY), size + shifter - shifter), x);
}

// How a Selection holds an index beside each value.
template <class V>
struct Place;

// An index rides in the bits of a lane, where it is selected as cheaply as its value.
template <class T>
struct Place<Vec<T>> {
  using Type = Vec<T>;
  static GS_INLINE Type of(int64_t index) {
    return Type::from_bits(typename Type::Bits{} +
                           static_cast<typename Encoding<T>::Unsigned>(index));
  }
};

template <class T>
GS_INLINE Integers<T> index_of(Vec<T> places) {
  return widened<T, typename Encoding<T>::Unsigned>(places.lanes);
}

// What a Selection needs of integers.
template <class T>
struct Place<Integers<T>> : Place<Vec<T>> {};

#define GS_COMPARISON(op, Function)                             \
  template <class T>                                            \
  GS_INLINE Mask<T> operator op(Integers<T> a, Integers<T> b) { \
    return bool_lanes<integer::Function, T>(a, b);              \
  }
GS_COMPARISON(<=, LessEqual)
GS_COMPARISON(>=, GreaterEqual)
GS_COMPARISON(==, Equal)
#undef GS_COMPARISON

template <class T>
GS_INLINE Integers<T> select(Mask<T> condition, Integers<T> yes, Integers<T> no) {
  return int_lanes<integer::Where, T>(condition, yes, no);
}

// `values` in the live lanes, and `identity` in the others.
template <class T>
GS_INLINE Vec<T> live(Vec<T> values, int count, Vec<T> identity) {
  return select(Mask<T>::first(count), values, identity);
}

// Lane i is lane (i & kKept) ^ kFlipped.
template <int kKept, int kFlipped, class T, int... kLane>
GS_INLINE Vec<T> permuted(Vec<T> values) {
  if constexpr (sizeof...(kLane) < kLanes<T>) {
    return permuted<kKept, kFlipped, T, kLane..., sizeof...(kLane)>(values);
  } else {
    return shuffle<((kLane & kKept) ^ kFlipped)...>(values, values);
  }
}

// Folds the lanes by F, neighbours first, into every lane.
template <class F, int kDistance = 1, class T>
GS_INLINE Vec<T> across_lanes(Vec<T> values) {
  if constexpr (kDistance < kLanes<T>) {
    return across_lanes<F, 2 * kDistance>(F::value(values, permuted<~0, kDistance>(values)));
  } else {
    return permuted<0, 0>(values);
  }
}

// The k best of the values that it is offered in order, best first. NaN is best of all, and the
// earlier value wins a tie.
template <class V, int k, bool kLargest>
struct Selection {
  // Among so many, some lane improves too often for a branch to be foreseen.
  static constexpr int kEagerOffers = k < 32 ? 32 : k;

  V values[k] = {};
  typename Place<V>::Type places[k] = {};

  GS_INLINE void offer(V value, int64_t index) {
    const V worst = values[k - 1];
    if (index < kEagerOffers || any(!(kLargest ? value <= worst : value >= worst))) {
      insert(value, index);
    }
  }

  // From the last place up, each takes its neighbour's entry if the value beats that too.
  GS_INLINE void insert(V value, int64_t index) {
    const auto place = Place<V>::of(index);
    const auto beats = [&](int rank) {
      const V held = values[rank];
      const auto is_vacant = V(int64_t{rank}) >= V(index);
      return is_vacant || (held == held && !(kLargest ? value <= held : value >= held));
    };
    auto here = beats(k - 1);
    for (int rank = k - 1; rank > 0; --rank) {
      const auto above = beats(rank - 1);
      values[rank] = select(above, values[rank - 1], select(here, value, values[rank]));
      places[rank] = select(above, places[rank - 1], select(here, place, places[rank]));
      here = above;
    }
    values[0] = select(here, value, values[0]);
    places[0] = select(here, place, places[0]);
  }
};

}  // namespace gs::GS_TARGET
