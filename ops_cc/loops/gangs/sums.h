// Arrays to which several blocks may add. A task adds in pages of its own (see cpu/grids.cc).
#pragma once

#include "loops/gangs/memory.h"

namespace gs::threads {

// An element is the sum of what the array holds and what this task has added. If the block also
// loads or stores it, no other block may touch it.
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

  template <class Offset>
  __attribute__((noinline)) Gang<T> load(int64_t base, Gang<Offset> offsets, Visit visit) const {
    T values[kGang] = {};
    GS_ACTIVE_LANES(lane, visit.active) values[lane] = load(base + offsets[lane], visit);
    return Gang<T>::read(values);
  }

  GS_INLINE void store(int64_t index, Gang<T> values, Visit visit) const {
    store(index, Gang<int>(0), values, visit);
  }

  template <class Offset>
  __attribute__((noinline)) void store(int64_t base, Gang<Offset> offsets, Gang<T> values,
                                       Visit visit) const {
    one_by_one(base, offsets, size, visit, [&](int lane, int64_t i) {
      data[i] = values[lane];
      if (page(i)) page(i)[place(i)] = 0;
    });
  }

  GS_INLINE void add(int64_t index, Gang<T> values, Visit visit) const {
    check(index, size, visit);
    *sum_at(index) += sum(where_active(values, visit.active));
  }

  template <class Offset>
  GS_INLINE void add(int64_t base, Gang<Offset> offsets, Gang<T> values, Visit visit) const {
    const int64_t first = base + offsets[0];
    if (is_run(base, offsets, visit.active, size) && place(first) + kGang <= Pages::kLength) {
      Sum* const to = sum_at(first);
      const Gang<Sum> amounts = converted<Sum>(where_active(values, visit.active));
      return (Gang<Sum>::read(to) + amounts).write(to);
    }
    if (is_one_element(offsets, visit.active)) return add(first, values, visit);
    scatter_add(*this, base, offsets, values, visit);
  }
};

template <class T, class Offset>
GS_SHARED_CODE void scatter_add(const Paged<T>& array, int64_t base, Gang<Offset> offsets,
                                Gang<T> values, Visit visit) {
  using Sum = Widest<T>;
  const Spilled<Sum> amounts(converted<Sum>(values));
  Gang<unsigned> indices;
  if (!GS_LIKELY(narrow(base, offsets, visit.active, array.size, indices))) {
    return one_by_one(base, offsets, array.size, visit,
                      [&](int lane, int64_t i) { *array.sum_at(i) += amounts[lane]; });
  }
  if (!any(visit.active && values != T(0))) return;  // As much of a gradient is.
  const Spilled<unsigned> numbers(indices >> Pages::kShift), places(indices & (Pages::kLength - 1));
  void** const table = array.pages->table;
  each_lane(
      visit.active, GS_LANE(lane) {
        void* sums = table[numbers[lane]];
        if (!GS_LIKELY(sums)) sums = array.pages->open(*array.pages, numbers[lane]);
        static_cast<Sum*>(sums)[places[lane]] += amounts[lane];
      });
}

// Each vector's sum, as the sum of kLanes / kCount neighbouring lanes.
template <int kCount, class Part>
GS_INLINE Part sums_of(const Part* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    constexpr int kLanes = sizeof(Part) / sizeof(vectors[0][0]);
    const Part a = sums_of<kCount / 2>(vectors), b = sums_of<kCount / 2>(vectors + kCount / 2);
    return slice<0, kLanes, 2>(a, b) + slice<1, kLanes, 2>(a, b);
  }
}

// In one register, with the same sum.
template <class T>
GS_INLINE auto halved(Gang<T> values) {
  return Gang<T>::kParts == 1 ? values.low : values.low + values.last();
}

// One that is only added to. What a whole gang adds to one element waits here, because summing
// across the lanes is much cheaper for many vectors at once.
template <class T>
class Summed : public Paged<T> {
 public:
  GS_INLINE Summed(T* data, int64_t size, Pages* pages) : Paged<T>{data, size, pages} {}

  using Paged<T>::add;

  GS_INLINE void add(int64_t index, Gang<T> values, Visit visit) {
    check(index, this->size, visit);
    values = where_active(values, visit.active);
    const int place = --room_;
    waiting_[place] = halved(values);
    indices_[place] = index;
    if (!GS_LIKELY(place > 0)) flush();
  }

  __attribute__((noinline)) void flush() {
    for (int first = kCapacity - kGang; first + kGang > room_; first -= kGang) {
      const auto totals = GS_LANE(lane) { return sums_of<kLanes>(waiting_ + first + lane); };
      const Mask is_filled = Gang<int>::lane_numbers() + first >= room_;
      add(0, Gang<long long>::read(indices_ + first), Gang<T>::of_parts(totals), {is_filled, 0});
    }
    room_ = kCapacity;
  }

 private:
  using Part = typename Gang<T>::Part;
  static constexpr int kLanes = Gang<T>::kPartLanes, kCapacity = 64;

  // These fill from the end, because the indices of a reverse pass tend to fall.
  Part waiting_[kCapacity] = {};
  int64_t indices_[kCapacity] = {};
  int room_ = kCapacity;
};

// Stands for a shared array in the stretches that only add to it. What whole gangs add to one
// element stays in its lanes, which are summed once for all gangs, before the array is next used.
template <class T>
struct LaneSums : Direct<T> {
  using Part = typename Gang<T>::Part;
  static constexpr int kGroup = Gang<T>::kPartLanes;

  Part* sums;
  // For each group of elements, whether anything waits.
  short* is_open;

  // A short array is quicker summed whole.
  GS_INLINE bool keeps_track() const { return this->size > 128; }

  using Direct<T>::add;

  GS_INLINE void add(int64_t index, Gang<T> values, Visit visit) const {
    check(index, this->size, visit);
    if (keeps_track()) is_open[uint64_t(index) / kGroup] = true;
    sums[index] += halved(where_active(values, visit.active));
  }
};

template <class T>
GS_SHARED_CODE void flush(LaneSums<T> array) {
  using Part = typename LaneSums<T>::Part;
  constexpr int kGroup = LaneSums<T>::kGroup;
  for (int64_t group = 0, first = 0; first < array.size; ++group, first += kGroup) {
    if (array.keeps_track() && !array.is_open[group]) continue;
    const auto totals = sums_of<kGroup>(array.sums + first);
    if (first + kGroup <= array.size) {
      simd::write_register(simd::read_register<Part>(array.data + first) + totals,
                           array.data + first);
    } else {
      for (int i = 0; first + i < array.size; ++i) array.data[first + i] += totals[i];
    }
    for (int i = 0; i < kGroup; ++i) array.sums[first + i] = Part{};
    array.is_open[group] = false;
  }
}

}  // namespace gs::threads
