// A thread takes 16 bytes of the narrowest floating-point tensor.
#include "cuda_device.h"
#include "operands.cuh"

namespace gs::cuda {
namespace {

struct Layout {
  int64_t size;
  // The elements of one thread: one chunk or two.
  int width;
  Accesses operands;
  Access result;
};

template <class T, class F>
__global__ void map_kernel(const __grid_constant__ Operands operands, const Result result,
                           const Layout layout) {
  const int width = sizeof(T) == sizeof(double) ? kChunk<T> : layout.width;
  for (int64_t first = (int64_t{blockIdx.x} * kLoneThreads + threadIdx.x) * width;
       first < layout.size; first += int64_t{gridDim.x} * kLoneThreads * width) {
    const int elements = math::at_most(layout.size - first, int64_t{width});
    const bool is_whole = elements == width;
    Evaluator<T, F> evaluate;
    Halves spare = {};
#pragma unroll 1
    for (int done = 0; done < elements; done += kChunk<T>) {
      const Turn turn = width == kChunk<T> ? Turn::kOnly : done ? Turn::kSecond : Turn::kFirst;
      const int64_t at = first + done;
      const int count = elements - done;
      const Chunk<T> chunk = evaluate(operands, layout.operands, at, is_whole, count, turn);
      store_chunk(result, is_whole ? layout.result : Access::kApart, at, chunk, count, turn, spare);
    }
  }
}

template <class T, class... F>
auto map_kernel_for(Formula formula, math::List<F...>) {
  using Kernel = void (*)(Operands, Result, Layout);
  static const Kernel kernels[] = {map_kernel<T, F>...};
  return kernels[static_cast<int>(formula)];
}

}  // namespace

void CudaDevice::map(const MapJob& job) {
  const Operands& operands = job.operands;
  const bool reads_halves =
      std::any_of(operands.items, operands.items + operands.count,
                  [](const Operand& operand) { return is_half(operand.dtype); });
  with_compute_type(operands.compute, [&](auto zero) {
    using T = decltype(zero);
    for (int i = 0; i < job.result_count; ++i) {
      const Result& result = job.results[i];
      const bool has_halves = sizeof(T) == sizeof(float) && (reads_halves || is_half(result.dtype));
      const int width = has_halves ? 2 * kChunk<T> : kChunk<T>;
      const Layout layout{job.size, width, accesses_of(operands, width),
                          dense_access(result.data, result.dtype, operands.compute)};
      launch(map_kernel_for<T>(result.formula, math::Formulas{}), ceil_div(job.size, width),
             stream_, operands, result, layout);
    }
  });
}

}  // namespace gs::cuda
