// Blocks, threads and memory, as the code for a user's CUDA kernel has them on the CPU.
#pragma once

#include <stdlib.h>
#include <string.h>

#include <new>
#include <type_traits>

#include "loops/threads.h"

#define GS_KERNEL(launch) \
  extern "C" __attribute__((visibility("default"))) void kernel(const Launch& launch)

#define GS_EACH_BLOCK                                                         \
  for (int64_t block = launch.first_block; block < launch.end_block; ++block) \
    if (const Extent blockIdx = gridDim.place(block); true)

#define GS_EACH_THREAD                                        \
  for (unsigned thread = 0, z = 0; z < blockDim.z; ++z)       \
    for (unsigned y = 0; y < blockDim.y; ++y)                 \
      for (unsigned x = 0; x < blockDim.x; ++x, ++thread)     \
        if (const Extent threadIdx{x, y, z}; true)

namespace gs::threads {

__attribute__((cold, noinline)) inline void fail(const Launch& launch, Mishap::Kind kind,
                                                 int64_t site, int64_t index, int64_t size) {
  *launch.mishap = {1, kind, index, size, {site, 0, 0}, {}};
}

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
      : length_(length), items_(static_cast<T*>(calloc(length + 1, sizeof(T)))) {
    if (!items_) throw std::bad_alloc();
  }
  Storage(const Storage&) = delete;
  ~Storage() { free(items_); }

  GS_THREAD_INLINE T& operator[](int64_t i) const { return items_[i]; }
  void clear() const { memset(items_, 0, length_ * sizeof(T)); }

 private:
  int64_t length_;
  T* items_;
};

// An array to which several blocks may add. An element is the sum of what the array holds and what
// this task has added. If the block also loads or stores it, no other block may touch it.
template <class T>
class Paged {
 public:
  using Sum = std::conditional_t<kIsReal<T>, double, int64_t>;

  Paged(const Launch& launch, int number)
      : data_(buffer<T>(launch, number)), pages_(*launch.pages[number]), table_(pages_.table) {}

  struct Element {
    const Paged& array;
    int64_t index;

    GS_THREAD_INLINE Sum* page() const {
      return static_cast<Sum*>(array.table_[index >> Pages::kShift]);
    }
    GS_THREAD_INLINE int64_t place() const { return index & (Pages::kLength - 1); }

    GS_THREAD_INLINE T value() const { return array.data_[index] + (page() ? page()[place()] : 0); }

    GS_THREAD_INLINE void operator=(T value) const {
      array.data_[index] = value;
      if (page()) page()[place()] = 0;
    }

    GS_THREAD_INLINE void operator+=(T value) const {
      Sum* sums = page();
      if (__builtin_expect(!sums, 0)) sums = array.open(index >> Pages::kShift);
      sums[place()] += value;
    }
  };

  GS_THREAD_INLINE Element operator[](int64_t index) const { return {*this, index}; }

 private:
  GS_THREAD_INLINE Sum* open(int64_t number) const {
    return static_cast<Sum*>(pages_.open(pages_, number));
  }

  T* data_;
  Pages& pages_;
  void** table_;
};

}  // namespace gs::threads
