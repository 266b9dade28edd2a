#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

// Where in the table an element of picks belongs, or -1 if its index is out of range.
template <class Index>
__device__ int64_t table_offset(const IndexJob& job, int64_t pick) {
  const int64_t row = pick / job.inner, slice = row / job.count;
  const int64_t index =
      static_cast<const Index*>(job.indices)[slice / job.outer * job.count + row % job.count];
  return in_range(index, job.size) ? (slice * job.size + index) * job.inner + pick % job.inner : -1;
}

template <class T, class Index>
__global__ void gather_kernel(const IndexJob job, int64_t picks, const T* fill) {
  GS_GRID_LOOP(pick, picks) {
    const int64_t offset = table_offset<Index>(job, pick);
    static_cast<T*>(job.picks)[pick] =
        offset < 0 ? *fill : static_cast<const T*>(job.table)[offset];
  }
}

template <class S, class Index, class Sum>
__global__ void scatter_kernel(const IndexJob job, int64_t picks, Sum* sums) {
  GS_GRID_LOOP(pick, picks) {
    const int64_t offset = table_offset<Index>(job, pick);
    const Computed<S> value = static_cast<const S*>(job.picks)[pick];
    if (offset >= 0) atomicAdd(sums + offset, static_cast<Sum>(value));
  }
}

template <class T>
__global__ void add_sums_kernel(const double* sums, int64_t count, T* table) {
  GS_GRID_LOOP(i, count) table[i] += sums[i];
}

// The first index that is out of range. Its position has all bits set while there is none.
struct Stray {
  unsigned long long position;
  int64_t index;
};

template <class Index>
__global__ void find_kernel(const Index* indices, int64_t count, int64_t size, Stray* stray) {
  GS_GRID_LOOP(i, count) {
    if (!in_range(indices[i], size))
      atomicMin(&stray->position, static_cast<unsigned long long>(i));
  }
}

template <class Index>
__global__ void fetch_kernel(const Index* indices, Stray* stray) {
  if (threadIdx.x == 0 && ~stray->position) stray->index = indices[stray->position];
}

int64_t count_picks(const IndexJob& job) { return job.batches * job.outer * job.count * job.inner; }

}  // namespace

void CudaDevice::gather(const IndexJob& job, const void* fill) {
  with_storage_type(job.dtype, [&](auto element) {
    with_index_type(job.index_type, [&](auto index) {
      using T = decltype(element);
      launch(gather_kernel<T, decltype(index)>, count_picks(job), stream_, job, count_picks(job),
             static_cast<const T*>(fill));
    });
  });
}

// Atomic sums cannot be cascaded, so the long ones are kept in float64.
void CudaDevice::scatter_add(const IndexJob& job) {
  const int64_t picks = count_picks(job), count = job.batches * job.outer * job.size * job.inner;
  with_stored_type(job.dtype, [&](auto element) {
    with_index_type(job.index_type, [&](auto index) {
      using S = decltype(element);
      using T = Computed<S>;
      using Index = decltype(index);
      T* table = static_cast<T*>(job.table);
      if (sizeof(T) == sizeof(double) || job.count <= kPlainSumLength) {
        return launch(scatter_kernel<S, Index, T>, picks, stream_, job, picks, table);
      }
      const auto memory = allocate(count * sizeof(double));
      double* sums = static_cast<double*>(memory.get());
      fill(sums, nullptr, count * sizeof(double));
      launch(scatter_kernel<S, Index, double>, picks, stream_, job, picks, sums);
      launch(add_sums_kernel<T>, count, stream_, sums, count, table);
    });
  });
}

std::optional<int64_t> CudaDevice::find_out_of_range(const Tensor& indices, int64_t size) {
  const auto memory = allocate(sizeof(Stray));
  auto* stray = static_cast<Stray*>(memory.get());
  stream_.set(stray, 0xff, sizeof(Stray));
  with_index_type(indices.dtype, [&](auto zero) {
    const auto* values = static_cast<const decltype(zero)*>(indices.data);
    launch(find_kernel<decltype(zero)>, indices.size(), stream_, values, indices.size(), size,
           stray);
    launch(fetch_kernel<decltype(zero)>, 1, stream_, values, stray);
  });
  Stray found;
  read(stray, sizeof(found), &found);
  return ~found.position ? std::optional(found.index) : std::nullopt;
}

}  // namespace gs::cuda
