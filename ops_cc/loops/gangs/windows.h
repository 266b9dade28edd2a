// For accesses whose threads lie apart, but each take neighbouring elements: the fields of a
// struct, or the channels of a pixel. They are worth a little foresight.
#pragma once

#include "loops/gangs/memory.h"

namespace gs::threads {

// What a window learnt in the same gang of the block before.
struct Trail {
  unsigned start;
  bool descends;
};

// Stands for a global array while one gang runs.
template <class Stored>
class Window {
  using T = std::remove_const_t<Stored>;
  using Part = typename Gang<LaneOf<T>>::Part;
  static constexpr int kWidth = 4, kPartLanes = Gang<LaneOf<T>>::kPartLanes;
  static constexpr bool kHoldsRows =
      std::is_const_v<Stored> && sizeof(T) >= sizeof(int) && kPartLanes >= kWidth;

 public:
  GS_INLINE Window(Direct<Stored> array, Trail& trail) : array_(array), trail_(trail) {}

  // If the array never changes, each thread's next elements come along in one vector.
  template <class Offset>
  GS_INLINE Gang<T> load(int64_t base, Gang<Offset> offsets, Visit visit) {
    if constexpr (kHoldsRows) {
      Gang<unsigned> indices;
      if (GS_LIKELY(narrow(base, offsets, visit.active, array_.size, indices))) {
        const Gang<unsigned> steps = indices - starts_;
        if (!any(visit.active && (steps != steps[0] || !lanes_))) {
          const int step = steps[0];
          if (is_within(step, kWidth)) return rows_[step];
          if (step == -1 || step == kWidth) trail_.descends = step < 0;
        }
        if (!is_run(0, indices, visit.active, array_.size)) return refilled(indices, visit);
        return Gang<T>::read(array_.data + indices[0]);
      }
      return gather(array_, base, offsets, visit);
    }
    look_ahead(base, offsets, visit.active);
    return array_.load(base, offsets, visit);
  }

  template <class Offset>
  GS_INLINE void store(int64_t base, Gang<Offset> offsets, Gang<T> values, Visit visit) {
    look_ahead(base, offsets, visit.active);
    array_.store(base, offsets, values, visit);
  }

  template <class Offset>
  GS_INLINE void add(int64_t base, Gang<Offset> offsets, Gang<T> values, Visit visit) {
    look_ahead(base, offsets, visit.active);
    array_.add(base, offsets, values, visit);
  }

 private:
  template <class Offset>
  GS_INLINE void look_ahead(int64_t base, Gang<Offset> offsets, Mask active) {
    if (!is_fresh_) return;
    is_fresh_ = false;
    prefetch(array_.data, converted<unsigned>(offsets) + unsigned(base), active, trail_);
  }

  // The processor's own prefetcher cannot follow the rows of a block. The next block will likely
  // move on by as much as this one did.
  GS_SHARED_CODE void prefetch(const T* data, Gang<unsigned> indices, Mask active, Trail& trail) {
    const Spilled<unsigned> at(indices);
    const unsigned start = at[__builtin_ctz(active.bits)], moved = start - trail.start;
    trail.start = start;
#pragma GCC unroll 16
    for (int lane = 0; lane < kGang; lane += 3) __builtin_prefetch(data + (at[lane] + moved));
  }

  __attribute__((noinline)) Gang<T> refilled(Gang<unsigned> indices, Visit visit) {
    look_ahead(0, indices, visit.active);
    const int row = trail_.descends ? kWidth - 1 : 0;
    starts_ = indices - row;
    const int64_t last_start = array_.size - kWidth;
    const bool fits = last_start >= 0 && !any(visit.active && starts_ > unsigned(last_start));
    lanes_ = visit.active && fits;
    if (!fits) return gather(array_, 0, indices, visit);

    const Spilled<unsigned> starts(select(visit.active, starts_, Gang<unsigned>(0)));
    const auto even = [](Part a, Part b) { return alternate<0>(a, b); };
    const auto odd = [](Part a, Part b) { return alternate<1>(a, b); };
#pragma GCC unroll 2
    for (int first = 0; first < kGang; first += kPartLanes) {
      constexpr int kCount = kPartLanes / kWidth;
      const unsigned* const at = starts.lanes + first;
      const Part a = joined<kCount>(at), b = joined<kCount>(at + 1);
      const Part c = joined<kCount>(at + 2), d = joined<kCount>(at + 3);
      rows_[0].part(first) = even(even(a, b), even(c, d));
      rows_[1].part(first) = even(odd(a, b), odd(c, d));
      rows_[2].part(first) = odd(even(a, b), even(c, d));
      rows_[3].part(first) = odd(odd(a, b), odd(c, d));
    }
    return rows_[row];
  }

  // In each group of four lanes, the even or odd two of a and then those of b.
  template <int kParity, int... kLane>
  static GS_INLINE Part alternate(Part a, Part b) {
    if constexpr (sizeof...(kLane) < kPartLanes) {
      return alternate<kParity, kLane..., sizeof...(kLane)>(a, b);
    } else {
      return shuffled<(kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2 * kPartLanes + kParity)...>(a,
                                                                                                 b);
    }
  }

  // The elements of this many threads, every fourth one, end to end.
  template <int kCount>
  GS_INLINE auto joined(const unsigned* starts) const {
    if constexpr (kCount == 1) {
      typename simd::Register<T, kWidth>::Type elements;
      __builtin_memcpy(&elements, array_.data + *starts, sizeof(elements));
      return elements;
    } else {
      constexpr int kHalf = kCount / 2;
      return slice<0, kCount * kWidth>(joined<kHalf>(starts),
                                       joined<kHalf>(starts + kHalf * kWidth));
    }
  }

  // For the threads in `lanes_`, row i holds the elements at starts_ + i.
  Gang<T> rows_[kWidth];
  Gang<unsigned> starts_ = 0;
  Mask lanes_ = false;
  bool is_fresh_ = true;
  Direct<Stored> array_;
  Trail& trail_;
};

}  // namespace gs::threads
