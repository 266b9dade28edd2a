// Blocks, threads and memory, as the code for a user's CUDA kernel has them on a GPU.
//
// Each real block runs one of the user's blocks after another, so tapes and large local arrays need
// memory only for the threads that are under way. The code hides gridDim and blockIdx behind
// variables of its own.
#pragma once

#include "loops/races.h"

// Opens what one thread of the user's block number `block` does. It gives whether that went well.
#define GS_KERNEL(entry, launch)                                                        \
  static GS_ON_DEVICE bool run_thread(const Launch& launch, int64_t block);             \
  GS_ENTRY(entry, Launch::kNarrowBlock, Launch, launch) { GS_EACH_BLOCK(launch); }      \
  GS_ENTRY(entry##_wide, Launch::kWideBlock, Launch, launch) { GS_EACH_BLOCK(launch); } \
  static GS_ON_DEVICE bool run_thread(const Launch& launch, int64_t block)
#define GS_EACH_BLOCK(launch)                                                                \
  for (int64_t block = blockIdx.x; block < launch.grid.size() && run_thread(launch, block);) \
  block += gridDim.x

// Each ends the thread at an error.
#define GS_UNLESS(condition, ...) \
  if (!(condition)) return fail(launch, __VA_ARGS__)
#define GS_CHECK(index, size, site) \
  GS_UNLESS(is_within(index, size), ThreadError::kOverrun, site, index, size)
#define GS_REQUIRE(condition, site, value) GS_UNLESS(condition, ThreadError::kUnmet, site, value, 0)
#define GS_PUSH(Type, value) GS_UNLESS(tape.push<Type>(value), ThreadError::kTapeFull, 0, 0, 0)

namespace gs::threads {

__device__ inline bool fail(const Launch& launch, const ThreadError& error) {
  if (atomicAdd(&launch.error->found, 1ull) == 0) *launch.error = error;
  return false;
}

__device__ inline bool fail(const Launch& launch, ThreadError::Kind kind, int64_t site,
                            int64_t index, int64_t size) {
  return fail(launch, {1, kind, site, index, size, {}});
}

__device__ inline int64_t own_thread() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

__device__ inline bool claim(const Launch& launch, Claim claim, long long* note, int64_t index,
                             int site, Way way) {
  using Note = Claim::Note;
  const auto swap = [](Note* note, Note old, Note next) {
    const Note found = *static_cast<volatile Note*>(note);
    return found != old ? found : atomicCAS(note, old, next);
  };
  const Note own = claim.note_of(own_thread(), way);
  return !claim.races(launch, reinterpret_cast<Note*>(note), index, own, swap) ||
         fail(launch, claim.race(index, site, own_thread(), own));
}

__device__ inline Extent place_of_block(const Launch& launch, int64_t number) {
  const bool is_flat = launch.grid.y == 1 && launch.grid.z == 1;
  return is_flat ? Extent{unsigned(number), 0, 0} : launch.grid.place(number);
}

// A thread's own array. Those of all real threads are interleaved, so that neighbouring threads
// reach neighbouring memory.
template <class T>
class Interleaved {
 public:
  __device__ Interleaved(const Launch& launch, T* all)
      : first_(all + blockIdx.x * launch.block.size() + own_thread()),
        stride_(gridDim.x * launch.block.size()) {}

  __device__ T& operator[](int64_t index) const { return first_[index * stride_]; }

 private:
  T* first_;
  int64_t stride_;
};

// A local array that would not fit on the stack, which a GPU reserves for every thread that it
// could ever run at once. `offset` counts the bytes of the thread's earlier ones.
template <class T>
__device__ Interleaved<T> large_local(const Launch& launch, int64_t offset, int64_t length) {
  char* const all = launch.locals + offset * gridDim.x * launch.block.size();
  const Interleaved<T> array(launch, reinterpret_cast<T*>(all));
  for (int64_t i = 0; i < length; ++i) array[i] = 0;
  return array;
}

class Tape {
 public:
  __device__ explicit Tape(const Launch& launch)
      : slots_(launch, launch.tape), end_(launch.tape_size) {}

  template <class T>
  __device__ bool push(T value) {
    if (top_ == end_) return false;
    long long bits = 0;
    memcpy(&bits, &value, sizeof(T));
    slots_[top_++] = bits;
    return true;
  }

  // Only a kernel with a race can take another way back, and so pop more than it pushed.
  template <class T>
  __device__ T pop() {
    const long long bits = top_ > 0 ? slots_[--top_] : 0;
    T value;
    memcpy(&value, &bits, sizeof(T));
    return value;
  }

 private:
  Interleaved<long long> slots_;
  int end_, top_ = 0;
};

struct SharedMemory : Carver {
  const Launch& launch;

  __device__ explicit SharedMemory(const Launch& launch) : Carver(start()), launch(launch) {}

  __device__ void clear() const {
    int* const words = reinterpret_cast<int*>(start());
    const int64_t count = launch.shared_size / sizeof(int);
    __syncthreads();  // The block before may still be at work.
    for (int64_t i = own_thread(); i < count; i += launch.block.size()) words[i] = 0;
    __syncthreads();
  }

  __device__ static char* start() {
#ifdef __CUDACC__
    extern __shared__ __align__(Launch::kSharedAlignment) char memory[];
    return memory;
#else
    return emulator::dynamic_shared_memory();
#endif
  }
};

template <class T, class Value>
__device__ void add_atomically(T* to, Value value) {
  if constexpr (!kIsReal<T> && sizeof(T) == 8) {
    atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(value));
  } else if (value != 0) {
    atomicAdd(to, static_cast<T>(value));
  }
}

}  // namespace gs::threads
