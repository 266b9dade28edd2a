// Memory, as generated C++ uses it.
#pragma once

#include "loops/lanes.h"
#include "math/simd/division.h"
#include "math/simd/exponential.h"
#include "math/simd/records.h"
#include "math/simd/trigonometric.h"

#define GS_NEST(name)                                                                            \
  extern "C" __attribute__((visibility("default"))) void name(const Frame& frame, int64_t begin, \
                                                              int64_t end, int64_t segment)

// Opens a part of a nest that a routine calls. It takes copies, which no store can be taken to
// change.
#define GS_STEP(...) [=](__VA_ARGS__) __attribute__((always_inline))

namespace gs::GS_TARGET {

inline constexpr int kPrefetchBytes = 2048;

struct MultiplyAdd : Ternary {
  GS_FORMULA value(V a, V b, V c) { return fma(a, b, c); }
};

// The Vec, Integers or Mask that holds lane(0), lane(1), and so on.
template <class Out, class T, class Lane>
GS_INLINE Out from_lanes(Lane lane) {
  if constexpr (kSame<Out, Integers<T>>) {
    return {gathered<Part, int64_t>(lane),
            gathered<Part, int64_t>(GS_LANE(i) { return lane(kLanes<T> - kPartLanes + i); })};
  } else if constexpr (kSame<Out, Mask<T>>) {
    return from_lanes<Vec<T>, T>(lane) != 0;
  } else {
    return gathered<typename Vec<T>::Lanes, T>(lane);
  }
}

template <class Out, class Stored>
GS_INLINE Out load(const Stored* from, int64_t at) {
  if constexpr (kSame<Out, Mask<float>> || kSame<Out, Mask<double>>) {
    return Out::all(from[at]);
  } else {
    return Out(from[at]);
  }
}

template <class Out, class Stored, class T>
GS_INLINE Out load(const Stored* from, Integers<T> at) {
  return from_lanes<Out, T>(GS_LANE(i) { return from[at[i]]; });
}

template <class Out, class T, class Stored>
GS_SHARED_CODE Out load_ragged(const Stored* from, int64_t stride, int count) {
  return from_lanes<Out, T>(GS_LANE(i) { return from[i < count ? i * stride : 0]; });
}

// A byte for each lane, and the same as integers that are as wide as a T.
template <class T>
using Bytes = typename Register<uint8_t, kLanes<T>>::Type;
template <class T>
using WideBytes = typename Register<typename Encoding<T>::Signed, kLanes<T>>::Type;

// Whether whole registers of neighbours move between such a buffer and such values.
template <class Stored, class Values, class T>
inline constexpr bool kAreIntegers =
    kSame<Values, Integers<T>> && (kSame<Stored, int32_t> || kSame<Stored, int64_t>);
template <class Stored>
using StoredPart = typename Register<Stored, kPartLanes>::Type;

template <class Out, class Stored, class T>
GS_INLINE Out load(const Stored* from, Run<T> at) {
  from += at.first;
  const bool is_ragged = __builtin_expect(at.count < kLanes<T>, 0);
  if constexpr (kSame<Out, Vec<Stored>>) {
    if (at.stride == 1 && is_ragged) return Out::load(from, at.count);
    if (at.stride == 1) return prefetch(from, kPrefetchBytes), Out::load(from);
  }
  if constexpr (kSame<Out, Mask<T>> && kSame<Stored, uint8_t>) {
    if (at.stride == 1 && !is_ragged) {
      const auto wide = __builtin_convertvector(read_register<Bytes<T>>(from), WideBytes<T>);
#ifdef __AVX512F__
      const auto bytes = (__m512i)wide;
      return {sizeof(T) == 4 ? sealed(_mm512_test_epi32_mask(bytes, bytes))
                             : sealed(_mm512_test_epi64_mask(bytes, bytes))};
#else
      return {wide != 0};
#endif
    }
  }
  if constexpr (kAreIntegers<Stored, Out, T>) {
    if (at.stride == 1 && !is_ragged) {
      const auto low = read_register<StoredPart<Stored>>(from);
      const auto high = read_register<StoredPart<Stored>>(from + kLanes<T> - kPartLanes);
      return {__builtin_convertvector(low, Part), __builtin_convertvector(high, Part)};
    }
  }
  if (is_ragged) return load_ragged<Out, T>(from, at.stride, at.count);
  return from_lanes<Out, T>(GS_LANE(i) { return from[i * at.stride]; });
}

template <class T>
GS_INLINE T lane_of(Vec<T> values, int lane) {
  return values.lanes[lane];
}
template <class T>
GS_INLINE int64_t lane_of(Integers<T> values, int lane) {
  return values[lane];
}
template <class T>
GS_INLINE int64_t lane_of(Run<T> run, int lane) {
  return run.first + run.stride * lane;
}
template <class T>
GS_INLINE bool lane_of(Mask<T> truths, int lane) {
  return truths[lane];
}
GS_INLINE int64_t lane_of(int64_t value, int) { return value; }

#define GS_LIVE_LANES(lane, count) \
  _Pragma("GCC unroll 16") for (int lane = 0; lane < kLanes<T>; ++lane) if (lane < (count))

template <class Stored, class Values>
GS_INLINE void store(Stored* to, int64_t at, Values values) {
  to[at] = lane_of(values, 0);
}

// Only a serial loop stores at a place that comes from data, and there all lanes agree.
template <class Stored, class T, class Values>
GS_INLINE void store(Stored* to, Integers<T> at, Values values) {
  store(to, at[0], values);
}

template <class T, class Values, class Stored, class... Parts>
GS_SHARED_CODE void store_apart(Stored* to, int64_t stride, int count, Parts... parts) {
  const Values values{parts...};
  if constexpr (kSame<Values, Vec<Stored>>) {
    if (stride == 1) return values.store(to, count);
  }
  if (count == kLanes<T>) {
    GS_LIVE_LANES(i, kLanes<T>) to[i * stride] = lane_of(values, i);
  } else {
    for (int i = 0; i < count; ++i) to[i * stride] = lane_of(values, i);
  }
}

template <class Stored, class T, class Values>
GS_INLINE void store(Stored* to, Run<T> at, Values values) {
  if constexpr (kSame<Values, Vec<Stored>>) {
    if (__builtin_expect(at.stride == 1 && at.count == kLanes<T>, 1))
      return prefetch(to + at.first, kPrefetchBytes), values.store(to + at.first);
    if (GS_VECTOR_BYTES == 64 && at.stride == 1) return values.store(to + at.first, at.count);
  }
  if constexpr (kSame<Values, Mask<T>> && kSame<Stored, uint8_t>) {
    if (at.stride == 1 && at.count == kLanes<T>) {
      const auto bits = (WideBytes<T>)select(values, Vec<T>(2), Vec<T>(0)).lanes;
      const auto ones = bits >> (8 * sizeof(T) - 2);  // The one bit of a 2.
      return write_register(__builtin_convertvector(ones, Bytes<T>), to + at.first);
    }
  }
  if constexpr (kAreIntegers<Stored, Values, T>) {
    if (at.stride == 1 && at.count == kLanes<T>) {
      write_register(__builtin_convertvector(values.low, StoredPart<Stored>), to + at.first);
      return write_register(__builtin_convertvector(values.high, StoredPart<Stored>),
                            to + at.first + kLanes<T> - kPartLanes);
    }
  }
  if constexpr (kSame<Values, Integers<T>>) {
    store_apart<T, Values>(to + at.first, at.stride, at.count, values.low, values.high);
  } else {
    store_apart<T, Values>(to + at.first, at.stride, at.count, values);
  }
}

// The offset of a vector in a padded buffer, where the lanes that are not live do no harm.
struct Whole {
  int64_t first;
};

template <class Out, class T>
GS_INLINE Out load(const T* from, Whole at) {
  return Out::load(from + at.first);
}

template <class T>
GS_INLINE void store(T* to, Whole at, Vec<T> values) {
  values.store(to + at.first);
}

// The steps of a loop at which each of some tests comes out the same. A test is whether `start`
// plus the step is an index below `size`.
struct Interior {
  int64_t first, last;

  GS_INLINE void within(int64_t start, int64_t size) {
    first = integer::Maximum::value(first, -start);
    last = lesser(last, size - start);
  }

  // It keeps the longer side.
  GS_INLINE void beside(int64_t start, int64_t size) {
    if (-start - first > last - (size - start)) {
      last = lesser(last, -start);
    } else {
      first = integer::Maximum::value(first, size - start);
    }
  }

  // How far it goes on from a step, up to an end.
  GS_INLINE int64_t stop(int64_t step, int64_t end) const {
    return step < first ? step : lesser(last, end);
  }
};

// An offset that may lie outside a buffer of this size, in lanes whose values are thrown away.
template <class At>
struct Speculative {
  At at;
  int64_t shift, size;
};

template <class At>
Speculative(At, int64_t, int64_t) -> Speculative<At>;

template <class Out, class Stored>
GS_INLINE Out load(const Stored* from, Speculative<int64_t> offset) {
  return load<Out>(from, Clamp::value(offset.at + offset.shift, offset.size));
}

template <class Out, class T, class Stored>
GS_SHARED_CODE Out load_clamped(const Stored* from, Part low, Part high, int64_t size) {
  return load<Out>(from, int_lanes<Clamp, T>(Integers<T>(low, high), size));
}

template <class Out, class Stored, class T>
GS_INLINE Out load(const Stored* from, Speculative<Integers<T>> offset) {
  const Integers<T> at = int_lanes<Plus, T>(offset.at, offset.shift);
  return load_clamped<Out, T>(from, at.low, at.high, offset.size);
}

template <class Out, class Stored, class T>
GS_INLINE Out load(const Stored* from, Speculative<Run<T>> offset) {
  const int64_t first = offset.at.first + offset.shift, stride = offset.at.stride;
  const int64_t last = first + stride * (kLanes<T> - 1);
  const bool is_inside = lesser(first, last) >= 0 && first < offset.size && last < offset.size;
  if constexpr (kSame<Out, Vec<Stored>>) {
    if (stride == 1 && __builtin_expect(is_inside, 1)) return Out::load(from + first);
    if (stride == 1) return Out::load(from + first, lanes_inside<T>(first, offset.size));
  }
  if (is_inside) return load<Out>(from, Run<T>{first, stride, kLanes<T>});
  return load<Out>(from, Speculative{integers(offset.at), offset.shift, offset.size});
}

// How many lanes of the i-th vector lie among so many elements.
template <class T>
GS_INLINE int lanes_within(int elements, int i) {
  return lesser(kLanes<T>, elements > i * kLanes<T> ? elements - i * kLanes<T> : 0);
}

template <int kFields, class T>
GS_INLINE void load_records(const T* from, Run<T> at, Vec<T> (&fields)[kFields]) {
  if constexpr (kShufflesPay<kFields>) {
    from += at.first;
    if (__builtin_expect(at.count == kLanes<T>, 1)) {
#pragma GCC unroll 16
      for (int i = 0; i < kFields; ++i)
        fields[i] = load<Vec<T>>(from, Run<T>{i * kLanes<T>, 1, kLanes<T>});
    } else {
#pragma GCC unroll 16
      for (int i = 0; i < kFields; ++i)
        fields[i] = Vec<T>::load(from + i * kLanes<T>, lanes_within<T>(at.count * kFields, i));
    }
    to_fields(fields);
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < kFields; ++i) fields[i] = load<Vec<T>>(from + i, at);
  }
}

template <int kFields, class T>
GS_INLINE void load_records(const T* from, Speculative<Run<T>> offset, Vec<T> (&fields)[kFields]) {
  const int64_t first = offset.at.first + offset.shift;
  if (__builtin_expect(first >= 0 && first + kFields * kLanes<T> <= offset.size, 1)) {
    return load_records(from, Run<T>{first, kFields, kLanes<T>}, fields);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kFields; ++i) {
    fields[i] = load<Vec<T>>(from, Speculative{integers(offset.at), offset.shift + i, offset.size});
  }
}

template <class T, class... Fields>
GS_INLINE void store_records(T* to, Run<T> at, Fields... values) {
  constexpr int kFields = sizeof...(Fields);
  Vec<T> fields[] = {values...};
  if constexpr (kShufflesPay<kFields>) {
    to_records(fields);
    to += at.first;
    if (__builtin_expect(at.count == kLanes<T>, 1)) {
#pragma GCC unroll 16
      for (int i = 0; i < kFields; ++i) store(to, Run<T>{i * kLanes<T>, 1, kLanes<T>}, fields[i]);
    } else {
#pragma GCC unroll 16
      for (int i = 0; i < kFields; ++i)
        store(to, Run<T>{i * kLanes<T>, 1, lanes_within<T>(at.count * kFields, i)}, fields[i]);
    }
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < kFields; ++i) store(to + i, at, fields[i]);
  }
}

// Calls visit(the number of its first lane, a Vec<double>) for each half, or for the whole.
template <class T, class Visit>
GS_INLINE void as_doubles(Vec<T> values, Visit visit) {
  using Wide = typename Register<double, kLanes<T>>::Type;
  const Wide wide = __builtin_convertvector(values.lanes, Wide);
#pragma GCC unroll 2
  for (int first = 0; first < kLanes<T>; first += kLanes<double>) {
    visit(first, from_lanes<Vec<double>, double>(GS_LANE(i) { return wide[first + i]; }));
  }
}

// Adds to neighbouring fields of a record for each lane. Lanes may meet at one record, so they go
// one by one, but two fields go together.
template <int kFields, class T>
GS_SHARED_CODE void accumulate_apart(double* to, Part low, Part high,
                                     const Vec<T> (&fields)[kFields], int count) {
  using Pair = typename Register<double, 2>::Type;
  alignas(GS_VECTOR_BYTES) double pairs[kFields / 2 + 1][2 * kLanes<T>];
  const auto put = [](Vec<T> values, double* place) {
    as_doubles(values, [&](int first, Vec<double> part) { part.store(place + first); });
  };
  for (int i = 0; i < kFields / 2; ++i) {
    Vec<T> two[] = {fields[2 * i], fields[2 * i + 1]};
    to_records(two);
    put(two[0], pairs[i]), put(two[1], pairs[i] + kLanes<T>);
  }
  if (kFields % 2) put(fields[kFields - 1], pairs[kFields / 2]);
  int64_t offsets[2 * kPartLanes];
  write_register(low, offsets), write_register(high, offsets + kPartLanes);
#pragma GCC unroll 2
  for (int lane = 0; lane < count; ++lane) {
    double* const record = to + offsets[lane];
#pragma GCC unroll 8
    for (int i = 0; i < kFields / 2; ++i) {
      const Pair terms = read_register<Pair>(pairs[i] + 2 * lane);
      write_register(read_register<Pair>(record + 2 * i) + terms, record + 2 * i);
    }
    if (kFields % 2) record[kFields - 1] += pairs[kFields / 2][lane];
  }
}

// For a scatter whose terms are still to be computed.
template <class T>
GS_INLINE void prefetch_records(const double* to, Integers<T> at) {
  GS_LIVE_LANES(lane, kLanes<T>) __builtin_prefetch(to + at[lane], 1);
}

template <class T, class At, class... Fields>
GS_INLINE void accumulate_records(double* to, const At& at, int count, Vec<T> first,
                                  Fields... others) {
  const Vec<T> fields[] = {first, others...};
  const Integers<T> offsets = integers<T>(at);
  // This is short, and a call would have the loop spill all its registers.
  if (sizeof...(Fields) == 0 && __builtin_expect(count == kLanes<T>, 1)) {
    GS_LIVE_LANES(lane, kLanes<T>) to[offsets[lane]] += first.lanes[lane];
    return;
  }
  accumulate_apart(to, offsets.low, offsets.high, fields, count);
}

template <class T>
GS_SHARED_CODE void accumulate_ragged(double* to, Vec<T> values, int count) {
  for (int i = 0; i < count; ++i) to[i] += values.lanes[i];
}

template <class T, class At>
GS_INLINE void accumulate(double* to, const At& at, Vec<T> values, int count) {
  if constexpr (kSame<At, int64_t>) {  // All lanes meet at one element.
    if (any(values != 0)) to[at] += across_lanes<Add>(live(values, count, Vec<T>(0))).lanes[0];
    return;
  }
  if constexpr (kSame<At, Run<T>>) {
    if (at.stride == 1 && count == kLanes<T>) {
      return as_doubles(values, [&](int first, Vec<double> part) {
        (Vec<double>::load(to + at.first + first) + part).store(to + at.first + first);
      });
    }
    if (at.stride == 1) return accumulate_ragged(to + at.first, values, count);
  }
  accumulate_records(to, at, count, values);
}

// Adds in the buffer's own type. Lanes may meet at one element, so they go one by one.
template <class T, class At>
GS_INLINE void update(T* to, const At& at, Vec<T> values, int count) {
  if constexpr (kSame<At, Run<T>>) {
    if (at.stride == 1) return store(to, at, load<Vec<T>>(to, at) + values);
  }
  for (int i = 0; i < count; ++i) to[lane_of(at, i)] += values.lanes[i];
}

template <class T>
GS_SHARED_CODE void report(Fault* fault, Part low, Part high, int64_t size, int count) {
  const Integers<T> indices(low, high);
  for (int i = 0; i < count; ++i) {
    if (IsIndex::value(indices[i], size) || __atomic_fetch_add(&fault->found, 1, __ATOMIC_RELAXED))
      continue;
    fault->index = indices[i];
    fault->size = size;
  }
}

template <class T, class Indices>
GS_INLINE void check(Fault* fault, Indices indices, int64_t size, int count) {
  const Integers<T> lanes = integers<T>(indices);
  if (any(!bool_lanes<IsIndex, T>(lanes, size)))
    report<T>(fault, lanes.low, lanes.high, size, count);
}

template <class T>
GS_INLINE void check(Fault* fault, int64_t index, int64_t size, int count) {
  if (__builtin_expect(!IsIndex::value(index, size), 0))
    report<T>(fault, Part{} + index, Part{} + index, size, count);
}

template <class T>
GS_INLINE void signal(int& flag, Mask<T> condition, int count) {
  if (any(condition && Mask<T>::first(count))) __atomic_store_n(&flag, 1, __ATOMIC_RELAXED);
}

}  // namespace gs::GS_TARGET
