// What the code for a user's CUDA kernel is called with, on either device. NVRTC reads this too.
#pragma once

#include "loops/frame.h"

namespace gs {

// The size of a grid or a block, or a place in one.
struct Extent {
  unsigned x, y, z;

  GS_EITHER_DEVICE int64_t size() const { return int64_t{x} * y * z; }
  GS_EITHER_DEVICE Extent place(int64_t number) const {
    return {unsigned(number % x), unsigned(number / x % y), unsigned(number / x / y)};
  }
};

// What stopped a thread. `found` is 0 until then.
struct ThreadError {
  enum Kind : int64_t { kOverrun, kUnmet, kTapeFull, kRace };

  // One half of a race (see races.h).
  struct Touch {
    int64_t notes, index, block, thread;
    unsigned long long note;
  };

  unsigned long long found;
  Kind kind;
  // Sites are numbered by the compiler.
  int64_t site, index, size;
  Touch touch;
};

// On the CPU: what one task has added to an array so far, in pages that it opens as it goes. They
// hold double or long long.
struct Pages {
  static constexpr int kShift = 8, kLength = 1 << kShift;

  void** table;
  void* (*open)(Pages& pages, int64_t number);
};

struct Launch {
  // As many as keep this within the 4 kB of a CUDA kernel's parameters.
  static constexpr int kMaxBuffers = 240;
  // The CPU runs up to this many threads at one time, even if a block has no barriers.
  static constexpr int kMaxGang = 16;
  // A GPU has code for blocks of up to so many threads. The first has all the registers it wants.
  static constexpr int kNarrowBlock = 256, kWideBlock = 1024;
  // Each shared array starts at a multiple of this.
  static constexpr int kSharedAlignment = 16;

  Extent grid, block;
  // What the user asked for, and what all shared arrays take together.
  int64_t shared_bytes, shared_size;
  // On the CPU, the blocks to run now, numbered along x first.
  int64_t first_block, end_block;
  // Slots for each thread that is under way at one time.
  int64_t tape_size;
  long long* tape;
  // On a GPU, room for the large local arrays of those threads.
  char* locals;
  ThreadError* error;
  // For a check for races: whether threads may store one value, and whose partner it seeks, if any.
  bool compares_stores;
  ThreadError::Touch half_of_race;
  // Only the CPU has these three. The last is by buffer.
  Watch* watch;
  char* shared;
  Pages* const* pages;
  int64_t sizes[kMaxBuffers];
  void* buffers[kMaxBuffers];
};

using CpuKernel = void (*)(const Launch& launch);

}  // namespace gs
