// Blocks, threads and memory, as the code for a user's CUDA kernel has them on the CPU.
#pragma once

#include <string.h>

#include <new>

#include "loops/gangs/atomics.h"
#include "loops/gangs/claims.h"
#include "loops/gangs/functions.h"
#include "loops/gangs/sum_windows.h"
#include "loops/gangs/windows.h"

#define GS_KERNEL(entry, launch)                                                       \
  static void run_blocks(const Launch& launch);                                        \
  extern "C" __attribute__((visibility("default"))) void entry(const Launch& launch) { \
    try {                                                                              \
      run_blocks(launch);                                                              \
    } catch (const ThreadError& error) {                                               \
      *launch.error = error;                                                           \
    }                                                                                  \
  }                                                                                    \
  static void run_blocks(const Launch& launch)

#define GS_REQUIRE(condition, site, value) \
  if (!GS_LIKELY(condition)) fail(ThreadError::kUnmet, site, value, 0)

#define GS_EACH_BLOCK                                                         \
  for (int64_t block = launch.first_block; block < launch.end_block; ++block) \
    if (const Extent blockIdx = gridDim.place(block); poll.tick(), true)

#define GS_EACH_GANG                                  \
  for (int gang = 0; gang < gangs.count; ++gang)      \
    if (const Members& threadIdx = gangs[gang]; true) \
      if (const Mask active = threadIdx.exist; true)

// The value that these statements return.
#define GS_WITH(...) [&]() __attribute__((always_inline)) { __VA_ARGS__ }()

namespace gs::threads {

struct SharedMemory : Carver {
  const Launch& launch;

  explicit SharedMemory(const Launch& launch) : Carver(launch.shared), launch(launch) {}
  void clear() const { memset(launch.shared, 0, launch.shared_size); }
};

// An array that starts as zeros.
template <class T>
class Storage {
 public:
  explicit Storage(int64_t length)
      : bytes_(length * sizeof(T)), items_(static_cast<T*>(operator new(bytes_, kAlignment))) {
    clear();
  }
  Storage(const Storage&) = delete;
  ~Storage() { operator delete(items_, kAlignment); }

  GS_INLINE T& operator[](int64_t i) const { return items_[i]; }
  void clear() const { memset(static_cast<void*>(items_), 0, bytes_); }

 private:
  static constexpr std::align_val_t kAlignment{alignof(Gang<float>)};

  size_t bytes_;
  T* items_;
};

// Owns what a LaneSums points to. That is a value, so that its pointers can stay in registers.
template <class T>
struct LaneSumsMemory {
  const Storage<typename LaneSums<T>::Part> sums;
  const Storage<short> is_open;

  explicit LaneSumsMemory(int64_t size) : sums(size + kGang), is_open(size) {}
  GS_INLINE LaneSums<T> of(Direct<T> array) const { return {array, &sums[0], &is_open[0]}; }
};

// The threads of one gang. A block's last gang may have fewer than there are lanes.
struct Members {
  Gang<unsigned> x, y, z;
  Mask exist;
};

struct Gangs : Storage<Members> {
  int count;

  explicit Gangs(Extent block) : Storage(count_for(block)), count(count_for(block)) {
    for (int gang = 0; gang < count; ++gang) {
      const Gang<unsigned> thread = Gang<unsigned>::lane_numbers() + gang * kGang;
      const Gang<unsigned> row = safe_divide<unsigned>(thread, Gang<unsigned>(block.x));
      const Gang<unsigned> layer = safe_divide<unsigned>(row, Gang<unsigned>(block.y));
      (*this)[gang] = {thread - row * block.x, row - layer * block.y, layer, layer < block.z};
    }
  }

  static int count_for(Extent block) { return (block.size() + kGang - 1) / kGang; }
};

inline constexpr int kWarp = 32, kGangsInWarp = kWarp / kGang;

// A value of each thread of a block, where the others of its warp can reach it.
template <class T>
class Warps {
 public:
  GS_INLINE explicit Warps(const Gangs& gangs) : count_(gangs.count) {
    for (int gang = count_; gang % kGangsInWarp != 0; ++gang) put(gang, 0);
  }

  GS_INLINE void clear() { memset(lanes_, 0, count_ * sizeof(Gang<T>)); }
  GS_INLINE void put(int gang, Gang<T> values) { values.write(lanes_ + gang * kGang); }

  // What lane `own ^ distance` has.
  GS_INLINE Gang<T> get(int gang, int distance) const {
    const T* const other = lanes_ + (gang ^ (distance & (kWarp - 1)) / kGang) * kGang;
    const int within = distance & (kGang - 1);
    if (within == 0) return Gang<T>::read(other);
    return Gang<T>::of(GS_LANE(lane) { return other[lane ^ within]; });
  }

  __attribute__((noinline)) Gang<T> get(int gang, Gang<int> distances) const {
    const Spilled<int> from(partners(gang, distances));
    return Gang<T>::of(GS_LANE(lane) { return lanes_[from[lane]]; });
  }

  // Adds to what lane `own ^ distance` has.
  __attribute__((noinline)) void send(int gang, Gang<T> values, Gang<int> distances) {
    const Direct<T> array{lanes_, Launch::kWideBlock};
    array.add(0, partners(gang, distances), values, {true, 0});
  }

 private:
  static GS_INLINE Gang<int> partners(int gang, Gang<int> distances) {
    return (Gang<int>::lane_numbers() + gang * kGang) ^ (distances & (kWarp - 1));
  }

  alignas(Gang<T>) T lanes_[Launch::kWideBlock];
  int count_;
};

struct Ballots {
  unsigned bits[Launch::kWideBlock / kWarp] = {};

  GS_INLINE void put(int gang, Mask votes) {
    bits[gang / kGangsInWarp] |= votes.bits << gang % kGangsInWarp * kGang;
  }
  GS_INLINE unsigned get(int gang) const { return bits[gang / kGangsInWarp]; }
};

}  // namespace gs::threads
