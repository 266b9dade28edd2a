// Accesses that must stay whole while other tasks reach the same element.
#pragma once

#include "loops/gangs/sums.h"

namespace gs::threads {

enum class Update { kAdd, kMax, kMin, kAnd, kOr, kXor, kExchange, kCompareExchange };

template <class T>
GS_INLINE T updated(T old, Update how, T value, T expected) {
  switch (how) {
    case Update::kAdd:
      return wrapping_add(old, value);
    case Update::kMax:
      return old > value ? old : value;
    case Update::kMin:
      return old < value ? old : value;
    case Update::kAnd:
      return old & value;
    case Update::kOr:
      return old | value;
    case Update::kXor:
      return old ^ value;
    case Update::kExchange:
      return value;
    default:
      return old == expected ? value : old;
  }
}

// Gives the old values. The array may hold them with another sign.
template <class Stored, class Offset, class T>
GS_SHARED_CODE Gang<T> update(Direct<Stored> array, int64_t base, Gang<Offset> offsets, Update how,
                              Gang<T> values, Gang<T> expected, Visit visit) {
  const Spilled<T> value(values), awaited(expected);
  T olds[kGang] = {};
  one_by_one(base, offsets, array.size, visit, [&](int lane, int64_t i) {
    Stored old = __atomic_load_n(array.data + i, __ATOMIC_RELAXED), next;
    do {
      next = updated<T>(old, how, value[lane], awaited[lane]);
    } while (next != old && !__atomic_compare_exchange_n(array.data + i, &old, next, true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    olds[lane] = old;
  });
  return Gang<T>::read(olds);
}

// Guards a run of neighbouring elements, so that a whole gang pays for one atomic instruction.
class RunLock {
 public:
  static constexpr int kShift = 10;

  GS_INLINE explicit RunLock(bool is_needed) : is_needed_(is_needed) {}
  RunLock(const RunLock&) = delete;
  GS_INLINE ~RunLock() { release(); }

  // Lets go of any other run.
  GS_INLINE void hold(int64_t index) {
    if (!is_needed_) return;
    bool* const flag = &flags_[(index >> kShift) % kFlags].is_set;
    if (flag == held_) return;
    release();
    while (__atomic_exchange_n(flag, true, __ATOMIC_ACQUIRE)) continue;
    held_ = flag;
  }

 private:
  struct alignas(64) Flag {
    bool is_set;
  };

  GS_INLINE void release() {
    if (held_) __atomic_store_n(held_, false, __ATOMIC_RELEASE);
  }

  static constexpr unsigned long long kFlags = 509;
  static inline Flag flags_[kFlags];
  bool is_needed_;
  bool* held_ = nullptr;
};

template <class T>
GS_INLINE T emptied(const Direct<T>& array, int64_t index) {
  const T value = array.data[index];
  array.data[index] = 0;
  return value;
}

template <class T>
GS_INLINE T emptied(const Paged<T>& array, int64_t index) {
  const T value = emptied(Direct<T>{array.data, array.size}, index);
  if (!array.page(index)) return value;
  return value + emptied(Direct<Widest<T>>{array.page(index), 0}, array.place(index));
}

// Gives the elements and leaves zeros. Of several threads with one index, only one gets its
// element.
template <template <class> class Array, class T, class Offset>
GS_SHARED_CODE Gang<T> take(const Array<T>& array, int64_t base, Gang<Offset> offsets,
                            bool is_global, Visit visit) {
  RunLock lock(is_global);
  if constexpr (std::is_same_v<Array<T>, Direct<T>>) {
    const int64_t first = base + offsets[0], last = first + kGang - 1;
    if (is_run(base, offsets, visit.active, array.size) &&
        (!is_global || (all(visit.active) && (first ^ last) >> RunLock::kShift == 0))) {
      lock.hold(first);
      const Gang<T> values = Gang<T>::read(array.data + first);
      where_active(values, !visit.active).write(array.data + first);
      return values;
    }
  }
  T values[kGang] = {};
  one_by_one(base, offsets, array.size, visit, [&](int lane, int64_t i) {
    lock.hold(i);
    values[lane] = emptied(array, i);
  });
  return Gang<T>::read(values);
}

}  // namespace gs::threads
