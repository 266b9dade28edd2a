// The two things that the emulator spells differently: launches and shared memory.
#pragma once

#include <stdexcept>
#include <string>

#include "core/shape.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#define GS_SHARED(Type, name) __shared__ Type name
#else
#include "emulator/emulator.h"
#define GS_SHARED(Type, name) Type& name = ::gs::emulator::shared<Type>(__LINE__)
#endif

namespace gs::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;

// Kernels loop over the work beyond this many blocks. The emulator's limit makes small tests do so.
#ifdef __CUDACC__
inline constexpr int64_t kMaxBlocks = 65536;
#else
inline constexpr int64_t kMaxBlocks = 3;
#endif

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                             cudaGetErrorString(status));
  }
}

template <class... Parameters, class... Arguments>
void launch_blocks(void (*kernel)(Parameters...), int64_t blocks, void* stream,
                   const Arguments&... arguments) {
  const unsigned grid = std::min(blocks, kMaxBlocks);
#ifdef __CUDACC__
  kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
#else
  static_cast<void>(stream);
  emulator::launch({grid}, {kThreads}, [&] { kernel(arguments...); });
#endif
  check(cudaGetLastError(), "launch a kernel");
}

// For a kernel that walks `items` with GS_GRID_LOOP.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, int64_t items, void* stream, const Arguments&... arguments) {
  launch_blocks(kernel, ceil_div(items, kThreads), stream, arguments...);
}

#define GS_GRID_LOOP(index, items)                                                    \
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < (items); \
       index += int64_t{gridDim.x} * kThreads)

}  // namespace gs::cuda
