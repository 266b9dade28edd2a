// The matrix product. A block computes a square of c through slabs of a and b in shared memory,
// and each of its threads keeps a smaller square in registers.
#include "activations.cuh"
#include "cuda_device.h"

namespace gs::cuda {
namespace {

constexpr int kSide = 64, kDepth = 16;
constexpr int kThreadsPerSide = 16, kPerThread = kSide / kThreadsPerSide;
static_assert(kThreadsPerSide * kThreadsPerSide == kThreads);

// The extra column spreads a transposed load over the banks.
template <class T>
struct Slab {
  T values[kDepth][kSide + 1];

  // Neighbouring threads follow whichever stride is 1. What lies past the edges reads as 0.
  __device__ void load(const T* from, int64_t side, int64_t side_stride, int64_t depth,
                       int64_t depth_stride) {
    for (int item = threadIdx.x; item < kDepth * kSide; item += kThreads) {
      const int p = depth_stride == 1 ? item % kDepth : item / kSide;
      const int i = depth_stride == 1 ? item / kDepth : item % kSide;
      values[p][i] = p < depth && i < side ? from[p * depth_stride + i * side_stride] : T(0);
    }
  }
};

template <class T>
__global__ void product_kernel(const __grid_constant__ ProductJob job, int64_t row_tiles,
                               int64_t column_tiles) {
  GS_SHARED(Slab<T>, a_slab);
  GS_SHARED(Slab<T>, b_slab);
  const int ty = threadIdx.x / kThreadsPerSide, tx = threadIdx.x % kThreadsPerSide;

  const int64_t tiles = job.batches * job.segments * row_tiles * column_tiles;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t column = tile % column_tiles * kSide,
                  row = tile / column_tiles % row_tiles * kSide;
    const int64_t slot = tile / column_tiles / row_tiles;
    const int64_t begin = slot % job.segments * job.segment_depth;
    const int64_t end = math::at_most(begin + job.segment_depth, job.terms * job.k);

    T sums[kPerThread][kPerThread] = {};
    for (int64_t at = begin; at < end;) {
      const int64_t matrix = slot / job.segments * job.terms + at / job.k, first = at % job.k;
      const int64_t last = math::at_most(first + end - at, job.k);
      const T* a = static_cast<const T*>(job.a.data) + job.a.matrix(matrix) * job.m * job.k +
                   row * job.a.row_stride;
      const T* b = static_cast<const T*>(job.b.data) + job.b.matrix(matrix) * job.k * job.n +
                   column * job.b.column_stride;
      for (int64_t p = first; p < last; p += kDepth) {
        a_slab.load(a + p * job.a.column_stride, job.m - row, job.a.row_stride, last - p,
                    job.a.column_stride);
        b_slab.load(b + p * job.b.row_stride, job.n - column, job.b.column_stride, last - p,
                    job.b.row_stride);
        __syncthreads();
#pragma unroll
        for (int step = 0; step < kDepth; ++step) {
#pragma unroll
          for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
            for (int j = 0; j < kPerThread; ++j) {
              sums[i][j] = math::fma(a_slab.values[step][ty + i * kThreadsPerSide],
                                     b_slab.values[step][tx + j * kThreadsPerSide], sums[i][j]);
            }
          }
        }
        __syncthreads();
      }
      at += last - first;
    }

#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
      for (int j = 0; j < kPerThread; ++j) {
        const int64_t r = row + ty + i * kThreadsPerSide, c = column + tx + j * kThreadsPerSide;
        if (r >= job.m || c >= job.n) continue;
        const int64_t offset = (slot * job.m + r) * job.n + c;
        const T z = job.bias ? sums[i][j] + static_cast<const T*>(job.bias)[c] : sums[i][j];
        if (job.c != job.activated) static_cast<T*>(job.c)[offset] = z;
        if (job.activated) {
          static_cast<T*>(job.activated)[offset] = activate(job.activation, z);
        }
      }
    }
  }
}

}  // namespace

void CudaDevice::multiply(const ProductJob& job) {
  const int64_t row_tiles = ceil_div(job.m, kSide), column_tiles = ceil_div(job.n, kSide);
  with_compute_type(job.dtype, [&](auto zero) {
    launch_blocks(product_kernel<decltype(zero)>,
                  job.batches * job.segments * row_tiles * column_tiles, stream_, job, row_tiles,
                  column_tiles);
  });
}

}  // namespace gs::cuda
