// A gang's claims in the check for races.
#pragma once

#include "loops/gangs/memory.h"
#include "loops/races.h"

namespace gs::threads {

// `ways` is one Way for all, or the values that they store.
template <class Offset, class Ways>
__attribute__((noinline)) void claim(const Launch& launch, Claim claim, int gang,
                                     Direct<long long> notes, int64_t base, Gang<Offset> offsets,
                                     Ways ways, Visit visit) {
  using Note = Claim::Note;
  constexpr bool kIsOneWay = std::is_same_v<Ways, Way>;
  if (kIsOneWay && is_one_element(offsets, visit.active)) {
    // Whoever comes next differs from one of the first two.
    const unsigned others = visit.active.bits & (visit.active.bits - 1);
    visit.active.bits ^= others & (others - 1);
  }
  const auto swap = [&](Note* note, Note old, Note next) {
    const Note found = __atomic_load_n(note, __ATOMIC_RELAXED);
    if (found != old) return found;
    if (claim.is_in_shared_memory) return *note = next, old;
    return __sync_val_compare_and_swap(note, old, next);
  };
  one_by_one(base, offsets, notes.size, visit, [&](int lane, int64_t i) {
    const int thread = gang * kGang + lane;
    Note own;
    if constexpr (kIsOneWay) {
      own = claim.note_of(thread, ways);
    } else {
      own = claim.note_of(thread, storing(launch, ways[lane]));
    }
    if (claim.races(launch, reinterpret_cast<Note*>(notes.data + i), i, own, swap)) {
      throw claim.race(i, visit.site, thread, own);
    }
  });
}

}  // namespace gs::threads
