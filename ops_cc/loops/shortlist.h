// The second pass of a shared search (see _compiler/schedule/searches.py).
#pragma once

#include "loops/cpu.h"

namespace gs::GS_TARGET {

// A Selection for one row, whose candidates lie along the lanes.
template <class T, int k, bool kLargest>
class Shortlist {
  using V = Vec<T>;

 public:
  static constexpr int kChunks = 32;

  int64_t places[k] = {};

  // `values(first, count)` gives the candidates from `first` on.
  template <class Values>
  GS_INLINE void search(const T* extremes, int64_t chunk_length, int64_t size, Values values) {
    const int count = static_cast<uint32_t>(size - 1) / static_cast<uint32_t>(chunk_length) + 1;
    V keys[kVectors];
    for (int i = 0; i < kVectors; ++i) {
      const int present = lanes_within<T>(count, i);
      keys[i] = live(key_of(V::load(extremes + i * kLanes<T>, present)), present, V(GS_INFINITY));
    }
    const V bar = kth_least(keys);
    uint64_t chunks = 0;
    for (int i = 0; i < kVectors; ++i)
      chunks |= uint64_t{lane_bits(!(keys[i] > bar))} << i * kLanes<T>;

    for (chunks &= (uint64_t{1} << count) - 1; chunks; chunks &= chunks - 1) {
      const int chunk = __builtin_ctzll(chunks);
      if (!beats(key_of(extremes[chunk]), k - 1)) continue;
      const int64_t end = lesser(size, (chunk + 1) * chunk_length);
      for (int64_t first = chunk * chunk_length; first < end; first += kSpan) {
        visit(first, lesser(kSpan, end - first), bar, values);
      }
    }
  }

 private:
  static constexpr int kVectors = kChunks / kLanes<T>, kSpan = 64;

  // The least is the best.
  template <class Value>
  static GS_INLINE Value key_of(Value value) {
    return kLargest ? -value : value;
  }

  // At least k candidates are no worse than this. Equal keys count once, and NaNs not at all.
  static GS_INLINE V kth_least(const V (&keys)[kVectors]) {
    V bar = -GS_INFINITY;
    for (int round = 0; round < k; ++round) {
      V least = GS_INFINITY;
      for (int i = 0; i < kVectors; ++i)
        least = at_most(least, select(keys[i] > bar, keys[i], least));
      bar = across_lanes<Least>(least);
    }
    return bar;
  }

  struct Least {
    static GS_INLINE V value(V a, V b) { return at_most(a, b); }
  };

  // Few candidates pass the bar, so they are noted in bits, and no branch waits for them.
  template <class Values>
  GS_INLINE void visit(int64_t first, int count, V bar, Values values) {
    T keys[kSpan];
    uint64_t passed = 0;
    for (int at = 0; at < count; at += kLanes<T>) {
      const V key = key_of(values(first + at, lesser(kLanes<T>, count - at)));
      key.store(keys + at);
      passed |= uint64_t{lane_bits(!(key > bar))} << at;
    }
    for (passed &= ~uint64_t{0} >> (kSpan - count); passed; passed &= passed - 1) {
      insert(keys[__builtin_ctzll(passed)], first + __builtin_ctzll(passed));
    }
  }

  // As in a Selection, NaN is best of all, and the earlier candidate wins a tie.
  GS_INLINE bool beats(T key, int rank) const {
    return rank >= filled_ || (keys_[rank] == keys_[rank] && !(key >= keys_[rank]));
  }

  GS_INLINE void insert(T key, int64_t place) {
    for (int rank = k - 1; rank >= 0 && beats(key, rank); --rank) {
      if (rank + 1 < k) keys_[rank + 1] = keys_[rank], places[rank + 1] = places[rank];
      keys_[rank] = key, places[rank] = place;
    }
    filled_ += filled_ < k;
  }

  T keys_[k] = {};
  int filled_ = 0;
};

GS_INLINE int64_t index_of(int64_t place) { return place; }

}  // namespace gs::GS_TARGET
