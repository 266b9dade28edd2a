// The last run of a memoized loop (see _compiler/schedule/memoizing.py).
#pragma once

#include "loops/lanes.h"

namespace gs::GS_TARGET {

// A loop is a function of the memo, which reads its key and `count` and writes `results`, and of
// the factor by which it scales all that it scatters.
template <class T, int kKeys, int kResults>
class Memo {
 public:
  Vec<T> results[kResults > 0 ? kResults : 1];
  // The live lanes, of which there are none before the first run.
  int count = 0;

  GS_INLINE Vec<T> real_at(int i) const { return key_[i]; }
  GS_INLINE Mask<T> bool_at(int i) const { return key_[i] != 0; }
  GS_INLINE int64_t int_at(int i) const { return ((Part)key_[i].lanes)[0]; }

  template <class Loop, class... Values>
  GS_INLINE void run(const Loop& loop, bool scatters, int live, Values... values) {
    const Vec<T> next[] = {as_real(values)...};
    if (live == count && __builtin_memcmp(next, key_, sizeof(key_)) == 0) {
      owed_ += scatters;
      return;
    }
    catch_up(loop);
    __builtin_memcpy(key_, next, sizeof(key_));
    count = live;
    call(loop, 1);
  }

  // Scatters for all the runs that were skipped.
  template <class Loop>
  GS_INLINE void catch_up(const Loop& loop) {
    if (owed_ > 0) call(loop, owed_);
    owed_ = 0;
  }

 private:
  static GS_INLINE Vec<T> as_real(Vec<T> values) { return values; }
  static GS_INLINE Vec<T> as_real(Mask<T> truths) { return select(truths, Vec<T>(1), Vec<T>(0)); }
  static GS_INLINE Vec<T> as_real(int64_t value) {
    return (typename Vec<T>::Lanes)(Part{} + value);
  }

  template <class Loop>
  __attribute__((noinline)) void call(const Loop loop, T times) {
    loop(*this, Vec<T>(times));
  }

  Vec<T> key_[kKeys];
  int64_t owed_ = 0;
};

}  // namespace gs::GS_TARGET
