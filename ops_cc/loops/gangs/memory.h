// Arrays and the tape, as a gang reaches them.
//
// Whether the lanes share one element, take neighbouring ones or lie apart is found as it runs.
// Only the first two ways are inlined.
#pragma once

#include "loops/gangs/indices.h"

namespace gs::threads {

template <class T>
using Widest = std::conditional_t<kIsReal<T>, double, long long>;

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

  template <class Offset>
  GS_INLINE Gang<T> load(int64_t base, Gang<Offset> offsets, Visit visit) const {
    if constexpr (kFillsLanes) {
      if (is_run(base, offsets, visit.active, size))
        return Gang<T>::read(data + (base + offsets[0]));
    }
    if (is_one_element(offsets, visit.active)) return load(base + offsets[0], visit);
    return gather(*this, base, offsets, visit);
  }

  GS_INLINE void store(int64_t index, Gang<T> values, Visit visit) const {
    check(index, size, visit);
    data[index] = values[__builtin_ctz(visit.active.bits)];
  }

  template <class Offset>
  GS_INLINE void store(int64_t base, Gang<Offset> offsets, Gang<T> values, Visit visit) const {
    if constexpr (kFillsLanes) {
      if (all(visit.active) && is_run(base, offsets, true, size)) {
        return values.write(data + (base + offsets[0]));
      }
    }
    scatter(*this, base, offsets, values, visit);
  }

  GS_INLINE void add(int64_t index, Gang<T> values, Visit visit) const {
    check(index, size, visit);
    data[index] += sum(where_active(values, visit.active));
  }

  template <class Offset>
  GS_INLINE void add(int64_t base, Gang<Offset> offsets, Gang<T> values, Visit visit) const {
    const int64_t first = base + offsets[0];
    if (all(visit.active) && is_run(base, offsets, true, size)) {
      return (Gang<T>::read(data + first) + values).write(data + first);
    }
    if (is_one_element(offsets, visit.active)) return add(first, values, visit);
    scatter_add(*this, base, offsets, values, visit);
  }
};

template <class Stored, class Offset, class T = std::remove_const_t<Stored>>
GS_SHARED_CODE Gang<T> gather(Direct<Stored> array, int64_t base, Gang<Offset> offsets,
                              Visit visit) {
  return gathered<T>(base, offsets, array.size, visit,
                     [&](int, int64_t i) { return array.data[i]; });
}

template <class T, class Offset>
GS_SHARED_CODE void scatter(Direct<T> array, int64_t base, Gang<Offset> offsets, Gang<T> values,
                            Visit visit) {
  const Spilled<T> value(values);
  each_index(base, offsets, array.size, visit,
             [&](int lane, int64_t i) { array.data[i] = value[lane]; });
}

template <class T, class Offset>
GS_SHARED_CODE void scatter_add(Direct<T> array, int64_t base, Gang<Offset> offsets, Gang<T> values,
                                Visit visit) {
  const Spilled<T> value(values);
  each_index(base, offsets, array.size, visit,
             [&](int lane, int64_t i) { array.data[i] += value[lane]; });
}

// An array that each thread has to itself.
template <class T, int kLength>
struct Local {
  Gang<T> rows[kLength + (kLength == 0)];

  GS_INLINE Gang<T> load(int64_t index, Visit visit) const {
    check(index, kLength, visit);
    return rows[index];
  }

  template <class Offset>
  __attribute__((noinline)) Gang<T> load(int64_t base, Gang<Offset> offsets, Visit visit) const {
    if (is_one_element(offsets, visit.active)) return load(base + offsets[0], visit);
    return gathered<T>(base, offsets, kLength, visit,
                       [&](int lane, int64_t i) { return rows[i][lane]; });
  }

  GS_INLINE void store(int64_t index, Gang<T> values, Visit visit) {
    check(index, kLength, visit);
    const bool is_whole = __builtin_constant_p(visit.active.bits) && all(visit.active);
    rows[index] = is_whole ? values : select(visit.active, values, rows[index]);
  }

  template <class Offset>
  __attribute__((noinline)) void store(int64_t base, Gang<Offset> offsets, Gang<T> values,
                                       Visit visit) {
    while (any(visit.active)) {
      const Offset offset = offsets[__builtin_ctz(visit.active.bits)];
      store(base + offset, values, {visit.active && offsets == offset, visit.site});
      visit.active = visit.active && offsets != offset;
    }
  }

  GS_INLINE void add(int64_t index, Gang<T> values, Visit visit) {
    store(index, load(index, visit) + values, visit);
  }

  template <class Offset>
  GS_INLINE void add(int64_t base, Gang<Offset> offsets, Gang<T> values, Visit visit) {
    store(base, offsets, load(base, offsets, visit) + values, visit);
  }
};

// A gang has one tape, since it comes back through each statement with the threads that it went in
// with (see _compiler/loops/reverse.py). It takes a Gang, or a value that all of them share.
class Tape {
 public:
  GS_INLINE Tape(const Launch& launch, int gang, int64_t used)
      : start_(reinterpret_cast<char*>(launch.tape + gang * launch.tape_size * kGang)),
        end_(start_ + launch.tape_size * kGang * sizeof(*launch.tape)),
        top_(start_ + used) {}

  GS_INLINE int64_t used() const { return top_ - start_; }

  template <class Value>
  GS_INLINE void push(Value value) {
    if (!GS_LIKELY(top_ + sizeof(Value) <= end_)) fail(ThreadError::kTapeFull, 0, 0, 0);
    __builtin_memcpy(top_, &value, sizeof(Value));
    top_ += sizeof(Value);
  }

  // Only a kernel with a race can take another way back, and so pop more than it pushed.
  template <class Value>
  GS_INLINE Value pop() {
    top_ = GS_LIKELY(top_ >= start_ + sizeof(Value)) ? top_ - sizeof(Value) : start_;
    Value value;
    __builtin_memcpy(&value, top_, sizeof(Value));
    return value;
  }

 private:
  char *start_, *end_, *top_;
};

}  // namespace gs::threads
