// Finds two threads that touch one element with no barrier between them, unless both only load it,
// both use atomics, or both store the same value. The verdict does not depend on their order.
//
// Each element has a note of one word, which starts as 0:
//
//     the way in which it was touched (26 bits) | the interval or block (27) | the thread (11)
#pragma once

#include "loops/threads.h"

namespace gs::threads {

// Only one way can be shared. Each stored value has its own, above these. kStore is shared by none,
// and also stands for any mixture.
enum class Way : unsigned { kLoad = 1, kAtomic, kStore };

// Who can race: the threads of a block between two barriers, all threads, or all blocks.
enum class Scope { kInterval, kThreads, kBlocks };

template <class T>
GS_EITHER_DEVICE Way storing(const Launch& launch, T value) {
  if (!launch.compares_stores) return Way::kStore;
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof(T));
  return Way((bits ^ bits >> 32) * 0x9e3779b97f4a7c15ull >> 39 | 1 << 25);
}

struct Claim {
  using Note = unsigned long long;
  static constexpr Note kRace = 0;

  // The number of the array of notes.
  int notes;
  Scope scope;
  bool is_in_shared_memory;
  int64_t block, interval;

  GS_EITHER_DEVICE Note note_of(int64_t thread, Way way) const {
    const Note era = scope == Scope::kInterval ? interval : block;
    return Note(way) << kWayShift | (era << kEraShift & kEra) |
           (scope == Scope::kBlocks ? 0 : thread);
  }

  GS_EITHER_DEVICE Note merged(Note old, Note own) const {
    constexpr Note kUnshared = Note(Way::kStore) << kWayShift;
    const Note differences = old ^ own;
    if (old == 0 || (scope == Scope::kInterval && (differences & kEra))) return own;
    if (!(differences & ~kWay)) return differences ? kUnshared | (own & ~kWay) : own;
    return (differences & kWay) || (own & kWay) == kUnshared ? kRace : old | kSeveral;
  }

  // Whether it races. swap(note, old, next) sets a note that is still `old`, and gives what it was.
  template <class Swap>
  GS_EITHER_DEVICE bool races(const Launch& launch, Note* note, int64_t index, Note own,
                              Swap swap) const {
    // A note has no room for the source's line, so a second run seeks the other half of a race.
    if (const ThreadError::Touch& half = launch.half_of_race; half.note) {
      const bool is_same_memory = !is_in_shared_memory || half.block == block;
      return half.notes == notes && half.index == index && is_same_memory &&
             merged(half.note, own) == kRace;
    }
    // Most are untouched, and a wrong guess costs no more than a look.
    for (Note old = 0, next = own; next != old; next = merged(old, own)) {
      if (next == kRace) return true;
      const Note found = swap(note, old, next);
      if (found == old) break;
      old = found;
    }
    return false;
  }

  GS_EITHER_DEVICE ThreadError race(int64_t index, int site, int64_t thread, Note own) const {
    return {1, ThreadError::kRace, site, index, 0, {notes, index, block, thread, own}};
  }

 private:
  static constexpr int kEraShift = 11, kWayShift = 38;
  static constexpr Note kWay = ~Note{0} << kWayShift, kEra = ~kWay >> kEraShift << kEraShift;
  // A thread that is none.
  static constexpr Note kSeveral = Launch::kWideBlock;
};

}  // namespace gs::threads
