// Sorts rows by a bitonic network. Each of its comparisons puts the earlier entry first, so the
// places past the end of a row need not exist.
#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

__global__ void number_kernel(int64_t* order, int64_t size, int64_t length) {
  GS_GRID_LOOP(i, size) order[i] = i % length;
}

// Compares each place with that which differs from it in these bits.
template <class T>
__global__ void exchange_kernel(const T* keys, int64_t* order, int64_t size, int64_t length,
                                int64_t bits) {
  GS_GRID_LOOP(i, size) {
    const int64_t place = i % length, row = i - place, other = place ^ bits;
    if (other < place || other >= length) continue;
    const int64_t first = order[i], second = order[row + other];
    const T a = keys[row + first], b = keys[row + second];
    const bool is_tie = a == b || (a != a && b != b);
    if (is_tie ? second < first : b > a || b != b) order[i] = second, order[row + other] = first;
  }
}

}  // namespace

void CudaDevice::sort(const SortJob& job) {
  const int64_t size = job.rows * job.length;
  launch(number_kernel, size, stream_, job.order, size, job.length);
  const auto sort_rows = [&](auto zero) {
    using T = decltype(zero);
    const auto exchange = [&](int64_t bits) {
      launch(exchange_kernel<T>, size, stream_, static_cast<const T*>(job.keys.data), job.order,
             size, job.length, bits);
    };
    for (int64_t run = 1; run < job.length; run *= 2) {
      exchange(2 * run - 1);
      for (int64_t distance = run / 2; distance > 0; distance /= 2) exchange(distance);
    }
  };
  job.keys.dtype == DType::kInt64 ? sort_rows(int64_t{})
                                  : with_compute_type(job.keys.dtype, sort_rows);
}

}  // namespace gs::cuda
