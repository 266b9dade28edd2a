// For sums whose threads lie apart, but each add to neighbouring elements: the channels of a pixel.
#pragma once

#include "loops/gangs/sums.h"

namespace gs::threads {

// Stands for a summed array while one gang runs. The terms for a few elements in a row wait here,
// and each thread then looks up its page once for them all.
template <class T>
class SumWindow {
  using Sum = Widest<T>;
  static constexpr int kWidth = 4;

 public:
  GS_INLINE explicit SumWindow(Summed<T>& array) : array_(array) {}

  // Some lane must be active: a closed window has none, and would seem to be in step.
  template <class Offset>
  GS_INLINE void add(int64_t base, Gang<Offset> offsets, Gang<T> values, Visit visit) {
    Gang<unsigned> indices;
    if (GS_LIKELY(narrow(base, offsets, visit.active, array_.size, indices))) {
      const Gang<unsigned> steps = indices - starts_;
      const int step = steps[0];
      const bool are_in_step = visit.active.bits == lanes_.bits && !any(lanes_ && steps != step);
      if (are_in_step && end_ - begin_ < kWidth && (step == begin_ - 1 || step == end_)) {
        step == end_ ? ++end_ : --begin_;
        return void(row(step) = values);
      }
      if (!is_run(0, indices, visit.active, array_.size) && !is_one_element(indices, visit.active))
        return reopen(indices, values, visit.active);
    }
    array_.add(base, offsets, values, visit);
  }

  GS_INLINE void flush() {
    if (any(lanes_)) hand_over();
  }

 private:
  GS_INLINE Gang<T>& row(int step) { return rows_[kWidth - 1 + step]; }

  GS_INLINE void reopen(Gang<unsigned> indices, Gang<T> values, Mask active) {
    flush();
    starts_ = indices, lanes_ = active, begin_ = 0, end_ = 1, row(0) = values;
  }

  __attribute__((noinline)) void hand_over() {
    const int count = end_ - begin_;
    count == 1   ? add_rows<1>()
    : count == 2 ? add_rows<2>()
    : count == 3 ? add_rows<3>()
                 : add_rows<4>();
    lanes_ = false;
  }

  template <int kCount>
  GS_INLINE void add_rows() {
    using Pair = typename simd::Register<Sum, 2>::Type;
    alignas(Gang<Sum>) Sum terms[kCount][kGang];
    Mask counts = false;
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      converted<Sum>(row(begin_ + i)).write(terms[i]);
      counts = counts || row(begin_ + i) != T(0);
    }
    asm("" : "+m"(terms));  // As in Spilled.
    const Spilled<unsigned> starts(starts_ + unsigned(begin_));
    const Paged<T> array = array_;
    GS_ACTIVE_LANES(lane, lanes_ && counts) {
      const int64_t start = starts[lane];
      if (!GS_LIKELY(array.place(start) + kCount <= Pages::kLength)) {
        for (int i = 0; i < kCount; ++i) *array.sum_at(start + i) += terms[i][lane];
        continue;
      }
      // Not in one vector, which would wait for the thread before wherever the two overlap.
      Sum* const to = array.sum_at(start);
#pragma GCC unroll 2
      for (int i = 0; i + 1 < kCount; i += 2) {
        const Pair two{terms[i][lane], terms[i + 1][lane]};
        simd::write_register(simd::read_register<Pair>(to + i) + two, to + i);
      }
      if (kCount % 2) to[kCount - 1] += terms[kCount - 1][lane];
    }
  }

  // For the threads in `lanes_`, each row from `begin_` to `end_` is bound for `starts_` plus its
  // number.
  Gang<T> rows_[2 * kWidth - 1];
  Gang<unsigned> starts_ = 0;
  Mask lanes_ = false;
  int begin_ = 0, end_ = 0;
  Summed<T>& array_;
};

}  // namespace gs::threads
