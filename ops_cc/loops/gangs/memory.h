// Arrays and the tape, as a gang reaches them. Each access is checked, and a mishap is thrown.
//
// Whether the lanes share one element, take neighbouring ones or lie apart is found as it runs.
// Only the first two ways are inlined.
#pragma once

#include "loops/gangs/values.h"

#define GS_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define GS_ACTIVE_LANES(lane, mask)                              \
  for (unsigned rest = (mask).bits; rest != 0; rest &= rest - 1) \
    if (const int lane = __builtin_ctz(rest); true)

namespace gs::threads {

[[noreturn]] __attribute__((cold, noinline)) inline void fail(Mishap::Kind kind, int64_t site,
                                                              int64_t index, int64_t size) {
  throw Mishap{1, kind, index, size, {site, 0, 0}, {}};
}

template <class T>
using Widest = std::conditional_t<kIsReal<T>, double, long long>;

// Who makes an access, and where in the source.
struct Visit {
  Mask active;
  int site;
};

GS_INLINE void check(int64_t index, int64_t size, Visit visit) {
  if (!GS_LIKELY(is_within(index, size))) fail(Mishap::kOverrun, visit.site, index, size);
}

template <class Index>
GS_INLINE void check(const Gang<Index>& index, int64_t size, Visit visit) {
  using Unsigned = std::make_unsigned_t<Index>;
  constexpr Unsigned kMost = Unsigned(-1) >> std::is_signed_v<Index>;
  const Unsigned bound = static_cast<unsigned long long>(size) < kMost ? size : kMost;
  if (GS_LIKELY(!any(visit.active && converted<Unsigned>(index) >= bound))) return;
  GS_ACTIVE_LANES(lane, visit.active) check(index[lane], size, visit);
}

template <class Index>
GS_INLINE bool is_one_element(Gang<Index> index, Mask active) {
  return !any(active && index != index[0]);
}

// All its elements are within range, also those of lanes that are not active.
template <class Index>
GS_INLINE bool is_run(Gang<Index> index, Mask active, int64_t size) {
  return !any(active && index != Gang<Index>::lane_numbers() + index[0]) &&
         is_within(index[0], size) && int64_t(index[0]) + kGang <= size;
}

// The lanes in memory, from where each is one load away.
template <class T>
struct Spilled {
  typename Gang<T>::Lane lanes[kGang];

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

// Calls action(lane, index, value) for each active lane, once all are known to be in range.
template <class Index, class T, class Action>
GS_INLINE void each_checked(const Gang<Index>& index, const Gang<T>& values, int64_t size,
                            Visit visit, Action action) {
  check(index, size, visit);
  const Spilled<Index> at(index);
  const Spilled<T> value(values);
  if (all(visit.active)) {
    GS_EACH_LANE(lane) action(lane, at[lane], value[lane]);
  } else {
    GS_ACTIVE_LANES(lane, visit.active) action(lane, at[lane], value[lane]);
  }
}

// Lanes that are not active read element 0, which is there if any element is.
template <class T, class Index, class Element>
GS_INLINE Gang<T> gathered(const Gang<Index>& index, int64_t size, Visit visit, Element element) {
  check(index, size, visit);
  const Spilled<Index> at(select(visit.active, index, Gang<Index>(0)));
  using Lane = std::conditional_t<std::is_same_v<T, bool>, int, T>;
  return converted<T>(Gang<Lane>::of(GS_LANE(lane) { return element(lane, at[lane]); }));
}

// A global or shared array, which no other task adds to.
template <class Stored>
struct Direct {
  using T = std::remove_const_t<Stored>;
  static constexpr bool kFillsLanes = sizeof(T) >= sizeof(int);

  Stored* data;
  int64_t size;

  GS_INLINE T load(int64_t index, Visit visit) const {
    check(index, size, visit);
    return data[index];
  }

  template <class Index>
  GS_INLINE Gang<T> load(Gang<Index> index, Visit visit) const {
    if constexpr (kFillsLanes) {
      if (is_run(index, visit.active, size)) return Gang<T>::read(data + index[0]);
    }
    if (is_one_element(index, visit.active)) return load(index[0], visit);
    return load_apart(*this, index, visit);
  }

  GS_INLINE void store(int64_t index, Gang<T> values, Visit visit) const {
    check(index, size, visit);
    data[index] = values[__builtin_ctz(visit.active.bits)];
  }

  template <class Index>
  GS_INLINE void store(Gang<Index> index, Gang<T> values, Visit visit) const {
    if constexpr (kFillsLanes) {
      if (all(visit.active) && is_run(index, true, size)) return values.write(data + index[0]);
    }
    store_apart(*this, index, values, visit);
  }

  GS_INLINE void add(int64_t index, Gang<T> values, Visit visit) const {
    check(index, size, visit);
    data[index] += sum(select(visit.active, values, Gang<T>(0)));
  }

  template <class Index>
  GS_INLINE void add(Gang<Index> index, Gang<T> values, Visit visit) const {
    if (all(visit.active) && is_run(index, true, size)) {
      return (Gang<T>::read(data + index[0]) + values).write(data + index[0]);
    }
    if (is_one_element(index, visit.active)) return add(index[0], values, visit);
    add_apart(*this, index, values, visit);
  }

  template <class Index>
  GS_SHARED_CODE Gang<T> load_apart(Direct array, Gang<Index> index, Visit visit) {
    return gathered<T>(index, array.size, visit, [&](int, Index i) { return array.data[i]; });
  }

  template <class Index>
  GS_SHARED_CODE void store_apart(Direct array, Gang<Index> index, Gang<T> values, Visit visit) {
    each_checked(index, values, array.size, visit, [&](int, Index i, T x) { array.data[i] = x; });
  }

  template <class Index>
  GS_SHARED_CODE void add_apart(Direct array, Gang<Index> index, Gang<T> values, Visit visit) {
    each_checked(index, values, array.size, visit, [&](int, Index i, T x) { array.data[i] += x; });
  }
};

// An array to which several blocks may add. An element is the sum of what the array holds and what
// this task has added. If the block also loads or stores it, no other block may touch it.
template <class T>
struct Paged {
  using Sum = Widest<T>;

  T* data;
  int64_t size;
  Pages* pages;

  static GS_INLINE int64_t place(int64_t index) { return index & (Pages::kLength - 1); }

  GS_INLINE Sum* page(int64_t index) const {
    return static_cast<Sum*>(pages->table[index >> Pages::kShift]);
  }

  GS_INLINE Sum* sum_at(int64_t index) const {
    void* sums = page(index);
    if (!GS_LIKELY(sums)) sums = pages->open(*pages, index >> Pages::kShift);
    return static_cast<Sum*>(sums) + place(index);
  }

  GS_INLINE T load(int64_t index, Visit visit) const {
    check(index, size, visit);
    return data[index] + (page(index) ? page(index)[place(index)] : 0);
  }

  template <class Index>
  Gang<T> load(Gang<Index> index, Visit visit) const {
    T values[kGang] = {};
    GS_ACTIVE_LANES(lane, visit.active) values[lane] = load(index[lane], visit);
    return Gang<T>::read(values);
  }

  void store(int64_t index, Gang<T> values, Visit visit) const {
    store(Gang<long long>(index), values, visit);
  }

  template <class Index>
  void store(Gang<Index> index, Gang<T> values, Visit visit) const {
    each_checked(index, values, size, visit, [&](int, Index i, T x) {
      data[i] = x;
      if (page(i)) page(i)[place(i)] = 0;
    });
  }

  GS_INLINE void add(int64_t index, Gang<T> values, Visit visit) const {
    check(index, size, visit);
    *sum_at(index) += sum(select(visit.active, values, Gang<T>(0)));
  }

  template <class Index>
  GS_INLINE void add(Gang<Index> index, Gang<T> values, Visit visit) const {
    if (is_run(index, visit.active, size) && place(index[0]) + kGang <= Pages::kLength) {
      Sum* const to = sum_at(index[0]);
      return (Gang<Sum>::read(to) + converted<Sum>(select(visit.active, values, Gang<T>(0))))
          .write(to);
    }
    if (is_one_element(index, visit.active)) return add(index[0], values, visit);
    add_apart(*this, index, values, visit);
  }

  template <class Index>
  GS_SHARED_CODE void add_apart(const Paged& array, Gang<Index> index, Gang<T> values,
                                Visit visit) {
    check(index, array.size, visit);
    const Spilled<Index> numbers(index >> Pages::kShift), places(index & (Pages::kLength - 1));
    const Spilled<Sum> amounts(converted<Sum>(values));
    void** const table = array.pages->table;
    const auto add = [&](int lane) __attribute__((always_inline)) {
      void* sums = table[numbers[lane]];
      if (!GS_LIKELY(sums)) sums = array.pages->open(*array.pages, numbers[lane]);
      static_cast<Sum*>(sums)[places[lane]] += amounts[lane];
    };
    if (all(visit.active)) {
      GS_EACH_LANE(lane) add(lane);
    } else {
      GS_ACTIVE_LANES(lane, visit.active) add(lane);
    }
  }
};

// An array that each thread has to itself.
template <class T, int kLength>
struct Local {
  Gang<T> rows[kLength + (kLength == 0)];

  GS_INLINE Gang<T> load(int64_t index, Visit visit) const {
    check(index, kLength, visit);
    return rows[index];
  }

  template <class Index>
  Gang<T> load(Gang<Index> index, Visit visit) const {
    if (is_one_element(index, visit.active)) return load(index[0], visit);
    return gathered<T>(index, kLength, visit, [&](int lane, Index i) { return rows[i][lane]; });
  }

  GS_INLINE void store(int64_t index, Gang<T> values, Visit visit) {
    check(index, kLength, visit);
    rows[index] = select(visit.active, values, rows[index]);
  }

  template <class Index>
  void store(Gang<Index> index, Gang<T> values, Visit visit) {
    while (any(visit.active)) {
      const Index row = index[__builtin_ctz(visit.active.bits)];
      store(row, values, {visit.active && index == row, visit.site});
      visit.active = visit.active && index != row;
    }
  }

  template <class Index>
  GS_INLINE void add(Index index, Gang<T> values, Visit visit) {
    store(index, load(index, visit) + values, visit);
  }
};

// The tapes of a gang's threads are interleaved, so that those in step push to neighbouring slots.
struct Tape {
  Direct<long long> slots;
  Gang<int> top;

  GS_INLINE Tape(const Launch& launch, int gang, Gang<int> top)
      : slots{launch.tape + gang * launch.tape_size * kGang, launch.tape_size * kGang}, top(top) {}

  template <class T>
  GS_INLINE void push(Gang<T> values, Mask active) {
    if (any(active && top >= int(slots.size))) fail(Mishap::kTapeFull, 0, 0, 0);
    const auto wide = converted<Widest<T>>(values);
    slots.store(top + Gang<int>::lane_numbers(), Gang<long long>::read(&wide), {active, 0});
    top = select(active, top + kGang, top);
  }

  // Only a kernel with a race can take another way back, and so pop more than it pushed.
  template <class T>
  GS_INLINE Gang<T> pop(Mask active) {
    top = select(active && top > 0, top - kGang, top);
    const auto bits = slots.load(top + Gang<int>::lane_numbers(), {active, 0});
    return converted<T>(Gang<Widest<T>>::read(&bits));
  }
};

}  // namespace gs::threads
