// The two things that the emulator spells differently: launches and shared memory.
#pragma once

#ifdef __CUDACC__
#include <cuda_runtime.h>
#define GS_SHARED(Type, name) __shared__ Type name
#else
#include "emulator/emulator.h"
#define GS_SHARED(Type, name) Type& name = ::gs::emulator::shared<Type>(__LINE__)
#endif

#include "driver.h"
#include "loops/teams.h"
#include "math/half.h"

namespace gs::cuda {

// Of a block whose threads work together, and of one whose threads do not.
inline constexpr int kThreads = 256, kLoneThreads = 128;

// Kernels loop over the work beyond so many blocks. The emulator's limit makes small tests do so.
inline unsigned grid_for(int64_t blocks) {
#ifdef __CUDACC__
  return std::min<int64_t>(blocks, 1 << 20);
#else
  return std::min(blocks, emulator::mock.max_blocks);
#endif
}

constexpr int64_t power_of_two_from(int64_t least) {
  int64_t power = 1;
  while (power < least) power *= 2;
  return power;
}

template <int kBlock = kThreads, class... Parameters, class... Arguments>
void launch_blocks(void (*kernel)(Parameters...), int64_t blocks, const Stream& stream,
                   const Arguments&... arguments) {
#ifdef __CUDACC__
  kernel<<<grid_for(blocks), kBlock, 0, static_cast<cudaStream_t>(stream.handle)>>>(arguments...);
#else
  static_cast<void>(stream);
  emulator::launch({grid_for(blocks)}, {kBlock}, [&] { kernel(arguments...); });
#endif
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed to launch a kernel: ") +
                             cudaGetErrorString(status));
  }
}

// For a kernel that walks `items` with GS_GRID_LOOP.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, int64_t items, const Stream& stream, const Arguments&... arguments) {
  launch_blocks<kLoneThreads>(kernel, ceil_div(items, kLoneThreads), stream, arguments...);
}

#define GS_GRID_LOOP(index, items)                                                        \
  for (int64_t index = int64_t{blockIdx.x} * kLoneThreads + threadIdx.x; index < (items); \
       index += int64_t{gridDim.x} * kLoneThreads)

// The type in which elements that are stored as S are computed.
template <class S>
using Computed = std::conditional_t<sizeof(S) == 2, float, S>;

// Calls visit(S{}) with the type of the elements of a floating-point tensor.
template <class Visit>
void with_stored_type(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat16) return visit(math::Half<math::Float16>{});
  if (dtype == DType::kBFloat16) return visit(math::Half<math::BFloat16>{});
  with_compute_type(dtype, visit);
}

}  // namespace gs::cuda
