// The matrix product. A block computes a square of c through slabs of a and b in shared memory,
// and each of its threads keeps a smaller square in registers. Large products go to cuBLAS.
#include "activations.cuh"
#include "blas.h"
#include "cuda_device.h"

namespace gs::cuda {
namespace {

constexpr int kLargeSide = 64, kSmallSide = 32, kDepth = 16, kThreadsPerSide = 16;
static_assert(kThreadsPerSide * kThreadsPerSide == kThreads);
// Of a segment: as deep as repays its copy of c, and as may be summed plainly.
constexpr int64_t kMinSegmentDepth = 64, kPlainDepth = 2048;

// The extra column spreads a transposed load over the banks.
template <class S, int kSide>
struct Slab {
  Computed<S> values[kDepth][kSide + 1];

  // Neighbouring threads follow whichever stride is 1. What lies past the edges reads as 0.
  __device__ void load(const S* from, int64_t side, int64_t side_stride, int64_t depth,
                       int64_t depth_stride) {
    for (int item = threadIdx.x; item < kDepth * kSide; item += kThreads) {
      const int p = depth_stride == 1 ? item % kDepth : item / kSide;
      const int i = depth_stride == 1 ? item / kDepth : item % kSide;
      values[p][i] =
          p < depth && i < side ? Computed<S>(from[p * depth_stride + i * side_stride]) : 0;
    }
  }
};

// Adds the bias to one element of the product, and activates it. Segments give c a wider type.
template <class S>
__device__ void finish(const ProductJob& job, int64_t offset, int64_t column, Computed<S> z) {
  using T = Computed<S>;
  if (job.bias) z += T(static_cast<const S*>(job.bias)[column]);
  if (job.dtype != job.a.dtype) {
    static_cast<T*>(job.c)[offset] = z;
  } else if (job.c != job.activated) {
    static_cast<S*>(job.c)[offset] = S(z);
  }
  if (job.activated) static_cast<S*>(job.activated)[offset] = S(activate(job.activation, z));
}

template <class S>
__global__ void finish_kernel(const __grid_constant__ ProductJob job, int64_t size) {
  GS_GRID_LOOP(i, size) finish<S>(job, i, i % job.n, static_cast<const S*>(job.c)[i]);
}

template <class S, int kSide>
__global__ void product_kernel(const __grid_constant__ ProductJob job, int64_t row_tiles,
                               int64_t column_tiles) {
  using OwnSlab = Slab<S, kSide>;
  constexpr int kPerThread = kSide / kThreadsPerSide;
  GS_SHARED(OwnSlab, a_slab);
  GS_SHARED(OwnSlab, b_slab);
  const int ty = threadIdx.x / kThreadsPerSide, tx = threadIdx.x % kThreadsPerSide;

  const int64_t tiles = job.batches * job.segments * row_tiles * column_tiles;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t column = tile % column_tiles * kSide,
                  row = tile / column_tiles % row_tiles * kSide;
    const int64_t slot = tile / column_tiles / row_tiles;
    const int64_t begin = slot % job.segments * job.segment_depth;
    const int64_t end = math::at_most(begin + job.segment_depth, job.terms * job.k);

    Computed<S> sums[kPerThread][kPerThread] = {};
    for (int64_t at = begin; at < end;) {
      const int64_t matrix = slot / job.segments * job.terms + at / job.k, first = at % job.k;
      const int64_t last = math::at_most(first + end - at, job.k);
      const S* a = static_cast<const S*>(job.a.data) + job.a.matrix(matrix) * job.m * job.k +
                   row * job.a.row_stride;
      const S* b = static_cast<const S*>(job.b.data) + job.b.matrix(matrix) * job.k * job.n +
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
        if (r < job.m && c < job.n) finish<S>(job, (slot * job.m + r) * job.n + c, c, sums[i][j]);
      }
    }
  }
}

int64_t count_tiles(const ProductJob& job, int side) {
  return job.batches * ceil_div(job.m, side) * ceil_div(job.n, side);
}

}  // namespace

// A small result, such as the gradient of weights, has too few tiles to fill the card by itself.
int64_t CudaDevice::segments_for(const ProductJob& job) const {
  if (suits_blas(job)) return 1;
  const int64_t depth = job.terms * job.k, tiles = count_tiles(job, kSmallSide);
  const int64_t to_be_busy =
      tiles < card_.multiprocessors ? ceil_div(2 * card_.multiprocessors, tiles) : 1;
  const int64_t to_cascade = depth / std::max(kPlainDepth, 8 * std::min(job.m, job.n));
  return std::max({int64_t{1}, std::min(to_be_busy, depth / kMinSegmentDepth), to_cascade});
}

void CudaDevice::multiply(const ProductJob& job) {
  with_stored_type(job.a.dtype, [&](auto element) {
    using S = decltype(element);
    if (job.segments == 1 && suits_blas(job) &&
        multiply_by_blas(job, card_, stream_.handle, allows_tf32_)) {
      const int64_t size = job.batches * job.m * job.n;
      const bool is_done = !job.bias && job.activation == kIdentity && job.activated == job.c;
      if (!is_done) launch(finish_kernel<S>, size, stream_, job, size);
      return;
    }
    const bool is_small = std::min(job.m, job.n) <= kSmallSide ||
                          count_tiles(job, kLargeSide) * job.segments < card_.multiprocessors;
    const int side = is_small ? kSmallSide : kLargeSide;
    launch_blocks(is_small ? product_kernel<S, kSmallSide> : product_kernel<S, kLargeSide>,
                  count_tiles(job, side) * job.segments, stream_, job, ceil_div(job.m, side),
                  ceil_div(job.n, side));
  });
}

}  // namespace gs::cuda
