// Blocks, threads and memory, as the code for a user's CUDA kernel has them on a GPU.
//
// A large grid may take several launches, which share one tape. So the real grid is a flat piece of
// the user's, and the kernel hides gridDim and blockIdx behind variables of its own.
#pragma once

#include "loops/threads.h"

#define GS_KERNEL(launch) GS_ENTRY(kernel, Launch, launch)

// Each ends the thread at an error.
#define GS_UNLESS(condition, ...) \
  if (!(condition)) return fail(launch, __VA_ARGS__)
#define GS_CHECK(index, size, site) \
  GS_UNLESS(is_within(index, size), ThreadError::kOverrun, site, index, size)
#define GS_REQUIRE(condition, site, value) GS_UNLESS(condition, ThreadError::kUnmet, site, value, 0)
#define GS_PUSH(Type, value) GS_UNLESS(tape.push<Type>(value), ThreadError::kTapeFull, 0, 0, 0)

namespace gs::threads {

__device__ inline void fail(const Launch& launch, ThreadError::Kind kind, int64_t site,
                            int64_t index, int64_t size) {
  ThreadError& error = *launch.error;
  if (atomicAdd(&error.found, 1ull) != 0) return;
  error.kind = kind;
  error.index = index;
  error.size = size;
  error.access.site = site;
}

__device__ inline int64_t own_thread() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

__device__ inline Extent own_block(const Launch& launch) {
  const int64_t number = launch.first_block + blockIdx.x;
  const bool is_flat = launch.grid.y == 1 && launch.grid.z == 1;
  return is_flat ? Extent{unsigned(number), 0, 0} : launch.grid.place(number);
}

// The tapes of all threads are interleaved, so that neighbours push to neighbouring slots.
class Tape {
 public:
  __device__ explicit Tape(const Launch& launch)
      : slots_(launch.tape + blockIdx.x * launch.block.size() + own_thread()),
        stride_(gridDim.x * launch.block.size()),
        end_(launch.tape_size * stride_) {}

  template <class T>
  __device__ bool push(T value) {
    if (top_ == end_) return false;
    long long bits = 0;
    memcpy(&bits, &value, sizeof(T));
    slots_[top_] = bits;
    top_ += stride_;
    return true;
  }

  // Only a kernel with a race can take another way back, and so pop more than it pushed.
  template <class T>
  __device__ T pop() {
    const long long bits = top_ > 0 ? slots_[top_ -= stride_] : 0;
    T value;
    memcpy(&value, &bits, sizeof(T));
    return value;
  }

 private:
  long long* slots_;
  int64_t stride_, end_, top_ = 0;
};

struct SharedMemory : Carver {
  const Launch& launch;

  __device__ explicit SharedMemory(const Launch& launch) : Carver(start()), launch(launch) {}

  __device__ void clear() const {
    int* const words = reinterpret_cast<int*>(start());
    const int64_t count = launch.shared_size / sizeof(int);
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
