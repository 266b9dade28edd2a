// Finds two threads that touch one element with no barrier between them, unless both only read it,
// both use atomics, or the second stores what the first has stored. Blocks run one after another,
// and no barrier stands between two of them. What they write stays in notes, so no buffer changes.
#pragma once

#include <stdlib.h>

#include <initializer_list>

#include "loops/threads_cpu.h"

#define GS_COLD static __attribute__((cold, noinline))

namespace gs::threads {

enum Way { kRead, kWrite, kAtomic };

// Ticks at each block and each barrier. 0 stands for never.
class Clock {
 public:
  explicit Clock(const Launch& launch) : launch_(launch), poll_(launch.watch) {}

  // A sample has the first block, its neighbours along each axis, and a few others.
  template <class Block>
  void each_block(Block run) {
    const Extent grid = launch_.grid;
    if (!is_sample()) {
      for (int64_t number = 0; number < grid.size(); ++number) watch(number, run);
      return;
    }
    const int64_t row = grid.x, layer = row * grid.y, end = grid.size();
    int64_t latest = -1;
    for (const int64_t number : {int64_t{0}, int64_t{1}, row, layer, end / 2, end - 1}) {
      if (latest < number && number < end) watch(latest = number, run);
    }
  }

  void pass_barrier() { ++now; }

  // A sample leaves a block once that has had its share of the work.
  void spend(int64_t work) {
    if (is_sample() && (spent_ += work) > kWorkOfABlock) throw Enough{};
  }

  int64_t block = 0, block_began = 0, now = 0;
  int gang = 0;

 private:
  static constexpr int64_t kWorkOfABlock = 1 << 18;
  struct Enough {};

  bool is_sample() const { return launch_.race_check == RaceCheck::kSample; }

  template <class Block>
  __attribute__((noinline)) void watch(int64_t number, Block& run) {
    poll_.tick();
    block = number, block_began = ++now, spent_ = 0;
    try {
      run(launch_.grid.place(number));
    } catch (Enough) {
    }
  }

  const Launch& launch_;
  InterruptPoll poll_;
  int64_t spent_ = 0;
};

// Who has touched each element of an array, and what it holds.
class History {
 public:
  History(Clock& clock, int64_t length, bool is_shared)
      : clock_(clock), is_shared_(is_shared), page_count_(length / kPage + 1) {}
  History(const History&) = delete;
  ~History() {
    for (int64_t page = 0; pages_ && page < page_count_; ++page) free(pages_[page]);
    free(pages_);
  }

  // `value` comes in as the element's first value, and leaves as its present one.
  void read(int64_t index, int lane, int site, uint64_t& value) {
    note(kRead, index, lane, site);
    recall(index, value);
  }

  void recall(int64_t index, uint64_t& value) {
    const Element& element = at(index);
    if (element.changed >= (is_shared_ ? clock_.block_began : 1)) value = element.value;
  }

  void change(Way way, int64_t index, int lane, int site, uint64_t value) {
    Element& element = at(index);
    const bool repeats = still_counts(element.touches[kWrite]) && element.value == value;
    if (way == kWrite && repeats) return clock_.spend(1);
    note(way, index, lane, site);
    element.value = value, element.changed = clock_.now;
  }

 private:
  static constexpr int64_t kPage = 16;

  struct Visitor {
    unsigned site : 22, thread : 10;
  };

  // Two threads are enough: whoever comes next differs from one of them.
  struct Touch {
    int64_t time, block;
    Visitor first, second;
  };

  struct Element {
    Touch touches[3];
    int64_t changed;
    uint64_t value;
  };

  template <class T>
  static T* zeros(int64_t count) {
    if (void* const memory = calloc(count, sizeof(T))) return static_cast<T*>(memory);
    throw std::bad_alloc();
  }

  Element& at(int64_t index) {
    if (!pages_) pages_ = zeros<Element*>(page_count_);
    Element*& page = pages_[index / kPage];
    if (!page) page = zeros<Element>(kPage), clock_.spend(kPage);
    return page[index % kPage];
  }

  __attribute__((noinline)) void note(Way way, int64_t index, int lane, unsigned site) {
    clock_.spend(1);
    const unsigned thread = clock_.gang * kGang + lane;
    auto& touches = at(index).touches;
    for (const Way earlier : {kWrite, kRead, kAtomic}) {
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

  bool still_counts(const Touch& touch) const {
    const bool is_another_blocks = touch.time != 0 && touch.time < clock_.block_began;
    return touch.time == clock_.now || (is_another_blocks && !is_shared_);
  }

  Clock& clock_;
  bool is_shared_;
  int64_t page_count_;
  Element** pages_ = nullptr;
};

// Stands in for a Direct array. A shared one has no `data`. All goes a lane at a time, which is
// quick to compile.
template <class Stored>
class Watched {
  using T = std::remove_const_t<Stored>;

 public:
  Watched(Clock& clock, const T* data, int64_t size)
      : data_(data), size_(size), history_(clock, size, !data) {}

  T load(int64_t index, Visit visit) {
    return load(index, Gang<int>(0), visit)[__builtin_ctz(visit.active.bits)];
  }

  template <class Offset>
  __attribute__((noinline)) Gang<T> load(int64_t base, Gang<Offset> offsets, Visit visit) {
    return each(base, offsets, visit, [&](int lane, int64_t i, uint64_t& bits) {
      if (!std::is_const_v<Stored>) history_.read(i, lane, visit.site, bits);
    });
  }

  void store(int64_t index, Gang<T> values, Visit visit) {
    store(index, Gang<int>(0), values, visit);
  }
  void add(int64_t index, Gang<T> values, Visit visit) { add(index, Gang<int>(0), values, visit); }

  template <class Offset>
  __attribute__((noinline)) void store(int64_t base, Gang<Offset> offsets, Gang<T> values,
                                       Visit visit) {
    change(kWrite, base, offsets, visit, [&](int lane, T) { return values[lane]; });
  }

  template <class Offset>
  __attribute__((noinline)) void add(int64_t base, Gang<Offset> offsets, Gang<T> values,
                                     Visit visit) {
    change(kAtomic, base, offsets, visit, [&](int lane, T old) { return old + values[lane]; });
  }

  // Gives the old values.
  template <class Offset, class Next>
  Gang<T> change(Way way, int64_t base, Gang<Offset> offsets, Visit visit, Next next) {
    return each(base, offsets, visit, [&](int lane, int64_t i, uint64_t& bits) {
      history_.recall(i, bits);
      history_.change(way, i, lane, visit.site, bits_of(next(lane, value_of(bits))));
    });
  }

 private:
  static uint64_t bits_of(T value) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof(T));
    return bits;
  }
  static T value_of(uint64_t bits) {
    T value;
    memcpy(&value, &bits, sizeof(T));
    return value;
  }

  // Gives what action(lane, index, bits) leaves in the bits of each element's first value.
  template <class Offset, class Action>
  Gang<T> each(int64_t base, Gang<Offset> offsets, Visit visit, Action action) {
    LaneOf<T> values[kGang] = {};
    one_by_one(base, offsets, size_, visit, [&](int lane, int64_t i) {
      uint64_t bits = data_ ? bits_of(data_[i]) : 0;
      action(lane, i, bits);
      values[lane] = value_of(bits);
    });
    return converted<T>(Gang<LaneOf<T>>::read(values));
  }

  const T* data_;
  int64_t size_;
  History history_;
};

template <class Stored, class Offset, class T>
Gang<T> update(Watched<Stored>& array, int64_t base, Gang<Offset> offsets, Update how,
               Gang<T> values, Gang<T> expected, Visit visit) {
  return converted<T>(array.change(kAtomic, base, offsets, visit, [&](int lane, Stored old) {
    return updated<T>(old, how, values[lane], expected[lane]);
  }));
}

}  // namespace gs::threads
