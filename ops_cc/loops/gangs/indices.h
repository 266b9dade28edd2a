// Which elements a gang reaches. Each access is checked, and an error is thrown.
#pragma once

#include <limits>

#include "loops/gangs/values.h"

#define GS_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define GS_ACTIVE_LANES(lane, mask)                              \
  for (unsigned rest = (mask).bits; rest != 0; rest &= rest - 1) \
    if (const int lane = __builtin_ctz(rest); true)

namespace gs::threads {

[[noreturn]] __attribute__((cold, noinline)) inline void fail(ThreadError::Kind kind, int64_t site,
                                                              int64_t index, int64_t size) {
  throw ThreadError{1, kind, site, index, size, {}};
}

// Who makes an access, and where in the source.
struct Visit {
  Mask active;
  int site;
};

GS_INLINE void check(int64_t index, int64_t size, Visit visit) {
  if (!GS_LIKELY(is_within(index, size))) fail(ThreadError::kOverrun, visit.site, index, size);
}

// An index is `base + offsets`. What the lanes share stands apart, so that offsets stay narrow.
template <class Offset>
GS_INLINE bool is_one_element(Gang<Offset> offsets, Mask active) {
  return !any(active && offsets != offsets[0]);
}

// All its elements are within range, also those of lanes that are not active.
template <class Offset>
GS_INLINE bool is_run(int64_t base, Gang<Offset> offsets, Mask active, int64_t size) {
  constexpr Offset kLastStart = std::numeric_limits<Offset>::max() - kGang;
  const int64_t first = base + offsets[0];
  return !any(active && offsets != Gang<Offset>::lane_numbers() + offsets[0]) &&
         offsets[0] <= kLastStart && first >= 0 && first <= size - kGang;
}

// The indices in 32 bits. Where this fails, at an overrun or in a huge array, lanes go one by one.
template <class Offset>
GS_INLINE bool narrow(int64_t base, Gang<Offset> offsets, Mask active, int64_t size,
                      Gang<unsigned>& indices) {
  constexpr int64_t kReach = int64_t{1} << 31;
  const Gang<int> low_bits = converted<int>(offsets);
  Mask is_cut = false;
  if constexpr (!std::is_same_v<Offset, int>) {
    is_cut = converted<long long>(low_bits) != converted<long long>(offsets);
  }
  indices = converted<unsigned>(low_bits) + unsigned(base);
  // With such a base, no index that is out of range can wrap into it.
  return size - kReach <= base && base < kReach &&
         !any(active && (is_cut || indices >= unsigned(size)));
}

// The lanes in memory, from where each is one load away.
template <class T>
struct Spilled {
  alignas(Gang<T>) LaneOf<T> lanes[kGang];

  GS_INLINE Spilled(Gang<T> values) {
    values.write(lanes);
    asm("" : "+m"(lanes));  // Or the compiler picks each from the register again.
  }
  GS_INLINE T operator[](int lane) const { return lanes[lane]; }
};

template <>
struct Spilled<bool> : Mask {
  GS_INLINE Spilled(Mask values) : Mask(values) {}
};

template <class Action>
GS_INLINE void each_lane(Mask active, Action action) {
  if (all(active)) {
    GS_EACH_LANE(lane) action(lane);
  } else {
    GS_ACTIVE_LANES(lane, active) action(lane);
  }
}

template <class T>
GS_INLINE T greatest(Gang<T> values, Mask active) {
  const Spilled<T> value(values);
  T most = std::numeric_limits<T>::lowest();
  each_lane(active, GS_LANE(lane) { most = value[lane] > most ? value[lane] : most; });
  return most;
}

// Calls action(lane, index) for each active lane.
template <class Offset, class Action>
GS_INLINE void one_by_one(int64_t base, Gang<Offset> offsets, int64_t size, Visit visit,
                          Action action) {
  const Spilled<Offset> spilled(offsets);
  GS_ACTIVE_LANES(lane, visit.active) {
    check(base + spilled[lane], size, visit);
    action(lane, base + spilled[lane]);
  }
}

// The same, but faster.
template <class Offset, class Action>
GS_INLINE void each_index(int64_t base, Gang<Offset> offsets, int64_t size, Visit visit,
                          Action action) {
  Gang<unsigned> indices;
  if (!GS_LIKELY(narrow(base, offsets, visit.active, size, indices))) {
    return one_by_one(base, offsets, size, visit, action);
  }
  const Spilled<unsigned> at(indices);
  each_lane(visit.active, GS_LANE(lane) { action(lane, at[lane]); });
}

// Holds element(lane, index) for each active lane. The others read element 0, which is there if any
// is.
template <class T, class Offset, class Element>
GS_INLINE Gang<T> gathered(int64_t base, Gang<Offset> offsets, int64_t size, Visit visit,
                           Element element) {
  using Lane = LaneOf<T>;
  Gang<unsigned> indices;
  if (!GS_LIKELY(narrow(base, offsets, visit.active, size, indices))) {
    Lane values[kGang] = {};
    one_by_one(base, offsets, size, visit,
               [&](int lane, int64_t i) { values[lane] = element(lane, i); });
    return converted<T>(Gang<Lane>::read(values));
  }
  const Spilled<unsigned> at(select(visit.active, indices, Gang<unsigned>(0)));
  return converted<T>(Gang<Lane>::of(GS_LANE(lane) { return element(lane, at[lane]); }));
}

}  // namespace gs::threads
