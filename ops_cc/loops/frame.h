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
  // The indices that stand for a number that is no integer, and for the other faults.
  static constexpr int64_t kInvalid = -0x7fffffffffffffff - 1, kZeroDivisor = ~kInvalid;
  static constexpr int64_t kSingular = kZeroDivisor - 1, kNotFinite = kZeroDivisor - 2;
  static constexpr int64_t kMisfit = kZeroDivisor - 3;

  unsigned long long found;
  int64_t index, size;
  // By this a step tells the host to take another.
  int goes_on;

  GS_EITHER_DEVICE bool is_found() const volatile { return found != 0; }
};

// The positions that a loop visits: every `stride`-th of `length` from `start` on, below `limit`.
// With `skips_last_chunk` there are none if this is the last such stretch in the loop's direction.
struct Steps {
  int64_t start, length, limit, stride;
  bool reverse, skips_last_chunk;

  struct Iterator {
    int64_t position, stride;

    GS_EITHER_DEVICE int64_t operator*() const { return position; }
    GS_EITHER_DEVICE void operator++() { position += stride; }
    GS_EITHER_DEVICE bool operator!=(Iterator other) const { return position != other.position; }
  };

  GS_EITHER_DEVICE int64_t count() const {
    if (skips_last_chunk && (reverse ? start == 0 : length >= limit - start)) return 0;
    const int64_t covered = length < limit - start ? length : limit - start;
    return covered > 0 ? (covered - 1) / stride + 1 : 0;
  }
  GS_EITHER_DEVICE Iterator begin() const {
    return reverse ? Iterator{start + (count() - 1) * stride, -stride} : Iterator{start, stride};
  }
  GS_EITHER_DEVICE Iterator end() const {
    const Iterator first = begin();
    return {first.position + count() * first.stride, first.stride};
  }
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
  // As many as keep this within the 4 kB of a CUDA kernel's parameters. The compiler knows both.
  static constexpr int kMaxLengths = 96, kMaxBuffers = 400;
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
