// Blocks, threads and memory, as the code for a user's CUDA kernel has them on the CPU.
#pragma once

#include <string.h>

#include <new>

#include "loops/gangs/functions.h"
#include "loops/gangs/sums.h"
#include "loops/gangs/windows.h"

#define GS_KERNEL(launch)                                                               \
  static void run_blocks(const Launch& launch);                                         \
  extern "C" __attribute__((visibility("default"))) void kernel(const Launch& launch) { \
    try {                                                                               \
      run_blocks(launch);                                                               \
    } catch (const ThreadError& error) {                                                \
      *launch.error = error;                                                            \
    }                                                                                   \
  }                                                                                     \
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

}  // namespace gs::threads
