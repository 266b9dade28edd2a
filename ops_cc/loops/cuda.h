// Threads and memory, as generated CUDA uses them.
#pragma once

#include "loops/common.h"
#include "loops/teams.h"
#include "math/half.h"

#define GS_NEST(name) GS_ENTRY(name, Frame::kThreads, Frame, frame)

// So many values for each step of a tile. All threads of a block share them.
#ifdef __CUDACC__
#define GS_TILE(name, values) __shared__ Real name[values][kTileSteps]
#else
#define GS_TILE(name, values) auto& name = emulator::shared<Real[values][kTileSteps]>(__LINE__)
#endif

namespace gs::GS_TARGET {

// Each thread of a block fetches one step of a tile.
inline constexpr int kTileSteps = Frame::kThreads;

template <class T>
struct Types {
  using Real = T;
  using Int = int64_t;
  using Bool = bool;
};

// One segment of one item, which a team takes.
struct Work {
  int64_t item, segment;
  // False for a team past the end of a row, which only helps to fill the tiles.
  bool is_live;
};

// Which of the two changes from one team to the next.
enum class Neighbours { kItems, kSegments };

template <Neighbours kNeighbours, class Visit>
GS_ON_DEVICE void for_each_work(const Frame& frame, const Team& team, Visit visit) {
  const int teams = Frame::kThreads / team.size;
  const int64_t count = frame.items * frame.segments;
  for (int64_t i = int64_t{blockIdx.x} * teams + int(threadIdx.x) / team.size; i < count;
       i += int64_t{gridDim.x} * teams) {
    visit(frame.segments == 1                 ? Work{i, 0, true}
          : kNeighbours == Neighbours::kItems ? Work{i % frame.items, i / frame.items, true}
                                              : Work{i / frame.segments, i % frame.segments, true});
  }
}

// The teams of a block take the same segment of items from one row, whose length is given.
template <class Visit>
GS_ON_DEVICE void for_each_tiled_work(const Frame& frame, const Team& team, int64_t row,
                                      Visit visit) {
  const int teams = Frame::kThreads / team.size;
  const int64_t pieces = (row + teams - 1) / teams;
  const int64_t count = frame.items / row * frame.segments * pieces;
  for (int64_t block = blockIdx.x; block < count; block += gridDim.x) {
    const int64_t place = block % pieces * teams + int(threadIdx.x) / team.size;
    const int64_t rest = block / pieces;
    visit(Work{rest / frame.segments * row + lesser(place, row - 1), rest % frame.segments,
               place < row});
  }
}

template <class V, class Stored>
__device__ V load(const Stored* from, int64_t at) {
  return static_cast<V>(from[at]);
}

template <class Stored, class V>
__device__ void store(Stored* to, int64_t at, V value) {
  to[at] = static_cast<Stored>(value);
}

// The copy that this thread scatters to. A warp shares one, unless its threads would all meet.
template <class T>
__device__ T* own_copy(const Frame& frame, T* first, int64_t elements) {
  const int64_t thread = int64_t{blockIdx.x} * Frame::kThreads + threadIdx.x;
  const int64_t number = elements < kWarp ? thread : thread / kWarp;
  return first + (number & (atomic_copies(frame, elements) - 1)) * elements;
}

template <class T>
__device__ void accumulate(T* to, int64_t at, T value) {
  if (value != 0) atomicAdd(to + at, value);
}

template <class T>
__device__ void update(T* to, int64_t at, T value) {
  atomicAdd(to + at, value);
}

template <class T>
__device__ T to_real(int64_t value) {
  return static_cast<T>(value);
}

template <class T>
__device__ void check(Fault* fault, int64_t index, int64_t size) {
  if (IsIndex::value(index, size) || atomicAdd(&fault->found, 1ull) != 0) return;
  fault->index = index;
  fault->size = size;
}

__device__ inline void signal(int& flag, bool condition) {
  if (condition) flag = 1;
}

// The k best of the values that it is offered, best first. NaN is best of all, and the lower index
// wins a tie.
template <class V, int k, bool kLargest>
struct Selection {
  static constexpr int64_t kVacant = -1;

  V values[k] = {};
  int64_t places[k];

  __device__ Selection() {
    for (int64_t& place : places) place = kVacant;
  }

  // Indices must grow from one offer to the next.
  GS_ON_DEVICE void offer(V value, int64_t index) {
    const V worst = values[k - 1];
    if (places[k - 1] == kVacant || !(kLargest ? value <= worst : value >= worst)) {
      insert(value, index);
    }
  }

  // Every thread gets the best of the whole team.
  GS_ON_DEVICE void merge(const Team& team) {
    for (int distance = team.size / 2; distance > 0; distance /= 2) {
      const Selection own = *this;
      for (int rank = 0; rank < k; ++rank) {
        const V value = team.partners(own.values[rank], distance);
        const int64_t index = team.partners(own.places[rank], distance);
        if (index != kVacant) insert(value, index);
      }
    }
  }

 private:
  GS_ON_DEVICE bool beats(V value, int64_t index, int rank) const {
    const V held = values[rank];
    if (places[rank] == kVacant) return true;
    if (value == held || (value != value && held != held)) return index < places[rank];
    return value != value || (kLargest ? value > held : value < held);
  }

  // From the last place up, each takes its neighbour's entry if the value beats that too.
  GS_ON_DEVICE void insert(V value, int64_t index) {
    bool here = beats(value, index, k - 1);
    for (int rank = k - 1; rank >= 0; --rank) {
      const int higher = rank > 0 ? rank - 1 : 0;
      const bool above = rank > 0 && beats(value, index, higher);
      values[rank] = above ? values[higher] : here ? value : values[rank];
      places[rank] = above ? places[higher] : here ? index : places[rank];
      here = above;
    }
  }
};

__device__ inline int64_t index_of(int64_t place) { return place < 0 ? 0 : place; }

}  // namespace gs::GS_TARGET
