// Finds two threads that touch one element with no barrier between them, unless both only read it
// or both only add to it. Blocks run one after another, and no barrier stands between two of them.
#pragma once

#include <initializer_list>

#include "loops/threads_cpu.h"

namespace gs::threads {

enum Way { kRead, kWrite, kAdd };

// Ticks at each block and each barrier. 0 stands for never.
struct Clock {
  int64_t block = 0, block_began = 0, now = 0;

  void begin_block(int64_t number) { block = number, block_began = ++now; }
  void pass_barrier() { ++now; }
};

class History {
 public:
  History(const Clock& clock, int64_t length, bool is_shared)
      : clock_(clock), length_(length), is_shared_(is_shared), touches_(length) {}

  __attribute__((noinline)) void note(Way way, Gang<long long> index, int gang, Visit visit) {
    one_by_one(0, index, length_, visit,
               [&](int lane, int64_t i) { note(way, i, gang * kGang + lane, visit.site); });
  }

 private:
  void note(Way way, int64_t index, unsigned thread, unsigned site) {
    auto& touches = touches_[index];
    for (const Way earlier : {kWrite, kRead, kAdd}) {
      const Touch& touch = touches[earlier];
      if ((earlier == way && way != kWrite) || !still_counts(touch)) continue;
      const bool is_own = touch.block == clock_.block && touch.first.thread == thread;
      const Visitor other = is_own ? touch.second : touch.first;
      if (is_own && other.thread == thread) continue;
      throw ThreadError{1, ThreadError::kRace,           index,
                        0, {site, clock_.block, thread}, {other.site, touch.block, other.thread}};
    }
    Touch& touch = touches[way];
    const Visitor self{site, thread};
    if (!still_counts(touch)) {
      touch = {clock_.now, clock_.block, self, self};
    } else if (touch.block == clock_.block && touch.first.thread != thread) {
      touch.second = self;
    }
  }

  struct Visitor {
    unsigned site : 22, thread : 10;
  };

  // Two threads are enough: whoever comes next differs from one of them.
  struct Touch {
    int64_t time, block;
    Visitor first, second;
  };

  bool still_counts(const Touch& touch) const {
    const bool is_another_blocks = touch.time != 0 && touch.time < clock_.block_began;
    return touch.time == clock_.now || (is_another_blocks && !is_shared_);
  }

  const Clock& clock_;
  int64_t length_;
  bool is_shared_;
  Storage<Touch[3]> touches_;
};

}  // namespace gs::threads
