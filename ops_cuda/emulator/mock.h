// The card that the emulator pretends to be, and a log of what is asked of it. Tests set and read
// both through the C functions at the end.
#pragma once

#include <cstdint>
#include <string>

#define GS_EMULATOR_API __attribute__((visibility("default")))

namespace gs::emulator {

struct Mock {
  // It changes with every setting, so that the card is described and probed anew.
  int64_t ordinal = 0;
  // A small card makes small tests take the ways of large jobs.
  int64_t multiprocessors = 2, max_blocks = 3, memory_bytes = int64_t{1} << 32;
  int64_t max_allocation = INT64_MAX;
  int64_t driver_version = 12040;
  // What these steps fail with, unless it is 0.
  int64_t probe_status = 0, load_status = 0, blas_status = 0;
  int64_t has_blas = true;
  // To give wrong numbers: what cuBLAS adds to each, and whether compiled kernels do nothing.
  int64_t blas_error = 0, skips_compiled = false;
  // Without kernels, only the log tells anything, but a job of any size takes no time.
  int64_t runs_kernels = true, keeps_log = false;
};

extern Mock mock;

// Adds a line such as "launch 132", if a log is kept.
void log(const char* event, int64_t amount = 0);

}  // namespace gs::emulator

// Whether there is such a setting. A null name brings back the defaults.
extern "C" GS_EMULATOR_API bool gs_emulator_set(const char* name, int64_t value);
// The lines since the last call. They last until the next.
extern "C" GS_EMULATOR_API const char* gs_emulator_take_log();
