// What a generated loop nest is called with. NVRTC reads this too.
#pragma once

#ifdef __CUDACC_RTC__
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
#else
#include <stdint.h>
#endif

#ifdef __CUDACC__
#define GS_EITHER_DEVICE __host__ __device__ __forceinline__
#define GS_ON_DEVICE __device__ __forceinline__
#else
#define GS_EITHER_DEVICE inline __attribute__((always_inline))
#define GS_ON_DEVICE inline
#endif

// Opens a CUDA kernel that is found by name, and whose registers leave room for so many threads in
// a block. One block is enough, or ptxas would spill to make room for more. The emulator passes its
// one argument by address.
#ifdef __CUDACC__
#define GS_ENTRY(name, max_threads, Type, argument)            \
  extern "C" __global__ void __launch_bounds__(max_threads, 1) \
      name(const __grid_constant__ Type argument)
#else
#define GS_ENTRY(name, max_threads, Type, argument)                                       \
  extern "C" __attribute__((visibility("default"))) const int name##_bound = max_threads; \
  extern "C" __attribute__((visibility("default"))) void name(const Type& argument)
#endif

namespace gs {

// An index that a nest found out of range. `found` is 0 until then.
struct Fault {
  // The indices that stand for a number that is no integer, and for a division by zero.
  static constexpr int64_t kInvalid = -0x7fffffffffffffff - 1, kZeroDivisor = ~kInvalid;

  unsigned long long found;
  int64_t index, size;
};

#ifdef __CUDACC_RTC__
struct Watch;
#else
// On the CPU, what generated loops call now and then. It throws if they must stop.
struct Watch {
  virtual void check() = 0;

 protected:
  ~Watch() = default;
};

// Counts the iterations of loops, so that only one in many pays for a check.
class InterruptPoll {
 public:
  explicit InterruptPoll(Watch* watch) : watch_(watch) {}

  __attribute__((always_inline)) void tick() {
    if (__builtin_expect(++iterations_ % 1024 == 0, 0)) check(watch_);
  }

 private:
  __attribute__((noinline, cold)) static void check(Watch* watch) { watch->check(); }

  Watch* watch_;
  unsigned iterations_ = 0;
};
#endif

// A nest has a grid of independent items, and for each item a sweep, which is cut into segments.
// On a GPU the segments take turns along the sweep, and on a CPU each takes a stretch of it.
struct Frame {
  // As many as keep this within the 4 kB of a CUDA kernel's parameters.
  static constexpr int kMaxLengths = 64, kMaxBuffers = 400;
  // Of a block, on a GPU.
  static constexpr int kThreads = 256;

  int64_t items, segments, segment_length;
  // On a GPU, so many threads take one segment of one item together. It is a power of two.
  int64_t team_size;
  // Of the innermost loop, over all items.
  int64_t steps;
  Fault* fault;
  Watch* watch;
  int64_t lengths[kMaxLengths];
  void* buffers[kMaxBuffers];
};

// Atomic sums cannot be cascaded, and wait for each other. So on a GPU, threads that scatter to a
// small result share out among copies of it. This gives their number, which is a power of two.
GS_EITHER_DEVICE int64_t atomic_copies(const Frame& frame, int64_t elements) {
  constexpr int64_t kStepsAnElement = 256, kMaxCopiedElements = 1 << 22;
  const int64_t wanted = frame.steps / kStepsAnElement;
  int64_t copies = 1;
  while (0 < elements && 2 * copies * elements <= wanted &&
         2 * copies * elements <= kMaxCopiedElements &&
         copies < frame.items * frame.segments * frame.team_size) {
    copies *= 2;
  }
  return copies;
}

// A nest on the CPU does one segment of the items [begin, end).
using CpuNest = void (*)(const Frame& frame, int64_t begin, int64_t end, int64_t segment);

}  // namespace gs
